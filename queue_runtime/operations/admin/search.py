"""Listing and counting jobs in one statement, and grouping the failed ones by cause."""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from heapq import nsmallest
from itertools import starmap
from typing import NamedTuple

import msgspec

from queue_runtime import values
from queue_runtime.arguments.payloads import read
from queue_runtime.errors import InvalidInput
from queue_runtime.model import causes
from queue_runtime.model.options import check_known
from queue_runtime.model.row import FINAL, Row, State
from queue_runtime.operations.admin.filters import DUE, INDEXED, Where, latest_message
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, dialect, query

SORTS = (
    "id",
    "priority",
    "created_at",
    "run_at",
    "attempted_at",
    "finalized_at",
    "wait",
    "run_time",
)

_KEYS = {
    "run_at": DUE,
    "attempted_at": "coalesce(attempted_at, 0)",
    "finalized_at": "coalesce(finalized_at, 0)",
    "wait": f"coalesce(attempted_at - {DUE}, 0)",
    "run_time": "coalesce(finalized_at - attempted_at, 0)",
}


class _Cursor(NamedTuple):
    sort: str
    value: int
    id: int


class Order:
    """A checked sort, and the place in it where a page begins. A time that is not set is first."""

    def __init__(self, sort: str, after: str | None) -> None:
        self.column = values.text_of(sort, "sort").removeprefix("-")
        check_known([self.column], SORTS, "sort")
        self.descending = self.column != sort
        self._sort = sort
        start = None if after is None else _read_cursor(after, sort)
        self.after_id = start.id if start else None
        self.params = {"value": start.value, "id": start.id} if start else {}

    def value_of(self, job: Row) -> int:
        """The job's key in this order, as the SQL has it."""
        started, ended = job.attempted_at, job.finalized_at
        if self.column == "wait":
            return 0 if started is None else started - job.due
        if self.column == "run_time":
            return 0 if started is None or ended is None else ended - started
        return job.due if self.column == "run_at" else getattr(job, self.column) or 0

    def cursor(self, value: int, id: int) -> str:
        text = msgspec.json.encode(_Cursor(self._sort, value, id))
        return base64.urlsafe_b64encode(text).decode()

    def select(self, where: Where, limit: int) -> tuple[str, str]:
        """SQL for the ids of the first matches, and for their order."""
        column = self.column
        key = _KEYS.get(column, column)
        # "+ 0" keeps the planner on a small partial index, rather than walking every job in order.
        by_id = "id + 0" if where.is_narrow else "id"
        keys, marks = ([by_id], ":id") if column == "id" else ([key, "id"], ":value, :id")
        direction, beyond = ("DESC", "<") if self.descending else ("ASC", ">")
        order = ", ".join(f"{key} {direction}" for key in keys)
        start = f"AND ({', '.join(keys)}) {beyond} ({marks})" if self.params else ""
        ids = f"SELECT id FROM {{jobs}} WHERE {where.sql} {start} ORDER BY {order} LIMIT {limit}"
        return ids, order


def _read_cursor(text: str, sort: str) -> _Cursor:
    try:
        cursor = msgspec.json.decode(base64.urlsafe_b64decode(text), type=_Cursor)
        values.check_id(cursor.value), values.check_id(cursor.id)
    except (ValueError, TypeError, msgspec.MsgspecError):
        raise values.refuse("after", "the cursor of an earlier page", text) from None
    if cursor.sort != sort:
        raise InvalidInput(f"that cursor is from a list sorted by {cursor.sort!r}, not {sort!r}")
    return cursor


def first_ids(where: Where, order: Order, limit: int) -> Operation[list[int]]:
    sql, _ = order.select(where, limit)
    return [id for (id,) in (yield from query(sql, **where.params, **order.params))]


def first_rows(where: Where, order: Order, limit: int) -> Operation[list[Row]]:
    ids, by = order.select(where, limit)
    found = yield from query(
        f"SELECT {rows.COLUMNS} FROM {{jobs}} WHERE id IN {{{ids}}} ORDER BY {by}",
        **where.params,
        **order.params,
    )
    return list(starmap(Row, found))


def count(where: Where) -> Operation[int]:
    ((total,),) = yield from query(
        f"SELECT count(*) FROM {{jobs}} WHERE {where.sql}", **where.params
    )
    return int(total)


def counts(final: bool) -> Operation[dict[str, dict[State, int]]]:
    states = [state for state in State if final or state not in FINAL]
    indexes = dict.fromkeys(INDEXED[state] for state in states)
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
            f"SELECT queue, kind, count(*) FROM {{jobs}} WHERE {INDEXED[state]}"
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
    """Jobs of one kind whose last errors have one cause. The filter `error` finds just these.

    `error` has `<*>` where their messages differ, and `example` is the latest one's first line.
    They have `distinct` messages. `messages` counts the jobs with each of the commonest, and the
    filter `message` finds those.
    """

    kind: str
    error: str
    count: int
    latest_id: int
    example: str = ""
    distinct: int = 1
    messages: dict[str, int] = field(default_factory=dict, hash=False)


@dataclass(slots=True)
class _Members:
    count: int = 0
    latest: tuple[int, str] = (0, "")
    headlines: set[str] = field(default_factory=set)
    messages: Counter[str] = field(default_factory=Counter)


class Grouping:
    def __init__(self) -> None:
        self._groups: dict[tuple[str, str], _Members] = {}

    def add(self, ids: Sequence[int]) -> Operation[None]:
        found = yield from query(
            f"""
            SELECT kind, error, {latest_message((yield from dialect()))}, count(*), max(id)
            FROM {{jobs}} WHERE id IN :ids AND error IS NOT NULL GROUP BY 1, 2, 3
            """,
            ids=list(ids),
        )
        for kind, headline, message, count, latest in found:
            text = read(message, str, headline)
            members = self._groups.setdefault((kind, causes.cause_of(text)), _Members())
            members.messages[causes.one_line(text)] += count
            members.count += count
            members.latest = max(members.latest, (latest, headline))
            members.headlines.add(headline)

    def largest_first(self, messages: int) -> list[FailureGroup]:
        """A group goes by its first line if it has only one, and shares that with no other."""
        uses = Counter(
            (kind, line) for (kind, _), m in self._groups.items() for line in m.headlines
        )
        groups = []
        for (kind, cause), members in self._groups.items():
            id, line = members.latest
            is_its_own = len(members.headlines) == 1 and uses[kind, line] == 1
            error = line if is_its_own and not causes.is_cause(line) else causes.as_filter(cause)
            commonest = nsmallest(messages, members.messages.items(), key=lambda m: (-m[1], m[0]))
            distinct = len(members.messages)
            groups.append(
                FailureGroup(kind, error, members.count, id, line, distinct, dict(commonest))
            )
        return sorted(groups, key=lambda group: (-group.count, -group.latest_id))
