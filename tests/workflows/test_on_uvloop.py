"""uvloop runs its timers ahead of tasks that are ready, which asyncio's own loop does not."""

import asyncio
import contextlib
import time

import pytest
import uvloop

from queue_runtime import Context
from queue_runtime.testing import harness


async def replayed_on(run, runtime, db, flow, read):
    """Runs a flow past a minute's sleep, on the event loop of `run`. Gives `read(handle)`."""

    async def twice():
        async with harness(runtime, db.url) as t:
            handle = await flow.enqueue()
            await t.drain()
            await t.advance(60)
            await t.drain()
            return await read(handle)

    return await asyncio.to_thread(run, twice())


async def ahead_of_a_stall():
    """The event loop will block just after the caller's next `await`, in the same pass."""
    loop = asyncio.get_running_loop()
    loop.call_soon((woken := loop.create_future()).set_result, None)
    loop.call_soon(loop.call_soon, time.sleep, 0.01)
    await woken


async def by_wait(task, limit):
    return bool((await asyncio.wait([task], timeout=limit))[0])


async def by_as_completed(task, limit):
    with contextlib.suppress(TimeoutError):
        await next(iter(results := asyncio.as_completed([task], timeout=limit)))
        return not list(results)
    return False


@pytest.mark.parametrize("is_in_time", [by_wait, by_as_completed])
@pytest.mark.parametrize("short", [0, 0.002])
@pytest.mark.parametrize("first", ["late", "in time"])
async def test_a_timeout_that_fires_before_its_task_begins(db, is_in_time, short, first):
    runtime, sides = db.runtime(), []
    limits = [short, 60] if first == "late" else [60, short]

    @runtime.task(context=True)
    async def flow(ctx: Context) -> str:
        limit = limits.pop(0) if limits else 60
        await ahead_of_a_stall()
        task = asyncio.create_task(ctx.step("quote", int))
        side = "in time" if await is_in_time(task, limit) else "late"
        await ctx.step(side, take, side, task)
        await ctx.sleep("nap", 60)
        return side

    async def take(side, task):
        sides.append(side)
        await asyncio.wait([task])

    result = await replayed_on(uvloop.run, runtime, db, flow, lambda handle: handle.result(0))
    assert (result, sides) == (first, [first])
