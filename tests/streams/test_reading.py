"""Readers: cursors, endings, and what they cost."""

import asyncio
from dataclasses import dataclass

import pytest

from queue_runtime import Context, Handle, InvalidInput, JobNotFound, StaleCursor
from tests.streams.reading import LiveReader, items_of, values_of
from tests.support.statements import containing, record_transactions
from tests.support.waiting import eventually, soon


def counter(runtime, **options):
    @runtime.task(context=True, **options)
    async def count(ctx: Context, until: int, then: int = 0):
        for n in range(until):
            await ctx.emit(n)
        if then:
            await ctx.wait("go")
            for n in range(until, until + then):
                await ctx.emit(n)

    return count


async def test_a_reader_resumes_from_any_cursor_across_pages(t):
    handle = await counter(t.runtime).enqueue(2500)
    await t.drain()
    items = await items_of(handle, int, after="")
    assert [item.value for item in items] == list(range(2500))
    for n in (0, 999, 1000, 2499):
        assert await values_of(handle, after=items[n].cursor) == list(range(n + 1, 2500))


@pytest.mark.parametrize("notify", [True, False])
async def test_a_reader_elsewhere_goes_on_across_a_wait_and_ends_with_the_job(db, runtime, notify):
    handle = await counter(runtime).enqueue(2, then=2)
    async with db.runtime(notify=notify) as other, runtime.worker():
        reader = LiveReader(Handle(other, handle.id))
        await reader.sees(1)
        await handle.signal("go")
        assert [item.value for item in await reader.to_the_end()] == [0, 1, 2, 3]


async def test_a_cancel_ends_a_reader_and_a_missing_job_is_an_error(t):
    reader = LiveReader(handle := await counter(t.runtime).enqueue(1, then=1))
    await t.drain()
    await handle.cancel()
    assert len(await reader.to_the_end()) == 1
    await t.runtime.jobs.delete(handle.id)
    with pytest.raises(JobNotFound):
        await items_of(handle)


async def test_a_reader_that_stops_reading_holds_up_no_job(runtime):
    handle = await counter(runtime).enqueue(1, then=5000)
    async with runtime.worker():
        slow = handle.stream()
        await soon(anext(slow))
        await handle.signal("go")
        await soon(handle.result())
    assert [item.value async for item in slow] == list(range(1, 5001))


async def test_a_cursor_that_cannot_go_on_is_told_so(t):
    count = counter(t.runtime, keep_items=3)
    handle, other = await count.enqueue(2, then=3), await count.enqueue(1)
    await t.drain()
    first, second = (await t.runtime.jobs.streams(handle.id))["default"]
    await handle.signal("go")
    await t.drain()
    assert await values_of(handle) == await values_of(handle, after=second.cursor) == [2, 3, 4]
    with pytest.raises(StaleCursor, match="no longer kept"):
        await items_of(handle, after=first.cursor)
    with pytest.raises(StaleCursor, match="never stored"):
        await items_of(handle, name="other", after=first.cursor)
    with pytest.raises(StaleCursor, match=f"is from job {handle.id}"):
        await items_of(other, after=first.cursor)
    for cursor in ("x", "1-", "1-" + "9" * 30, 3):
        with pytest.raises(InvalidInput, match="the cursor of an item"):
            await items_of(handle, after=cursor)


@dataclass
class Word:
    text: str


async def test_items_are_read_as_the_readers_type(t):
    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        await ctx.emit(Word("hi"))

    handle = await talk.enqueue()
    await t.drain()
    assert await values_of(handle, Word) == [Word("hi")]
    with pytest.raises(InvalidInput, match=r"item '\d+-1' of stream 'default'.*Expected `int`"):
        await items_of(handle, int)
    with pytest.raises(InvalidInput, match="pass name="):
        await items_of(handle, "log")


async def test_readers_share_their_queries(t, monkeypatch):
    count = counter(t.runtime)
    handles = await t.runtime.enqueue_many([count.call(5)] * 100)
    await t.drain()
    transactions = record_transactions(monkeypatch)
    assert await asyncio.gather(*map(values_of, handles)) == [list(range(5))] * 100
    assert 0 < len(containing(transactions, "stream_items")) <= 3


async def test_items_are_pruned_with_their_job(db, t):
    @t.runtime.task(context=True, keep=10)
    async def talk(ctx: Context):
        await ctx.step("talk", ctx.emit, 1)

    def counts():
        tables = ("streams", "stream_items", "stream_parts")
        return [db.sql(f"SELECT count(*) FROM queue_runtime_{name}")[0][0] for name in tables]

    await talk.enqueue()
    await t.drain()
    assert counts() == [1, 1, 1]
    await t.advance(11)
    async with t.runtime.worker():
        await eventually(lambda: counts() == [0, 0, 0])


@pytest.mark.parametrize("options", [{}, {"group": "g"}])
async def test_a_job_that_is_not_kept_stays_a_minute_for_its_readers(db, t, options):
    count = counter(t.runtime, keep=0).using(**options)
    silent, handle = await count.enqueue(0), await count.enqueue(3)
    await t.drain()
    assert await values_of(handle) == [0, 1, 2]
    with pytest.raises(JobNotFound):
        await silent.job()
    await t.advance(61)
    async with t.runtime.worker():
        await eventually(lambda: not db.sql("SELECT 1 FROM queue_runtime_stream_items"))


@pytest.mark.no_tables
async def test_a_copy_has_the_items_and_its_flows_repeat_none(sqlite, postgres):
    async with sqlite.runtime() as source:
        handle = await counter(source).enqueue(2, then=1)
        async with source.worker() as worker:
            await worker.wait(until_idle=True)
        await source.database.copy_to(postgres.url)
    async with postgres.runtime() as target:
        counter(target)
        await target.jobs.signal(handle.id, "go")
        async with target.worker():
            assert await values_of(Handle(target, handle.id)) == [0, 1, 2]
