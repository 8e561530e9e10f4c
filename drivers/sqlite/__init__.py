"""The SQLite driver."""

import contextlib
import os
import re
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NoReturn
from urllib.parse import parse_qsl

from queue_runtime.driver import Adopted, Credentials, Database, Driver, is_temporary
from queue_runtime.errors import ConfigurationError, DatabaseMissing

from . import transactions
from .connection import CHECKPOINT_BYTES, Settings, has_wal_reset_bug
from .database import SQLiteDatabase
from .dialect import SQLiteBulk, SQLiteDialect
from .listening import listen

OLDEST_VERSION = (3, 35)
DEFAULT_TIMEOUT = 10.0
LONG_WAL = 4 * CHECKPOINT_BYTES


class SQLiteDriver(Driver):
    def __init__(
        self,
        url: str,
        *,
        schema: str | None = None,
        listen_url: str | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        """What only a server needs is ignored, so that only the URL changes between databases."""
        super().__init__(url, schema=schema, listen_url=listen_url, credentials=credentials)
        location, query, *_ = (*re.split(r"\?(?![^=]*/)", url.partition("://")[2], maxsplit=1), "")
        if location and not location.startswith("/"):
            raise ConfigurationError(
                "a SQLite URL has no host: write sqlite:///relative.db or sqlite:////absolute.db"
            )
        if not location[1:]:
            raise ConfigurationError(
                "the SQLite URL names no file: write sqlite:///jobs.db, or sqlite:///:memory: for"
                " jobs that end with the program"
            )
        self._file = None if is_temporary(url) else Path(location[1:]).absolute()
        options = dict(parse_qsl(query, keep_blank_values=True))
        options.pop("check_same_thread", None)  # SQLAlchemy URLs have it; it means nothing here
        self._synchronous = options.pop("synchronous", "full").lower()
        if self._synchronous not in ("full", "extra", "normal"):
            raise ConfigurationError("the URL's synchronous= must be full, extra or normal")
        try:
            self._timeout = float(options.pop("timeout", DEFAULT_TIMEOUT))
        except ValueError:
            raise ConfigurationError("the URL's timeout= must be a number of seconds") from None
        in_url = options.pop("schema", None)
        if options:
            raise ConfigurationError(
                f"unknown option {min(options)!r} in a SQLite URL; use"
                " schema, synchronous or timeout"
            )
        self.dialect = SQLiteDialect(in_url if schema is None else schema)

    @cached_property
    def path(self) -> Path:
        """For ":memory:" a temporary file, since a memory database has only one connection."""
        if self._file:
            return self._file.resolve()
        folder = tempfile.mkdtemp(prefix="queue-runtime-")
        weakref.finalize(self, _remove, folder, os.getpid())
        return Path(folder, "jobs.db")

    async def open(self, *, size: int, timeout: float | None, create: bool) -> Database:
        if sqlite3.sqlite_version_info < OLDEST_VERSION:
            raise ConfigurationError(f"SQLite {sqlite3.sqlite_version} is too old: 3.35 is needed")
        if not self.path.parent.is_dir():
            raise ConfigurationError(f"the folder {self.path.parent} does not exist; create it")
        if not create and not self.path.exists():
            raise DatabaseMissing(
                f"no database at {self.path}; check the URL, or run `queue-runtime migrate`"
            )
        return SQLiteDatabase(Settings(self.path, self._synchronous, timeout or self._timeout))

    async def listen(self, deliver: Callable[[str | None], None]) -> NoReturn:
        await listen(self.path, deliver)

    def adopt(self, tx: object) -> Adopted:
        return transactions.adopt(tx, self.path)

    def url_for_child_processes(self) -> str:
        return self.url if self._file else self.url.replace(":memory:", str(self.path), 1)

    def bulk(self) -> SQLiteBulk:
        return SQLiteBulk()

    async def slowdowns(self, database: Database) -> list[str]:
        try:
            size = Path(f"{self.path}-wal").stat().st_size
        except OSError:
            return []
        if size <= LONG_WAL:
            return []
        return [
            f"the WAL has grown to {size / 2**20:,.0f} MB, which slows every query; it cannot be"
            " emptied while any connection keeps a read transaction or an unfinished cursor open"
        ]

    def risks(self) -> list[str]:
        if not has_wal_reset_bug():
            return []
        return [
            f"SQLite {sqlite3.sqlite_version} has the WAL-reset bug. The queue's connections guard"
            " against it, but the application's own can rarely lose a commit; upgrade to 3.51.3,"
            " 3.50.7 or 3.44.6"
        ]


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(OSError):
            shutil.rmtree(folder)
