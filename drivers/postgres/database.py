"""Running operations on connections of our own."""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import asyncpg

from queue_runtime.driver import Access, Database, Queries, drive_async
from queue_runtime.errors import DatabaseUnavailable, QueueError

from .encodings import escaping_async
from .failures import FAILURES
from .pool import Pool
from .server import Connection, Server

T = TypeVar("T")

_PLAN_LIFETIME = 60.0
_SLOW = 0.03
_REPLAN_INTERVAL = 0.5


class PostgresDatabase(Database):
    def __init__(self, server: Server, size: int, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._room = asyncio.Semaphore(size)
        self._pool = Pool(server, timeout)
        self._replan_at: WeakKeyDictionary[Connection, float] = WeakKeyDictionary()
        # A frozen process must not keep its locks from the others for ever.
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f" SET LOCAL idle_in_transaction_session_timeout = {min(timeout, 3600) * 1000:.0f}"
        )

    async def run(self, queries: Queries[T], access: Access) -> T:
        async with self._room:
            connection = await self._pool.take()
            release = self._pool.give_back
            try:
                return await self._run(connection, queries, access is Access.TRANSACTION)
            except FAILURES as error:
                failure = self._server.translate(error)
                if isinstance(failure, DatabaseUnavailable):
                    release = self._pool.abandon
                    self._pool.drop_idle()  # whatever befell this connection befell them too
                raise failure from error
            except asyncio.CancelledError:
                release = self._pool.abandon
                raise
            finally:
                release(connection)

    async def close(self) -> None:
        await self._pool.close()

    async def _run(self, connection: Connection, queries: Queries[T], atomic: bool) -> T:
        started = time.monotonic()
        replan_at = self._replan_at.setdefault(connection, started + _PLAN_LIFETIME)
        if replan_at < started and not self._server.behind_pooler:
            replan_at = self._replan_at[connection] = started + _PLAN_LIFETIME
            await connection.execute("DISCARD PLANS")
        if atomic and self._server.behind_pooler:
            await connection.execute(
                f"{self._begin}; {self._server.limits(self._timeout, 'LOCAL')}"
            )
        elif atomic:
            await connection.execute(self._begin)
        fetch = escaping_async(partial(_fetch, connection), self._server.encoding)
        try:
            result = await drive_async(queries, fetch)
        except (QueueError, asyncpg.PostgresError):
            if atomic and not connection.is_closed():
                await connection.execute("ROLLBACK")
            raise
        if atomic:
            await connection.execute("COMMIT")
        # A plan that was made for an empty table can crawl once that has filled.
        if time.monotonic() - started > _SLOW:
            self._replan_at[connection] = min(replan_at, started + _REPLAN_INTERVAL)
        return result


def _fetch(connection: Connection, sql: str, args: Sequence[Any]) -> Any:
    return connection.fetch(sql, *args)
