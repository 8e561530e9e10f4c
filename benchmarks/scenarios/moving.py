"""A large queue is migrated while the released code enqueues, or is copied to another database."""

import asyncio
import json
import sys
import time
from contextlib import asynccontextmanager
from pathlib import Path

from benchmarks import databases
from benchmarks.scenarios.crowding import TABLE, multiply
from queue_runtime import Call, Runtime
from tests.support.release import ReleasedProcess

_START_PRODUCING = """
    import time
    global ids, waits, producing, stop
    ids, waits, stop = [], [], asyncio.Event()

    async def produce():
        while not stop.is_set():
            started = time.monotonic()
            ids.append((await echo.enqueue()).id)
            waits.append(time.monotonic() - started)
            await asyncio.sleep(0.005)

    await stack.enter_async_context(runtime)
    producing = asyncio.create_task(produce())
"""
_STOP_PRODUCING = "stop.set(); await producing; return ids, max(waits)"

_MEASURED_COPY = """
import sys
from benchmarks.gauges import peak_megabytes
from queue_runtime.cli import main
main(["copy", "--json", *sys.argv[1:]], standalone_mode=False)
print(peak_megabytes())
"""


def sqlite_url(trial):
    return f"sqlite:///{Path(trial.spec['output']).with_name('apart.db')}"


@asynccontextmanager
async def empty_database(trial):
    """The trial's own already has the latest schema."""
    if trial.database.name == "sqlite":
        yield sqlite_url(trial)
        return
    await trial.database.execute("CREATE DATABASE apart")
    try:
        yield trial.spec["url"].rpartition("/")[0] + "/apart"
    finally:
        await trial.database.execute("DROP DATABASE apart WITH (FORCE)")


async def migration(trial, rows, held):
    """On Postgres, a transaction that has read the jobs table stays open for `held` seconds."""
    rows = trial.scaled(rows)
    async with (
        empty_database(trial) as url,
        ReleasedProcess(url) as producer,
    ):
        await producer.run("await echo.enqueue(); await runtime.work(until_idle=True)")
        async with databases.observe(url, trial.spec["server"]) as database:
            await multiply(database, rows)
            await database.rest()
            await producer.run(_START_PRODUCING)
            held = held * trial.spec["scale"] if database.name == "postgres" else 0
            seconds = await migrate_beside_a_transaction(url, database, held)
            ids, longest_wait = await producer.run(_STOP_PRODUCING)
            lost = rows + len(ids) - await database.value(f"SELECT count(*) FROM {TABLE}")
    return {"jobs": len(ids), "seconds": seconds, "longest_wait": longest_wait, "lost": lost}


async def migrate_beside_a_transaction(url, database, held):
    runtime, started = Runtime(url, migrate=False), time.monotonic()
    if held:
        await database.execute(f"BEGIN; SELECT id FROM {TABLE} LIMIT 1")
    migrating = asyncio.create_task(runtime.database.migrate())
    if held:
        await asyncio.sleep(held)
        if migrating.done():
            raise RuntimeError("the migration did not meet the open transaction")
        await database.execute("COMMIT")
    before, after = await migrating, await runtime.database.status()
    if not before.pending or after.pending or after.unbuilt:
        raise RuntimeError(f"the schema went from {before} to {after}")
    return time.monotonic() - started


async def copy(trial, rows, to):
    """Between the trial's Postgres and a SQLite file, with the real command."""
    rows, urls = trial.scaled(rows), [sqlite_url(trial), trial.spec["url"]]
    source, target = urls if to == "postgres" else reversed(urls)
    await Runtime(source).enqueue(Call("noop", {"number": 0}))
    async with databases.observe(source, trial.spec["server"]) as database:
        await multiply(database, rows, renumber=True)
        await database.rest()
    started, pipe = time.monotonic(), asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _MEASURED_COPY, source, target, stdout=pipe, stderr=pipe
    )
    output, progress = await process.communicate()
    seconds = time.monotonic() - started
    if process.returncode:
        raise RuntimeError(progress.decode())
    counts, _, peak = output.strip().rpartition(b"\n")
    if not rows == json.loads(counts)["jobs"] == await Runtime(target).jobs.count():
        raise RuntimeError(f"the copy does not have {rows} jobs")
    return {"jobs": rows, "seconds": seconds, "peak_mb": float(peak)}
