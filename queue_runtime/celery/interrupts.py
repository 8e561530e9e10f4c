"""Stopping a Celery task from outside, since it never asks whether it should stop.

On a main thread, as in a child process, the soft time limit is an alarm, which also ends a sleep
or a read. Any other thread is sent an exception, which it raises at its next line of Python.
"""

import contextlib
import ctypes
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NoReturn

from celery.exceptions import SoftTimeLimitExceeded

from queue_runtime import Context

CHECK_INTERVAL = 0.05


class Stopped(BaseException):
    """The job was cancelled or timed out, or its worker is leaving."""


def interruptible(
    ctx: Context[Any], soft_limit: float | None
) -> AbstractContextManager[Callable[[], object]]:
    """The block is given a function that starts the soft limit's time."""
    if sys.platform == "win32" or threading.current_thread() is not threading.main_thread():
        return _Watched(ctx, soft_limit)
    return _alarm(soft_limit) if soft_limit else contextlib.nullcontext(lambda: None)


@contextlib.contextmanager
def _alarm(seconds: float) -> Iterator[Callable[[], object]]:
    if sys.platform == "win32":
        raise NotImplementedError("Windows has no alarm")

    def ring(*_: object) -> NoReturn:
        raise SoftTimeLimitExceeded

    before = signal.signal(signal.SIGALRM, ring)
    try:
        yield partial(signal.setitimer, signal.ITIMER_REAL, seconds)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


class _Watched:
    """A task on this thread. Its lock keeps an exception from arriving after the block."""

    def __init__(self, ctx: Context[Any], soft_limit: float | None) -> None:
        self._ctx = ctx
        self._soft_limit = soft_limit or math.inf
        self._soft_deadline = math.inf
        self._thread: int | None = threading.get_ident()
        self._lock = threading.Lock()

    def __enter__(self) -> Callable[[], None]:
        _watcher.add(self)
        return self._start_soft_limit

    def _start_soft_limit(self) -> None:
        self._soft_deadline = time.monotonic() + self._soft_limit

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._end()

    def check(self) -> None:
        with self._lock:
            if (thread := self._thread) is None:
                return
            if self._ctx.cancelled:
                self._end()
                _raise_in(thread, Stopped)
            elif time.monotonic() > self._soft_deadline:
                self._soft_deadline = math.inf
                _raise_in(thread, SoftTimeLimitExceeded)

    def _end(self) -> None:
        self._thread = None
        _watcher.tasks.discard(self)


class _Watcher:
    """One thread checks them all. Tasks share no lock, since their threads would queue for it."""

    def __init__(self) -> None:
        self.tasks: set[_Watched] = set()
        self._has_tasks = threading.Event()
        self._started_in: dict[int, threading.Thread] = {}

    def add(self, task: _Watched) -> None:
        self.tasks.add(task)
        if os.getpid() not in self._started_in:
            thread = threading.Thread(target=self._watch, name="queue-runtime-celery", daemon=True)
            if self._started_in.setdefault(os.getpid(), thread) is thread:
                thread.start()
        if not self._has_tasks.is_set():
            self._has_tasks.set()

    def _watch(self) -> None:
        while True:
            self._has_tasks.clear()
            if not self.tasks:
                self._has_tasks.wait()
            time.sleep(CHECK_INTERVAL)
            for task in self.tasks.copy():
                task.check()


def _raise_in(thread: int, error: type[BaseException]) -> None:
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))


_watcher = _Watcher()
