"""A worker with nothing to do: how soon it starts a job, and what the waiting costs."""

import asyncio
import random
import statistics
import time

from benchmarks.gauges import percentile
from benchmarks.tally import tally


async def start_delays(trial, numbers):
    """Milliseconds from each call of enqueue to its handler's start, in another process.

    The gaps are uneven, so that they cannot fall in step with a worker's polling.
    """
    gaps = random.Random(0)
    sent = {}
    for number in numbers:
        sent[number] = time.monotonic()
        await trial.contender.enqueue(number)
        await asyncio.sleep(gaps.uniform(0.01, 0.04))
    await tally.wait(numbers)
    return [(tally.started[number] - sent[number]) * 1000 for number in numbers]


async def latency(trial, jobs):
    warm_up = range(10)
    numbers = range(warm_up.stop, warm_up.stop + trial.scaled(jobs))
    async with trial.workers() as [worker]:
        await worker.start()
        await start_delays(trial, warm_up)
        delays = await start_delays(trial, numbers)
        await trial.drain_rate(numbers)
    tally.check(numbers)
    return {
        "jobs": len(numbers),
        "median_ms": statistics.median(delays),
        "p99_ms": percentile(delays, 0.99),
    }


async def idle(trial, seconds, settling=1):
    """It is measured from `settling` seconds after the worker has started."""
    on_postgres = trial.database.name == "postgres"
    if on_postgres:
        await trial.database.log_statements()

    async def sample(worker):
        readings = await worker.readings()
        statements = trial.database.statements_logged() if on_postgres else readings["statements"]
        return time.monotonic(), readings["cpu_seconds"], statements

    async with trial.workers(count_statements=True) as [worker]:
        await worker.start()
        await asyncio.sleep(max(settling * trial.spec["scale"], 1))
        before = await sample(worker)
        await asyncio.sleep(seconds * trial.spec["scale"])
        after = await sample(worker)
        await trial.contender.enqueue(0)  # A dead worker would be cheap too.
        await trial.drain_rate(range(1))
    elapsed, cpu, statements = (late - early for early, late in zip(before, after, strict=True))
    if not after[2]:
        raise RuntimeError("no statement was seen, even at start-up: the counter is not attached")
    return {"cpu_percent": cpu / elapsed * 100, "queries": statements / elapsed}


async def results(trial, jobs):
    """One caller, which awaits each job's result before it enqueues the next."""
    ours, numbers = trial.contender, range(trial.scaled(jobs) + 1)
    async with ours.working():
        await (await ours.enqueue(0)).result()
        start = time.monotonic()
        for number in numbers[1:]:
            await (await ours.enqueue(number)).result()
        rate = len(numbers[1:]) / (time.monotonic() - start)
    tally.check(numbers)
    return {"jobs": len(numbers), "rate": rate}
