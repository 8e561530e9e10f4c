"""Running operations: one aiosqlite connection that writes, and one that reads.

Cancelling a caller does not stop its statement. So a whole operation is one call to aiosqlite: its
transaction always ends, and the write lock is never held across an `await`.
"""

import asyncio
import contextvars
import queue
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Self, TypeVar, cast

import aiosqlite

from queue_runtime.driver import Access, Database, Queries, Rows, WouldWait, drive
from queue_runtime.errors import DatabaseError, DatabaseUnavailable
from queue_runtime.event_loop import start_task

from .connection import Connection, Settings, is_busy
from .forks import ForkSafe

T = TypeVar("T")


class SQLiteDatabase(Database):
    writes_in_caller = True

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._reader, self._writer = _Link(settings), _Link(settings)

    async def run(self, queries: Queries[T], access: Access) -> T:
        link = self._reader if access is Access.READ else self._writer
        try:
            return await link.run(queries, access)
        except sqlite3.Error as error:
            raise self._translate(error) from error

    def write_in_caller(self, queries: Queries[T]) -> T:
        try:
            return self._writer.write_in_caller(queries)
        except sqlite3.Error as error:
            raise WouldWait if is_busy(error) else self._translate(error) from error

    def is_stale(self) -> bool:
        return self._writer.has_lost_its_file() or self._reader.has_lost_its_file()

    async def close(self) -> None:
        await asyncio.gather(self._reader.close(), self._writer.close())

    def _translate(self, error: sqlite3.Error) -> DatabaseError:
        where = f"SQLite database {self._settings.path}"
        if is_busy(error):
            return DatabaseUnavailable(
                f"{where} stayed locked for {self._settings.timeout:g} s; if the caller itself has"
                " a write transaction open, it is waiting on that: pass it as tx="
            )
        is_transient = isinstance(error, sqlite3.OperationalError)
        return (DatabaseUnavailable if is_transient else DatabaseError)(f"{where}: {error}")


class _Link:
    """One connection, and the aiosqlite thread that uses it. Both are opened on first use."""

    def __init__(self, settings: Settings) -> None:
        self._timeout = settings.timeout
        self._connection = ForkSafe(settings.path, partial(Connection, settings))
        self._thread: aiosqlite.Connection | None = None
        self._starting: asyncio.Task[None] | None = None
        self._calls = 0
        self._lent = threading.Lock()
        self._closed = False

    async def run(self, queries: Queries[T], access: Access) -> T:
        if self._thread is None and not self._closed:
            if self._starting is None or self._starting.done():
                self._starting = start_task(self._start(), context=contextvars.Context())
            await asyncio.shield(self._starting)
        if self._closed or self._thread is None:
            raise DatabaseUnavailable("the runtime was closed during this call")
        call = _Call(partial(self._read if access is Access.READ else self._write, queries))
        self._calls += 1
        try:
            await self._thread.execute_fetchall("", call)
        finally:
            self._calls -= 1
            call.is_abandoned = True
        result: T = call.take_result()
        return result

    def write_in_caller(self, queries: Queries[T]) -> T:
        """It never goes ahead of the thread's calls, so callers that collide share a commit there.

        Nor does it go before the thread has started, since that is what closes the connection.
        """
        if self._thread is None or self._calls or not self._lent.acquire(blocking=False):
            raise WouldWait
        try:
            with self._connection as connection:
                if not self._closed:
                    return connection.transact(queries)
            self._connection.close()  # the block may have reopened it
            raise WouldWait
        finally:
            self._lent.release()

    def has_lost_its_file(self) -> bool:
        connection = self._connection.current
        return connection is not None and connection.has_lost_its_file()

    async def close(self) -> None:
        """Whatever has not got its lock yet fails."""
        self._closed = True
        if self._starting:
            await asyncio.wait([self._starting])
        thread, self._thread = self._thread, None
        if thread:
            await thread.close()

    async def _start(self) -> None:
        self._thread = await _as_daemon(_Runner(self._connection.close))

    def _read(self, queries: Queries[T], call: "_Call") -> T:
        def fetch(sql: str, args: Sequence[Any]) -> Rows:
            return self._patiently(call, lambda connection: connection.fetch(sql, args))

        return drive(queries, fetch)

    def _write(self, queries: Queries[T], call: "_Call") -> T:
        return self._patiently(call, lambda connection: connection.transact(queries))

    def _patiently(self, call: "_Call", attempt: Callable[[Connection], T]) -> T:
        """Wait for a lock. SQLite's own wait is unfair, cannot be ended, and is often skipped."""
        while not (self._closed or call.is_abandoned):
            try:
                with self._connection as connection:
                    return attempt(connection)
            except sqlite3.OperationalError as error:
                waited = time.monotonic() - call.made_at
                if not is_busy(error) or waited > self._timeout:
                    raise
            time.sleep(random.uniform(0.0002, 0.002 if waited < 1 else 0.01))
        raise sqlite3.OperationalError("the call was abandoned")


class _Call(list[Any]):
    """An operation, which aiosqlite takes for a statement's parameters.

    aiosqlite logs each call, and keeps the last in memory. So this carries the result itself, and
    lets go of the jobs' data as soon as it can.
    """

    def __init__(self, action: Callable[["_Call"], Any]) -> None:
        self.made_at = time.monotonic()
        self.is_abandoned = False
        self._action = action
        self._loop = asyncio.get_running_loop()

    def run(self) -> None:
        try:
            self._outcome: tuple[Any, BaseException | None] = self._action(self), None
        except BaseException as error:
            self._outcome = None, error
        del self._action
        if self._loop.is_closed():  # aiosqlite would try to answer, and print a traceback
            threading.Event().wait()

    def take_result(self) -> Any:
        result, error = self._outcome
        del self._outcome
        if error is not None:
            raise error
        return result


class _Runner:
    """What aiosqlite holds in place of the connection, which each fork closes and reopens."""

    def __init__(self, close: Callable[[], None]) -> None:
        self.close = close

    def execute(self, sql: str, call: _Call) -> Self:
        call.run()
        return self

    def fetchall(self) -> Rows:
        return ()


class _Aiosqlite(aiosqlite.Connection):
    def __del__(self) -> None:
        """aiosqlite's would use an event loop that may have closed, or be a parent process's."""


def _as_daemon(runner: _Runner) -> aiosqlite.Connection:
    """A runtime that is never closed must not keep its program from exiting.

    aiosqlite's thread is a daemon only if a daemon thread makes the connection.
    """
    # If gevent was patched in after aiosqlite's import, the thread is a greenlet, and the queue
    # that aiosqlite imported would block the event loop beside it.
    vars(aiosqlite.core)["SimpleQueue"] = queue.SimpleQueue
    made: list[aiosqlite.Connection] = []

    def make() -> None:
        made.append(_Aiosqlite(lambda: cast(sqlite3.Connection, runner), iter_chunk_size=1))

    maker = threading.Thread(target=make, daemon=True)
    maker.start()
    maker.join()
    return made[0]
