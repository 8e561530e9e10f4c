"""A flow is reached by its unique key. No signal is lost, or taken twice."""

import asyncio
import itertools
import random
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import dataclass
from uuid import UUID

import pytest

from queue_runtime import (
    Call,
    Context,
    Continue,
    InvalidInput,
    JobNotFound,
    JobStateError,
    SignalTimeout,
    Unique,
)
from tests.support.holds import holding
from tests.support.transactions import application
from tests.support.waiting import eventually, soon

DAY = 86400


@pytest.fixture
def fulfil(t):
    @t.runtime.task(context=True, unique=Unique(by=["order"]))
    async def fulfil(ctx: Context, order: int, parcels: int = 1) -> list[str]:
        return [await ctx.wait(f"parcel {n}", str, signal="packed") for n in range(parcels)]

    return fulfil


async def test_it_has_the_calls_of_the_unfinished_job_or_else_of_the_latest(t, fulfil):
    flow = fulfil.by_key(order=7)
    for call in (flow.job, flow.result, flow.cancel, flow.handle):
        with pytest.raises(JobNotFound, match="'fulfil' with the key order=7"):
            await call()
    first, other = await fulfil.enqueue(7), await fulfil.enqueue(8)
    assert (await flow.signal("packed", "box")).id == first.id
    await t.drain()
    assert await flow.result(0) == ["box"]
    second = await fulfil.enqueue(7)
    assert (await flow.cancel()).id == second.id
    assert [job.id async for job in flow.watch()] == [second.id]
    await t.runtime.jobs.retry(first.id)
    assert (await t.runtime.by_key("fulfil", order=7).job()).id == first.id
    assert (await other.job()).state == "pending"


async def test_signals_are_kept_in_order_for_the_first_job(t, fulfil):
    flow = fulfil.by_key(order=7)
    for value, key in [("a", "1"), ("again", "1"), ("b", None)]:
        assert await flow.signal("packed", value, key=key) is None
    await fulfil.by_key(order=8).signal("packed", "other", key="1")
    assert [(s.flow, s.value) for s in await t.runtime.jobs.kept_signals()] == [
        ("order=7", "a"),
        ("order=7", "b"),
        ("order=8", "other"),
    ]
    with pytest.raises(JobNotFound, match="kept for it: 2"):
        await flow.job()
    handle = await fulfil.enqueue(7, 3)
    assert await flow.kept_signals() == []
    await flow.signal("packed", "again", key="1")
    await handle.signal("packed", "c")
    await t.drain()
    assert await handle.result(0) == ["a", "b", "c"]


async def test_kept_signals_expire_are_pruned_and_are_bounded(db, t, fulfil):
    flow = fulfil.by_key(order=7)
    await flow.signal("packed", "brief", keep=60)
    await flow.signal("packed", "week")
    await fulfil.by_key(order=8).signal("packed", "unwanted")
    await t.advance(60)
    await fulfil.enqueue(7)
    await t.drain()
    assert await flow.result(0) == ["week"]
    await t.advance(7 * DAY)
    async with t.runtime.worker():
        await eventually(lambda: not db.sql("SELECT 1 FROM queue_runtime_signals"))
    await flow.signal("packed")
    columns = "job_id, name, value, sent_at, flow_kind, flow_key, kept_until"
    for _ in range(10):
        db.sql(
            f"INSERT INTO queue_runtime_signals ({columns})"
            f" SELECT {columns} FROM queue_runtime_signals"
        )
    with pytest.raises(JobStateError, match="1,000 signals are kept"):
        await flow.signal("packed")


async def test_a_webhook_that_is_sent_again_ships_nothing_twice(t, fulfil):
    flow, start = fulfil.by_key(order=7), fulfil.call(7)
    first = await flow.signal("packed", "box", key="event", start=start)
    assert first.outcome == "inserted"
    await t.drain()
    assert (await flow.signal("packed", "box", key="event")).id == first.id
    again = await flow.signal("packed", "box", key="event", start=start)
    assert (again.id, again.outcome) == (first.id, "duplicate")
    with pytest.raises(JobStateError, match="is completed"):
        await flow.signal("packed", "another", key="later")
    second = await fulfil.enqueue(7)
    await flow.signal("packed", "box", key="event")
    assert await t.runtime.jobs.signals(second.id) == []


