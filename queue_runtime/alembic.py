"""Alembic: keeping autogenerate away from the queue's tables, and migrating them in a revision."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import sqlalchemy
from alembic import op

from queue_runtime.api.runtime import Runtime
from queue_runtime.driver import url_text
from queue_runtime.driver.dialect import TABLE_PREFIX
from queue_runtime.errors import ConfigurationError, InvalidInput

__all__ = ["include_name", "include_object", "upgrade"]

logger = logging.getLogger("alembic.queue_runtime")  # alembic.ini shows its progress

_SESSION = f"""
    SELECT (
        SELECT CAST(nspname AS text) FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace
        WHERE pg_class.oid = to_regclass('{TABLE_PREFIX}migrations')
    ), CAST(nullif(current_user, session_user) AS text)
"""


def include_name(name: str | None, type_: str, parent_names: object) -> bool:
    """For `context.configure(include_name=)`. It is false for the queue's tables."""
    return not (type_ == "table" and (name or "").startswith(TABLE_PREFIX))


def include_object(
    object: object, name: str | None, type_: str, reflected: bool, compare_to: object
) -> bool:
    """The same filter, for `context.configure(include_object=)`."""
    return include_name(name, type_, {})


def upgrade(to: int, *, after: int = 0, schema: str | None = None, url: str | None = None) -> None:
    """Bring the queue's tables to version `to`. Call it in a revision's `upgrade()`.

    Tables that are new or unused are changed in Alembic's transaction. If the queue is in use,
    that transaction is committed, and the upgrade goes on without stopping the queue, on
    connections to `url`, which is by default the engine's. `after` is the version that
    `alembic upgrade --sql` starts from, since it cannot ask the database.

    A transaction that Alembic was given by its caller is never committed: the upgrade runs in it.
    """
    context = op.get_context()
    database = Runtime(f"{context.dialect.name}:///unopened", schema=schema).database
    if context.as_sql:
        if after:
            with context.autocommit_block():
                _execute(database.migration_sql(after, to=to, online=True))
        else:
            _execute(database.migration_sql(to=to))
        return
    connection = op.get_bind()
    on_sqlite = connection.dialect.name == "sqlite"
    place = None if on_sqlite else schema
    version = _version(connection, place)
    script = database.migration_sql(version, to=to)
    if version > to:
        return
    if version and _is_in_use(connection, place):
        # Alembic has no public name for this: the transaction is not its own to commit.
        if not context._in_external_transaction:
            runtime = _runtime_for(connection, url, schema)
            with context.autocommit_block():
                runtime.database.migrate_sync(to=to, progress=logger.info)
            return
        logger.warning("The queue waits until the transaction that Alembic was given has ended.")
    # Python's sqlite3 would commit each CREATE on its own.
    with connection.begin_nested() if on_sqlite else contextlib.nullcontext():
        _execute(script)


def _execute(script: Sequence[str]) -> None:
    for sql in script:
        op.execute(sql.replace(":", r"\:"))


def _table(name: str, schema: str | None) -> sqlalchemy.TableClause:
    return sqlalchemy.table(TABLE_PREFIX + name, schema=schema)


def _version(connection: sqlalchemy.Connection, schema: str | None) -> int:
    table = _table("migrations", schema)
    if not sqlalchemy.inspect(connection).has_table(table.name, schema):
        return 0
    latest = sqlalchemy.select(
        sqlalchemy.func.max(sqlalchemy.column("version", sqlalchemy.Integer))
    ).select_from(table)
    return connection.scalar(latest) or 0


def _is_in_use(connection: sqlalchemy.Connection, schema: str | None) -> bool:
    return any(
        connection.scalar(sqlalchemy.select(1).select_from(_table(name, schema)).limit(1))
        for name in ("jobs", "workers")
    )


def _runtime_for(
    connection: sqlalchemy.Connection, url: str | None, schema: str | None
) -> Runtime[Any]:
    """One on the very tables that the connection sees, which may have set a search path or role."""
    engine_url = connection.engine.url
    if connection.dialect.name != "sqlite":
        found, role = connection.exec_driver_sql(_SESSION).one()
        schema = schema or found
        engine_url = engine_url.update_query_dict({"role": role} if role else {})
    runtime: Runtime[Any] = Runtime(url or url_text(engine_url), schema=schema)
    try:
        runtime._connections.bind().driver.adopt(connection)
    except InvalidInput as error:
        raise ConfigurationError(
            f"{runtime.database.url} does not lead to the tables that Alembic's connection sees;"
            " give upgrade() the queue's url="
        ) from error
    return runtime
