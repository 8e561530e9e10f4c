import asyncio
import logging
import threading
from datetime import timedelta

import pytest

from queue_runtime import (
    Cancel,
    Constant,
    Context,
    Discard,
    Exponential,
    JobCancelled,
    JobFailed,
    JobNotFound,
    Retry,
    Snooze,
)
from tests.support.handlers import Blocker
from tests.support.waiting import eventually, reaches, soon


def raising(runtime, error, **options):
    async def fail():
        raise error

    return runtime.task(fail, **options)


async def test_a_failing_job_backs_off_and_is_discarded_after_its_last_attempt(t):
    task = raising(t.runtime, ValueError("boom"), max_attempts=3, backoff=Exponential(jitter=0))
    handle = await task.enqueue()
    for wait in (1, 2):
        await t.drain(raise_errors=False)
        job = await handle.job()
        assert (job.state, job.run_at) == ("retryable", t.now + timedelta(seconds=wait))
        await t.advance(wait)
    await t.drain(raise_errors=False)
    with pytest.raises(JobFailed, match="ValueError: boom") as failed:
        await handle.result()
    job = failed.value.job
    assert (job.state, job.finalized_at, len(job.attempted_by)) == ("discarded", t.now, 3)
    assert [error.attempt for error in job.errors] == [1, 2, 3]
    assert job.errors[-1].at == t.now
    assert "raise error" in job.errors[-1].traceback


@pytest.mark.parametrize(
    ("raised", "state", "attempt", "wait", "errors"),
    [
        (Retry(30), "retryable", 1, 30, ["Retry: the handler asked to be retried"]),
        (Retry(), "retryable", 1, 7, ["Retry: the handler asked to be retried"]),
        (Snooze(timedelta(seconds=30)), "scheduled", 0, 30, []),
        (Discard("hopeless"), "discarded", 1, 0, ["hopeless"]),
        (Cancel("unwanted"), "cancelled", 1, 0, ["unwanted"]),
    ],
)
async def test_a_handler_can_choose_its_outcome(t, raised, state, attempt, wait, errors):
    handle = await raising(t.runtime, raised, backoff=Constant(7)).enqueue()
    await t.drain()
    job = await handle.job()
    assert (job.state, job.attempt, job.run_at) == (state, attempt, t.now + timedelta(seconds=wait))
    assert [error.message for error in job.errors] == errors


async def test_snoozes_do_not_advance_the_backoff(t):
    runs = []

    @t.runtime.task(max_attempts=2, backoff=Exponential(jitter=0))
    async def dozy():
        runs.append(1)
        raise Snooze(0) if len(runs) <= 50 else ValueError

    handle = await dozy.enqueue()
    await t.drain(raise_errors=False)
    job = await handle.job()
    assert (len(runs), job.attempt, job.run_at) == (51, 1, t.now + timedelta(seconds=1))


async def test_a_very_late_attempt_gets_the_capped_delay(db, t):
    handle = await raising(t.runtime, ValueError(), max_attempts=5000).enqueue()
    db.sql("UPDATE queue_runtime_jobs SET attempt = 1999")
    await t.drain(raise_errors=False)
    job = await handle.job()
    assert job.attempt == 2000
    assert timedelta(minutes=54) <= job.run_at - t.now <= timedelta(hours=1)


async def test_history_keeps_the_latest_hundred(t):
    handle = await raising(t.runtime, Retry(0), max_attempts=105).enqueue()
    await t.drain()
    job = await handle.job()
    assert [error.attempt for error in job.errors] == list(range(6, 106))
    assert len(job.attempted_by) == 100


async def test_a_backoff_function_sees_the_job_and_the_error(t):
    task = raising(
        t.runtime, ValueError(40), backoff=lambda job, error: job.attempt + error.args[0]
    )
    handle = await task.enqueue()
    await t.drain(raise_errors=False)
    assert (await handle.job()).run_at == t.now + timedelta(seconds=41)


@pytest.mark.parametrize(
    "answer", [lambda: 1 / 0, lambda: "soon", lambda: -1, lambda: float("nan")]
)
async def test_a_broken_backoff_is_logged_and_the_default_is_used(t, caplog, answer):
    handle = await raising(t.runtime, ValueError(), backoff=lambda job, error: answer()).enqueue()
    await t.drain(raise_errors=False)
    assert timedelta(seconds=0.9) <= (await handle.job()).run_at - t.now <= timedelta(seconds=1)
    assert "the default is used" in caplog.text


@pytest.mark.parametrize("error", [asyncio.CancelledError(), SystemExit(3), StopIteration()])
@pytest.mark.parametrize("in_thread", [False, True])
async def test_no_exception_of_a_handler_harms_the_worker(t, error, in_thread):
    def fail_in_thread():
        raise error

    task = t.runtime.task(fail_in_thread) if in_thread else raising(t.runtime, error)
    handle = await task.enqueue()
    neighbour = await t.runtime.task(lambda: "fine", name="fine").enqueue()
    await t.drain(raise_errors=False)
    job = await handle.job()
    assert (job.state, job.attempt, len(job.errors)) == ("retryable", 1, 1)
    assert await neighbour.result() == "fine"


async def test_a_timeout_is_a_failed_attempt_and_cleanup_runs(runtime):
    blocker = Blocker(runtime, timeout=0.05, max_attempts=1)
    async with runtime.worker():
        job = await reaches(await blocker.start(), "discarded")
    assert job.errors[0].message == "TimeoutError: the handler timed out after 0.05 s"
    assert "_released.wait()" in job.errors[0].traceback
    assert blocker.cleaned_up == [job.id]


