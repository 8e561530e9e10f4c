"""Flows with a name, and no end. Their worker runs in this process."""

import itertools
import random
import statistics
import time

from benchmarks.scenarios.crowding import TABLE
from queue_runtime import Context, Continue, Unique
from queue_runtime.model.unique import key_from

_TABLES = ("jobs", "steps", "signals", "nudges", "replies", "logs")


async def generations(trial, count):
    """A flow that runs a step, signals itself, reads that and continues: early, and late."""
    runtime, last = trial.contender.runtime, trial.scaled(count) + 10
    window, began, rows = min(200, last // 4), [], {}

    async def count_rows(generation):
        if generation in (10, last):
            tables = [f"(SELECT count(*) FROM queue_runtime_{name})" for name in _TABLES]
            rows[generation] = await trial.database.value(f"SELECT {' + '.join(tables)}")

    @runtime.task(context=True, unique=Unique(by=[]))
    async def endless(ctx: Context, generation: int) -> None:
        began.append((time.monotonic(), time.process_time()))
        await ctx.step("count", count_rows, generation)
        await runtime.jobs.signal(ctx.job.id, "go")
        await ctx.wait("go")
        if generation < last + window:
            raise Continue(endless.call(generation + 1))

    async with runtime.worker():
        await (await endless.enqueue(0)).result()
    if len(began) != last + window + 1:
        raise RuntimeError(f"{last + window + 1} generations took {len(began)} runs")

    def each(first, clock):
        gaps = (began[n + 1][clock] - began[n][clock] for n in range(first, first + window))
        return statistics.median(gaps)

    return {
        "jobs": last,
        "generation_ms": each(last, 0) * 1000,
        "time_ratio": each(last, 0) / each(10, 0),
        "cpu_ratio": each(last, 1) / each(10, 1),
        "rows_ratio": rows[last] / rows[10],
    }


async def signal_by_key(trial, rows, signals):
    """Signals to flows picked at random, by key and by id in turn. No worker runs meanwhile."""
    runtime, database, rows = trial.contender.runtime, trial.database, trial.scaled(rows)

    @runtime.task(context=True, unique=Unique(by=["order"]))
    async def waiting(ctx: Context, order: int) -> None:
        await ctx.wait("go")

    await waiting.enqueue(1)
    await runtime.work(until_idle=True)
    own = ("id", "unique_key", "held_key")
    columns = ", ".join(name for name in await database.columns(TABLE) if name not in own)
    await database.execute(f"""
        INSERT INTO {TABLE} ({", ".join(own)}, {columns})
        WITH RECURSIVE ids (n) AS (SELECT 2 UNION ALL SELECT n + 1 FROM ids WHERE n < {rows})
        SELECT n, 'key:' || n, 'key:' || n, {columns} FROM ids, {TABLE}
    """)
    picked = random.Random(0).sample(range(1, rows + 1), min(2 * signals, rows))
    for number in picked:  # SQL cannot work a key out, so only these have their real ones
        key = key_from({"order": number}, ["order"])
        await database.execute(
            f"UPDATE {TABLE} SET unique_key = '{key}', held_key = '{key}' WHERE id = {number}"
        )
    await database.rest(analyze=True)
    senders = {
        "id": lambda n, key: runtime.jobs.signal(n, "other", key=key),
        "key": lambda n, key: waiting.by_key(order=n).signal("other", key=key),
    }
    took, numbers = {by: [] for by in senders}, itertools.cycle(picked)
    for event in range(signals):
        for by, send in senders.items():
            number, start = next(numbers), (time.monotonic(), time.process_time())
            if (await send(number, f"{by} {event}")).id != number:
                raise RuntimeError(f"the signal for flow {number} went to another")
            took[by].append((time.monotonic() - start[0], time.process_time() - start[1]))
    (key, key_cpu), (id, id_cpu) = (
        map(statistics.median, zip(*took[by], strict=True)) for by in ("key", "id")
    )
    return {
        "jobs": signals,
        "median_ms": key * 1000,
        "time_ratio": key / id,
        "cpu_ratio": key_cpu / id_cpu,
    }
