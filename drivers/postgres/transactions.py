"""The application's own Postgres connections, as `tx=`, and the check of where they lead."""

import asyncio
import math
import sys
import time
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from queue_runtime.driver import (
    TABLE_PREFIX,
    Adopted,
    AsyncTransaction,
    Placeholder,
    Rows,
    SyncTransaction,
)
from queue_runtime.errors import DatabaseError, InvalidInput

from ..frameworks import adopt_framework, is_a
from .dialect import PostgresDialect
from .encodings import escaping, escaping_async
from .server import IDENTITY, Identity, Server


def adopt(tx: object) -> Adopted:
    if is_a(tx, "asyncpg", "Connection"):
        return partial(_asyncpg, tx)
    if is_a(tx, "psycopg", "AsyncConnection"):
        return partial(_psycopg_async, tx)
    if is_a(tx, "psycopg", "Connection"):
        return _psycopg(tx)
    if is_a(tx, "psycopg2.extensions", "connection"):
        return _psycopg2(tx)
    return adopt_framework(tx, "postgresql", _autocommits)


def _autocommits(connection: Any) -> bool:
    if is_a(connection, "asyncpg", "Connection"):
        return not connection.is_in_transaction()
    return bool(connection.autocommit and not connection.info.transaction_status)


async def _asyncpg(connection: Any) -> AsyncTransaction:
    return AsyncTransaction(
        lambda sql, args: connection.fetch(sql, *args),
        Placeholder.DOLLAR,
        _autocommits(connection),
        getattr(connection, "_con", connection),  # a pool wraps it anew for each loan
    )


def _flushing(connection: Any) -> Any:
    """In psycopg's pipeline mode a statement has no result until a pipeline block ends."""
    return connection.pipeline() if connection.info.pipeline_status else nullcontext()


def _as_text(rows: Rows) -> Rows:
    """From a SQL_ASCII database, psycopg gives text as bytes."""
    return [[v.decode() if isinstance(v, bytes) else v for v in row] for row in rows]


# A cursor of the connection's own would have the application's row factory and placeholders.


def _psycopg(connection: Any) -> SyncTransaction:
    psycopg = sys.modules["psycopg"]

    def execute(sql: str, args: Sequence[Any]) -> Rows:
        with psycopg.Cursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            with _flushing(connection):
                cursor.execute(sql, args)
            return _as_text(cursor.fetchall()) if cursor.description else []

    return SyncTransaction(execute, Placeholder.FORMAT, _autocommits(connection), connection)


async def _psycopg_async(connection: Any) -> AsyncTransaction:
    psycopg = sys.modules["psycopg"]

    async def execute(sql: str, args: Sequence[Any]) -> Rows:
        async with psycopg.AsyncCursor(connection, row_factory=psycopg.rows.tuple_row) as cursor:
            async with _flushing(connection):
                await cursor.execute(sql, args)
            return _as_text(await cursor.fetchall()) if cursor.description else []

    return AsyncTransaction(execute, Placeholder.FORMAT, _autocommits(connection), connection)


def _psycopg2(connection: Any) -> SyncTransaction:
    plain_cursor = sys.modules["psycopg2.extensions"].cursor

    def execute(sql: str, args: Sequence[Any]) -> Rows:
        with plain_cursor(connection) as cursor:
            cursor.execute(sql, args)
            return cursor.fetchall() if cursor.description else []

    if _autocommits(connection):
        # Even in autocommit mode, `with connection:` begins a transaction at its first statement.
        execute("SELECT 1", ())
    return SyncTransaction(execute, Placeholder.FORMAT, _autocommits(connection), connection)


_ASK_AGAIN = 60.0
_QUEUES = f"SELECT count(*) FROM pg_class WHERE relname = '{TABLE_PREFIX}jobs'"
_QUESTION = f"SELECT ({_QUEUES}), {IDENTITY}"


class SameDatabase:
    """Each of the application's connections is asked once. What it said is remembered."""

    def __init__(self, server: Server, dialect: PostgresDialect) -> None:
        self._server = server
        self._dialect = dialect
        self._encodings: WeakKeyDictionary[object, str] = WeakKeyDictionary()
        self._unreachable_at = -math.inf

    def checked(self, tx: Adopted) -> Adopted:
        if not isinstance(tx, SyncTransaction):
            return partial(self._checked_async, tx)
        if tx.connection not in self._encodings:
            queues, *facts = tx.execute(_QUESTION, ())[0]
            theirs = Identity(*facts)
            if self._in_doubt(theirs):
                _run_apart(self._ask_server())
            self._accept(tx.connection, theirs, queues)
        return replace(tx, execute=escaping(tx.execute, self._encodings[tx.connection]))

    async def _checked_async(
        self, adopting: Callable[[], Awaitable[AsyncTransaction]]
    ) -> AsyncTransaction:
        tx = await adopting()
        if tx.connection not in self._encodings:
            queues, *facts = (await tx.execute(_QUESTION, ()))[0]
            theirs = Identity(*facts)
            if self._in_doubt(theirs):
                await self._ask_server()
            self._accept(tx.connection, theirs, queues)
        return replace(tx, execute=escaping_async(tx.execute, self._encodings[tx.connection]))

    def _in_doubt(self, theirs: Identity) -> bool:
        """What is known of our own server may be from before a restart or a failover."""
        return theirs != self._server.identity and not self._is_unreachable()

    def _is_unreachable(self) -> bool:
        return time.monotonic() < self._unreachable_at + _ASK_AGAIN

    async def _ask_server(self) -> None:
        try:
            connection = await self._server.connect(
                self._server.address.connect_timeout, identify=True
            )
        except DatabaseError:
            self._unreachable_at = time.monotonic()
        else:
            connection.terminate()

    def _accept(self, connection: object, theirs: Identity, queues: int) -> None:
        """The write needs no connection of ours, so without one only the name is checked."""
        ours, address = self._server.identity, self._server.address
        # Through a pooler, the name in the URL can be an alias.
        name = ours.database if ours else not address.pooled and address.options.get("dbname")
        if name and name != theirs.database:
            raise self._refusal(f"the database {theirs.database!r}")
        comparable = ours and ours.started and theirs.started and not self._is_unreachable()
        if comparable and ours != theirs:
            raise self._refusal(f"a database {theirs.database!r} on another server")
        if queues > 1 and self._dialect.schema is None:
            raise InvalidInput(
                f"tx= is a connection to a database with {queues} queues, and the runtime could"
                " not learn which is its own; give it schema="
            )
        self._encodings[connection] = theirs.encoding

    def _refusal(self, found: str) -> InvalidInput:
        return InvalidInput(
            f"tx= is a connection to {found}, but the runtime uses {self._server.address.shown};"
            " jobs and your data must share one database"
        )


def _run_apart(coroutine: Coroutine[object, object, None]) -> None:
    """The caller may be on an event loop, or be what the runtime's loop is waiting for."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        # Its threads are greenlets, which cannot each have an event loop. These are real.
        sys.modules["gevent"].get_hub().threadpool.apply(asyncio.run, (coroutine,))
    else:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(asyncio.run, coroutine).result()
