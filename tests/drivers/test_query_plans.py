"""Every statement that a busy worker sends reaches the jobs table through the right index."""

import asyncio
import contextlib
import json
import re

import asyncpg
import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    Constant,
    Context,
    Continue,
    RateLimit,
    Request,
    Unique,
)
from queue_runtime.driver import Dialect
from queue_runtime_drivers.postgres.server import PLANNER_SETTINGS
from tests.support.waiting import eventually, reaches

POLL = 0.2
"""The rare sweep for outside damage does read everything. At this pace no test lasts until one."""
JOBS, EDGES = "queue_runtime_jobs", "queue_runtime_edges"
INDEX_FOR = {
    "SET state = 'running'.*ORDER BY priority": "available",
    "run_at <= .* ORDER BY run_at LIMIT": "delayed",
    "held_key = wanted_key": "key",
    "ORDER BY standing, place": "group",
    "ORDER BY waits, priority": "limit",
    "parent_id = .* ORDER BY finalized_at DESC": "children",
    "unique_key = .* AND held_key IS NULL": "former_key",
    "ORDER BY expires_at LIMIT \\d+ ?\\)+ LIMIT": "final",
    "AS holder": "running",
}
LEADING_COLUMNS = """
    SELECT CAST(relname AS text), pg_get_indexdef(indexrelid, 1, true)
    FROM pg_index JOIN pg_class ON oid = indexrelid WHERE relnamespace = to_regnamespace($1)
"""


@pytest.fixture
def sent(monkeypatch):
    """The statements on the jobs table that were rendered, each with some arguments."""
    statements, render = {}, Dialect.render

    def recording(*args):
        query = render(*args)
        if JOBS in query.sql and not re.match(r"\s*CREATE|.*sqlite_sequence", query.sql, re.S):
            statements[" ".join(query.sql.split())] = query.args
        return query

    monkeypatch.setattr(Dialect, "render", recording)
    return statements


async def work_with_every_feature(runtime, sent):
    @runtime.task(backoff=Constant(0.01), context=True)
    async def flaky(ctx: Context, n: int):
        assert ctx.job.attempt == 2

    @runtime.task(limits=[ConcurrencyLimit("two", 2)], unique=Unique(), keep=0.01)
    async def limited(n: int): ...

    @runtime.batch(limits=[RateLimit("rate", 100, burst=1)], fair_by="tenant", expires=3600)
    async def together(items: list[dict]): ...

    @runtime.task(context=True, keep=0, unique=Unique(replace=True), max_attempts=1)
    async def flow(ctx: Context):
        await ctx.step("step", asyncio.sleep, 0)
        await ctx.sleep("sleep", 0.01)
        await ctx.wait("go", timeout=3600)
        raise ValueError

    @flow.on_discard
    async def mourn(job): ...

    @runtime.task(context=True, unique=Unique(by=[]))
    async def cart(ctx: Context, goes_on: bool = False):
        await (await ctx.wait("add", Request)).reply()
        if goes_on:
            raise Continue(cart.call())

    await cart.by_key().signal("add", key="kept")
    for key in "ab":
        await cart.by_key().signal("add", key=key, start=cart.call(key == "a"))
    waiting = await flow.enqueue()
    fair = await runtime.enqueue_many(together.call({"tenant": n % 2}) for n in range(4))
    last = await flaky.using(after=[waiting, *fair], after_failure="run").enqueue(9)
    grouped = [flaky.using(group=f"g{n % 2}").call(n) for n in range(4)]
    root = await runtime.enqueue(flaky.call(0).with_children(grouped))
    await runtime.enqueue_many(map(limited.call, range(5)))
    await limited.enqueue(0)
    async with runtime.worker(poll_interval=POLL):
        await root.result()
        await reaches(waiting, "pending")
        await waiting.signal("go")
        await last.result()
        await cart.by_key().ask("add", start=cart.call())
        await eventually(lambda: any(sql.startswith("DELETE") for sql in sent))

    @runtime.task(context=True, keep=0.01)
    async def gathers(ctx: Context):
        await ctx.gather("all", [limited.using(unique=None, after=last).call(0)])

    chain = [limited.using(delay=3600).call(-1)]
    for n in range(3):
        chain.append(limited.using(after=chain[-1]).call(n))
    head, *_, tail = await runtime.enqueue_many(chain)
    await runtime.work(until_idle=True)
    await head.cancel()
    await runtime.jobs.retry(head.id)
    await head.cancel()
    tree = await gathers.enqueue()

    async def are_pruned():
        return not await runtime.jobs.count(ids=[tree.id, tail.id])

    async with runtime.worker(poll_interval=POLL):
        await eventually(are_pruned)


