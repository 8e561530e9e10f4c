"""What a job costs the database over its whole life: enqueued, run, pruned and vacuumed.

It uses a database that is already running on this machine, whatever its shape, and which must
have no jobs. Name each server and pooler by the id of its main process.
"""

import argparse
import asyncio
import time
from contextlib import suppress

import asyncpg
import psutil

from queue_runtime import Runtime


def cpu_seconds(pid):
    """Of a process and its children, including those that have ended."""
    process = psutil.Process(pid)
    total = sum(process.cpu_times()[:4])
    for child in process.children():
        with suppress(psutil.NoSuchProcess):
            total += sum(child.cpu_times()[:2])
    return total


async def vacuum(url, schema):
    connection = await asyncpg.connect(url, statement_cache_size=0)
    try:
        await connection.execute(f'VACUUM "{schema}".queue_runtime_jobs')
    finally:
        await connection.close()


async def live_and_die(options):
    runtime = Runtime(options.url, schema=options.schema)

    @runtime.task(keep=1)
    async def noop(number: int) -> None:
        pass

    async def enqueue(jobs, each):
        for start in range(0, jobs, each):
            await runtime.enqueue_many(map(noop.call, range(start, min(start + each, jobs))))

    async def run_and_prune(producing):
        async with runtime.worker():
            await producing
            while await runtime.jobs.list(limit=1):
                await asyncio.sleep(0.25)
        if not options.url.startswith("sqlite"):
            await vacuum(options.url, options.schema)

    async def in_bulk():
        await enqueue(options.jobs, 1000)
        await run_and_prune(asyncio.sleep(0))

    async def one_by_one():
        await run_and_prune(enqueue(options.jobs // 25, 1))

    def readings():
        return {"client": time.process_time()} | {pid: cpu_seconds(pid) for pid in options.pids}

    await runtime.database.migrate()
    async with runtime:
        if await runtime.jobs.count():
            raise SystemExit("this database has jobs; give an empty one, or another --schema")
        for life, jobs in ((in_bulk, options.jobs), (one_by_one, options.jobs // 25)):
            before = readings()
            await life()
            spent = [f"{k}: {(v - before[k]) / jobs * 1e6:,.0f}" for k, v in readings().items()]
            print(f"{life.__name__:10} {jobs:7,} jobs, µs of CPU for each:  {'  '.join(spent)}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cost", description=__doc__)
    parser.add_argument("url")
    parser.add_argument("pids", nargs="*", type=int, metavar="pid")
    parser.add_argument("--schema", default="queue_cost", help="on Postgres (default: %(default)s)")
    parser.add_argument("--jobs", type=int, default=50_000, help="a 25th as many go one by one")
    asyncio.run(live_and_die(parser.parse_args()))
