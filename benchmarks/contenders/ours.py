"""queue-runtime at its defaults. The setting `workload` picks the tasks that it registers."""

import asyncio
from contextlib import asynccontextmanager
from functools import partial

from benchmarks import tally
from benchmarks.contenders import CONCURRENCY, Contender, workloads
from queue_runtime import Call, ProcessPool, Runtime


class Entry(Contender):
    flows = 3_000
    count_waiting = "SELECT count(*) FROM queue_runtime_jobs WHERE state = 'available'"

    def __init__(self, url, settings):
        super().__init__(url, settings)
        options = dict(settings)
        self.runtime = Runtime(url, **options.pop("runtime", {}))
        self.slots = options.pop("slots", CONCURRENCY)
        self.end_state = options.pop("end_state", "completed")
        self.children = options.pop("children", None)
        options.pop("uvloop", None)
        register = getattr(workloads, options.pop("workload", "plain"))
        self.task, self.call = register(self.runtime, **options)
        self.measured_after = 0  # Rows up to this id are only there to be in the way.

    def connected(self):
        return self.runtime

    async def enqueue(self, number):
        return await self.runtime.enqueue(self.call(number))

    async def enqueue_many(self, numbers):
        if self.call is None:
            return await asyncio.to_thread(lambda: [self.task.delay(n) for n in numbers])
        return await self.runtime.enqueue_many([self.call(number) for number in numbers])

    def sync_enqueuer(self):
        """On a runtime that nobody has opened."""
        return Runtime(self.url).task(workloads.noop).enqueue_sync

    async def enqueue_foreign(self, number):
        await self.runtime.enqueue(Call("known_to_no_worker", {"number": number}))

    def working(self):
        pool = ProcessPool(self.children, deps=partial(tally.attach, tally.tally.path))
        return self.runtime.worker(concurrency=self.slots, process_pool=pool)

    @asynccontextmanager
    async def serving_flows(self, arrived):
        async def start(number):
            handle = await self.enqueue(number)

            async def finish():
                await handle.signal("go", number)
                return await handle.result()

            return finish

        async with self.runtime.worker(deps=arrived):
            yield start

    @asynccontextmanager
    async def serving_streams(self):
        async def run(items):
            await (await self.enqueue(items)).result()

        async with self.runtime.worker():
            yield run

    async def completed(self, database, enqueued):
        if self.end_state == "deleted":
            return enqueued - await database.value("SELECT count(*) FROM queue_runtime_jobs")
        return await database.value(
            f"SELECT count(CASE WHEN state = '{self.end_state}' THEN 1 END) FROM queue_runtime_jobs"
            f" WHERE id > {self.measured_after}"
        )
