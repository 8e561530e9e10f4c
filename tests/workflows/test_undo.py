"""`ctx.using(undo=...)`."""

import asyncio
import contextlib

import pytest

from queue_runtime import (
    Call,
    Cancel,
    Context,
    Continue,
    Discard,
    InvalidInput,
    JobFailed,
    JobStateError,
    ProcessPool,
    Unique,
    UniqueConflict,
)
from queue_runtime.testing import harness
from tests.support.processes import line_from
from tests.support.waiting import eventually, reaches, soon
from tests.workflows import sagas


class Shop:
    """`done` has each effect, and each undo with a minus."""

    def __init__(self, runtime, done):
        self.done, self.broken, self.runtime = done, set(), runtime
        self.begun, self.may_end = asyncio.Event(), asyncio.Event()

        @runtime.task(max_attempts=2, backoff=lambda job, error: 60, name="undo")
        async def undo(what: str) -> None:
            await asyncio.sleep(0)
            assert what not in self.broken
            done.append(f"-{what}")

        self.undo = undo

    async def do(self, what: str) -> str:
        self.done.append(what)
        return what

    async def slowly(self, what: str) -> str:
        self.begun.set()
        await self.may_end.wait()
        return await self.do(what)

    def step(self, ctx, what, slow=False):
        return ctx.using(undo=self.undo.call).step(what, self.slowly if slow else self.do, what)

    def order(self, **options):
        @self.runtime.task(context=True, max_attempts=1, **options)
        async def order(ctx: Context, number: int = 1) -> None:
            await self.step(ctx, "reserve")
            await ctx.step("note", self.do, "note")
            await self.step(ctx, "charge")
            if error := await ctx.wait("end"):
                raise {"fail": ValueError, "discard": Discard, "cancel": Cancel}[error]

        return order


BEGUN = ["reserve", "note", "charge"]
UNDONE = [*BEGUN, "-charge", "-reserve"]


@pytest.fixture
def shop(t, done):
    return Shop(t.runtime, done)


@pytest.fixture
def live(runtime, done):
    return Shop(runtime, done)


@pytest.mark.parametrize("end", ["fail", "discard", "cancel", "operator", "deadline"])
async def test_a_flow_that_does_not_complete_is_undone_newest_step_first(t, shop, done, end):
    handle = await shop.order(deadline=100).enqueue()
    await t.drain()
    if end == "operator":
        assert (await handle.cancel()).state == "cancelled"
    else:
        await (t.advance(100) if end == "deadline" else handle.signal("end", end))
    await t.drain(raise_errors=False)
    assert done == UNDONE
    steps = {step.name: step.undone_by for step in await t.runtime.jobs.steps(handle.id)}
    jobs = await t.runtime.jobs.list(undo_of=handle.id)
    assert [job.id for job in jobs] == [steps["charge"], steps["reserve"]]
    assert "undo jobs, 2 of 2 completed" in str(await t.runtime.jobs.explain(handle.id))


async def test_nothing_is_undone_for_a_flow_that_completes_or_is_told_not_to(t, shop, done):
    order = shop.order()
    completes, skips = await t.runtime.enqueue_many([order.call(1), order.call(2)])
    await completes.signal("end")
    await t.drain()
    await skips.cancel(undo=False)
    await t.drain()
    assert sorted(done) == sorted(BEGUN * 2)
    assert "undos were skipped" in str(await t.runtime.jobs.explain(skips.id))
    await t.runtime.jobs.retry(skips.id)
    await skips.cancel()
    await t.drain()
    assert done[6:] == ["-charge", "-reserve"]


async def test_the_jobs_commit_with_a_cancel_by_a_process_that_has_no_tasks(t, db, shop, done):
    handle = await shop.order().enqueue()
    await t.drain()
    with contextlib.closing(db.connect()) as connection:
        for end, expected in ((connection.rollback, 0), (connection.commit, 2)):
            await db.runtime().jobs.cancel(handle.id, tx=connection)
            end()
            assert len(await t.enqueued(shop.undo)) == expected
    await t.advance(3600)
    await t.drain()
    assert done == UNDONE


