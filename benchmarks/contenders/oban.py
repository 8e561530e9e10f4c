"""Oban for Python, the open-source edition."""

from contextlib import asynccontextmanager

from oban import Oban, schema, worker

from benchmarks.contenders import CONCURRENCY, Contender
from benchmarks.tally import tally


@worker(queue="default")
class Noop:
    async def process(self, job):
        tally.mark(job.args["number"])


class Entry(Contender):
    drain_jobs = 5_000
    candidates = (
        {"debounce_interval": 0, "analyze": False},
        {"debounce_interval": 0.005, "analyze": False},
        {"debounce_interval": 0.001, "analyze": False},
        {"debounce_interval": 0.005, "analyze": True},
    )
    count_waiting = "SELECT count(*) FROM oban_jobs WHERE state = 'available'"
    count_completed = "SELECT count(*) FROM oban_jobs WHERE state = 'completed'"

    @asynccontextmanager
    async def connected(self):
        self.pool = await Oban.create_pool(self.url, min_size=2, max_size=10)
        self.client = Oban(pool=self.pool)
        try:
            yield
        finally:
            await self.pool.close()

    async def install(self):
        await schema.install(self.pool)

    async def enqueue(self, number):
        await self.client.enqueue(Noop.new({"number": number}))

    async def enqueue_many(self, numbers):
        await self.client.enqueue_many([Noop.new({"number": number}) for number in numbers])

    def working(self):
        queue = {"limit": CONCURRENCY, "debounce_interval": self.settings["debounce_interval"]}
        return Oban(pool=self.pool, queues={"default": queue})
