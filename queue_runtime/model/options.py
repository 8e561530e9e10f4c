"""The options of a call, checked and turned into columns."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias, TypedDict

import msgspec

from queue_runtime import values
from queue_runtime.arguments import payloads
from queue_runtime.errors import InvalidInput
from queue_runtime.model import fair_share, transitions
from queue_runtime.model.row import Policy, Row, Wait
from queue_runtime.model.unique import Unique
from queue_runtime.values import Duration


class BaseCall:
    """What a `Call` is to `after`."""

    __slots__ = ()


class HasId(Protocol):
    """A `Handle`, a `Job` or a `Child`."""

    @property
    def id(self) -> int: ...


Dependency: TypeAlias = int | str | HasId | BaseCall
After: TypeAlias = tuple[int | BaseCall, ...]


class CallOptions(TypedDict, total=False):
    """What `using` and `Call` take."""

    queue: str
    priority: int
    delay: Duration | None
    run_at: datetime | None
    max_attempts: int
    unique: Unique | None
    group: str | None
    cost: float
    fair_key: object
    weight: float
    tags: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    headers: Mapping[str, str] | None
    paused: bool
    after: Iterable[Dependency] | Dependency | None
    after_failure: Literal["cancel", "run"]
    expires: Duration | datetime | None
    deadline: Duration | datetime | None
    timeout: Duration | None
    on_incomplete: str | None


def _optional(check: Callable[[Any], Any], otherwise: Any = None) -> Callable[[Any], Any]:
    return lambda value: otherwise if value is None else check(value)


def _unique(value: object) -> Unique:
    if not isinstance(value, Unique):
        raise values.refuse("unique", "a Unique(...)", value)
    return value


def _headers(value: object) -> str | None:
    try:
        return payloads.encode_metadata(msgspec.convert(value, dict[str, str]))
    except msgspec.ValidationError:
        raise values.refuse("headers", "a mapping of strings to strings", value) from None


def _after(value: object) -> After:
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return tuple(map(_dependency, value))
    return (_dependency(value),)


def _dependency(value: object) -> int | BaseCall:
    if isinstance(value, BaseCall):
        return value
    if not isinstance(id := getattr(value, "id", value), int | str):
        raise values.refuse("each of `after`", "a handle, a job's id or a Call", value)
    return values.check_id(id)


def _after_failure(value: object) -> object:
    if value not in ("cancel", "run"):
        raise values.refuse("after_failure", '"cancel" or "run"', value)
    return value


def _duration_or_time(what: str, value: object) -> tuple[int | None, int | None]:
    """A duration, or else a time."""
    if isinstance(value, datetime):
        return None, values.timestamp(value, what)
    return values.micros(value, what, positive=True), None


_OPTIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "queue": ("queue", values.check_queue),
    "priority": ("priority", partial(values.check_int, what="priority")),
    "delay": ("run_at", _optional(partial(values.micros, what="delay"), 0)),
    "run_at": ("due_at", _optional(partial(values.timestamp, what="run_at"))),
    "max_attempts": ("max_attempts", partial(values.check_int, what="max_attempts", low=1)),
    "unique": ("unique", _optional(_unique)),
    "group": ("group_key", _optional(partial(values.check_key, what="group"))),
    "cost": ("cost", partial(values.check_amount, what="cost")),
    "fair_key": ("fair_key", _optional(fair_share.key_of)),
    "weight": ("weight", fair_share.check_weight),
    "tags": ("tags", _optional(payloads.encode_tags)),
    "metadata": ("metadata", _optional(payloads.encode_metadata)),
    "headers": ("headers", _optional(_headers)),
    "paused": ("paused", lambda value: 1 if value else None),
    "after": ("after", _optional(_after, ())),
    "after_failure": ("after_failure", _after_failure),
    "expires": ("expires", _optional(partial(_duration_or_time, "expires"), (None, None))),
    "deadline": ("deadline", _optional(partial(_duration_or_time, "deadline"), (None, None))),
    "timeout": ("timeout", _optional(partial(values.seconds, what="timeout", positive=True), 0)),
    "on_incomplete": ("on_incomplete", _optional(partial(values.check_name, what="on_incomplete"))),
}


def check_known(given: Iterable[str], known: Collection[str], what: str = "option") -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(known)}"
            raise InvalidInput(f"unknown {what} {name!r}; {hint}")


def columns_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """Options by the name of their column, or by their own if `Options` has to work it out."""
    check_known(given, _OPTIONS)
    if given.get("delay") is not None and given.get("run_at") is not None:
        raise InvalidInput("give delay or run_at, not both")
    columns: dict[str, Any] = {}
    if given.get("delay") is not None:
        columns["due_at"] = None  # a delay overrides an earlier run_at
    for name, value in given.items():
        column, check = _OPTIONS[name]
        columns[column] = check(value)
    return columns


class Options:
    """Checked options, and the row that every job with them starts from."""

    __slots__ = ("after", "columns", "due_at", "row", "unique")

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns
        stored = dict(columns)
        self.unique: Unique | None = stored.pop("unique", None)
        self.due_at: int | None = stored.pop("due_at", None)
        self.after: After = stored.pop("after", ())
        after_failure = stored.pop("after_failure", "cancel")
        expires, stored["start_by"] = stored.pop("expires", (None, None))
        timeout = stored.pop("timeout", None)
        allowed, stored["deadline"] = stored.pop("deadline", (None, None))
        hook = stored.pop("on_incomplete", None)
        policy = Policy(after_failure if self.after else None, timeout, expires, allowed, hook)
        stored["policy"] = policy.stored
        if self.after:
            stored["waits"] = Wait.DEPENDENCIES
        self.row = transitions.route(Row(**stored), 0)

    def using(self, given: Mapping[str, Any]) -> "Options":
        return Options({**self.columns, **columns_of(given)}) if given else self
