"""Copying a whole queue to another database.

It knows no table by its columns, so it carries whatever the migrations have made. Until the copy
has been verified, the target has a row in `migrations` for which all code refuses to open it.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable

from queue_runtime.driver import Query, Rows
from queue_runtime.driver.dialect import TABLE_PREFIX
from queue_runtime.errors import ConfigurationError, DatabaseError, SchemaError
from queue_runtime.storage import migrations
from queue_runtime.storage.migrations import UNFINISHED_COPY
from queue_runtime.storage.migrator import Migrator
from queue_runtime.storage.operation import Operation, dialect, query
from queue_runtime.storage.store import Store
from queue_runtime.storage.tables import Digest, Table, Tables

TIMEOUT = 3600.0
REPORT_INTERVAL = 1.0
_LEFT_BEHIND = {"migrations", "workers", "leader", "messages"}
"""These tables describe a database and its processes, and not the queue in it."""


class Copier:
    def __init__(self, source: Store, target: Store, progress: Callable[[str], object]) -> None:
        self._source = Tables(source)
        self._target = Tables(target)
        self._say = progress

    async def run(self) -> dict[str, int]:
        """Gives the number of rows in each table."""
        source = self._source
        tables = [await source.describe(name) for name in await self._check_source()]
        stamps = await source.stamps(tables)
        last_id = await source.last_id(await source.describe("jobs"), "id")
        await self._take_target(last_id)
        digests = [await self._copy(table, last_id) for table in tables]
        for table, digest in zip(tables, digests, strict=True):
            await self._verify(table, digest)
        if await source.stamps(tables) != stamps:
            await self._compare_source(tables, digests)
        await _refuse_workers(source)
        await self._finish(tables)
        return {table.name: digest.rows for table, digest in zip(tables, digests, strict=True)}

    async def _check_source(self) -> list[str]:
        """Gives the names of its tables."""
        source = self._source
        version, _ = await source.store.read(migrations.versions())
        if not version:
            raise SchemaError(f"{source.url} has no queue-runtime tables, so nothing to copy")
        if version > migrations.target(source.dialect):
            raise SchemaError(
                f"{source.url} has schema version {version}, of which this code would copy only a"
                " part; upgrade queue-runtime"
            )
        if await source.identity() == await self._target.identity():
            raise ConfigurationError(f"{source.url} and {self._target.url} are the same queue")
        await _refuse_workers(source)
        return _names(source, version)

    async def _take_target(self, last_id: int) -> None:
        """Leave it with empty tables of the latest version, marked as unfinished."""
        target = self._target
        latest = migrations.target(target.dialect)
        if await target.store.read(_refuse_jobs(target.url)):
            await _refuse_workers(target)

        def take() -> Operation[None]:
            if (yield from _refuse_jobs(target.url)):
                yield from query(_UNMARK)
            yield from migrations.migrate()
            for name in _names(target, latest):
                yield from query(target.bulk.clear(target.dialect.table(name)))
            # A process that is already open can still enqueue here. Its ids will be above these.
            jobs = target.dialect.table("jobs")
            if last_id:
                yield from query(target.bulk.set_last_id(jobs, "id"), last=last_id)
            yield from query(
                "INSERT INTO {migrations} (version, name, oldest_code) VALUES (:v, :name, :v)",
                v=UNFINISHED_COPY,
                name=str(last_id),
            )

        await target.store.write(take)

    async def _copy(self, table: Table, last_id: int) -> Digest:
        known = dict((await self._target.describe(table.name)).columns)
        if unknown := [name for name, _ in table.columns if name not in known]:
            raise SchemaError(
                f"{TABLE_PREFIX}{table.name} in {self._source.url} has the column {unknown[0]!r},"
                " which no migration made and a copy would lose"
            )
        digest = Digest()
        async with contextlib.aclosing(self._pages("Copying", self._source, table)) as pages:
            async for page in pages:
                if table.name == "jobs" and page[-1][0] > last_id:
                    raise self._written_to(table)
                digest = digest.add(page)
                try:
                    await self._target.insert(table, page)
                except DatabaseError as error:
                    raise type(error)(f"could not copy {table.name}: {error}") from error
        return digest

    async def _verify(self, table: Table, copied: Digest) -> None:
        theirs = (await self._target.describe(table.name))._replace(columns=table.columns)
        if (found := await self._digest("Verifying", self._target, theirs)) != copied:
            raise DatabaseError(
                f"{TABLE_PREFIX}{table.name} in {self._target.url} differs from what was written"
                f" ({found.rows:,} rows, of {copied.rows:,}); is something else using it?"
            )

    async def _compare_source(self, tables: list[Table], digests: list[Digest]) -> None:
        """Something has written to its database, but perhaps only to other tables."""
        for table, copied in zip(tables, digests, strict=True):
            if await self._digest("Rereading", self._source, table) != copied:
                raise self._written_to(table)

    def _written_to(self, table: Table) -> DatabaseError:
        return DatabaseError(
            f"{self._source.url} was written to during the copy (its {table.name} changed); stop"
            " all that enqueues or changes jobs, and run the copy again"
        )

    async def _finish(self, tables: list[Table]) -> None:
        source, target = self._source, self._target
        last: list[Query] = []
        for table in tables:
            name = target.dialect.table(table.name)
            await target.run(map(Query, target.bulk.filled(name)))
            for column in (await target.describe(table.name)).numbered:
                theirs = await target.last_id(table._replace(numbered=[column]), column)
                if id := max(theirs, await source.last_id(table, column)):
                    sql = target.bulk.set_last_id(name, column)
                    last.append(target.dialect.render(sql, {"last": id}))
        # Older code that was shut out of these jobs stays shut out.
        raising = """
            UPDATE {migrations} SET oldest_code = :oldest
            WHERE version = :version AND oldest_code < :oldest
        """
        for version, oldest in await source.ask("SELECT version, oldest_code FROM {migrations}"):
            last.append(target.dialect.render(raising, {"version": version, "oldest": oldest}))
        await target.run([*last, target.dialect.render(_UNMARK, {})])
        await Migrator(target.store, self._say).build_indexes()

    async def _digest(self, doing: str, tables: Tables, table: Table) -> Digest:
        digest = Digest()
        async with contextlib.aclosing(self._pages(doing, tables, table)) as pages:
            async for page in pages:
                digest = digest.add(page)
        return digest

    async def _pages(self, doing: str, tables: Tables, table: Table) -> AsyncGenerator[Rows, None]:
        """The next page is read while the caller works on this one."""
        ((total,),) = await tables.ask(f"SELECT count(*) FROM {{{table.name}}}")
        pages, done, report_at = tables.pages(table), 0, 0.0
        reading = asyncio.ensure_future(anext(pages, None))
        try:
            while page := await reading:
                reading = asyncio.ensure_future(anext(pages, None))
                yield page
                done += len(page)
                if done == total or time.monotonic() >= report_at:
                    report_at = time.monotonic() + REPORT_INTERVAL
                    self._say(f"{doing} {table.name}: {done:,} of {total:,}.")
        finally:
            reading.cancel()
            await asyncio.gather(reading, return_exceptions=True)


_UNMARK = f"DELETE FROM {{migrations}} WHERE version = {UNFINISHED_COPY}"


def _names(tables: Tables, version: int) -> list[str]:
    applied = migrations.between(tables.dialect, 0, version)
    return [name for m in applied for name in m.new_tables() if name not in _LEFT_BEHIND]


def _refuse_jobs(url: str) -> Operation[bool]:
    """The jobs of an unfinished copy do not count. Gives whether the tables exist."""
    own = yield from dialect()
    if not (yield from query(own.table_exists, name=f"{TABLE_PREFIX}migrations")):
        return False
    mark = yield from query(f"SELECT name FROM {{migrations}} WHERE version = {UNFINISHED_COPY}")
    copied = int(mark[0][0]) if mark else 0
    if (yield from query("SELECT 1 FROM {jobs} WHERE id > :copied LIMIT 1", copied=copied)):
        whose = f" that were enqueued during an earlier copy (ids above {copied})" if mark else ""
        raise ConfigurationError(f"{url} has jobs{whose}; copy into a database that has none")
    return True


async def _refuse_workers(tables: Tables) -> None:
    """A worker that has stopped may still be finishing jobs, until its last lease ends."""
    if live := await tables.ask(
        """
        SELECT id FROM {workers} AS holder WHERE expires_at > {now}
        AND (stopped IS NULL OR EXISTS (SELECT 1 FROM {jobs} WHERE worker = holder.id)) ORDER BY id
        """
    ):
        raise ConfigurationError(
            f"{tables.url} has live workers ({', '.join(id for (id,) in live)}); stop them, or"
            " wait until the lease of a killed one has ended"
        )
