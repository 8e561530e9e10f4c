"""Reading and writing whole tables, whose columns are learned from the database."""

from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress
from itertools import accumulate, takewhile
from typing import Any, NamedTuple

from queue_runtime.driver import Access, Queries, Query, Rows, redact
from queue_runtime.driver.bulk import Bulk
from queue_runtime.driver.dialect import TABLE_PREFIX, Columns
from queue_runtime.errors import SchemaError
from queue_runtime.storage.operation import query
from queue_runtime.storage.store import Store

PAGE_ROWS = 4000
PAGE_SIZE = 2_000_000
"""A page ends after this much text, so that memory stays flat however large the jobs are."""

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
        self.url = redact(store.backend.driver.url)
        self.dialect = store.backend.driver.dialect
        self.bulk: Bulk = store.backend.driver.bulk()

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

    async def stamps(self, tables: Iterable[Table]) -> list[tuple[Any, ...]]:
        asked = [self.bulk.stamp(self.dialect.table(table.name)) for table in tables]
        return [tuple(row) for sql in asked for row in await self.ask(sql)]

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
        size = " + ".join(["0", *(f"coalesce({self.bulk.length}({t}), 0)" for t in texts)])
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
