"""A handler fans out, is suspended, and is replayed with its children."""

import asyncio
from contextlib import suppress

import pytest

from queue_runtime import ConcurrencyLimit, Constant, Context, InvalidInput, Unique
from tests.support.waiting import reaches, soon


@pytest.fixture
def doubled():
    return []


@pytest.fixture
def double(t, doubled):
    @t.runtime.task
    async def double(n: int) -> int:
        doubled.append(n)
        return 2 * n

    return double


async def test_rounds_of_children_run_on_one_slot_at_no_attempt(t, double, doubled):
    runs = []

    @t.runtime.task(context=True, max_attempts=1)
    async def rounds(ctx: Context) -> list[int]:
        runs.append(ctx.job.attempt)
        values = [3, 1, 2]
        for round in range(3):
            children = await ctx.gather(f"round {round}", map(double.call, values))
            values = [child.value for child in children]
        return values

    handle = await rounds.enqueue()
    await t.drain(concurrency=1)
    assert await handle.result() == [24, 8, 16]
    assert (runs, len(doubled)) == ([1] * 4, 9)
    steps = await t.runtime.jobs.steps(handle.id)
    assert [(step.name, step.is_gather) for step in steps] == [
        (f"round {n}", True) for n in range(3)
    ]


async def test_gathered_children_are_apart_from_those_given_at_enqueue(t, double):
    @t.runtime.task(context=True)
    async def both(ctx: Context) -> list[list[int]]:
        rounds = [await ctx.gather("none", []), await ctx.gather("one", [double.call(2)])]
        return [[child.value for child in some] for some in (await ctx.children(), *rounds)]

    handle = await t.runtime.enqueue(both.call().with_children(double.call(1)))
    await t.drain()
    assert await handle.result() == [[2], [], [4]]


async def test_a_child_may_gather_too_and_a_waiting_parent_frees_its_slots(t):
    @t.runtime.task(context=True, limits=[ConcurrencyLimit("one", 1)])
    async def leaves(ctx: Context, depth: int) -> int:
        if not depth:
            return 1
        return sum(c.value for c in await ctx.gather("halves", [leaves.call(depth - 1)] * 2))

    handle = await leaves.enqueue(3)
    await t.drain()
    assert (await handle.job()).result == 8


@pytest.mark.parametrize("caught", [Exception, BaseException])
async def test_catching_errors_around_a_gather_does_not_break_it(t, double, caught):
    @t.runtime.task(context=True)
    async def guarded(ctx: Context) -> int:
        try:
            (child,) = await ctx.gather("parts", [double.call(2)])
        except caught:
            return -1
        return child.value

    handle = await guarded.enqueue()
    await t.drain()
    assert await handle.result() == 4


async def test_a_gather_works_inside_a_task_group(t, double):
    @t.runtime.task(context=True)
    async def grouped(ctx: Context) -> int:
        async with asyncio.TaskGroup() as group:
            parts = group.create_task(ctx.gather("parts", [double.call(2)]))
        return parts.result()[0].value

    handle = await grouped.enqueue()
    await t.drain()
    assert await handle.result() == 4


async def test_a_failure_after_a_gather_does_not_run_its_children_again(t, double, doubled):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def flaky(ctx: Context) -> int:
        (child,) = await ctx.gather("parts", [double.call(2)])
        assert ctx.job.attempt > 1
        return child.value

    handle = await flaky.enqueue()
    await t.drain(raise_errors=False)
    assert (await handle.result(), doubled) == (4, [2])


async def test_a_suspended_job_keeps_its_group_and_its_unique_key(t, double, doubled):
    @t.runtime.task(context=True, unique=Unique())
    async def parent(ctx: Context):
        await ctx.gather("parts", [double.using(delay=60).call(1)])

    await parent.using(group="g").enqueue()
    await double.using(group="g").enqueue(2)
    await t.drain()
    assert (doubled, (await parent.enqueue()).outcome) == ([], "duplicate")
    await t.advance(60)
    await t.drain()
    assert doubled == [1, 2]


async def test_a_cancelled_gather_is_restored_by_a_retry(t, double, doubled):
    @t.runtime.task(context=True)
    async def parent(ctx: Context) -> list[int]:
        calls = [double.call(1), double.using(delay=60).call(2)]
        return [child.value for child in await ctx.gather("parts", calls)]

    handle = await parent.enqueue()
    await t.drain()
    await handle.cancel()
    assert await t.enqueued() == []
    await t.runtime.jobs.retry(handle.id)
    await t.drain()
    assert (await handle.result(), doubled) == ([2, 4], [1, 2])


async def test_a_job_that_was_cancelled_meanwhile_gets_no_children(t, double):
    @t.runtime.task(context=True)
    async def parent(ctx: Context):
        with suppress(asyncio.CancelledError):
            await t.runtime.jobs.cancel(ctx.job.id)
        await ctx.gather("parts", [double.call(1)])

    await parent.enqueue()
    await t.drain()
    assert [job.state for job in await t.runtime.jobs.list()] == ["cancelled"]


