"""Sessions that stay open between synchronous calls."""

import asyncio
import time
from collections.abc import Callable
from typing import NamedTuple

from queue_runtime.client.session import Session
from queue_runtime.storage.store import Backend

IDLE_SECONDS = 3.0
"""A test suite ends with DROP DATABASE, which waits only five seconds for connections to go."""
LIFETIME_SECONDS = 60.0
"""Opening checks the schema and looks up the host, which a busy process must also do at times."""
MOST_RUNTIMES = 8
"""A program that makes a runtime for each call must not use up the server's connections."""


class _Entry(NamedTuple):
    session: Session
    opened_at: float
    used_at: float


class KeptSessions:
    """At most one for each owner. Being kept counts as a use, so no call is the last to leave."""

    def __init__(self) -> None:
        self._entries: dict[object, _Entry] = {}  # the least recently used is first
        self._changing = asyncio.Lock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def __contains__(self, owner: object) -> bool:
        return owner in self._entries

    async def get(
        self, owner: object, backend: Backend, open: Callable[[Backend], Session]
    ) -> Session:
        # The old session has to be closed before a new one opens what may be the same file.
        async with self._changing:
            now = time.monotonic()
            entry = self._entries.get(owner)
            if entry and now - entry.opened_at < LIFETIME_SECONDS and entry.session.serves(backend):
                session, opened_at, _ = self._entries.pop(owner)
            else:
                await self._drop(owner)
                if len(self._entries) == MOST_RUNTIMES:
                    await self._drop(next(iter(self._entries)))
                session, opened_at = open(backend), now
                session.join()
            self._entries[owner] = _Entry(session, opened_at, now)
            return session

    async def give_back(self, owner: object) -> None:
        async with self._changing:
            await self._drop(owner)

    async def give_back_idle(self, seconds: float) -> None:
        async with self._changing:
            for owner, entry in list(self._entries.items()):
                if time.monotonic() - entry.used_at >= seconds:
                    await self._drop(owner)

    async def _drop(self, owner: object) -> None:
        if entry := self._entries.pop(owner, None):
            await entry.session.leave()
