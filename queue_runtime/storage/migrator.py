"""Migrating a database that is in use: taking locks briefly, waiting, and building indexes.

What is left to do is read from the database each time. So any number of processes may migrate at
once, and any of them may die at any point.
"""

import asyncio
import contextlib
import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from functools import partial

from queue_runtime.driver import Access, Rows
from queue_runtime.driver.dialect import TABLE_PREFIX
from queue_runtime.errors import Contended, DatabaseError, DatabaseUnavailable, QueueError
from queue_runtime.event_loop import start_task
from queue_runtime.storage import migrations
from queue_runtime.storage.migrations import Index, Migration, Rewrite
from queue_runtime.storage.operation import query
from queue_runtime.storage.store import Store

logger = logging.getLogger("queue_runtime")

PAUSE = 0.25
"""The mean time between two looks at what a migration waits for."""
PATIENCE = 60.0
"""How long opening waits for the tables, unless the runtime has a timeout."""
SETTLING_TIME = 3.0
"""How long a runtime is open before it builds indexes. A short-lived one would leave mid-build."""
_BUILD_TIMEOUT = 86400.0
_ROWS_PER_REWRITE = 5000


class Migrator:
    def __init__(self, store: Store, progress: Callable[[str], object] | None = None) -> None:
        self._store = store
        self._dialect = store.bound.driver.dialect
        self._progress = progress or partial(logger.info, "%s")
        self._said = ""

    async def change_tables(self, to: int, patience: float = math.inf) -> None:
        """Bring the schema to version `to`, all but its slow indexes."""
        version, _ = await self._store.read(migrations.versions())
        if not version:
            self._say("Creating the tables.")
            await self._store.write(partial(migrations.migrate, to))
            return
        deadline = time.monotonic() + patience
        for migration in migrations.between(self._dialect, version, to):
            await self._store.read(migrations.refuse_live_workers())
            self._say(f"Applying {migration.name}.")
            for rewrite in migration.rewrites():
                await self._rewrite(rewrite)
            while not await self._tried(migration):
                await self._outwait_users(migration, deadline)

    async def build_indexes(self) -> None:
        ddl = self._dialect.ddl
        while unbuilt := await self._store.read(migrations.unbuilt()):
            index, begun = next(iter(unbuilt.items()))
            if await self._report_builders(index):
                await _pause()
            elif not ddl.builders or unbuilt == await self._store.read(migrations.unbuilt()):
                # It was read twice, since a builder that has just finished leaves no other trace.
                await self._build(index, broken=begun)

    async def _rewrite(self, rewrite: Rewrite) -> None:
        """A batch to a transaction, so that the migration's own finds nothing left to rewrite."""
        sql, table, column = rewrite
        next_batch = f"""
            SELECT max({column}) FROM (
                SELECT {column} FROM {{{table}}} WHERE {column} > :after
                ORDER BY {column} LIMIT {_ROWS_PER_REWRITE}
            ) AS batch
        """
        after = 0
        while last := (await self._store.read(query(next_batch, after=after)))[0][0]:
            started = time.monotonic()
            await self._store.write(partial(query, sql, after=after, last=last))
            await asyncio.sleep(time.monotonic() - started)  # other writers get half of the time
            after = last

    async def _tried(self, migration: Migration) -> bool:
        with contextlib.suppress(Contended):
            await self._store.write(partial(migrations.change_tables, migration), patient=False)
            return True
        return False

    async def _outwait_users(self, migration: Migration, deadline: float) -> None:
        """Each try holds the queue up for a moment, so none is made while it is sure to fail."""
        sql, tables = self._dialect.ddl.users, migration.older_tables()
        first = {id for id, _ in await self._about(sql, tables)}
        while True:
            await _pause()
            users = {text for id, text in await self._about(sql, tables) if id in first}
            whom = f"the transaction of {' and of '.join(sorted(users))}" if users else "a lock"
            if time.monotonic() > deadline:
                raise DatabaseUnavailable(
                    f"{migration.name} is still waiting for {whom}; end that, or run"
                    " `queue-runtime migrate`, which waits for as long as it takes"
                )
            if not users:
                return
            self._say(f"Waiting for {whom}.")

    async def _build(self, index: Index, *, broken: bool) -> None:
        self._say(f"{'Rebuilding' if broken else 'Building'} {TABLE_PREFIX}{index.name}.")
        building = start_task(self._run(index.statements(self._dialect, broken=broken)))
        try:
            while not (await asyncio.wait([building], timeout=4 * PAUSE))[0]:
                await self._report_builders(index)
        finally:
            building.cancel()
            await asyncio.wait([building])
        try:
            building.result()
        except Contended:
            await _pause()  # two processes began at the same moment, and Postgres stopped this one

    async def _run(self, statements: list[str]) -> None:
        """A build has a connection to itself, on which it may take as long as it needs."""
        started = time.monotonic()
        async with contextlib.aclosing(await self._store.another(1, _BUILD_TIMEOUT)) as store:
            for sql in statements:
                await store.database.run(store.bound.queries(query(sql), set()), Access.ONE_WRITE)
        if not self._dialect.locks_rows:
            # The writers that waited for this index go before the next. The longer they have
            # waited, the less often they try.
            await asyncio.sleep(min(2 * (time.monotonic() - started), PAUSE))

    async def _report_builders(self, index: Index) -> bool:
        builders = await self._about(self._dialect.ddl.builders, [index.table])
        if builders:
            self._say(f"{TABLE_PREFIX}{index.name}: {'; '.join(text for (text,) in builders)}.")
        return bool(builders)

    async def _about(self, sql: str | None, tables: Sequence[str]) -> Rows:
        if sql is None:
            return []
        reads = (query(sql, table=self._dialect.table(table)) for table in tables)
        return [row for read in reads for row in await self._store.read(read)]

    def _say(self, sentence: str) -> None:
        if sentence != self._said:
            self._said = sentence
            self._progress(sentence)


async def on_opening(store: Store, timeout: float | None) -> None:
    """Apply what is pending. The slow indexes are left for `finish_in_background`."""
    try:
        latest = migrations.target(store.bound.driver.dialect)
        await Migrator(store).change_tables(latest, timeout or PATIENCE)
    except DatabaseError as error:
        raise type(error)(f"could not create or upgrade the tables: {error}") from error


async def finish_in_background(store: Store) -> None:
    """Build the indexes that are missing. It runs beside a runtime that may migrate."""
    await asyncio.sleep(SETTLING_TIME)
    while True:
        try:
            return await Migrator(store).build_indexes()
        except DatabaseUnavailable:
            await asyncio.sleep(PATIENCE)
        except QueueError as error:
            logger.warning("could not build an index (%s); run `queue-runtime migrate`", error)
            return None


async def _pause() -> None:
    await asyncio.sleep(random.uniform(0.5, 1.5) * PAUSE)
