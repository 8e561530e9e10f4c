"""A sleeping job is only rows, and goes on where it stopped."""

from datetime import datetime, timedelta

import pytest

from queue_runtime import ConcurrencyLimit, Constant, Context, InvalidInput, Unique
from tests.support.waiting import soon

DAY = timedelta(days=1)


async def test_a_flow_of_thirty_days_uses_one_attempt(t, done):
    @t.runtime.task(context=True, max_attempts=1)
    async def trial(ctx: Context) -> str:
        await ctx.step("welcome", done.append, "welcome")
        await ctx.sleep("trial", 29 * DAY)
        await ctx.step("remind", done.append, "remind")
        await ctx.sleep("grace", until=ctx.job.created_at + 30 * DAY)
        return "over"

    start, handle = t.now, await trial.enqueue()
    await t.drain()
    why = await t.runtime.jobs.explain(handle.id)
    assert (why.reason, why.until) == ("sleeping", start + 29 * DAY)
    assert "sleeps in 'trial' until" in str(why)
    await t.advance(29 * DAY - timedelta(microseconds=1))
    await t.drain()
    assert done == ["welcome"]
    for _ in range(2):
        await t.advance(DAY)
        await t.drain()
    job = await handle.job()
    assert (job.result, job.attempt, job.errors, done) == ("over", 1, [], ["welcome", "remind"])
    steps = await t.runtime.jobs.steps(handle.id)
    assert [step.kind for step in steps] == ["step", "sleep", "step", "sleep"]
    assert (steps[1].started_at, steps[1].due_at) == (start, start + 29 * DAY)


async def test_no_replay_restarts_the_deadline(t):
    @t.runtime.task(context=True)
    async def nap(ctx: Context):
        await ctx.sleep("nap", 100)

    start, handle = t.now, await nap.enqueue()
    await t.drain()
    await t.advance(60)
    await handle.cancel()
    await t.runtime.jobs.retry(handle.id)
    await t.drain()
    assert (await t.runtime.jobs.explain(handle.id)).until == start + timedelta(seconds=100)


async def test_a_sleep_that_is_over_neither_suspends_nor_repeats(t, done):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def nap(ctx: Context):
        done.append(ctx.job.attempt)
        await ctx.sleep("none", 0)
        await ctx.sleep("past", until=t.now - DAY)
        assert ctx.job.attempt == 2

    await nap.enqueue()
    await t.drain(raise_errors=False)
    assert done == [1, 2]


async def test_a_sleeper_keeps_its_group_and_key_but_no_slot_or_place(t, done):
    @t.runtime.task(context=True, limits=[ConcurrencyLimit("one", 1)], unique=Unique())
    async def nap(ctx: Context, name: str):
        await ctx.step("start", done.append, name)
        await ctx.sleep("nap", 10)

    await nap.using(group="g").enqueue("first")
    await nap.using(group="g").enqueue("behind")
    await nap.enqueue("apart")
    await t.drain(concurrency=1)
    assert sorted(done) == ["apart", "first"]
    assert (await nap.enqueue("apart")).outcome == "duplicate"
    await t.advance(10)
    await t.drain()
    assert done[2:] == ["behind"]


async def test_a_pause_outlasts_the_sleep_and_a_resume_does_not_cut_it_short(t):
    @t.runtime.task(context=True)
    async def nap(ctx: Context):
        await ctx.sleep("nap", 10)

    jobs, handle = t.runtime.jobs, await nap.enqueue()
    await t.drain()
    await jobs.pause(handle.id)
    assert (await jobs.resume(handle.id)).state == "pending"
    await jobs.pause(handle.id)
    await t.advance(10)
    await t.drain()
    assert (await jobs.explain(handle.id)).reason == "job_paused"
    assert (await jobs.resume(handle.id)).run_at == t.now
    await t.drain()
    assert (await handle.job()).state == "completed"


async def test_a_running_worker_wakes_a_sleeper_without_polling(runtime):
    @runtime.task(context=True)
    async def nap(ctx: Context):
        await ctx.sleep("nap", 0.2)

    async with runtime.worker(poll_interval=600):
        handle = await nap.enqueue()
        await soon(handle.result())
    (step,) = await runtime.jobs.steps(handle.id)
    assert step.finished_at >= step.due_at == step.started_at + timedelta(seconds=0.2)


async def _sleep(ctx):
    await ctx.sleep("inner", 1)


async def _retrying(ctx):
    await ctx.using(max_attempts=2).step("inner", int)


MISUSES = {
    "either a duration or until": lambda ctx: ctx.sleep("nap"),
    "naive": lambda ctx: ctx.sleep("nap", until=datetime.fromisoformat("2030-01-01")),
    "duration": lambda ctx: ctx.sleep("nap", -1),
    "name": lambda ctx: ctx.sleep(5, 5),
    "ctx.sleep cannot be nested in a step": lambda ctx: ctx.step("outer", _sleep, ctx),
    "of its own, cannot be nested": lambda ctx: ctx.step("outer", _retrying, ctx),
    "timeout= by name": lambda ctx: ctx.wait("go", 30),
    "no option 'retries'": lambda ctx: ctx.using(retries=3).step("it", int),
    "max_attempts": lambda ctx: ctx.using(max_attempts=0).step("it", int),
    "retry_on": lambda ctx: ctx.using(retry_on="OSError").step("it", int),
    "a Call": lambda ctx: ctx.run("it", int),
}


async def test_each_misuse_names_its_cause(t):
    @t.runtime.task(context=True, max_attempts=1)
    async def work(ctx: Context, cause: str):
        with pytest.raises(InvalidInput, match=cause):
            await MISUSES[cause](ctx)

    await t.runtime.enqueue_many(work.call(cause) for cause in MISUSES)
    await t.drain()
    assert await t.runtime.jobs.count(states=["completed"]) == len(MISUSES)
