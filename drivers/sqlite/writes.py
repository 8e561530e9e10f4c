"""Sleeping until a file is written to, so that an idle watcher costs nothing."""

import contextlib
import ctypes
import os
import select
import sys
import threading
import time
from pathlib import Path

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
