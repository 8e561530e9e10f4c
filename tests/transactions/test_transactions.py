"""Writes in the application's own transaction."""

import asyncio
from contextlib import closing
from datetime import timedelta

import psycopg
import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    DatabaseUnavailable,
    InvalidInput,
    JobNotFound,
    State,
    Unique,
)
from tests.support.processes import output_of
from tests.support.transactions import (
    KINDS,
    application,
    connect_asyncpg,
    connect_psycopg2,
    django_connection,
    sqlalchemy_engine,
)
from tests.support.waiting import reaches, soon

AWKWARD = "100% :name $1 ? '\" {jobs} \\ \x00 é"


@pytest.mark.parametrize(
    ("db", "kind"), [(name, kind) for name in KINDS for kind in KINDS[name]], indirect=["db"]
)
async def test_jobs_commit_and_roll_back_with_every_kind_of_connection(db, runtime, kind):
    db.sql("CREATE TABLE orders (id integer)")
    plain = [Call("plain", {"text": AWKWARD})]
    keyed = Call("keyed", unique=Unique(key="50% :k"))
    involved = [keyed, keyed, Call("grouped", group="g", delay=5).with_children(Call("child"))]

    async def stored():
        return len(db.sql("SELECT * FROM orders")), await runtime.jobs.count()

    for calls, enqueue_first in ((plain, True), (involved, True), (plain + involved, False)):
        async with application(db, kind) as app:
            if not enqueue_first:
                await app.execute("INSERT INTO orders VALUES (1)")
            await app.enqueue_many(runtime, calls)
            await app.execute("INSERT INTO orders VALUES (1)")
            assert await stored() == (0, 0)
            await app.rollback()
            assert await stored() == (0, 0)

    async with application(db, kind) as app:
        (first,) = await app.enqueue_many(runtime, plain)
        await app.execute("INSERT INTO orders VALUES (1)")
        holder, duplicate, _ = await app.enqueue_many(runtime, involved)
        assert await stored() == (0, 0)
        await app.commit()
    assert await stored() == (1, 4)
    assert (await first.job()).args == {"text": AWKWARD}
    assert (duplicate.id, duplicate.outcome) == (holder.id, "duplicate")


async def test_a_task_takes_a_transaction_through_using(db, runtime):
    @runtime.task
    async def add(a: int, b: int) -> int:
        return a + b

    with closing(db.connect()) as connection:
        await add.using(tx=connection).using(priority=3).enqueue(1, 2)
        add.using(tx=connection).enqueue_sync(3, 4)
        assert await runtime.jobs.count() == 0
        connection.commit()
    assert [job.priority for job in await runtime.jobs.list()] == [3, 0]


@pytest.mark.listens
async def test_the_commit_is_what_wakes_a_worker(db, runtime):
    @runtime.task
    async def work() -> str:
        return "done"

    # With this poll interval and lease, only a notification can start the job in time.
    async with runtime.worker(poll_interval=600, lease=600), application(db) as app:
        await soon((await work.enqueue()).result())
        job = await work.using(tx=app.tx).enqueue()
        with pytest.raises(JobNotFound):
            await job.result()
        await app.commit()
        assert await soon(job.result()) == "done"


async def test_a_rolled_back_savepoint_takes_only_its_own_jobs(db, runtime):
    async with application(db) as app:
        await app.enqueue_many(runtime, [Call("kept")])
        await app.execute("SAVEPOINT inner_work")
        await app.enqueue_many(runtime, [Call("undone")])
        await app.execute("ROLLBACK TO SAVEPOINT inner_work")
        await app.commit()
    assert [job.kind for job in await runtime.jobs.list()] == ["kept"]


@pytest.mark.parametrize(
    ("db", "kind", "options"),
    [
        ("sqlite", "sqlite3", {"isolation_level": None}),
        ("sqlite", "aiosqlite", {"isolation_level": None}),
        ("sqlite", "sqlalchemy-pysqlite-connection", {"isolation_level": "AUTOCOMMIT"}),
        ("sqlite", "sqlalchemy-aiosqlite-session", {"isolation_level": "AUTOCOMMIT"}),
        ("postgres", "psycopg_async", {"autocommit": True}),
        ("postgres", "sqlalchemy-psycopg-session", {"isolation_level": "AUTOCOMMIT"}),
        ("postgres", "sqlalchemy-asyncpg-connection", {"isolation_level": "AUTOCOMMIT"}),
    ],
    indirect=["db"],
)
async def test_in_autocommit_mode_each_call_commits_by_itself(db, runtime, kind, options):
    async with application(db, kind, **options) as app:
        await app.enqueue_many(runtime, [Call("plain")])
        await app.enqueue_many(runtime, [Call("keyed", unique=Unique()), Call("other", group="g")])
        assert await runtime.jobs.count() == 3
        await soon(runtime.enqueue(Call("no lock is left behind")))


