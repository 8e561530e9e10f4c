"""However a handler comes to run again, every reader ends up with one whole try."""

import asyncio

import pytest

from queue_runtime import Constant, Context, Continue
from tests.streams.reading import items_of, shown, values_of

AT_ONCE = {"context": True, "backoff": Constant(60)}


async def seen_so_far(t, handle):
    return (await t.runtime.jobs.streams(handle.id))["default"]


async def shown_in_the_end(t, handle, earlier):
    """What a reader who had `earlier` shows, which must be what a new one does."""
    while await t.enqueued():
        await t.advance(60)
        await t.drain()
    values = shown([*earlier, *await items_of(handle, after=earlier[-1].cursor)])
    assert values == await values_of(handle)
    return values


async def after_a_failure(t, task):
    handle = await task.enqueue()
    await t.drain(raise_errors=False)
    return await shown_in_the_end(t, handle, await seen_so_far(t, handle))


async def say(ctx, words, fails=False):
    for word in words:
        await ctx.emit(word)
    if fails and ctx.job.attempt == 1:
        raise ConnectionError


@pytest.mark.parametrize("second", ["xyz", "xq", "x", "", "yx"])
@pytest.mark.parametrize("before", ["step", "continue"])
async def test_a_retry_replaces_only_what_followed_the_last_stored_call(t, before, second):
    @t.runtime.task(**AT_ONCE)
    async def talk(ctx: Context):
        if not ctx.job.generation:
            await ctx.emit("a")
            await ctx.step("b", ctx.emit, "b")
            if before == "continue":
                raise Continue(talk.call())
        await say(ctx, "xy" if ctx.job.attempt == 1 else second, fails=True)

    assert await after_a_failure(t, talk) == list("ab" + second)


@pytest.mark.parametrize(
    ("retry", "wanted"),
    [
        ({}, "a1 s1 b1 t1 c2"),
        ({"from_step": "t"}, "a1 s1 b2 t2 c2"),
        ({"from_step": "nap"}, "a1 s1 b2 t2 c2"),
        ({"from_step": "s"}, "a2 s2 b2 t2 c2"),
        ({"restart": True}, "a2 s2 b2 t2 c2"),
    ],
)
async def test_what_is_forgotten_takes_its_items_with_it(t, retry, wanted):
    life = 1

    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        await ctx.emit(f"a{life}")
        await ctx.step("s", lambda: ctx.emit(f"s{life}"))
        await ctx.sleep("nap", 0)
        await ctx.emit(f"b{life}")
        await ctx.step("t", lambda: ctx.emit(f"t{life}"))
        await ctx.emit(f"c{life}")

    handle = await talk.enqueue()
    await t.drain()
    earlier, life = await items_of(handle), 2
    await t.runtime.jobs.retry(handle.id, **retry)
    assert await shown_in_the_end(t, handle, earlier) == wanted.split()


async def test_a_step_that_the_retry_does_not_come_to_leaves_no_half_answer(t):
    @t.runtime.task(**AT_ONCE)
    async def talk(ctx: Context):
        await ctx.step(f"ask {ctx.job.attempt}", say, ctx, str(ctx.job.attempt), fails=True)

    assert await after_a_failure(t, talk) == ["2"]


async def test_stored_steps_keep_their_places_in_a_step_that_runs_again(t):
    @t.runtime.task(**AT_ONCE)
    async def talk(ctx: Context):
        async def around(name, first, inner, last):
            await ctx.emit(first)
            await ctx.step(name, inner)
            await say(ctx, last, fails=last == "e")

        def middle():
            return around("inner", "b", lambda: ctx.emit("c"), "d")

        await ctx.step("outer", around, "middle", "a", middle, "e")

    assert await after_a_failure(t, talk) == list("abcde")


@pytest.mark.parametrize("ending", ["sleeps", "fails"])
async def test_a_branch_that_is_slow_in_a_replay_repeats_and_loses_nothing(t, ending):
    runs = 0

    @t.runtime.task(**AT_ONCE)
    async def talk(ctx: Context):
        nonlocal runs
        runs += 1
        b_is_done = asyncio.Event()

        async def a():
            if runs == (1 if ending == "fails" else 2):
                await b_is_done.wait()
                await say(ctx, "", fails=ending == "fails")
            await ctx.emit("a begins")
            await ctx.step("a", b_is_done.wait)
            await ctx.emit("a ends")

        async def b():
            await ctx.emit("b begins")
            await ctx.step("b", asyncio.sleep, 0)
            await ctx.emit("b ends")
            b_is_done.set()

        await asyncio.gather(a(), b())
        await ctx.sleep("rest", 1)

    assert sorted(await after_a_failure(t, talk)) == ["a begins", "a ends", "b begins", "b ends"]


async def test_what_is_emitted_as_a_handler_unwinds_hides_no_later_item(t):
    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        try:
            await asyncio.gather(ctx.sleep("a", 1), ctx.sleep("b", 1))
            await ctx.emit("awake")
        except BaseException:
            await ctx.emit("asleep")
            raise

    assert await after_a_failure(t, talk) == ["asleep", "awake"]


async def test_a_deploy_may_remove_the_call_before_an_emit(db, t):
    is_old = True

    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        if is_old:
            await ctx.step("old", asyncio.sleep, 0)
        await ctx.emit("a")
        await ctx.sleep("rest", 1)
        await ctx.emit("b")

    handle = await talk.enqueue()
    await t.drain()
    is_old = False
    db.sql("UPDATE queue_runtime_steps SET code = 'older'")
    assert await shown_in_the_end(t, handle, await seen_so_far(t, handle)) == ["a", "b"]
