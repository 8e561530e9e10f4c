"""A busy event loop can make nested timeouts fire at awkward moments. A replay agrees anyway."""

import asyncio
import contextlib
import time

import anyio
import pytest

from queue_runtime import Context


async def assert_a_replay_agrees(t, decide, sides):
    @t.runtime.task(context=True)
    async def flow(ctx: Context):
        sides.append(await decide(ctx))
        await ctx.sleep("later", 60)

    handle = await flow.enqueue()
    await t.drain()
    await t.advance(60)
    await t.drain()
    assert ((await handle.job()).state, sides) == ("completed", [sides[0]] * 2)


@contextlib.asynccontextmanager
async def by_anyio(seconds):
    with anyio.fail_after(seconds) as scope:
        yield scope


@pytest.mark.parametrize("stall", ["before the call", "during the call"])
@pytest.mark.parametrize("inner", [asyncio.timeout, by_anyio])
@pytest.mark.parametrize("outer", [asyncio.timeout, by_anyio])
async def test_a_replay_fires_the_timeout_that_took_effect(t, outer, inner, stall):
    sides = []

    def outlast_both(moment):
        if moment == stall and not sides:
            time.sleep(0.06)

    async def slow():
        for _ in range(3):
            await asyncio.sleep(0)
        outlast_both("during the call")
        await asyncio.Event().wait()

    async def decide(ctx):
        try:
            async with outer(0.05):
                outlast_both("before the call")
                try:
                    async with inner(0.02):
                        await ctx.step("slow", slow)
                except TimeoutError:
                    return "inner"
        except TimeoutError:
            return "outer"

    await assert_a_replay_agrees(t, decide, sides)


async def forever():
    await asyncio.Event().wait()


async def directly(call):
    await call


async def in_a_group(call):
    async with asyncio.TaskGroup() as group:
        group.create_task(call)


@pytest.mark.parametrize(
    ("outer", "first", "make"),
    [
        (outer, first, make)
        for outer in (asyncio.timeout, by_anyio)
        for first in ("inner", "outer")
        for make in (directly, asyncio.gather, in_a_group)
        # In the others neither library catches the cancellation, with or without a flow.
        if (outer, first) != (by_anyio, "inner") or make is directly
    ],
)
async def test_two_that_fire_together_keep_their_order_beside_a_branch(t, outer, first, make):
    sides, limits = [], (0.04, 0.05) if first == "inner" else (0.05, 0.04)

    async def slow():
        for _ in range(30):
            await asyncio.sleep(0)
        if not sides:
            time.sleep(0.06)
        await forever()

    async def beside(ctx):
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0.03):
                await ctx.step("beside", forever)

    async def decide(ctx):
        try:
            async with outer(limits[1]):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(limits[0]):
                        await make(ctx.step("slow", slow))
                return "inner"
        except TimeoutError:
            return "outer"

    async def both(ctx):
        return (await asyncio.gather(beside(ctx), decide(ctx)))[1]

    await assert_a_replay_agrees(t, both, sides)


@pytest.mark.parametrize(
    ("outer", "make"),
    [(asyncio.timeout, directly), (asyncio.timeout, in_a_group), (by_anyio, directly)],
)
@pytest.mark.parametrize("waits", ["as it unwinds", "after it"])
async def test_an_outer_one_overrules_the_inner_only_while_that_unwinds(t, outer, make, waits):
    paths = []

    async def decide(ctx):
        path = []
        with contextlib.suppress(TimeoutError):
            async with outer(0.3):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.01):
                        try:
                            await make(ctx.step("slow", forever))
                        finally:
                            if waits == "as it unwinds" and not paths:
                                await forever()
                path.append("inner")
                if waits == "after it":
                    await forever()
        return path

    await assert_a_replay_agrees(t, decide, paths)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("passes", range(6))
@pytest.mark.parametrize(
    ("outer", "make"),
    [
        (by_anyio, directly),
        *((asyncio.timeout, make) for make in (directly, asyncio.gather, in_a_group)),
    ],
)
async def test_an_outer_one_may_come_due_in_any_pass_after_the_inner(t, outer, make, passes):
    paths, loop = [], asyncio.get_running_loop()

    def stall(passes):
        if passes:
            loop.call_soon(stall, passes - 1)
        else:
            time.sleep(0.1)

    async def decide(ctx):
        path = []
        with contextlib.suppress(TimeoutError):
            async with outer(0.1):
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.02) as inner:
                        if not paths:
                            loop.call_at(inner.when(), stall, passes)
                        await make(ctx.step("slow", forever))
                path.append("inner")
                await forever()
        return path

    async def in_a_branch(ctx):
        return (await asyncio.gather(decide(ctx)))[0]

    await assert_a_replay_agrees(t, decide if make is directly else in_a_branch, paths)
