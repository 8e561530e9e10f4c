"""Stopping a Celery task from outside, since it never asks whether it should stop.

On a main thread, as in a child process, the soft time limit is an alarm, which also ends a sleep
or a read. Any other thread is sent an exception, which it raises at its next line of Python.
"""

import contextlib
import ctypes
import math
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from celery.exceptions import SoftTimeLimitExceeded

from queue_runtime import Context

CHECK_INTERVAL = 0.05


class Stopped(BaseException):
    """The job was cancelled or timed out, or its worker is leaving."""


@contextlib.contextmanager
def interruptible(ctx: Context[Any], soft_limit: float | None) -> Iterator[None]:
    if threading.current_thread() is threading.main_thread():
        with _alarm(soft_limit) if soft_limit else contextlib.nullcontext():
            yield
    else:
        _watcher.add(ctx, soft_limit)
        try:
            yield
        finally:
            _watcher.remove()


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[None]:
    def ring(*_: object) -> NoReturn:
        raise SoftTimeLimitExceeded

    before = signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


class _Watcher:
    """One thread looks after all the running tasks, and ends when there are none."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running: dict[int, tuple[Context[Any], float]] = {}
        self._thread: threading.Thread | None = None

    def add(self, ctx: Context[Any], soft_limit: float | None) -> None:
        with self._lock:
            deadline = time.monotonic() + (soft_limit or math.inf)
            self._running[threading.get_ident()] = ctx, deadline
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._watch, name="queue-runtime-celery", daemon=True
                )
                self._thread.start()

    def remove(self) -> None:
        with self._lock:
            self._running.pop(threading.get_ident(), None)

    def _watch(self) -> None:
        while True:
            time.sleep(CHECK_INTERVAL)
            with self._lock:
                if not self._running:
                    self._thread = None
                    return
                for thread, (ctx, deadline) in list(self._running.items()):
                    if ctx.cancelled:
                        del self._running[thread]
                        _raise_in(thread, Stopped)
                    elif time.monotonic() > deadline:
                        self._running[thread] = ctx, math.inf
                        _raise_in(thread, SoftTimeLimitExceeded)


def _raise_in(thread: int, error: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


_watcher = _Watcher()
