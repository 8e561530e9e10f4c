"""Huey's SQLite storage with fsync on. It is synchronous: its workers are threads."""

from contextlib import asynccontextmanager

from huey import CySqliteHuey, SqliteHuey

from benchmarks.contenders import Contender
from benchmarks.tally import tally


def noop(number):
    tally.mark(number)


class Entry(Contender):
    drain_jobs = 5_000
    candidates = (
        {"driver": "cysqlite", "threads": 1},
        {"driver": "sqlite3", "threads": 1},
        {"driver": "cysqlite", "threads": 4},
        {"driver": "cysqlite", "threads": 100},
    )
    count_waiting = "SELECT count(*) FROM task"

    @asynccontextmanager
    async def connected(self):
        kind = {"sqlite3": SqliteHuey, "cysqlite": CySqliteHuey}[self.settings["driver"]]
        self.huey = kind(filename=self.url.removeprefix("sqlite:///"), fsync=True, results=False)
        self.noop = self.huey.task()(noop)
        try:
            yield
        finally:
            self.huey.storage.close()

    async def enqueue(self, number):
        self.noop(number)

    def sync_enqueuer(self):
        return self.noop

    async def enqueue_many(self, numbers):
        for number in numbers:  # It has no bulk insert: `map` is this loop.
            self.noop(number)

    @asynccontextmanager
    async def working(self):
        consumer = self.huey.create_consumer(
            workers=self.settings["threads"],
            periodic=False,
            initial_delay=self.settings.get("poll", 0.1),
            backoff=1,
        )
        consumer.start()
        try:
            yield
        finally:
            consumer.stop(graceful=True)

    async def completed(self, database, enqueued):
        """Huey deletes a job before it runs it, and here stores nothing afterwards."""
        return enqueued - await database.value(self.count_waiting)
