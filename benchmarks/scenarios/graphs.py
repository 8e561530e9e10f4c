"""One job with many dependencies, or with many dependants."""

import time

from benchmarks.gauges import peak_megabytes
from benchmarks.tally import tally


def fan_in(task, numbers):
    sources = [task.call(number) for number in numbers[:-1]]
    return [*sources, task.using(after=sources).call(numbers[-1])]


def fan_out(task, numbers):
    source = task.call(numbers[0])
    return [source, *map(task.using(after=source).call, numbers[1:])]


async def graph(trial, shape, edges):
    """From building the calls until all have completed. Memory is what both processes grew by."""
    contender, numbers = trial.contender, range(trial.scaled(edges) + 1)
    async with trial.workers() as [worker]:
        before = peak_megabytes() + (await worker.start())["peak_mb"]
        start = time.monotonic()
        await contender.runtime.enqueue_many(shape(contender.task, numbers))
        await trial.drain_rate(numbers)
        seconds = time.monotonic() - start
        after = peak_megabytes() + (await worker.readings())["peak_mb"]
    tally.check(numbers)
    return {"jobs": len(numbers), "seconds": seconds, "growth_mb": after - before}
