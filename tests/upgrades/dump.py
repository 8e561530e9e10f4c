"""python -m tests.upgrades.dump: store the application's data under the latest schema.

Run it to release a new migration. The files of released schemas are never written again.
"""

import asyncio
import logging
import re
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from queue_runtime import Call, Runtime
from queue_runtime.testing import harness
from tests.support.cluster import Cluster
from tests.support.databases import POSTGRES_URL, Postgres, SQLite
from tests.support.waiting import eventually, reaches
from tests.upgrades.application import JOBS, THEN, World, named, tasks
from tests.upgrades.schemas import STORED

_TABLES = {
    "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table'",
    "postgres": "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()",
}
_SEQUENCES = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = current_schema()"


async def store(db, bare_url):
    """`bare_url` names no schema, so that the dump can be loaded into any."""
    runtime, world = db.runtime(), World(upgraded=False)
    runtime.include(tasks())
    async with harness(runtime, db.url, now=THEN):
        await runtime.limits.override("exports", 1)
        await runtime.queues.pause("held")
        await runtime.queues.update("default", retention=7 * 86400, metadata={"team": "a"})
        await runtime.schedules.put("by hand", Call("add", {"a": 50, "b": 50}), every=3000)
        async with runtime.worker(["default", "held"], deps=world, lease=0.5, poll_interval=0.05):
            try:
                await _bring_about(runtime)
                statements = [*Runtime(bare_url).database.migration_sql(), *_data(db)]
            finally:
                world.dumped.set()
        version = (await runtime.database.status()).version
    path = STORED / f"{db.name}-{version:03}.sql"
    heading = "-- Made by `python -m tests.upgrades.dump`.\n"
    path.write_text(heading + "".join(f"{sql.rstrip(';')};\n" for sql in statements), "utf-8")
    print(f"wrote {path.name}")


async def _bring_about(runtime):
    handles = {}
    for name, stored in JOBS.items():
        handles[name] = handle = await runtime.enqueue(named(name))
        if name == "cancelled":
            await handle.cancel()
        await reaches(handle, stored.was)
    await handles["asked to stop"].cancel()
    await reaches(handles["between steps"], "running", progress=(1, 2))

    async def children_have_run():
        return await runtime.jobs.count(kinds=["add"], states=["completed"]) == 3

    await eventually(children_have_run)


def _data(db):
    with closing(db.connect()) as connection:
        if db.name == "sqlite":
            connection.execute("BEGIN")
        else:
            connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            for name, value in sorted(connection.execute(_SEQUENCES)):
                if value:
                    yield f"SELECT setval('{name}', {value})"
        for (table,) in sorted(connection.execute(_TABLES[db.name])):
            yield f"DELETE FROM {table}"
            cursor = connection.execute(f"SELECT * FROM {table} ORDER BY 1")
            for row in cursor:
                pairs = zip(cursor.description, row, strict=True)
                given = {column[0]: _literal(value) for column, value in pairs if value is not None}
                names, values = ", ".join(given), ", ".join(given.values())
                overriding = " OVERRIDING SYSTEM VALUE" * (db.name == "postgres")
                yield f"INSERT INTO {table} ({names}){overriding} VALUES ({values})"


def _literal(value):
    if not isinstance(value, str):
        return str(value)
    value = re.sub(r'(File \\")[^"]*/', r"\1", value)  # the folders in a traceback
    return "'" + value.replace("'", "''") + "'"


async def main():
    with patch("socket.gethostname", return_value="host"), tempfile.TemporaryDirectory() as folder:
        await store(SQLite(Path(folder)), "sqlite:///jobs.db")
        with Cluster() as cluster, patch.dict("os.environ", {POSTGRES_URL: cluster.url}):
            await store(Postgres(), cluster.url)


if __name__ == "__main__":
    logging.disable()  # some of the jobs are meant to fail
    asyncio.run(main())
