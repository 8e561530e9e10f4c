"""How fast jobs go in, with no worker running."""

import asyncio
import itertools
import time

BULK_SIZE = 5_000
MOST_CALLS = 100_000
WARM_UP = 1_000
"""SQLite's commits are slower until its log has reached its full size, and is written over."""


async def rate_of(call, *, callers, seconds):
    """Calls a second, over the calls that begin within the time."""
    tickets = iter(range(MOST_CALLS))
    made = 0

    async def caller():
        nonlocal made
        for _ in tickets:
            await call()
            made += 1
            if time.monotonic() - start > seconds:
                return

    start = time.monotonic()
    await asyncio.gather(*(caller() for _ in range(callers)))
    return made / (time.monotonic() - start)


async def enqueue(trial, seconds):
    contender = trial.contender
    numbers = itertools.count()
    seconds *= trial.spec["scale"]

    async def one():
        await contender.enqueue(next(numbers))

    async def one_among_others():
        await contender.enqueue_among_others(next(numbers))

    async def many():
        await contender.enqueue_many(list(itertools.islice(numbers, BULK_SIZE)))

    await rate_of(one_among_others, callers=20, seconds=0.15)  # Fills the connection pool.
    figures = {
        "lone": await rate_of(one, callers=1, seconds=seconds),
        "concurrent": await rate_of(one_among_others, callers=100, seconds=seconds),
        "bulk": await rate_of(many, callers=1, seconds=seconds) * BULK_SIZE,
    }
    sent, stored = next(numbers), await trial.database.value(contender.count_waiting)
    if stored != sent:
        raise RuntimeError(f"{sent} jobs were enqueued, but {stored} are stored")
    return figures


async def from_sync_code(trial, seconds):
    """As a view calls it, on a thread that has no event loop."""
    enqueue_sync = trial.contender.sync_enqueuer()
    warm_up = trial.scaled(WARM_UP) if trial.database.name == "sqlite" else 1

    def view():
        for number in range(warm_up):
            enqueue_sync(number)
        start, made = time.monotonic(), 0
        while time.monotonic() - start < seconds * trial.spec["scale"]:
            enqueue_sync(made := made + 1)
        return made, time.monotonic() - start

    made, took = await asyncio.to_thread(view)
    if await trial.database.value(trial.contender.count_waiting) != made + warm_up:
        raise RuntimeError("not every job was stored")
    return {"lone": made / took}