async def test_one_that_fails_holds_up_the_rest_until_it_is_a_dead_letter(t, shop, done):
    shop.broken.add("charge")
    handle = await shop.order(keep=0).enqueue()
    await t.drain()
    await handle.cancel()
    await t.drain(raise_errors=False)
    first, second = await t.enqueued(shop.undo)
    explanation = await t.runtime.jobs.explain(second.id)
    assert (done, explanation.reason, explanation.blocked_by) == (BEGUN, "undo", first.id)
    assert f"waits for job {first.id}" in str(await t.runtime.jobs.explain(handle.id))
    await t.advance(60)
    await t.drain(raise_errors=False)
    assert (done[3:], (await t.runtime.jobs.get(first.id)).state) == (["-reserve"], "discarded")


@pytest.mark.parametrize("tie", [{"unique": Unique(by=["number"])}, {"group": "customer"}])
async def test_a_new_flow_cannot_overtake_the_refund_of_the_old(t, shop, done, tie):
    order = shop.order().using(**tie)
    old = await order.enqueue()
    await t.drain()
    shop.broken.add("charge")
    await old.cancel()
    await (await order.enqueue()).cancel()
    new = await order.enqueue()
    await t.drain(raise_errors=False)
    assert (new.outcome, done) == ("inserted", BEGUN)
    assert f"job {old.id}" in str(await t.runtime.jobs.explain(new.id))
    shop.broken.clear()
    await t.advance(60)
    await t.drain()
    assert done == [*UNDONE, *BEGUN]


@pytest.mark.parametrize("restarts", [False, True])
async def test_nor_if_the_old_was_back_in_its_group_and_had_yet_to_go_on(t, shop, done, restarts):
    order = shop.order().using(group="customer")
    old = await order.enqueue()
    await t.drain()
    await t.runtime.jobs.cancel(old.id, undo=False)
    await t.runtime.jobs.retry(old.id)
    shop.broken.add("charge")
    await old.cancel()
    if restarts:
        await t.runtime.jobs.retry(old.id, restart=True)
    await order.enqueue()
    await t.drain(raise_errors=False)
    assert done == BEGUN
    shop.broken.clear()
    await t.advance(60)
    await t.drain()
    assert done == [*UNDONE, *BEGUN]


@pytest.mark.parametrize("ends", ["cancel", "restart", "restart and cancel"])
@pytest.mark.parametrize("is_paused", [False, True])
@pytest.mark.parametrize("other_has_begun", [False, True])
async def test_undos_wait_for_a_job_that_is_ahead_in_their_group(
    t, shop, done, ends, is_paused, other_has_begun
):
    @t.runtime.task(context=True)
    async def audit(ctx: Context):
        await ctx.sleep("a while", 60)
        done.append("audit")

    jobs = t.runtime.jobs
    old = await shop.order().using(group="customer").enqueue()
    await t.drain()
    await jobs.cancel(old.id, undo=False)
    ahead = await audit.using(group="customer").enqueue()
    if other_has_begun:
        await t.drain()
    await jobs.retry(old.id)
    if is_paused:
        await jobs.pause(old.id)
    if "restart" in ends:
        await jobs.retry(old.id, restart=True)
    if "cancel" in ends:
        await old.cancel()
    await t.drain()
    assert done == BEGUN
    why = "is paused" if is_paused and ends == "restart" else f"waits for job {ahead.id}"
    assert why in str(await jobs.explain(old.id))
    await t.advance(60)
    await t.drain()
    again = BEGUN if ends == "restart" and not is_paused else []
    assert done == [*BEGUN, "audit", *UNDONE[len(BEGUN) :], *again]


async def test_an_older_job_cannot_be_retried_into_a_key_that_is_being_undone(t, shop):
    order = shop.order(unique=Unique())
    await (older := await order.enqueue()).cancel()
    newer = await order.enqueue()
    await t.drain()
    await newer.cancel()
    with pytest.raises(UniqueConflict):
        await t.runtime.jobs.retry(older.id)


