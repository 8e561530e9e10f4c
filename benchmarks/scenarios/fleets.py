"""Many workers on one Postgres, and one worker on many of its schemas."""

import asyncio
import threading
import time

from benchmarks.contenders.workloads import noop
from benchmarks.gauges import percentile
from benchmarks.scenarios.waiting import start_delays
from benchmarks.tally import tally
from queue_runtime import Runtime, Shards, Tasks

SETTLING = 6
"""Seconds in which workers learn of one another, and those with nothing to do begin to rest."""

_CLIENTS = """
    SELECT count(*) - 1 FROM pg_stat_activity
    WHERE backend_type = 'client backend' AND datname = current_database()
"""


async def herd(trial, count, jobs):
    """Statements for each job that arrives alone, beyond those that an idle fleet sends anyway."""
    database, numbers = trial.database, range(trial.scaled(jobs))
    await database.log_statements()

    async def counted(awaitable):
        before, started = database.statements_logged(), time.monotonic()
        result = await awaitable
        return result, database.statements_logged() - before, time.monotonic() - started

    async with trial.workers(count) as workers:
        await asyncio.gather(*(worker.start() for worker in workers))
        await asyncio.sleep(SETTLING)
        _, when_idle, idle_seconds = await counted(asyncio.sleep(5))
        delays, statements, seconds = await counted(start_delays(trial, numbers))
    tally.check(numbers)
    idle_rate = when_idle / idle_seconds
    return {
        "jobs": len(numbers),
        "statements": (statements - idle_rate * seconds) / len(numbers),
        "idle_statements": idle_rate,
        "median_ms": percentile(delays, 0.5),
        "p99_ms": percentile(delays, 0.99),
    }


async def connections(trial, count, jobs):
    """While a fleet drains, the application keeps opening connections, and none may be refused."""
    numbers, seen = range(trial.scaled(jobs)), []
    await trial.preload(numbers)

    async def watch():
        while True:
            async with trial.observer() as application:
                seen.append(await application.value(_CLIENTS))
            await asyncio.sleep(0.1)

    others = await trial.database.value(_CLIENTS) + 1
    async with trial.workers(count) as workers, asyncio.TaskGroup() as group:
        watching = group.create_task(watch())
        await asyncio.gather(*(worker.start() for worker in workers))
        rate = await trial.drain_rate(numbers)
        await asyncio.sleep(12)
        watching.cancel()
    tally.check(numbers)
    return {
        "jobs": len(numbers),
        "rate": rate,
        "peak": max(seen) - others,
        "idle": seen[-1] - others,
    }


async def idle_shards(trial, count, seconds):
    database, tasks = trial.database, Tasks()
    task = tasks.task(noop)
    await database.log_statements()
    runtimes = {
        n: Runtime(f"{trial.spec['url']}?application_name=shards", schema=f"tenant_{n}")
        for n in range(count)
    }
    for runtime in runtimes.values():
        runtime.include(tasks)
        await runtime.database.migrate()

    def sample():
        return time.monotonic(), time.process_time()

    async with Shards(runtimes).worker():
        await asyncio.sleep(2 * SETTLING)
        logged, before = database.statements_logged(), sample()
        await asyncio.sleep(seconds * trial.spec["scale"])
        elapsed, cpu = (late - early for early, late in zip(before, sample(), strict=True))
        figures = {
            "queries": (database.statements_logged() - logged) / elapsed,
            "cpu_percent": cpu / elapsed * 100,
            "connections": await database.value(
                "SELECT count(*) FROM pg_stat_activity WHERE application_name = 'shards'"
            ),
            "threads": threading.active_count(),
        }
        for number, runtime in runtimes.items():  # Dead workers would be cheap too.
            await runtime.enqueue(task.call(number))
        await tally.wait(range(count))
    return figures