async def test_django_outside_atomic_commits_by_itself(db, runtime):
    def enqueue():
        with closing(django_connection(db)) as connection:
            runtime.enqueue_sync(Call("keyed", unique=Unique()), connection)

    await asyncio.to_thread(enqueue)
    assert await runtime.jobs.count() == 1


async def test_psycopg2_in_autocommit_mode_has_a_transaction_only_inside_with(postgres):
    async with postgres.runtime() as runtime:
        with closing(connect_psycopg2(postgres)) as connection:
            connection.autocommit = True
            runtime.enqueue_sync(Call("kept", unique=Unique()), connection)
            with pytest.raises(ZeroDivisionError), connection:
                runtime.enqueue_sync(Call("undone", unique=Unique()), connection)
                raise ZeroDivisionError
        assert [job.kind for job in await runtime.jobs.list()] == ["kept"]


@pytest.mark.no_tables
async def test_a_runtime_that_was_never_opened_makes_its_tables(db):
    runtime = db.runtime()
    with closing(db.connect()) as connection:
        if db.name == "sqlite":
            connection.execute("CREATE TABLE orders (id integer)")
            connection.execute("INSERT INTO orders VALUES (1)")
        runtime.enqueue_sync(Call("first"), connection)
        connection.commit()
    assert await runtime.jobs.count() == 1


async def test_control_calls_commit_and_roll_back_too(db, t):
    jobs, queues, schedules = t.runtime.jobs, t.runtime.queues, t.runtime.schedules
    ids = [h.id for h in await t.runtime.enqueue_many(Call(f"k{i}") for i in range(8))]
    await jobs.cancel_many(ids=ids[:2])
    await schedules.put("old", Call("tick"), every=60)

    async def snapshot():
        return await jobs.list(), await queues.list(), await schedules.list()

    async def change(tx):
        await jobs.retry(ids[0], tx=tx)
        await jobs.clone(ids[1], tx=tx)
        await jobs.cancel(ids[2], tx=tx)
        await jobs.pause(ids[3], tx=tx)
        await jobs.update(ids[3], run_at=t.now + timedelta(hours=1), tx=tx)
        await jobs.resume(ids[3], tx=tx)
        await jobs.delete(ids[4], tx=tx)
        assert await jobs.cancel_many(ids=ids[5:7], tx=tx) == 2
        assert await jobs.retry_many(kinds=["k5"], states=["cancelled"], tx=tx) == 1
        assert await jobs.delete_many(kinds=["k6"], tx=tx) == 1
        assert await jobs.reap("k7", lambda batch: [False] * len(batch), tx=tx) == 1
        await queues.pause("*", tx=tx)
        await queues.resume("other", tx=tx)
        await queues.update("default", retention=5, tx=tx)
        await schedules.put("new", Call("tick"), every=60, tx=tx)
        await schedules.pause("new", tx=tx)
        await schedules.trigger("new", tx=tx)
        await schedules.delete("old", tx=tx)
        assert not await t.runtime.workers.request_resign(tx=tx)

    before = await snapshot()
    async with application(db) as app:
        await change(app.tx)
        await app.rollback()
    assert await snapshot() == before
    with closing(db.connect()) as connection:
        await change(connection)
        assert await snapshot() == before
        connection.commit()
    found, (queue,), (schedule,) = await snapshot()
    assert [(job.kind, job.state) for job in found] == [
        ("k0", State.AVAILABLE),
        ("k1", State.CANCELLED),
        ("k2", State.CANCELLED),
        ("k3", State.SCHEDULED),
        ("k5", State.AVAILABLE),
        ("k1", State.AVAILABLE),
        ("tick", State.AVAILABLE),
    ]
    assert (queue.paused, queue.retention) == (True, timedelta(seconds=5))
    assert (schedule.name, schedule.paused) == ("new", True)


async def test_the_connections_row_and_text_settings_do_not_matter(db, runtime):
    keyed = Call("keyed", {"a": "é"}, unique=Unique())
    with closing(db.connect()) as connection:
        if db.name == "sqlite":
            connection.row_factory = lambda cursor, row: {"row": row}
            connection.text_factory = bytes
        else:
            connection.row_factory = psycopg.rows.dict_row
            connection.cursor_factory = psycopg.RawCursor
        first = await runtime.enqueue(keyed, connection)
        assert (await runtime.enqueue(keyed, connection)).id == first.id
        assert (await runtime.jobs.cancel(first.id, tx=connection)).args == {"a": "é"}


