"""Steps that run side by side, in one of the application's transactions or in several."""

import asyncio
from contextlib import asynccontextmanager, closing, suppress

import pytest
from sqlalchemy import text
from sqlalchemy.ext.asyncio import async_sessionmaker

from queue_runtime import Constant, Context
from tests.support.transactions import application, sqlalchemy_engine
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


ASYNC_KINDS = {
    "sqlite": ["aiosqlite", "sqlalchemy-aiosqlite-session"],
    "postgres": ["asyncpg", "sqlalchemy-asyncpg-session"],
}


async def as_tasks(first, second):
    """Like `gather`, it leaves the second running if the first fails."""
    task = asyncio.ensure_future(second)
    await first
    await task


@pytest.mark.parametrize("kind", [0, 1])
@pytest.mark.parametrize("with_tx", [False, True])
@pytest.mark.parametrize(
    ("together", "ends_by"),
    [(asyncio.gather, "its block"), (asyncio.gather, "hand"), (as_tasks, "its block")],
)
@pytest.mark.parametrize("fails_in", ["a step", "plain code"])
async def test_a_step_is_not_stored_if_an_error_beside_it_rolled_its_writes_back(
    db, t, ledger, kind, with_tx, together, ends_by, fails_in
):
    has_entered, has_rolled_back = asyncio.Event(), asyncio.Event()

    async def write(app, is_slow):
        await enter(app, "paid")
        has_entered.set()
        if is_slow:
            await has_rolled_back.wait()

    async def mail(fails):
        await has_entered.wait()
        if fails:
            raise ConnectionError("no mail")

    async def book(ctx, app):
        is_first = ctx.job.attempt == 1
        if ends_by == "hand":
            await enter(app, "begun")
        step = ctx.using(tx=app.tx).step if with_tx else ctx.step
        mailing = ctx.step("mail", mail, is_first) if fails_in == "a step" else mail(is_first)
        await together(mailing, step("write", write, app, is_first))
        await app.commit()

    @asynccontextmanager
    async def transaction():
        async with application(db, ASYNC_KINDS[db.name][kind]) as app:
            connection = app.tx
            try:
                yield app
            except ConnectionError:
                await getattr(connection, "rollback", app.rollback)()
                raise

    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context):
        opening = transaction()
        try:
            if ends_by == "its block":
                async with opening as app:
                    await book(ctx, app)
            else:
                app = await opening.__aenter__()
                try:
                    await book(ctx, app)
                except ConnectionError:
                    await app.rollback()
                    raise
                finally:
                    await opening.__aexit__(None, None, None)
        finally:
            has_rolled_back.set()

    handle = await pay.enqueue()
    await soon(t.drain(raise_errors=False))
    assert [error.message for error in (await handle.job()).errors] == ["ConnectionError: no mail"]
    assert ledger() == ["begun"] * (ends_by == "hand") + ["paid"]


@pytest.mark.parametrize("with_tx", [False, True])
@pytest.mark.parametrize("is_caught", ["nowhere", "inside", "outside"])
async def test_the_next_step_in_a_transaction_waits_to_see_if_a_failure_ends_it(
    db, t, ledger, done, with_tx, is_caught
):
    async def write(app, entry):
        done.append(entry)
        if done == ["a"]:
            raise ConnectionError("once")
        await enter(app, entry)

    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context):
        with suppress(*[ConnectionError] * (is_caught == "outside")):
            async with application(db, f"{SQLALCHEMY[db.name]}-session") as app, app.tx.begin():
                step = ctx.using(tx=app.tx).step if with_tx else ctx.step
                steps = (step(entry, write, app, entry) for entry in "ab")
                await asyncio.gather(*steps, return_exceptions=is_caught == "inside")
        await ctx.step("after", done.append, "after")
        await ctx.sleep("replay", 1)

    handle = await pay.enqueue()
    await soon(t.drain(raise_errors=False))
    await t.advance(1)
    await soon(t.drain())
    assert (await handle.job()).state == "completed"
    calls = {"nowhere": "aab", "inside": "ab", "outside": "a"}[is_caught]
    assert done == [*calls, "after"]
    assert ledger() == list(calls[1:])


