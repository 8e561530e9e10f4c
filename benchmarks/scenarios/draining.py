"""Jobs are enqueued first, and then workers run them all."""

import asyncio
from bisect import bisect_left

from benchmarks.tally import tally


async def drain(trial, jobs=None, errors_allowed=False):
    numbers = range(trial.scaled(jobs or trial.contender.drain_jobs))
    on_postgres = trial.database.name == "postgres"
    await trial.preload(numbers)
    async with trial.workers(errors_allowed=errors_allowed) as [worker]:
        server_before = trial.database.cpu_seconds() if on_postgres else 0
        await worker.start()
        figures = {"jobs": len(numbers), "rate": await trial.drain_rate(numbers)}
        figures["peak_mb"] = (await worker.readings())["peak_mb"]
        if on_postgres:
            server_seconds = trial.database.cpu_seconds() - server_before
            figures["server_cpu_us"] = server_seconds / len(numbers) * 1e6
    tally.check(numbers)
    return figures


async def groups(trial, jobs):
    figures = await drain(trial, jobs)
    count = trial.contender.settings["count"]
    for number in range(count, figures["jobs"]):
        if tally.started[number] < tally.started[number - count]:
            raise RuntimeError(f"job {number} overtook the job before it in its group")
    return figures


async def paced(trial, jobs):
    """Behind a rate limit with a burst of one. No second may have more starts than those allow."""
    figures, rate = await drain(trial, jobs), trial.contender.settings["rate"]
    starts = sorted(tally.started[: figures["jobs"]])
    busiest = max(bisect_left(starts, start + 1) - index for index, start in enumerate(starts))
    if busiest > rate + 1:
        raise RuntimeError(f"{busiest} jobs started within a second, at a rate of {rate}")
    return figures


async def steps(trial, jobs):
    figures = await drain(trial, jobs)
    stored = await trial.database.value("SELECT count(*) FROM queue_runtime_steps")
    return figures | {"rate": figures["rate"] * stored / figures["jobs"]}


async def mix(trial, jobs):
    numbers = range(trial.scaled(jobs))
    fail_every = trial.contender.settings["fail_every"]
    await trial.preload(numbers)
    async with trial.workers(errors_allowed=True) as [worker]:
        await worker.start()
        rate = await trial.drain_rate(numbers)
    tally.check(numbers, runs=lambda number: 1 if number % fail_every else 2)
    return {"jobs": len(numbers), "rate": rate}


async def processes(trial, jobs, count):
    numbers = range(trial.scaled(jobs))
    await trial.preload(numbers)
    async with trial.workers(count, errors_allowed=True) as workers:
        await asyncio.gather(*(worker.start() for worker in workers))
        rate = await trial.drain_rate(numbers)
        errors = sum([(await worker.readings())["errors"] for worker in workers])
    tally.check(numbers)
    return {"jobs": len(numbers), "rate": rate, "errors": errors}


async def loop_lag(trial, jobs):
    numbers = range(trial.scaled(jobs))
    await trial.preload(numbers)
    async with trial.workers(watch_lag=True) as [worker]:
        await worker.start()
        rate = await trial.drain_rate(numbers)
        lag = (await worker.readings())["lag_p99"]
    tally.check(numbers)
    return {"jobs": len(numbers), "rate": rate, "p99_ms": lag * 1000}
