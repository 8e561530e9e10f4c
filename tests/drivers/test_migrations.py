import contextlib

import pytest

from queue_runtime import Call, QueueError, Runtime, SchemaError
from tests.support.processes import line_from, output_of


def columns(db):
    if db.name == "sqlite":
        sql = "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c"
    else:
        sql = (
            "SELECT table_name, column_name FROM information_schema.columns"
            " WHERE table_schema = current_schema"
        )
    return {row for row in db.sql(sql) if not row[0].startswith("sqlite_")}


async def test_both_databases_have_the_same_prefixed_tables(sqlite, postgres):
    for db in (sqlite, postgres):
        await db.runtime().database.migrate()
    assert all(table.startswith("queue_runtime_") for table, _ in columns(sqlite))
    built_into_postgres = ("queue_runtime_messages", "queue_runtime_schema")
    assert {c for c in columns(sqlite) if c[0] not in built_into_postgres} == columns(postgres)


async def test_eight_processes_open_an_empty_database_at_once(processes):
    source = """
        say("ready")
        sys.stdin.readline()
        say(Runtime().enqueue_sync(Call("kind")).id)
    """
    started = [await processes.script(source) for _ in range(8)]
    for process in started:
        await line_from(process)
    for process in started:
        process.stdin.close()
    assert len({int(await output_of(process)) for process in started}) == 8


async def test_without_migrate_nothing_is_created(db):
    runtime = db.runtime(migrate=False)
    with pytest.raises(QueueError, match="queue-runtime migrate"):
        await runtime.jobs.count()
    assert not db.path.exists() if db.name == "sqlite" else not columns(db)
    assert (await runtime.database.migrate()).pending[0] == "001_initial"
    assert (await runtime.database.status()).pending == []
    assert await runtime.jobs.count() == 0


async def test_a_current_database_opens_without_a_write(sqlite):
    await sqlite.runtime().database.migrate()
    with contextlib.closing(sqlite.connect()) as application:
        application.execute("BEGIN IMMEDIATE")
        assert await sqlite.runtime(timeout=1).jobs.count() == 0


async def test_the_printed_sql_gives_a_working_database(db):
    runtime = db.runtime(migrate=False)
    for statement in runtime.database.migration_sql():
        db.sql(statement)
    assert (await runtime.enqueue(Call("kind"))).id == 1


async def test_a_newer_schema_refuses_workers_and_producers_only_if_it_says_so(db):
    await db.runtime().database.migrate()
    db.sql("ALTER TABLE queue_runtime_jobs ADD COLUMN novelty text")
    db.sql("INSERT INTO queue_runtime_migrations VALUES (900, '900_compatible', 1)")
    runtime = db.runtime()
    handle = await runtime.task(lambda: "ran", name="ping").enqueue()
    with pytest.raises(QueueError, match="upgrade queue-runtime"):
        await runtime.work(until_idle=True)
    assert (await handle.job()).state == "available"
    db.sql("INSERT INTO queue_runtime_migrations VALUES (901, '901_breaking', 900)")
    with pytest.raises(SchemaError, match="upgrade queue-runtime"):
        await runtime.jobs.count()


async def test_schemas_keep_two_queues_apart(postgres):
    other = f"{postgres.schema}_Other"
    try:
        await Runtime(postgres.dsn, schema=other).enqueue(Call("kind"))
        assert await postgres.runtime().jobs.count() == 0
        assert postgres.sql(f'SELECT kind FROM "{other}".queue_runtime_jobs') == [("kind",)]
    finally:
        postgres.sql(f'DROP SCHEMA IF EXISTS "{other}" CASCADE')
