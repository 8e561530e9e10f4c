"""Notifications: a thread watches for other connections' commits, then reads their messages."""

import asyncio
import contextlib
import sqlite3
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from queue_runtime.errors import DatabaseUnavailable

from .writes import Writes

FIRST_LOOK = 0.001
BUSY_LOOK = 0.016
"""While commits keep coming, looks slow down to this, or they would take a sixth of the CPU."""
LONGEST_WAIT = 2.0

_NEWER = "SELECT number, message FROM queue_runtime_messages WHERE number > ? ORDER BY number"


async def watch(path: Path, deliver: Callable[[str | None], None]) -> NoReturn:
    loop = asyncio.get_running_loop()
    stop, writes = threading.Event(), Writes()
    ended: asyncio.Future[Exception | None] = loop.create_future()

    def run() -> None:
        failure = None
        with contextlib.closing(writes), contextlib.suppress(RuntimeError):  # the loop has closed
            try:
                _poll(path, writes, stop, lambda text: loop.call_soon_threadsafe(deliver, text))
            except sqlite3.Error as error:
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
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as connection:
        version = connection.execute("PRAGMA data_version").fetchall()
        last = max((number for number, _ in connection.execute(_NEWER, [0]).fetchall()), default=0)
        writes.watch(path.with_name(f"{path.name}-wal"))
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
            version, before = connection.execute("PRAGMA data_version").fetchall(), version
            pause = FIRST_LOOK if version == before else min(2 * pause, BUSY_LOOK)
            if version != before and (messages := connection.execute(_NEWER, [last]).fetchall()):
                if messages[0][0] != last + 1:
                    deliver(None)  # the ring came round
                for message in dict.fromkeys(message for _, message in messages):
                    deliver(message)
                last = messages[-1][0]
