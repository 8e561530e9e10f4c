"""What a request may say, in its query, a form or a JSON body."""

import base64
import zlib
from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate, pairwise
from typing import Annotated, Any, Literal, cast

import msgspec
from msgspec import Meta, Struct

from queue_runtime import Filter, InvalidInput, Reason, State

Seconds = Annotated[float, Meta(title="duration")]
Id = Annotated[int, Meta(title="id")]
Name = Annotated[str, Meta(max_length=128)]


class Nothing(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Selection(Nothing):
    """A filter. `q` is the search box, and `only` the jobs that a confirmation showed."""

    ids: list[Id] | None = None
    states: list[State] | None = None
    kinds: list[Name] | None = None
    queues: list[Name] | None = None
    priorities: list[int] | None = None
    group: str | None = None
    fair_key: str | None = None
    parent_id: Id | None = None
    undo_of: Id | None = None
    tags_all: list[str] | None = None
    tags_any: list[str] | None = None
    metadata: dict[str, Any] | None = None
    args: dict[str, Any] | None = None
    search: list[str] | None = None
    error: str | None = None
    message: str | None = None
    has_failed: bool | None = None
    waits: list[Reason] | None = None
    waiting_for: Name | None = None
    created_after: datetime | None = None
    created_before: datetime | None = None
    run_after: datetime | None = None
    run_before: datetime | None = None
    attempted_after: datetime | None = None
    attempted_before: datetime | None = None
    finalized_after: datetime | None = None
    finalized_before: datetime | None = None
    q: str | None = None
    only: str | None = None

    @property
    def terms(self) -> dict[str, Any]:
        """As they were given, for links."""
        given = {name: getattr(self, name) for name in Selection.__struct_fields__}
        return {name: value for name, value in given.items() if value is not None}

    @property
    def filter(self) -> Filter:
        terms = self.terms
        if "q" in terms:
            terms["query"] = terms.pop("q")
        if "only" in terms:
            shown = set(unpack(terms.pop("only")))
            terms["ids"] = sorted(shown if self.ids is None else shown.intersection(self.ids))
        return cast(Filter, terms)


class Listing(Selection):
    sort: str = "-id"
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=1000)] = 50
    within: Annotated[Seconds, Meta(ge=0, le=60)] = 1.2
    """How long a search looks before it gives what it has found."""


class Groups(Selection):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100
    messages: Annotated[int, Meta(ge=0, le=10_000)] = 5


class Proposal(Selection, kw_only=True):
    """A bulk change that has yet to be confirmed. `again` takes in completed jobs too."""

    verb: Literal["retry", "cancel", "delete"]
    again: bool = False


class Window(Nothing):
    minutes: Annotated[int, Meta(ge=1, le=1440)] = 60
    queue: Name | None = None


class TaskSearch(Nothing):
    """`kind` is one task, and `q` a part of some tasks' names."""

    minutes: Annotated[int, Meta(ge=1, le=1440)] = 15
    kind: Name | None = None
    q: str = ""
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 50


class Cancelling(Nothing):
    undo: bool = True


class BulkCancelling(Selection):
    undo: bool = True


class History(Nothing):
    """`signals_before` is the id of a signal."""

    signals_before: Annotated[int, Meta(ge=1)] | None = None


class Correction(Nothing):
    """`seen` is the state that the job had on the page, which may be stale."""

    args: dict[str, Any] | None = None
    seen: State | None = None


class Rerun(Correction):
    from_step: Name | None = None
    restart: bool = False
    keep_steps: bool = False


class Message(Nothing):
    """A signal."""

    name: Name
    value: Any = None
    key: str | None = None


class Answer(Nothing):
    """A page sends `text` as it was typed, and when the wait that it showed had begun."""

    wait: Name
    value: Any = None
    text: str | None = None
    since: datetime | None = None


class Part(Nothing):
    """One of a job's values: `of` its arguments, result or metadata, a step's, or a signal's."""

    of: Literal["args", "result", "metadata"] = "args"
    step: Name | None = None
    signal: Annotated[int, Meta(ge=1)] | None = None


class Enquiry(Nothing):
    """A request."""

    name: Name
    value: Any = None
    timeout: Annotated[Seconds, Meta(ge=0, le=60)] = 10


class Flow(Nothing):
    """`flow` is a unique key: the arguments that it is made of, or `key`."""

    kind: Name
    flow: dict[str, Any]


class FlowMessage(Flow, kw_only=True):
    """`start` has the arguments of the job to start."""

    name: Name
    value: Any = None
    key: str | None = None
    start: dict[str, Any] | None = None


class Several(Nothing):
    limit: Annotated[int, Meta(ge=1, le=10_000)] = 100


class Broadcast(Selection, kw_only=True):
    name: Name
    value: Any = None
    key: str | None = None


class Named(Nothing):
    name: str


class Backfill(Named, kw_only=True):
    """`start` and `end` are dates or times."""

    start: str
    end: str
    ignore_unique: bool = False


class Names(Nothing):
    name: list[str]


class KeySearch(Nothing):
    """One limit, and its keys that have some text."""

    name: str | None = None
    key: str | None = None


class Bucket(Named):
    """`sure` says that a person has answered the question, if there is one."""

    key: str | None = None
    sure: bool = False


class Override(Bucket):
    limit: float | None = None
    per: Seconds | None = None
    burst: float | None = None


class Hold(Bucket, kw_only=True):
    duration: Seconds


class Refill(Bucket):
    all_keys: bool = False


class Tokens(Refill, kw_only=True):
    tokens: float


MAX_PACKED = 16 * 1024 * 1024
"""Unpacked, which is room for several million ids."""


def pack(ids: Sequence[int]) -> str:
    """Many ids as one short text, so that a confirmation's form can carry its jobs."""
    gaps = msgspec.json.encode([id - before for before, id in pairwise([0, *ids])])
    if len(gaps) > MAX_PACKED:
        raise InvalidInput(f"{len(ids):,} jobs are too many to confirm at once; narrow the filter")
    return base64.urlsafe_b64encode(zlib.compress(gaps)).decode()


def unpack(text: str) -> list[int]:
    try:
        gaps = zlib.decompressobj().decompress(base64.urlsafe_b64decode(text), MAX_PACKED)
        return list(accumulate(msgspec.json.decode(gaps, type=list[int])))
    except (ValueError, zlib.error, msgspec.MsgspecError):
        raise InvalidInput("only must be the value that a confirmation gave") from None
