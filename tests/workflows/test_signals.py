"""A signal is never lost, and is taken once."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest

from queue_runtime import Context, InvalidInput, JobNotFound, JobStateError, SignalTimeout
from tests.support.transactions import application
from tests.support.waiting import reaches, soon


@dataclass
class Offer:
    amount: Decimal


@pytest.fixture
def review(t):
    @t.runtime.task(context=True, max_attempts=1)
    async def review(ctx: Context, timeout: float | None = None) -> Offer | None:
        try:
            offer = await ctx.wait("offer", Offer, timeout=timeout)
        except SignalTimeout:
            offer = None
        await ctx.sleep("replay", 1)
        return offer

    return review


async def outcome(t, handle):
    await t.drain()
    await t.advance(1)
    await t.drain()
    return await handle.result(0)


@pytest.mark.parametrize("before_the_wait", [True, False])
async def test_a_wait_gives_the_typed_value_in_every_replay(t, review, before_the_wait):
    handle = await review.enqueue()
    if not before_the_wait:
        await t.drain()
        why = await t.runtime.jobs.explain(handle.id)
        assert (why.reason, why.until) == ("signal", None)
        assert "waits for the signal 'offer' with no timeout" in str(why)
    await handle.signal("offer", Offer(Decimal("1.10")))
    await handle.signal("offer", Offer(Decimal(2)))
    assert await outcome(t, handle) == Offer(Decimal("1.10"))
    assert [s.taken_by for s in await t.runtime.jobs.signals(handle.id)] == ["offer", None]


async def test_signals_are_taken_oldest_first_and_a_repeated_key_is_ignored(t):
    @t.runtime.task(context=True)
    async def inbox(ctx: Context) -> list:
        return [await ctx.wait(f"mail {n}", signal="mail") for n in range(4)]

    handle = await inbox.enqueue()
    for value, key in [("a", "1"), ("again", "1"), ("b", None), ("b", None)]:
        await handle.signal("mail", value, key=key)
    await handle.signal("other", "x")
    await t.drain()
    await handle.signal("mail", "read already", key="1")
    await handle.signal("mail")
    await t.drain()
    assert await handle.result(0) == ["a", "b", "b", None]
    await handle.signal("mail", "delivered twice", key="1")
    with pytest.raises(JobStateError, match="is completed"):
        await handle.signal("mail")


@pytest.mark.parametrize(("sent_after", "wins"), [(59, True), (60, False), (61, False)])
async def test_the_time_of_sending_decides_a_race_with_the_timeout(t, review, sent_after, wins):
    handle = await review.enqueue(60)
    await t.drain()
    await t.advance(sent_after)
    await handle.signal("offer", {"amount": "1"})
    await t.advance(600)
    assert await outcome(t, handle) == (Offer(Decimal(1)) if wins else None)


async def test_a_timeout_stands_against_a_signal_that_commits_late(postgres):
    async with postgres.runtime() as runtime, application(postgres) as app:

        @runtime.task(context=True)
        async def review(ctx: Context) -> str:
            with pytest.raises(TimeoutError):
                await ctx.wait("first", signal="go", timeout=0)
            return await ctx.wait("second", signal="go")

        handle = await review.enqueue()
        await handle.signal("go", "late", tx=app.tx)
        async with runtime.worker():
            await reaches(handle, "pending")
            await app.commit()
            assert await soon(handle.result()) == "late"


@pytest.mark.parametrize("commits", [True, False])
async def test_a_signal_goes_with_its_senders_transaction(db, t, review, commits):
    handle = await review.enqueue(1)
    await t.drain()
    async with application(db) as app:
        await handle.signal("offer", Offer(Decimal(1)), tx=app.tx)
        await (app.commit() if commits else app.rollback())
    await t.drain()
    await t.advance(1)
    assert await outcome(t, handle) == (Offer(Decimal(1)) if commits else None)
    assert len(await t.runtime.jobs.signals(handle.id)) == commits


async def test_no_signal_is_lost_while_its_job_suspends(runtime):
    about_to_wait = asyncio.Queue()

    @runtime.task(context=True)
    async def count(ctx: Context) -> list[int]:
        got = []
        for n in range(5):
            await ctx.step(f"ask {n}", ask, ctx.job.id, n)
            got.append(await ctx.wait(f"answer {n}", int, signal="answer"))
        return got

    async def ask(id, n):
        about_to_wait.put_nowait((id, n))

    async def answer():
        while True:
            id, n = await about_to_wait.get()
            await asyncio.sleep(id % 5 / 1000)
            await runtime.jobs.signal(id, "answer", n)

    async with runtime.worker(poll_interval=600, repair=False), asyncio.TaskGroup() as group:
        senders = [group.create_task(answer()) for _ in range(4)]
        for handle in await runtime.enqueue_many([count.call()] * 20):
            assert await soon(handle.result()) == [0, 1, 2, 3, 4]
        for sender in senders:
            sender.cancel()


async def test_a_value_that_does_not_fit_is_set_aside(t, review):
    handle = await review.enqueue(60)
    await t.drain()
    until = (await t.runtime.jobs.explain(handle.id)).until
    await t.advance(10)
    await handle.signal("offer", {"amont": 1})
    await t.drain()
    why = await t.runtime.jobs.explain(handle.id)
    assert (why.reason, why.until) == ("signal", until)
    assert "set aside" in str(why)
    assert "amount" in (await t.runtime.jobs.signals(handle.id))[0].error
    await handle.signal("offer", {"amount": 3})
    assert await outcome(t, handle) == Offer(Decimal(3))


async def test_signals_are_bounded_in_size_and_number(t, review):
    handle = await review.enqueue()
    with pytest.raises(InvalidInput, match="past the limit"):
        await handle.signal("offer", "x" * 20_000_000)
    with pytest.raises(JobNotFound):
        await t.runtime.jobs.signal(handle.id + 1, "offer")
    for _ in range(1000):
        await handle.signal("other")
    with pytest.raises(JobStateError, match="1,000 unread signals called 'other'"):
        await handle.signal("other")
    await handle.signal("offer", Offer(Decimal(1)))
    assert await outcome(t, handle) == Offer(Decimal(1))


@pytest.mark.long
async def test_a_job_with_too_many_unread_signals_takes_only_one_that_it_waits_for(t, review):
    handle = await review.enqueue()
    for number in range(10_000):
        await handle.signal(f"other {number % 20}")
    for name in ("other 0", "new", "offer"):
        with pytest.raises(JobStateError, match="or 10,000 in all"):
            await handle.signal(name)
    await t.drain()
    await handle.signal("offer", Offer(Decimal(1)))
    assert await outcome(t, handle) == Offer(Decimal(1))


async def test_signal_many_reaches_the_unfinished_jobs_that_match(t, review):
    ours = [await review.using(tags=["eu"]).enqueue() for _ in range(3)]
    other = await review.enqueue()
    await t.drain()
    await ours.pop().cancel()
    for count in (2, 0):
        assert (
            await t.runtime.jobs.signal_many("offer", {"amount": 1}, key="k", tags_any=["eu"])
            == count
        )
    assert [await outcome(t, handle) for handle in ours] == [Offer(Decimal(1))] * 2
    assert (await other.job()).state == "pending"


async def test_signals_are_deleted_with_their_job(db, t, review):
    handle = await review.enqueue()
    await handle.signal("offer")
    await t.runtime.jobs.delete(handle.id)
    assert db.sql("SELECT * FROM queue_runtime_signals") == []
