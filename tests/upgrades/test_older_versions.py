"""The latest release beside this code: its producers go on, and its workers are refused."""

import asyncio
import signal
import sqlite3
from contextlib import closing

import psycopg
import pytest

from queue_runtime import Call, Context, DatabaseError, SchemaError
from tests.support.command_line import command_line
from tests.support.release import ReleasedError
from tests.support.waiting import eventually, reaches, soon

REFUSED = "upgrade.queue.runtime"
only_postgres = pytest.mark.parametrize("db", ["postgres"], indirect=True)

PRODUCE = """
    global sent, producing, stop
    sent, stop = [], asyncio.Event()

    async def send(**options):
        sent.append((await echo.using(**options).enqueue(len(sent))).id)

    async def produce():
        while not stop.is_set():
            await send()
            await send(group="g")
            await send(unique=Unique(key=str(len(sent))))
            await send(after=sent[-1])
            await send(fair_key="tenant", expires=3600)
            await asyncio.sleep(0.02)

    await stack.enter_async_context(runtime)
    await send()
    producing = asyncio.create_task(produce())
"""


@pytest.fixture
def new(db):
    runtime = db.runtime()

    @runtime.task
    async def echo(value: object = None) -> object:
        return value

    return runtime


async def test_a_released_producer_enqueues_before_during_and_after_the_migration(old, new):
    await old.run(PRODUCE)
    before = await old.run("return len(sent)")
    assert (await new.database.migrate()).version == 2
    during = await old.run("return len(sent)")

    async def has_sent_more():
        return await old.run("return len(sent)") > during + 10

    async with new.worker(poll_interval=0.05, repair=False):
        await eventually(has_sent_more)
        sent = await old.run("stop.set(); await producing; return sent")
        await eventually(lambda: is_drained(new))
    assert 0 < before < len(sent)
    jobs = await new.jobs.list(limit=1000)
    assert [(job.id, job.result) for job in jobs] == [(id, n) for n, id in enumerate(sent)]


async def is_drained(runtime):
    return not await runtime.jobs.counts(final=False)


async def test_a_released_producer_opens_the_new_schema_and_signals_a_flow(old, new):
    @new.task(context=True)
    async def approve(ctx: Context) -> str:
        return await ctx.wait("answer", str)

    async with new.worker(poll_interval=0.05, repair=False):
        id = await old.run("return (await runtime.enqueue(Call('approve'))).id")
        await reaches(approve.handle(id), "pending")
        await old.run(f"await runtime.jobs.signal({id}, 'answer', 'yes')")
        assert await soon(approve.handle(id).result()) == "yes"
        await old.run("await runtime.database.check()")


async def test_the_migration_names_a_live_worker_and_goes_ahead_when_it_has_stopped(db, old, new):
    worker = await old.start_worker()
    for migrating in (new.database.migrate, new.jobs.count):
        with pytest.raises(SchemaError, match=f"are alive: {worker}"):
            await migrating()
    assert worker in (await asyncio.to_thread(command_line, db.url, "migrate")).stderr
    assert await old.run("return await (await echo.enqueue('old')).result()") == "old"
    await old.stop_worker()
    assert (await new.database.migrate()).version == 2


async def test_the_printed_sql_is_refused_too(db, old, new):
    await old.start_worker()
    with closing(db.connect()) as connection:
        connection.execute("BEGIN" if db.name == "sqlite" else "SELECT 1")
        with pytest.raises((sqlite3.Error, psycopg.Error), match=r"stop the\w* workers"):
            for statement in new.database.migration_sql(2):
                connection.execute(statement)
    assert (await new.database.status()).version == 2


async def test_a_released_worker_is_refused_afterwards(old, new):
    await old.run("await stack.enter_async_context(runtime)")
    handle = await new.enqueue(Call("echo"))
    with pytest.raises(ReleasedError, match=REFUSED):
        await old.start_worker()
    assert (await handle.job()).attempt == 0


@only_postgres
async def test_a_released_worker_that_was_frozen_claims_nothing_when_it_thaws(db, old, new):
    """On SQLite it might be frozen with the write lock."""
    await old.run(
        """
        global worker
        worker = await stack.enter_async_context(runtime.worker(lease=1, poll_interval=0.05))
        await worker.wait(until_idle=True)  # or its first claim might be frozen on its way out
        """
    )
    old.process.send_signal(signal.SIGSTOP)
    ours = "SELECT pid FROM pg_stat_activity WHERE application_name = ?"
    frozen = [pid for (pid,) in db.sql(ours, db.schema)]
    migrating = asyncio.create_task(eventually(lambda: migrates(new)))
    while not (await asyncio.wait([migrating], timeout=1))[0]:
        # If it froze halfway through a statement, the migration waits for an operator to end that.
        db.sql(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity"
            " WHERE pid = ANY(?) AND xact_start IS NOT NULL",
            frozen,
        )
    await migrating
    handle = await new.enqueue(Call("echo"))
    old.process.send_signal(signal.SIGCONT)

    async def knows():
        return "upgrade" in await old.run("return str(worker.health().faults)")

    await eventually(knows)
    assert (await handle.job()).attempt == 0


async def migrates(runtime):
    try:
        return await runtime.database.migrate()
    except (SchemaError, DatabaseError) as error:
        assert "workers" in str(error)
        return None


@only_postgres
async def test_a_producer_whose_snapshot_is_older_than_the_migration_strands_nothing(db, old, new):
    await old.run(
        f"""
        import psycopg
        global tx, other
        await stack.enter_async_context(runtime)
        options = "-c search_path={db.schema}"
        tx, other = (psycopg.connect({db.dsn!r}, options=options) for _ in range(2))
        for connection in (tx, other):
            connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
            connection.execute("SELECT 1")
        """
    )
    enqueue = "await runtime.enqueue(echo.using(expires=3600).call('sent'), tx=tx); tx.commit()"
    put = "await runtime.schedules.put('s', echo.using(expires=60).call(), every=60, tx=other)"
    async with new:
        with pytest.raises(ReleasedError, match="try_again"):
            await old.run(put)
        await old.run(f"other.rollback(); {put}; other.commit()")
        (schedule,) = await new.schedules.list()
        assert (schedule.next_run_at - await new.database.now()).total_seconds() <= 60
        with pytest.raises(ReleasedError, match="try_again"):
            await old.run(enqueue)
        await old.run(f"tx.rollback(); {enqueue}")
        await new.work(until_idle=True)
        assert [job.result for job in await new.jobs.list()] == ["sent"]
