"""Removing what the application's `ANALYZE` has recorded about the queue's tables.

A queue goes from empty to full all the time. Given statistics from when a table was nearly empty,
SQLite scans it even for a list of ids. With none, it uses the indexes.
"""

import sqlite3

from queue_runtime.driver.dialect import TABLE_PREFIX

INTERVAL = 60.0


def forget(connection: sqlite3.Connection) -> None:
    """For a write transaction."""
    tables = connection.execute("SELECT name FROM sqlite_master WHERE name GLOB 'sqlite_stat[14]'")
    deleted = sum(
        connection.execute(f"DELETE FROM {table} WHERE tbl GLOB '{TABLE_PREFIX}*'").rowcount
        for (table,) in tables.fetchall()
    )
    if deleted:  # connections read the statistics again only when the schema has changed
        connection.execute(f"CREATE VIEW {TABLE_PREFIX}reload AS SELECT 1")
        connection.execute(f"DROP VIEW {TABLE_PREFIX}reload")
