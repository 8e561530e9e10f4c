"""A Celery chord, on an adopted application."""

import asyncio
import time

from benchmarks.tally import tally


async def wide_chord(trial, parts):
    """From building the chord to its body's result."""
    from celery import chord  # only this scenario needs it

    numbers, part = range(trial.scaled(parts)), trial.contender.task

    def apply():
        return chord([part.s(n) for n in numbers], part.app.signature("total"))().get()

    async with trial.workers() as [worker]:
        await worker.start()
        start = time.monotonic()
        total = await asyncio.to_thread(apply)
        seconds = time.monotonic() - start
    tally.check(numbers)
    if total != sum(numbers):
        raise RuntimeError(f"the chord's total is {total}, not {sum(numbers)}")
    return {"jobs": len(numbers), "seconds": seconds}
