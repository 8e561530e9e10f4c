"""SQL for SQLite 3.35 and later."""

from typing import Any

import msgspec

from queue_runtime.driver.ddl import Ddl
from queue_runtime.driver.dialect import Batch, Bind, Columns, Dialect, Placeholder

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

    def in_list(self, cls: type, bind: Bind) -> str:
        return f"IN (SELECT value FROM json_each({bind(_json)}))"

    def unpack(self, columns: Columns, bind: Bind) -> tuple[str, list[str]]:
        if len(columns) == 1:
            return f"json_each({bind(lambda batch: _json(batch.varying[0]))})", ["value"]
        # The LIMIT stops SQLite from flattening this, which would render `value` once per use.
        source = f"(SELECT value FROM json_each({bind(_pack_rows)}) LIMIT -1 OFFSET 0)"
        return source, [f"json_extract(value, '$[{index}]')" for index in range(len(columns))]
