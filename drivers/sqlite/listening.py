"""Notifications: a thread sleeps until another connection commits, then reads its messages."""

import asyncio
import contextlib
import ctypes
import os
import select
import sqlite3
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from queue_runtime.errors import ConfigurationError, DatabaseUnavailable

from .forks import ForkSafe

FIRST_LOOK = 0.001
BUSY_LOOK = 0.016
"""While commits keep coming, looks slow down to this, or they would take a sixth of the CPU."""
LONGEST_WAIT = 2.0

_NEWER = "SELECT number, message FROM queue_runtime_messages WHERE number > ? ORDER BY number"


_IN_MODIFY = 0x2
BLIND_INTERVAL = 0.01


class Writes:
    """For a system that cannot report writes. No wait is longer than 10 ms."""

    def watch(self, path: Path) -> None:
        pass

    def wait(self, timeout: float) -> bool:
        """Whether the file is known to have been written to since the last call."""
        time.sleep(BLIND_INTERVAL)
        return False

    def interrupt(self) -> None:
        """From another thread: make `wait` return now."""

    def close(self) -> None:
        pass


if sys.platform == "linux":

    class _Inotify(Writes):
        """It never opens the file, which matters: closing it would drop SQLite's locks."""

        def __init__(self) -> None:
            self._libc = ctypes.CDLL(None)
            self._events = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._events < 0:
                raise OSError("no inotify instance is left")
            self._watch = -1
            self._closing = threading.Lock()

        def watch(self, path: Path) -> None:
            self._watch = self._libc.inotify_add_watch(self._events, bytes(path), _IN_MODIFY)

        def wait(self, timeout: float) -> bool:
            if self._watch < 0:
                return super().wait(timeout)
            poll = select.poll()
            poll.register(self._events, select.POLLIN)
            poll.poll(timeout * 1000)
            try:
                return bool(os.read(self._events, 65536))
            except BlockingIOError:
                return False

        def interrupt(self) -> None:
            # Removing the watch is itself an event. Closing a pipe would not do, since a forked
            # child may hold it open.
            with self._closing:
                self._libc.inotify_rm_watch(self._events, self._watch)

        def close(self) -> None:
            with self._closing:
                os.close(self._events)
                self._events = -1


def watch_writes() -> Writes:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError, OSError):
            return _Inotify()
    return Writes()


async def listen(path: Path, deliver: Callable[[str | None], None]) -> NoReturn:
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
