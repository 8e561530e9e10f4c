"""Finding and counting jobs."""

import base64
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple, TypedDict

import msgspec

from queue_runtime.errors import InvalidInput
from queue_runtime.model import payloads, values
from queue_runtime.model.options import check_known
from queue_runtime.model.row import FINAL, Row, State
from queue_runtime.operations.maintenance.timers import IS_DELAYED
from queue_runtime.storage import rows
from queue_runtime.storage.operation import BATCH_SIZE, Operation, contains, query


class Filter(TypedDict, total=False):
    """Conditions that a job must all meet. None is no condition; an empty list matches nothing."""

    ids: Iterable[int] | None
    states: Iterable[State | str] | None
    kinds: Iterable[str] | None
    queues: Iterable[str] | None
    priorities: Iterable[int] | None
    group: str | None
    parent_id: int | None
    tags_all: Iterable[str] | None
    tags_any: Iterable[str] | None
    metadata: Mapping[str, Any] | None
    error: str | None
    created_after: datetime | None
    created_before: datetime | None
    run_after: datetime | None
    run_before: datetime | None
    attempted_after: datetime | None
    attempted_before: datetime | None
    finalized_after: datetime | None
    finalized_before: datetime | None


SORTS = ("id", "priority", "created_at", "run_at", "attempted_at", "finalized_at")
MAX_TERMS = 100

_LISTS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "ids": ("id", values.check_id),
    "kinds": ("kind", partial(values.check_name, what="kind")),
    "queues": ("queue", partial(values.check_name, what="queue")),
    "priorities": ("priority", partial(values.check_int, what="priority")),
}
_SINGLES: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "group": ("group_key", partial(values.check_key, what="group")),
    "parent_id": ("parent_id", values.check_id),
    "error": ("error", lambda text: values.storable(str(text))),
}
# A partial index serves only a query that repeats its predicate.
_INDEXED = {
    **dict.fromkeys(FINAL, "finalized_at IS NOT NULL"),
    State.AVAILABLE: "state = 'available'",
    State.PENDING: "state = 'pending'",
    State.RUNNING: "worker IS NOT NULL",
    State.SCHEDULED: IS_DELAYED,
    State.RETRYABLE: IS_DELAYED,
}
_NARROW = (_INDEXED[State.RUNNING], _INDEXED[State.PENDING], IS_DELAYED)


class Where:
    """A checked filter, as SQL."""

    def __init__(self, filter: Mapping[str, Any]) -> None:
        check_known(filter, list(Filter.__annotations__), "filter")
        self.params: dict[str, Any] = {}
        terms = [self._term(name, value) for name, value in filter.items() if value is not None]
        self.is_everything = not any(terms)
        self.sql = " AND ".join(term for term in terms if term) or "true"
        self.is_narrow = filter.get("parent_id") is not None or any(i in self.sql for i in _NARROW)

    def _term(self, name: str, value: Any) -> str:
        if name in _LISTS:
            column, check = _LISTS[name]
            return f"{column} IN {self._bind([check(item) for item in _items(name, value)])}"
        if name in _SINGLES:
            column, check = _SINGLES[name]
            return f"{column} = {self._bind(check(value))}"
        if name == "states":
            return _state_term(_items(name, value))
        if name == "metadata":
            if not isinstance(value, Mapping):
                raise values.refuse("the filter metadata", "a mapping", value)
            return self._contains("metadata", starmap(payloads.metadata_line, value.items()), "AND")
        if name in ("tags_all", "tags_any"):
            lines = map(payloads.tag_line, _items(name, value))
            return self._contains("tags", lines, "AND" if name == "tags_all" else "OR") or "false"
        column, _, side = name.partition("_")
        bound = self._bind(values.timestamp(value, name))
        return f"{column}_at {'>=' if side == 'after' else '<'} {bound}"

    def _contains(self, column: str, lines: Iterable[str], joiner: str) -> str:
        terms = [contains(column, self._bind(line)) for line in lines]
        if len(terms) > MAX_TERMS:
            raise InvalidInput(f"a filter may name at most {MAX_TERMS} {column} values")
        return f"({f' {joiner} '.join(terms)})" if terms else ""

    def _bind(self, value: object) -> str:
        name = f"filter{len(self.params)}"
        self.params[name] = value
        return f":{name}"


def _items(name: str, value: object) -> list[Any]:
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise values.refuse(f"the filter {name}", "a list", value)
    return list(value)


def _state_term(given: list[Any]) -> str:
    check_known(map(str, given), list(State), "state")
    states = sorted(set(map(State, given)))
    if not states:
        return "false"
    term = f"state IN ({', '.join(repr(state.value) for state in states)})"
    indexes = {_INDEXED[state] for state in states}
    return f"{term} AND {indexes.pop()}" if len(indexes) == 1 else term


class _Cursor(NamedTuple):
    sort: str
    value: int
    id: int


