"""The check before a deploy, and the flows that wait in a call which a deploy has removed."""

import asyncio
import contextlib
from typing import Annotated

import pytest

from queue_runtime import Context, Depends, InvalidInput, ProcessPool
from queue_runtime.testing import harness
from tests.support.waiting import reaches

TABLES = ("jobs", "steps", "signals", "nudges", "entries", "stream_items", "streams", "queues")


def dump(db):
    return [sorted(map(repr, db.sql(f"SELECT * FROM queue_runtime_{table}"))) for table in TABLES]


def price() -> int:
    return 5


def label() -> list[str]:
    return []


async def old(ctx: Context, order: int) -> None:
    await ctx.step("price", price)
    await ctx.step("tax", price)
    await ctx.wait("approval")
    await ctx.step("ship", price)


async def new_step_later(ctx: Context, order: int, gift: bool = False) -> None:
    await ctx.step("price", price)
    if await ctx.patched("audit"):
        await ctx.step("audit", pytest.fail)
    await ctx.wait("approval")
    await ctx.step("wrap", pytest.fail)


async def new_step_earlier(ctx: Context, order: int) -> None:
    await ctx.step("audit", pytest.fail)
    await old(ctx, order)


async def other_result(ctx: Context, order: int) -> None:
    await ctx.step("price", label)


async def other_kind(ctx: Context, order: int) -> None:
    await ctx.sleep("price", 1)


async def other_arguments(ctx: Context, number: int) -> None: ...


async def raises(ctx: Context, order: int) -> None:
    await ctx.step("price", price)
    raise KeyError("currency")


async def no_wait(ctx: Context, order: int) -> None:
    await ctx.step("price", price)
    await ctx.step("tax", price)


def straight_on(ctx: Context, order: int) -> str:
    ctx.step_sync("price", price)
    return f"shipped for {ctx.step_sync('ship', price)}"


def deployed(db, handler, **options):
    runtime = db.runtime()
    if handler:
        runtime.task(handler, name="order", context=True, **options)
    return runtime


@pytest.fixture
async def waiting(runtime):
    task = runtime.task(old, name="order", context=True)
    handles = await runtime.enqueue_many([task.call(1), task.call(2)])
    await runtime.work(until_idle=True)
    return handles


async def test_it_says_what_each_change_would_do_and_writes_nothing(db, waiting):
    before = dump(db)
    for handler, problem, words in [
        (old, None, "replays"),
        (new_step_later, None, "replays"),
        (new_step_earlier, "late", "step 'audit' late"),
        (other_result, "diverges", "no longer decodes"),
        (other_kind, "diverges", "is a sleep"),
        (other_arguments, "diverges", "arguments do not decode"),
        (raises, "fails", "KeyError: 'currency'"),
        (no_wait, "gone", "'approval'"),
        (straight_on, "late", "waits in 'approval' even if that call is gone"),
        (None, "fails", "no such task"),
    ]:
        first, second = await deployed(db, handler).jobs.check_replay()
        assert (first.id, first.problem, first.ok) == (waiting[0].id, problem, not problem), first
        assert words in first.message and first.message == second.message
    assert dump(db) == before


@pytest.mark.parametrize("blocks", [False, True])
async def test_what_the_handler_itself_writes_is_rolled_back(db, runtime, waiting, blocks):
    db.sql("CREATE TABLE notes (text text)")
    new, told = db.runtime(), []
    other = new.task(price)

    def session():
        with contextlib.closing(db.connect()) as connection:
            yield connection
            connection.commit()

    def blocking(ctx: Context, order: int, tx: Annotated[object, Depends(session)]) -> None:
        told.append(other.enqueue_sync().id)
        tx.execute("INSERT INTO notes VALUES ('seen')")
        other.using(tx=tx).enqueue_sync()
        ctx.step_sync("price", price)
        ctx.wait_sync("approval")

    async def awaiting(ctx: Context, order: int) -> None:
        told.append((await other.enqueue()).id)
        await new.jobs.signal(ctx.job.id, "approval")
        await new.jobs.cancel_many(kinds=["order"])
        await new.queues.pause("default")
        await ctx.update_metadata(seen=True)
        await ctx.emit("hello")
        await old(ctx, order)

    new.task(blocking if blocks else awaiting, name="order", context=True)
    before = dump(db)
    (report,) = await new.jobs.check_replay(ids=[waiting[0].id])
    assert report.ok and len(told) == 1, report
    assert (dump(db), db.sql("SELECT * FROM notes")) == (before, [])


async def test_no_code_runs_that_has_not_run_before(t, done):
    @t.runtime.task(context=True, backoff=lambda job, error: 60)
    async def flow(ctx: Context) -> None:
        done.append("top")
        await asyncio.gather(ctx.step("a", price), ctx.step("b", price))
        done.append("email")
        raise ConnectionError

    await flow.enqueue()
    await t.drain(raise_errors=False)
    await flow.enqueue()
    await t.runtime.task(price).enqueue()
    done.clear()
    assert [report.ok for report in await t.runtime.jobs.check_replay()] == [True, True]
    assert done == ["top"]


async def test_a_saved_flow_is_checked_and_goes_on_in_another_database(t, db):
    child = t.runtime.task(price)

    async def parent(ctx: Context) -> int:
        cents = await ctx.run("price", child.call())
        await ctx.step("charge", str, ctx.idempotency_key("charge"))
        return cents + await ctx.wait("approval", int)

    handle = await t.runtime.task(parent, name="order", context=True).enqueue()
    await t.drain()
    saved = await t.save_flow(handle)
    async with harness(deployed(db, other_kind)) as later:
        assert (await later.check_replay(saved)).problem == "diverges"
        assert await later.runtime.jobs.count() == 0
        with pytest.raises(InvalidInput, match="not a flow"):
            await later.check_replay("{}")
    assert (await t.check_replay(saved)).ok
    again = await t.load_flow(saved)
    await again.signal("approval", 2)
    await t.drain()
    assert await again.result(0) == 7


@pytest.mark.parametrize("in_process", [False, True])
async def test_a_removed_wait_holds_up_no_flow(db, waiting, in_process):
    new = deployed(db, straight_on, process=in_process)
    await new.work(until_idle=True, process_pool=ProcessPool(size=1))
    assert [(await handle.job()).result for handle in waiting] == ["shipped for 5"] * 2


async def test_a_flow_whose_wait_remains_is_not_woken(db, waiting):
    before = dump(db)
    await deployed(db, new_step_later).work(until_idle=True)
    assert dump(db) == before


async def test_nothing_is_woken_while_some_worker_has_other_code(db, runtime, waiting):
    async with runtime.worker() as older, deployed(db, no_wait).worker(poll_interval=0.02) as newer:
        await newer.wait(until_idle=True)
        assert [(await handle.job()).state for handle in waiting] == ["pending"] * 2
        await older.stop()
        await reaches(waiting[0], "completed")
