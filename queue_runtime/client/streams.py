"""Following jobs' streams. However many readers there are, one loop asks for them all.

A reader asks for a page only when it has used up the last, so a slow one costs nothing.
"""

import asyncio
import contextvars
import time
from collections.abc import AsyncGenerator, Sequence
from itertools import chain

from queue_runtime.client.loops import Listener, Loop
from queue_runtime.errors import DatabaseError, DatabaseUnavailable, JobNotFound
from queue_runtime.event_loop import start_task
from queue_runtime.model.streams import Item, Page, Position
from queue_runtime.operations.workflows import streams
from queue_runtime.operations.workflows.streams import Wanted
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import chunks
from queue_runtime.storage.store import Store

FIRST_POLL = 0.02
SLOWEST_POLL = 0.25
_READERS_PER_QUERY = 1000
_ITEMS_PER_QUERY = 100_000
_PAGE = 1000


class StreamReaders:
    def __init__(self, store: Store, listener: Listener) -> None:
        self._store = store
        self._listener = listener
        self._waiters: dict[Wanted, set[asyncio.Future[Page | None]]] = {}
        self._interval = FIRST_POLL
        self._loop = Loop("reading streams", self._step)
        self._task: asyncio.Task[None] | None = None

    async def follow(self, position: Position) -> AsyncGenerator[list[Item]]:
        """The items from there on, some at a time, until the job is final."""
        if self._task is None:
            self._task = start_task(self._run(), context=contextvars.Context())
        while page := await self._next_page((position.job_id, position.stream, position.after)):
            yield position.advance(page)
            if page.is_final and page.until == page.last:
                return
        raise JobNotFound(position.job_id)

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _next_page(self, wanted: Wanted) -> Page | None:
        waiter: asyncio.Future[Page | None] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(wanted, set())
        waiters.add(waiter)
        self._hurry()
        try:
            return await waiter
        finally:
            waiters.remove(waiter)
            if not waiters and self._waiters.get(wanted) is waiters:
                del self._waiters[wanted]

    async def _run(self) -> None:
        subscribed = self._store.notifier.subscribed
        with subscribed(Topic.STREAM, self._hurry), subscribed(Topic.FINISHED, self._hurry):
            await self._loop.run()

    def _hurry(self) -> None:
        """Announcements may be missing or off, so any news is followed by a few quick polls."""
        if self._waiters:
            self._interval = FIRST_POLL
            self._loop.wake()

    async def _step(self) -> float | None:
        if not self._waiters:
            return None
        started, is_news = time.monotonic(), False
        for wanted in chunks(list(self._waiters), _READERS_PER_QUERY):
            is_news |= await self._ask(wanted)
        if not is_news:
            self._listener.start()
        # However much is announced, asking leaves time for the rest of the process.
        await asyncio.sleep(min(time.monotonic() - started, SLOWEST_POLL))
        self._interval = min(self._interval * 1.5, SLOWEST_POLL)
        return self._interval

    async def _ask(self, wanted: Sequence[Wanted]) -> bool:
        # Whoever comes during the read may already know of something later.
        asked = {one: list(self._waiters.get(one, ())) for one in wanted}
        length = min(_PAGE, _ITEMS_PER_QUERY // len(wanted))
        try:
            pages = await self._store.read(streams.pages(wanted, length))
        except DatabaseError as error:
            if not isinstance(error, DatabaseUnavailable):  # readers wait out an outage
                for waiter in chain.from_iterable(asked.values()):
                    if not waiter.done():
                        waiter.set_exception(error)
            raise
        for one, page in pages.items():
            for waiter in asked[one]:
                if not waiter.done():
                    waiter.set_result(page)
        return bool(pages)
