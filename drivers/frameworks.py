"""`tx=` objects that front any database: SQLAlchemy's and Django's.

Statements go through the application's own object, never around it: SQLAlchemy sends BEGIN lazily,
so a write on the connection underneath could outlive a rollback.
"""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from queue_runtime.driver import Adopted, AsyncTransaction, Placeholder, Rows, SyncTransaction
from queue_runtime.errors import InvalidInput

Autocommits = Callable[[Any], bool]
"""Whether the database library's connection would commit each statement on its own."""

_PLACEHOLDERS = {
    "format": Placeholder.FORMAT,
    "numeric_dollar": Placeholder.DOLLAR,
    "pyformat": Placeholder.FORMAT,
    "qmark": Placeholder.QMARK,
}
_NATIVE = {
    "sqlite": [("sqlite3", "Connection"), ("aiosqlite", "Connection")],
    "postgresql": [
        ("asyncpg", "Connection"),
        ("psycopg", "Connection"),
        ("psycopg", "AsyncConnection"),
        ("psycopg2.extensions", "connection"),
    ],
}


def is_a(value: object, module: str, *classes: str) -> bool:
    """Like `isinstance`, but imports nothing: no instance exists before its module does."""
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, c) for c in classes))


def adopt_framework(tx: Any, vendor: str, autocommits: Autocommits) -> Adopted:
    """For whatever a driver did not know as a connection of its own database.

    `vendor` is the database's name in SQLAlchemy and Django, such as "postgresql".
    """
    if is_a(tx, "sqlalchemy.ext.asyncio", "AsyncConnection"):
        return partial(_sqlalchemy_async, tx, vendor, autocommits)
    if is_a(tx, "sqlalchemy.ext.asyncio", "AsyncSession", "async_scoped_session"):
        return partial(_sqlalchemy_async_session, tx, vendor, autocommits)
    if is_a(tx, "sqlalchemy.orm", "Session", "scoped_session"):
        return _sqlalchemy(tx.connection(bind_arguments=_bind_of(tx)), vendor, autocommits)
    if is_a(tx, "sqlalchemy.engine", "Connection"):
        return _sqlalchemy(tx, vendor, autocommits)
    if is_a(tx, "django.utils.connection", "ConnectionProxy") or is_a(
        tx, "django.db.backends.base.base", "BaseDatabaseWrapper"
    ):
        return _django(tx, vendor)
    for other, classes in _NATIVE.items():
        if any(is_a(tx, *cls) for cls in classes):
            _check_vendor(other, vendor)
    raise InvalidInput(
        f"tx= cannot use a {type(tx).__module__}.{type(tx).__qualname__}; pass the connection or"
        " session that holds your transaction (asyncpg, psycopg, psycopg2, aiosqlite, sqlite3,"
        " SQLAlchemy or Django), not a pool, an engine or a cursor"
    )


def _check_vendor(found: str, vendor: str) -> None:
    if found != vendor:
        names = {"sqlite": "SQLite", "postgresql": "Postgres"}
        raise InvalidInput(
            f"tx= is a connection to {names.get(found, found)}, but the runtime uses"
            f" {names.get(vendor, vendor)}; jobs and your data must share one database"
        )


def _bind_of(session: Any) -> dict[str, Any]:
    """How to ask a session for its connection. With `binds=`, it has no default one."""
    session = session() if callable(session) else session  # a scoped session
    session = getattr(session, "sync_session", session)
    try:
        session.get_bind()
    except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
        # Before SQLAlchemy 2.1 the mapping has no public name.
        binds = getattr(session, "binds", None) or getattr(session, "_Session__binds", {})
        engines = set(binds.values())
        if len(engines) == 1:
            return {"bind": engines.pop()}
        raise InvalidInput(
            f"tx= is a session with {len(engines) or 'no'} engines and no default one; pass the"
            " connection to the queue's database, which is"
            " session.connection(bind_arguments={'bind': engine})"
        ) from None
    return {}


def _sqlalchemy(connection: Any, vendor: str, autocommits: Autocommits) -> SyncTransaction:
    _check_vendor(connection.dialect.name, vendor)

    def execute(sql: str, args: Sequence[Any]) -> Rows:
        result = connection.exec_driver_sql(sql, tuple(args))
        return list(result) if result.returns_rows else []

    if (placeholder := _PLACEHOLDERS.get(connection.dialect.paramstyle)) is None:
        raise InvalidInput(
            f"tx= has an engine with paramstyle={connection.dialect.paramstyle!r};"
            f" the queue needs one of {', '.join(_PLACEHOLDERS)}"
        )
    if not connection.in_transaction():
        connection.begin()  # as its first statement would; a "begin" hook may send BEGIN
    pooled = connection.connection
    if connection.dialect.driver == "asyncpg":
        alone = pooled.dbapi_connection.autocommit and autocommits(pooled.driver_connection)
    else:
        alone = autocommits(pooled.driver_connection)
    return SyncTransaction(execute, placeholder, alone, pooled.driver_connection)


async def _sqlalchemy_async(
    connection: Any, vendor: str, autocommits: Autocommits
) -> AsyncTransaction:
    inner: SyncTransaction = await connection.run_sync(_sqlalchemy, vendor, autocommits)

    async def execute(sql: str, args: Sequence[Any]) -> Rows:
        rows: Rows = await connection.run_sync(lambda _: inner.execute(sql, args))
        return rows

    return AsyncTransaction(execute, inner.placeholder, inner.autocommit, inner.connection)


async def _sqlalchemy_async_session(
    session: Any, vendor: str, autocommits: Autocommits
) -> AsyncTransaction:
    connection = await session.connection(bind_arguments=_bind_of(session))
    return await _sqlalchemy_async(connection, vendor, autocommits)


def _django(connection: Any, vendor: str) -> SyncTransaction:
    _check_vendor(connection.vendor, vendor)
    try:
        autocommit = connection.get_autocommit() and not connection.in_atomic_block
    except sys.modules["django.core.exceptions"].SynchronousOnlyOperation:
        raise InvalidInput(
            "Django's connections refuse to run in an event loop; call enqueue_sync from"
            " synchronous code, or through sync_to_async"
        ) from None

    def execute(sql: str, args: Sequence[Any]) -> Rows:
        with connection.cursor() as cursor:
            cursor.execute(sql, args)
            return cursor.fetchall() if cursor.description else []

    return SyncTransaction(execute, Placeholder.FORMAT, autocommit, connection.connection)
