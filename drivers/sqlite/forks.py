"""Keeping SQLite's connections out of a forked child.

SQLite records which locks the process holds on a file, and all connections in the process share
that record. A child inherits the record but not the locks. Even a new connection there believes
that it is protected, so another process can delete the write-ahead log under its commits.

Closing the inherited connections in the child is not safe either. So ours are closed before each
fork, and a child that inherited one of the application's is refused.
"""

import contextlib
import functools
import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, TypeVar

from queue_runtime.errors import ConfigurationError

C = TypeVar("C", bound=sqlite3.Connection)


class ForkSafe(Generic[C]):
    """Gives a connection to a `with` block, and opens it when needed.

    A fork waits for the block to end, and then closes the connection from its own thread. So a
    block is short, and leaves no transaction open.
    """

    def __init__(self, path: Path, connect: Callable[[], C]) -> None:
        self._path = path
        self._connect = connect
        self._in_use = threading.RLock()
        self.current: C | None = None
        with _everything.lock:
            _everything.members.add(self)

    def __enter__(self) -> C:
        self._in_use.acquire()
        try:
            if self.current is None:
                refuse_if_inherited(self._path)
                self.current = self._connect()
        except BaseException:
            self._in_use.release()
            raise
        return self.current

    def __exit__(self, *exc_info: object) -> None:
        self._in_use.release()

    def close(self) -> None:
        with self._in_use:
            connection, self.current = self.current, None
            if connection:
                # Of two connections that close at once, each may leave the log to the other.
                with _everything.closing:
                    connection.close()


class _Everything:
    """All of this process's connections."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.RLock()
        self.closing = threading.RLock()
        self.members: weakref.WeakSet[ForkSafe[Any]] = weakref.WeakSet()
        self._held = contextlib.ExitStack()

    def suspend(self) -> None:
        self.lock.acquire()
        self._held.callback(self.lock.release)
        for member in list(self.members):
            self._held.enter_context(member._in_use)
            member.close()

    def resume(self) -> None:
        self._held.pop_all().close()


_everything = _Everything()
if sys.platform != "win32":
    os.register_at_fork(
        before=_everything.suspend,
        after_in_parent=_everything.resume,
        after_in_child=_everything.forget,
    )


def refuse_if_inherited(path: Path) -> None:
    """Only Linux shows a process its own locks, so elsewhere this finds nothing."""
    if sys.platform == "linux":
        _check_once(os.getpid(), path)


@functools.lru_cache
def _check_once(pid: int, path: Path) -> None:
    # Another thread that is opening or closing a connection has no lock for a moment.
    for pause in (0, 0.01, 0.05, 0.2):
        time.sleep(pause)
        if not (_was_forked() and _open_without_lock(path)):
            return
    raise ConfigurationError(
        f"this process was forked while a connection to {path} was open. SQLite's locks do not"
        " survive a fork, so jobs stored here could be lost. Close the application's own"
        " connections before forking (in Django, `connections.close_all()`; in SQLAlchemy,"
        " `engine.dispose()`), or start the process with multiprocessing's 'spawn'"
    )


_FORKED_WITHOUT_EXEC = 0x40
_LIFELONG_LOCK_BYTE = 128
"""SQLite locks this byte of the -shm file for as long as it has the file open."""


def _was_forked() -> bool:
    try:
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
    except OSError:
        return False
    return bool(int(flags) & _FORKED_WITHOUT_EXEC)


def _open_without_lock(path: Path) -> bool:
    for fd in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # it has been closed since
            if os.readlink(f"/proc/self/fd/{fd}").removesuffix(" (deleted)") == f"{path}-shm":
                lines = Path(f"/proc/self/fdinfo/{fd}").read_text().splitlines()
                last_bytes = [line.split()[-1] for line in lines if line.startswith("lock:")]
                if str(_LIFELONG_LOCK_BYTE) not in last_bytes:
                    return True
    return False
