import asyncio
import signal
import time

import pytest

from queue_runtime import Call, ConcurrencyLimit
from tests.support.handlers import Blocker
from tests.support.leases import abandon_all, next_event
from tests.support.processes import line_from
from tests.support.waiting import eventually, reaches, soon

HOLDER = """
    runtime = Runtime()
    limits = [ConcurrencyLimit("one", 1)] if "limited" in sys.argv else []

    @runtime.task(limits=limits)
    async def block():
        say("started")
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            say("cancelled")
        return "from the stale worker"

    asyncio.run(runtime.work(lease=1, leader="follower" not in sys.argv))
"""


async def database_time_passes(runtime, seconds):
    start = await runtime.database.now()

    async def passed():
        return (await runtime.database.now() - start).total_seconds() > seconds

    await eventually(passed)


async def test_a_killed_workers_job_reruns_after_its_lease_at_the_cost_of_one_attempt(
    runtime, processes
):
    handle = await runtime.enqueue(Call("block"))
    process = await processes.script(HOLDER)
    await line_from(process)
    first_start = (await handle.job()).attempted_at
    process.kill()
    Blocker(runtime).release()
    async with runtime.worker(poll_interval=0.05):
        job = await reaches(handle, "completed")
    assert (job.attempt, len(set(job.attempted_by))) == (2, 2)
    assert "lease expired" in job.errors[0].message
    assert (job.attempted_at - first_start).total_seconds() >= 1


async def test_a_leader_rescues_a_kind_that_it_does_not_have_and_never_runs_it(runtime, processes):
    runtime.task(lambda: None, name="other")
    retried, poisonous = await runtime.enqueue_many([Call("block"), Call("block", max_attempts=1)])
    async with runtime.worker(poll_interval=0.05), runtime.events() as events:
        process = await processes.script(HOLDER, "follower")
        await line_from(process)
        process.kill()
        await reaches(retried, "available", attempt=1)
        await reaches(poisonous, "discarded", attempt=1)
        assert (await next_event(events, "job_rescued")).job.kind == "block"


async def test_a_thawed_worker_is_stopped_and_changes_nothing(runtime, processes):
    handle = await runtime.enqueue(Call("block"))
    frozen = await processes.script(HOLDER, "limited", "follower")
    await line_from(frozen)
    blocker = Blocker(runtime, limits=[ConcurrencyLimit("one", 1)])

    async def freeze_outside_a_transaction():
        frozen.send_signal(signal.SIGSTOP)
        try:
            await asyncio.wait_for(runtime.queues.pause("probe"), 1)
        except TimeoutError:
            frozen.send_signal(signal.SIGCONT)
            return False
        return True

    await eventually(freeze_outside_a_transaction)
    async with runtime.worker(poll_interval=0.05):
        await eventually(lambda: blocker.started)
        frozen.send_signal(signal.SIGCONT)
        assert await line_from(frozen) == "cancelled"
        waiting = await blocker.task.enqueue()

        async def back_in_touch():
            return len(await runtime.workers.list()) == 2

        await eventually(back_in_touch)
        await database_time_passes(runtime, 0.3)
        assert [(key.in_use, key.waiting) for key in await runtime.limits.keys("one")] == [(1, 1)]
        await waiting.cancel()
        blocker.release()
        assert await soon(handle.result()) == "released"


async def test_a_slow_job_on_a_live_worker_runs_once(runtime):
    blocker = Blocker(runtime)
    options = {"lease": 1, "poll_interval": 0.05}
    async with runtime.worker(["other"], **options), runtime.worker(**options):
        handle = await blocker.start()
        await database_time_passes(runtime, 2.5)
        blocker.release()
        await reaches(handle, "completed", attempt=1)
    assert blocker.started == [handle.id]