def page(
    where: Where, sort: str, after: str | None, limit: int
) -> Operation[tuple[list[Row], str | None]]:
    """Jobs, and the cursor of the next page if there is one. A time that is not set sorts first."""
    column = str(sort).removeprefix("-")
    check_known([column], SORTS, "sort")
    key = f"coalesce({column}, 0)" if column in ("attempted_at", "finalized_at") else column
    # "+ 0" keeps the planner on a small partial index, rather than walking every job in order.
    by_id = "id + 0" if where.is_narrow else "id"
    keys, marks = ([by_id], ":id") if column == "id" else ([key, "id"], ":value, :id")
    direction, beyond = ("ASC", ">") if column == sort else ("DESC", "<")
    order = ", ".join(f"{key} {direction}" for key in keys)
    sql, params = where.sql, where.params
    if after is not None:
        cursor = _read_cursor(after, sort)
        sql += f" AND ({', '.join(keys)}) {beyond} ({marks})"
        params = {**params, "value": cursor.value, "id": cursor.id}
    found = yield from query(
        f"""
        SELECT {rows.COLUMNS} FROM {{jobs}}
        WHERE id IN {{SELECT id FROM {{jobs}} WHERE {sql} ORDER BY {order} LIMIT {limit + 1}}}
        ORDER BY {order}
        """,
        **params,
    )
    jobs = list(starmap(Row, found[:limit]))
    if len(found) <= limit:
        return jobs, None
    last = _Cursor(sort, getattr(jobs[-1], column) or 0, jobs[-1].id)
    return jobs, base64.urlsafe_b64encode(msgspec.json.encode(last)).decode()


def _read_cursor(text: str, sort: str) -> _Cursor:
    try:
        cursor = msgspec.json.decode(base64.urlsafe_b64decode(text), type=_Cursor)
        values.check_id(cursor.value), values.check_id(cursor.id)
    except (ValueError, TypeError, msgspec.MsgspecError):
        raise values.refuse("after", "the cursor of an earlier page", text) from None
    if cursor.sort != sort:
        raise InvalidInput(f"that cursor is from a list sorted by {cursor.sort!r}, not {sort!r}")
    return cursor


def ids(where: Where, after: int, through: int) -> Operation[list[int]]:
    found = yield from query(
        f"""
        SELECT id FROM {{jobs}} WHERE {where.sql} AND id > :after AND id <= :through
        ORDER BY id LIMIT {BATCH_SIZE}
        """,
        after=after,
        through=through,
        **where.params,
    )
    return [id for (id,) in found]


def last_id() -> Operation[int]:
    ((id,),) = yield from query("SELECT max(id) FROM {jobs}")
    return id or 0


def count(where: Where) -> Operation[int]:
    ((total,),) = yield from query(
        f"SELECT count(*) FROM {{jobs}} WHERE {where.sql}", **where.params
    )
    return int(total)


def counts(final: bool) -> Operation[dict[str, dict[State, int]]]:
    states = [state for state in State if final or state not in FINAL]
    indexes = dict.fromkeys(_INDEXED[state] for state in states)
    found = yield from query(" UNION ALL ".join(map(_count_in, indexes)))
    table = {queue: dict.fromkeys(states, 0) for queue in sorted({queue for queue, *_ in found})}
    for queue, state, total in found:
        table[queue][State(state)] = total
    return table


def _count_in(index: str) -> str:
    # Naming the one state of an index spares SQLite a visit to each row.
    one_state = index.startswith("state = ")
    state, groups = (index.removeprefix("state = "), "") if one_state else ("state", ", state")
    return f"SELECT queue, {state}, count(*) FROM {{jobs}} WHERE {index} GROUP BY queue{groups}"


def waiting_kinds() -> Operation[dict[tuple[str, str], int]]:
    found = yield from query(
        " UNION ALL ".join(
            f"SELECT queue, kind, count(*) FROM {{jobs}} WHERE {_INDEXED[state]}"
            " GROUP BY queue, kind"
            for state in (State.AVAILABLE, State.PENDING, State.SCHEDULED)
        )
    )
    totals: dict[tuple[str, str], int] = {}
    for queue, kind, total in sorted(map(tuple, found)):
        totals[queue, kind] = totals.get((queue, kind), 0) + total
    return totals


@dataclass(frozen=True, slots=True)
class FailureGroup:
    """Jobs of one kind whose last error has the same first line. The filter `error` finds them."""

    kind: str
    error: str
    count: int
    latest_id: int


def failures(where: Where, limit: int) -> Operation[list[FailureGroup]]:
    found = yield from query(
        f"""
        SELECT kind, error, count(*), max(id) FROM {{jobs}} WHERE {where.sql} AND error IS NOT NULL
        GROUP BY kind, error ORDER BY 3 DESC, 4 DESC LIMIT {limit}
        """,
        **where.params,
    )
    return list(starmap(FailureGroup, found))
