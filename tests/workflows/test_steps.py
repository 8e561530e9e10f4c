"""A step's result is stored as soon as it finishes, and later runs skip the step."""

import asyncio
import gc
import threading
import weakref
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial

import pytest

from queue_runtime import Constant, Context, InvalidInput, Snooze
from tests.support.processes import line_from
from tests.support.waiting import eventually, reaches, soon


@dataclass
class Receipt:
    amount: Decimal


@pytest.fixture
def done():
    return []


async def charge(done, amount: Decimal) -> Receipt:
    done.append(amount)
    return Receipt(amount)


def charge_in_thread(done, amount: Decimal) -> Receipt:
    assert threading.current_thread() is not threading.main_thread()
    done.append(amount)
    return Receipt(amount)


def charge_later(done, amount: Decimal) -> Awaitable[Receipt]:
    return charge(done, amount)


@pytest.mark.parametrize("fn", [charge, charge_in_thread, charge_later])
async def test_a_retry_is_given_the_typed_result_without_running_the_step(t, done, fn):
    receipts = []

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        receipts.append(await ctx.step("charge", partial(fn, done), amount=Decimal("9.90")))
        assert ctx.job.attempt == 3

    handle = await order.enqueue()
    await t.drain(raise_errors=False)
    assert (done, receipts) == ([Decimal("9.90")], [Receipt(Decimal("9.90"))] * 3)
    (step,) = await t.runtime.jobs.steps(handle.id)
    assert (step.name, step.result, step.finished_at) == ("charge", {"amount": "9.90"}, t.now)


async def test_a_step_without_annotations_gives_what_is_stored_from_the_first_run_on(t, done):
    @t.runtime.task(context=True)
    async def work(ctx: Context):
        done.append(await ctx.step("pair", lambda: (1, Decimal(2))))
        done.append(await ctx.step("text", lambda: "[]"))

    await work.enqueue()
    await t.drain()
    assert done == [[1, Decimal(2)], "[]"]


async def test_a_step_that_raised_runs_again_and_so_does_code_outside_steps(t, done):
    async def ship():
        done.append("ship")
        assert done.count("ship") == 2

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        done.append("outside")
        await ctx.step("charge", done.append, "charge")
        await ctx.step("ship", ship)

    await order.enqueue()
    await t.drain(raise_errors=False)
    assert done == ["outside", "charge", "ship", "outside", "ship"]


async def test_steps_outlast_a_replay_a_snooze_and_a_manual_retry_but_not_a_clone(t, done):
    @t.runtime.task(context=True)
    async def work(ctx: Context):
        await ctx.step("once", done.append, ctx.job.id)
        await ctx.gather("nothing", [])
        if t.now == ctx.job.created_at:
            raise Snooze(60)

    handle = await work.enqueue()
    await t.drain()
    await t.advance(60)
    await t.drain()
    clone = await t.runtime.jobs.clone(handle.id)
    await t.runtime.jobs.retry(handle.id)
    await t.drain()
    assert done == [handle.id, clone.id]


async def test_steps_may_run_at_once_and_inside_each_other(t, done):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def work(ctx: Context):
        async def inner():
            await ctx.step("inner", done.append, "inner")

        await asyncio.gather(ctx.step("outer", inner), ctx.step("other", done.append, "other"))
        assert ctx.job.attempt == 2

    handle = await work.enqueue()
    await t.drain(raise_errors=False)
    assert ((await handle.job()).state, sorted(done)) == ("completed", ["inner", "other"])


async def test_a_long_loop_resumes_from_its_cursor(t, done):
    async def copy_page(cursor: int) -> int | None:
        done.append(cursor)
        assert done != [0, 10, 20]
        return cursor + 10 if cursor < 30 else None

    @t.runtime.task(context=True, backoff=Constant(0))
    async def copy(ctx: Context):
        cursor = 0
        while cursor is not None:
            cursor = await ctx.step(f"from {cursor}", copy_page, cursor)

    await copy.enqueue()
    await t.drain(raise_errors=False)
    assert done == [0, 10, 20, 20, 30]


async def test_a_process_killed_between_steps_repeats_only_the_unstored_one(
    runtime, processes, done
):
    @runtime.task(context=True)
    async def order(ctx: Context):
        charged = await ctx.step("charge", done.append, "charge")
        await ctx.step("ship", done.append, "ship")
        return charged

    handle = await order.enqueue()
    worker = await processes.script("""
        runtime = Runtime()

        async def ship():
            say("shipping")
            await asyncio.sleep(60)

        @runtime.task(context=True)
        async def order(ctx: Context):
            await ctx.step("charge", os.getpid)
            await ctx.step("ship", ship)

        asyncio.run(runtime.work(lease=1))
    """)
    await line_from(worker)
    worker.kill()

    async with runtime.worker(repair=False, poll_interval=0.05):
        assert await soon(handle.result()) == worker.pid
    assert done == ["ship"]


async def test_a_step_whose_thread_outlives_its_cancelled_handler_is_still_stored(runtime, done):
    release = threading.Event()

    def slow_charge():
        done.append("charge")
        release.wait(30)

    @runtime.task(context=True)
    async def order(ctx: Context):
        try:
            await ctx.step("charge", slow_charge)
        finally:
            release.set()

    async with runtime.worker():
        handle = await order.enqueue()
        await eventually(lambda: done)
        await handle.cancel()
        await reaches(handle, "cancelled")
        await runtime.jobs.retry(handle.id)
        await soon(handle.result())
    assert done == ["charge"]