async def test_nothing_keeps_an_undo_from_running(t, shop, done):
    hemmed_in = shop.undo.using(unique=Unique(key="one"), expires=1, group="customer")

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        for what in "ab":
            await ctx.using(undo=hemmed_in.call).step(what, shop.do, what)
        await ctx.wait("never")

    handle = await flow.using(group="customer", headers={"tenant": "7"}).enqueue()
    await t.drain()
    await handle.cancel()
    assert [job.headers for job in await t.enqueued(shop.undo)] == [{"tenant": "7"}] * 2
    await t.advance(10)
    await t.drain()
    assert done == ["a", "b", "-b", "-a"]


@pytest.mark.parametrize("gone", ["flow", "first undo"])
async def test_deleting_a_job_holds_nothing_up(t, shop, done, gone):
    order = shop.order(unique=Unique())
    handle = await order.using(group="g").enqueue()
    await t.drain()
    await handle.cancel()
    await order.using(group="g").enqueue()
    first, _ = await t.enqueued(shop.undo)
    await t.runtime.jobs.delete(handle.id if gone == "flow" else first.id)
    await t.drain()
    assert done[3:] == [*["-charge"] * (gone == "flow"), "-reserve", *BEGUN]


@pytest.mark.parametrize("is_child", [False, True])
async def test_no_delete_skips_an_undo(t, shop, done, is_child):
    order, jobs = shop.order(), t.runtime.jobs
    above = t.runtime.task(lambda: None, name="above")
    call = above.call().with_children(order.call()) if is_child else order.call()
    handle = await t.runtime.enqueue(call)
    await t.drain()
    with pytest.raises(JobStateError, match=r"steps to undo.*Cancel it first"):
        await jobs.delete(handle.id)
    assert await jobs.delete_many(states=["pending"]) == 0
    assert "steps to undo" in (await jobs.obstacles("delete", ids=[handle.id]))[handle.id]
    assert await jobs.reap(order.name, lambda found: [False] * len(found)) == 0
    await handle.cancel(undo=False)
    await t.drain()
    await jobs.delete(handle.id)
    assert (await jobs.count(), done) == (0, BEGUN)


async def test_a_deploy_can_give_a_stored_step_an_undo(t, shop, done):
    undo = None

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        await ctx.using(undo=undo).step("charge", shop.do, "charge")
        await ctx.wait("go")
        raise Cancel

    handle = await flow.enqueue()
    await t.drain()
    undo = shop.undo.call
    await handle.signal("go")
    await t.drain()
    assert done == ["charge", "-charge"]


# Retrying


async def test_a_retry_must_forget_what_was_undone_and_waits_for_the_undos(t, shop, done):
    handle = await shop.order().enqueue()
    await t.drain()
    await handle.cancel()
    jobs = t.runtime.jobs
    for how in ({}, {"from_step": "note"}, {"from_step": "end"}):
        with pytest.raises(JobStateError, match="'reserve' has been undone"):
            await jobs.retry(handle.id, **how)
    assert await jobs.retry_many(ids=[handle.id]) == 0
    assert "undone" in (await jobs.obstacles("retry", ids=[handle.id]))[handle.id]
    await jobs.retry(handle.id, from_step="reserve")
    assert (await jobs.explain(handle.id)).reason == "undo"
    await t.drain()
    await handle.cancel()
    await t.drain()
    assert done == UNDONE * 2


async def test_rewinding_a_flow_that_waits_undoes_the_steps_that_it_forgets(t, shop, done):
    handle = await shop.order().enqueue()
    await t.drain()
    await t.runtime.jobs.retry(handle.id, from_step="note")
    await t.drain()
    assert done == [*BEGUN, "-charge", "note", "charge"]


# A step that is under way


