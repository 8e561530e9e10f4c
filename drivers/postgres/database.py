"""Running operations on connections of our own."""

import asyncio
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import asyncpg

from queue_runtime.driver import Access, DatabaseFull, Pipelines, PipeliningDatabase, Query, Rows
from queue_runtime.errors import Contended, DatabaseUnavailable, QueueError

from . import pipeline
from .encodings import escaping_all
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


class PostgresDatabase(PipeliningDatabase):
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
        self._begin = [
            Query("BEGIN ISOLATION LEVEL READ COMMITTED"),
            Query(
                f"SET LOCAL idle_in_transaction_session_timeout = {min(timeout, 3600) * 1000:.0f}"
            ),
        ]

    async def run_pipelines(self, pipelines: Pipelines[T], access: Access) -> T:
        async with self._room:
            if self._closed:
                raise DatabaseUnavailable(CLOSED)
            connection, owner = await self._take()
            release = owner.give_back
            try:
                await self._keep_informed(connection)
                return await self._run(connection, pipelines, access)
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

    async def _run(self, connection: Connection, pipelines: Pipelines[T], access: Access) -> T:
        server, timeout, started = self._server, self._timeout, time.monotonic()
        replan_at = _replan_at.setdefault(connection, started + _PLAN_LIFETIME)
        if replan_at < started and not server.behind_pooler:
            replan_at = _replan_at[connection] = started + _PLAN_LIFETIME
            await connection.execute("DISCARD PLANS", timeout=timeout)
        send = escaping_all(partial(self._send, connection, access), server.encoding)
        try:
            queries, commits = next(pipelines)
            while True:
                queries, commits = pipelines.send(await send(queries, commits))
        except StopIteration as done:
            result: T = done.value
        except (QueueError, asyncpg.PostgresError):
            if not connection.is_closed() and connection.is_in_transaction():
                await connection.execute("ROLLBACK", timeout=timeout)
            raise
        if connection.is_in_transaction():
            await connection.execute("COMMIT", timeout=timeout)
        # A plan that was made for an empty table can crawl once that has filled.
        if time.monotonic() - started > _SLOW:
            _replan_at[connection] = min(replan_at, started + _REPLAN_INTERVAL)
        return result

    async def _send(
        self, connection: Connection, access: Access, queries: Sequence[Query], commits: bool
    ) -> Sequence[Rows]:
        """If a migration has outdated a prepared statement, the transaction begins again."""
        was_open = connection.is_in_transaction()
        try:
            return await self._round_trip(connection, access, queries, commits)
        except asyncpg.InvalidCachedStatementError as error:
            if self._server.behind_pooler:  # nothing stays prepared there
                raise
            if connection.is_in_transaction():
                await connection.execute("ROLLBACK", timeout=self._timeout)
            await pipeline.forget_prepared(connection, self._timeout)
            if was_open:
                raise Contended("the schema changed during this transaction") from error
        return await self._round_trip(connection, access, queries, commits)

    async def _round_trip(
        self, connection: Connection, access: Access, queries: Sequence[Query], commits: bool
    ) -> Sequence[Rows]:
        """A statement that needs no company is left to asyncpg, which is faster."""
        server, timeout, is_open = self._server, self._timeout, connection.is_in_transaction()
        if not (queries or is_open):
            return []
        commits = commits or access is not Access.TRANSACTION
        if len(queries) == 1 and is_open != commits and not self._needs_pipeline(access):
            if not (is_open or server.has_timeouts(connection, timeout)):
                await server.set_timeouts(connection, timeout)
            rows: Any = await connection.fetch(queries[0].sql, *queries[0].args, timeout=timeout)
            return [rows]
        begin = [] if is_open else self._beginning(connection)
        results = await pipeline.send(
            connection,
            [*begin, *queries],
            commit=commits,
            pooled=server.behind_pooler,
            timeout=timeout,
        )
        return results[len(begin) :]

    def _needs_pipeline(self, access: Access) -> bool:
        """Behind a pooler asyncpg takes two round trips, and a role lasts for one transaction.

        Long work is left out, since no index can be built in a transaction.
        """
        if not self._server.behind_pooler or self._timeout > LONG_WORK:
            return False
        return access is not Access.READ or bool(self._server.address.role)

    def _beginning(self, connection: Connection) -> list[Query]:
        server, settings = self._server, []
        if not server.has_timeouts(connection, self._timeout):
            settings += server.timeout_settings(self._timeout, "LOCAL")
        if server.is_citus:
            settings.append(_PASS_SETTINGS_ON)
        if server.behind_pooler and server.address.role:
            settings.append(server.assume_role("LOCAL"))
        return [*self._begin, *map(Query, settings)]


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
        if reserve.is_counting or not reserve.is_taken:
            with suppress(DatabaseFull):
                return await reserve.take(self._timeout), reserve
        return await super()._take()
