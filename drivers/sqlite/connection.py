"""A connection that runs a whole operation on its own thread, in one hop.

Cancelling an aiosqlite call does not stop its statement. Since a transaction here is a single
call, it always ends, and the write lock is never held across an `await`.
"""

import contextlib
import random
import sqlite3
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import methodcaller
from pathlib import Path
from typing import Any

from queue_runtime.driver import Queries, Rows, drive

CHECKPOINT_BYTES = 8 * 1024 * 1024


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


@dataclass(repr=False)
class Request:
    queries: Queries[Any]
    writes: bool
    deadline: float
    abandoned: bool = False


class Connection(sqlite3.Connection):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings.path, timeout=0, isolation_level=None, cached_statements=512)
        self.settings = settings
        self.text_factory = _lenient_text
        self._wal = settings.path.with_name(f"{settings.path.name}-wal")
        self._ready_to_write = False
        self._checkpointer: sqlite3.Connection | None = None

    def execute(self, sql: Any, parameters: Any = (), /) -> Any:
        """Also takes a `Request`, which is how one reaches aiosqlite's thread."""
        if not isinstance(sql, Request):
            return super().execute(sql, parameters)
        return _Answer(self._write(sql) if sql.writes else self._read(sql))

    def close(self) -> None:
        if self._checkpointer:
            self._checkpointer.close()
        super().close()

    def _fetch(self, sql: str, args: Sequence[Any] = ()) -> Rows:
        return super().execute(sql, args).fetchall()

    def _read(self, request: Request) -> Any:
        return drive(request.queries, lambda *query: _patiently(request, self._fetch, *query))

    def _write(self, request: Request) -> Any:
        if not self._ready_to_write:
            _patiently(request, self._prepare_to_write)
        _patiently(request, self._fetch, "BEGIN IMMEDIATE")
        try:
            result = drive(request.queries, self._fetch)
            self._fetch("COMMIT")
        finally:
            self.rollback()
        if _GUARDED:
            with contextlib.suppress(sqlite3.Error, OSError):  # the next write tries again
                self._checkpoint()
        return result

    def _prepare_to_write(self) -> None:
        ((mode,),) = self._fetch("PRAGMA journal_mode = WAL")
        if mode != "wal":
            raise sqlite3.OperationalError("WAL mode is not available on this file system")
        self._fetch(f"PRAGMA synchronous = {self.settings.synchronous}")
        self._fetch(f"PRAGMA journal_size_limit = {CHECKPOINT_BYTES}")
        self._fetch("PRAGMA temp_store = MEMORY")
        if _GUARDED:
            self._fetch("PRAGMA wal_autocheckpoint = 0")
        self._ready_to_write = True

    def _checkpoint(self) -> None:
        """Checkpoint while this connection holds the write lock, so that no commit can race it."""
        # Only stat the file: closing a handle of our own would drop SQLite's locks.
        if self._wal.stat().st_size <= CHECKPOINT_BYTES:
            return
        self._checkpointer = self._checkpointer or sqlite3.connect(self.settings.path, timeout=0)
        self._fetch("BEGIN IMMEDIATE")
        try:
            self._checkpointer.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
        finally:
            self.rollback()


_GUARDED = has_wal_reset_bug()
_lenient_text = methodcaller("decode", "utf-8", "replace")  # one damaged row must not fail a batch


def _patiently(request: Request, action: Callable[..., Any], *args: Any) -> Any:
    """Wait for a lock. SQLite's own wait is unfair, cannot be ended, and is sometimes skipped."""
    started = time.monotonic()
    while True:
        if request.abandoned:
            raise sqlite3.OperationalError("the call was abandoned")
        try:
            return action(*args)
        except sqlite3.OperationalError as error:
            now = time.monotonic()
            if not is_busy(error) or now > request.deadline:
                raise
        time.sleep(random.uniform(0.0002, 0.002 if now - started < 1 else 0.01))


@dataclass(repr=False)
class _Answer:
    """Stands in for the cursor that aiosqlite expects."""

    result: Any

    def fetchall(self) -> Any:
        return self.result
