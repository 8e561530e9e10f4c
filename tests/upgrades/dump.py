"""python -m tests.upgrades.dump NAME...: store fixtures, each with the real release that it names.

Add a fixture for each release. One that is stored need never be made again.
"""

import asyncio
import re
import sys
import tempfile
from contextlib import closing
from pathlib import Path
from unittest.mock import patch

from tests.support.cluster import Cluster
from tests.support.databases import POSTGRES_URL, Postgres, SQLite
from tests.support.release import PROJECT, ReleasedProcess
from tests.upgrades.schemas import STORED

_TABLES = {
    "sqlite": "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE '%messages'",
    "postgres": "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()",
}
_SEQUENCES = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = current_schema()"

_ENTER = """
    import logging, socket, sys, types
    logging.disable()  # some of the jobs are meant to fail
    socket.gethostname = lambda: "host"
    sys.modules["tests"] = types.ModuleType("tests")  # ours, and not the release's own
    sys.modules["tests"].__path__ = [{tests!r}]
    from tests.upgrades import scenes
    await stack.enter_async_context(scenes.{scene}({url!r}))
"""


def _enter(process, scene, db):
    return process.run(_ENTER.format(tests=str(PROJECT / "tests"), scene=scene, url=db.url))


async def _one_release(db, version, scene):
    async with ReleasedProcess(db.url, version) as process:
        await _enter(process, scene, db)
        return list(_data(db))


async def _held(db):
    async with ReleasedProcess(db.url, 1) as first, ReleasedProcess(db.url, 2) as second:
        await _enter(first, "idle_worker", db)
        await _enter(second, "flows", db)
        for process in (second, first):
            await process.run("await stack.aclose()")
        return list(_data(db))


FIXTURES = {
    "001": lambda db: _one_release(db, 1, "jobs"),
    "002": lambda db: _one_release(db, 2, "jobs"),
    "002-flows": lambda db: _one_release(db, 2, "flows"),
    "002-held": _held,
}


async def store(db, name):
    statements = await FIXTURES[name](db)
    db.drop()
    path = STORED / f"{db.name}-{name}.sql"
    heading = f"-- Made by `python -m tests.upgrades.dump {name}`.\n"
    path.write_text(heading + "".join(f"{sql};\n" for sql in statements), "utf-8")
    print(f"wrote {path.name}")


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


async def main(names):
    with (
        tempfile.TemporaryDirectory() as folder,
        Cluster() as cluster,
        patch.dict("os.environ", {POSTGRES_URL: cluster.url}),
    ):
        for name in names:
            await store(SQLite(Path(folder)), name)
            await store(Postgres(), name)


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
