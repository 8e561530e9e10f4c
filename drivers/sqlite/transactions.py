"""The application's own SQLite connections, as `tx=`."""

import os
import sqlite3
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from queue_runtime.driver import Adopted, AsyncTransaction, Placeholder, Rows, SyncTransaction
from queue_runtime.errors import InvalidInput

from ..frameworks import adopt_framework, is_a
from .forks import refuse_if_inherited


def adopt(tx: object, path: Path) -> Adopted:
    refuse_if_inherited(path)
    adopted: Adopted
    if isinstance(tx, sqlite3.Connection):
        adopted = _sqlite3(tx)
    elif is_a(tx, "aiosqlite", "Connection"):
        adopted = partial(_aiosqlite, tx)
    else:
        adopted = adopt_framework(tx, "sqlite", _autocommits)
    if not isinstance(adopted, SyncTransaction):
        return partial(_checked, adopted, path)
    _check_file(adopted.execute("PRAGMA database_list", ()), path)
    return adopted


async def _checked(
    adopting: Callable[[], Awaitable[AsyncTransaction]], path: Path
) -> AsyncTransaction:
    adopted = await adopting()
    _check_file(await adopted.execute("PRAGMA database_list", ()), path)
    return adopted


def _check_file(databases: Rows, path: Path) -> None:
    """A job written to another file would never run."""
    file = os.fsdecode(databases[0][2])
    if not file or Path(file).resolve() != path:
        raise InvalidInput(
            f"tx= is a connection to {file or 'a memory database'}, but the runtime uses {path};"
            " jobs and your data must share one database"
        )


def _autocommits(connection: Any) -> bool:
    if connection.in_transaction:
        return False
    return connection.isolation_level is None or getattr(connection, "autocommit", None) is True


def _as_text(rows: Iterable[Sequence[Any]]) -> Rows:
    """The application may have set `text_factory = bytes`, and our tables hold no blobs."""
    return [
        [v.decode(errors="replace") if isinstance(v, bytes) else v for v in row] for row in rows
    ]


def _sqlite3(connection: sqlite3.Connection) -> SyncTransaction:
    def execute(sql: str, args: Sequence[Any]) -> Rows:
        with closing(connection.cursor()) as cursor:
            cursor.row_factory = None
            return _as_text(cursor.execute(sql, args).fetchall())

    return SyncTransaction(execute, Placeholder.QMARK, _autocommits(connection))


async def _aiosqlite(connection: Any) -> AsyncTransaction:
    async def execute(sql: str, args: Sequence[Any]) -> Rows:
        async with connection.cursor() as cursor:
            cursor.row_factory = None
            await cursor.execute(sql, args)
            return _as_text(await cursor.fetchall())

    # On its own thread, since a new SQLite would keep the GIL while another statement is running.
    autocommits = await connection._execute(_autocommits, connection)
    return AsyncTransaction(execute, Placeholder.QMARK, autocommits)
