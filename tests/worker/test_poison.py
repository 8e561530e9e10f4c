"""A job that kills its worker, among jobs that do not."""

import asyncio

import pytest

from queue_runtime import Call, ConcurrencyLimit, Snooze
from tests.support.handlers import Blocker
from tests.support.leases import abandon_all
from tests.support.waiting import eventually, reaches, soon

WORKER = """
    runtime = Runtime()

    @runtime.task
    async def parse(poison: bool):
        if poison and "blocks" in sys.argv:
            time.sleep(600)
        elif poison:
            os._exit(1)

    asyncio.run(runtime.work(lease=1, poll_interval=0.05, leader=False))
"""


def suspect_all(db, crashes):
    db.sql("UPDATE queue_runtime_jobs SET crashes = ? WHERE state = 'available'", crashes)


@pytest.mark.parametrize(
    ("db", "how"), [("sqlite", "exits"), ("postgres", "blocks")], indirect=["db"]
)
async def test_the_culprit_is_found_and_the_others_lose_one_attempt(runtime, processes, how):
    culprit, *healthy = await runtime.enqueue_many(
        Call("parse", {"poison": n == 0}, max_attempts=2) for n in range(121)
    )
    runtime.task(lambda: None, name="other")

    async def restart_workers():
        while True:
            seen = len((await culprit.job()).errors)
            process = await processes.script(WORKER, how)

            async def rescued(seen=seen):
                return len((await culprit.job()).errors) > seen

            await eventually(rescued)
            if process.returncode is None:
                process.kill()

    async with runtime.worker(poll_interval=0.05):
        restarting = asyncio.create_task(restart_workers())
        job = await reaches(culprit, "discarded")
        jobs = [await reaches(handle, "completed") for handle in healthy]
        restarting.cancel()
    assert "killed its worker" in job.errors[-1].message and job.attempt == 2
    assert max(each.attempt for each in jobs) == 2
    assert not any("killed" in error.message for each in jobs for error in each.errors)


async def test_after_one_crash_of_a_host_its_jobs_all_run_at_once(runtime, db):
    blocker = Blocker(runtime)
    await runtime.enqueue_many([blocker.task.call()] * 20)
    abandon_all(db)
    async with runtime.worker(lease=1000, poll_interval=0.05):
        await eventually(lambda: len(blocker.started) == 20)
        blocker.release()


async def test_suspects_run_one_at_a_time_while_other_jobs_go_on(runtime, db):
    blocker = Blocker(runtime)
    runtime.task(lambda: "fine", name="other")
    suspects = await runtime.enqueue_many([blocker.task.call()] * 3)
    suspect_all(db, 2)
    async with runtime.worker(lease=1000):
        await eventually(lambda: blocker.started)
        assert await soon((await runtime.enqueue(Call("other"))).result()) == "fine"
        assert blocker.started == [suspects[0].id]
        waiting = await runtime.jobs.explain(suspects[1].id)
        assert waiting.reason == "suspect" and "2 crashes" in waiting.message
        blocker.release()
        await reaches(suspects[2], "completed", crashes=2)


async def test_after_three_crashes_a_worker_empties_itself_and_runs_nothing_else(runtime, db):
    earlier, suspect = Blocker(runtime, name="earlier"), Blocker(runtime)
    runtime.task(lambda: None, name="other")
    async with runtime.worker(lease=1000, poll_interval=0.02), runtime.events() as events:
        await earlier.start()
        handle = await suspect.task.using(paused=True).enqueue()
        db.sql("UPDATE queue_runtime_jobs SET crashes = 3 WHERE id = ?", handle.id)
        await runtime.jobs.resume(handle.id)
        await asyncio.sleep(0.2)
        assert not suspect.started
        earlier.release()
        await eventually(lambda: suspect.started)
        other = await runtime.enqueue(Call("other"))
        await asyncio.sleep(0.1)
        assert (await other.job()).state == "available"
        suspect.release()
        await reaches(other, "completed")
        seen = [await soon(anext(events)) for _ in range(6)]
    assert [event.type for event in seen] == ["job_started", "job_completed"] * 3


async def test_long_suspects_do_not_wait_for_each_other_to_end(runtime, db):
    blocker = Blocker(runtime)
    await runtime.enqueue_many([blocker.task.call()] * 3)
    suspect_all(db, 2)
    async with runtime.worker(lease=1):
        await eventually(lambda: len(blocker.started) == 3)
        blocker.release()


async def test_a_suspect_gets_a_slot_ahead_of_a_backlog_and_keeps_its_limits(runtime, db):
    order = []

    @runtime.task(limits=[ConcurrencyLimit("one", 1)])
    async def note(n: int):
        order.append(n)

    await note.enqueue(-1)
    suspect_all(db, 2)
    await runtime.enqueue_many(map(note.call, range(20)))
    await soon(runtime.work(until_idle=True, concurrency=1, poll_interval=0.02))
    assert sorted(order) == list(range(-1, 20)) and order[-1] != -1


async def test_the_suspects_of_a_batch_task_are_batches_of_one(runtime, db):
    batches = []
    store = runtime.batch(name="store")(lambda items: batches.append(items))
    await runtime.enqueue_many(map(store.call, [1, 2]))
    suspect_all(db, 2)
    await runtime.enqueue_many(map(store.call, [3, 4]))
    await soon(runtime.work(until_idle=True))
    assert sorted(batches) == [[1], [2], [3, 4]]


async def test_a_job_that_survives_an_attempt_is_no_longer_a_suspect(runtime, db):
    @runtime.task
    async def wait():
        raise Snooze(3600)

    handle = await wait.enqueue()
    suspect_all(db, 3)
    await soon(runtime.work(until_idle=True))
    await reaches(handle, "scheduled", crashes=0)
