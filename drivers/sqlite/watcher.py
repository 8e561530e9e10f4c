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

BUSY_INTERVAL = 0.002
IDLE_INTERVAL = 0.01
IDLE_AFTER = 1.0

_NEWER = "SELECT number, message FROM queue_runtime_messages WHERE number > ? ORDER BY number"


async def watch(path: Path, deliver: Callable[[str | None], None]) -> NoReturn:
    loop = asyncio.get_running_loop()
    stop = threading.Event()
    failures: asyncio.Queue[Exception] = asyncio.Queue()

    def run() -> None:
        with contextlib.suppress(RuntimeError):  # the loop was closed with this still running
            try:
                _poll(path, stop, lambda message: loop.call_soon_threadsafe(deliver, message))
            except sqlite3.Error as error:
                loop.call_soon_threadsafe(failures.put_nowait, error)

    threading.Thread(target=run, name="queue-runtime-watcher", daemon=True).start()
    try:
        error = await failures.get()
    finally:
        stop.set()
    raise DatabaseUnavailable(f"SQLite database {path}: {error}") from error


def _poll(path: Path, stop: threading.Event, deliver: Callable[[str | None], object]) -> None:
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True)) as connection:
        version = connection.execute("PRAGMA data_version").fetchall()
        last = max((number for number, _ in connection.execute(_NEWER, [0]).fetchall()), default=0)
        deliver(None)
        heard_at = time.monotonic()
        while not stop.is_set():
            time.sleep(BUSY_INTERVAL if time.monotonic() - heard_at < IDLE_AFTER else IDLE_INTERVAL)
            version, before = connection.execute("PRAGMA data_version").fetchall(), version
            if version == before:
                continue
            messages = connection.execute(_NEWER, [last]).fetchall()
            if messages:
                if messages[0][0] != last + 1:
                    deliver(None)  # the ring came round
                for message in dict.fromkeys(message for _, message in messages):
                    deliver(message)
                last, heard_at = messages[-1][0], time.monotonic()
