"""Steps that run side by side, in one of the application's transactions or in several."""

import asyncio
from contextlib import closing

import pytest

from queue_runtime import Constant, Context
from tests.support.transactions import application
from tests.support.waiting import soon

SQLALCHEMY = {"sqlite": "sqlalchemy-aiosqlite", "postgres": "sqlalchemy-asyncpg"}


@pytest.fixture
def ledger(db, t):
    db.sql("CREATE TABLE ledger (entry text)")
    return lambda: sorted(entry for (entry,) in db.sql("SELECT entry FROM ledger"))


async def enter(app, entry):
    await app.execute(f"INSERT INTO ledger VALUES ('{entry}')")


async def outcome_of(t, flow):
    """Each flow is replayed once, which shows whether its steps were stored."""

    @t.runtime.task(context=True, backoff=Constant(0), max_attempts=2)
    async def pay(ctx: Context):
        await flow(ctx)
        assert ctx.job.attempt == 2, "once more"

    handle = await pay.enqueue()
    await soon(t.drain(raise_errors=False))
    job = await handle.job()
    return job.state, [error.message.partition("\n")[0] for error in job.errors]


REPLAYED = ("completed", ["AssertionError: once more"])


@pytest.mark.parametrize("with_tx", [False, True])
async def test_branches_with_a_transaction_each_take_turns_on_one_row(db, t, ledger, done, with_tx):
    db.sql("INSERT INTO ledger VALUES ('row')")

    async def debit(app):
        await app.execute("UPDATE ledger SET entry = entry || '.' WHERE entry LIKE 'row%'")

    async def branch(ctx, n):
        async with application(db) as app:
            step = ctx.using(tx=app.tx).step if with_tx else ctx.step
            await step(f"debit {n}", debit, app)
            await ctx.step(f"mail {n}", done.append, n)
            await step(f"enter {n}", enter, app, n)
            await app.commit()

    async def flow(ctx):
        await asyncio.gather(*(branch(ctx, n) for n in range(3)))

    assert await outcome_of(t, flow) == REPLAYED
    assert (ledger(), sorted(done)) == (["0", "1", "2", "row..."], [0, 1, 2])


@pytest.mark.parametrize("with_tx", [False, True])
@pytest.mark.parametrize("form", ["session", "scoped", "connection"])
async def test_steps_take_turns_in_a_transaction_that_has_run_nothing_yet(
    db, t, ledger, form, with_tx
):
    running = set()

    async def enter_alone(app, n):
        running.add(n)
        await enter(app, n)
        assert running == {n}
        running.remove(n)

    async def flow(ctx):
        async with application(db, f"{SQLALCHEMY[db.name]}-{form}") as app, app.tx.begin():
            step = ctx.using(tx=app.tx).step if with_tx else ctx.step
            await asyncio.gather(*(step(f"enter {n}", enter_alone, app, n) for n in range(3)))

    assert await outcome_of(t, flow) == REPLAYED
    assert ledger() == ["0", "1", "2"]


async def in_task_group(*coroutines):
    async with asyncio.TaskGroup() as group:
        for coroutine in coroutines:
            group.create_task(coroutine)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("kind", ["sqlite3", "aiosqlite", "sqlalchemy-aiosqlite-session"])
@pytest.mark.parametrize("together", [asyncio.gather, in_task_group])
@pytest.mark.parametrize("mail_ends", ["at once", "under the lock"])
@pytest.mark.parametrize("has_undo", [False, True])
async def test_steps_that_write_nothing_do_not_wait_for_their_handlers_lock(
    db, t, ledger, done, kind, together, mail_ends, has_undo
):
    has_entered = asyncio.Event()

    @t.runtime.task
    async def take_back(n: int):
        pass

    async def write(app):
        await enter(app, "paid")
        has_entered.set()

    async def mail(n):
        if mail_ends == "under the lock":
            await has_entered.wait()
        done.append(n)
        return n

    async def mail_twice(ctx):
        step = ctx.using(undo=take_back.call).step if has_undo else ctx.step
        await step("mail 1", mail, 1)
        await step("mail 2", mail, 2)

    async def flow(ctx):
        async with application(db, kind) as app:
            await together(mail_twice(ctx), ctx.step("write", write, app))
            await app.commit()

    assert await outcome_of(t, flow) == REPLAYED
    assert (ledger(), done) == (["paid"], [1, 2])


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_branch_goes_on_only_once_stored_if_the_lock_is_another_branchs(db, t, ledger):
    has_entered, seen = asyncio.Event(), []

    async def hold(app):
        await enter(app, "paid")
        has_entered.set()
        await asyncio.sleep(0.1)  # long enough for the other branch to ask whose the lock is

    async def look():
        with closing(db.connect()) as connection:
            seen.extend(connection.execute("SELECT name FROM queue_runtime_steps ORDER BY name"))

    async def holder(ctx):
        async with application(db) as app:
            await ctx.step("hold", hold, app)
            await app.commit()

    async def other(ctx):
        await ctx.step("decide", has_entered.wait)
        await ctx.step("look", look)

    assert await outcome_of(t, lambda ctx: asyncio.gather(holder(ctx), other(ctx))) == REPLAYED
    assert seen == [("decide",), ("hold",)]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_connection_that_waits_for_the_lock_is_asked_without_stopping_all(db, t, ledger):
    """From some version between 3.40 and 3.54, `in_transaction` waits for a running statement."""
    loop = asyncio.get_running_loop()

    @t.runtime.task(context=True, max_attempts=1)
    async def pay(ctx: Context):
        with closing(db.connect()) as other:
            async with application(db) as app:
                other.execute("BEGIN IMMEDIATE")
                waiting = asyncio.create_task(enter(app, "first"))
                await asyncio.sleep(0.02)  # for its thread to begin waiting
                loop.call_later(0.05, other.commit)
                await asyncio.gather(ctx.step("second", enter, app, "second"), waiting)
                await app.commit()

    await pay.enqueue()
    await soon(t.drain())
    assert ledger() == ["first", "second"]


async def test_a_replay_stops_if_the_handler_went_on_from_a_step_that_it_rolled_back(db, t, ledger):
    """Running the step again could commit it, beside what was done in its place."""

    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context):
        for entry in ("card", "invoice"):
            async with application(db) as app:
                await ctx.step(entry, enter, app, entry)
                await (app.rollback() if (entry, ctx.job.attempt) == ("card", 1) else app.commit())
        assert ctx.job.attempt == 2

    handle = await pay.enqueue()
    await soon(t.drain(raise_errors=False))
    assert "rolls a step back" in str(await t.runtime.jobs.explain(handle.id))
    assert ledger() == ["invoice"]
