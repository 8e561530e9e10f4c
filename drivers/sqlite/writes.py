"""Sleeping until a file is written to, so that an idle watcher costs nothing."""

import contextlib
import ctypes
import os
import select
import time
from pathlib import Path

_IN_MODIFY = 0x2
BLIND_INTERVAL = 0.01


class Writes:
    """Uses inotify, which never opens the file. Without it, no wait is longer than 10 ms."""

    def __init__(self) -> None:
        self._interruptions, self._interrupter = os.pipe()
        self._events = -1
        self._watching = False
        with contextlib.suppress(AttributeError, OSError):
            self._libc = ctypes.CDLL(None)
            self._events = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)

    def watch(self, path: Path) -> None:
        if self._events >= 0:
            self._watching = (
                self._libc.inotify_add_watch(self._events, bytes(path), _IN_MODIFY) >= 0
            )

    def wait(self, timeout: float) -> bool:
        """Whether the file has been written to since the last call."""
        if not self._watching:
            time.sleep(BLIND_INTERVAL)
            return False
        poll = select.poll()
        poll.register(self._events)
        poll.register(self._interruptions)
        poll.poll(timeout * 1000)
        try:
            return bool(os.read(self._events, 65536))
        except BlockingIOError:
            return False

    def interrupt(self) -> None:
        """From another thread, once: make `wait` return now."""
        os.close(self._interrupter)

    def close(self) -> None:
        os.close(self._interruptions)
        if self._events >= 0:
            os.close(self._events)