async def test_a_step_that_is_cancelled_after_its_function_returned_is_still_stored(t):
    async def charge() -> int:
        asyncio.current_task().cancel()  # it takes effect when the write is awaited
        return 7

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> bool:
        step = asyncio.create_task(ctx.step("charge", charge))
        await asyncio.wait([step])
        return step.cancelled()

    handle = await flow.enqueue()
    await t.drain()

    assert await handle.result() is True
    assert [(s.name, s.result) for s in await t.runtime.jobs.steps(handle.id)] == [("charge", 7)]


async def test_a_stale_worker_can_neither_store_a_step_nor_start_the_next(db, t, done):
    async def lose_the_claim():
        db.sql("UPDATE queue_runtime_jobs SET token = token + 1, worker = 'another'")

    @t.runtime.task(context=True)
    async def order(ctx: Context):
        with suppress(Exception):
            await ctx.step("charge", lose_the_claim)
        await ctx.step("ship", done.append, "ship")

    handle = await order.enqueue()
    async with t.runtime.worker(poll_interval=600) as worker:
        await soon(worker.wait(until_idle=True))
    assert (await handle.job()).state == "running"
    assert (done, await t.runtime.jobs.steps(handle.id)) == ([], [])


async def test_an_unusable_result_discards_the_job_rather_than_repeat_the_step(t, done):
    async def charge() -> int:
        done.append("charge")
        return "not a number"

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        await ctx.step("charge", charge)

    handle = await order.enqueue()
    await t.drain()
    job = await handle.job()
    assert (job.state, done) == ("discarded", ["charge"])
    assert "step 'charge' returned, but its result is unusable" in job.errors[0].message


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (lambda ctx: ctx.step("first", int), "repeated"),
        (lambda ctx: ctx.gather("first", []), "repeated"),
        (lambda ctx: ctx.step("", int), "name"),
        (lambda ctx: ctx.step("second", 7), "a function"),
    ],
)
async def test_a_misused_step_is_an_error(t, second, cause):
    @t.runtime.task(context=True)
    async def work(ctx: Context):
        await ctx.step("first", int)
        await second(ctx)

    await work.enqueue()
    with pytest.raises(InvalidInput, match=cause):
        await t.drain()


async def test_a_name_cannot_change_from_a_step_to_a_gather(t):
    @t.runtime.task(context=True, backoff=Constant(0), max_attempts=2)
    async def work(ctx: Context):
        await (ctx.step("it", int) if ctx.job.attempt == 1 else ctx.gather("it", []))
        raise RuntimeError

    handle = await work.enqueue()
    await t.drain(raise_errors=False)
    assert "was a step in an earlier run" in (await handle.job()).errors[-1].message


async def test_a_plain_function_is_pointed_to_the_blocking_step(t):
    @t.runtime.task(context=True)
    def work(ctx: Context):
        ctx.step("it", int)

    await work.enqueue()
    with pytest.raises(InvalidInput, match=r"has ctx\.step_sync"):
        await t.drain()


async def test_steps_are_deleted_with_their_job(db, t):
    @t.runtime.task(context=True, keep=0)
    async def work(ctx: Context):
        await ctx.step("it", int)

    await work.enqueue()
    await t.drain()
    assert db.sql("SELECT * FROM queue_runtime_steps") == []


async def test_a_step_is_stored_although_the_one_beside_it_has_failed_the_handler(t, done):
    handler_ended = asyncio.Event()

    async def slow():
        await handler_ended.wait()
        done.append("charged")

    async def flaky():
        if not done:
            raise ConnectionError

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context) -> None:
        try:
            await asyncio.gather(ctx.step("charge", slow), ctx.step("notify", flaky))
        finally:
            handler_ended.set()

    job = await order.enqueue()
    await t.drain(raise_errors=False)
    assert (done, (await reaches(job, "completed")).attempt) == (["charged"], 2)


async def test_a_step_that_outlives_its_handler_ends_with_the_timeout(runtime):
    strays = []

    @runtime.task(context=True, timeout=0.05, max_attempts=1)
    async def order(ctx: Context) -> None:
        strays.append(asyncio.create_task(ctx.step("endless", asyncio.Event().wait)))
        await asyncio.sleep(0)

    job = await order.enqueue()
    await soon(runtime.work(until_idle=True))
    assert "timed out" in (await job.job()).errors[0].message
    assert strays[0].cancelled()


async def test_an_unusable_result_discards_the_job_from_inside_a_task_group(t, done):
    async def mistyped() -> int:
        done.append("charged")
        return "one"

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(ctx.step("charge", mistyped))

    job = await order.enqueue()
    await t.drain(raise_errors=False)
    assert (done, (await job.job()).state) == (["charged"], "discarded")


async def test_what_a_lambda_was_given_does_not_outlive_its_job(t):
    held = []

    @t.runtime.task(context=True)
    async def flow(ctx: Context):
        held.append(weakref.ref(receipt := Receipt(Decimal(1))))
        await ctx.step("read", lambda receipt=receipt: str(receipt.amount))

    await flow.enqueue()
    await t.drain()

    def is_freed():
        gc.collect()
        return held[0]() is None

    await eventually(is_freed)
