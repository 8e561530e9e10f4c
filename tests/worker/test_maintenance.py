import asyncio
from datetime import timedelta

import pytest

from queue_runtime import Constant, Discard
from tests.support.waiting import eventually, reaches


async def test_delays_and_retries_run_when_due_and_not_at_the_next_poll(runtime):
    @runtime.task(context=True, backoff=Constant(0.1))
    async def once_flaky(ctx):
        assert ctx.job.attempt == 2

    async with runtime.worker(poll_interval=600, lease=2000):
        await once_flaky.using(delay=500).enqueue()
        job = await reaches(await once_flaky.using(delay=0.1).enqueue(), "completed")
    assert job.errors[0].at - job.created_at >= timedelta(seconds=0.1)
    assert job.attempted_at - job.errors[0].at >= timedelta(seconds=0.1)


async def test_a_delayed_job_is_due_to_the_microsecond(t):
    handle = await t.runtime.task(lambda: None, name="ping").using(delay=60).enqueue()
    await t.advance(timedelta(seconds=60, microseconds=-1))
    await t.drain()
    assert (await handle.job()).state == "scheduled"
    await t.advance(timedelta(microseconds=1))
    await t.drain()
    assert (await handle.job()).state == "completed"


async def pruned_down_to(t, kinds):
    async def check():
        return sorted({job.kind for job in await t.runtime.jobs.list(limit=5000)}) == kinds

    async with t.runtime.worker(poll_interval=0.01):
        await eventually(check)


async def test_finished_jobs_are_pruned_by_keep_and_discarded_ones_by_retention(t):
    def discard():
        raise Discard

    async def nothing():
        pass

    runtime = t.runtime
    brief = runtime.task(nothing, name="brief", keep=60)
    await runtime.enqueue_many([brief.call()] * 1200)
    await (await brief.using(queue="unserved").enqueue()).cancel()
    await runtime.task(nothing, name="daily").enqueue()
    await runtime.task(nothing, name="eternal", keep=None).enqueue()
    await runtime.task(discard, keep=60).enqueue()
    await t.drain()

    await t.advance(60)
    await pruned_down_to(t, ["daily", "discard", "eternal"])
    await t.advance(timedelta(days=10))
    await runtime.queues.update("default", retention=timedelta(days=11))
    await pruned_down_to(t, ["discard", "eternal"])
    await t.advance(timedelta(days=1))
    await pruned_down_to(t, ["eternal"])


async def test_a_failing_loop_is_reported_and_recovers(db, runtime, caplog):
    ping = runtime.task(lambda: "pong", name="ping")
    async with runtime.worker(poll_interval=0.02) as worker:
        assert worker.health().ok
        await asyncio.to_thread(db.sql, "ALTER TABLE queue_runtime_queues RENAME TO hidden")
        handle = await ping.enqueue()
        await eventually(lambda: any("claiming" in fault for fault in worker.health().faults))
        assert not worker.health().ok
        await asyncio.to_thread(db.sql, "ALTER TABLE hidden RENAME TO queue_runtime_queues")
        await reaches(handle, "completed")
        await eventually(lambda: worker.health().ok)
    assert "will retry" in caplog.text


async def test_activity_counts_attempts_per_minute(t):
    @t.runtime.task(keep=0)
    async def check(n: int):
        assert n

    await t.runtime.enqueue_many(map(check.call, range(3)))
    await t.advance(90)
    await t.drain(raise_errors=False)
    earlier, latest = await t.runtime.database.activity(2)
    assert (earlier.started, earlier.mean_wait) == (0, None)
    assert (latest.started, latest.completed, latest.failed) == (3, 2, 1)
    assert latest.mean_wait == pytest.approx(90)
