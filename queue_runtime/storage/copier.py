"""Copying a whole queue to another database.

It learns each table's columns from the database, so it carries whatever the migrations have made.
Until the copy has been verified, the target has a row in `migrations` for which all code refuses
to open it.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from queue_runtime.driver import TABLE_PREFIX, Access, Bulk, Columns, Queries, Query, Rows, redact
from queue_runtime.errors import ConfigurationError, DatabaseError, SchemaError
from queue_runtime.storage import migrations
from queue_runtime.storage.migrations import CLOSED, UNFINISHED_COPY
from queue_runtime.storage.migrator import Migrator
from queue_runtime.storage.operation import Operation, dialect, query
from queue_runtime.storage.store import Store

PAGE_ROWS = 4000
PAGE_SIZE = 2_000_000
"""A page ends after this much text, so that memory stays flat however large the jobs are."""

_IS_CLOSED = (
    "this queue was closed when it was copied to another database; use that one, or run"
    " `queue-runtime reopen`"
)
_TYPES = {"text": str, "real": float, "double precision": float}
_TYPES |= dict.fromkeys(["smallint", "integer", "bigint"], int)


class Table(NamedTuple):
    """`numbered` are the columns whose numbers come from a sequence."""

    name: str
    columns: Columns
    key: list[str]
    numbered: list[str]


class Digest(NamedTuple):
    """Of rows in any order, since two databases may keep a table by different keys."""

    rows: int = 0
    total: int = 0

    def add(self, page: Rows) -> "Digest":
        # The hashes of tuples are too regular to be summed. Those of strings are not.
        hashes = map(hash, map(hex, map(hash, map(tuple, page))))
        return Digest(self.rows + len(page), self.total + sum(hashes))


class Tables:
    """Those of one database."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.url = redact(store.bound.driver.url)
        self.dialect = store.bound.driver.dialect
        self.bulk: Bulk = store.bound.driver.bulk()

    async def ask(self, sql: str, **params: Any) -> Rows:
        return await self.store.read(query(sql, **params))

    async def describe(self, name: str) -> Table:
        found = await self.ask(self.bulk.columns, table=self.dialect.table(name))
        with suppress(KeyError):
            columns = tuple((column, _TYPES[type.lower()]) for column, type, *_ in found)
            if key := sorted((place, column) for column, _, place, _ in found if place):
                numbered = [column for column, *_, is_numbered in found if is_numbered]
                return Table(name, columns, [column for _, column in key], numbered)
        raise SchemaError(
            f"{TABLE_PREFIX}{name} in {self.url} is not as its migrations made it: it must exist,"
            " and have a primary key and only numbers and text"
        )

    async def identity(self) -> list[tuple[Any, ...]]:
        found = await self.ask(self.bulk.identity, table=self.dialect.table("jobs"))
        return list(map(tuple, found))

    async def stamps(self, tables: Iterable[Table], *, as_writer: bool) -> list[tuple[Any, ...]]:
        """Taken `as_writer`, they stay the same through our own changes to the schema."""
        stamps: list[tuple[Any, ...]] = []
        for table in tables:
            stamp = partial(query, self.bulk.stamp(self.dialect.table(table.name)))
            found = await (self.store.write(stamp) if as_writer else self.store.read(stamp()))
            stamps += map(tuple, found)
        return stamps

    def close(self, copy_url: str) -> Operation[None]:
        """Opening fails from now on, and so does any write by a process that is open already."""
        yield from self.reopen()
        yield from query(
            "INSERT INTO {migrations} (version, name, oldest_code) VALUES (:v, :url, :v)",
            v=CLOSED,
            url=copy_url,
        )
        for sql in self.bulk.close((yield from self._written_tables()), _IS_CLOSED):
            yield from query(sql)

    def reopen(self) -> Operation[bool]:
        """Gives whether it was closed."""
        if not (yield from _is_closed()):
            return False
        yield from query(f"DELETE FROM {{migrations}} WHERE version = {CLOSED}")
        for sql in self.bulk.reopen((yield from self._written_tables())):
            yield from query(sql)
        return True

    def _written_tables(self) -> Operation[list[str]]:
        names = _names(self, (yield from _own_version()))
        return [self.dialect.table(name) for name in [*names, "workers"]]

    async def last_id(self, table: Table, column: str) -> int:
        """The highest that was ever used, even by a row that has since been deleted."""
        asked = [f"SELECT max({column}) FROM {{{table.name}}}"]
        if column in table.numbered:
            asked.append(self.bulk.last_id(self.dialect.table(table.name), column))
        return max([int((await self.ask(sql))[0][0] or 0) for sql in asked])

    async def pages(self, table: Table) -> AsyncIterator[Rows]:
        """Each page is a read of its own, so no snapshot is kept for long."""
        names = [name for name, _ in table.columns]
        texts = [name for name, cls in table.columns if cls is str]
        size = " + ".join(["0", *(f"coalesce({self.dialect.length}({t}), 0)" for t in texts)])
        key = ", ".join(table.key)
        after: dict[str, Any] = {}
        while True:
            where = f"WHERE ({key}) > ({', '.join(f':{name}' for name in after)})" if after else ""
            rest = f"FROM {{{table.name}}} {where} ORDER BY {key} LIMIT :page_rows"
            count = await self._fitting(f"SELECT {size} {rest}", after)
            page = await self.ask(f"SELECT {', '.join(names)} {rest}", **after, page_rows=count)
            if not page:
                return
            after = {name: page[-1][names.index(name)] for name in table.key}
            yield page

    async def _fitting(self, sql: str, after: dict[str, Any]) -> int:
        """How many rows make a page. A short look comes first, as SQLite reads what it measures."""
        for most in (16, 256, PAGE_ROWS):
            sizes = accumulate(size for (size,) in await self.ask(sql, **after, page_rows=most))
            if (count := len(list(takewhile(PAGE_SIZE.__ge__, sizes)))) < most:
                break
        return max(count, 1)

    async def insert(self, table: Table, page: Rows) -> None:
        values: Sequence[Sequence[Any]] = list(zip(*page, strict=True))
        await self.run(self.bulk.insert(self.dialect.table(table.name), table.columns, values))

    async def run(self, queries: Iterable[Query]) -> None:
        def each() -> Queries[None]:
            for one in queries:  # noqa: UP028 (an iterator cannot be sent the rows)
                yield one

        await self.store.database.run(each(), Access.TRANSACTION)


