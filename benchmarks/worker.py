"""A contender's worker in a process of its own, and the handle by which a trial controls it.

The process writes a line of readings when it is connected, and another for each line that it
reads. The first line that it reads starts the worker; the end of its input stops it.
"""

import asyncio
import json
import logging
import sys
import time
from contextlib import suppress

import uvloop

from benchmarks import contenders, gauges
from benchmarks.contenders.background import background
from benchmarks.tally import tally


class Worker:
    def __init__(self, process):
        self.process = process

    @classmethod
    async def spawn(cls, spec):
        pipe = asyncio.subprocess.PIPE
        command = sys.executable, "-m", "benchmarks.worker", json.dumps(spec)
        return cls(await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe))

    async def reply(self):
        line = await self.process.stdout.readline()
        if not line:
            raise RuntimeError("a worker process ended early")
        return json.loads(line)

    async def readings(self):
        self.process.stdin.write(b"\n")
        return await self.reply()

    start = readings

    async def stop(self):
        self.process.stdin.close()
        try:
            await asyncio.wait_for(self.process.wait(), 1)
        except TimeoutError:  # Shutdown is not measured, and the database is thrown away.
            with suppress(ProcessLookupError):
                self.process.kill()
            await self.process.wait()


async def serve(spec):
    log, lag, statements = gauges.ErrorLog(), gauges.LoopLag(), gauges.SQLiteStatements()
    logging.getLogger().addHandler(log)
    if spec.get("count_statements"):
        statements.watch()

    def report():
        readings = {
            "cpu_seconds": time.process_time(),
            "peak_mb": gauges.peak_megabytes(),
            "errors": log.errors,
            "first_error": log.first,
            "statements": statements.count,
            "lag_p99": gauges.percentile(lag.samples, 0.99) if lag.samples else None,
        }
        print(json.dumps(readings), flush=True)

    commands = asyncio.StreamReader()
    loop = asyncio.get_running_loop()
    await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(commands), sys.stdin)
    tally.attach(spec["tally"])
    contender = contenders.load(spec["contender"], spec["database"])(spec["url"], spec["settings"])
    async with contender.connected():
        report()
        if not await commands.readline():
            return
        ticker = lag.watch() if spec.get("watch_lag") else asyncio.sleep(0)
        async with contender.working(), background(ticker):
            report()
            while await commands.readline():
                report()


def on_its_loop(main, spec):
    """The stock event loop, unless the case asks for uvloop."""
    return (uvloop if spec["settings"].get("uvloop") else asyncio).run(main(spec))


if __name__ == "__main__":
    on_its_loop(serve, json.loads(sys.argv[1]))
