"""Every public async call has a blocking twin that does the same."""

import asyncio
import inspect
import signal
import sqlite3
import threading
from datetime import timedelta

import pytest

import queue_runtime
from queue_runtime import Call, InvalidInput, JobFailed, JobNotFound, Runtime
from queue_runtime.testing import Harness, SyncHarness, harness_sync
from tests.support.processes import line_from, output_of

NAMESPACES = [type(value) for name, value in vars(Runtime()).items() if not name.startswith("_")]
EXPORTS = [getattr(queue_runtime, name) for name in queue_runtime.__all__]
HOOKS = [queue_runtime.Middleware]  # we call these
FOR_ASYNC_CODE = [(queue_runtime.Extension, "in_thread")]  # sync code is on a thread already


def is_async(value):
    if not inspect.isfunction(value) or value.__name__.endswith("_sync"):
        return False
    function = inspect.unwrap(value)
    returns = str(function.__annotations__.get("return")).partition("[")[0]
    return (
        inspect.iscoroutinefunction(function)
        or inspect.isasyncgenfunction(function)
        or returns.endswith(("Coroutine", "Awaitable", "AsyncIterator", "AsyncContextManager"))
    )


def async_calls():
    for owner in [Harness, *NAMESPACES, *filter(inspect.isclass, EXPORTS)]:
        for name, _ in inspect.getmembers(owner, is_async):
            if (
                not name.startswith("_")
                and owner not in HOOKS
                and (owner, name) not in FOR_ASYNC_CODE
            ):
                yield owner, name


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def test_no_twin_is_missing_or_takes_other_arguments():
    """Write `name_sync = twin(name)` below the method."""
    calls = list(async_calls())
    assert {"get", "result", "open", "work", "enqueue"} <= {name for _, name in calls}
    assert [
        f"{owner.__name__}.{name}"
        for owner, name in calls
        if not hasattr(owner, f"{name}_sync")
        or parameters(getattr(owner, f"{name}_sync")) != parameters(getattr(owner, name))
    ] == []


def test_a_program_with_no_event_loop_can_do_everything(db):
    runtime = db.runtime()
    limit = queue_runtime.RateLimit("calls", 1000, per=1)

    @runtime.task(limits=[limit], max_attempts=1)
    def divide(a: int, b: int) -> float:
        return a / b

    assert runtime.database.migrate_sync().version == 0
    assert not runtime.database.status_sync().pending
    good, bad = divide.enqueue_sync(1, 2), divide.enqueue_sync(1, 0)
    with pytest.raises(TimeoutError):
        good.result_sync(timeout=0)
    runtime.work_sync(until_idle=True)
    assert good.result_sync() == 0.5
    with pytest.raises(JobFailed):
        bad.result_sync()
    assert runtime.jobs.tree_sync(good.id).job == good.job_sync()
    assert runtime.jobs.retry_many_sync(states=["discarded"]) == 1
    assert bad.cancel_sync().state == "cancelled"
    assert runtime.limits.override_sync("calls", 5).rate == 5
    runtime.queues.pause_sync("default")
    assert runtime.queues.get_sync("default").paused
    runtime.schedules.put_sync("daily", divide.call(1, 1), every=timedelta(days=1))
    assert runtime.schedules.trigger_sync("daily").job_sync().kind == divide.name
    assert runtime.workers.leader_sync() is None
    with pytest.raises(JobNotFound):
        runtime.jobs.get_sync(99)


def test_the_callers_transaction_and_callbacks_stay_on_its_thread(sqlite):
    runtime = sqlite.runtime()
    kept, gone = runtime.enqueue_many_sync([Call("kind")] * 2)
    connection = sqlite3.connect(sqlite.path)  # which refuses any other thread

    def exists(jobs):
        return (connection.execute("SELECT ?", [job.id]).fetchone()[0] == kept.id for job in jobs)

    assert runtime.jobs.reap_sync("kind", exists, tx=connection) == 1
    assert runtime.jobs.cancel_many_sync(kinds=["kind"], tx=connection) == 1
    connection.rollback()
    connection.close()
    assert gone.job_sync().state == kept.job_sync().state == "available"


def test_a_def_handler_can_use_the_runtime(db):
    runtime = db.runtime()

    @runtime.task
    def inner() -> str:
        return threading.current_thread().name

    @runtime.task
    def outer() -> bool:
        return inner.enqueue_sync().result_sync() != threading.current_thread().name

    with runtime.worker_sync():
        assert outer.enqueue_sync().result_sync(timeout=30)


async def test_a_notebook_can_block_its_own_loop(runtime):
    @runtime.task
    async def double(n: int) -> int:
        await asyncio.sleep(0)
        return 2 * n

    handle = double.enqueue_sync(2)
    runtime.work_sync(until_idle=True)
    assert handle.result_sync() == 4
    with pytest.raises(InvalidInput):
        runtime.jobs.get_sync("one")


async def test_ctrl_c_stops_a_blocking_worker_gracefully(runtime, processes):
    process = await processes.script("""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        runtime = Runtime()

        @runtime.task(context=True)
        async def slow(ctx) -> None:
            say("started")
            await asyncio.sleep(0.3)

        slow.enqueue_sync()
        try:
            runtime.work_sync()
        except KeyboardInterrupt:
            say("stopped")
    """)
    assert await line_from(process) == "started"
    process.send_signal(signal.SIGINT)
    assert await output_of(process) == "stopped\n"
    assert (await runtime.jobs.get(1)).state == "completed"
    assert await runtime.workers.list() == []


def test_the_sync_harness_blocks_in_each_of_the_harness_methods(db):
    runtime = db.runtime()

    @runtime.task
    def divide(a: int, b: int) -> float:
        return a / b

    with harness_sync(runtime, db.url) as t:
        assert isinstance(t, SyncHarness)
        assert [
            name for owner, name in async_calls() if owner is Harness and not hasattr(t, name)
        ] == []
        handle, start = divide.using(delay=60).enqueue_sync(1, 2), t.now
        t.drain()
        assert [job.id for job in t.enqueued(divide)] == [handle.id]
        t.advance(60)
        t.drain()
        assert (handle.result_sync(), t.now - start) == (0.5, timedelta(seconds=60))
        divide.enqueue_sync(1, 0)
        with pytest.raises(ZeroDivisionError):
            t.drain()


def test_events_are_read_with_a_plain_for_loop(db):
    runtime = db.runtime()
    with runtime.events_sync() as events:
        runtime.enqueue_sync(Call("kind")).cancel_sync()
        assert next(events).type == "job_cancelled"
    assert list(events) == []


def test_a_blocking_worker_is_scaled_and_stopped_from_the_callers_thread(db):
    runtime = db.runtime()

    @runtime.task(queue="late")
    def work() -> int:
        return 1

    handle = work.enqueue_sync()
    with runtime.worker_sync(["other"]) as worker:
        worker.scale("late", 2)
        worker.wait_sync(until_idle=True)
        assert handle.result_sync(timeout=0) == 1
        worker.stop_sync()
        assert worker.health().stopping


async def test_a_call_that_would_block_the_loop_that_serves_it_is_refused(runtime):
    async with runtime.worker() as worker:
        with pytest.raises(InvalidInput, match="await its async form"):
            worker.stop_sync()
