"""Procrastinate on psycopg 3."""

from contextlib import asynccontextmanager

from procrastinate import App, PsycopgConnector

from benchmarks.contenders import CONCURRENCY, Contender
from benchmarks.contenders.background import background
from benchmarks.tally import tally


async def noop(number):
    tally.mark(number)


class Entry(Contender):
    drain_jobs = 1_000
    candidates = (
        {"pool_size": 4, "delete_jobs": "never", "analyze": False},
        {"pool_size": 4, "delete_jobs": "never", "analyze": True},
        {"pool_size": 2, "delete_jobs": "never", "analyze": False},
        {"pool_size": 10, "delete_jobs": "never", "analyze": False},
        {"pool_size": 4, "delete_jobs": "successful", "analyze": False},
    )
    count_waiting = "SELECT count(*) FROM procrastinate_jobs WHERE status = 'todo'"

    @asynccontextmanager
    async def connected(self):
        size = self.settings["pool_size"]
        self.app = App(connector=PsycopgConnector(conninfo=self.url, min_size=size, max_size=size))
        self.noop = self.app.task(name="noop")(noop)
        async with self.app.open_async():
            yield

    async def install(self):
        await self.app.schema_manager.apply_schema_async()

    async def enqueue(self, number):
        await self.noop.defer_async(number=number)

    async def enqueue_many(self, numbers):
        await self.noop.batch_defer_async(*({"number": number} for number in numbers))

    def working(self):
        return background(
            self.app.run_worker_async(
                concurrency=CONCURRENCY,
                delete_jobs=self.settings["delete_jobs"],
                install_signal_handlers=False,
            )
        )

    async def completed(self, database, enqueued):
        """A success may be stored by deleting the row, so count those that are something else."""
        others = "SELECT count(*) FROM procrastinate_jobs WHERE status <> 'succeeded'"
        return enqueued - await database.value(others)
