"""Databases that already have the queue's tables, since making those is most of a short test."""

import shutil
from contextlib import closing, contextmanager

from tests.support import databases

_CATALOG = """
    WITH ours AS (SELECT oid, xmin FROM pg_class WHERE relnamespace = to_regnamespace(%(schema)s))
    SELECT CAST(xmin AS text) FROM ours
    UNION ALL SELECT CAST(xmin AS text) FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM ours)
    UNION ALL SELECT CAST(xmin AS text) FROM pg_proc
        WHERE pronamespace = to_regnamespace(%(schema)s)
    UNION ALL SELECT relname FROM pg_class WHERE oid IN (SELECT oid FROM ours) AND reltuples > 0
"""
_MEMBERS = "SELECT relname, relkind FROM pg_class WHERE relnamespace = to_regnamespace(%s)"
_SEEDED = ("queue_runtime_migrations", "queue_runtime_leader")


class ReadyMade:
    def __init__(self, folder):
        self._file = databases.SQLite(folder)
        self._schema = None

    def sqlite(self, folder):
        if not self._file.path.exists():
            _migrate(self._file)
        database = databases.SQLite(folder)
        shutil.copy(self._file.path, database.path)
        return database

    @contextmanager
    def postgres(self):
        """The schema is emptied for the next test, unless this one has changed more than rows."""
        schema, self._schema = self._schema or _Schema(), None
        try:
            yield schema.database
        finally:
            if schema.is_as_made():
                schema.empty()
                self._schema = schema
            else:
                schema.drop()

    def close(self):
        if self._schema:
            self._schema.drop()


class _Schema:
    def __init__(self):
        self.database = databases.Postgres()
        _migrate(self.database)
        self._connection = self.database.connect()
        self._connection.autocommit = True
        self._catalog = self._read_catalog()
        self._emptying = []
        for name, kind in self._connection.execute(_MEMBERS, [self.database.schema]).fetchall():
            if kind == "S":
                self._emptying.append(f"SELECT setval('{name}', 1, false)")
            elif kind == "r":
                self._emptying.append(f"DELETE FROM {name}")
            if name in _SEEDED:
                self._connection.execute(f"CREATE TEMP TABLE seed_{name} AS TABLE {name}")
                self._emptying.append(f"INSERT INTO {name} TABLE seed_{name}")

    def _read_catalog(self):
        return sorted(self._connection.execute(_CATALOG, {"schema": self.database.schema}))

    def is_as_made(self):
        return self._read_catalog() == self._catalog

    def empty(self):
        self._connection.execute("; ".join(self._emptying))

    def drop(self):
        with closing(self._connection):
            self.database.drop()


def _migrate(database):
    with database.runtime().open_sync() as runtime:
        runtime.database.migrate_sync()
