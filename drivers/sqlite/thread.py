"""A thread that runs whole operations on one connection, each in one hop.

Cancelling the caller does not stop a statement. Since a transaction here is a single call, it
always ends, and the write lock is never held across an `await`.
"""

import asyncio
import contextlib
import queue
import random
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

from queue_runtime.driver import Queries, Rows, drive

from .connection import Connection, Settings, is_busy
from .forks import ForkSafe

T = TypeVar("T")


class _Request(NamedTuple):
    action: Callable[["_Request"], Any]
    answer: asyncio.Future[Any]
    deadline: float


class ConnectionThread:
    """It is a daemon, so a runtime that is never closed does not keep its program from exiting."""

    def __init__(self, settings: Settings) -> None:
        self._loop = asyncio.get_running_loop()
        self._timeout = settings.timeout
        self._connection = ForkSafe(settings.path, partial(Connection, settings))
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._closing = False
        threading.Thread(target=self._serve, name="queue-runtime-sqlite", daemon=True).start()

    def read(self, queries: Queries[T]) -> asyncio.Future[T]:
        return self._submit(partial(self._read, queries))

    def write(self, queries: Queries[T]) -> asyncio.Future[T]:
        return self._submit(partial(self._write, queries))

    def close(self) -> asyncio.Future[None]:
        """Whatever has not got its lock yet fails."""
        self._closing = True
        closed: asyncio.Future[None] = self._submit(lambda _: self._connection.close())
        self._requests.put(None)
        return closed

    def has_lost_its_file(self) -> bool:
        connection = self._connection.current
        return connection is not None and connection.has_lost_its_file()

    def _submit(self, action: Callable[[_Request], T]) -> asyncio.Future[T]:
        answer: asyncio.Future[T] = self._loop.create_future()
        self._requests.put(_Request(action, answer, time.monotonic() + self._timeout))
        return answer

    def _serve(self) -> None:
        while request := self._requests.get():
            self._answer(request)
            del request  # or its jobs would stay in memory until the next one

    def _answer(self, request: _Request) -> None:
        result = error = None
        try:
            result = request.action(request)
        except BaseException as raised:
            error = raised
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(_deliver, request.answer, result, error)

    def _read(self, queries: Queries[T], request: _Request) -> T:
        def fetch(sql: str, args: Sequence[Any]) -> Rows:
            return self._patiently(request, lambda connection: connection.fetch(sql, args))

        return drive(queries, fetch)

    def _write(self, queries: Queries[T], request: _Request) -> T:
        return self._patiently(request, lambda connection: connection.transact(queries))

    def _patiently(self, request: _Request, attempt: Callable[[Connection], T]) -> T:
        """Wait for a lock. SQLite's own wait is unfair, cannot be ended, and is often skipped."""
        started = time.monotonic()
        while not (self._closing or request.answer.cancelled()):
            try:
                with self._connection as connection:
                    return attempt(connection)
            except sqlite3.OperationalError as error:
                now = time.monotonic()
                if not is_busy(error) or now > request.deadline:
                    raise
            time.sleep(random.uniform(0.0002, 0.002 if now - started < 1 else 0.01))
        raise sqlite3.OperationalError("the call was abandoned")


def _deliver(answer: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if answer.cancelled():
        return
    if error is None:
        answer.set_result(result)
    else:
        answer.set_exception(error)