@pytest.mark.parametrize("keep", [DAY, 0])
async def test_what_a_job_leaves_unread_starts_the_next(t, done, keep):
    @t.runtime.task(context=True, unique=Unique(by=["user"]), keep=keep)
    def cart(ctx: Context, user: int) -> None:
        ctx.step_sync("add", done.append, ctx.wait_sync("item", int))

    flow = cart.by_key(user=7)
    handles = [await flow.signal("item", n, start=cart.call(7)) for n in range(3)]
    handles.append(await asyncio.to_thread(flow.signal_sync, "item", 3, start=cart.call(7)))
    assert [handle.outcome for handle in handles] == ["inserted", *["duplicate"] * 3]
    assert "go to a new job if it ends: 4" in str(await t.runtime.jobs.explain(handles[0].id))
    await t.drain()
    assert (done, await t.enqueued()) == ([0, 1, 2, 3], [])


@pytest.mark.parametrize("ending", ["cancel", "delete"])
async def test_an_operator_loses_no_signal_that_can_start_a_job(t, fulfil, ending):
    flow = fulfil.by_key(order=7)
    first = await flow.signal("packed", "box", start=fulfil.call(7))
    await getattr(t.runtime.jobs, ending)(first.id)
    await t.drain()
    assert await flow.result(0) == ["box"]


async def test_the_job_that_a_signal_starts_waits_for_the_last_ones_undo(t, done):
    @t.runtime.task
    async def refund(cents: int) -> None:
        done.append("refund")

    async def charge() -> int:
        done.append("charge")
        return 5

    @t.runtime.task(context=True, unique=Unique())
    async def order(ctx: Context) -> None:
        await ctx.using(undo=refund.using(delay=60).call).step("charge", charge)
        await ctx.wait("packed")

    first = await order.enqueue()
    await t.drain()
    await order.by_key().signal("packed", start=order.call())
    await order.by_key().cancel()
    await t.drain()
    assert (await order.by_key().job()).id != first.id
    await t.advance(60)
    await t.drain()
    assert done == ["charge", "refund", "charge"]
    assert (await order.by_key().job()).state == "completed"


async def test_a_flow_that_never_reads_a_signal_is_started_once_more_and_no_further(db, t, done):
    @t.runtime.task(context=True, unique=Unique(), keep=0)
    async def deaf(ctx: Context) -> None:
        done.append(ctx.job.id)

    await deaf.by_key().signal("hello", start=deaf.call())
    await t.drain()
    assert (len(done), db.sql("SELECT 1 FROM queue_runtime_signals")) == (2, [])


async def test_a_finished_job_that_still_holds_the_key_refuses_a_start(t, fulfil):
    once = fulfil.using(unique=Unique(key="once", period=DAY))
    await once.enqueue(7, 0)
    await t.drain()
    with pytest.raises(JobStateError, match="still holds the key"):
        await fulfil.by_key(key="once").signal("packed", start=once.call(7))


@pytest.mark.parametrize("starts", [True, False])
@pytest.mark.parametrize("commits", [True, False])
async def test_it_goes_with_its_senders_transaction(db, t, fulfil, commits, starts):
    start = {"start": fulfil.call(7)} if starts else {}
    async with application(db) as app:
        await fulfil.by_key(order=7).signal("packed", "box", tx=app.tx, **start)
        await (app.commit() if commits else app.rollback())
    assert len(await t.enqueued()) == (commits and starts)
    handle = await fulfil.enqueue(7)
    await t.drain()
    assert (await handle.job()).result == (["box"] if commits else None)


@dataclass
class Order:
    id: UUID
    note: str = ""


async def test_a_key_is_made_and_checked_as_an_enqueue_would(t, fulfil):
    @t.runtime.task(unique=Unique(by=["order.id", "region"]), aliases=["old"])
    async def ship(order: Order, region: str = "eu") -> None: ...

    @t.runtime.task(unique=Unique())
    async def whole(a: float, b: str = "b") -> None: ...

    id = UUID(int=10)
    shipped, all_of_it = await ship.enqueue(Order(id, "note")), await whole.enqueue(1.0)
    for given in (id, str(id).upper()):
        assert (await ship.by_key(order__id=given).job()).id == shipped.id
    assert (await whole.by_key(a=1).job()).id == all_of_it.id
    for key, cause in [({"order": "7"}, "Expected `int`"), ({}, "needs 'order'"), ({"x": 1}, "x")]:
        with pytest.raises(InvalidInput, match=cause):
            fulfil.by_key(**key)
    for start in (fulfil.call(8), fulfil.using(unique=None).call(7), Call("other")):
        with pytest.raises(InvalidInput, match="start= must be"):
            await fulfil.by_key(order=7).signal("packed", start=start)


