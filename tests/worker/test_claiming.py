import asyncio
from datetime import timedelta

import pytest

from queue_runtime import Call, InvalidInput
from tests.support.handlers import Blocker
from tests.support.processes import line_from, output_of
from tests.support.waiting import eventually, reaches, soon


async def test_jobs_start_by_priority_then_due_time_then_id_across_kinds(t):
    ran = []
    first, second = (t.runtime.task(lambda label: ran.append(label), name=kind) for kind in "ab")
    earlier = t.now - timedelta(hours=1)
    await first.enqueue("third")
    await second.enqueue("fourth")
    await first.using(priority=1, run_at=earlier).enqueue("last")
    await second.using(run_at=earlier).enqueue("second")
    await second.using(priority=-1).enqueue("first")
    await t.drain(concurrency=1)
    assert ran == ["first", "second", "third", "fourth", "last"]


async def test_a_kind_that_no_worker_knows_stays_untouched(t):
    known = t.runtime.task(lambda: None, name="known")
    foreign = await t.runtime.enqueue(Call("foreign", priority=-1))
    before = await foreign.job()
    handle = await known.enqueue()
    await t.drain()
    assert (await handle.job()).state == "completed"
    assert await foreign.job() == before


async def test_a_worker_claims_no_more_than_its_free_slots(runtime):
    blocker = Blocker(runtime)
    await runtime.enqueue_many([blocker.task.call()] * 3)
    async with runtime.worker(concurrency=1) as first:
        await eventually(lambda: blocker.started)
        async with runtime.worker(concurrency=1, poll_interval=600) as second:
            await eventually(lambda: len(blocker.started) == 2)
            jobs = await runtime.jobs.list()
            assert [job.attempted_by for job in jobs] == [[first.id], [second.id], []]
            blocker.release()


async def test_each_queue_has_its_own_concurrency(runtime):
    blocker = Blocker(runtime)
    for queue in ("one", "three", "unserved"):
        await runtime.enqueue_many([blocker.task.using(queue=queue).call()] * 5)
    async with runtime.worker({"one": 1, "three": 3}, grace=0) as worker:
        await eventually(lambda: len(blocker.started) == 4)
        assert worker.health().running == {"one": 1, "three": 3}
        counts = await runtime.jobs.counts()
    assert {queue: n["running"] for queue, n in counts.items()} == {
        "one": 1,
        "three": 3,
        "unserved": 0,
    }


async def test_by_default_a_worker_serves_the_queues_that_its_tasks_name(runtime):
    Blocker(runtime, queue="mail")
    Blocker(runtime, name="other")
    async with runtime.worker():
        (worker,) = await runtime.workers.list()
    assert (worker.queues, worker.kinds) == ({"default": 100, "mail": 100}, ["block", "other"])
    assert await runtime.workers.list() == []


async def test_scale_grows_adds_and_drops_queues(runtime):
    blocker = Blocker(runtime)
    await runtime.enqueue_many([blocker.task.call()] * 3 + [blocker.task.using(queue="new").call()])
    async with runtime.worker(concurrency=1) as worker:
        await eventually(lambda: len(blocker.started) == 1)
        worker.scale("default", 2)
        await eventually(lambda: len(blocker.started) == 2)
        worker.scale("default", 0)
        worker.scale("new", 1)
        await eventually(lambda: len(blocker.started) == 3)
        blocker.release()
        await soon(worker.wait(until_idle=True))
        with pytest.raises(InvalidInput, match="concurrency"):
            worker.scale("new", -1)
    assert [job.queue for job in await runtime.jobs.list(states=["available"])] == ["default"]


async def test_an_alias_runs_jobs_stored_under_an_old_name(db, runtime):
    handle = await db.runtime().enqueue(Call("old_name", {"n": 2}))

    @runtime.task(aliases=["old_name"])
    async def double(n: int) -> int:
        return 2 * n

    await runtime.work(until_idle=True)
    assert await double.handle(handle.id).result() == 4


async def test_a_job_that_joins_the_front_of_a_deep_backlog_is_not_skipped(runtime):
    ran = []

    @runtime.task
    async def note(n: int) -> None:
        ran.append(n)
        if n == 3000:
            await note.using(priority=-1).enqueue(-1)

    await runtime.enqueue_many(map(note.call, range(6000)))
    await runtime.work(until_idle=True)
    assert sorted(ran) == list(range(-1, 6000))


async def test_one_process_enqueues_while_two_claim_and_each_job_runs_once(runtime, processes):
    source = """
        runtime = Runtime()
        ran = []

        @runtime.task
        async def note(n: int) -> None:
            ran.append(n)

        async def main():
            async with runtime.worker():
                say("ready")
                await asyncio.to_thread(sys.stdin.readline)
            say(*ran)

        asyncio.run(main())
    """
    workers = [await processes.script(source) for _ in range(2)]
    for worker in workers:
        await line_from(worker)
    for start in range(0, 3000, 20):
        await asyncio.gather(*(runtime.enqueue(Call("note", {"n": start + n})) for n in range(20)))

    async def all_done():
        return await runtime.jobs.count(states=["completed"]) == 3000

    await eventually(all_done)
    ran = []
    for worker in workers:
        worker.stdin.close()
        ran += map(int, (await output_of(worker)).split())
    assert sorted(ran) == list(range(3000))


@pytest.mark.parametrize(
    ("damage", "state"),
    [
        ("args = '{broken'", "discarded"),
        ("""args = '{"n": "text"}'""", "discarded"),
        ("errors = 'not json', attempted_by = '!!', metadata = '[', tags = '{'", "completed"),
        ("attempt = 2147483647", "completed"),
    ],
)
async def test_a_damaged_row_does_not_affect_its_neighbours(db, runtime, damage, state):
    @runtime.task
    async def echo(n: int) -> int:
        return n

    before, damaged, after = await runtime.enqueue_many(map(echo.call, range(3)))
    db.sql(f"UPDATE queue_runtime_jobs SET {damage} WHERE id = ?", damaged.id)
    await runtime.work(until_idle=True)
    assert [await before.result(), await after.result()] == [0, 2]
    job = await reaches(damaged, state)
    if state == "discarded":
        assert job.attempt == 1
        assert "arguments do not decode" in job.errors[0].message


@pytest.mark.parametrize("notify", [pytest.param(True, marks=pytest.mark.listens), False])
async def test_another_process_wakes_a_worker_by_notification_or_polling(db, notify):
    consumer = db.runtime(notify=notify)
    consumer.task(lambda: "ran", name="ping")
    async with (
        consumer.worker(poll_interval=600 if notify else 0.05, lease=2000),
        db.runtime() as producer,
    ):
        for _ in range(3):
            assert await soon((await producer.enqueue(Call("ping"))).result()) == "ran"