@pytest.mark.parametrize("stop", ["cancel", "deadline"])
async def test_a_step_under_way_ends_and_is_undone(runtime, live, done, stop):
    told = asyncio.Event()

    @runtime.task(context=True, deadline=0.3 if stop == "deadline" else None)
    async def flow(ctx: Context) -> None:
        try:
            await live.step(ctx, "charge", slow=True)
        finally:
            told.set()

    async with runtime.worker():
        handle = await flow.enqueue()
        await soon(live.begun.wait())
        if stop == "cancel":
            await handle.cancel()
        await soon(told.wait())
        live.may_end.set()
        await eventually(lambda: done == ["charge", "-charge"])


async def test_the_timeout_still_ends_a_step_that_hangs(runtime, live, done):
    @runtime.task(context=True, timeout=2, max_attempts=1)
    async def flow(ctx: Context) -> None:
        await live.step(ctx, "charge", slow=True)

    async with runtime.worker():
        handle = await flow.enqueue()
        await soon(live.begun.wait())
        await handle.cancel()
        await reaches(handle, "cancelled")
    assert done == []


@pytest.mark.parametrize("in_process", [False, True])
async def test_a_plain_def_is_not_interrupted_either(runtime, done, tmp_path, in_process):
    order = runtime.task(sagas.order, context=True, process=in_process)

    @runtime.task
    async def refund(amount: int) -> None:
        done.append(amount)

    async with runtime.worker(process_pool=ProcessPool(size=1)) as worker:
        handle = await order.enqueue(str(tmp_path))
        await eventually((tmp_path / "begun").exists)
        await handle.cancel()
        await eventually(lambda: [a for a in worker._slots.running if a.phase.stopped])
        (tmp_path / "go on").touch()
        assert await eventually(lambda: done) == [7]
        await reaches(handle, "cancelled")


@pytest.mark.parametrize("then", ["returns", "steps", "waits", "fails"])
async def test_a_step_that_lost_a_race_is_undone_once(t, shop, done, then):
    @t.runtime.task(context=True, keep=0, max_attempts=1)
    async def flow(ctx: Context) -> None:
        slow = asyncio.create_task(shop.step(ctx, "slow", slow=True))
        await ctx.step("fast", shop.begun.wait)
        slow.cancel()
        await asyncio.wait([slow])
        asyncio.get_running_loop().call_later(0.05, shop.may_end.set)
        if then != "returns":
            await ctx.step("next", shop.do, "next")
        if then == "waits":
            await ctx.sleep("nap", 10)
        assert then != "fails"

    await flow.enqueue()
    for _ in range(2):
        await t.drain(raise_errors=False)
        assert [what for what in done if what != "next"] == ["slow", "-slow"]
        await t.advance(10)
    assert await t.enqueued() == []


async def test_a_handler_cannot_complete_itself_past_a_step_that_it_left_behind(t, shop, done):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        slow = asyncio.create_task(shop.step(ctx, "slow", slow=True))
        await shop.begun.wait()
        slow.cancel()
        with pytest.raises(InvalidInput, match="would lose the undo"):
            await ctx.complete(tx=object())
        await asyncio.wait([slow])
        shop.may_end.set()

    await flow.enqueue()
    await t.drain()
    assert done == ["slow", "-slow"]


async def test_a_step_in_the_applications_transaction_is_undone_if_that_commits(t, db, shop, done):
    @t.runtime.task(context=True)
    def flow(ctx: Context) -> None:
        with contextlib.closing(db.connect()) as connection:
            for what, end in (("kept", connection.commit), ("lost", connection.rollback)):
                connection.execute("UPDATE queue_runtime_queues SET name = name")
                ctx.using(undo=shop.undo.call, tx=connection).step_sync(what, str, what)
                end()
        raise Discard

    await flow.enqueue()
    await t.drain()
    assert done == ["-kept"]


# Children


