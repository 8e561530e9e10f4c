"""The ceiling on Postgres: one statement settles a batch and claims the next.

It has no leases, retries, priorities, types or notifications.
"""

import asyncio
from contextlib import asynccontextmanager

import asyncpg

from benchmarks.contenders import CONCURRENCY, Contender
from benchmarks.contenders.background import background
from benchmarks.tally import tally

SCHEMA = """
CREATE TABLE jobs (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    state text NOT NULL DEFAULT 'available',
    number integer NOT NULL
);
CREATE INDEX ON jobs (id) WHERE state = 'available';
"""

SETTLE_AND_CLAIM = f"""
WITH settled AS (UPDATE jobs SET state = 'completed' WHERE id = ANY($1::bigint[]))
UPDATE jobs SET state = 'running'
WHERE id = ANY(ARRAY(
    SELECT id FROM jobs WHERE state = 'available'
    ORDER BY id LIMIT {CONCURRENCY} FOR UPDATE SKIP LOCKED
))
RETURNING id, number
"""


async def noop(number):
    tally.mark(number)


class Entry(Contender):
    count_waiting = "SELECT count(*) FROM jobs WHERE state = 'available'"
    count_completed = "SELECT count(*) FROM jobs WHERE state = 'completed'"

    @asynccontextmanager
    async def connected(self):
        # On a table this small the planner would rather scan than look up a hundred ids.
        self.connection = await asyncpg.connect(self.url, server_settings={"enable_seqscan": "off"})
        try:
            yield
        finally:
            await self.connection.close()

    async def install(self):
        await self.connection.execute(SCHEMA)

    async def enqueue_many(self, numbers):
        insert = "INSERT INTO jobs (number) SELECT unnest($1::integer[])"
        await self.connection.execute(insert, list(numbers))

    def working(self):
        return background(self.drain())

    async def drain(self):
        rows = []
        while rows := await self.connection.fetch(SETTLE_AND_CLAIM, [row[0] for row in rows]):
            await asyncio.gather(*(noop(number) for _, number in rows))