async def test_a_thread_that_outlives_its_timeout_keeps_its_slot_and_its_job(runtime):
    timed_out, may_end = threading.Event(), threading.Event()

    @runtime.task(context=True, timeout=0.01, max_attempts=1)
    def stubborn(ctx: Context) -> None:
        while not may_end.wait(0.005):
            if ctx.cancelled:
                timed_out.set()

    first, second = await runtime.enqueue_many([stubborn.call()] * 2)
    async with runtime.worker(concurrency=1):
        await eventually(timed_out.is_set)
        assert [job.state for job in await runtime.jobs.list()] == ["running", "available"]
        may_end.set()
        assert "timed out" in (await reaches(first, "discarded")).errors[0].message
        await eventually(
            lambda: runtime.jobs.count(ids=[second.id], states=["completed", "discarded"])
        )


async def test_threads_are_limited_only_by_slots(runtime):
    together = threading.Barrier(60, timeout=30)
    meet = runtime.task(lambda: together.wait(), name="meet", max_attempts=1)
    handles = await runtime.enqueue_many([meet.call()] * 60)
    await runtime.work(until_idle=True)
    assert sorted([await handle.result() for handle in handles]) == list(range(60))


@pytest.mark.parametrize("result", [object(), float("nan"), "\ud800", "x" * 2000], ids=range(4))
async def test_a_result_that_cannot_be_stored_is_a_readable_failure(db, result):
    runtime = db.runtime(max_payload=1000)
    bad = await runtime.task(lambda: result, name="bad").enqueue()
    good = await runtime.task(lambda: ["\0", 2**70], name="good").enqueue()
    await runtime.work(until_idle=True)
    with pytest.raises(JobFailed, match="its result is unusable"):
        await bad.result()
    assert await good.result() == ["\0", 2**70]


async def test_any_error_message_is_stored_and_logged_harmlessly(t, caplog):
    message = "nul \0, surrogate \ud800, escape \x1b[2J " + "x" * 1_000_000
    handle = await raising(t.runtime, ValueError(message)).enqueue()
    await t.drain(raise_errors=False)
    (error,) = (await handle.job()).errors
    assert error.message.startswith("ValueError: nul \\x00, surrogate \\ud800")
    assert len(error.message) + len(error.traceback) < 20_000
    assert 0 < len(caplog.text) < 1000
    assert "\x1b" not in caplog.text


async def test_logs_hold_no_arguments(t, caplog):
    caplog.set_level(logging.DEBUG)

    @t.runtime.task(max_attempts=1)
    async def fail(secret: str):
        raise ValueError

    await fail.enqueue("hunter2" * 150_000)
    await t.drain(raise_errors=False)
    assert "was discarded" in caplog.text
    assert "hunter2" not in caplog.text


async def test_keep_zero_deletes_a_completed_job_but_not_a_discarded_one(t):
    completed = await t.runtime.task(lambda: None, name="ok", keep=0).enqueue()
    discarded = await raising(t.runtime, Discard(), keep=0).enqueue()
    await t.drain()
    with pytest.raises(JobNotFound):
        await completed.result()
    assert (await discarded.job()).state == "discarded"


async def test_a_job_deleted_while_it_runs_harms_nothing(db, runtime):
    blocker = Blocker(runtime)
    async with runtime.worker() as worker:
        deleted, kept = await blocker.start(), await blocker.start()
        db.sql("DELETE FROM queue_runtime_jobs WHERE id = ?", deleted.id)
        blocker.release()
        assert await soon(kept.result()) == "released"
        assert worker.health().ok


class TestCancelling:
    async def test_a_waiting_job_never_runs(self, t):
        blocker = Blocker(t.runtime)
        handle = await blocker.task.enqueue()
        assert (await handle.cancel()).state == "cancelled"
        await t.drain()
        assert blocker.started == []

    @pytest.mark.parametrize("notify", [pytest.param(True, marks=pytest.mark.listens), False])
    async def test_a_running_job_is_stopped_from_another_runtime(self, db, notify):
        runtime = db.runtime(notify=notify)
        blocker = Blocker(runtime)
        async with runtime.worker(poll_interval=600 if notify else 0.05, lease=2000):
            handle = await blocker.start()
            assert (await db.runtime().jobs.cancel(handle.id)).cancel_requested
            with pytest.raises(JobCancelled):
                await soon(handle.result())
        assert blocker.cleaned_up == [handle.id]
        assert (await handle.job()).errors == []

    @pytest.mark.parametrize("keep", [0, 60])
    @pytest.mark.parametrize(
        "error", [None, ValueError(), Snooze(0), Retry(0), Discard()], ids=repr
    )
    async def test_a_cancel_beats_an_outcome_that_has_not_heard_of_it(self, db, error, keep):
        runtime = db.runtime(notify=False)

        @runtime.task(context=True, keep=keep)
        async def racing(ctx: Context) -> str:
            db.sql("UPDATE queue_runtime_jobs SET cancel_requested = 1")
            if error:
                raise error
            return "too late"

        handle = await racing.enqueue()
        await runtime.work(until_idle=True, leader=False)
        job = await handle.job()
        assert (job.state, job.result) == ("cancelled", None)

    async def test_a_cancel_beats_a_release(self, db, runtime):
        blocker = Blocker(runtime)
        async with runtime.worker(grace=0, poll_interval=600, lease=2000):
            handle = await blocker.start()
            db.sql("UPDATE queue_runtime_jobs SET cancel_requested = 1")
        assert (await handle.job()).state == "cancelled"
