"""Describing and filling Postgres tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from queue_runtime.driver.bulk import Bulk
from queue_runtime.driver.dialect import Columns, Query

from .dialect import TYPES


class PostgresBulk(Bulk):
    columns = """
        SELECT CAST(attname AS text), format_type(atttypid, NULL), coalesce((
            SELECT array_position(conkey, attnum) FROM pg_constraint
            WHERE conrelid = attrelid AND contype = 'p'
        ), 0), attidentity <> ''
        FROM pg_attribute WHERE attrelid = to_regclass(:table) AND attnum > 0 AND NOT attisdropped
        ORDER BY attnum
    """
    identity = """
        SELECT pg_postmaster_start_time(), current_database(), CAST(to_regclass(:table) AS oid)
    """
    length = "octet_length"

    def insert(
        self, table: str, columns: Columns, values: Sequence[Sequence[Any]]
    ) -> Iterator[Query]:
        arrays: list[list[Any]] = []
        selected = []
        for (_, cls), column in zip(columns, values, strict=True):
            if column.count(None) == len(column):
                selected.append("NULL")
            else:
                arrays.append(list(column))
                selected.append(f"unnest(CAST(${len(arrays)} AS {TYPES[cls]}[]))")
        names = ", ".join(name for name, _ in columns)
        yield Query(
            f"INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT {', '.join(selected)}",
            arrays,
        )

    def clear(self, table: str) -> str:
        return f"TRUNCATE {table}"

    def last_id(self, table: str, column: str) -> str:
        return f"SELECT pg_sequence_last_value({_sequence(table, column)})"

    def set_last_id(self, table: str, column: str) -> str:
        return f"SELECT setval({_sequence(table, column)}, :last)"

    def stamp(self, table: str) -> str:
        """Each version of a row has the number of the transaction that wrote it."""
        return f"SELECT count(*), sum(CAST(CAST(xmin AS text) AS bigint)) FROM {table}"

    def filled(self, table: str) -> list[str]:
        return [f"ANALYZE {table}"]


def _sequence(table: str, column: str) -> str:
    return f"CAST(pg_get_serial_sequence('{table}', '{column}') AS regclass)"
