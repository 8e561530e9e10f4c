"""The ceiling on SQLite: one commit settles a batch and claims the next.

It has no leases, retries, priorities, types or notifications, and it blocks the event loop.
"""

import asyncio
import sqlite3
from contextlib import asynccontextmanager, closing

from benchmarks.contenders import CONCURRENCY, Contender
from benchmarks.contenders.background import background
from benchmarks.tally import tally

SCHEMA = """
PRAGMA journal_mode = WAL;
CREATE TABLE jobs (
    id INTEGER PRIMARY KEY,
    state TEXT NOT NULL DEFAULT 'available',
    number INTEGER NOT NULL
);
CREATE INDEX available ON jobs (id) WHERE state = 'available';
"""

CLAIM = f"""
UPDATE jobs SET state = 'running'
WHERE id IN (SELECT id FROM jobs WHERE state = 'available' ORDER BY id LIMIT {CONCURRENCY})
RETURNING id, number
"""


async def noop(number):
    tally.mark(number)


class Entry(Contender):
    count_waiting = "SELECT count(*) FROM jobs WHERE state = 'available'"
    count_completed = "SELECT count(*) FROM jobs WHERE state = 'completed'"

    @asynccontextmanager
    async def connected(self):
        path = self.url.removeprefix("sqlite:///")
        with closing(sqlite3.connect(path, isolation_level="IMMEDIATE")) as self.connection:
            self.connection.execute("PRAGMA synchronous = FULL")
            yield

    async def install(self):
        self.connection.executescript(SCHEMA)

    async def enqueue_many(self, numbers):
        with self.connection:
            self.connection.executemany("INSERT INTO jobs (number) VALUES (?)", zip(numbers))

    def working(self):
        return background(self.drain())

    async def drain(self):
        rows = []
        while rows := self.settle_and_claim([row[:1] for row in rows]):
            await asyncio.gather(*(noop(number) for _, number in rows))

    def settle_and_claim(self, ids):
        with self.connection:
            self.connection.executemany("UPDATE jobs SET state = 'completed' WHERE id = ?", ids)
            return self.connection.execute(CLAIM).fetchall()
