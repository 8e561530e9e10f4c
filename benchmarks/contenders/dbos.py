"""DBOS, whose workflows are called in this process and with no queue: its fastest way."""

import time
from contextlib import asynccontextmanager

from dbos import DBOS

from benchmarks.contenders import Contender
from benchmarks.contenders.workloads import STEPS


@DBOS.step()
async def same(value):
    return value


@DBOS.workflow()
async def stepping():
    for step in range(STEPS):
        await same(step)


@DBOS.workflow()
async def waiting(number):
    await same(number)
    Entry.arrived(number)
    return await same(await DBOS.recv_async("go"))


@DBOS.step()
async def write(items):
    for _ in range(items):
        await DBOS.write_stream_async("default", time.monotonic())


@DBOS.workflow()
async def emitting(items):
    """From a step, where DBOS records no call for each item."""
    await write(items)


class Entry(Contender):
    arrived = None

    @asynccontextmanager
    async def connected(self):
        DBOS(config={"name": "bench", "system_database_url": self.url, "log_level": "ERROR"})
        DBOS.launch()
        try:
            yield
        finally:
            DBOS.destroy()

    @asynccontextmanager
    async def serving_streams(self):
        yield emitting

    async def run_steps(self):
        await stepping()

    @asynccontextmanager
    async def serving_flows(self, arrived):
        Entry.arrived = arrived

        async def start(number):
            handle = await DBOS.start_workflow_async(waiting, number)

            async def finish():
                await DBOS.send_async(handle.workflow_id, number, "go")
                return await handle.get_result()

            return finish

        yield start
