"""Storing a job's items behind its handler, which does not wait for them."""

import asyncio
import copy
from functools import partial

from queue_runtime.event_loop import start_task
from queue_runtime.model.stream_parts import Part
from queue_runtime.model.streams import Head, Item
from queue_runtime.operations.workflows import streams
from queue_runtime.operations.workflows.streams import StreamWrite
from queue_runtime.storage.store import rolls_back
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.worker.attempt.attempt import Attempt

_PAUSE = 0.005
"""Between a job's writes, or as long as the last one took, so that items gather under load."""
_OUTAGE_PAUSE = 0.25

_WRITES = BatchedOperation(streams.store)


class Outbox:
    """What has yet to be stored. One write is under way at a time, in the worker's next commit."""

    def __init__(self, attempt: Attempt) -> None:
        self.size = 0
        self.error: Exception | None = None
        """Why the last write failed."""
        self.is_closed = False
        """Whether the run has ended, or has lost its claim."""
        self._attempt = attempt
        self._heads: dict[str, Head] = {}
        self._items: list[Item] = []
        self._parts: dict[tuple[str, str], Part] = {}
        self._added = self._stored = self._awaited = 0
        self._task: asyncio.Task[None] | None = None
        self._pause: asyncio.Future[None] | None = None
        self._waiters: list[asyncio.Future[None]] = []

    @property
    def has_unstored(self) -> bool:
        return self._stored < self._added and not (self.is_closed or self._attempt.phase.is_over)

    def add(self, head: Head, item: Item | None = None) -> None:
        if rolls_back.get():  # a dry run has no claim to write under
            return
        self._heads[head.name] = head
        if item:
            self._items.append(item)
            self.size += item.size
        self._added += 1
        self._task = self._task or start_task(self._run())

    def add_part(self, part: Part) -> None:
        """It is stored with its stream's head, which must be added too."""
        self._parts[part.stream, part.label] = part

    def unstored(self) -> StreamWrite:
        """Any thread may ask. Storing it elsewhere as well is harmless."""
        row = self._attempt.rows[0]
        parts = list(map(copy.copy, list(self._parts.values())))
        heads = list(map(copy.copy, list(self._heads.values())))
        last = {head.name: head.last for head in heads}
        items = [item for item in self._items[:] if item.number <= last.get(item.stream, 0)]
        return StreamWrite(row.id, row.token, heads, items, parts)

    async def flush(self) -> None:
        """Wait until all that has been emitted so far is stored. Raises if a write fails."""
        self._awaited = wanted = self._added
        while self._stored < wanted and self._task:
            if not self.error:
                _end(self._pause)
            self._waiters.append(written := asyncio.get_running_loop().create_future())
            await written
            if self.error:
                raise self.error

    async def _run(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            while self.has_unstored:
                started = loop.time()
                await self._write()
                self._tell_waiters()
                if self.error or self._awaited <= self._stored:
                    pause = _OUTAGE_PAUSE if self.error else max(_PAUSE, loop.time() - started)
                    self._pause = loop.create_future()
                    timer = loop.call_later(min(pause, _OUTAGE_PAUSE), _end, self._pause)
                    await self._pause
                    timer.cancel()
        finally:
            self._task = None
            self._tell_waiters()

    async def _write(self) -> None:
        services, write, added = self._attempt.services, self.unstored(), self._added
        try:
            if not await services.writer.submit(_WRITES, write):  # its job may only be locked
                (is_held,) = await services.store.write(partial(streams.store, [write], wait=True))
                self.is_closed |= not is_held
        except Exception as error:
            self.error = error
            return
        self.error, self._stored = None, added
        self.size -= sum(item.size for item in write.items)
        del self._items[: len(write.items)]
        for part in write.parts:
            if self._parts[part.stream, part.label] == part:
                del self._parts[part.stream, part.label]
        changed = {stream for stream, _ in self._parts}
        for head in write.heads:
            if self._heads[head.name] == head and head.name not in changed:
                del self._heads[head.name]

    def _tell_waiters(self) -> None:
        waiters, self._waiters = self._waiters, []
        for waiter in waiters:
            _end(waiter)


def _end(future: asyncio.Future[None] | None) -> None:
    if future and not future.done():
        future.set_result(None)
