"""Background work over many rows takes few statements, in transactions that stay short."""

import re
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta

import pytest

from queue_runtime import Call, ConcurrencyLimit, Unique
from queue_runtime.operations.maintenance import timers
from queue_runtime.testing import harness
from tests.support.leases import abandon_all, next_event
from tests.support.statements import containing, record_transactions
from tests.support.transactions import application
from tests.support.waiting import eventually

START = datetime(2026, 3, 7, 12, tzinfo=UTC)


@pytest.fixture
def transactions(monkeypatch):
    return record_transactions(monkeypatch)


def declaring(db, prefix, count, seconds=0):
    runtime = db.runtime()
    for n in range(count):
        runtime.schedule(f"{prefix}{n}", Call(prefix, {"n": n}, unique=Unique()), every=60)
    return harness(runtime, db.url, now=START + timedelta(seconds=seconds))


async def counted(t, count, **filter):
    async def check():
        return await t.runtime.jobs.count(**filter) == count

    await eventually(check)


async def test_schedules_that_share_a_tick_fire_in_batches_and_hold_up_no_delayed_job(
    db, transactions
):
    async with declaring(db, "s", 5000) as t:
        assert sum(map(len, containing(transactions, "INSERT", "_schedules"))) < 20
        await t.runtime.enqueue(Call("delayed", delay=61))
        await t.advance(60)
        async with t.runtime.worker():
            await eventually(lambda: containing(transactions, "SET next_at = upcoming"))
            await t.advance(1)
            await counted(t, 5001, states=["available"])
    firings = containing(transactions, "SET next_at = upcoming")
    assert len(firings) == 50
    assert max(map(len, firings)) <= 10
    (promotion,) = containing(transactions, "UPDATE", "SET state = new_state")
    assert transactions.index(promotion) < max(
        n for n, t in enumerate(transactions) if t in firings
    )


def rows_passed_over(db):
    """The work of looking for the next tick: steps of SQLite's machine, or rows of Postgres's."""
    sql = re.sub(r"\{(jobs|schedules)\}", r"queue_runtime_\1", next(timers.next_due()).sql)
    sql = sql.replace("{now}", "0")
    connection = db.connect()
    try:
        if db.name == "sqlite":
            steps = []
            connection.execute(sql).fetchall()  # the first statement also reads the schema
            connection.set_progress_handler(lambda: steps.append(1), 1)
            connection.execute(sql).fetchall()
            return len(steps)
        plan = str(connection.execute(f"EXPLAIN ANALYZE {sql}").fetchall())
        return sum(map(int, re.findall(r"Rows Removed by Filter: (\d+)", plan)))
    finally:
        connection.close()


async def test_past_due_schedules_that_nobody_declares_cost_an_idle_leader_nothing(
    db, transactions
):
    async with declaring(db, "old", 2000):
        pass
    async with declaring(db, "new", 2000, seconds=600) as t:
        await t.drain()
        assert await t.enqueued() == []
        db.sql("ANALYZE queue_runtime_schedules")
        assert rows_passed_over(db) < 300

        async def ten_polls_read_little():
            """Declarations are compared at the start, and again after 300 polls' time."""
            transactions.clear()
            await eventually(lambda: len(containing(transactions, "min(next_at)")) > 10)
            return max(rows for statements in transactions for _, rows in statements) < 10

        async with t.runtime.worker(poll_interval=0.03):
            transactions.clear()
            await eventually(lambda: len(containing(transactions, "SELECT id, stopped")) > 3)
            await eventually(ten_polls_read_little)


async def finish_trees(t, sizes):
    async def nothing():
        pass

    call = t.runtime.task(nothing, keep=60).call()
    roots = await t.runtime.enqueue_many(call.with_children([call] * (n - 1)) for n in sizes)
    await t.drain()
    return roots


def deleting_jobs(transactions):
    deletes = re.compile(r"DELETE FROM \S*_jobs\b").search
    return [t for t in transactions if any(deletes(sql) for sql, _ in t)]


async def test_many_small_trees_are_pruned_by_the_same_few_statements(t, transactions):
    await finish_trees(t, [2] * 600)
    await t.advance(60)
    async with t.runtime.worker(poll_interval=0.01):
        await counted(t, 0)
    prunings = deleting_jobs(transactions)
    of_500, of_100 = map(len, prunings)
    assert of_500 == of_100 <= 17


async def test_large_trees_are_pruned_whole_and_a_few_at_a_time(t, transactions):
    """A transaction takes up to 5,000 jobs, or else one tree."""
    await finish_trees(t, [1300] * 4 + [5100])
    await t.advance(60)
    async with t.runtime.worker(poll_interval=0.01):
        await counted(t, 0)
    prunings = deleting_jobs(transactions)
    locking = "SELECT id, (finalized_at IS NULL"
    deleted = [rows for p in prunings for sql, rows in p if sql.startswith(locking)]
    assert sum(deleted) == 10_300
    assert set(deleted) <= {1300, 2600, 3900, 5100}


async def test_a_tree_with_a_locked_job_is_spared_whole_and_spares_no_other(postgres):
    async with harness(postgres.runtime(), postgres.url) as t, application(postgres) as app:
        _, spared, _ = await finish_trees(t, [3, 3, 3])
        child = next(job for job in await t.runtime.jobs.list() if job.parent_id == spared.id)
        await t.runtime.jobs.update(child.id, metadata={"in": "use"}, tx=app.tx)
        await t.advance(60)
        async with t.runtime.worker(poll_interval=0.01):
            await counted(t, 3)
            assert {job.parent_id or job.id for job in await t.runtime.jobs.list()} == {spared.id}
            await app.rollback()
            await t.advance(60)
            await counted(t, 0)


async def test_overriding_a_limit_with_many_keys_wakes_them_all_in_short_transactions(
    t, transactions
):
    @t.runtime.task(limits=[ConcurrencyLimit("each", 1, by="n")])
    async def work(n: int): ...

    await t.runtime.limits.override("each", 0)
    await t.runtime.enqueue_many(map(work.call, range(1700)))
    await t.advance(1)
    await t.drain()
    assert await t.runtime.jobs.count(states=["pending"]) == 1700

    transactions.clear()
    await t.runtime.limits.override("each")
    await t.drain()
    assert await t.runtime.jobs.count(states=["completed"]) == 1700
    assert max(rows for statements in transactions for _, rows in statements) <= 600


@pytest.mark.parametrize("watched", [False, True])
async def test_a_rescue_reads_arguments_only_for_events_and_few_at_a_time(
    db, t, transactions, watched
):
    await t.runtime.enqueue_many(Call("lost", {"text": "x" * 1000}) for _ in range(50))
    abandon_all(db)
    transactions.clear()
    watching = t.runtime.events() if watched else nullcontext()
    async with watching as events, t.runtime.worker(poll_interval=0.01):
        await counted(t, 50, states=["available"])
        seen = [await next_event(events, "job_rescued") for _ in range(50 * watched)]
    read = [rows for statements in transactions for sql, rows in statements if " args," in sql]
    assert read == [20, 20, 10] * watched
    assert all(len(event.job.args["text"]) == 1000 for event in seen)
