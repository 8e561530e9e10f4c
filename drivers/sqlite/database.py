"""One connection that writes and one that reads, each on its own thread."""

import asyncio
import sqlite3
import time
from typing import Any, TypeVar, cast

import aiosqlite

from queue_runtime.driver import Access, Database, Queries
from queue_runtime.errors import DatabaseError, DatabaseUnavailable

from .connection import Request, Settings, is_busy
from .thread import connect_on_thread

T = TypeVar("T")


class SQLiteDatabase(Database):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connections: dict[bool, aiosqlite.Connection] = {}
        self._connecting = asyncio.Lock()
        self._requests: dict[int, Request] = {}
        self._closed = False

    async def run(self, queries: Queries[T], access: Access) -> T:
        writes = access is not Access.READ
        request = Request(queries, writes, time.monotonic() + self._settings.timeout)
        self._requests[id(request)] = request
        try:
            connection = self._connections.get(writes) or await self._connect(writes)
            return cast(T, await connection.execute_fetchall(cast(Any, request)))
        except sqlite3.Error as error:
            raise self._translate(error) from error
        finally:
            self._requests.pop(id(request)).abandoned = True

    async def close(self) -> None:
        self._closed = True
        for request in self._requests.values():
            request.abandoned = True
        async with self._connecting:
            connections, self._connections = self._connections, {}
        for connection in connections.values():
            await connection.close()

    async def _connect(self, writes: bool) -> aiosqlite.Connection:
        async with self._connecting:
            if self._closed:
                raise DatabaseUnavailable("the runtime was closed during this call")
            if writes not in self._connections:
                self._connections[writes] = await connect_on_thread(self._settings)
            return self._connections[writes]

    def _translate(self, error: sqlite3.Error) -> DatabaseError:
        where = f"SQLite database {self._settings.path}"
        if is_busy(error):
            return DatabaseUnavailable(
                f"{where} stayed locked for {self._settings.timeout:g} s; if the caller itself has"
                " a write transaction open, it is waiting on that: pass it as tx="
            )
        passing = isinstance(error, sqlite3.OperationalError)
        return (DatabaseUnavailable if passing else DatabaseError)(f"{where}: {error}")
