"""Going through the jobs that match a filter, by id, in statements that each end soon.

One long statement would keep a snapshot open, and on SQLite hold up this process's other reads.
"""

import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence

from queue_runtime.driver import Rows
from queue_runtime.operations.admin.filters import Where, latest_message
from queue_runtime.storage.operation import BATCH_SIZE, Operation, dialect, query
from queue_runtime.values import MAX_ID

FEW = 50_000
"""If an index leaves no more jobs than this, only those are looked at."""

_WIDEST = 32_000
_STATEMENT_SECONDS = 0.02
_READ_CHARACTERS = 4_000_000


class Scan:
    """It starts beyond the id `after`, and leaves out jobs that are enqueued once it has begun."""

    def __init__(self, where: Where, *, descending: bool = False, after: int | None = None) -> None:
        self.is_done = False
        self.position = (MAX_ID if descending else 0) if after is None else after
        """The last id that it has looked at."""
        self._where = where
        self._descending = descending
        self._listed = where.ids
        self._newest: int | None = None
        self._width = BATCH_SIZE

    def step(self) -> Operation[list[int]]:
        """The next matches in order, a batch at most. There may be none though it is not done."""
        if self._newest is None:
            ((newest,),) = yield from query("SELECT max(id) FROM {jobs}")
            self._newest = newest or 0
            if self._listed is None:
                self._listed = yield from _few(self._where)
        if self._listed is None:
            found = yield from self._next_stretch()
        else:
            found = yield from matching(self._next_listed(self._listed), self._where)
        return sorted(found, reverse=self._descending)

    def _next_listed(self, listed: list[int]) -> list[int]:
        if self._descending:
            end = bisect_left(listed, self.position)
            ids, self.is_done = listed[max(end - BATCH_SIZE, 0) : end][::-1], end <= BATCH_SIZE
        else:
            start = bisect_right(listed, self.position)
            ids, self.is_done = (
                listed[start : start + BATCH_SIZE],
                len(listed) - start <= BATCH_SIZE,
            )
        self.position = ids[-1] if ids else self.position
        return ids

    def _next_stretch(self) -> Operation[list[int]]:
        """Its end is found by counting jobs, since pruning leaves gaps of any size among ids."""
        beyond, within, order = ("<", ">=", "DESC") if self._descending else (">", "<=", "ASC")
        stretch = f"id {beyond} :position AND id {within} :edge"
        end = 0 if self._descending else self._newest or 0
        started = time.monotonic()
        edges = yield from query(
            f"SELECT id FROM {{jobs}} WHERE {stretch} ORDER BY id {order} LIMIT 1 OFFSET :width",
            position=self.position,
            edge=end,
            width=self._width,
        )
        edge, counted = edges[0][0] if edges else end, time.monotonic()
        likely = yield from _likely(
            self._where,
            stretch,
            f"ORDER BY id {order} LIMIT {BATCH_SIZE}",
            position=self.position,
            edge=edge,
        )
        # The first statement stands for the round trip, which a narrower stretch would not shorten.
        is_slow = time.monotonic() - counted > _STATEMENT_SECONDS + 2 * (counted - started)
        is_full = len(likely) == BATCH_SIZE
        self.position, self.is_done = likely[-1][0] if is_full else edge, not (edges or is_full)
        width = self._width // 2 if is_slow or is_full else self._width * 2
        self._width = min(max(width, BATCH_SIZE), _WIDEST)
        return (yield from _accepted(self._where, likely))


def _few(where: Where) -> Operation[list[int] | None]:
    if where.indexed is None:
        return None
    some = f"SELECT id FROM {{jobs}} WHERE {where.indexed} LIMIT {FEW + 1}"
    ((count,),) = yield from query(f"SELECT count(*) FROM ({some}) AS few", **where.params)
    ids = (yield from query(some, **where.params)) if 0 < count <= FEW else []
    return None if max(count, len(ids)) > FEW else sorted(id for (id,) in ids)


def matching(ids: Sequence[int], where: Where) -> Operation[list[int]]:
    """Those of these jobs that match now, in order. The filter's own `ids` are not checked."""
    likely = yield from _likely(where, "id IN :ids", "ORDER BY id", ids=list(ids))
    return (yield from _accepted(where, likely))


def _likely(where: Where, among: str, order: str, **params: object) -> Operation[Rows]:
    """The id of each job that SQL cannot rule out, and how much there is to read of it."""
    return (
        yield from query(
            f"""
            SELECT id, {"length(args)" if where.reads_args else "0"} FROM {{jobs}}
            WHERE {among} AND {where.of_each_row((yield from dialect()))} {order}
            """,
            **where.params,
            **params,
        )
    )


def _accepted(where: Where, likely: Rows) -> Operation[list[int]]:
    if not where.needs_reading:
        return [id for id, _ in likely]
    columns = (
        f"{'args' if where.reads_args else 'NULL'}, error, {latest_message((yield from dialect()))}"
    )
    accepted = []
    for ids in _portions(likely):
        found = yield from query(
            f"SELECT id, kind, {columns} FROM {{jobs}} WHERE id IN :ids", ids=ids
        )
        accepted += [id for id, *texts in found if where.accepts(*texts)]
    return sorted(accepted)


def _portions(likely: Rows) -> Iterator[list[int]]:
    """Arguments can be large, so only so many characters of them are in memory at once."""
    ids, size = [], 0
    for id, length in likely:
        ids.append(id)
        size += length
        if size >= _READ_CHARACTERS:
            yield ids
            ids, size = [], 0
    if ids:
        yield ids
