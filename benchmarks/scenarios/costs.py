"""Costs that must follow the work: each is measured at two sizes."""

import asyncio
import statistics
import time

from benchmarks.scenarios.waiting import start_delays
from benchmarks.tally import tally
from queue_runtime import Call

SUSPENDED = "SELECT token FROM queue_runtime_jobs WHERE id = {} AND state = 'pending'"


async def one_of_many_runs(trial, runs):
    """The worker's CPU time when one child ends, of many that a flow waits for one by one."""
    ours, database = trial.contender, trial.database

    async def is_suspended_after(claims):
        while (await database.value(f"SELECT coalesce(({SUSPENDED.format(flow.id)}), 0)")) < claims:
            await asyncio.sleep(0.05)

    async with trial.workers() as [worker]:
        await worker.start()
        flow = await ours.enqueue(trial.scaled(runs))
        await is_suspended_after(1)
        before = await worker.readings()
        await ours.runtime.jobs.cancel(flow.id + 1)
        await is_suspended_after(2)
        return {"cpu_seconds": (await worker.readings())["cpu_seconds"] - before["cpu_seconds"]}


async def beside_unserved(trial, unserved):
    """Lone fair jobs, beside fair jobs of a kind that no worker has."""
    runtime, numbers = trial.contender.runtime, range(trial.scaled(50))
    await runtime.enqueue_many([Call("unserved", fair_key="other")] * trial.scaled(unserved))
    async with trial.workers() as [worker]:
        await worker.start()
        while await runtime.jobs.count(states=["pending"]):
            await asyncio.sleep(0.1)
        await trial.database.rest()
        delays = await start_delays(trial, numbers)
    return {"median_ms": statistics.median(delays)}


async def heavy_arguments(trial, jobs):
    """The worker's memory, with 15 MiB of arguments to each job."""
    numbers = range(trial.scaled(jobs))
    for number in numbers:
        await trial.contender.enqueue(number)
    async with trial.workers() as [worker]:
        await worker.start()
        start = time.monotonic()
        await trial.drain_rate(numbers)
        figures = {"seconds": time.monotonic() - start}
        figures["peak_mb"] = (await worker.readings())["peak_mb"]
    tally.check(numbers)
    return figures
