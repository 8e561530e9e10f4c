"""Reading or changing the jobs that match a filter: in one statement, or a batch at a time."""

import asyncio
import math
import time
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
    Set,
)
from functools import partial
from typing import Any

from queue_runtime.client.connections import Connections
from queue_runtime.errors import Contended, InvalidInput
from queue_runtime.model.job import Job, job_of
from queue_runtime.operations.admin import control, search
from queue_runtime.operations.admin.control import Action
from queue_runtime.operations.admin.filters import Where
from queue_runtime.operations.admin.scan import Scan
from queue_runtime.operations.admin.search import FailureGroup, Grouping, Order
from queue_runtime.storage import rows
from queue_runtime.storage.operation import BATCH_SIZE, Reader
from queue_runtime.sync.forms import call_back
from queue_runtime.values import refuse


class JobPage(list[Job]):
    """A list of jobs. Pass `cursor` as `after=` for the next page; it is None on the last.

    If the time given as `within=` ran out first, `looked_to` is the last id that was looked at.
    """

    cursor: str | None = None
    looked_to: int | None = None


async def batches(reader: Reader, where: Where) -> AsyncIterator[list[int]]:
    """The ids of all matches, oldest first."""
    scan = Scan(where)
    while not scan.is_done:
        if ids := await reader.read(scan.step()):
            yield ids


async def count(reader: Reader, where: Where) -> int:
    if where.needs_reading:
        return sum([len(ids) async for ids in batches(reader, where)])
    return await reader.read(search.count(where))


async def failures(reader: Reader, where: Where, messages: int) -> list[FailureGroup]:
    grouping = Grouping()
    async for ids in batches(reader, where):
        await reader.read(grouping.add(ids))
    return grouping.largest_first(messages)


async def page(reader: Reader, where: Where, order: Order, limit: int, within: float) -> JobPage:
    result = JobPage()
    if order.column == "id" and (where.needs_reading or within < math.inf):
        scan = Scan(where, descending=order.descending, after=order.after_id)
        ids = await _first_by_id(reader, scan, limit + 1, within)
        found = await reader.read(rows.fetch(ids[:limit]))
        result += map(job_of, reversed(found) if order.descending else found)
        if len(ids) > limit:
            result.cursor = order.cursor(ids[limit - 1], ids[limit - 1])
        elif not scan.is_done:
            result.looked_to = scan.position
            result.cursor = order.cursor(scan.position, scan.position)
        return result
    if where.needs_reading:
        where = Where(await _contenders(reader, where, order, limit + 1))
    found = await reader.read(search.first_rows(where, order, limit + 1))
    result += map(job_of, found[:limit])
    if len(found) > limit:
        last = found[limit - 1]
        result.cursor = order.cursor(order.value_of(last), last.id)
    return result


async def _first_by_id(reader: Reader, scan: Scan, wanted: int, within: float) -> list[int]:
    deadline = time.monotonic() + within
    ids = await reader.read(scan.step())
    while len(ids) < wanted and not scan.is_done and time.monotonic() < deadline:
        ids += await reader.read(scan.step())
    return ids


async def _contenders(reader: Reader, where: Where, order: Order, wanted: int) -> Mapping[str, Any]:
    """A filter of ids that holds the first matches in this order, and not many more."""
    best: list[int] = []
    async for ids in batches(reader, where):
        best += ids
        if len(best) > 2 * wanted + BATCH_SIZE:
            best = await reader.read(search.first_ids(Where({"ids": best}), order, wanted))
    return {"ids": best}


async def change(
    connections: Connections, filter: Mapping[str, Any], action: Action, tx: object
) -> int:
    where = _narrowed_by_each(filter)
    if (tx := connections.joined(tx)) is not None:
        return await connections.write(partial(control.on_all, where, action), tx)
    async with connections.session() as session:
        store, changed = session.store, 0
        async for ids in batches(store, where):
            # A batch never waits for a lock, since it would hold up all of its jobs meanwhile.
            try:
                done, busy = await store.write(
                    partial(control.on_many, ids, where, action), patient=False
                )
            except Contended:
                done, busy = 0, set(ids)
            for id in sorted(busy):
                done += (
                    await store.write(partial(control.on_many, [id], where, action, wait=True))
                )[0]
            changed += done
            await asyncio.sleep(0.002)  # so that others can write
    return changed


def _narrowed_by_each(filter: Mapping[str, Any]) -> Where:
    """A search may pass over a condition that says nothing. A change would take too many jobs."""
    if not filter:
        raise InvalidInput("a bulk change needs a filter; states=list(State) names every job")
    filter = {name: list(v) if isinstance(v, Iterator) else v for name, v in filter.items()}
    for name, value in filter.items():
        if Where({name: value}).is_everything:
            raise InvalidInput(
                f"{name}={value!r} matches every job, so nothing was changed; give this filter a"
                " value, or leave it out"
            )
    return Where(filter)


async def gone(jobs: Sequence[Job], exists: Callable[[Sequence[Job]], Any]) -> list[int]:
    """Strict, because a misread answer would delete the wrong jobs."""

    def listed(answers: object) -> object:
        """A lazy answer may query a connection that belongs to the callback's thread."""
        if isinstance(answers, Iterable) and not isinstance(answers, Set | Awaitable):
            return list(answers)
        return answers

    flags = listed(await call_back(lambda: listed(exists(list(jobs)))))
    if not isinstance(flags, list) or [type(flag) for flag in flags] != [bool] * len(jobs):
        raise refuse("the answer of reap's callback", "True or False for each job, in order", flags)
    return [job.id for job, flag in zip(jobs, flags, strict=True) if not flag]
