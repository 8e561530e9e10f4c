"""queue-runtime's drain when the table is large, or the planner is misled."""

import time
from functools import partial

from benchmarks.scenarios.draining import drain
from benchmarks.scenarios.waiting import start_delays
from benchmarks.tally import SPARE, tally

TABLE = "queue_runtime_jobs"


async def multiply(database, total, *, renumber=False):
    """Copy the table's one row until there are `total`, which is faster than enqueueing them."""
    types = await database.columns(TABLE)
    values = {name: f'job."{name}"' for name in types if name != "id"}
    if renumber:
        values["args"] = f"""CAST('{{"number":' || copy.n || '}}' AS {types["args"]})"""
    names = ", ".join(f'"{name}"' for name in values)
    await database.execute(f"""
        WITH RECURSIVE copy (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copy WHERE n < {total - 1})
        INSERT INTO {TABLE} ({names}) SELECT {", ".join(values.values())} FROM {TABLE} job, copy
    """)
    if (rows := await database.value(f"SELECT count(*) FROM {TABLE}")) != total:
        raise RuntimeError(f"the table has {rows} rows, not {total}")


async def crowd(trial, rows, of):
    """The plain drain, beside rows that the worker must leave alone."""
    ours = trial.contender
    if of == "finished":
        await ours.enqueue(SPARE)
        await ours.runtime.work(until_idle=True)
    elif of == "foreign":
        await ours.enqueue_foreign(SPARE)
    else:
        options = {"future": {"delay": 86_400}, "paused": {"paused": True}}[of]
        await ours.task.using(**options).enqueue(SPARE)
    await multiply(trial.database, trial.scaled(rows))
    ours.measured_after = await trial.database.value(f"SELECT max(id) FROM {TABLE}")
    figures = await drain(trial)
    tally.check([SPARE], runs=lambda number: int(of == "finished"))
    return figures


async def backlog(trial, rows, jobs, tenants=None):
    """The first jobs of a long queue, and the worker's memory by then."""
    numbers = range(trial.scaled(jobs))
    await trial.contender.enqueue(0)
    await multiply(trial.database, trial.scaled(rows), renumber=True)
    if tenants:
        await trial.database.execute(f"UPDATE {TABLE} SET fair_key = CAST(id % {tenants} AS text)")
    await trial.database.rest()
    async with trial.workers() as [worker]:
        await worker.start()
        await (tally.wait_for_any(len(numbers)) if tenants else tally.wait(numbers))
        asked_at = time.monotonic()
        stored = await trial.contender.completed(trial.database, trial.scaled(rows))
        peak = (await worker.readings())["peak_mb"]
    tally.check(() if tenants else numbers)
    rate = stored / (asked_at - min(filter(None, tally.started)))
    return {"jobs": stored, "rate": rate, "peak_mb": peak}


async def search(trial, rows):
    """For the oldest job of all, newest first, as the dashboard asks."""
    await trial.contender.enqueue(0)
    await multiply(trial.database, trial.scaled(rows), renumber=True)
    await trial.database.rest()
    find = partial(trial.contender.runtime.jobs.list, args={"number": 0}, sort="-id", within=1.2)
    start = time.monotonic()
    page = await find()
    first_page = time.monotonic() - start
    while not page:
        page = await find(after=page.cursor)
    return {"first_page_seconds": first_page, "seconds": time.monotonic() - start}


async def no_analyze(trial, jobs):
    """A worker makes its plans on an empty table, which then fills in one commit."""
    if trial.database.name == "postgres":
        await trial.database.execute(f"ALTER TABLE {TABLE} SET (autovacuum_enabled = false)")
    await trial.database.rest()
    warm_up = range(20)
    numbers = range(warm_up.stop, warm_up.stop + trial.scaled(jobs))
    async with trial.workers() as [worker]:
        await worker.start()
        await start_delays(trial, warm_up)
        await trial.contender.enqueue_many(numbers)
        rate = await trial.drain_rate(numbers)
    tally.check(numbers)
    return {"jobs": len(numbers), "rate": rate}


async def old_transaction(trial, jobs):
    """An open snapshot keeps every dead row version, and its index entries, from being removed."""
    async with trial.observer() as holder:
        await holder.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
        await holder.value("SELECT txid_current()")
        figures = await drain(trial, jobs)
        if await holder.value(f"SELECT count(*) FROM {TABLE}"):
            raise RuntimeError("the old transaction sees new jobs, so it did not keep its snapshot")
    return figures


async def blocked_key(trial, blocked, jobs):
    """Other tenants' jobs, of the same kind and queue, just after one tenant floods it."""
    ours = trial.contender
    singles = range(20)
    numbers = range(singles.stop, singles.stop + trial.scaled(jobs))
    async with trial.workers() as [worker]:
        await worker.start()
        handles = await ours.enqueue_many([SPARE] * trial.scaled(blocked))
        ours.measured_after = handles[-1].id
        del handles  # Or collecting them could pause this process in the middle of a sample.
        delays = await start_delays(trial, singles)
        await ours.enqueue_many(numbers)
        rate = await trial.drain_rate(numbers)
        tally.check([*singles, *numbers, SPARE])
    return {"jobs": len(numbers), "rate": rate, "slowest_start_ms": max(delays)}
