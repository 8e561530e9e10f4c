"""The queue's tables under `manage.py migrate`. Each Django migration applies one of ours."""

import re
import sys
from typing import Any

from django.db import transaction
from django.db.migrations.loader import MigrationLoader
from django.db.migrations.operations.base import Operation as MigrationOperation

from queue_runtime.django.database.addresses import IN_MEMORY
from queue_runtime.django.database.in_tests import transaction_of
from queue_runtime.django.project import runtime
from queue_runtime.driver import drive
from queue_runtime.storage import migrations
from queue_runtime.storage.operation import Operation


class MigrateTo(MigrationOperation):
    """Its migration must not be atomic, since an upgrade commits in several short steps."""

    def __init__(self, version: int) -> None:
        self.version = version

    def describe(self) -> str:
        return f"Bring the job queue's tables to version {self.version}"

    def state_forwards(self, app_label: str, state: Any) -> None:
        pass

    def database_forwards(self, app_label: str, schema_editor: Any, *states: Any) -> None:
        if schema_editor.connection.alias != runtime._connections.alias:
            return
        if schema_editor.collect_sql:
            script = runtime.database.migration_sql(self.version - 1, to=self.version, online=True)
            schema_editor.collected_sql += [f"{sql};" for sql in script]
        else:
            _migrate(self.version)

    def database_backwards(self, app_label: str, schema_editor: Any, *states: Any) -> None:
        """The tables stay, with their jobs: no migration of the queue goes down."""


def _migrate(to: int | None) -> None:
    connections = runtime._connections
    version, _ = _run(migrations.versions())
    if to is not None and version > to:
        return
    if version and connections.url != IN_MEMORY and connections.django.get_autocommit():
        # The queue may be in use, and this way never stops it.
        runtime.database.migrate_sync(to=to, progress=_show_waits)
    else:
        with transaction.atomic(connections.alias):
            _run(migrations.migrate(to))


def _show_waits(progress: str) -> None:
    if progress.startswith("Waiting"):
        print(f"\n    {progress}", end="", file=sys.stderr, flush=True)


def _run(operation: Operation[Any]) -> Any:
    tx = transaction_of(runtime._connections.django)
    queries = runtime._connections.bind().queries(operation, set(), "", tx.placeholder)
    return drive(queries, tx.execute)


def after_migrate_or_flush(sender: Any, using: str, **signal: Any) -> None:
    """Only `migrate` sends a plan. A `TransactionTestCase` ends with a `flush`."""
    connections = runtime._connections
    if using != connections.alias:
        return
    if "plan" in signal:
        if MigrationLoader.migrations_module(sender.label)[0] is None:  # as by --no-migrations
            _migrate(None)
    elif connections.is_test_database:
        _empty_tables()


def _empty_tables() -> None:
    """All but those that the migrations themselves fill."""
    script = "\n".join(runtime.database.migration_sql())
    made = set(re.findall(r"(?m)^CREATE TABLE (.+?) \(", script))
    filled = set(re.findall(r"(?m)^INSERT INTO (.+?) \([^)]*\)\s+VALUES", script))
    with runtime._connections.django.cursor() as cursor:
        for table in sorted(made - filled):
            cursor.execute(f"DELETE FROM {table}")
