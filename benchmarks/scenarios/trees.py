"""A parent job with many children."""

import time

from benchmarks.gauges import peak_megabytes
from benchmarks.tally import tally


async def tree(trial, children):
    """From building the call to the parent's result. Memory is what both processes grew by."""
    numbers = range(trial.scaled(children))
    async with trial.workers() as [worker]:
        before = peak_megabytes() + (await worker.start())["peak_mb"]
        start = time.monotonic()
        parent = await trial.contender.enqueue(len(numbers))
        total = await parent.result()
        seconds = time.monotonic() - start
        after = peak_megabytes() + (await worker.readings())["peak_mb"]
    tally.check(numbers)
    if total != sum(numbers):
        raise RuntimeError(f"the parent's total is {total}, not {sum(numbers)}")
    return {"jobs": len(numbers), "seconds": seconds, "growth_mb": after - before}
