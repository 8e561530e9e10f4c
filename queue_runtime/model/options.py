"""The options of a call, checked and turned into columns."""

import difflib
from collections.abc import Callable, Collection, Iterable, Mapping
from datetime import datetime
from functools import partial
from typing import Any, TypedDict

import msgspec

from queue_runtime.errors import InvalidInput
from queue_runtime.model import payloads, transitions, values
from queue_runtime.model.row import Row
from queue_runtime.model.unique import Unique
from queue_runtime.model.values import Duration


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
    tags: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    headers: Mapping[str, str] | None
    paused: bool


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


_OPTIONS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "queue": ("queue", values.check_queue),
    "priority": ("priority", partial(values.check_int, what="priority")),
    "delay": ("run_at", _optional(partial(values.micros, what="delay"), 0)),
    "run_at": ("due_at", _optional(partial(values.timestamp, what="run_at"))),
    "max_attempts": ("max_attempts", partial(values.check_int, what="max_attempts", low=1)),
    "unique": ("unique", _optional(_unique)),
    "group": ("group_key", _optional(partial(values.check_key, what="group"))),
    "cost": ("cost", partial(values.check_amount, what="cost")),
    "tags": ("tags", _optional(payloads.encode_tags)),
    "metadata": ("metadata", _optional(payloads.encode_metadata)),
    "headers": ("headers", _optional(_headers)),
    "paused": ("paused", lambda value: 1 if value else None),
}


def check_known(given: Iterable[str], known: Collection[str], what: str = "option") -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {close[0]!r}?" if close else f"use one of: {', '.join(known)}"
            raise InvalidInput(f"unknown {what} {name!r}; {hint}")


def columns_of(given: Mapping[str, Any]) -> dict[str, Any]:
    """Options by the name of their column, along with `due_at` and `unique`."""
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

    __slots__ = ("columns", "due_at", "row", "unique")

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = columns
        stored = dict(columns)
        self.unique: Unique | None = stored.pop("unique", None)
        self.due_at: int | None = stored.pop("due_at", None)
        self.row = transitions.route(Row(**stored), 0)

    def using(self, given: Mapping[str, Any]) -> "Options":
        return Options({**self.columns, **columns_of(given)}) if given else self
