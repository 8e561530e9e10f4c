"""Waits under asyncio.gather, a task group and asyncio.wait."""

import asyncio

import pytest

from queue_runtime import Constant, Context, JobFailed
from tests.support.waiting import eventually, reaches, soon


async def in_group(*calls):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(call) for call in calls]
    return [task.result() for task in tasks]


async def leniently(*calls):
    return await asyncio.gather(*calls, return_exceptions=True)


async def race(**calls):
    tasks = {asyncio.create_task(call): name for name, call in calls.items()}
    finished, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for loser in losers:
        loser.cancel()
    return [tasks[task] for task in finished]


@pytest.mark.parametrize("together", [asyncio.gather, in_group, leniently])
async def test_each_branch_goes_on_as_its_wait_ends(t, done, together):
    @t.runtime.task
    async def double(n: int) -> int:
        return 2 * n

    @t.runtime.task(context=True, max_attempts=1)
    async def flow(ctx: Context) -> list:
        async def branch(name, wait):
            value = await wait
            await ctx.step(f"after {name}", done.append, name)
            return value

        results = await together(
            branch("signal", ctx.wait("go")),
            branch("sleep", ctx.sleep("nap", 10)),
            branch("child", ctx.run("quick", double.call(1))),
            branch("late child", ctx.run("late", double.using(delay=20).call(2))),
        )
        done.append("end")
        return results

    handle = await flow.enqueue()
    await soon(t.drain())
    assert "waits for the signal 'go'" in str(await t.runtime.jobs.explain(handle.id))
    await handle.signal("go", "yes")
    for expected in (["child", "signal"], ["child", "signal", "sleep"]):
        await soon(t.drain())
        assert done == expected
        await t.advance(10)
    await soon(t.drain())
    assert (await handle.result(0), done[3:]) == (["yes", None, 2, 4], ["late child", "end"])


@pytest.mark.parametrize(("signal_after", "winner"), [(5, "signal"), (15, "sleep")])
async def test_a_race_has_the_same_winner_in_every_replay(t, done, signal_after, winner):
    @t.runtime.task(context=True)
    async def flow(ctx: Context):
        done.append(await race(sleep=ctx.sleep("nap", 10), signal=ctx.wait("go")))
        await ctx.sleep("first", 100)
        await ctx.sleep("second", 100)

    handle = await flow.enqueue()
    await soon(t.drain())
    await t.advance(signal_after)
    await handle.signal("go")
    for _ in range(3):
        await t.advance(100)
        await soon(t.drain())
    assert ((await handle.job()).state, done) == ("completed", [[winner]] * 3)
    (signal,) = await t.runtime.jobs.signals(handle.id)
    assert signal.taken_by == ("go" if winner == "signal" else None)


async def test_steps_that_raced_finish_in_the_same_order_in_a_replay(t, done):
    quick_is_seen = asyncio.Event()

    @t.runtime.task(context=True, backoff=Constant(0))
    async def flow(ctx: Context):
        async def branch(name, fn):
            await ctx.step(name, fn)
            done.append(name)
            quick_is_seen.set()

        await asyncio.gather(branch("slow", quick_is_seen.wait), branch("quick", int))
        await ctx.gather("replay", [])

    await flow.enqueue()
    await soon(t.drain())
    assert done == ["quick", "slow"] * 2


async def test_a_step_that_lost_a_race_does_not_run_in_a_replay(t, done):
    async def slow():
        done.append("slow")
        await asyncio.Event().wait()

    @t.runtime.task(context=True)
    async def flow(ctx: Context):
        done.extend(await race(slow=ctx.step("slow", slow), quick=ctx.step("quick", int)))
        await ctx.sleep("replay", 1)

    await flow.enqueue()
    await soon(t.drain())
    await t.advance(1)
    await soon(t.drain())
    assert done == ["slow", "quick", "quick"]


async def test_a_wait_ends_while_a_step_beside_it_runs(runtime, done):
    stop = asyncio.Event()

    async def work():
        done.append("working")
        await stop.wait()

    @runtime.task(context=True)
    async def flow(ctx: Context):
        async def watch():
            await ctx.wait("stop")
            stop.set()

        await asyncio.gather(watch(), ctx.step("work", work))

    async with runtime.worker():
        handle = await flow.enqueue()
        await eventually(lambda: done)
        await handle.signal("stop")
        await reaches(handle, "completed")
    assert done == ["working"]


async def test_a_wait_in_the_background_does_not_suspend_a_busy_handler(t):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> bool:
        stop = asyncio.create_task(ctx.wait("stop"))
        await asyncio.sleep(0.1)
        return stop.done()

    handle = await flow.enqueue()
    await soon(t.drain())
    assert await handle.result(0) is False
    assert [step.state for step in await t.runtime.jobs.steps(handle.id)] == ["abandoned"]


async def test_a_handler_that_takes_waits_as_completed_suspends(t):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> list:
        return [await first for first in asyncio.as_completed([ctx.wait("a"), ctx.wait("b")])]

    handle = await flow.enqueue()
    for name in "ba":
        await soon(t.drain())
        await handle.signal(name, name)
    await soon(t.drain())
    assert await handle.result(0) == ["b", "a"]


async def test_run_raises_when_its_child_fails(t):
    @t.runtime.task(max_attempts=1)
    async def parse():
        raise ValueError("torn page")

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> str:
        with pytest.raises(JobFailed) as failed:
            await ctx.run("parse", parse.call())
        return str(failed.value)

    handle = await flow.enqueue()
    await t.drain(raise_errors=False)
    assert "torn page" in await handle.result(0)


async def test_a_child_that_lost_a_race_does_not_hold_up_the_next(t):
    @t.runtime.task
    async def part() -> int:
        return 1

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> int:
        await race(slow=ctx.run("slow", part.using(delay=600).call()), late=ctx.sleep("late", 1))
        (child,) = await ctx.gather("instead", [part.call()])
        return child.value

    handle = await flow.enqueue()
    await soon(t.drain())
    await t.advance(1)
    await soon(t.drain())
    assert await handle.result(0) == 1
