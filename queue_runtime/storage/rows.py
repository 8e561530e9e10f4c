"""Reading, locking and writing rows of the jobs table.

Most operations are the same three steps: `lock` some rows, pass them through the state machine,
and `save` the changes.
"""

import typing
from collections.abc import Collection, Iterable, Iterator, Sequence
from enum import IntEnum
from functools import lru_cache
from itertools import compress, islice, repeat, starmap
from operator import itemgetter, ne
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import astuple

from queue_runtime.driver import Batch, Rows, Statement
from queue_runtime.errors import JobNotFound
from queue_runtime.model.row import Row, policy_of
from queue_runtime.storage.effects import Change, Effects
from queue_runtime.storage.operation import Operation, Queued, chunks, dialect, execute, query

_NAMES = Row.__struct_fields__
_TYPES = {n: (typing.get_args(t) or [t])[0] for n, t in typing.get_type_hints(Row).items()}

COLUMNS = ", ".join(_NAMES)
WITHOUT_ARGS = COLUMNS.replace(" args,", " '',")
"""Arguments can be large, and the state machine never reads them."""
_BARE = _NAMES[: _NAMES.index("finalized_at")]
_NOTHING_MORE = (None,) * (len(_NAMES) - len(_BARE))
_KEYS = ("unique_key", "unique_rule", "held_key")
_USUAL = (*_BARE, "headers", *_KEYS, "group_key", "place", "standing", "gate", "parent_id", "round")

CLAIM_BYTES = 16 * 1024 * 1024
"""A claim takes no further job once it has this many bytes of arguments."""
JOBS_PER_READ = 20
"""Arguments can be large, so work on many whole jobs has only this many in memory at once."""
_STATEMENT_ROWS = 5000
_STATEMENT_BYTES = 32 * 1024 * 1024

Key: TypeAlias = tuple[str, str | None]
"""A kind and a unique key."""


class Locked(NamedTuple):
    """`now` is 0 if there are no rows. `busy` has the ids that another transaction holds."""

    now: int
    rows: dict[int, Row]
    busy: set[int]


class Width(IntEnum):
    """How many columns a job needs. Reading no more than those makes a claim much cheaper."""

    BARE = 0
    USUAL = 1
    WHOLE = 2

    @property
    def columns(self) -> str:
        """After them comes the width that each job really needs."""
        return _COLUMNS_OF[self]

    def rows(self, found: Rows) -> list[Row]:
        """Each of `found` starts with the `columns`."""
        if self is Width.USUAL:
            return [Row(*_spread((*values, None))) for values in found]
        count = len(_NAMES if self is Width.WHOLE else _BARE)
        return [Row(*values[:count]) for values in found]


def _any_of(names: Iterable[str]) -> str:
    return " OR ".join(f"{name} IS NOT NULL" for name in names)


_NEEDED = f"""
    CASE WHEN {_any_of(name for name in _NAMES if name not in _USUAL)} THEN {Width.WHOLE:d}
    WHEN {_any_of(_USUAL[len(_BARE) :])} THEN {Width.USUAL:d} ELSE {Width.BARE:d} END
"""
_COLUMNS_OF = [", ".join([*names, _NEEDED]) for names in (_BARE, _USUAL, _NAMES)]
_spread = itemgetter(*[_USUAL.index(name) if name in _USUAL else -1 for name in _NAMES])


def within_claim_bytes(sized: str) -> str:
    """A condition for the first jobs of a query that selects their `id` and `size`, in order."""
    return f"""id IN {{
        SELECT id FROM (
            SELECT id, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size AS ahead
            FROM ({sized}) AS sized
        ) AS summed WHERE ahead < {CLAIM_BYTES}
    }}"""


