"""Keys that several transactions or processes want at once."""

import asyncio
import json
from collections import Counter, defaultdict
from datetime import timedelta

import asyncpg
import pytest

from queue_runtime import Call, Constant, Unique, UniqueConflict
from tests.support.processes import line_from, output_of
from tests.support.transactions import application, someone_waits
from tests.support.waiting import eventually, reaches, soon

LETS_GO = Unique(key="k", states=[])

PRODUCER = """
    import json, random

    async def main():
        random.seed(sys.argv[1])
        calls = [
            Call(kind, unique=Unique(key=str(n), **rule))
            for kind, rule in (("new", {}), ("cooled", {"cooldown": 0}), ("lapsed", {"period": 0}))
            for n in range(30)
        ]
        random.shuffle(calls)
        async with Runtime() as runtime:
            say("ready")
            sys.stdin.readline()
            batches = [calls[:30], calls[30:60], *([call] for call in calls[60:])]
            handles = await asyncio.gather(*map(runtime.enqueue_many, batches))
        say(json.dumps([[h.id, h.outcome] for batch in handles for h in batch]))

    asyncio.run(main())
"""


async def test_of_racing_processes_exactly_one_wins_each_key(runtime, processes):
    @runtime.task
    async def lapsed() -> None: ...

    for kind, rule in (("cooled", {"cooldown": 0}), ("lapsed", {"period": 0})):
        await runtime.enqueue_many(Call(kind, unique=Unique(key=str(n), **rule)) for n in range(30))
    await runtime.jobs.cancel_many(kinds=["cooled"])
    await soon(runtime.work(until_idle=True))

    producers = [await processes.script(PRODUCER, seed) for seed in range(3)]
    for producer in producers:
        await line_from(producer)
    for producer in producers:
        producer.stdin.write(b"go\n")
    outcomes = defaultdict(Counter)
    for output in await asyncio.gather(*map(output_of, producers)):
        for id, outcome in json.loads(output):
            outcomes[id][outcome] += 1

    jobs = await runtime.jobs.list(states=["available"])
    assert Counter(job.kind for job in jobs) == {"new": 30, "cooled": 30, "lapsed": 30}
    assert outcomes == {
        job.id: {"revived" if job.kind == "cooled" else "inserted": 1, "duplicate": 2}
        for job in jobs
    }


@pytest.mark.parametrize(("ending", "outcome"), [("rollback", "inserted"), ("commit", "duplicate")])
async def test_a_second_transaction_waits_to_see_how_the_first_one_ends(
    db, runtime, ending, outcome
):
    call = Call("work", unique=Unique())
    async with application(db) as first, application(db) as second:
        if db.name == "postgres":
            await second.execute(f"SET application_name = {db.schema}")
        await runtime.enqueue(call, first.tx)
        waiting = asyncio.create_task(runtime.enqueue(call, second.tx))
        if db.name == "postgres":
            await eventually(lambda: someone_waits(db))
        assert not (await asyncio.wait([waiting], timeout=0.05))[0]
        await getattr(first, ending)()
        handle = await soon(waiting)
        await second.commit()
    assert handle.outcome == outcome
    assert [job.id for job in await runtime.jobs.list()] == [handle.id]


@pytest.fixture
async def failed(t):
    """A task, and a job of it that waits to retry without its key."""

    @t.runtime.task(unique=LETS_GO, backoff=Constant(10))
    async def work() -> None:
        if not attempts:
            attempts.append("failed")
            raise RuntimeError("failed")

    attempts = []
    handle = await work.enqueue()
    await t.drain(raise_errors=False)
    return work, handle


@pytest.mark.parametrize(("ending", "state"), [("rollback", "completed"), ("commit", "discarded")])
async def test_a_due_retry_meets_a_twin_that_is_not_committed(db, t, failed, ending, state):
    work, retrying = failed
    neighbour = await work.using(unique=None, delay=10).enqueue()
    async with application(db) as app, t.runtime.worker(poll_interval=0.05, lease=600):
        await work.using(tx=app.tx, delay=600).enqueue()
        await t.advance(10)
        if db.name == "postgres":  # on SQLite the open transaction holds up every write
            await reaches(neighbour, "completed")
            await reaches(retrying, "retryable", run_at=t.now + timedelta(seconds=0.5))
        await getattr(app, ending)()
        await t.advance(1)
        await reaches(retrying, state)


@pytest.mark.parametrize("ending", ["rollback", "commit"])
async def test_a_manual_retry_meets_a_twin_that_is_not_committed(db, t, failed, ending):
    work, retrying = failed
    async with application(db) as app:
        twin = await work.using(tx=app.tx).enqueue()
        retry = asyncio.create_task(t.runtime.jobs.retry(retrying.id))
        if db.name == "postgres":
            await eventually(lambda: someone_waits(db))
        await getattr(app, ending)()
    if ending == "rollback":
        assert (await soon(retry)).state == "available"
    else:
        with pytest.raises(UniqueConflict, match=f"job {twin.id} holds"):
            await soon(retry)


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_a_retry_in_a_transaction_that_loses_to_a_twin_leaves_nothing_stuck(db, t, failed):
    work, retrying = failed
    async with application(db) as first, application(db) as second:
        await second.execute(f"SET application_name = {db.schema}")
        twin = await work.using(tx=first.tx).enqueue()
        retry = asyncio.create_task(t.runtime.jobs.retry(retrying.id, tx=second.tx))
        await eventually(lambda: someone_waits(db))
        await first.commit()
        with pytest.raises(asyncpg.UniqueViolationError):
            await soon(retry)
        await second.rollback()
    await t.drain()
    await t.advance(10)
    await t.drain()
    assert [(await handle.job()).state for handle in (twin, retrying)] == ["completed"] * 2


async def test_a_rescued_job_never_lets_go_of_its_key(db, t, failed):
    work, handle = failed
    await t.runtime.jobs.retry(handle.id)
    db.sql(
        "UPDATE queue_runtime_jobs SET state = 'running', worker = 'dead', lease = 1000,"
        " attempt = 2, token = token + 1"
    )
    assert (await work.enqueue()).id == handle.id
    await t.advance(1)
    async with t.runtime.worker(["another queue"], poll_interval=0.05):
        await reaches(handle, "available")
    assert (await work.enqueue()).id == handle.id


async def test_above_read_committed_a_holder_newer_than_the_snapshot_fails_to_serialize(postgres):
    call = Call("work", unique=Unique())
    async with postgres.runtime() as runtime, application(postgres) as app:
        await app.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        await app.execute(f'SELECT count(*) FROM "{postgres.schema}".queue_runtime_jobs')
        await runtime.enqueue(call)
        with pytest.raises(asyncpg.SerializationError):
            await runtime.enqueue(call, app.tx)


async def test_a_duplicate_in_an_open_transaction_does_not_hold_up_the_holder(postgres):
    async with postgres.runtime() as runtime, application(postgres) as app:

        @runtime.task(unique=Unique())
        async def work() -> None: ...

        holder = await work.enqueue()
        assert (await work.using(tx=app.tx).enqueue()).id == holder.id
        async with runtime.worker():
            await soon(holder.result())
