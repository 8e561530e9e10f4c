"""From a request to its inputs. A field's type says how its text is read, and what is expected."""

import difflib
import reprlib
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from msgspec import inspect as types
from starlette.exceptions import HTTPException
from starlette.requests import Request

from queue_runtime.dashboard import typed
from queue_runtime.dashboard.inputs import Bucket, Correction, Nothing, Selection
from queue_runtime.dashboard.typed import Mistake

Shape = TypeVar("Shape", bound=Nothing)

MAX_BODY = 16 * 1024 * 1024

_OF_PAGES = ("once", "back", "token")
"""Names that are for the dashboard itself, and no input of a view or an action."""


def prefix_of(request: Request) -> str:
    return str(request.scope.get("root_path", "")).rstrip("/")


def path_of(request: Request) -> str:
    """The request's path below the prefix that the dashboard is mounted at."""
    return str(request.scope["path"].removeprefix(prefix_of(request)))


def wants_json(request: Request) -> bool:
    return path_of(request).startswith("/api/")


def is_json(request: Request) -> bool:
    return request.headers.get("content-type", "").partition(";")[0].strip() == "application/json"


def form_of(request: Request) -> dict[str, str]:
    """What was typed into the form, once the request has been read."""
    return getattr(request.state, "form", {})


@dataclass(frozen=True)
class _Field:
    name: str
    annotation: Any
    is_required: bool
    is_list: bool
    item: types.Type
    title: str | None


@cache
def _fields_of(shape: type[Nothing]) -> dict[str, _Field]:
    fields = {}
    for field in msgspec.structs.fields(shape):
        info, is_list, title = types.type_info(field.type), False, None
        while isinstance(info, types.UnionType | types.ListType | types.Metadata):
            if isinstance(info, types.UnionType):
                info = info.types[0]
            elif isinstance(info, types.ListType):
                info, is_list = info.item_type, True
            else:
                title = (info.extra_json_schema or {}).get("title")
                info = info.type
        fields[field.name] = _Field(field.name, field.type, field.required, is_list, info, title)
    return fields


async def read(request: Request, shape: type[Shape]) -> Shape:
    pairs, members = request.query_params.multi_items(), {}
    body = await _body(request) if request.method == "POST" else b""
    if body and is_json(request):
        members = typed.json_object(body, "the body")
    elif body:
        form = parse_qsl(body.decode(errors="replace"), keep_blank_values=True)
        request.state.form = dict(form)
        pairs += form
    fields = _fields_of(shape)
    if request.method == "POST" and wants_json(request) and issubclass(shape, Selection):
        _refuse_blank_conditions([*pairs, *members.items()])
    if issubclass(shape, Bucket) and members.get("key", "") is None:
        raise Mistake("key", "key is null; name a key, or leave it out to mean the whole limit")
    given: dict[str, Any] = {}
    for name, text in pairs:
        if _is_known(request, name, fields):
            _add(given, fields[name], text, by_hand=not wants_json(request))
    given |= {name: value for name, value in members.items() if _is_known(request, name, fields)}
    # What is sent to a job keeps every digit of its numbers, which may be meant for a `Decimal`.
    if (payload := "args" if issubclass(shape, Correction) else "value") in given:
        with suppress(msgspec.DecodeError, UnicodeError):  # a word needs no quotes
            in_body = payload in members
            given[payload] = (
                typed.with_digits(body)[payload]
                if in_body
                else typed.with_digits(dict(pairs)[payload])
            )
    for field in fields.values():
        if field.is_required and field.name not in given:
            raise Mistake(field.name, f"{field.name} must be {_expected(field)}, and is missing")
    return shape(**{name: _converted(fields[name], value) for name, value in given.items()})


def _refuse_blank_conditions(given: list[tuple[str, Any]]) -> None:
    """A program's unset variable must not widen a change."""
    for name, value in given:
        is_blank = value is None or (value == "" and name != "error")
        if is_blank and name in Selection.__struct_fields__:
            raise Mistake(name, f"{name} is empty; give this filter a value, or leave it out")


def _is_known(request: Request, name: str, fields: dict[str, _Field]) -> bool:
    """Links gather names on their way. A page passes over those, unless one looks like a typo."""
    if name in fields or name in _OF_PAGES or name.startswith("utm_"):
        return name in fields
    close = difflib.get_close_matches(name[:100], fields, 1, 0.7)
    if not close and request.method != "POST" and not wants_json(request):
        return False
    hint = f"did you mean `{close[0]}`?" if close else f"use {', '.join(fields) or 'none here'}"
    raise Mistake(name, f"unknown field `{name[:100]}`; {hint}")


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY:
            raise HTTPException(413, f"A request may have at most {MAX_BODY:,} bytes.")
    return bytes(body)


def _add(given: dict[str, Any], field: _Field, text: str, *, by_hand: bool) -> None:
    """A box that was left empty is no condition, but emptied arguments are a mistake."""
    is_exact = isinstance(field.item, types.StrType) and not by_hand
    if not (text if is_exact else text.strip()) and field.name not in ("args", "error"):
        return
    try:
        values = [text] if is_exact else _parsed(field, text)
        if field.is_list:
            given.setdefault(field.name, []).extend(values)
        else:
            (given[field.name],) = values
    except Mistake:
        raise
    except ValueError:
        raise _refusal(field, text) from None


def _parsed(field: _Field, text: str) -> list[Any]:
    match field.title, field.item:
        case "id", _:
            return list(typed.ids(text))
        case "duration", _:
            return [typed.seconds(text)]
        case _, types.IntType() | types.FloatType():
            return [typed.number(text)]
        case _, types.DictType():
            return [typed.json_object(text, field.name)]
        case _, types.AnyType():
            return [typed.json_or_text(text, field.name)]
        case _, types.DateTimeType():
            return [typed.time(text.strip())]
        case _, types.EnumType():
            return list(text.lower().replace(",", " ").split())
        case _, types.StrType():
            return [typed.text(text)]
    return [text]


def _converted(field: _Field, value: Any) -> Any:
    listed = [value] if field.is_list and isinstance(value, str) else value
    try:
        return msgspec.convert(listed, field.annotation, strict=False)
    except msgspec.ValidationError:
        is_one = field.is_list and isinstance(listed, list) and len(listed) == 1
        raise _refusal(field, listed[0] if is_one else value) from None


def _refusal(field: _Field, value: object) -> Mistake:
    return Mistake(
        field.name, f"{field.name} must be {_expected(field)}, not {reprlib.repr(value)}"
    )


def _expected(field: _Field) -> str:
    match field.title, field.item:
        case "id", _:
            return "a job's id, such as #1501"
        case "duration", _:
            return "a duration, such as 30 s or 1 min"
        case _, types.IntType(ge=int(low), le=int(high)):
            return f"a whole number from {low} to {high}"
        case _, types.EnumType(cls=cls):
            return f"one of {', '.join(member.value for member in cls)}"
        case _, types.LiteralType(values=values):
            return f"one of {', '.join(map(str, values))}"
        case _, types.StrType(max_length=int(length)):
            return f"a name of at most {length} characters"
    return _EXPECTED.get(type(field.item), "a value")


_EXPECTED: dict[type, str] = {
    types.IntType: "a whole number",
    types.FloatType: "a number, such as 5 or 0.5",
    types.BoolType: "true or false",
    types.StrType: "text",
    types.DictType: "a JSON object",
    types.DateTimeType: "a time with its time zone, such as 2030-01-31T09:00:00Z",
}
