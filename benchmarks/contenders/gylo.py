"""gylo, whose worker is a Rust program that runs the handlers in one Python child."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import asyncpg
from gylo import Gylo

from benchmarks import ROOT
from benchmarks.contenders import CONCURRENCY, Contender
from benchmarks.tally import tally

PROGRAM = Path(sys.executable).with_name("gylo")
TALLY = "BENCHMARK_TALLY"

app = Gylo()
if TALLY in os.environ:
    tally.attach(os.environ[TALLY])


@app.task
async def noop(number):
    tally.mark(number)


class Entry(Contender):
    candidates = (
        {"batch": 100, "analyze": True},
        {"batch": 100, "analyze": False},
        {"batch": 50, "analyze": True},
        {"batch": 25, "analyze": True},
    )
    count_waiting = "SELECT count(*) FROM gylo_job WHERE state = 'available'"
    count_completed = "SELECT count(*) FROM gylo_job WHERE state = 'completed'"

    @asynccontextmanager
    async def connected(self):
        self.connection = await asyncpg.connect(self.url)
        try:
            async with asyncpg.create_pool(self.url, min_size=2) as pool:
                app.bind(pool)
                yield
        finally:
            await self.connection.close()

    async def start(self, *arguments):
        env = os.environ | {"DATABASE_URL": self.url, TALLY: tally.path, "RUST_LOG": "warn"}
        quiet = {"stdin": asyncio.subprocess.DEVNULL, "stdout": asyncio.subprocess.DEVNULL}
        return await asyncio.create_subprocess_exec(PROGRAM, *arguments, env=env, **quiet)

    async def install(self):
        await (await self.start("migrate")).wait()

    async def enqueue(self, number):
        await noop.enqueue(self.connection, number)

    async def enqueue_among_others(self, number):
        await noop.submit(number)

    async def enqueue_many(self, numbers):
        await noop.enqueue_many(self.connection, [((number,), {}) for number in numbers])

    @asynccontextmanager
    async def working(self):
        worker = await self.start(
            *("worker", "--app", f"{__name__}:app", "--python-path", ROOT, "--processes", "1"),
            *("--concurrency", str(CONCURRENCY), "--batch", str(self.settings["batch"])),
        )
        try:
            yield
        finally:
            worker.terminate()
            await worker.wait()
