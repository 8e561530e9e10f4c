"""`ctx.complete`: a handler's writes and its job's completion commit together."""

import asyncio
from contextlib import closing

import pytest

from queue_runtime import ClaimLost, Context, InvalidInput, JobCancelled, Unique
from tests.support.transactions import application, django_connection
from tests.support.waiting import eventually, reaches, soon

INSERT = "INSERT INTO orders VALUES (1)"


@pytest.fixture
def orders(db, runtime):
    db.sql("CREATE TABLE orders (id integer)")
    return lambda: len(db.sql("SELECT * FROM orders"))


@pytest.mark.parametrize(
    ("db", "kind"),
    [
        *(("sqlite", kind) for kind in ("aiosqlite", "sqlalchemy-aiosqlite-session")),
        *(("postgres", k) for k in ("asyncpg", "psycopg_async", "sqlalchemy-asyncpg-session")),
    ],
    indirect=["db"],
)
async def test_a_committed_completion_stands_whatever_the_handler_then_does(
    db, runtime, orders, kind
):
    @runtime.task(context=True)
    async def work(ctx: Context) -> int:
        async with application(db, kind) as app:
            await ctx.complete(7, tx=app.tx)
            await app.execute(INSERT)
            assert (await runtime.jobs.get(ctx.job.id)).state == "running"
            await app.commit()
        raise RuntimeError("too late to matter")

    handle = await work.enqueue()
    await soon(runtime.work(until_idle=True))
    job = await handle.job()
    assert (job.state, job.result, job.attempt, job.errors, orders()) == ("completed", 7, 1, [], 1)


@pytest.mark.parametrize("django", [False, True])
async def test_a_plain_handler_completes_without_await(db, runtime, orders, django):
    @runtime.task(context=True, max_attempts=1)
    def work(ctx: Context) -> str:
        with closing(django_connection(db) if django else db.connect()) as connection:
            if django:
                connection.set_autocommit(False)
            connection.cursor().execute(INSERT)
            ctx.complete("in the transaction", tx=connection)
            connection.commit()
        return "returned"

    async with runtime.worker():
        assert await soon((await work.enqueue()).result()) == "in the transaction"
    assert orders() == 1


async def test_after_a_rollback_the_handlers_own_outcome_stands(db, runtime, orders):
    @runtime.task(context=True, max_attempts=1)
    async def work(ctx: Context, fail: bool) -> str:
        async with application(db) as app:
            await app.execute(INSERT)
            await ctx.complete("rolled back", tx=app.tx)
            await app.rollback()
        if fail:
            raise RuntimeError("its own error")
        return "its own result"

    returns, raises = await work.enqueue(False), await work.enqueue(True)
    await soon(runtime.work(until_idle=True))
    assert await returns.result() == "its own result"
    assert "its own error" in (await reaches(raises, "discarded")).errors[0].message
    assert orders() == 0


@pytest.mark.parametrize(
    ("interference", "error", "state"),
    [
        ("cancel_requested = 1", JobCancelled, "cancelled"),
        (
            "token = token + 1, state = 'scheduled', worker = NULL, run_at = 9e15",
            ClaimLost,
            "scheduled",
        ),
    ],
)
async def test_a_cancel_or_a_lost_claim_raises_so_that_the_writes_roll_back(
    db, runtime, orders, interference, error, state
):
    raised = []

    # A thread, since the worker would cancel a coroutine before it could try to complete.
    @runtime.task(context=True)
    def work(ctx: Context) -> None:
        db.sql(f"UPDATE queue_runtime_jobs SET {interference}")
        try:
            with closing(db.connect()) as connection, connection:
                connection.execute(INSERT)
                ctx.complete(tx=connection)
        except Exception as refusal:
            raised.append(type(refusal))
            raise

    handle = await work.enqueue()
    await soon(runtime.work(until_idle=True))
    assert (raised, (await handle.job()).state, orders()) == ([error], state, 0)


async def test_a_result_of_the_wrong_type_is_refused_before_anything_is_written(db, t):
    @t.runtime.task(context=True)
    async def work(ctx: Context) -> int:
        async with application(db) as app:
            with pytest.raises(InvalidInput, match="result of 'work'"):
                await ctx.complete("seven", tx=app.tx)
            await app.commit()
        return 7

    handle = await work.enqueue()
    await t.drain()
    assert await handle.result() == 7


