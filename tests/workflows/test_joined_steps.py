"""A plain step that leaves writes uncommitted is stored in their transaction."""

import asyncio
import contextlib
import sqlite3
from types import SimpleNamespace

import pytest

from queue_runtime import Constant, Context, Depends
from tests.support.transactions import KINDS, application
from tests.support.waiting import soon


@pytest.fixture
def ledger(db, t):
    db.sql("CREATE TABLE ledger (entry text)")
    return lambda: [entry for (entry,) in db.sql("SELECT entry FROM ledger")]


def entering(db, app, entry):
    table = "ledger" if db.name == "sqlite" else f'"{db.schema}".ledger'
    return lambda *_: app.execute(f"INSERT INTO {table} VALUES ('{entry}')")


@pytest.mark.parametrize(
    ("db", "kind"),
    [(name, kind) for name, kinds in KINDS.items() for kind in kinds if kind != "django"],
    indirect=["db"],
)
async def test_the_writes_to_an_argument_happen_once(db, t, ledger, kind):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context):
        async with application(db, kind) as app:

            async def enter(tx):
                await entering(db, app, ctx.job.attempt)()

            await ctx.step("pay", enter, app.tx)
            await (app.rollback() if ctx.job.attempt == 1 else app.commit())
        assert ctx.job.attempt == 3

    handle = await pay.enqueue()
    await soon(t.drain(raise_errors=False))
    assert ((await handle.job()).state, ledger()) == ("completed", ["2"])


class Books:
    def __init__(self, unit_of_work, db, entry):
        self.unit_of_work, self.where = unit_of_work, [db, entry]

    async def enter(self):
        db, entry = self.where
        await entering(db, self.unit_of_work.app, entry)()

    async def look(self):
        pass


@pytest.mark.parametrize(
    "how",
    ["argument", "method", "closure", "default", "keyword", "dict", "list", "beside another"],
)
async def test_the_writes_to_a_connection_in_a_wrapper_happen_once(db, t, ledger, how):
    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context):
        async with application(db) as app:
            books = Books(SimpleNamespace(app=app), db, ctx.job.attempt)
            if how == "beside another":
                await asyncio.gather(ctx.step("pay", books.enter), ctx.step("look", books.look))
            else:
                call = {
                    "argument": (Books.enter, books),
                    "method": (books.enter,),
                    "closure": (lambda: books.enter(),),
                    "default": (lambda books=books: books.enter(),),
                    "keyword": (lambda act: act(), lambda *, books=books: books.enter()),
                    "dict": (lambda given: given["books"].enter(), {"books": books}),
                    "list": (lambda given: given[0].enter(), [books]),
                }
                await ctx.step("pay", *call[how])
            await (app.rollback() if ctx.job.attempt == 1 else app.commit())
        assert ctx.job.attempt == 3

    handle = await pay.enqueue()
    await soon(t.drain(raise_errors=False))
    assert ((await handle.job()).state, ledger()) == ("completed", ["2"])


@pytest.mark.parametrize(
    ("db", "kind"),
    [
        ("sqlite", "sqlite3"),
        ("sqlite", "sqlalchemy-aiosqlite-session"),
        ("postgres", "psycopg_async"),
        ("postgres", "sqlalchemy-asyncpg-connection"),
    ],
    indirect=["db"],
)
async def test_the_writes_in_a_block_happen_once_however_the_step_gets_there(db, t, ledger, kind):
    async def enter(entry):
        await entering(db, shared["app"], entry)()

    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context):
        async with application(db, kind) as shared["app"], contextlib.AsyncExitStack() as stack:
            tx = shared["app"].tx
            if kind == "sqlite3":
                stack.enter_context(tx)
            else:
                await stack.enter_async_context(
                    tx.begin() if "sqlalchemy" in kind else tx.transaction()
                )
            await ctx.step("pay", enter, ctx.job.attempt)
            assert ctx.job.attempt > 1

    shared, handle = {}, await pay.enqueue()
    await soon(t.drain(raise_errors=False))
    assert ((await handle.job()).state, ledger()) == ("completed", ["2"])


async def test_a_transaction_in_what_all_jobs_share_is_not_taken_for_the_steps(t, tmp_path):
    class Cache:
        def __init__(self):
            self.connection = sqlite3.connect(tmp_path / "cache.db")
            self.connection.execute("CREATE TABLE cache (n)")

        async def put(self):
            self.connection.execute("INSERT INTO cache VALUES (1)")

    @t.runtime.task(context=True)
    async def pay(ctx: Context):
        await ctx.step("put", ctx.deps.put)

    handle, cache = await pay.enqueue(), Cache()
    with contextlib.closing(cache.connection):
        await t.runtime.work(until_idle=True, deps=cache)
    assert (await handle.job()).state == "completed"


async def test_with_a_providers_session_only_a_step_that_wrote_is_rolled_back(db, t, ledger, done):
    async def application_of_job():
        async with application(db) as app:
            yield app
            await app.commit()

    async def session(app=Depends(application_of_job)):
        return app.tx

    @t.runtime.task(context=True, backoff=Constant(0))
    async def pay(ctx: Context, app=Depends(application_of_job), _=Depends(session)):
        await ctx.step("before", done.append, "before")
        await ctx.step("book", entering(db, app, "book"))
        await ctx.step("after", done.append, "after")
        assert done.count("end") or done.append("end")
        await ctx.sleep("nap", 1)

    handle = await pay.enqueue()
    for _ in range(2):
        await soon(t.drain(raise_errors=False))
        await t.advance(1)
    again = ["after"] if db.name == "sqlite" else []  # there the handler has the write lock
    assert (await handle.job()).state == "completed"
    assert (ledger(), done) == (["book"], ["before", "after", "end", *again])


async def test_a_failed_try_is_not_committed_by_its_provider(db, t, ledger, done):
    async def session():
        async with application(db) as app:
            done.append(app)
            yield app.tx
            await app.commit()

    @t.runtime.task(context=True, max_attempts=1)
    async def pay(ctx: Context, tx=Depends(session)):
        async def book(tx):
            await entering(db, done[-1], len(done))()
            assert len(done) == 2

        await ctx.using(max_attempts=2, backoff=Constant(0)).step("book", book, tx)

    await pay.enqueue()
    await soon(t.drain())
    assert ledger() == ["2"]


async def test_writes_left_in_another_database_fail_with_the_cause(t, tmp_path):
    @t.runtime.task(context=True)
    async def pay(ctx: Context):
        async def write(connection):
            connection.execute("INSERT INTO elsewhere VALUES (1)")

        connection = sqlite3.connect(tmp_path / "other.db")
        try:
            connection.execute("CREATE TABLE elsewhere (n)")
            await ctx.step("write", write, connection)
        finally:
            connection.close()

    handle = await pay.enqueue()
    await t.drain()
    job = await handle.job()
    assert (job.state, await t.runtime.jobs.steps(job.id)) == ("discarded", [])
    assert "must share one database" in job.errors[0].message


async def test_a_sleep_that_would_roll_a_step_back_is_refused(db, t, ledger):
    @t.runtime.task(context=True)
    async def pay(ctx: Context):
        async with application(db) as app:
            await ctx.step("book", entering(db, app, "book"), app.tx)
            await ctx.sleep("nap", 1)
            await app.commit()

    handle = await pay.enqueue()
    await soon(t.drain())
    job = await handle.job()
    assert (job.state, ledger()) == ("discarded", [])
    assert "End the transaction before the sleep" in job.errors[0].message
