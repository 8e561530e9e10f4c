"""Following jobs as they change. However many are watched, one loop asks."""

import asyncio
import contextvars
import time
from collections.abc import AsyncGenerator, Sequence
from typing import Any

from queue_runtime.client.loops import Loop
from queue_runtime.errors import JobNotFound
from queue_runtime.model.row import Row
from queue_runtime.storage import rows
from queue_runtime.storage.operation import chunks, query
from queue_runtime.storage.store import Store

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
            self._task = asyncio.create_task(self._loop.run(), context=contextvars.Context())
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
