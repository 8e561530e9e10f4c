"""An `ask` always ends: with the reply, a refusal, a timeout, or word that the job has ended."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest

from queue_runtime import (
    Call,
    Context,
    Continue,
    Depends,
    InvalidInput,
    JobNotFound,
    JobStateError,
    Request,
    Unique,
)
from tests.support.transactions import application
from tests.support.waiting import eventually, soon


@dataclass
class Money:
    amount: Decimal


@pytest.fixture(params=["async", "sync"])
def account(runtime, request):
    """It replies two requests in each generation, so one of them is replayed."""

    async def account(ctx: Context, user: int, total: int = 0) -> None:
        for n in range(2):
            request = await ctx.wait(f"add {n}", Request[int], signal="add")
            if request.value < 0:
                await request.reject("it must not be negative")
            else:
                await request.reply(Money(Decimal(total := total + request.value)))
        raise Continue(task.call(user, total))

    def account_sync(ctx: Context, user: int, total: int = 0) -> None:
        for n in range(2):
            request = ctx.wait_sync(f"add {n}", Request[int], signal="add")
            if request.value < 0:
                request.reject_sync("it must not be negative")
            else:
                request.reply_sync(Money(Decimal(total := total + request.value)))
        raise Continue(task.call(user, total))

    handler = account if request.param == "async" else account_sync
    task = runtime.task(context=True, unique=Unique(by=["user"]))(handler)
    return task


async def test_each_asker_is_given_its_own_typed_reply_or_refusal(runtime, account):
    flow = account.by_key(user=7)
    with pytest.raises(JobNotFound):
        await flow.ask("add", 1)
    async with runtime.worker():
        assert await flow.ask("add", 5, Money, start=account.call(7)) == Money(Decimal(5))
        handle = await flow.handle()
        with pytest.raises(InvalidInput, match="rejected 'add': it must not be negative"):
            await handle.ask("add", -1)
        with pytest.raises(InvalidInput, match=r"set 'add' aside.*Expected `int`"):
            await handle.ask("add", "one")
        await handle.signal("add", 5)
        assert await asyncio.to_thread(handle.ask_sync, "add", 0) == {"amount": 10}
        totals = await asyncio.gather(*(flow.ask("add", 1, Money) for _ in range(7)))
    assert sorted(total.amount for total in totals) == list(range(11, 18))


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        ("return", "is completed"),
        ("raise", "is discarded"),
        ("continue", "has continued"),
        ("be cancelled", "is cancelled"),
        ("be deleted", "is gone"),
    ],
)
async def test_it_hears_that_no_reply_will_come(runtime, then, cause):
    @runtime.task(context=True, max_attempts=1)
    async def flow(ctx: Context) -> None:
        await ctx.wait("other" if then.startswith("be") else "status", Request[None])
        if then != "return":
            raise Continue(flow.call()) if then == "continue" else ValueError

    handle = await flow.enqueue()
    asking = asyncio.create_task(handle.ask("status", timeout=None))
    await eventually(lambda: runtime.jobs.signals(handle.id))
    assert "Requests that it has yet to read: 1" in str(await runtime.jobs.explain(handle.id))
    await runtime.work(until_idle=True)
    if then.startswith("be"):
        await (runtime.jobs.cancel if then == "be cancelled" else runtime.jobs.delete)(handle.id)
    with pytest.raises(JobStateError, match=cause):
        await soon(asking)


async def test_a_reply_outlasts_its_job_and_is_then_pruned(db, t):
    @t.runtime.task(context=True, keep=0)
    async def flow(ctx: Context) -> None:
        request = await ctx.wait("last words", Request)
        await request.reply("bye")
        with pytest.raises(InvalidInput, match="its reply already"):
            await request.reject("no")

    handle = await flow.enqueue()
    asking = asyncio.create_task(handle.ask("last words"))
    await eventually(lambda: t.runtime.jobs.signals(handle.id))
    await t.drain()
    assert await asking == "bye"
    await t.advance(3600)
    async with t.runtime.worker():
        await eventually(lambda: not db.sql("SELECT 1 FROM queue_runtime_replies"))


async def test_a_request_that_times_out_unread_is_withdrawn(runtime, account):
    handle = await account.enqueue(7)
    with pytest.raises(TimeoutError, match=r"did not reply to 'add' within 0 s.*no live worker"):
        await handle.ask("add", 100, timeout=0)
    async with runtime.worker():
        assert await handle.ask("add", 1, Money) == Money(Decimal(1))
    withdrawn, _ = await runtime.jobs.signals(handle.id)
    assert (withdrawn.is_request, withdrawn.error) == (True, "its asker stopped waiting")


async def test_a_request_that_its_job_leaves_unread_has_reply_by_the_next(runtime):
    @runtime.task(context=True, unique=Unique(by=[]))
    async def flow(ctx: Context, replies: bool) -> None:
        if replies:
            await (await ctx.wait("who", Request[None])).reply(ctx.job.id)

    first = await flow.enqueue(False)
    asking = asyncio.create_task(flow.by_key().ask("who", start=flow.call(True)))
    await eventually(lambda: runtime.jobs.signals(first.id))
    await runtime.work(until_idle=True)
    assert await asking == (await flow.by_key().job()).id != first.id


async def test_a_handler_can_reply_while_its_own_transaction_is_open(db, runtime):
    async def session():
        async with application(db) as app:
            yield app.tx
            await app.commit()

    @runtime.task(context=True, max_attempts=1)
    async def flow(ctx: Context, tx: object = Depends(session)) -> None:
        request = await ctx.wait("save", Request[int])
        await ctx.using(tx=tx).step("write", int)
        await request.reply(request.value)

    async with runtime.worker():
        assert await (await flow.enqueue()).ask("save", 3) == 3


async def test_a_handler_that_completes_its_own_job_takes_and_replies_once(db, runtime, done):
    """On SQLite nothing can be stored apart from the handler's open transaction."""

    @runtime.task(context=True, unique=Unique(), max_attempts=1)
    async def flow(ctx: Context) -> None:
        async with application(db) as app:
            await ctx.using(tx=app.tx).step("write", int)
            request = await ctx.wait("save", Request[int])
            done.append(request.value)
            await request.reply(request.value)
            await ctx.complete(tx=app.tx)
            await app.commit()

    async with runtime.worker() as worker:
        assert await flow.by_key().ask("save", 3, timeout=5, start=flow.call()) == 3
        await worker.wait(until_idle=True)
    assert done == [3]


async def test_askers_that_give_up_together_all_time_out(runtime):
    handle = await runtime.enqueue(Call("unserved"))
    asks = (handle.ask("status", timeout=n / 1000) for n in range(40))
    endings = await asyncio.gather(*asks, return_exceptions=True)
    assert [ending for ending in endings if not isinstance(ending, TimeoutError)] == []
