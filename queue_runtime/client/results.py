"""Waiting for jobs to end, and following them as they change. However many do, one loop asks."""

import asyncio
import contextlib
import contextvars
import logging
import math
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from queue_runtime.client.loops import Listener, Loop
from queue_runtime.errors import JobNotFound, QueueError
from queue_runtime.event_loop import start_task
from queue_runtime.model.explanation import Explanation, Reason
from queue_runtime.model.row import Row
from queue_runtime.operations.admin.explain import explain
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import chunks, query
from queue_runtime.storage.store import Store

logger = logging.getLogger("queue_runtime")

SUSPICIOUS_WAIT = 3.0
FIRST_POLL = 0.02
SLOWEST_POLL = 0.5


class Results:
    def __init__(self, store: Store, listener: Listener) -> None:
        self._store = store
        self._listener = listener
        self._waiters: dict[int, list[asyncio.Future[Row]]] = {}
        self._interval = FIRST_POLL
        self._progress_at = math.inf
        self._explaining = False
        self._loop = Loop("waiting for results", self._step)
        self._task: asyncio.Task[None] | None = None

    async def final(self, id: int, timeout: float | None) -> Row:
        """The job, once it is final."""
        if self._task is None:
            self._task = start_task(self._run(), context=contextvars.Context())
        waiter: asyncio.Future[Row] = asyncio.get_running_loop().create_future()
        if not self._waiters:
            self._progress_at = time.monotonic()
        self._waiters.setdefault(id, []).append(waiter)
        self._hurry()
        try:
            await asyncio.wait([waiter], timeout=timeout)
            if not waiter.done() and timeout is not None and timeout < SLOWEST_POLL:
                await self._ask([id])  # the loop may not have asked even once
            if waiter.done():
                return waiter.result()
            raise TimeoutError(f"job {id} did not end within {timeout:g} s. {await self._why(id)}")
        finally:
            waiter.cancel()
            self._waiters[id].remove(waiter)
            if not self._waiters[id]:
                del self._waiters[id]

    async def _why(self, id: int) -> Explanation | str:
        """Best effort, and once at a time, since thousands of waiters may give up together."""
        if not self._explaining:
            self._explaining = True
            try:
                with contextlib.suppress(QueueError, TimeoutError):
                    async with asyncio.timeout(0.25):
                        return await self._store.read(explain(id))
            finally:
                self._explaining = False
        return "runtime.jobs.explain says why."

    async def _warn_if_unserved(self) -> None:
        """Once in a stall: a program that waits with no worker running would hang in silence."""
        if self._waiters and time.monotonic() - self._progress_at > SUSPICIOUS_WAIT:
            with contextlib.suppress(JobNotFound):
                why = await self._store.read(explain(next(iter(self._waiters))))
                self._progress_at = math.inf
                if why.reason in (Reason.NO_WORKER, Reason.UNKNOWN_KIND):
                    logger.warning("still waiting for a result. %s", why)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _run(self) -> None:
        with self._store.notifier.subscribed(Topic.FINISHED, self._hurry):
            await self._loop.run()

    def _hurry(self) -> None:
        """Workers do not announce every job, so a hint is followed by a few quick polls."""
        if self._waiters:
            self._interval = FIRST_POLL
            self._loop.wake()

    async def _ask(self, ids: Sequence[int]) -> bool:
        """Answer the waiters of those that have ended. Gives whether any has not."""
        ended = await self._store.read(rows.ended(ids))
        for id, row in ended.items():
            for waiter in self._waiters.get(id, ()):
                with contextlib.suppress(asyncio.InvalidStateError):
                    waiter.set_result(row) if row else waiter.set_exception(JobNotFound(id))
        return len(ended) < len(ids)

    async def _step(self) -> float | None:
        started = time.monotonic()
        unfinished = False
        for ids in chunks(list(self._waiters), 5000):
            unfinished |= await self._ask(ids)
        if not unfinished:
            return None
        self._listener.start()
        await self._warn_if_unserved()
        if len(self._waiters) > 100:  # so that asking never takes most of the time
            await asyncio.sleep(2 * (time.monotonic() - started))
        self._interval = min(self._interval * 1.5, SLOWEST_POLL)
        return self._interval


INTERVAL = 0.2
"""Progress is not announced, which keeps it cheap for workers, so watchers poll."""

_IDS_PER_POLL = 5000


class _Watcher:
    """It holds only the latest change, so one that falls behind costs no memory."""

    def __init__(self) -> None:
        self.seen: tuple[Any, ...] | None = None
        self._latest: Row | None = None
        self._changed = asyncio.Event()

    def tell(self, row: Row | None) -> None:
        seen = (row.state, row.progress, row.metadata) if row else ()
        if seen != self.seen:
            self.seen, self._latest = seen, row
            self._changed.set()

    async def next(self) -> Row | None:
        await self._changed.wait()
        self._changed.clear()
        return self._latest


class Watchers:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._by_job: dict[int, set[_Watcher]] = {}
        self._loop = Loop("watching jobs", self._step)
        self._task: asyncio.Task[None] | None = None

    async def follow(self, id: int) -> AsyncGenerator[Row]:
        if self._task is None:
            self._task = start_task(self._loop.run(), context=contextvars.Context())
        watcher = _Watcher()
        self._by_job.setdefault(id, set()).add(watcher)
        self._loop.wake()
        try:
            while row := await watcher.next():
                yield row
                if row.is_final:
                    return
            raise JobNotFound(id)
        finally:
            self._by_job[id].remove(watcher)
            if not self._by_job[id]:
                del self._by_job[id]

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _step(self) -> float | None:
        started = time.monotonic()
        for ids in chunks(list(self._by_job), _IDS_PER_POLL):
            await self._poll(ids)
        # However often newcomers wake it, asking never takes most of the time.
        await asyncio.sleep(min(3 * (time.monotonic() - started), 1))
        return INTERVAL if self._by_job else None

    async def _poll(self, ids: Sequence[int]) -> None:
        sql = "SELECT id, state, progress, metadata FROM {jobs} WHERE id IN :ids"
        now = {id: tuple(rest) for id, *rest in await self._store.read(query(sql, ids=list(ids)))}
        changed = [
            id for id in ids if any(w.seen != now.get(id, ()) for w in self._by_job.get(id, ()))
        ]
        for some in chunks(changed):
            # Whoever comes during the read may already know of something later.
            asked = {id: list(self._by_job.get(id, ())) for id in some}
            found = {row.id: row for row in await self._store.read(rows.fetch(some))}
            for id, watchers in asked.items():
                for watcher in watchers:
                    watcher.tell(found.get(id))