def sqlite_scans(db, statements):
    """For each statement: the indexes that it uses, and any plan step that reads all jobs."""
    with contextlib.closing(db.connect()) as connection:
        for sql, args in statements.items():
            steps = [row[3] for row in connection.execute(f"EXPLAIN QUERY PLAN {sql}", args)]
            whole = rf"SCAN (TABLE )?({JOBS}|job|parent)\b(?!.*{JOBS}_running)|AUTOMATIC.*\(id"
            yield sql, " ".join(steps), [step for step in steps if re.search(whole, step)]


def nodes(plan):
    yield plan
    for child in plan.get("Plans", ()):
        yield from nodes(child)


def seeks(scan, leading):
    """A condition on an index's later columns alone is tested against all of its entries."""
    column = leading.get(scan.get("Index Name"))
    return column and re.search(rf"\b{column}\b", scan.get("Index Cond", ""))


async def postgres_scans(db, statements):
    connection = await asyncpg.connect(db.dsn)
    await connection.execute(PLANNER_SETTINGS)
    leading = dict(await connection.fetch(LEADING_COLUMNS, db.schema))
    found = []
    for sql, args in statements.items():
        await connection.execute(f"DEALLOCATE ALL; PREPARE tried AS {sql}")
        nulls = f"({', '.join(['NULL'] * len(args))})" if args else ""
        explained = await connection.fetchval(
            f"EXPLAIN (FORMAT JSON) EXECUTE tried {nulls} -- {len(found)}"
        )
        scans = [
            node
            for node in nodes(json.loads(explained)[0]["Plan"])
            if node.get("Relation Name") in (JOBS, EDGES) and "Scan" in node["Node Type"]
        ]
        indexes = " ".join(scan.get("Index Name", "") for scan in scans)
        # With no condition, only the front of a partial index may be read.
        partial = (
            "running",
            "delayed",
            "final",
            "start_by",
            "deadline",
            "suspects",
            "wait",
            "diverged",
            "slow",
        )
        small = [f"{JOBS}_{name}" for name in partial]
        whole = [s for s in scans if not (s.get("Index Name") in small or seeks(s, leading))]
        found.append((sql, indexes, [(s.get("Index Name"), s.get("Index Cond")) for s in whole]))
    await connection.close()
    return found


@pytest.mark.parametrize("analyzed", ["never", "at one row", "when emptied", "when full"])
@pytest.mark.one_server
async def test_no_statement_of_a_worker_reads_the_whole_table(db, runtime, sent, analyzed):
    await runtime.enqueue(Call("foreign"))
    if analyzed == "when emptied":
        db.sql(f"DELETE FROM {JOBS}")
    if analyzed in ("at one row", "when emptied"):
        db.sql(f"ANALYZE {JOBS}")
        db.sql(f"ANALYZE {EDGES}")
    await runtime.enqueue_many([Call("foreign"), Call("later", delay=3600)] * 2500)
    if analyzed == "when full":
        db.sql(f"ANALYZE {JOBS}")
    await work_with_every_feature(runtime, sent)

    plans = list(sqlite_scans(db, sent)) if db.name == "sqlite" else await postgres_scans(db, sent)
    scanning = "\n".join(f"{whole}: {sql}" for sql, _, whole in plans if whole)
    assert not scanning, scanning
    for pattern, index in INDEX_FOR.items():
        used = [indexes for sql, indexes, _ in plans if re.search(pattern, sql)]
        assert used, pattern
        assert all(f"{JOBS}_{index}" in indexes for indexes in used), (pattern, used)


@pytest.mark.one_server
async def test_with_stale_statistics_one_slot_claims_exactly_one_job(db, runtime):
    @runtime.task
    async def count_running() -> int:
        return await runtime.jobs.count(states=["running"])

    first = await count_running.enqueue()
    db.sql(f"ANALYZE {JOBS}")
    copies = "SELECT kind, queue, state, args, max_attempts, created_at, run_at + 1"
    db.sql(
        f"INSERT INTO {JOBS} (kind, queue, state, args, max_attempts, created_at, run_at)"
        " WITH RECURSIVE n (i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 50000)"
        f" {copies} FROM {JOBS}, n"
    )
    async with runtime.worker(concurrency=1, grace=0):
        assert await first.result() == 1
