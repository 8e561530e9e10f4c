"""PgQueuer on asyncpg, with its default durable tables."""

from contextlib import AsyncExitStack, asynccontextmanager

import asyncpg
from pgqueuer import Queries, QueueManager

from benchmarks.contenders import CONCURRENCY, Contender
from benchmarks.contenders.background import background
from benchmarks.tally import tally


class Entry(Contender):
    drain_jobs = 10_000
    # It refuses a batch of more than half the concurrency.
    candidates = (
        {"batch_size": 50, "worker_pool": True, "analyze": True},
        {"batch_size": 50, "worker_pool": True, "analyze": False},
        {"batch_size": 50, "worker_pool": False, "analyze": False},
        {"batch_size": 25, "worker_pool": True, "analyze": False},
        {"batch_size": 10, "worker_pool": False, "analyze": False},
    )
    count_waiting = "SELECT count(*) FROM pgqueuer WHERE status = 'queued'"
    count_completed = "SELECT count(*) FROM pgqueuer_log WHERE status = 'successful'"

    @asynccontextmanager
    async def connected(self):
        async with AsyncExitStack() as stack:
            connection = await asyncpg.connect(self.url)
            stack.push_async_callback(connection.close)
            pool = await stack.enter_async_context(asyncpg.create_pool(self.url, min_size=2))
            self.direct = Queries.from_asyncpg_connection(connection)
            self.pooled = Queries.from_asyncpg_pool(pool)
            yield

    async def install(self):
        await self.direct.install()

    async def enqueue(self, number):
        await self.direct.enqueue("noop", b"%d" % number)

    async def enqueue_among_others(self, number):
        await self.pooled.enqueue("noop", b"%d" % number)

    async def enqueue_many(self, numbers):
        payloads = [b"%d" % number for number in numbers]
        await self.direct.enqueue(["noop"] * len(payloads), payloads, [0] * len(payloads))

    def working(self):
        manager = QueueManager(self.pooled if self.settings["worker_pool"] else self.direct)

        @manager.entrypoint("noop")
        async def noop(job):
            tally.mark(int(job.payload))

        return background(
            manager.run(
                batch_size=self.settings["batch_size"],
                max_concurrent_tasks=self.settings.get("max_concurrent_tasks", CONCURRENCY),
            )
        )
