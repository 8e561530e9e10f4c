"""The observer's own connection to a trial's database, apart from any contender's."""

import re
import sqlite3
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import asyncpg
import psutil


class Postgres:
    name = "postgres"

    def __init__(self, connection, server):
        self.connection = connection
        self.server = psutil.Process(server["pid"])
        self.log = Path(server["log"])

    async def execute(self, sql):
        await self.connection.execute(sql)

    async def value(self, sql):
        return await self.connection.fetchval(sql)

    async def columns(self, table):
        rows = await self.connection.fetch(
            "SELECT column_name, data_type FROM information_schema.columns"
            " WHERE table_name = $1 AND is_generated = 'NEVER'",
            table,
        )
        return dict(map(tuple, rows))

    async def rest(self, *, analyze=True):
        """Reach the state that autovacuum and the checkpointer would, given time."""
        if analyze:
            await self.execute("VACUUM ANALYZE")
        await self.execute("CHECKPOINT")

    def cpu_seconds(self):
        """Of all the server's processes, including those that have ended."""
        total = sum(self.server.cpu_times()[:4])
        for child in self.server.children():
            with suppress(psutil.NoSuchProcess):
                total += sum(child.cpu_times()[:2])
        return total

    async def log_statements(self):
        """Log every statement of the connections that are opened from now on."""
        database = await self.value("SELECT current_database()")
        await self.execute(f"ALTER DATABASE {database} SET log_statement = 'all'")

    def statements_logged(self):
        return len(re.findall(rb"LOG:  (?:statement:|execute )", self.log.read_bytes()))


class SQLite:
    name = "sqlite"

    def __init__(self, connection):
        self.connection = connection

    async def execute(self, sql):
        self.connection.execute(sql).fetchall()

    async def value(self, sql):
        return self.connection.execute(sql).fetchall()[0][0]

    async def columns(self, table):
        return dict(self.connection.execute("SELECT name, type FROM pragma_table_info(?)", [table]))

    async def rest(self, *, analyze=True):
        """Empty the WAL. There is no ANALYZE: nothing runs it for an application either."""
        await self.execute("PRAGMA wal_checkpoint(TRUNCATE)")


@asynccontextmanager
async def observe(url, server):
    if url.startswith("sqlite:"):
        path = url.removeprefix("sqlite:///")
        with closing(sqlite3.connect(path, isolation_level=None, timeout=30)) as connection:
            connection.execute("PRAGMA cache_size = -262144")
            yield SQLite(connection)
    else:
        connection = await asyncpg.connect(url)
        try:
            yield Postgres(connection, server)
        finally:
            await connection.close()