# Each is a story of two Postgres transactions and a worker, in every order that can happen.


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def interleavings(*threads):
    for owners in sorted(
        set(itertools.permutations([i for i, t in enumerate(threads) for _ in t]))
    ):
        left = [iter(thread) for thread in threads]
        yield [next(left[owner]) for owner in owners]


async def test_no_order_of_a_signal_and_an_enqueue_loses_it(postgres, stack):
    async with postgres.runtime() as runtime:
        a, b = (stack.enter_context(closing(postgres.connect())) for _ in "ab")

        @runtime.task(context=True, unique=Unique())
        async def flow(ctx: Context, n: int) -> list:
            try:
                early = await ctx.wait("at once", signal="go", timeout=0)
            except SignalTimeout:
                return ["late", await ctx.wait("go")]
            return ["early", early]

        stories = interleavings(["signal", "commit signal"], ["enqueue", "commit job"], ["work"])
        stories = [s for s in stories if any("commit" in act for act in s[: s.index("work")])]
        for n, story in enumerate(stories):
            acts = {
                "signal": lambda n=n: flow.by_key(n=n).signal("go", n, tx=a),
                "enqueue": lambda n=n: flow.using(tx=b).enqueue(n),
                "commit signal": lambda: asyncio.to_thread(a.commit),
                "commit job": lambda: asyncio.to_thread(b.commit),
                "work": lambda: runtime.work(until_idle=True, repair=False),
            }
            for act in story:
                await acts[act]()
        await runtime.work(until_idle=True, repair=False)
        for n, story in enumerate(stories):
            is_late = story.index("commit job") < story.index("work") < story.index("commit signal")
            assert await flow.by_key(n=n).result(0) == ["late" if is_late else "early", n], story


@pytest.mark.parametrize("keep", [DAY, 0])
@pytest.mark.parametrize("ending", ["return", "continue", "cancel"])
async def test_no_order_of_a_signal_and_an_end_loses_it(postgres, stack, done, ending, keep):
    async with postgres.runtime() as runtime:
        tx = stack.enter_context(closing(postgres.connect()))

        @runtime.task(context=True, unique=Unique(by=["n"]), keep=keep)
        async def flow(ctx: Context, n: int, listens: bool) -> None:
            if listens:
                await ctx.step("note", done.append, await ctx.wait("go"))
            elif await ctx.wait("end") == "continue":
                raise Continue(flow.call(n, True))

        async def end(handle):
            await (handle.cancel() if ending == "cancel" else handle.signal("end", ending))
            await runtime.work(until_idle=True, repair=False)

        for n, story in enumerate(interleavings(["signal", "commit"], ["end"])):
            handle = await flow.enqueue(n, False)
            for act in story:
                if act == "signal":
                    await flow.by_key(n=n).signal("go", n, start=flow.call(n, True), tx=tx)
                else:
                    await (asyncio.to_thread(tx.commit) if act == "commit" else end(handle))
        await runtime.work(until_idle=True, repair=False)
        assert sorted(done) == [0, 1, 2]


@pytest.mark.one_server
async def test_two_ended_jobs_with_one_signal_do_not_each_leave_it_to_the_other(postgres, stack):
    async with postgres.runtime() as runtime:
        a = stack.enter_context(closing(postgres.connect()))

        @runtime.task(context=True, unique=Unique())
        async def flow(ctx: Context) -> int:
            return await ctx.wait("go", int)

        async def send(**options):
            return await flow.by_key().signal("go", 7, key="once", start=flow.call(), **options)

        first = await flow.using(delay=DAY).enqueue()
        await send(tx=a)
        await first.cancel()
        second = await flow.using(delay=DAY).enqueue()
        await send()
        await runtime.work(until_idle=True, repair=False)
        a.commit()

        with holding(postgres, "AFTER DELETE ON queue_runtime_signals FOR EACH ROW") as held:
            a.execute("SELECT 1 FROM queue_runtime_jobs WHERE id = %s FOR UPDATE", [first.id])
            cancelling = asyncio.create_task(second.cancel())
            await eventually(lambda: cancelling.done() or held())
            a.commit()
            working = asyncio.create_task(runtime.work(until_idle=True, repair=False))
            await eventually(lambda: held() + cancelling.done() == 2)
        await asyncio.gather(cancelling, working)
        await runtime.work(until_idle=True, repair=False)
        assert await flow.by_key().result(0) == 7


