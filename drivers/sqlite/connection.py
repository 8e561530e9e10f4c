"""One connection: its settings, its transactions, and the upkeep of the write-ahead log."""

import contextlib
import os
import sqlite3
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any, TypeVar

from queue_runtime.driver import TABLE_PREFIX, Queries, Rows, drive

T = TypeVar("T")

CHECKPOINT_BYTES = 8 * 1024 * 1024
_STATISTICS_INTERVAL = 60.0


def has_wal_reset_bug(version: tuple[int, int, int] = sqlite3.sqlite_version_info) -> bool:
    """Whether a checkpoint that races another connection's commit can lose that commit."""
    backports = {(3, 44): 6, (3, 50): 7}
    return version < (3, 51, 3) and version[2] < backports.get(version[:2], 1000)


def is_busy(error: sqlite3.Error) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_BUSY


@dataclass(frozen=True)
class Settings:
    path: Path
    synchronous: str
    timeout: float


class Connection(sqlite3.Connection):
    """It never waits for a lock: a call that finds one taken raises, and can be made again."""

    def __init__(self, settings: Settings) -> None:
        _create_privately(settings.path)
        super().__init__(
            settings.path,
            timeout=0,
            isolation_level=None,
            check_same_thread=False,
        )
        self._settings = settings
        self._path = str(settings.path)
        self._wal = f"{self._path}-wal"
        self._file_id = _id_of(self._path)
        self._wal_id: tuple[int, int] | None = None
        self._ready_to_write = False
        self._tidy_at = 0.0
        self._checkpointer: sqlite3.Connection | None = None

    def fetch(self, sql: str, args: Sequence[Any] = ()) -> Rows:
        cursor, rows = self.execute(sql, args), list[Any]()
        try:
            rows.extend(cursor)
        except sqlite3.OperationalError as error:
            if hasattr(error, "sqlite_errorcode"):
                raise
            # Text that is not UTF-8. The cursor is still on its row, and goes on more slowly.
            self.text_factory = _lenient_text
            try:
                rows.extend(cursor)
            finally:
                self.text_factory = str
        return rows

    def transact(self, queries: Queries[T]) -> T:
        if not self._ready_to_write:
            self._prepare_to_write()
        self.execute("BEGIN IMMEDIATE")
        try:
            if self._tidy_at <= (now := time.monotonic()):
                self._tidy_at = now + _STATISTICS_INTERVAL
                _forget_statistics(self)
            result = drive(queries, self.fetch)
            self.execute("COMMIT")
        except sqlite3.OperationalError as error:
            if is_busy(error):  # the queries are used up, so this must not be tried again
                raise sqlite3.OperationalError(*error.args) from error
            raise
        finally:
            self.rollback()
        if _GUARDED:
            with contextlib.suppress(sqlite3.Error, OSError):  # a later write tries again
                self._checkpoint()
        return result

    def has_lost_its_file(self) -> bool:
        """Whether the file has been deleted or replaced since this opened it."""
        return _id_of(self._path) != self._file_id

    def close(self) -> None:
        if self._wal_id and self.has_lost_its_file() and _id_of(self._wal) == self._wal_id:
            # SQLite would leave the log behind, and replay it into the file that has the name now.
            with contextlib.suppress(sqlite3.Error):
                self.fetch("PRAGMA wal_checkpoint(TRUNCATE)")
        if self._checkpointer:
            self._checkpointer.close()
        super().close()

    def _prepare_to_write(self) -> None:
        if self.fetch("PRAGMA page_count") == [(0,)]:
            self._remove_old_index()
        ((mode,),) = self.fetch("PRAGMA journal_mode = WAL")
        if mode != "wal":
            raise sqlite3.OperationalError("WAL mode is not available on this file system")
        self.fetch(f"PRAGMA synchronous = {self._settings.synchronous}")
        self.fetch(f"PRAGMA journal_size_limit = {CHECKPOINT_BYTES}")
        self.fetch("PRAGMA temp_store = MEMORY")
        if _GUARDED:
            self.fetch("PRAGMA wal_autocheckpoint = 0")
        self.fetch("PRAGMA schema_version")  # any read creates the log
        self._wal_id = _id_of(self._wal)
        self._ready_to_write = True

    def _remove_old_index(self) -> None:
        """A new database must not share its -shm file with connections to a deleted one.

        While the empty file is locked, nobody can have begun to use that file for this database.
        """
        self.execute("BEGIN IMMEDIATE")
        try:
            if self.fetch("PRAGMA journal_mode") != [("wal",)]:
                with contextlib.suppress(OSError):
                    os.remove(f"{self._path}-shm")
        finally:
            self.rollback()

    def _checkpoint(self) -> None:
        """Checkpoint while this connection holds the write lock, so that no commit can race it."""
        # Only stat the file: closing a handle of our own would drop SQLite's locks.
        if os.stat(self._wal).st_size <= CHECKPOINT_BYTES:
            return
        if self._checkpointer is None:
            self._checkpointer = sqlite3.connect(self._path, timeout=0, check_same_thread=False)
        self.execute("BEGIN IMMEDIATE")
        try:
            self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            self.rollback()


_GUARDED = has_wal_reset_bug()
_lenient_text = methodcaller("decode", "utf-8", "replace")  # one damaged row must not fail a batch


def _create_privately(path: Path) -> None:
    """SQLite would let every user read a new file. Its log takes the file's permissions.

    The file is made under another name, since closing it would drop another thread's locks on it.
    """
    if not path.exists():
        with contextlib.suppress(OSError):  # it exists by now, or SQLite says what is wrong
            handle, draft = tempfile.mkstemp(prefix=f"{path.name}-", dir=path.parent)
            os.close(handle)
            try:
                os.link(draft, path)
            finally:
                os.remove(draft)


def _id_of(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _forget_statistics(connection: sqlite3.Connection) -> None:
    """In a write transaction, remove what the application's `ANALYZE` recorded about our tables.

    A queue goes from empty to full all the time. Given statistics from when a table was nearly
    empty, SQLite scans it even for a list of ids. With none, it uses the indexes.
    """
    tables = connection.execute("SELECT name FROM sqlite_master WHERE name GLOB 'sqlite_stat[14]'")
    deleted = sum(
        connection.execute(f"DELETE FROM {table} WHERE tbl GLOB '{TABLE_PREFIX}*'").rowcount
        for (table,) in tables.fetchall()
    )
    if deleted:  # connections read the statistics again only when the schema has changed
        connection.execute(f"CREATE VIEW {TABLE_PREFIX}reload AS SELECT 1")
        connection.execute(f"DROP VIEW {TABLE_PREFIX}reload")
