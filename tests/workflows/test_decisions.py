"""What a handler decides outside its calls, and what its branches do while an error unwinds."""

import asyncio
import collections
import contextlib

import anyio
import pytest

from queue_runtime import Constant, Context
from queue_runtime.testing import harness
from tests.support.waiting import soon


class Declined(Exception):
    pass


async def why(t, handle):
    return str(await t.runtime.jobs.explain(handle.id))


async def by_as_completed(task, seconds):
    with contextlib.suppress(TimeoutError):
        for first in asyncio.as_completed([task], timeout=seconds):
            await first
        return True
    return False


async def by_asking(task, seconds):
    await asyncio.sleep(0.02)
    return task.done()


@pytest.mark.parametrize("is_in_time", [by_as_completed, by_asking])
@pytest.mark.parametrize("place", ["handler", "branch"])
async def test_a_decision_on_a_late_step_stands_though_the_next_fails(t, done, is_in_time, place):
    may_ship = asyncio.Event()

    async def decide(ctx):
        is_replay = bool(done)
        ship = asyncio.create_task(ctx.step("ship", may_ship.wait))
        done.append(await is_in_time(ship, 600 if is_replay else 0.02) and ship.done())

        async def refund():
            may_ship.set()
            await ship
            assert is_replay

        await ctx.step(f"after {done[-1]}", refund)

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        await (decide(ctx) if place == "handler" else asyncio.gather(decide(ctx)))

    handle = await order.enqueue()
    await soon(t.drain(raise_errors=False))
    assert ((await handle.job()).state, done) == ("completed", [False, False])
    assert [step.name for step in await t.runtime.jobs.steps(handle.id)] == ["ship", "after False"]


async def test_a_timeout_of_as_completed_fires_around_a_wait_and_after_a_deploy(db, t, done):
    async def flow(ctx, seconds):
        approval = asyncio.create_task(ctx.wait("approval"))
        done.append(await by_as_completed(approval, seconds))
        await approval

    async def old(ctx: Context):
        await flow(ctx, 0.02)
        await ctx.wait("go")

    async def new(ctx: Context):
        await flow(ctx, 600)

    handle = await t.runtime.task(context=True, name="flow")(old).enqueue()
    await soon(t.drain())
    await handle.signal("approval")
    await soon(t.drain())
    await handle.signal("go")
    async with harness(db.runtime(), db.url, now=t.now) as other:
        other.runtime.task(context=True, name="flow")(new)
        await soon(other.drain())
    assert ((await handle.job()).state, done) == ("completed", [False] * 3)


async def by_other_work(ctx, is_quick, then):
    try:
        async with asyncio.timeout(600 if is_quick else 0):
            await asyncio.sleep(0 if is_quick else 600)
        side = "ship"
    except TimeoutError:
        side = "refund"
    await ctx.step(side, then, side)


@pytest.mark.parametrize("first", ["ship", "refund"])
async def test_a_timeout_around_other_work_cannot_lead_to_both_sides(t, done, first):
    async def cut_short(side):
        done.append(side)
        raise ConnectionError

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        await by_other_work(ctx, (first == "ship") != bool(done), cut_short)

    handle = await order.enqueue()
    await soon(t.drain(raise_errors=False))
    assert (f"went by way of {first!r}" in await why(t, handle), done) == (True, [first])


async def test_a_deploy_that_leaves_such_a_timeout_alone_cannot_either(db, t, done):
    async def flow(ctx: Context):
        await by_other_work(ctx, bool(done), done.append)
        await ctx.wait("go")

    async def same(ctx: Context):
        await by_other_work(ctx, bool(done), done.append)
        await ctx.wait("go")

    handle = await t.runtime.task(context=True, name="flow")(flow).enqueue()
    await soon(t.drain())
    await handle.signal("go")
    async with harness(db.runtime(), db.url, now=t.now) as other:
        other.runtime.task(context=True, name="flow")(same)
        await soon(other.drain())
    assert ("went by way of 'refund'" in await why(t, handle), done) == (True, ["refund"])


async def test_a_replay_cannot_start_another_child_than_the_one_that_woke_it(t, done):
    @t.runtime.task
    async def charge(price: str) -> None:
        done.append(price)

    @t.runtime.task(context=True)
    async def order(ctx: Context):
        price = "night" if done else "day"
        await ctx.run(price, charge.call(price))

    handle = await order.enqueue()
    await soon(t.drain())
    assert ("went by way of 'day'" in await why(t, handle), done) == (True, ["day"])


async def test_the_timeout_of_a_branch_that_nothing_waits_for_is_history(t, done):
    may_ship = asyncio.Event()

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        is_replay, has_decided = bool(done), asyncio.Event()

        async def orphan():
            ship = asyncio.create_task(ctx.step("ship", may_ship.wait))
            done.append(bool((await asyncio.wait([ship], timeout=600 if is_replay else 0.02))[0]))
            may_ship.set()
            await ship
            has_decided.set()

        async def fail():
            raise Declined

        with contextlib.suppress(Declined):
            await asyncio.gather(orphan(), fail())
        await has_decided.wait()
        await ctx.step("next", int)
        assert is_replay

    handle = await order.enqueue()
    await soon(t.drain(raise_errors=False))
    assert ((await handle.job()).state, done) == ("completed", [False, False])


@pytest.mark.parametrize("through", ["finally", "group", "anyio group"])
async def test_a_branch_does_not_make_final_an_error_that_is_on_its_way_out(t, done, through):
    async def card():
        done.append("card")
        if len(done) == 1:
            raise Declined

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context):
        is_replay, is_unwinding = bool(done), asyncio.Event()

        async def cleaning_up(work):
            try:
                await work()
            finally:
                is_unwinding.set()
                with anyio.CancelScope(shield=True):
                    for _ in range(0 if is_replay else 200):
                        await asyncio.sleep(0)

        async def sibling():
            await cleaning_up(lambda: ctx.sleep("sibling", 0 if is_replay else 600))

        async def pay():
            if through == "finally":
                await cleaning_up(lambda: ctx.step("card", card))
            elif through == "group":
                async with asyncio.TaskGroup() as group:
                    group.create_task(ctx.step("card", card))
                    group.create_task(sibling())
            else:
                async with anyio.create_task_group() as group:
                    group.start_soon(ctx.step, "card", card)
                    group.start_soon(sibling)

        async def beside():
            await is_unwinding.wait()
            await ctx.step("beside", int)

        await asyncio.gather(pay(), beside())

    handle = await order.enqueue()
    await soon(t.drain(raise_errors=False))
    await t.advance(600)
    await soon(t.drain(raise_errors=False))
    assert ((await handle.job()).state, done) == ("completed", ["card", "card"])


async def test_no_moment_on_an_errors_way_out_lets_a_branch_make_it_final(t):
    tries = collections.Counter()

    async def card(passes):
        tries[passes] += 1
        if tries[passes] == 1:
            raise Declined

    @t.runtime.task(context=True, backoff=Constant(0))
    async def order(ctx: Context, passes: int):
        has_failed = asyncio.Event()

        async def pay():
            try:
                await ctx.step("card", card, passes)
            finally:
                has_failed.set()
                for _ in range(passes * (tries[passes] == 1)):
                    await asyncio.sleep(0)

        async def beside():
            await has_failed.wait()
            await ctx.step("beside", int)

        await asyncio.gather(pay(), beside())

    await t.runtime.enqueue_many(map(order.call, range(60)))
    await soon(t.drain(raise_errors=False))
    assert tries == dict.fromkeys(range(60), 2)
