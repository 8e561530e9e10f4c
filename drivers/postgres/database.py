"""A pool of connections that runs operations.

asyncpg's own pool tries to clean a connection that it is given back, which hangs on a silent
link. Here a connection in any doubt is dropped, and the server rolls back.
"""

import asyncio
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import asyncpg

from queue_runtime.driver import Access, Database, Queries, drive_async
from queue_runtime.errors import DatabaseUnavailable, QueueError

from .server import FAILURES, Connection, Server

T = TypeVar("T")

_PLAN_LIFETIME = 60.0
_SLOW = 0.03
_REPLAN_INTERVAL = 0.5


class PostgresDatabase(Database):
    def __init__(self, server: Server, size: int, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._room = asyncio.Semaphore(size)
        self._idle: list[Connection] = []
        self._closed = False
        self._replan_at: WeakKeyDictionary[Connection, float] = WeakKeyDictionary()
        # A frozen process must not keep its locks from the others for ever.
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f" SET LOCAL idle_in_transaction_session_timeout = {min(timeout, 3600) * 1000:.0f}"
        )

    async def run(self, queries: Queries[T], access: Access) -> T:
        async with self._room:
            connection = self._take_idle() or await self._connect()
            try:
                return await self._run(connection, queries, access is Access.TRANSACTION)
            except FAILURES as error:
                failure = self._server.translate(error)
                if isinstance(failure, DatabaseUnavailable):
                    connection.terminate()
                    self._drop_idle()  # whatever befell this connection befell them too
                raise failure from error
            except asyncio.CancelledError:
                connection.terminate()
                raise
            finally:
                if self._closed or connection.is_closed() or connection.is_in_transaction():
                    connection.terminate()
                else:
                    self._idle.append(connection)

    async def close(self) -> None:
        self._closed = True
        self._drop_idle()

    async def _run(self, connection: Connection, queries: Queries[T], atomic: bool) -> T:
        started = time.monotonic()
        replan_at = self._replan_at.setdefault(connection, started + _PLAN_LIFETIME)
        if replan_at < started and not self._server.behind_pooler:
            replan_at = self._replan_at[connection] = started + _PLAN_LIFETIME
            await connection.execute("DISCARD PLANS")
        if atomic:
            await connection.execute(self._begin)
        try:
            result = await drive_async(queries, partial(_fetch, connection))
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

    async def _connect(self) -> Connection:
        if self._closed:
            raise DatabaseUnavailable("the runtime was closed during this call")
        return await self._server.connect(self._timeout)

    def _take_idle(self) -> "Connection | None":
        while self._idle:
            connection = self._idle.pop()
            if not connection.is_closed():
                return connection
        return None

    def _drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().terminate()


def _fetch(connection: Connection, sql: str, args: Sequence[Any]) -> Any:
    return connection.fetch(sql, *args)