async def test_an_asyncpg_json_codec_does_not_encode_arguments_twice(postgres):
    async with postgres.runtime() as runtime:
        connection = await connect_asyncpg(postgres)
        for name in ("json", "jsonb"):
            await connection.set_type_codec(name, encoder=repr, decoder=str, schema="pg_catalog")
        job = await runtime.enqueue(Call("k", {"a": [1]}, metadata={"b": None}), connection)
        await connection.close()
        assert ((stored := await job.job()).args, stored.metadata) == ({"a": [1]}, {"b": None})


async def test_psycopg_in_pipeline_mode_works(postgres):
    async with postgres.runtime() as runtime, application(postgres, "psycopg_async") as app:
        with closing(postgres.connect()) as connection, connection.pipeline():
            assert runtime.enqueue_sync(Call("undone"), connection).id
            connection.rollback()
        async with app.tx.pipeline():
            job = await runtime.enqueue(Call("kept", unique=Unique()), app.tx)
        await app.commit()
        assert [found.id for found in await runtime.jobs.list()] == [job.id]


async def test_what_is_not_a_connection_is_refused_by_name(db, runtime):
    engine = sqlalchemy_engine(db, "pysqlite" if db.name == "sqlite" else "psycopg")
    with closing(db.connect()) as connection:
        for tx, name in ((engine, "Engine"), (connection.cursor(), "Cursor"), (False, "bool")):
            with pytest.raises(InvalidInput, match=f"cannot use a .*{name}; pass the connection"):
                await runtime.enqueue(Call("k"), tx)
    assert await runtime.jobs.count() == 0


async def test_an_async_connection_in_a_sync_call_is_refused(db, runtime):
    async with application(db) as app:
        with pytest.raises(InvalidInput, match="await the async form"):
            runtime.enqueue_sync(Call("k"), app.tx)


async def test_django_on_an_event_loop_is_told_what_to_do(sqlite):
    with pytest.raises(InvalidInput, match="sync_to_async"):
        await sqlite.runtime().enqueue(Call("k"), django_connection(sqlite))


async def test_forgetting_tx_inside_a_sqlite_write_transaction_names_the_cause(sqlite):
    async with sqlite.runtime():
        pass
    async with sqlite.runtime(timeout=0.1) as runtime, application(sqlite) as app:
        await app.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseUnavailable, match="pass it as tx="):
            await runtime.enqueue(Call("k"))


async def test_no_optional_library_is_imported(processes, runtime):
    source = """
        try:
            Runtime().enqueue_sync(Call("k"), tx=object())
        except InvalidInput:
            say("imported:", *{"sqlalchemy", "django", "psycopg", "pydantic"} & set(sys.modules))
    """
    assert await output_of(await processes.script(source, cold=True)) == "imported:\n"


async def test_an_open_postgres_transaction_holds_up_no_other_job(postgres):
    async with postgres.runtime() as runtime, application(postgres) as app:

        @runtime.task
        async def work() -> None: ...

        await runtime.schedules.put("tick", work.using(tags=["tick"]).call(), every=0.05)
        ready, delayed = await work.enqueue(), await work.using(delay=0.001).enqueue()
        for locked in (ready, delayed):
            await runtime.jobs.update(locked.id, priority=-1, tx=app.tx)
        await work.using(tx=app.tx, group="g", unique=Unique()).enqueue()
        await runtime.schedules.trigger("tick", tx=app.tx)
        await runtime.queues.pause("default", tx=app.tx)

        async with runtime.worker(poll_interval=0.05), runtime.events() as events:
            for options in ({}, {"delay": 0.01}, {"group": "g"}):
                await soon((await work.using(**options).enqueue()).result())
            async for event in events:
                if event.job and event.job.tags == ["tick"]:
                    break
            await app.rollback()
            await reaches(ready, "completed")
            await reaches(delayed, "completed")


@pytest.mark.parametrize("slots", [1, 50])
async def test_a_locked_job_at_the_front_of_a_limit_holds_up_no_other(postgres, slots):
    async with postgres.runtime() as runtime, application(postgres) as app:

        @runtime.task(limits=[ConcurrencyLimit("slots", slots)])
        async def work() -> None: ...

        locked = await work.enqueue()
        async with runtime.worker(["elsewhere"]):
            await reaches(locked, "available")
        await runtime.jobs.update(locked.id, tags=["locked"], tx=app.tx)

        async with runtime.worker(poll_interval=0.05, repair=False):
            for other in await runtime.enqueue_many([work.call()] * 3):
                await soon(other.result())
            await app.rollback()
            await soon(locked.result())
