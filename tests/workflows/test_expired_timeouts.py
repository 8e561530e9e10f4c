"""A timeout may be over as its block begins: after a stall, or when it is what is left of a
deadline that a replay has long passed. A call that was once in time is so again."""

import asyncio
import contextlib

import pytest
import uvloop

from queue_runtime import Context
from tests.workflows.test_nested_timeouts import by_anyio, forever, in_a_group
from tests.workflows.test_on_uvloop import replayed_on

LOOPS = pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
TIMEOUTS = [asyncio.timeout, by_anyio]


async def after_a_replay(db, run, decide):
    """Runs `decide` in two branches, first with time to spare and then with none."""
    runtime, sides = db.runtime(), []

    @runtime.task(context=True)
    async def flow(ctx: Context):
        left = -1 if sides else 20
        sides.append(await asyncio.gather(decide(ctx, "a", left), decide(ctx, "b", left)))
        await ctx.step(str(sides[-1]), int)
        await ctx.sleep("later", 60)

    why = await replayed_on(run, runtime, db, flow, lambda handle: runtime.jobs.explain(handle.id))
    return why.reason, sides


@LOOPS
@pytest.mark.parametrize("outer", [None, *TIMEOUTS])
@pytest.mark.parametrize("inner", TIMEOUTS)
async def test_calls_that_were_in_time_are_so_again(sqlite, run, outer, inner):
    async def decide(ctx, name, left):
        async with outer(left) if outer else contextlib.nullcontext(), inner(left):
            await ctx.step(f"{name} first", int)
            await ctx.step(f"{name} second", int)
        return asyncio.current_task().cancelling()

    assert await after_a_replay(sqlite, run, decide) == ("completed", [[0, 0]] * 2)


@LOOPS
@pytest.mark.parametrize("timeout", TIMEOUTS)
async def test_it_fires_at_the_call_that_it_once_cut_short(sqlite, run, timeout):
    async def decide(ctx, name, left):
        async def slow():
            if isinstance(scope, asyncio.Timeout):
                scope.reschedule(0)
            else:
                scope.deadline = 0
            await forever()

        path = []
        with contextlib.suppress(TimeoutError):
            async with timeout(left) as scope:
                path.append(await ctx.step(f"{name} quick", int))
                path.append(await ctx.step(f"{name} slow", slow))
        return path

    assert await after_a_replay(sqlite, run, decide) == ("completed", [[[0], [0]]] * 2)


@LOOPS
@pytest.mark.parametrize("timeout", TIMEOUTS)
async def test_one_that_cancels_other_tasks_stops_the_flow_and_does_not_spin(sqlite, run, timeout):
    async def decide(ctx, name, left):
        with contextlib.suppress(TimeoutError):
            async with timeout(left):
                await in_a_group(ctx.step(name, int))
            return "in time"
        return "late"

    reason, _ = await after_a_replay(sqlite, run, decide)
    assert reason == "diverged"