async def test_a_stale_worker_cannot_gather(db, t, double):
    @t.runtime.task(context=True)
    async def parent(ctx: Context):
        db.sql("UPDATE queue_runtime_jobs SET token = token + 1, worker = 'another'")
        await ctx.gather("parts", [double.call(1)])

    handle = await parent.enqueue()
    await t.drain()
    assert [job.state for job in await t.runtime.jobs.list()] == ["running"]
    assert await t.runtime.jobs.steps(handle.id) == []


async def test_the_children_of_a_job_paused_meanwhile_wait_for_its_resume(runtime):
    @runtime.task
    async def child(): ...

    @runtime.task(context=True)
    async def parent(ctx: Context):
        if not await runtime.jobs.count(kinds=["child"]):
            await runtime.jobs.pause(ctx.job.id)
        await ctx.gather("parts", [child.call()])

    async with runtime.worker(repair=False):
        handle = await parent.enqueue()
        await reaches(handle, "pending")
        assert [job.paused for job in await runtime.jobs.list()] == [True, True]
        await runtime.jobs.resume(handle.id)
        await soon(handle.result())


async def gather_in_step(ctx, call):
    await ctx.gather("g", [call])


MISUSES = {
    "nested in a step": lambda ctx, call: ctx.step("s", gather_in_step, ctx, call),
    "one of its ancestors": lambda ctx, call: ctx.gather("g", [call.using(group="mine")]),
    "unique": lambda ctx, call: ctx.gather("g", [call.using(unique=Unique())]),
    "a Call": lambda ctx, call: ctx.gather("g", [1]),
}


@pytest.mark.parametrize("cause", MISUSES)
async def test_a_misused_gather_fails_the_attempt_and_stores_no_child(t, double, cause):
    @t.runtime.task(context=True)
    async def parent(ctx: Context):
        await MISUSES[cause](ctx, double.call(1))

    await parent.using(group="mine").enqueue()
    with pytest.raises(InvalidInput, match=cause):
        await t.drain()
    assert [job.state for job in await t.runtime.jobs.list()] == ["retryable"]


async def test_gathers_may_run_beside_each_other_and_beside_a_step(t, double):
    @t.runtime.task(context=True)
    async def parent(ctx: Context) -> list:
        (a,), (b,), zero = await asyncio.gather(
            ctx.gather("a", [double.call(1)]), ctx.gather("b", [double.call(2)]), ctx.step("s", int)
        )
        return [a.value, b.value, zero]

    handle = await parent.enqueue()
    await t.drain()
    assert await handle.result(0) == [2, 4, 0]


async def test_a_debounced_job_cannot_gather(t):
    @t.runtime.task(context=True, unique=Unique(replace=True))
    async def parent(ctx: Context):
        await ctx.gather("parts", [])

    await parent.enqueue()
    with pytest.raises(InvalidInput, match="debounced"):
        await t.drain()


@pytest.mark.parametrize(("depth", "group", "cause"), [(100, None, "depth"), (3, "g", "ancestors")])
async def test_the_rules_of_trees_count_the_stored_ancestors(t, double, depth, group, cause):
    @t.runtime.task(context=True)
    async def leaf(ctx: Context):
        await ctx.gather("parts", [double.using(group=group).call(1)])

    tree = leaf.call()
    for _ in range(depth - 1):
        tree = double.call(0).with_children(tree)
    await t.runtime.enqueue(tree.using(group=group))
    with pytest.raises(InvalidInput, match=cause):
        await t.drain()


async def test_gathered_children_inherit_their_parents_headers(t, double):
    @t.runtime.task(context=True)
    async def fan(ctx: Context) -> list[dict[str, str]]:
        calls = [double.call(1), double.using(headers={"tenant": "own"}).call(2)]
        return [dict(child.job.headers) for child in await ctx.gather("parts", calls)]

    handle = await fan.using(headers={"tenant": "acme"}).enqueue()
    await t.drain()
    assert await handle.result() == [{"tenant": "acme"}, {"tenant": "own"}]


async def test_of_trees_that_wait_for_each_others_groups_the_newest_is_discarded(runtime):
    @runtime.task
    async def leaf() -> None: ...

    @runtime.task(context=True)
    async def fan(ctx: Context) -> None:
        await ctx.gather("parts", [leaf.using(group="b").call()])

    def tree(group, child):
        return leaf.using(group=group).call().with_children(child.call())

    older = await fan.using(group="a").enqueue()
    newer = await runtime.enqueue(tree("b", leaf.using(group="a")))
    onlooker = await runtime.enqueue(tree("c", leaf.using(group="a")))
    async with runtime.worker(poll_interval=0.002, repair=False):
        await soon(asyncio.gather(older.result(), onlooker.result()))
        (error,) = (await reaches(newer, "discarded")).errors
        assert f"deadlock: its tree and those of jobs [{older.id}]" in error.message
        await runtime.jobs.retry(newer.id)
        await soon(newer.result())
    assert await runtime.jobs.count(states=["completed"]) == 6