TIMEOUT = 3600.0
REPORT_INTERVAL = 1.0
_LEFT_BEHIND = {"migrations", "workers", "leader", "messages"}
"""These tables describe a database and its processes, and not the queue in it."""


class Copier:
    def __init__(self, source: Store, target: Store, progress: Callable[[str], object]) -> None:
        self._source = Tables(source)
        self._target = Tables(target)
        self._say = progress

    async def run(self, *, close_source: bool) -> dict[str, int]:
        """Gives the number of rows in each table."""
        source = self._source
        version = await self._check_source()
        tables = [await source.describe(name) for name in _names(source, version)]
        stamps = await source.stamps(tables, as_writer=close_source)
        last_id = await source.last_id(await source.describe("jobs"), "id")
        await self._take_target(last_id)
        digests = [await self._copy(table, last_id) for table in tables]
        for table, digest in zip(tables, digests, strict=True):
            await self._verify(table, digest)
        async with self._closing_source() if close_source else contextlib.nullcontext():
            if await source.stamps(tables, as_writer=close_source) != stamps:
                await self._compare_source(tables, digests)
            await _refuse_workers(source)
        await self._finish(tables, version)
        return {table.name: digest.rows for table, digest in zip(tables, digests, strict=True)}

    @contextlib.asynccontextmanager
    async def _closing_source(self) -> AsyncIterator[None]:
        """It is closed before the last look at it, so that no write can come after that look."""
        source = self._source
        was_closed = await source.store.read(_is_closed())
        await _refuse_workers(source)
        self._say("Closing the source.")
        try:
            await source.store.write(partial(source.close, self._target.url))
        except DatabaseError as error:
            raise type(error)(
                f"could not close the source: {error}. Copy as the role that owns its tables, or"
                " with --keep-source-open"
            ) from error
        try:
            yield
        except Exception:
            if not was_closed:
                await source.store.write(source.reopen)
            raise

    async def _check_source(self) -> int:
        """Gives its schema's version."""
        source = self._source
        version = await source.store.read(_own_version())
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
        return version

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

    async def _finish(self, tables: list[Table], version: int) -> None:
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
        # The rows are still as their own version stored them.
        for later in migrations.between(target.dialect, version, migrations.VERSION):
            last += [target.dialect.render(sql, {}) for sql in later.conversions()]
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


def _is_closed() -> Operation[bool]:
    own = yield from dialect()
    if not (yield from query(own.table_exists, name=f"{TABLE_PREFIX}migrations")):
        return False
    return bool((yield from query(f"SELECT 1 FROM {{migrations}} WHERE version = {CLOSED}")))


def _own_version() -> Operation[int]:
    """A closed source can be copied again, since a copy may have been killed after closing it."""
    if not (yield from _is_closed()):
        return (yield from migrations.versions())[0]
    found = yield from query(f"SELECT max(version) FROM {{migrations}} WHERE version < {CLOSED}")
    return int(found[0][0])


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
    if live := await tables.store.read(migrations.live_workers()):
        raise ConfigurationError(
            f"{tables.url} has live workers ({', '.join(live)}); stop them, or"
            " wait until the lease of a killed one has ended"
        )
