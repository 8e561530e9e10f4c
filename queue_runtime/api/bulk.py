"""Changing every job that matches a filter, a batch at a time."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from functools import partial
from typing import Any

from queue_runtime.api import finding
from queue_runtime.client.connections import Connections
from queue_runtime.client.twins import call_back
from queue_runtime.errors import Contended, InvalidInput
from queue_runtime.model.job import Job
from queue_runtime.model.values import refuse
from queue_runtime.operations.admin import control
from queue_runtime.operations.admin.control import Action
from queue_runtime.operations.admin.filters import Where


async def change(
    connections: Connections, filter: Mapping[str, Any], action: Action, tx: object
) -> int:
    where = Where(filter)
    if where.is_everything:
        raise InvalidInput("a bulk change needs a filter; states=list(State) names every job")
    if (tx := connections.joined(tx)) is not None:
        return await connections.write(partial(control.on_all, where, action), tx)
    async with connections.session() as session:
        store, changed = session.store, 0
        async for ids in finding.batches(store, where):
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
            await asyncio.sleep(0.002)  # other writers' turn
    return changed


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
