"""A step's own retries, and the failures that a handler catches."""

import asyncio
import threading
from contextlib import suppress
from datetime import timedelta

import pytest

from queue_runtime import Constant, Context, Linear, Retry, Snooze, StepFailed


class Declined(Exception):
    def __init__(self, *, code):
        super().__init__(f"declined with {code}")
        self.code = code


@pytest.fixture
def card(done):
    async def card():
        done.append("card")
        if done.count("card") == 1:
            raise Declined(code=51)

    return card


async def test_a_steps_retries_wait_as_rows_and_use_no_attempt(t, done):
    async def flaky() -> int:
        done.append(t.now - start)
        if len(done) < 3:
            raise ConnectionError("down")
        return 7

    @t.runtime.task(context=True, max_attempts=1)
    async def work(ctx: Context) -> int:
        return await ctx.using(max_attempts=3, backoff=Linear(10)).step("flaky", flaky)

    start, handle = t.now, await work.enqueue()
    await t.drain()
    assert "after try 1 failed: ConnectionError: down" in str(
        await t.runtime.jobs.explain(handle.id)
    )
    for _ in range(3):
        await t.advance(10)
        await t.drain()
    assert done == [timedelta(seconds=s) for s in (0, 10, 30)]
    job, (step,) = await handle.job(), await t.runtime.jobs.steps(handle.id)
    assert (job.result, job.attempt, job.errors, step.attempts) == (7, 1, [], 3)


async def test_spent_retries_raise_the_same_error_in_every_replay(t, done):
    failures = []

    def ship():
        done.append("ship")
        raise Declined(code=len(done))

    @t.runtime.task(context=True, backoff=Constant(0), max_attempts=3)
    async def order(ctx: Context):
        try:
            await ctx.using(max_attempts=2).step("ship", ship)
        except StepFailed as error:
            failures.append((str(error), type(error.__cause__), error.__cause__.code))
            await ctx.step("refund", done.append, "refund")
            await ctx.gather("replay", [])
            raise

    handle = await order.enqueue()
    await t.drain(raise_errors=False)
    assert (await handle.job()).state == "discarded"
    assert done == ["ship", "ship", "refund"]
    text = "step 'ship' failed for good on try 2: Declined: declined with 2"
    assert failures == [(text, Declined, 2)] * 2


async def test_retry_on_picks_the_errors_and_verdicts_pass_through(t, done):
    errors = [Snooze(0), Retry(0), ConnectionError(), KeyError("no")]

    async def call():
        raise errors.pop(0)

    @t.runtime.task(context=True)
    async def work(ctx: Context) -> int:
        with pytest.raises(StepFailed, match="KeyError") as failed:
            await ctx.using(retry_on=OSError).using(backoff=Constant(0)).step("call", call)
        return failed.value.attempts

    handle = await work.enqueue()
    await t.drain()
    assert await handle.result(0) == 3


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_steps_timeout_fails_that_try(t, in_thread):
    def block():
        threading.Event().wait(0.1)
        raise ConnectionError

    @t.runtime.task(context=True)
    async def work(ctx: Context):
        with pytest.raises(StepFailed, match=r"step 'slow' timed out after 0\.01 s"):
            slow = block if in_thread else asyncio.Event().wait
            await ctx.using(timeout=0.01, max_attempts=1).step("slow", slow)

    handle = await work.enqueue()
    await t.drain()
    assert [step.state for step in await t.runtime.jobs.steps(handle.id)] == ["failed"]


async def test_a_plain_def_that_returns_after_its_timeout_has_done_its_work(t):
    @t.runtime.task(context=True)
    async def work(ctx: Context) -> bool:
        return await ctx.using(timeout=0.01).step("slow", threading.Event().wait, 0.05)

    handle = await work.enqueue()
    await t.drain()
    assert await handle.result(0) is False


async def later_step_fails(ctx):
    async def ship():
        assert ctx.job.attempt > 1

    await ctx.step("ship", ship)


@pytest.mark.parametrize(
    "then", [lambda ctx: ctx.gather("g", []), lambda ctx: ctx.sleep("s", 1), later_step_fails]
)
async def test_a_caught_failure_keeps_its_branch(t, done, card, then):
    codes = []

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        try:
            await ctx.step("card", card)
        except Declined as declined:
            codes.append((declined.code, str(declined)))
            await ctx.step("invoice", done.append, "invoice")
        await then(ctx)

    handle = await order.enqueue()
    for _ in range(2):
        await t.drain(raise_errors=False)
        await t.advance(1)
    assert ((await handle.job()).state, done) == ("completed", ["card", "invoice"])
    assert codes == [(51, "declined with 51")] * 2


async def test_a_failure_that_was_suspended_past_outlasts_a_failed_attempt(t, done, card):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        with suppress(Declined):
            await ctx.step("card", card)
        await ctx.gather("g", [])
        assert ctx.job.attempt == 2

    handle = await order.enqueue()
    await t.drain(raise_errors=False)
    assert ((await handle.job()).state, done) == ("completed", ["card"])
    step, _ = await t.runtime.jobs.steps(handle.id)
    assert (step.name, step.state, step.error) == ("card", "caught", "Declined: declined with 51")