@pytest.fixture
def trip(t, shop):
    @t.runtime.task(context=True)
    async def book(ctx: Context, what: str) -> str:
        await shop.step(ctx, f"{what} deposit")
        if await ctx.wait("confirm") == "no":
            raise Discard
        return await shop.do(what)

    @t.runtime.task(context=True, unique=Unique())
    async def trip(ctx: Context, undoable: bool = True, delay: float = 0) -> None:
        await shop.step(ctx, "fee")
        undo = (lambda booked: shop.undo.call(booked.upper())) if undoable else None
        await ctx.using(undo=undo).run("hotel", book.using(delay=delay).call("hotel"))
        await ctx.wait("never")

    async def start(*args):
        handle = await trip.enqueue(*args)
        await t.drain()
        (child,) = await t.enqueued(book)
        return handle, book.handle(child.id)

    return start


async def test_a_parents_cancel_undoes_its_children_before_itself(t, trip, done):
    handle, _ = await trip(False)
    await handle.cancel()
    await t.drain()
    assert done == ["fee", "hotel deposit", "-hotel deposit", "-fee"]


async def test_skipping_a_parents_undos_skips_its_childrens(t, trip, done):
    handle, child = await trip()
    await handle.cancel(undo=False)
    await t.drain()
    assert (done, (await child.job()).state) == (["fee", "hotel deposit"], "cancelled")


@pytest.mark.parametrize("cancelled", ["before it ends", "before the replay", "after the replay"])
async def test_a_child_that_has_started_ends_and_is_undone(t, trip, done, cancelled):
    handle, child = await trip()
    if cancelled != "before it ends":
        if cancelled == "before the replay":
            await t.runtime.jobs.pause(handle.id)
            await t.runtime.jobs.resume(child.id)
        await child.signal("confirm")
        await t.drain()
    assert (await handle.cancel()).state == "cancelled"
    if cancelled == "before it ends":
        await t.drain()
        with pytest.raises(JobStateError, match="an undo waits for job"):
            await t.runtime.jobs.retry(handle.id, restart=True)
        await child.signal("confirm")
    await t.drain()
    assert done == ["fee", "hotel deposit", "hotel", "-HOTEL", "-fee"]
    jobs = await t.runtime.jobs.list(undo_of=handle.id)
    assert [(job.kind, job.attempt) for job in jobs] == [("undo", 1)] * 2


async def test_a_child_that_does_not_complete_leaves_only_its_own_undos(t, trip, done):
    handle, child = await trip()
    await handle.cancel()
    await child.signal("confirm", "no")
    await t.drain()
    assert done == ["fee", "hotel deposit", "-hotel deposit", "-fee"]
    assert await t.runtime.jobs.count(undo_of=handle.id) == 1


async def test_a_child_that_has_not_started_is_cancelled(t, trip, done):
    handle, child = await trip(True, 60)
    await handle.cancel()
    await t.drain()
    assert (done, (await child.job()).state) == (["fee", "-fee"], "cancelled")


async def test_a_parent_with_no_undo_of_its_own_waits_for_its_childs(t, shop, done):
    order = shop.order()

    @t.runtime.task(context=True, unique=Unique())
    async def parent(ctx: Context) -> None:
        await ctx.run("order", order.call())

    old = await parent.enqueue()
    await t.drain()
    await old.cancel()
    with pytest.raises(JobStateError, match="from_step='order'"):
        await t.runtime.jobs.retry(old.id)
    await parent.enqueue()
    await t.drain()
    assert done == [*UNDONE, *BEGUN]


async def test_a_child_that_lost_a_race_is_undone_when_it_completes(t, shop, done):
    book = t.runtime.task(shop.do, name="book")

    @t.runtime.task(context=True, keep=0)
    async def flow(ctx: Context) -> None:
        late = ctx.using(undo=shop.undo.call).run("hotel", book.using(delay=60).call("hotel"))
        calls = map(asyncio.create_task, (late, ctx.sleep("patience", 10)))
        _, losers = await asyncio.wait(list(calls), return_when=asyncio.FIRST_COMPLETED)
        for loser in losers:
            loser.cancel()
        await asyncio.wait(losers)

    await flow.enqueue()
    for _ in range(5):  # a wake-up that meets a lock is put off, so time must go on
        await t.drain()
        await t.advance(30)
    assert done == ["hotel", "-hotel"]


# Bad input


