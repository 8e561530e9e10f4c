"""Databases that already have the queue's tables, since making those is most of a short test.

On Postgres the connections stay open too. A new backend has to read the catalog and plan every
statement, which costs more than all that a short test then asks of it.
"""

import asyncio
import shutil
from contextlib import closing, contextmanager

from queue_runtime.driver import load_driver
from tests.support import databases
from tests.support.waiting import PATIENCE, end_tasks

_CATALOG = """
    WITH ours AS (
        SELECT oid, xmin, reltuples FROM pg_class WHERE relnamespace = to_regnamespace(%(schema)s)
    )
    SELECT CAST(xmin AS text) FROM ours
    UNION ALL SELECT CAST(xmin AS text) FROM pg_trigger WHERE tgrelid IN (SELECT oid FROM ours)
    UNION ALL SELECT CAST(xmin AS text) FROM pg_proc
        WHERE pronamespace = to_regnamespace(%(schema)s)
    UNION ALL SELECT 'analyzed' FROM ours WHERE reltuples > 0
"""
_MEMBERS = "SELECT relname, relkind FROM pg_class WHERE relnamespace = to_regnamespace(%s)"
_SEEDED = ("queue_runtime_migrations", "queue_runtime_leader")


class ReadyMade:
    def __init__(self, folder, loop):
        self._file = databases.SQLite(folder)
        self._loop = loop
        self._schema = None

    def sqlite(self, folder):
        if not self._file.path.exists():
            _migrate(self._file)
        database = databases.SQLite(folder)
        shutil.copy(self._file.path, database.path)
        return database

    @contextmanager
    def postgres(self, *, connected):
        """The schema is emptied for the next test, unless this one has changed more than rows."""
        schema, self._schema = self._schema or _Schema(), None
        run = self._loop.run_until_complete
        run(schema.stay_connected() if connected else schema.disconnect())
        earlier = asyncio.all_tasks(self._loop)
        try:
            yield schema.database
        finally:
            run(schema.settle(earlier))
            if schema.restore():
                self._schema = schema
            else:
                run(schema.drop())

    def close(self):
        if self._schema:
            self._loop.run_until_complete(self._schema.drop())


class _Schema:
    def __init__(self):
        self.database = databases.Postgres()
        _migrate(self.database)
        self._holder = None
        self._connection = self.database.connect()
        self._connection.autocommit = True
        self._catalog, self._members = self._read_catalog(), self._read_members()
        self._emptying = []
        for name, kind in self._members:
            if kind == "S":
                self._emptying.append(f"SELECT setval('{name}', 1, false)")
            elif kind == "r":
                self._emptying.append(f"DELETE FROM {name}")
            if name in _SEEDED:
                self._connection.execute(f"CREATE TEMP TABLE seed_{name} AS TABLE {name}")
                self._emptying.append(f"INSERT INTO {name} TABLE seed_{name}")

    def _read_catalog(self):
        return sorted(self._connection.execute(_CATALOG, {"schema": self.database.schema}))

    def _read_members(self):
        return self._connection.execute(_MEMBERS, [self.database.schema]).fetchall()

    async def stay_connected(self):
        """All who use a database on one loop share its connections, until the last has closed."""
        if self._holder is None:
            self._holder = await load_driver(self.database.url).open_reserved(timeout=PATIENCE)

    async def disconnect(self):
        holder, self._holder = self._holder, None
        if holder:
            await holder.close()

    async def settle(self, earlier):
        """Nothing of the test may keep a lock, or write once the schema has been emptied."""
        cancelling = self._holder._pool._abandoned if self._holder else set()
        await end_tasks(earlier | cancelling)
        if cancelling:
            await asyncio.wait(cancelling)

    def restore(self):
        """Whether the schema could be put back as it was made."""
        if self._read_catalog() != self._catalog:
            for name, kind in set(self._read_members()) - set(self._members):
                if kind == "r":  # an application's table
                    self._connection.execute(f'DROP TABLE IF EXISTS "{name}" CASCADE')
            if self._read_catalog() != self._catalog:
                return False
        self._connection.execute("; ".join(self._emptying))
        return True

    async def drop(self):
        await self.disconnect()
        await asyncio.sleep(0)  # sockets close on the loop's next pass
        with closing(self._connection):
            self.database.drop()


def _migrate(database):
    with database.runtime().open_sync() as runtime:
        runtime.database.migrate_sync()
