"""Hearing other processes' announcements."""

import asyncio
import contextvars

from queue_runtime.client.loops import Loop
from queue_runtime.storage.store import Store


class Listener:
    """It starts when first needed, reconnects by itself, and lasts until the runtime closes."""

    def __init__(self, store: Store) -> None:
        self.loop = Loop("listening for notifications", self._listen, max_backoff=2)
        self.listening = asyncio.Event()
        self._store = store
        self._task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._task is None and self._store.backend.notify:
            self._task = asyncio.create_task(self.loop.run(), context=contextvars.Context())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])

    async def _listen(self) -> None:
        try:
            await self._store.backend.driver.listen(self._deliver)
        finally:
            self.listening.clear()

    def _deliver(self, message: str | None) -> None:
        self.listening.set()
        self.loop.recovered()
        self._store.notifier.receive(message)
