"""The one connection that is kept out of the pool. It listens, and leases can always have it."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .pool import Pool
from .server import Connection


class Reserve:
    """It is opened when it is first taken, and closed when nobody needs it any more."""

    def __init__(self, pool: Pool) -> None:
        self.answered_at = 0.0
        self._pool = pool
        self._connection: Connection | None = None
        self._turn = asyncio.Lock()
        self._needs = 0

    @property
    def is_open(self) -> bool:
        return not (self._connection is None or self._connection.is_closed())

    @property
    def is_taken(self) -> bool:
        return self._turn.locked()

    @property
    def is_shared(self) -> bool:
        return self._needs > 1

    @contextmanager
    def needed(self) -> Iterator[None]:
        self._needs += 1
        try:
            yield
        finally:
            self._needs -= 1
            if self._connection and not (self._needs or self.is_taken):
                self._connection.terminate()

    async def take(self, timeout: float) -> Connection:
        await self._turn.acquire()
        try:
            if self._connection is None or self._connection.is_closed():
                self._connection = await self._pool.server.connect(timeout)
        except BaseException:
            self._turn.release()
            raise
        return self._connection

    def give_back(self, connection: Connection) -> None:
        if not self._needs or connection.is_closed() or connection.is_in_transaction():
            connection.terminate()
        self.answered_at = time.monotonic()
        self._turn.release()

    def abandon(self, connection: Connection) -> None:
        self._connection = None
        self._pool.abandon(connection)
        self._turn.release()