def fetch(ids: Collection[int], *, args: bool = True) -> Operation[list[Row]]:
    """Those of the jobs that exist, oldest first."""
    columns = COLUMNS if args else WITHOUT_ARGS
    found = yield from query(f"SELECT {columns} FROM {{jobs}} WHERE id IN :ids", ids=list(ids))
    return sorted(starmap(Row, found), key=lambda row: row.id)


def get(id: int) -> Operation[Row]:
    for row in (yield from fetch([id])):
        return row
    raise JobNotFound(id)


def holders(keys: Collection[Key]) -> Operation[tuple[int, dict[Key, Row]]]:
    """The time, and who holds each key. Nothing is locked: a duplicate must not hold a job up."""
    if not keys:
        return 0, {}
    found = yield from query(
        f"""
        SELECT {WITHOUT_ARGS}, {{now}} FROM :keys AS wanted CROSS JOIN {{jobs}}
        WHERE kind = wanted_kind AND held_key = wanted_key
        """,
        keys=Batch.of_rows((("wanted_kind", str), ("wanted_key", str)), keys),
    )
    held = [Row(*values[:-1]) for values in found]
    return found[0][-1] if found else 0, {(row.kind, row.held_key): row for row in held}


def ended(ids: Sequence[int]) -> Operation[dict[int, Row | None]]:
    """Those of the jobs that are final, or None for those that do not exist."""
    found = yield from query(
        f"""
        SELECT wanted, {COLUMNS} FROM :ids AS ids LEFT JOIN {{jobs}} ON {{id = wanted}}
        WHERE id IS NULL OR finalized_at IS NOT NULL
        """,
        ids=Batch((("wanted", int),), [ids]),
    )
    return {id: Row(*values) if values[0] else None for id, *values in found}


def lock(ids: Collection[int], *, wait: bool = False) -> Operation[Locked]:
    """Lock jobs, without their arguments. Only an operator's own call may `wait` for one."""
    if not ids:
        return Locked(0, {}, set())
    clause = "ORDER BY id {for_update}" if wait else "{skip_locked}"
    found = yield from query(
        f"SELECT {WITHOUT_ARGS}, {{now}} FROM {{jobs}} WHERE id IN :ids {clause}", ids=list(ids)
    )
    rows = {values[0]: Row(*values[:-1]) for values in found}
    busy: set[int] = set()
    if not wait and (missing := [id for id in ids if id not in rows]):
        present = yield from query("SELECT id FROM {jobs} WHERE id IN :ids", ids=missing)
        busy = {id for (id,) in present}
    return Locked(found[0][-1] if found else 0, rows, busy)


def save(changes: Iterable[Change]) -> Operation[None]:
    """Write the columns that changed, and record the changes for their effects."""
    changed = [(before, after) for before, after in changes if before != after]
    for chunk in chunks(changed, _STATEMENT_ROWS):
        old = zip(*[astuple(before) for before, _ in chunk], strict=True)
        new = dict(zip(_NAMES, zip(*[astuple(a) for _, a in chunk], strict=True), strict=True))
        names = tuple(name for name, was in zip(_NAMES, old, strict=True) if new[name] != was)
        sql, columns = _update(names)
        yield from execute(sql, rows=Batch(columns, [new[name] for name in ("id", *names)]))
    yield Effects(changes=changed)


@lru_cache(256)
def _update(names: tuple[str, ...]) -> tuple[str, tuple[tuple[str, type], ...]]:
    values = {name: f"new_{name}" for name in names}
    if "args" in values:
        values["args"] = "coalesce(nullif(new_args, ''), args)"
    assignments = ", ".join(f"{name} = {value}" for name, value in values.items())
    sql = f"UPDATE {{jobs}} SET {assignments} FROM :rows AS changed WHERE {{id = new_id}}"
    return sql, tuple((f"new_{name}", _TYPES[name]) for name in ("id", *names))


