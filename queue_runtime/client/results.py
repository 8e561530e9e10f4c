"""Waiting for jobs to end, and following them as they change. However many do, one loop asks."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from queue_runtime.client.loops import SLOWEST_POLL, Listener, Poll, SessionLoop
from queue_runtime.errors import JobNotFound, QueueError
from queue_runtime.model.explanation import Explanation, Reason
from queue_runtime.model.row import Row
from queue_runtime.operations.admin.explain import explain
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import chunks, query
from queue_runtime.storage.store import Store

logger = logging.getLogger("queue_runtime")

SUSPICIOUS_WAIT = 3.0
WATCH_INTERVAL = 0.2
"""Progress is not announced, which keeps it cheap for workers, so watchers poll."""
_IDS_PER_POLL = 5000
_SEE_EXPLAIN = "runtime.jobs.explain says why."


async def explain_within(store: Store, id: int, seconds: float) -> Explanation | str:
    """For the message of a timeout, which a slow database must not hold up."""
    with contextlib.suppress(QueueError, TimeoutError):
        async with asyncio.timeout(seconds):
            return await store.read(explain(id))
    return _SEE_EXPLAIN


class Results:
    def __init__(self, store: Store, listener: Listener) -> None:
        self._store = store
        self._listener = listener
        self._waiters: dict[int, list[asyncio.Future[Row]]] = {}
        self._progress_at = math.inf
        self._explaining = False
        self.loop = Poll(
            "waiting for results", self._step, self._waiters, store.notifier, [Topic.FINISHED]
        )

    async def final(self, id: int, timeout: float | None) -> Row:
        """The job, once it is final."""
        waiter: asyncio.Future[Row] = asyncio.get_running_loop().create_future()
        if not self._waiters:
            self._progress_at = time.monotonic()
        self._waiters.setdefault(id, []).append(waiter)
        self.loop.hurry()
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

    def awaits(self, id: int) -> bool:
        return id in self._waiters

    def answer(self, id: int, row: Row | None) -> None:
        """The job has ended, or does not exist. A worker on this loop says so without a read."""
        for waiter in self._waiters.get(id, ()):
            if not waiter.done():
                waiter.set_result(row) if row else waiter.set_exception(JobNotFound(id))

    async def _why(self, id: int) -> Explanation | str:
        """Once at a time, since thousands of waiters may give up together."""
        if self._explaining:
            return _SEE_EXPLAIN
        self._explaining = True
        try:
            return await explain_within(self._store, id, 0.25)
        finally:
            self._explaining = False

    async def _warn_if_unserved(self) -> None:
        """Once in a stall: a program that waits with no worker running would hang in silence."""
        if self._waiters and time.monotonic() - self._progress_at > SUSPICIOUS_WAIT:
            with contextlib.suppress(JobNotFound):
                why = await self._store.read(explain(next(iter(self._waiters))))
                self._progress_at = math.inf
                if why.reason in (Reason.NO_WORKER, Reason.UNKNOWN_KIND):
                    logger.warning("still waiting for a result. %s", why)

    async def _ask(self, ids: Sequence[int]) -> bool:
        """Answer the waiters of those that have ended. Gives whether any has not."""
        ended = await self._store.read(rows.ended(ids))
        for id, row in ended.items():
            self.answer(id, row)
        return len(ended) < len(ids)

    async def _step(self) -> float | None:
        started = time.monotonic()
        unfinished = False
        unanswered = [id for id, own in self._waiters.items() if not all(w.done() for w in own)]
        for ids in chunks(unanswered, _IDS_PER_POLL):
            unfinished |= await self._ask(ids)
        if not unfinished:
            return None
        self._listener.start()
        await self._warn_if_unserved()
        if len(self._waiters) > 100:  # so that asking never takes most of the time
            await asyncio.sleep(2 * (time.monotonic() - started))
        return self.loop.next_interval()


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
        self.loop = SessionLoop("watching jobs", self._step)

    async def follow(self, id: int) -> AsyncGenerator[Row]:
        self.loop.start()
        watcher = _Watcher()
        self._by_job.setdefault(id, set()).add(watcher)
        self.loop.wake()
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

    async def _step(self) -> float | None:
        started = time.monotonic()
        for ids in chunks(list(self._by_job), _IDS_PER_POLL):
            await self._poll(ids)
        # However often newcomers wake it, asking never takes most of the time.
        await asyncio.sleep(min(3 * (time.monotonic() - started), 1))
        return WATCH_INTERVAL if self._by_job else None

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
