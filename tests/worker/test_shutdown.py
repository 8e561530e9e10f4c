import asyncio
import contextlib
import signal
import threading

import anyio
import pytest

from queue_runtime import Context
from tests.support.handlers import Blocker
from tests.support.processes import line_from, output_of
from tests.support.waiting import eventually, reaches, soon


async def test_stopping_waits_for_running_jobs_and_starts_no_more(runtime):
    blocker = Blocker(runtime)
    async with runtime.worker(grace=600) as worker:
        running = await blocker.start()
        stopping = asyncio.create_task(worker.stop())
        await eventually(lambda: worker.health().stopping)
        late = await blocker.task.enqueue()
        blocker.release()
        await soon(stopping)
    assert await running.result() == "released"
    assert (await late.job()).attempt == 0


async def test_a_job_stopped_midway_is_available_again_at_no_attempt(runtime):
    blocker = Blocker(runtime, max_attempts=1)
    async with runtime.worker(grace=0):
        handle = await blocker.start()
    job = await handle.job()
    assert (job.state, job.attempt, job.errors) == ("available", 0, [])
    assert blocker.cleaned_up == [handle.id]


async def test_all_queues_share_one_grace(runtime):
    turns = []

    @runtime.task
    async def endless():
        try:
            await asyncio.Future()
        finally:
            turns.append(worker.health().running)

    queues = [f"queue{n}" for n in range(10)]
    await runtime.enqueue_many(endless.using(queue=queue).call() for queue in queues * 2)
    async with runtime.worker(queues, concurrency=1, grace=0.1) as worker:
        await eventually(lambda: sum(worker.health().running.values()) == 10)
    # Cancelled in one turn of the loop, each saw only those before it gone, and nothing new.
    assert [sum(running.values()) for running in turns] == list(range(10, 0, -1))
    assert await runtime.jobs.count(states=["available"]) == 20


async def test_a_drain_longer_than_the_lease_is_not_rescued_and_can_be_cancelled(db, runtime):
    blocker = Blocker(runtime)
    async with runtime.worker(lease=2, grace=600) as worker, db.runtime().worker(lease=2):
        handle = await blocker.start()
        stopping = asyncio.create_task(worker.stop())
        started = (await handle.job()).attempted_at

        async def lease_has_passed():
            return (await runtime.database.now() - started).total_seconds() > 2.6

        await eventually(lease_has_passed)
        await handle.cancel()
        await soon(stopping)
    job = await handle.job()
    assert (job.state, job.attempt, job.errors) == ("cancelled", 1, [])


async def test_a_handler_that_swallows_cancellation_does_not_hold_up_the_stop(runtime):
    may_end = asyncio.Event()

    @runtime.task
    async def deaf():
        while not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await may_end.wait()

    async with runtime.worker(grace=0):
        await reaches(handle := await deaf.enqueue(), "running")
    may_end.set()
    job = await handle.job()
    assert (job.state, job.attempt) == ("available", 0)


async def test_a_thread_that_heeds_the_stop_is_released(runtime):
    started = threading.Event()

    @runtime.task(context=True)
    def polite(ctx: Context) -> str:
        started.set()
        while not ctx.cancelled:
            threading.Event().wait(0.001)
        return "half done"

    async with runtime.worker(grace=0):
        handle = await polite.enqueue()
        await eventually(started.is_set)
    job = await handle.job()
    assert (job.state, job.attempt, job.result) == ("available", 0, None)


async def test_a_thread_that_lives_on_is_left_to_its_lease_and_the_process_exits(
    runtime, processes
):
    process = await processes.script("""
        runtime = Runtime()
        started = []

        @runtime.task
        def endless():
            started.append(1)
            time.sleep(600)

        async def main():
            async with runtime.worker(grace=0, lease=600):
                await endless.enqueue()
                while not started:
                    await asyncio.sleep(0.01)

        asyncio.run(main())
    """)
    await output_of(process)
    assert [job.state for job in await runtime.jobs.list()] == ["running"]
    assert await runtime.workers.list() == []


async def test_cancelling_work_is_graceful_and_a_second_cancel_ends_the_grace(runtime):
    blocker = Blocker(runtime)
    work = asyncio.create_task(runtime.work(grace=600))
    handle = await blocker.start()
    work.cancel()

    async def has_resigned():
        return await runtime.workers.leader() is None

    await eventually(has_resigned)
    assert blocker.cancelled == []
    work.cancel()
    with pytest.raises(asyncio.CancelledError):
        await soon(work)
    assert (await handle.job()).state == "available"


async def test_an_anyio_scope_stops_the_pool_gracefully(db):
    runtime = db.runtime()
    blocker = Blocker(runtime)
    async with anyio.create_task_group() as group:
        group.start_soon(lambda: runtime.work(grace=0))
        handle = await blocker.start()
        group.cancel_scope.cancel()
    assert (await handle.job()).state == "available"


async def test_a_stop_at_any_moment_of_start_up_strands_nothing(db):
    runtime = db.runtime()
    blocker = Blocker(runtime)
    await runtime.enqueue_many([blocker.task.call()] * 20)
    tasks_before = asyncio.all_tasks()
    for delay in range(0, 60, 4):
        work = asyncio.create_task(runtime.work(grace=0))
        await asyncio.sleep(delay / 1000)
        work.cancel()
        await soon(asyncio.wait([work]))
        assert {(job.state, job.attempt) for job in await runtime.jobs.list()} == {("available", 0)}
    assert asyncio.all_tasks() == tasks_before


async def test_an_error_in_the_block_passes_through_as_it_is(runtime):
    with pytest.raises(KeyError):
        async with runtime.worker():
            raise KeyError


async def test_signal_handlers_and_logging_are_left_alone(processes):
    process = await processes.script("""
        import logging, signal

        async def main():
            def state():
                own = logging.getLogger("queue_runtime")
                return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT), [
                    (log.level, list(log.handlers)) for log in (logging.root, own)
                ], logging.getLogRecordFactory()

            before = state()
            async with Runtime().worker():
                say(state() == before)

        asyncio.run(main())
    """)
    assert await output_of(process) == "True\n"


async def test_ctrl_c_releases_running_jobs(runtime, processes):
    process = await processes.script("""
        import signal

        signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
        runtime = Runtime()

        @runtime.task
        async def endless():
            say("started")
            await asyncio.Future()

        endless.enqueue_sync()
        try:
            asyncio.run(runtime.work(grace=0))
        except KeyboardInterrupt:
            pass
    """)
    await line_from(process)
    process.send_signal(signal.SIGINT)
    await output_of(process)
    assert [(job.state, job.attempt) for job in await runtime.jobs.list()] == [("available", 0)]


@pytest.mark.parametrize("run", ["asyncio.run", "asyncio.new_event_loop().run_until_complete"])
async def test_the_interpreter_exits_when_nothing_is_closed(processes, run):
    process = await processes.script(f"""
        runtime = Runtime()
        ping = runtime.task(lambda: "pong", name="ping")
        pool = runtime.worker()

        async def main():
            await pool.__aenter__()
            say(await (await ping.enqueue()).result())

        {run}(main())
    """)
    assert await output_of(process) == "pong\n"
