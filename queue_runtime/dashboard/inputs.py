"""What a request may say, in its query, a form or a JSON body. An unknown name is refused."""

from datetime import datetime
from typing import Annotated, Any, TypeVar, cast
from urllib.parse import parse_qsl

import msgspec
from msgspec import Meta, Struct
from starlette.exceptions import HTTPException
from starlette.requests import Request

from queue_runtime import Filter, InvalidInput, State

MAX_BODY = 16 * 1024 * 1024

_LISTS = {"ids", "states", "kinds", "queues", "priorities", "tags_all", "tags_any"}
_OBJECTS = {"args", "metadata"}


class Nothing(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Selection(Nothing):
    ids: list[int] | None = None
    states: list[State] | None = None
    kinds: list[str] | None = None
    queues: list[str] | None = None
    priorities: list[int] | None = None
    group: str | None = None
    parent_id: int | None = None
    tags_all: list[str] | None = None
    tags_any: list[str] | None = None
    metadata: dict[str, Any] | None = None
    error: str | None = None
    created_after: datetime | None = None
    created_before: datetime | None = None
    run_after: datetime | None = None
    run_before: datetime | None = None
    attempted_after: datetime | None = None
    attempted_before: datetime | None = None
    finalized_after: datetime | None = None
    finalized_before: datetime | None = None

    @property
    def filter(self) -> Filter:
        given = {name: getattr(self, name) for name in Selection.__struct_fields__}
        return cast(Filter, {name: value for name, value in given.items() if value is not None})


class Listing(Selection):
    sort: str = "-id"
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50


class Window(Nothing):
    minutes: int = 60
    queue: str | None = None


class Correction(Nothing):
    args: dict[str, Any] | None = None


class Named(Nothing):
    name: str


class Override(Named):
    limit: int | float | None = None
    per: float | None = None
    burst: float | None = None


class Bucket(Named):
    key: str | None = None


class Tokens(Named):
    tokens: float
    key: str | None = None


Shape = TypeVar("Shape", bound=Nothing)


def is_json(request: Request) -> bool:
    return request.headers.get("content-type", "").partition(";")[0].strip() == "application/json"


async def read(request: Request, shape: type[Shape]) -> Shape:
    pairs, fields = request.query_params.multi_items(), {}
    body = await _body(request) if request.method == "POST" else b""
    if body and is_json(request):
        fields = _object(body, "the body")
    elif body:
        form = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
        request.state.typed_args = dict(form).get("args")
        pairs += form
    try:
        return msgspec.convert(_fields(pairs) | fields, shape, strict=False)
    except msgspec.ValidationError as error:
        raise InvalidInput(f"the request is not valid: {error}") from None


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise HTTPException(413, f"A request may have at most {MAX_BODY:,} bytes.")
    return bytes(body)


def _fields(pairs: list[tuple[str, str]]) -> dict[str, Any]:
    """A box that was left empty is no condition, but emptied arguments are a mistake."""
    fields: dict[str, Any] = {}
    for name, text in pairs:
        if not text and name not in ("args", "error"):
            continue
        if name in _LISTS:
            fields.setdefault(name, []).append(text)
        else:
            fields[name] = _object(text, name) if name in _OBJECTS else text
    return fields


def _object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(text, type=dict[str, Any])
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InvalidInput(f"{what} must be a JSON object: {error}") from None
