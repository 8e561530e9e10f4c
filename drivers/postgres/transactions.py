"""The application's own Postgres connections, as `tx=`."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

from queue_runtime.driver import Adopted, AsyncTransaction, Placeholder, Rows, SyncTransaction

from ..frameworks import adopt_framework, is_a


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
