"""SQL for SQLite 3.35 and later."""

from collections.abc import Generator, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import msgspec

from queue_runtime.driver import (
    Batch,
    Bind,
    Bulk,
    Columns,
    Ddl,
    Dialect,
    Placeholder,
    Query,
    Statement,
    schema_name,
)
from queue_runtime.errors import ConfigurationError

RING_SIZE = 32


def _json(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def _pack_rows(batch: Batch) -> str:
    return _json(list(zip(*batch.varying, strict=True)))


class SQLiteDdl(Ddl):
    begin = "BEGIN IMMEDIATE"
    indexes = "SELECT name, 1 FROM sqlite_master WHERE type = 'index' AND tbl_name = :table"


class SQLiteDialect(Dialect):
    migrations = "sqlite"
    placeholder = Placeholder.QMARK
    locks_rows = False
    ddl = SQLiteDdl()

    now = "(SELECT CAST((julianday('now') - 2440587.5) * 86400000 + 0.5 AS integer) * 1000)"
    table_exists = "SELECT 1 FROM sqlite_master WHERE name = :name"
    next_ids = """
        UPDATE sqlite_sequence SET seq = seq + :count WHERE name = '{jobs}' RETURNING seq
    """
    announce = f"""
        INSERT OR REPLACE INTO {{messages}} (slot, number, message)
        SELECT number % {RING_SIZE}, number, :message
        FROM (SELECT coalesce(max(number), 0) + 1 AS number FROM {{messages}})
    """
    # sqlite3 opens a transaction only for a statement that starts like this one. It also takes
    # the write lock at once: a read that later turns into a write fails without waiting.
    join_transaction = "UPDATE {leader} SET id = id WHERE 0"

    def __init__(self, schema: str | None) -> None:
        super().__init__()
        self._schema = schema_name(schema) or ""

    def before_migrating(self) -> list[str]:
        """A file holds one queue, so it remembers the schema that its tables were made for."""
        return [f"CREATE TABLE IF NOT EXISTS {{schema}} AS SELECT '{self._schema}' AS name"]

    def check_schema(self) -> Generator[Statement, Any, None]:
        if not (yield Statement(self.table_exists, {"name": self.table("schema")})):
            return
        for (theirs,) in (yield Statement("SELECT name FROM {schema}")):
            if theirs != self._schema:
                found, ours = (
                    f"schema {n!r}" if n else "no schema" for n in (theirs, self._schema)
                )
                raise ConfigurationError(
                    f"this SQLite file holds a queue with {found}, and the runtime has {ours}."
                    " A file holds one queue, so give each its own. If they are the same queue,"
                    " give the runtime that schema (in a URL, ?schema=), or rename it:"
                    f" UPDATE {self.table('schema')} SET name = '{self._schema}'"
                )

    def in_list(self, cls: type, bind: Bind) -> str:
        return f"IN (SELECT value FROM json_each({bind(_json)}))"

    def join_each(self, table: str, condition: str) -> str:
        """SQLite never reorders a CROSS JOIN."""
        return f"CROSS {super().join_each(table, condition)}"

    def unpack(self, columns: Columns, bind: Bind) -> tuple[str, list[str]]:
        if len(columns) == 1:
            return f"json_each({bind(lambda batch: _json(batch.varying[0]))})", ["value"]
        # The LIMIT stops SQLite from flattening this, which would render `value` once per use.
        source = f"(SELECT value FROM json_each({bind(_pack_rows)}) LIMIT -1 OFFSET 0)"
        return source, [f"json_extract(value, '$[{index}]')" for index in range(len(columns))]


_ROWS_PER_STATEMENT = 25
_WRITES = ("insert", "update", "delete")


class SQLiteBulk(Bulk):
    columns = """
        SELECT name, type, pk, pk AND EXISTS (
            SELECT 1 FROM sqlite_master WHERE name = :table AND sql LIKE '%AUTOINCREMENT%'
        ) FROM pragma_table_info(:table)
    """
    identity = "SELECT file, :table FROM pragma_database_list WHERE name = 'main'"

    def insert(
        self, table: str, columns: Columns, values: Sequence[Sequence[Any]]
    ) -> Iterator[Query]:
        """Values are bound one by one, since a float may not survive being read from JSON."""
        used = [column.count(None) < len(column) for column in values]
        start = f"INSERT INTO {table} ({', '.join(name for name, _ in columns)}) VALUES "
        slots = f"({', '.join('?' if is_used else 'NULL' for is_used in used)})"
        rows = zip(*(c for c, is_used in zip(values, used, strict=True) if is_used), strict=True)
        while some := list(islice(rows, _ROWS_PER_STATEMENT)):
            yield Query(start + ", ".join([slots] * len(some)), list(chain.from_iterable(some)))

    def clear(self, table: str) -> str:
        return f"DELETE FROM {table}"

    def last_id(self, table: str, column: str) -> str:
        return f"SELECT max(seq) FROM sqlite_sequence WHERE name = '{table}'"

    def set_last_id(self, table: str, column: str) -> str:
        return f"UPDATE sqlite_sequence SET seq = :last WHERE name = '{table}'"

    def stamp(self, table: str) -> str:
        """It counts other connections' commits to any table. Each connection has its own count."""
        return "PRAGMA data_version"

    def close(self, tables: Sequence[str], message: str) -> list[str]:
        return [
            f"CREATE TRIGGER {table}_closed_{write} BEFORE {write} ON {table}"
            f" BEGIN SELECT RAISE(ABORT, '{message}'); END"
            for table in tables
            for write in _WRITES
        ]

    def reopen(self, tables: Sequence[str]) -> list[str]:
        return [f"DROP TRIGGER IF EXISTS {t}_closed_{write}" for t in tables for write in _WRITES]
