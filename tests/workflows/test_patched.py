"""`ctx.patched`, `ctx.is_replaying` and `ctx.idempotency_key`."""

import asyncio

import pytest

from queue_runtime import Context, Continue, ProcessPool
from queue_runtime.testing import harness
from tests.support import databases
from tests.workflows import sagas


@pytest.mark.parametrize("branches", [1, 2])
async def test_it_is_true_unless_the_job_had_got_past_it(t, done, branches):
    is_deployed = False

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> list[str]:
        async def branch(n):
            await ctx.wait(f"first {n}")
            way = "new" if is_deployed and await ctx.patched(f"patch {n}") else "old"
            if is_deployed:
                assert await ctx.patched(f"patch {n}") == (way == "new")
            await ctx.wait(f"second {n}")
            await ctx.step(f"{way} {n}", str)
            await ctx.wait(f"third {n}")
            return way

        return await asyncio.gather(*map(branch, range(branches)))

    async def send(handle, *signals):
        for signal in signals:
            for n in range(branches):
                await handle.signal(f"{signal} {n}")
                await t.drain()

    before, just_past, far_past = [await flow.enqueue() for _ in range(3)]
    await send(just_past, "first")
    await send(far_past, "first", "second")
    is_deployed = True
    await send(before, "first", "second", "third")
    await send(just_past, "second", "third")
    await send(far_past, "third")
    results = [await handle.result(0) for handle in (before, just_past, far_past)]
    assert results == [[way] * branches for way in ("new", "old", "old")]
    steps = {step.name: step for step in await t.runtime.jobs.steps(before.id)}
    assert (steps["patch 0"].kind, steps["patch 0"].result) == ("patch", True)


async def test_a_patch_can_be_added_at_the_top_and_later_removed(t):
    version, seen = 1, []

    @t.runtime.task(context=True)
    def flow(ctx: Context) -> None:
        if version == 2:
            seen.append((ctx.job.id, ctx.patched_sync("audit")))
        ctx.sleep_sync("one", 10)
        ctx.sleep_sync("two", 10)

    old = await flow.enqueue()
    await t.drain()
    version, new = 2, await flow.enqueue()
    await t.advance(10)
    await t.drain()
    assert sorted(seen) == [(old.id, False), (new.id, True)]
    version = 3
    for _ in range(2):
        await t.advance(10)
        await t.drain()
    assert await t.enqueued() == []


async def test_a_replay_says_so_and_sets_nothing_back(t):
    seen = []

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        for stage in range(3):
            await ctx.progress(stage)
            await ctx.update_metadata(stage=stage)
            job = await t.runtime.jobs.get(ctx.job.id)
            seen.append((ctx.is_replaying, job.progress.done, job.metadata["stage"]))
            await ctx.sleep(f"nap {stage}", 1)

    await flow.enqueue()
    for _ in range(3):
        await t.drain()
        await t.advance(1)
    runs = [[(True, stage, stage)] * stage + [(False, stage, stage)] for stage in range(3)]
    assert [replaying for replaying, *_ in seen] == [r for run in runs for r, *_ in run]
    assert [stage for *_, stage in seen] == [done for _, done, _ in seen] == [0, 0, 1, 1, 1, 2]


async def test_an_idempotency_key_changes_only_when_the_work_is_new(t):
    keys = []
    undo = t.runtime.task(lambda result: None, name="undo")

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        keys.append(key := ctx.idempotency_key("charge"))
        assert key != ctx.idempotency_key("refund")
        await ctx.using(undo=undo.call).step("charge", str, key)
        await ctx.step("ship", str)
        if await ctx.wait("end"):
            raise Continue(flow.call())

    handle, jobs = await flow.enqueue(), t.runtime.jobs

    async def is_new(change):
        earlier = set(keys)
        await change
        await t.drain()
        return keys[-1] not in earlier

    assert await is_new(t.advance(1))
    assert not await is_new(jobs.retry(handle.id, from_step="ship"))
    assert await is_new(jobs.retry(handle.id, from_step="charge"))
    assert await is_new(handle.signal("end", True))
    assert not await is_new(handle.signal("end", False))
    assert await is_new(jobs.retry(handle.id, restart=True))
    assert await is_new(flow.enqueue())


async def test_a_key_differs_in_another_queue_but_not_in_a_copy_or_a_child_process(t, tmp_path):
    async def key_in(url, in_process=False):
        runtime = databases.SQLite(tmp_path).runtime()
        task = runtime.task(sagas.key, context=True, process=in_process)
        async with harness(runtime, url, now=t.now) as other:
            await (runtime.jobs.retry(1) if url else task.enqueue())
            await other.drain(process_pool=ProcessPool(size=1))
            return await task.handle(1).result(0)

    handle = await t.runtime.task(sagas.key, context=True).enqueue()
    await t.drain()
    await t.advance(60)
    await t.runtime.database.copy_to(copy := f"sqlite:///{tmp_path}/copy.db", keep_source_open=True)
    assert await key_in(copy, True) == await handle.result(0) != await key_in(None)