async def test_completing_frees_the_key_the_group_and_the_parent(db, t):
    ran = []

    @t.runtime.task(context=True)
    async def work(ctx: Context, name: str) -> None:
        ran.append(name)
        async with application(db) as app:
            await ctx.complete(tx=app.tx)
            await app.commit()

    grouped = work.using(group="g")
    await grouped.using(unique=Unique()).enqueue("first")
    await t.runtime.enqueue(work.call("parent").with_children(grouped.call("second")))
    await t.drain(repair=False)
    assert ran == ["first", "second", "parent"]
    assert (await work.using(unique=Unique()).enqueue("first")).outcome == "inserted"


async def test_a_handler_that_has_completed_is_not_stopped_and_emits_one_event(db, runtime):
    ended = asyncio.Event()

    @runtime.task(context=True, keep=0)
    async def work(ctx: Context) -> None:
        async with application(db) as app:
            await ctx.complete(tx=app.tx)
            await app.commit()
        await asyncio.sleep(0.2)  # ten polls, each of which finds that the claim has gone
        ended.set()

    async with runtime.worker(poll_interval=0.02), runtime.events() as events:
        await work.enqueue()
        seen = [(await soon(anext(aiter(events)))).type.name for _ in range(2)]
    assert (seen, ended.is_set()) == (["JOB_STARTED", "JOB_COMPLETED"], True)


@pytest.mark.parametrize("handler_returns", [False, True])
async def test_a_completion_held_open_on_postgres_lets_other_jobs_renew_and_settle(
    postgres, handler_returns
):
    holding, release = asyncio.Event(), asyncio.Event()
    async with postgres.runtime() as runtime, application(postgres) as app:

        @runtime.task(context=True)
        async def holder(ctx: Context) -> str:
            await ctx.complete("held", tx=app.tx)
            holding.set()
            if not handler_returns:
                await release.wait()
            return "returned"

        @runtime.task(context=True)
        async def other(ctx: Context, slow: bool = False) -> None:
            await ctx.progress(1)
            if slow:
                await release.wait()

        async with runtime.worker(lease=0.5, poll_interval=0.05):
            slow, held = await other.enqueue(slow=True), await holder.enqueue()
            await soon(holding.wait())
            started = (await reaches(slow, "running")).attempted_at

            async def renewed_past_a_whole_lease():
                workers = await runtime.workers.list()
                return workers and (workers[0].seen_at - started).total_seconds() > 0.5

            await eventually(renewed_past_a_whole_lease)
            for quick in await runtime.enqueue_many([other.call()] * 3):
                await soon(quick.result())
            await app.commit()
            release.set()
            assert await soon(held.result()) == "held"
            await reaches(slow, "completed", attempt=1)


async def test_a_completion_held_open_on_sqlite_delays_other_outcomes_and_loses_none(sqlite):
    running, holding = asyncio.Event(), asyncio.Event()
    async with sqlite.runtime() as runtime:

        @runtime.task(context=True)
        async def holder(ctx: Context) -> None:
            await running.wait()
            async with application(sqlite) as app:
                await ctx.complete(tx=app.tx)
                holding.set()
                await asyncio.sleep(0.7)  # past the lease
                await app.commit()

        @runtime.task
        async def other() -> None:
            running.set()
            await holding.wait()

        async with runtime.worker(lease=0.5, poll_interval=0.05):
            for handle in await runtime.enqueue_many([holder.call(), other.call()]):
                await reaches(handle, "completed", attempt=1, errors=[])


@pytest.mark.parametrize(
    ("db", "kind", "options"),
    [
        ("sqlite", "aiosqlite", {"isolation_level": None}),
        ("postgres", "psycopg_async", {"autocommit": True}),
    ],
    indirect=["db"],
)
async def test_a_connection_with_no_transaction_open_is_refused(db, runtime, kind, options):
    @runtime.task(context=True, max_attempts=1)
    async def work(ctx: Context) -> None:
        async with application(db, kind, **options) as app:
            await ctx.complete(tx=app.tx)

    handle = await work.enqueue()
    await soon(runtime.work(until_idle=True))
    job = await handle.job()
    assert job.state == "discarded"
    assert "no transaction open" in job.errors[0].message