@pytest.mark.parametrize(
    ("undo", "cause"),
    [
        (lambda shop: lambda result: None, "must be a Call"),
        (lambda shop: lambda result: shop.undo.call(7), "what"),
        (lambda shop: lambda r: shop.undo.call(r).with_children(shop.undo.call(r)), "children"),
    ],
)
async def test_an_unusable_undo_ends_the_flow_and_says_so(t, shop, done, undo, cause):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        await shop.step(ctx, "reserve")
        await ctx.using(undo=undo(shop)).step("charge", shop.do, "charge")

    handle = await flow.enqueue()
    await t.drain()
    with pytest.raises(JobFailed, match=f"'charge' returned, but it cannot be undone.*{cause}"):
        await handle.result(0)
    assert done == ["reserve", "charge", "-reserve"]


async def test_misuse_is_refused_before_the_step_runs(t, shop, done):
    @t.runtime.task(context=True, unique=Unique(replace=True))
    async def flow(ctx: Context) -> None:
        for undo in (shop.undo, shop.undo.call("charge")):
            with pytest.raises(InvalidInput, match=r"such as task\.call"):
                ctx.using(undo=undo)
        with pytest.raises(InvalidInput, match="takes only undo"):
            await ctx.using(max_attempts=2).run("child", shop.undo.call("x"))
        with pytest.raises(InvalidInput, match="debounced"):
            await shop.step(ctx, "charge")

    handle = await flow.enqueue()
    await t.drain()
    assert (done, await handle.result(0)) == ([], None)
    with pytest.raises(InvalidInput, match="undo"):
        await handle.cancel(undo="no")


async def test_an_undo_by_name_is_not_made_unique_by_the_worker_that_has_its_task(t, db, done):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        for name in "ab":
            await ctx.using(undo=lambda _: Call("refund")).step(name, str)
        raise Cancel

    await flow.enqueue()
    await t.drain()
    await t.advance(60)
    async with harness(other := db.runtime(), db.url, now=t.now) as elsewhere:
        other.task(lambda: done.append("refund"), name="refund", unique=Unique())
        await elsewhere.drain()
    assert done == ["refund"] * 2


# A step that is cut short


@pytest.mark.parametrize(
    ("shape", "end"),
    [
        *((shape, "cancel") for shape in ("plain", "def", "nested", "raced", "patched")),
        *((shape, "retry") for shape in ("plain", "raced")),
    ],
)
async def test_a_step_that_is_cut_short_is_finished_and_undone(runtime, live, done, shape, end):
    keys, loop = [], asyncio.get_running_loop()

    async def charge(key: str) -> str:
        keys.append(key)
        if len(keys) == 1:
            live.begun.set()
            await asyncio.Event().wait()
        return "charge"

    async def step(ctx) -> None:
        await ctx.using(undo=live.undo.call).step("charge", charge, ctx.idempotency_key("charge"))

    async def flow(ctx: Context) -> None:
        await live.step(ctx, "reserve")
        if shape == "raced":
            slow = loop.create_task(step(ctx))
            await ctx.step("fast", live.begun.wait)
            slow.cancel()
            await asyncio.wait([slow])
            await ctx.step("next", live.may_end.set)
            return
        if shape == "patched" and keys and end == "cancel" and await ctx.patched("screening"):
            await ctx.step("screen", live.do, "screen")
        await (ctx.step("outer", step, ctx) if shape == "nested" else step(ctx))

    def plain_def(ctx: Context) -> None:
        undoable = ctx.using(undo=live.undo.call)
        undoable.step_sync("reserve", live.do, "reserve")
        undoable.using(
            timeout=None if keys else 0.05, max_attempts=2, backoff=lambda *_: 60
        ).step_sync("charge", charge, ctx.idempotency_key("charge"))

    task = runtime.task(plain_def if shape == "def" else flow, context=True, keep=0)
    async with runtime.worker(grace=0):
        handle = await task.enqueue()
        await soon(live.begun.wait())
        if shape == "raced":
            await soon(live.may_end.wait())
        if shape == "def":
            await reaches(handle, "pending")
    with pytest.raises(JobStateError, match="'charge' was cut short"):
        await runtime.jobs.retry(handle.id, restart=True)
    if end == "cancel":
        await handle.cancel()
    await runtime.work(until_idle=True)
    undone = ["-charge", "-reserve"] if end == "cancel" else ["-charge"] * (shape == "raced")
    assert (sorted(done), keys[1:]) == (sorted(["reserve", *undone]), keys[:1])


