"""Alembic: keeping autogenerate away from the queue's tables, and migrating them in a revision."""

import logging
from collections.abc import Sequence
from typing import Any

import sqlalchemy
from alembic import op

from queue_runtime.api.runtime import Runtime
from queue_runtime.driver import url_text
from queue_runtime.driver.dialect import TABLE_PREFIX
from queue_runtime.errors import ConfigurationError

__all__ = ["include_name", "include_object", "upgrade"]

logger = logging.getLogger("alembic.queue_runtime")  # alembic.ini shows its progress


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
    schema = None if on_sqlite else schema
    version = _version(connection, schema)
    script = database.migration_sql(version, to=to)
    if version > to:
        return
    if version and _is_in_use(connection, schema):
        with context.autocommit_block():
            _upgrade_live(
                Runtime(url or url_text(connection.engine.url), schema=schema), version, to
            )
    elif on_sqlite:
        with connection.begin_nested():  # Python's sqlite3 would commit each CREATE on its own
            _execute(script)
    else:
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


def _upgrade_live(runtime: Runtime[Any], version: int, to: int) -> None:
    if runtime.database.status_sync().version < version:
        raise ConfigurationError(
            f"{runtime.database.url} does not lead to the tables that Alembic's connection sees;"
            " give upgrade() the queue's url= or schema="
        )
    runtime.database.migrate_sync(to=to, progress=logger.info)
