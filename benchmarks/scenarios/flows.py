"""Workflows: their steps, their waits and their rounds of children."""

import asyncio
import random
import statistics
import time

from benchmarks.contenders import CONCURRENCY
from benchmarks.contenders.workloads import STEPS
from benchmarks.scenarios import crowding, draining, waiting
from benchmarks.tally import SPARE, tally


async def _at_a_time(run, count):
    """Flows a second, with `CONCURRENCY` of them under way."""
    await run(count)
    numbers = iter(range(count))

    async def caller():
        for number in numbers:
            await run(number)

    start = time.monotonic()
    await asyncio.gather(*(caller() for _ in range(CONCURRENCY)))
    return count / (time.monotonic() - start)


async def steps(trial, jobs):
    """Ours are claimed from the queue by a worker. DBOS's are called directly."""
    if not hasattr(trial.contender, "run_steps"):
        return await draining.steps(trial, jobs)
    count = trial.scaled(300)
    rate = await _at_a_time(lambda _: trial.contender.run_steps(), count)
    return {"jobs": count, "rate": rate * STEPS}


async def step_wait_step(trial):
    """A caller starts a flow, signals it once it has reached its wait, and takes its result."""
    count, loop = trial.scaled(trial.contender.flows), asyncio.get_running_loop()
    reached = [asyncio.Event() for _ in range(count + 1)]

    def arrived(number):
        loop.call_soon_threadsafe(reached[number].set)

    async with trial.contender.serving_flows(arrived) as start:

        async def run(number):
            finish = await start(number)
            await reached[number].wait()
            if await finish() != number:
                raise RuntimeError(f"flow {number} was given another's signal")

        return {"jobs": count, "rate": await _at_a_time(run, count)}


async def signal_latency(trial, jobs):
    """From the call of `signal` until the handler is past its wait, in another process."""
    ours, numbers, gaps = trial.contender, range(trial.scaled(jobs)), random.Random(0)
    handles, sent = await ours.enqueue_many(numbers), []
    async with trial.workers() as [worker]:
        await worker.start()
        while await ours.runtime.jobs.count(states=["pending"]) < len(numbers):
            await asyncio.sleep(0.05)
        for handle in handles:
            await asyncio.sleep(gaps.uniform(0.01, 0.04))
            sent.append(time.monotonic())
            await handle.signal("go")
        await trial.drain_rate(numbers)
    tally.check(numbers)
    delays = [(tally.started[number] - sent[number]) * 1000 for number in numbers]
    return {"jobs": len(numbers), "median_ms": statistics.median(delays)}


async def sleepers(trial, rows):
    """The plain drain, and then an idle worker, beside flows that wait with a timeout."""
    ours, database = trial.contender, trial.database
    await ours.runtime.enqueue(ours.task.call(SPARE))
    await ours.runtime.work(until_idle=True)
    await crowding.multiply(database, trial.scaled(rows))
    names = await database.columns("queue_runtime_steps")
    columns = ", ".join(name for name in names if name not in ("job_id", "position"))
    await database.execute(f"""
        INSERT INTO queue_runtime_steps (job_id, {columns}) SELECT job, {columns} FROM (
            SELECT id AS job FROM {crowding.TABLE} WHERE id > 1
        ) AS copies, queue_runtime_steps
    """)
    ours.measured_after = await database.value(f"SELECT max(id) FROM {crowding.TABLE}")
    figures = await draining.drain(trial)
    for name, settling in (("cpu_percent", 1), ("settled_cpu_percent", 45)):
        ours.measured_after = await database.value(f"SELECT max(id) FROM {crowding.TABLE}")
        figures[name] = (await waiting.idle(trial, 5, settling))["cpu_percent"]
    return figures


async def rounds(trial, count):
    """One handler that gathers 20 children, again and again."""
    count = trial.scaled(count)
    async with trial.workers() as [worker]:
        await worker.start()
        start = time.monotonic()
        total = await (await trial.contender.enqueue(count)).result()
        seconds = time.monotonic() - start
    if total != 20 * count:
        raise RuntimeError(f"{total} children were gathered, not {20 * count}")
    return {"jobs": total, "round_ms": seconds / count * 1000}