async def test_streams_of_repeated_signals_race_with_starts_ends_and_continues(db, runtime, done):
    users, sends = 3, 45

    @runtime.task(context=True, unique=Unique(by=["user"]))
    async def cart(ctx: Context, user: int) -> None:
        item = await ctx.wait("add", int)
        await ctx.step("note", note, item)
        if item % 3:
            raise Continue(cart.call(user))

    async def note(item):
        done.append(item)

    async def send(seed):
        chance = random.Random(seed)
        for item in range(sends):
            user = item % 7 % users
            signal, options = cart.by_key(user=user).signal, {"start": cart.call(user), "key": item}
            if chance.random() < 0.1:
                async with application(db) as app:
                    await signal("add", item, tx=app.tx, **options)
                    await asyncio.sleep(chance.uniform(0, 0.01))
                    await app.commit()
            else:
                await signal("add", item, **options)
            await asyncio.sleep(chance.uniform(0, 0.01))

    async with runtime.worker(repair=False):
        await soon(asyncio.gather(send(1), send(2)))
        await eventually(lambda: len(set(done)) == sends)
    await runtime.work(until_idle=True, repair=False)
    assert Counter(done) == Counter(range(sends))


# From a process that lacks the task


@dataclass
class Parcel:
    id: int
    region: str = "eu"


@pytest.mark.parametrize("sent", ["before any worker", "before the job", "to the job", "to start"])
@pytest.mark.parametrize(
    ("rule", "key"),
    [
        (Unique(), {"order": {"id": 7, "region": "eu"}}),
        (Unique(by=["order.id", "parcels"]), {"order__id": 7}),
    ],
)
async def test_a_key_has_the_defaults_of_a_task_that_the_sender_lacks(db, t, rule, key, sent):
    async with db.runtime() as elsewhere:
        flow = elsewhere.by_key("ship", **key)
        if sent == "before any worker":
            await flow.signal("packed", "box", key="once")

        @t.runtime.task(context=True, unique=rule, name="ship")
        async def ship(ctx: Context, order: Parcel, parcels: int = 1) -> str:
            return await ctx.wait("packed", str)

        await t.drain()
        if sent == "before the job":
            await flow.signal("packed", "box", key="once")
        if sent == "to start":
            await flow.signal("packed", "box", key="once", start=Call("ship", {"order": {"id": 7}}))
        handle = await ship.enqueue(Parcel(7))
        await t.advance(86400)
        await t.drain()
        assert (await flow.signal("packed", "box", key="once")).id == handle.id
        await t.drain()
        assert (await flow.result(0), await t.runtime.jobs.kept_signals()) == ("box", [])
        assert len(await t.runtime.jobs.signals(handle.id)) == 1


async def test_a_key_that_the_published_task_cannot_have_is_refused(db, t, fulfil):
    await t.drain()
    async with db.runtime() as elsewhere:
        for key, cause in [({"ordre": 7}, "no part of the unique key"), ({}, "needs 'order'")]:
            with pytest.raises(InvalidInput, match=cause):
                await elsewhere.by_key("fulfil", **key).signal("packed")


async def test_a_flow_is_found_after_its_task_has_gained_a_default(db, t):
    async with db.runtime() as before:
        old = await before.task(lambda order: None, name="ship", unique=Unique()).enqueue(7)

    @t.runtime.task(context=True, unique=Unique(), name="ship")
    async def ship(ctx: Context, order: int, express: bool = False) -> None: ...

    assert (await ship.by_key(order=7).signal("packed")).id == old.id


async def test_kept_signals_are_bounded_in_all(db, t, fulfil):
    await fulfil.by_key(order=0).signal("packed", keep=60)
    db.sql(
        "INSERT INTO queue_runtime_signals (job_id, name, value, sent_at, kept_until)"
        " WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 99999)"
        " SELECT 0, name, value, sent_at, kept_until FROM n CROSS JOIN queue_runtime_signals"
    )
    with pytest.raises(JobStateError, match="100,000 signals are kept for all flows"):
        await fulfil.by_key(order=7).signal("packed")
    await t.advance(60)
    assert await fulfil.by_key(order=7).signal("packed") is None
