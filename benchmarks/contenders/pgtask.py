"""pgtask, whose Rust core runs in the worker's process."""

from contextlib import asynccontextmanager

from pgtask import Client, TaskRegistry, Worker

from benchmarks.contenders import CONCURRENCY, Contender
from benchmarks.contenders.background import background
from benchmarks.tally import tally

tasks = TaskRegistry()


@tasks.task("noop")
async def noop(task, number):
    tally.mark(number)


class Entry(Contender):
    drain_jobs = 3_000
    candidates = (
        {"connections": 10, "analyze": True},
        {"connections": 10, "analyze": False},
        {"connections": 30, "analyze": True},
    )
    count_waiting = "SELECT count(*) FROM pgtask.tasks WHERE state = 'pending'"
    count_completed = "SELECT count(*) FROM pgtask.tasks WHERE state = 'succeeded'"

    @asynccontextmanager
    async def connected(self):
        self.client = await Client.connect(self.url)
        yield

    async def install(self):
        await self.client.migrate()

    async def enqueue(self, number):
        await self.client.enqueue(noop.request(number))

    async def enqueue_many(self, numbers):
        await self.client.enqueue_many([noop.request(number) for number in numbers])

    def working(self):
        connections = self.settings["connections"]
        worker = Worker(self.url, tasks, concurrency=CONCURRENCY, max_query_connections=connections)
        return background(worker.run())