def insert(rows: Sequence[Row], announce: Collection[str] = ()) -> Operation[list[int]]:
    """Insert rows, and give the ids of those whose unique key was free, in ascending order.

    Rows without ids are timed from the moment 0: the statement adds the clock.
    """
    ids: list[int] = []
    for chunk in statement_sized(rows):
        values = _given(chunk)
        sql, columns = _insert(tuple(values))
        statement = Statement(sql, {"rows": Batch(columns, list(values.values()))}, announce)
        if "id" in values and "held_key" not in values:  # nothing can refuse them
            yield Queued(statement)
            ids += values["id"]
        else:
            ids += [id for (id,) in (yield statement)]
    return sorted(ids)


def insert_under_last_id(row: Row, announce: Collection[str], where: str) -> Operation[bool]:
    """Insert a row that is timed from the moment 0, with the id that `next_ids` last gave.

    That is also its place in its group. Gives whether it met the condition `where`, in which it is
    `born`, and its unique key was free.
    """
    values = _given([row])
    expires = policy_of(row).expires is not None
    sql, columns = _insert(tuple(values), (yield from dialect()).last_id, expires, where)
    return bool((yield Statement(sql, {"rows": Batch(columns, list(values.values()))}, announce)))


def _given(rows: Sequence[Row]) -> dict[str, tuple[Any, ...]]:
    """The columns that any of the rows has a value for."""
    whole, count = list(map(astuple, rows)), len(_BARE)
    if all(values[count:] == _NOTHING_MORE for values in whole):
        columns = list(islice(zip(*whole, strict=True), count))
    else:
        columns = list(zip(*whole, strict=True))
    are_given = map(ne, columns, repeat((None,) * len(rows)))
    values = dict(compress(zip(_NAMES, columns, strict=False), are_given))
    if not any(values["id"]):
        del values["id"]
    return values


@lru_cache(256)
def _insert(
    names: tuple[str, ...], id: str | None = None, expires: bool = False, where: str = "true"
) -> tuple[str, tuple[tuple[str, type], ...]]:
    values = {name: name for name in names}
    if "id" not in names:
        times = ("created_at", "run_at", *["start_by"] * expires)
        values |= {name: f"{name} + moment" for name in times}
    if id:
        values |= dict.fromkeys(["id", *["place"] * ("group_key" in names)], id)
    conflict = "ON CONFLICT (kind, held_key) WHERE held_key IS NOT NULL DO NOTHING"
    sql = f"""
        INSERT INTO {{jobs}} ({", ".join(values)}) SELECT {", ".join(values.values())}
        FROM (SELECT {{now}} AS moment) AS clock CROSS JOIN :rows AS born WHERE {where}
        {conflict if "held_key" in names else ""} RETURNING id
    """
    return sql, tuple((name, _TYPES[name]) for name in names)


def statement_sized(rows: Sequence[Row]) -> Iterator[Sequence[Row]]:
    for chunk in chunks(rows, _STATEMENT_ROWS):
        if len(chunk) == 1 or sum([len(row.args) for row in chunk]) <= _STATEMENT_BYTES:
            yield chunk
        else:
            yield from statement_sized(chunk[: len(chunk) // 2])
            yield from statement_sized(chunk[len(chunk) // 2 :])


def next_ids(count: int) -> Operation[Sequence[int]]:
    """Ids for jobs still to be inserted. They also serve as places at the back of a group."""
    ids = sorted(id for (id,) in (yield from query((yield from dialect()).next_ids, count=count)))
    return ids if len(ids) == count else range(ids[-1] - count + 1, ids[-1] + 1)


def remove(ids: Collection[int]) -> Operation[None]:
    """Delete locked jobs, with their steps and whatever else is stored for them."""
    if ids:
        yield from execute("DELETE FROM {jobs} WHERE id IN :ids", ids=list(ids))
        yield from forget_steps(ids)
        yield Effects(deleted=ids)


def forget_steps(ids: Collection[int]) -> Operation[None]:
    if ids:
        yield from execute("DELETE FROM {steps} WHERE job_id IN :ids", ids=list(ids))
