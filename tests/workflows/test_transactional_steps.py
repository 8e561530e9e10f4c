"""A step's record commits with the application's writes."""

import asyncio
from contextlib import suppress

import pytest

from queue_runtime import (
    ClaimLost,
    Constant,
    Context,
    Depends,
    InvalidInput,
    SignalTimeout,
    StepFailed,
)
from tests.support.transactions import KINDS, application
from tests.support.waiting import reaches, soon


@pytest.fixture
def ledger(db, t):
    db.sql("CREATE TABLE ledger (entry text)")
    return lambda: [entry for (entry,) in db.sql("SELECT entry FROM ledger")]


def entering(db, app, entry):
    table = "ledger" if db.name == "sqlite" else f'"{db.schema}".ledger'
    return lambda: app.execute(f"INSERT INTO {table} VALUES ('{entry}')")


@pytest.mark.parametrize("kind", [0, 1, -1])
async def test_the_writes_happen_once_wherever_the_attempt_fails(db, t, ledger, kind):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context):
        async with application(db, KINDS[db.name][kind]) as app:
            await ctx.using(tx=app.tx).step("pay", entering(db, app, ctx.job.attempt))
            await (app.rollback() if ctx.job.attempt == 1 else app.commit())
        assert ctx.job.attempt == 3

    handle = await pay.enqueue()
    await t.drain(raise_errors=False)
    assert ((await handle.job()).state, ledger()) == ("completed", ["2"])


async def test_a_failed_try_is_rolled_back_before_the_next(db, t, ledger, done):
    @t.runtime.task(context=True, max_attempts=1)
    async def pay(ctx: Context):
        async def enter():
            done.append(len(done))
            await entering(db, app, len(done))()
            assert len(done) == 3

        async with application(db) as app:
            await ctx.using(tx=app.tx, max_attempts=3, backoff=Constant(0)).step("pay", enter)
            await app.commit()

    await pay.enqueue()
    await t.drain()
    assert ledger() == ["3"]


async def test_a_failure_before_it_commits_with_it(db, t, ledger, done):
    async def card():
        done.append("card")
        raise KeyError

    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context):
        with pytest.raises(StepFailed):
            await ctx.using(max_attempts=1).step("card", card)
        async with application(db) as app:
            await entering(db, app, "takes the lock")()
            await ctx.using(tx=app.tx).step("invoice", entering(db, app, "invoice"))
            await (app.rollback() if ctx.job.attempt == 1 else app.commit())
        assert ctx.job.attempt == 2

    await pay.enqueue()
    await t.drain(raise_errors=False)
    assert (done, ledger().count("invoice")) == (["card"], 1)


async def test_a_stale_worker_commits_nothing(db, t, ledger, done):
    @t.runtime.task(context=True)
    async def pay(ctx: Context):
        db.sql("UPDATE queue_runtime_jobs SET token = token + 1, worker = 'another'")
        async with application(db) as app:
            with pytest.raises(ClaimLost):
                await ctx.using(tx=app.tx).step("pay", entering(db, app, "pay"))
            done.append("refused")

    handle = await pay.enqueue()
    async with t.runtime.worker(poll_interval=600) as worker:
        await soon(worker.wait(until_idle=True))
    assert (done, ledger(), await t.runtime.jobs.steps(handle.id)) == (["refused"], [], [])


async def test_of_two_attempts_with_open_transactions_one_commits(postgres):
    """The first is given up between its step and its commit, and commits during the second."""
    db, second_is_in = postgres, asyncio.Event()
    async with db.runtime() as runtime, application(db) as first:
        db.sql("CREATE TABLE ledger (entry text)")

        @runtime.task(context=True, backoff=Constant(0), max_attempts=2)
        async def pay(ctx: Context):
            if ctx.job.attempt == 1:
                await ctx.using(tx=first.tx).step("pay", entering(db, first, "first"))
                raise ConnectionError

            async def enter():
                await entering(db, app, "second")()
                second_is_in.set()

            async with application(db) as app:
                await ctx.using(tx=app.tx).step("pay", enter)
                await app.commit()

        async with runtime.worker():
            handle = await pay.enqueue()
            await soon(second_is_in.wait())
            await first.commit()
            await reaches(handle, "completed")
        assert db.sql("SELECT entry FROM ledger") == [("first",)]


async def test_a_connection_with_no_transaction_is_refused_before_the_step_runs(db, t, done):
    kind, options = ("sqlite3", {"isolation_level": None})
    if db.name == "postgres":
        kind, options = "psycopg_async", {"autocommit": True}

    @t.runtime.task(context=True)
    async def pay(ctx: Context):
        async with application(db, kind, **options) as app:
            await ctx.using(tx=app.tx).step("pay", done.append, "pay")

    await pay.enqueue()
    with pytest.raises(InvalidInput, match="no transaction open"):
        await t.drain()
    assert done == []


@pytest.mark.parametrize("pause", ["signal", "timeout", "sleep"])
async def test_a_wait_that_is_already_over_follows_a_step_in_a_provided_transaction(db, t, pause):
    async def session():
        async with application(db) as app:
            yield app.tx
            await app.commit()

    @t.runtime.task(context=True, max_attempts=1)
    async def pay(ctx: Context, tx=Depends(session)):
        await ctx.using(tx=tx).step("pay", int)
        with suppress(SignalTimeout):
            await (ctx.sleep("rest", 0) if pause == "sleep" else ctx.wait(pause, timeout=0))

    handle = await pay.enqueue()
    await handle.signal("signal")
    await soon(t.drain())
    assert (await handle.job()).state == "completed"
    steps = await t.runtime.jobs.steps(handle.id)
    assert steps[-1].state == ("timed_out" if pause == "timeout" else "completed")


async def test_a_handler_that_hides_sqlites_lock_fails_and_stalls_nobody_for_long(sqlite):
    runtime = sqlite.runtime(timeout=0.2)
    sqlite.sql("CREATE TABLE ledger (entry text)")

    async def wrapped_session():
        async with application(sqlite) as app:
            yield app

    @runtime.task(context=True, max_attempts=1)
    async def pay(ctx: Context, app=Depends(wrapped_session)):
        hidden = [entering(sqlite, app, "pay")]
        await ctx.step("pay", lambda: hidden[0]())

    async with runtime:
        handle = await pay.enqueue()
        await soon(runtime.work(until_idle=True))
        assert "commit that first" in (await handle.job()).errors[-1].message
    assert sqlite.sql("SELECT * FROM ledger") == []