@pytest.mark.parametrize("is_own", [False, True])
async def test_a_step_that_commits_by_itself_is_kept_although_another_failed(db, t, ledger, is_own):
    has_failed = asyncio.Event()

    async def write(app):
        await has_failed.wait()
        await enter(app, "paid")
        await app.commit()

    async def mail():
        if not has_failed.is_set():
            asyncio.get_running_loop().call_later(0.02, has_failed.set)
            raise ConnectionError("no mail")

    async def branch(ctx):
        async with application(db, f"{SQLALCHEMY[db.name]}-session") as app:
            await app.execute("SELECT 1")
            await ctx.step("write", write, app)

    async def flow(ctx):
        if is_own:
            await asyncio.gather(branch(ctx), ctx.step("mail", mail), return_exceptions=True)
            return
        async with application(db, f"{SQLALCHEMY[db.name]}-session") as app:
            await app.execute("SELECT 1")
            steps = ctx.step("write", write, app), ctx.step("mail", mail)
            await asyncio.gather(*steps, return_exceptions=True)

    assert await outcome_of(t, flow) == REPLAYED
    assert ledger() == ["paid"]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_step_does_not_wait_for_the_lock_of_a_branch_that_must_suspend(db, t, ledger, done):
    has_failed = asyncio.Event()

    async def write(app):
        await enter(app, "paid")
        if not has_failed.is_set():
            has_failed.set()
            raise ConnectionError("once")

    async def mail():
        await has_failed.wait()
        done.append("mail")

    async def book(ctx):
        async with application(db) as app:
            await ctx.using(max_attempts=2).step("write", write, app)
            await app.commit()

    async def flow(ctx):
        await asyncio.gather(book(ctx), ctx.step("mail", mail))

    assert await outcome_of(t, flow) == REPLAYED
    assert (ledger(), done) == (["paid"], ["mail"])


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_wait_that_ends_under_another_branchs_lock_does_not_hold_that_branch_up(
    db, t, ledger
):
    has_entered = asyncio.Event()

    async def write(app, entry):
        await enter(app, entry)
        has_entered.set()
        await asyncio.sleep(0.1)  # long enough for the other branch's sleep to end

    async def book(ctx):
        async with application(db) as app:
            await ctx.step("a", write, app, "a")
            await ctx.step("b", write, app, "b")
            await app.commit()

    async def rest(ctx):
        if ctx.job.attempt == 1:
            await has_entered.wait()
        await ctx.sleep("rest", 0)

    assert await outcome_of(t, lambda ctx: asyncio.gather(book(ctx), rest(ctx))) == REPLAYED
    assert ledger() == ["a", "b"]


async def test_a_step_that_has_written_can_await_its_progress(db, t, ledger):
    async def write(ctx, app):
        await enter(app, "paid")
        await ctx.progress(1, 2)

    async def flow(ctx):
        async with application(db) as app:
            await ctx.step("write", write, ctx, app)
            await app.commit()

    assert await outcome_of(t, flow) == REPLAYED
    assert [job.progress.done for job in await t.runtime.jobs.list()] == [1]


@pytest.mark.parametrize("writes_in", ["the step", "a later step"])
@pytest.mark.parametrize("fails_in", ["a step", "plain code"])
async def test_a_branch_writes_nothing_once_an_error_has_closed_its_session(
    db, t, ledger, done, writes_in, fails_in
):
    sessions = async_sessionmaker(sqlalchemy_engine(db, SQLALCHEMY[db.name].partition("-")[2]))
    has_begun, has_closed = asyncio.Event(), asyncio.Event()

    async def wait():
        has_begun.set()
        await has_closed.wait()
        await asyncio.sleep(0)

    async def write(session):
        await wait()
        done.append("write")
        await session.execute(text("INSERT INTO ledger VALUES ('paid')"))

    async def mail():
        await has_begun.wait()
        raise ConnectionError("no mail")

    async def book(ctx, session):
        if writes_in == "a later step":
            await ctx.step("wait", wait)
        await ctx.step("write", write, session)

    @t.runtime.task(context=True, max_attempts=1)
    async def pay(ctx: Context):
        with suppress(ConnectionError):
            async with sessions.begin() as session:
                booking = asyncio.create_task(book(ctx, session))
                await asyncio.gather(
                    booking, ctx.step("mail", mail) if "step" in fails_in else mail()
                )
        has_closed.set()
        with pytest.raises(RuntimeError, match="another branch ended the transaction"):
            await booking
        assert not session.in_transaction()

    await pay.enqueue()
    await soon(t.drain())
    assert (ledger(), done) == ([], [])
