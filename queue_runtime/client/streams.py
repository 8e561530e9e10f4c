"""Following jobs' streams. However many readers there are, one loop asks for them all.

A reader asks for a page only when it has used up the last, so a slow one costs nothing.
"""

import asyncio
import time
from collections.abc import AsyncGenerator, Sequence
from itertools import chain
from typing import Any

from queue_runtime.arguments.payloads import Codec
from queue_runtime.client.loops import Listener, Poll
from queue_runtime.errors import DatabaseError, DatabaseUnavailable, JobNotFound
from queue_runtime.model.streams import Page, Position, StreamItem, item_of
from queue_runtime.operations.workflows import streams
from queue_runtime.operations.workflows.streams import Wanted
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import chunks
from queue_runtime.storage.store import Store

_SLOWEST_POLL = 0.25
_READERS_PER_QUERY = 1000
_ITEMS_PER_QUERY = 100_000
_PAGE = 1000


class StreamReaders:
    def __init__(self, store: Store, listener: Listener) -> None:
        self._store = store
        self._listener = listener
        self._waiters: dict[Wanted, set[asyncio.Future[Page | None]]] = {}
        topics = [Topic.STREAM, Topic.FINISHED]
        self.loop = Poll(
            "reading streams", self._step, self._waiters, store.notifier, topics, _SLOWEST_POLL
        )

    async def follow(self, position: Position, codec: Codec) -> AsyncGenerator[StreamItem[Any]]:
        """The items from there on, until the job is final."""
        while page := await self._next_page((position.job_id, position.stream, position.after)):
            for item in position.advance(page):
                yield item_of(item, codec.decode)
            if page.is_final and page.until == page.last:
                return
        raise JobNotFound(position.job_id)

    async def _next_page(self, wanted: Wanted) -> Page | None:
        waiter: asyncio.Future[Page | None] = asyncio.get_running_loop().create_future()
        waiters = self._waiters.setdefault(wanted, set())
        waiters.add(waiter)
        self.loop.hurry()
        try:
            return await waiter
        finally:
            waiters.remove(waiter)
            if not waiters and self._waiters.get(wanted) is waiters:
                del self._waiters[wanted]

    async def _step(self) -> float | None:
        if not self._waiters:
            return None
        started, is_news = time.monotonic(), False
        for wanted in chunks(list(self._waiters), _READERS_PER_QUERY):
            is_news |= await self._ask(wanted)
        if not is_news:
            self._listener.start()
        # However much is announced, asking leaves time for the rest of the process.
        await asyncio.sleep(min(time.monotonic() - started, _SLOWEST_POLL))
        return self.loop.next_interval()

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
