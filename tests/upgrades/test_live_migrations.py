"""Migrating a database that is in use. Nothing here depends on what the migrations add."""

import asyncio
import itertools
from contextlib import closing

import psycopg
import pytest

from queue_runtime import Call, DatabaseUnavailable, SchemaError
from tests.support.command_line import command_line
from tests.support.processes import line_from, output_of
from tests.support.waiting import eventually, soon
from tests.upgrades.schemas import load, schema_of

JOBS = "SELECT id, state, args, run_at FROM queue_runtime_jobs ORDER BY id"
only_postgres = pytest.mark.parametrize("db", ["postgres"], indirect=True)


@pytest.fixture
def whole(db):
    """The schema that one plain transaction gives. The database is left as the release had it."""
    load(db)
    with closing(db.connect()) as connection:
        for statement in db.runtime().database.migration_sql(1):
            connection.execute(statement)
        connection.commit()
    schema = schema_of(db)
    load(db)
    return schema


def old_snapshot(db):
    """A transaction that locks none of our tables. A concurrent index build must outwait it."""
    connection = db.connect()
    connection.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
    connection.execute("SELECT 1")
    return closing(connection)


@pytest.mark.parametrize(
    "stride", [17, pytest.param(1, marks=[pytest.mark.long, pytest.mark.timeout(600)])]
)
async def test_a_migration_killed_at_any_statement_finishes_on_the_next_run(
    db, whole, processes, stride
):
    before, jobs, halfway = schema_of(db), db.sql(JOBS), 0
    killer = await processes.python("-m", "tests.upgrades.killed")
    for statement in itertools.count(step=stride):
        killer.stdin.write(b"%d\n" % statement)
        if (ending := await line_from(killer)) != "killed":
            break
        if schema_of(db) != before:  # otherwise the next round is the next run
            halfway += 1
            assert (await db.runtime().database.migrate()).unbuilt
            assert (schema_of(db), db.sql(JOBS)) == (whole, jobs)
            load(db)
    assert (ending, schema_of(db), db.sql(JOBS)) == ("finished", whole, jobs)
    assert 0 < halfway < statement // stride


async def test_many_processes_migrate_at_once(db, whole, processes):
    source = """
        say("ready")
        sys.stdin.readline()
        asyncio.run(Runtime().database.migrate())
    """
    started = [await processes.script(source) for _ in range(3)]
    for process in started:
        await line_from(process)
    for process in started:
        process.stdin.close()
    await asyncio.gather(*map(output_of, started), db.runtime().database.migrate())
    assert schema_of(db) == whole


@only_postgres
async def test_enqueues_go_on_while_a_migration_waits_for_a_transaction(db, whole, old):
    await db.runtime().database.migrate(to=2)
    said = []
    with closing(db.connect()) as application:
        application.execute("UPDATE queue_runtime_jobs SET priority = 1 WHERE id = 1")
        migrating = asyncio.create_task(db.runtime().database.migrate(progress=said.append))
        await eventually(lambda: f"backend {application.info.backend_pid} " in " ".join(said))
        await soon(old.run("for _ in range(5): await echo.enqueue()"))
        with pytest.raises(DatabaseUnavailable, match="still waiting for the transaction of"):
            await db.runtime(timeout=0.5).jobs.count()
        assert not migrating.done()
    await soon(migrating)
    assert schema_of(db) == whole


@only_postgres
async def test_opening_does_not_wait_for_an_index_and_builds_it_meanwhile(db, whole):
    runtime = db.runtime()
    runtime.task(lambda: "ran", name="ping", queue="pings")
    async with asyncio.timeout(60):
        with old_snapshot(db) as application:
            async with runtime.worker(["pings"]):
                assert await (await runtime.enqueue(Call("ping"))).result() == "ran"
                assert any("not built yet" in text for text in await runtime.database.warnings())
                application.rollback()
                await eventually(lambda: schema_of(db) == whole, 60)


@only_postgres
async def test_an_index_that_was_left_invalid_is_built_again(db, whole):
    said = []
    with old_snapshot(db):
        migrating = asyncio.create_task(db.runtime().database.migrate(progress=said.append))
        await eventually(lambda: "is waiting for" in " ".join(said))
        migrating.cancel()
        await asyncio.wait([migrating])
        building = "SELECT 1 FROM pg_stat_progress_create_index WHERE relid = to_regclass(?)"
        await eventually(lambda: not db.sql(building, "queue_runtime_jobs"))
    assert any("valid: false" in line for line in schema_of(db))
    await db.runtime().database.migrate(progress=said.append)
    assert "Rebuilding" in " ".join(said)
    assert schema_of(db) == whole


async def test_the_online_sql_gives_the_same_schema(db, whole):
    with closing(db.connect()) as connection:
        if isinstance(connection, psycopg.Connection):
            connection.autocommit = True
        for statement in db.runtime().database.migration_sql(1, online=True):
            connection.execute(statement)
    assert schema_of(db) == whole


async def test_migrate_takes_a_target_and_shows_progress(sqlite):
    assert "at version 1" in command_line(sqlite.url, "migrate", "--to", "1").stdout
    assert (await sqlite.runtime().database.status()).version == 1
    done = command_line(sqlite.url, "migrate")
    assert "Applying 002" in done.stderr
    assert "Building queue_runtime_" in done.stderr
    with pytest.raises(SchemaError, match="cannot go back"):
        await sqlite.runtime().database.migrate(to=1)
