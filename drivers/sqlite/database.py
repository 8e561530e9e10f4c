"""One connection that writes and one that reads, each on its own thread."""

import asyncio
import sqlite3
from typing import TypeVar

from queue_runtime.driver import Access, Database, Queries
from queue_runtime.errors import DatabaseError, DatabaseUnavailable

from .connection import Settings, is_busy
from .thread import ConnectionThread

T = TypeVar("T")


class SQLiteDatabase(Database):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._threads: dict[bool, ConnectionThread] = {}
        self._closed = False

    async def run(self, queries: Queries[T], access: Access) -> T:
        if self._closed:
            raise DatabaseUnavailable("the runtime was closed during this call")
        writes = access is not Access.READ
        if (thread := self._threads.get(writes)) is None:
            thread = self._threads[writes] = ConnectionThread(self._settings)
        try:
            return await (thread.write(queries) if writes else thread.read(queries))
        except sqlite3.Error as error:
            raise self._translate(error) from error

    def is_stale(self) -> bool:
        return any(thread.has_lost_its_file() for thread in self._threads.values())

    async def close(self) -> None:
        self._closed = True
        threads, self._threads = self._threads, {}
        await asyncio.gather(*(thread.close() for thread in threads.values()))

    def _translate(self, error: sqlite3.Error) -> DatabaseError:
        where = f"SQLite database {self._settings.path}"
        if is_busy(error):
            return DatabaseUnavailable(
                f"{where} stayed locked for {self._settings.timeout:g} s; if the caller itself has"
                " a write transaction open, it is waiting on that: pass it as tx="
            )
        passing = isinstance(error, sqlite3.OperationalError)
        return (DatabaseUnavailable if passing else DatabaseError)(f"{where}: {error}")