async def test_a_long_application_lock_loses_no_outcome_and_causes_no_rescue(sqlite):
    runtime = sqlite.runtime()
    finishing, going_on = Blocker(runtime), Blocker(runtime, name="going_on")
    options = {"lease": 1, "poll_interval": 0.05}
    async with runtime.worker(["other"], **options), runtime.worker(**options):
        handles = [await finishing.start(), await going_on.start()]
        application = sqlite.connect()
        await asyncio.to_thread(application.execute, "BEGIN IMMEDIATE")
        finishing.release()
        await database_time_passes(runtime, 3)
        application.close()
        await reaches(handles[0], "completed", attempt=1)
        await database_time_passes(runtime, 1)
        going_on.release()
        await reaches(handles[1], "completed", attempt=1)


async def test_a_lost_claim_cancels_its_handler_and_stores_nothing(db, runtime):
    blocker = Blocker(runtime)
    async with runtime.worker(poll_interval=0.02, leader=False):
        handle = await blocker.start()
        db.sql("UPDATE queue_runtime_jobs SET token = token + 1, worker = 'another'")
        await eventually(lambda: blocker.cleaned_up)
    job = await handle.job()
    assert (job.state, job.attempt, job.errors) == ("running", 1, [])


async def test_handlers_that_hold_every_connection_do_not_stop_renewals_or_outcomes(postgres):
    runtime = postgres.runtime(pool_size=1)
    blocker = Blocker(runtime)
    observer = postgres.runtime()
    async with runtime.worker(lease=1), observer.worker(["other"], poll_interval=0.05):
        handle = await blocker.start()
        locked = await runtime.enqueue(Call("foreign"))
        with postgres.connect() as application:
            application.execute(
                "SELECT 1 FROM queue_runtime_jobs WHERE id = %s FOR UPDATE", [locked.id]
            )
            hog = asyncio.create_task(locked.cancel())
            await database_time_passes(observer, 1.5)
            blocker.release()
            await eventually(lambda: observer.jobs.count(ids=[handle.id], states=["completed"]))
            assert not hog.done()
        await hog
    assert blocker.started == [handle.id]


async def test_the_workers_wall_clock_decides_nothing(runtime, processes):
    process = await processes.script("""
        import datetime

        class Skewed(datetime.datetime):
            @classmethod
            def now(cls, tz=None):
                return super().now(tz) + datetime.timedelta(minutes=10)

        true_time = time.time
        time.time, datetime.datetime = lambda: true_time() + 600, Skewed
        for name in [name for name in sys.modules if name.startswith("queue_runtime")]:
            del sys.modules[name]
        from queue_runtime import Runtime

        runtime = Runtime()
        ping = runtime.task(lambda: None, name="ping")

        async def main():
            async with runtime.worker(poll_interval=0.05):
                await ping.using(delay=300).enqueue()
                await (await ping.using(delay=0.2).enqueue()).result()
                say("done")
                await asyncio.Future()

        asyncio.run(main())
    """)
    await line_from(process)
    later, sooner = await runtime.jobs.list()
    (worker,) = await runtime.workers.list()
    now = await runtime.database.now()
    assert (later.state, sooner.state) == ("scheduled", "completed")
    assert later.created_at <= now
    assert worker.seen_at <= now


async def test_the_watchdog_names_the_task_and_the_line_that_block_the_loop(runtime, caplog):
    @runtime.task
    async def hog():
        deadline = time.monotonic() + 30
        while "is blocking" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.25)

    handle = await hog.enqueue()
    await runtime.work(until_idle=True)
    assert f"task 'hog' (job {handle.id}) is blocking the event loop at" in caplog.text
    assert "test_leases.py" in caplog.text
    assert (await handle.job()).attempt == 1


@pytest.mark.parametrize("leader", [True, False])
async def test_a_worker_that_runs_until_idle_rescues_a_dead_workers_job_first(db, runtime, leader):
    @runtime.task
    async def work(): ...

    handle = await work.enqueue()
    abandon_all(db)
    db.sql("UPDATE queue_runtime_jobs SET lease = 600000")  # a new worker waits for half of that
    await soon(runtime.work(until_idle=True, leader=leader, poll_interval=0.05))
    assert (await handle.job()).state == "completed"
