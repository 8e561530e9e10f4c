"""Notifications: a thread watches for other connections' commits, then reads their messages."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from queue_runtime.errors import ConfigurationError, DatabaseUnavailable

from .forks import ForkSafe
from .writes import Writes, watch_writes

FIRST_LOOK = 0.001
BUSY_LOOK = 0.016
"""While commits keep coming, looks slow down to this, or they would take a sixth of the CPU."""
LONGEST_WAIT = 2.0

_NEWER = "SELECT number, message FROM queue_runtime_messages WHERE number > ? ORDER BY number"


async def watch(path: Path, deliver: Callable[[str | None], None]) -> NoReturn:
    loop = asyncio.get_running_loop()
    stop, writes = threading.Event(), watch_writes()
    ended: asyncio.Future[Exception | None] = loop.create_future()

    def run() -> None:
        failure = None
        with contextlib.closing(writes), contextlib.suppress(RuntimeError):  # the loop has closed
            try:
                _poll(path, writes, stop, lambda text: loop.call_soon_threadsafe(deliver, text))
            except (sqlite3.Error, ConfigurationError) as error:
                failure = error
            loop.call_soon_threadsafe(ended.set_result, failure)

    threading.Thread(target=run, name="queue-runtime-watcher", daemon=True).start()
    try:
        error = await asyncio.shield(ended)
    finally:
        stop.set()
        writes.interrupt()
        await asyncio.wait([ended], timeout=0.5)  # so that the file is closed when the runtime is
    raise DatabaseUnavailable(f"SQLite database {path}: {error}") from error


def _poll(
    path: Path, writes: Writes, stop: threading.Event, deliver: Callable[[str | None], object]
) -> None:
    with contextlib.closing(_Ring(path, writes)) as ring:
        ring.news()  # these were announced before anyone listened
        deliver(None)
        wait = pause = FIRST_LOOK
        while not stop.is_set():
            # A commit shows only some time after its write, so each write is followed by a few
            # looks at growing intervals.
            if writes.wait(wait):
                time.sleep(pause)
                wait = FIRST_LOOK
            else:
                wait = min(4 * wait, LONGEST_WAIT)
            messages = ring.news()
            pause = FIRST_LOOK if messages is None else min(2 * pause, BUSY_LOOK)
            for message in messages or ():
                deliver(message)


class _Ring:
    """Reads the table of the latest messages."""

    def __init__(self, path: Path, writes: Writes) -> None:
        self._path = path
        self._writes = writes
        self._connection = ForkSafe(path, self._connect)
        self._version: int | None = None
        self._last = 0

    def news(self) -> list[str | None] | None:
        """The new messages, or None if nothing has been committed since the last call."""
        with self._connection as connection:
            ((version,),) = connection.execute("PRAGMA data_version").fetchall()
            if version == self._version:
                return None
            if self._version is None:
                self._writes.watch(self._path.with_name(f"{self._path.name}-wal"))
            self._version = version
            rows = connection.execute(_NEWER, [self._last]).fetchall()
        if not rows:
            return []
        came_round = rows[0][0] != self._last + 1
        self._last = rows[-1][0]
        return [None] * came_round + list(dict.fromkeys(message for _, message in rows))

    def close(self) -> None:
        self._connection.close()

    def _connect(self) -> sqlite3.Connection:
        self._version = None  # after a fork the count starts again, and the log may be a new file
        return sqlite3.connect(f"{self._path.as_uri()}?mode=rw", uri=True, check_same_thread=False)
