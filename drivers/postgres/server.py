"""Connecting to one server, and naming its failures."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TypeAlias

import asyncpg

from queue_runtime.errors import ConfigurationError, Contended, DatabaseError, DatabaseUnavailable

from .address import Address

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

OLDEST_VERSION = 14

# A queue goes from empty to full all the time, so statistics mislead the planner. Every hot
# statement has one right plan, an index scan: these settings leave no other.
PLANNER_SETTINGS = """
    SET jit = off; SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off; SET plan_cache_mode = force_generic_plan;
    SET default_transaction_isolation = 'read committed'
"""

_CONTENDED = ("40", "55P03", "23505")  # deadlock or serialization, lock timeout, unique key
_UNAVAILABLE = ("08", "25", "53", "57", "58")  # connection, read-only, resources, shutdown, I/O
_TRY_NEXT_HOST = (OSError, asyncpg.CannotConnectNowError, asyncpg.TargetServerAttributeNotMatched)


class Server:
    def __init__(self, address: Address) -> None:
        self.address = address
        self.behind_pooler = address.pooled
        self._hosts = list(address.hosts)

    async def connect(self, timeout: float) -> Connection:
        """A connection whose statements each give up after `timeout`."""
        with self.translating():
            connection = await self._connect(timeout)
            try:
                if not self.behind_pooler and await _is_pooled(connection):
                    self.behind_pooler = True
                    connection.terminate()
                    connection = await self._connect(timeout)
                if connection.get_server_version().major < OLDEST_VERSION:
                    raise ConfigurationError(f"{self.address.shown} is older than Postgres 14")
                if not self.behind_pooler:  # there, settings would leak to other clients
                    await connection.execute(PLANNER_SETTINGS)
            except BaseException:
                connection.terminate()
                raise
        return connection

    async def _connect(self, timeout: float) -> Connection:
        """asyncpg has one timeout for all hosts, and would spend it on the first that is silent."""
        *others, last = self._hosts
        for host in others:
            with suppress(*_TRY_NEXT_HOST):
                return await self._connect_to(host, timeout)
        return await self._connect_to(last, timeout)

    async def _connect_to(self, host: str, timeout: float) -> Connection:
        connection = await asyncpg.connect(
            self.address.dsn_of(host),
            timeout=self.address.connect_timeout,
            command_timeout=timeout,
            statement_cache_size=0 if self.behind_pooler else 512,
            max_cached_statement_lifetime=0,  # expired statements linger as cyclic garbage
            max_cacheable_statement_size=0,
        )
        # asyncio reads each reply into 256 KB and then shrinks that, which fragments the heap.
        with suppress(AttributeError):  # uvloop and TLS have no such setting
            connection._transport.max_size = 16 * 1024  # type: ignore[attr-defined]
        self._hosts.sort(key=host.__ne__)  # it is tried first next time
        return connection

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise self.translate(error) from error

    def translate(self, error: Exception) -> DatabaseError:
        cause = str(error).partition("\n")[0] or "no answer in time"
        state = getattr(error, "sqlstate", None) or "08"
        message = f"Postgres at {self.address.shown}: {cause}"
        if state.startswith(_CONTENDED):
            return Contended(message)
        # An internal error that ends the session is an outage too: a full disk can be one.
        died = state == "XX000" and getattr(error, "severity_en", None) in ("FATAL", "PANIC")
        if died or state.startswith(_UNAVAILABLE):
            return DatabaseUnavailable(message)
        return DatabaseError(message)


FAILURES = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncio.IncompleteReadError,
    OSError,
    OverflowError,
)


async def _is_pooled(connection: Connection) -> bool:
    """A pooler makes up the process id that it gives to its client."""
    # With no arguments this is a simple query, which prepares nothing on a shared connection.
    status = await connection.execute(
        f"SELECT 1 WHERE pg_backend_pid() <> {connection.get_server_pid()}"
    )
    return status == "SELECT 1"
