"""What was stored or sent for one call of a task is not taken for another's."""

import asyncio

import pytest

from queue_runtime import Context, InvalidInput, Unique
from tests.support.waiting import soon


async def race(*calls):
    tasks = list(map(asyncio.create_task, calls))
    finished, losers = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for loser in losers:
        loser.cancel()
    return tasks.index(finished.pop())


async def test_a_bulk_delete_spares_the_children_that_a_retry_would_read(t, done):
    @t.runtime.task
    async def part(n: int) -> int:
        return n

    @t.runtime.task(context=True, max_attempts=1)
    async def total(ctx: Context) -> int:
        children = await ctx.gather("parts", [part.call(1), part.call(2)])
        assert done
        return sum(child.value for child in children)

    handle = await total.enqueue()
    await t.drain(raise_errors=False)
    assert await t.runtime.jobs.delete_many(states=["completed"]) == 0
    done.append("mended")
    await t.runtime.jobs.retry(handle.id)
    await t.drain()
    assert await handle.result(0) == 3


@pytest.mark.parametrize("retried", ["during the race", "after it"])
async def test_a_retry_neither_waits_for_nor_restores_a_child_that_loses(t, done, retried):
    @t.runtime.task
    async def ship() -> None:
        done.append("ship")

    @t.runtime.task(context=True, max_attempts=1)
    async def order(ctx: Context) -> int:
        winner = await race(ctx.run("ship", ship.using(delay=600).call()), ctx.sleep("late", 1))
        await ctx.step("refund", done.append, "refund")
        assert "retried" in done
        return winner

    handle = await order.enqueue()
    await soon(t.drain())
    if retried == "after it":
        await t.advance(1)
        await soon(t.drain(raise_errors=False))
    else:
        await handle.cancel()
        await soon(t.drain())
        (child,) = await t.runtime.jobs.list(kinds=[ship.name])
        await t.runtime.queues.pause(child.queue)
    await t.runtime.jobs.retry(handle.id)
    if retried == "during the race":
        await t.runtime.jobs.pause(child.id)
        await t.runtime.queues.resume(child.queue)
    done.append("retried")
    for _ in range(2):
        await soon(t.drain())
        await t.advance(1)
    assert (await handle.result(0), sorted(done)) == (1, ["refund", "retried"])


async def test_flows_that_their_timers_will_free_are_no_deadlock(t):
    @t.runtime.task
    async def part() -> None:
        pass

    @t.runtime.task(context=True)
    async def flow(ctx: Context, other: str) -> int:
        await ctx.sleep("both have started", 1)
        return await race(ctx.run("part", part.using(group=other).call()), ctx.sleep("late", 600))

    handles = [await flow.using(group=own).enqueue(other) for own, other in ("ab", "ba")]
    for seconds in (1, 100, 100, 600, 0):
        await soon(t.drain())
        await t.advance(seconds)
    assert [(await handle.job()).state for handle in handles] == ["completed"] * 2


@pytest.fixture
def payout(t, done):
    @t.runtime.task(context=True, max_attempts=1)
    async def payout(ctx: Context, cents: int) -> None:
        await ctx.step("ask", done.append, cents)
        await ctx.wait("approval")
        assert cents > 10
        await ctx.step("pay", done.append, f"paid {cents}")

    return payout


@pytest.mark.parametrize("choice", [{"keep_steps": True}, {"restart": True}, {"from_step": "ask"}])
async def test_new_arguments_need_a_word_on_the_stored_steps(t, done, payout, choice):
    jobs, handle = t.runtime.jobs, await payout.enqueue(10)
    for _ in range(2):
        await handle.signal("approval")
    await t.drain(raise_errors=False)
    with pytest.raises(InvalidInput, match="restart, from_step or keep_steps"):
        await jobs.retry(handle.id, {"cents": 1_000_000})
    assert (await handle.job()).args == {"cents": 10}
    await jobs.retry(handle.id, {"cents": 1_000_000}, **choice)
    await t.drain()
    assert done == [10, "paid 1000000" if "keep_steps" in choice else 1_000_000]


@pytest.mark.parametrize("cents", [20, 1_000_000])
async def test_a_replacement_takes_no_approval_of_another_version(t, done, payout, cents):
    debounced = payout.using(unique=Unique(by=[], replace=True))
    handle = await debounced.enqueue(20)
    await t.drain()
    await handle.signal("approval", key="event")
    assert (await debounced.enqueue(cents)).outcome == "replaced"
    await handle.signal("approval", key="event")
    await t.drain()
    assert done == [20, cents, *(["paid 20"] if cents == 20 else [])]


async def test_a_job_that_has_a_dependant_is_not_revived(t):
    @t.runtime.task(max_attempts=1, unique=Unique(by=[], cooldown=1))
    async def fetch(works: bool) -> None:
        assert works

    @t.runtime.task
    async def report() -> None:
        pass

    failed = await fetch.enqueue(False)
    dependant = await report.using(after=[failed]).enqueue()
    await t.drain(raise_errors=False)
    await t.advance(2)
    assert (await fetch.enqueue(True)).id != failed.id
    await t.drain()
    assert [(await job.job()).state for job in (failed, dependant)] == ["discarded", "cancelled"]