@pytest.mark.parametrize("then", ["fails", "waits", "retries"])
async def test_a_step_that_raised_is_not_run_again_to_be_undone(t, shop, done, then):
    async def decline() -> str:
        done.append("declined")
        raise ValueError

    @t.runtime.task(context=True, backoff=lambda *_: 60)
    async def flow(ctx: Context) -> None:
        undoable = ctx.using(undo=shop.undo.call, max_attempts=2 if then == "retries" else None)
        with contextlib.suppress(*[ValueError] * (then == "waits")):
            await undoable.step("charge", decline)
        await ctx.wait("never")

    handle = await flow.enqueue()
    await t.drain(raise_errors=False)
    await handle.cancel()
    await t.drain()
    assert (done, await t.runtime.jobs.count(undo_of=handle.id)) == (["declined"], 0)


async def test_a_continue_waits_to_undo_the_child_that_it_left_behind(t, shop, done):
    book = t.runtime.task(shop.do, name="book")

    @t.runtime.task(context=True)
    async def flow(ctx: Context, again: bool = False) -> None:
        if again:
            done.append("next")
            return
        late = ctx.using(undo=shop.undo.call).run("hotel", book.using(delay=60).call("hotel"))
        loser = asyncio.create_task(late)
        await ctx.sleep("patience", 10)
        loser.cancel()
        await asyncio.wait([loser])
        raise Continue(flow.call(True))

    handle = await flow.enqueue()
    for _ in range(5):  # a wake-up that meets a lock is put off, so time must go on
        await t.drain()
        await t.advance(30)
    assert (done, (await handle.job()).generation) == (["hotel", "-hotel", "next"], 1)


async def test_a_restart_cannot_overtake_the_undos_of_a_child(t, trip, done):
    handle, child = await trip(False)
    with pytest.raises(JobStateError, match=f"job {child.id} below it has a step to undo"):
        await t.runtime.jobs.retry(handle.id, restart=True)
    await handle.cancel()
    await t.drain()
    await t.runtime.jobs.retry(handle.id, restart=True)
    await t.drain()
    assert done == ["fee", "hotel deposit", "-hotel deposit", "-fee", "fee", "hotel deposit"]


KILLED = """
    import signal

    def charge(key: str) -> str:
        os.write(1, f"{key}\\n".encode())
        os.kill(os.getpid(), signal.SIGKILL)

    runtime = Runtime(os.environ["QUEUE_RUNTIME_URL"])

    @runtime.task(context=True, name="fulfil")
    def fulfil(ctx) -> None:
        undoable = ctx.using(undo=lambda payment: Call("undo", {"what": payment}))
        undoable.step_sync("charge", charge, ctx.idempotency_key("charge"))

    asyncio.run(runtime.work(lease=1))
"""


@pytest.mark.parametrize("end", ["cancel", "last attempt"])
async def test_a_kill_between_an_effect_and_its_record_is_undone(
    runtime, live, done, processes, end
):
    @runtime.task(context=True, name="fulfil", max_attempts=2 if end == "cancel" else 1)
    def fulfil(ctx: Context) -> None:
        ctx.using(undo=live.undo.call).step_sync("charge", live.do, ctx.idempotency_key("charge"))

    handle = await fulfil.enqueue()
    key = await line_from(await processes.script(KILLED))
    if end == "cancel":
        await handle.cancel()
    async with runtime.worker(lease=1, poll_interval=0.1):
        await eventually(lambda: done == [key, f"-{key}"])
    assert (await handle.job()).state == ("cancelled" if end == "cancel" else "discarded")
