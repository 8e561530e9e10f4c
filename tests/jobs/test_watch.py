import asyncio

import pytest

from queue_runtime import Call, Context, JobNotFound
from tests.support.statements import containing, record_transactions
from tests.support.waiting import soon


async def test_a_job_is_followed_from_another_runtime_until_it_is_final(db, runtime):
    turns = asyncio.Queue()

    @runtime.task(context=True)
    async def slow(ctx: Context) -> None:
        for report in (lambda: ctx.progress(1, 2), lambda: ctx.update_metadata(page=7)):
            await turns.get()
            await report()
        await turns.get()

    watch = db.runtime().jobs.watch((await slow.enqueue()).id)
    assert (await soon(anext(watch))).state == "available"
    async with runtime.worker():
        seen = []
        async for job in watch:
            seen.append((job.state, job.progress, job.metadata))
            turns.put_nowait(None)
    assert seen == [
        ("running", None, {}),
        ("running", (1, 2), {}),
        ("running", (1, 2), {"page": 7}),
        ("completed", (1, 2), {"page": 7}),
    ]


async def test_a_thousand_watchers_cost_a_few_queries(runtime, monkeypatch):
    handles = await runtime.enqueue_many([Call("a")] * 1000)
    transactions = record_transactions(monkeypatch)
    watches = [handle.watch() for handle in handles]
    await soon(asyncio.gather(*map(anext, watches)))
    assert len(containing(transactions, "SELECT")) <= 10
    await runtime.jobs.cancel_many(kinds=["a"])
    last = await soon(asyncio.gather(*map(anext, watches)))
    assert {job.state for job in last} == {"cancelled"}
    assert [job for watch in watches async for job in watch] == []


async def test_a_job_that_is_deleted_ends_its_watch_with_an_error(runtime):
    watch = (handle := await runtime.enqueue(Call("a"))).watch()
    await soon(anext(watch))
    await runtime.jobs.delete(handle.id)
    with pytest.raises(JobNotFound):
        await soon(anext(watch))
