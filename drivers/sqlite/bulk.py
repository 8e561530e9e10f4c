"""Describing and filling SQLite tables."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from queue_runtime.driver.bulk import Bulk
from queue_runtime.driver.dialect import Columns, Query

_ROWS_PER_STATEMENT = 25


class SQLiteBulk(Bulk):
    columns = """
        SELECT name, type, pk, pk AND EXISTS (
            SELECT 1 FROM sqlite_master WHERE name = :table AND sql LIKE '%AUTOINCREMENT%'
        ) FROM pragma_table_info(:table)
    """
    identity = "SELECT file, :table FROM pragma_database_list WHERE name = 'main'"
    length = "length"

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
        """It counts other connections' commits to any table. We have one connection that reads."""
        return "PRAGMA data_version"
