"""Running operations on connections of our own."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import asyncpg

from queue_runtime.driver import Access, Database, DatabaseFull, Queries, drive_async
from queue_runtime.errors import DatabaseUnavailable, QueueError

from .encodings import escaping_async
from .pool import CLOSED, Pool, Reserve, join, leave
from .server import COUNT_INTERVAL, FAILURES, LONG_WORK, Connection, Server

T = TypeVar("T")

_PLAN_LIFETIME = 60.0
_SLOW = 0.03
_REPLAN_INTERVAL = 0.5
_IDLE_COUNT_INTERVAL = 30.0
# A lock timeout that a transaction sets must reach the node that has the locks.
_PASS_SETTINGS_ON = "SET LOCAL citus.propagate_set_commands = 'local'"

_replan_at: WeakKeyDictionary[Connection, float] = WeakKeyDictionary()


class PostgresDatabase(Database):
    """A share of the pool: up to `size` connections at once, with a timeout of its own."""

    def __init__(self, server: Server, size: int, timeout: float) -> None:
        self._own_server = server
        self._shared = join(server)
        self._pool = self._shared.pool
        self._server = self._pool.server
        self._timeout = timeout
        self._room = asyncio.Semaphore(size)
        self._closed = False
        # A frozen process must not keep its locks from the others for ever.
        self._begin = (
            "BEGIN ISOLATION LEVEL READ COMMITTED;"
            f" SET LOCAL idle_in_transaction_session_timeout = {min(timeout, 3600) * 1000:.0f}"
        )

    async def run(self, queries: Queries[T], access: Access) -> T:
        async with self._room:
            if self._closed:
                raise DatabaseUnavailable(CLOSED)
            connection, owner = await self._take()
            release = owner.give_back
            try:
                await self._keep_informed(connection)
                return await self._run(connection, queries, access is Access.TRANSACTION)
            except FAILURES as error:
                failure = self._own_server.translate(error)
                if isinstance(failure, DatabaseUnavailable):
                    release = owner.abandon
                    self._pool.drop_idle()  # whatever befell this connection befell them too
                raise failure from error
            except asyncio.CancelledError:
                release = owner.abandon
                raise
            finally:
                release(connection)

    async def close(self) -> None:
        if not self._closed:
            self._closed = True
            await leave(self._shared)

    async def _take(self) -> tuple[Connection, Pool | Reserve]:
        return await self._pool.take(self._timeout), self._pool

    async def _keep_informed(self, connection: Connection) -> None:
        server = self._server
        if self._own_server.identity is None:
            self._own_server.learn_from(server)
        age = time.monotonic() - server.counted_at
        stale = age > COUNT_INTERVAL and (age > _IDLE_COUNT_INTERVAL or self._pool.is_busy)
        if stale and not server.behind_pooler:
            await server.count_connections(connection, self._timeout)

    async def _run(self, connection: Connection, queries: Queries[T], atomic: bool) -> T:
        server, timeout, started = self._server, self._timeout, time.monotonic()

        def fetch(sql: str, args: Sequence[Any]) -> Any:
            return connection.fetch(sql, *args, timeout=timeout)

        replan_at = _replan_at.setdefault(connection, started + _PLAN_LIFETIME)
        if replan_at < started and not server.behind_pooler:
            replan_at = _replan_at[connection] = started + _PLAN_LIFETIME
            await connection.execute("DISCARD PLANS", timeout=timeout)
        limited = server.is_limited(connection, timeout)
        # Behind a pooler a role lasts for one transaction, in which no index can be built.
        role = server.assume_role("LOCAL") if server.behind_pooler else ""
        atomic = atomic or (bool(role) and timeout <= LONG_WORK)
        if atomic:
            limits = "" if limited else server.limits(timeout, "LOCAL")
            passing_on = _PASS_SETTINGS_ON if server.is_citus else ""
            begin = f"{self._begin}; {limits}; {passing_on}; {role}"
            await connection.execute(begin, timeout=timeout)
        elif not limited:
            await server.limit(connection, timeout)
        try:
            result = await drive_async(queries, escaping_async(fetch, server.encoding))
        except (QueueError, asyncpg.PostgresError):
            if atomic and not connection.is_closed():
                await connection.execute("ROLLBACK", timeout=timeout)
            raise
        if atomic:
            await connection.execute("COMMIT", timeout=timeout)
        # A plan that was made for an empty table can crawl once that has filled.
        if time.monotonic() - started > _SLOW:
            _replan_at[connection] = min(replan_at, started + _REPLAN_INTERVAL)
        return result


class ReservedDatabase(PostgresDatabase):
    """It has a connection even when the server is full and all of the pool's are stuck."""

    def __init__(self, server: Server, size: int, timeout: float) -> None:
        super().__init__(server, size, timeout)
        self._needs = ExitStack()
        self._needs.enter_context(self._shared.reserve.needed())

    async def close(self) -> None:
        self._needs.close()
        await super().close()

    async def _take(self) -> tuple[Connection, Pool | Reserve]:
        """The pool's are tried first, since a timeout on the reserve ends its listening too."""
        reserve = self._shared.reserve
        if reserve.is_open and (connection := self._pool.take_idle()):
            return connection, self._pool
        if not reserve.is_taken:
            with suppress(DatabaseFull):
                return await reserve.take(self._timeout), reserve
        return await super()._take()
