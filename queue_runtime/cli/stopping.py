"""Requests to stop: the first drains, and the second stops now."""

import asyncio
import contextlib
import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Self

logger = logging.getLogger("queue_runtime.cli")

PATIENCE = 3.0
"""The seconds that a process gets to stop now, before it exits with no more clean-up."""


class Urgency(IntEnum):
    NONE = 0
    DRAIN = 1
    NOW = 2


class Stopping:
    """Listens for signals during its block. Any thread may call `request`.

    These are plain signal handlers, not the event loop's, since a handler may be blocking that.
    """

    def __init__(self) -> None:
        self.urgency = Urgency.NONE
        self.before_exiting: Callable[[], None] = lambda: None
        self._signals = 0
        self._wakers: list[Callable[[], object]] = []
        self._previous: dict[int, Any] = {}
        self._timers: list[threading.Timer] = []

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                self._previous[number] = signal.signal(number, self._signalled)
            if sys.platform != "win32":  # or a fork would ignore `terminate`
                os.register_at_fork(after_in_child=self._stop_listening)
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stop_listening()
        for timer in self._timers:
            timer.cancel()

    def _stop_listening(self) -> None:
        while self._previous:
            signal.signal(*self._previous.popitem())

    def _signalled(self, *_: object) -> None:
        # Counted apart from requests: Ctrl-C reaches a process itself, and through its supervisor.
        self._signals += 1
        self.request(Urgency(min(self._signals, Urgency.NOW)))

    def request(self, urgency: Urgency) -> None:
        if urgency > self.urgency:
            self.urgency = urgency
            if urgency is Urgency.NOW:
                self.exit_soon()
            for wake in list(self._wakers):
                with contextlib.suppress(RuntimeError):  # its loop has closed
                    wake()

    async def reached(self, urgency: Urgency) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            loop.call_soon_threadsafe(changed.set)

        self._wakers.append(wake)
        try:
            while self.urgency < urgency:
                # A signal that lands on another thread is handled only when this one next runs.
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(0.5):
                        await changed.wait()
                changed.clear()
        finally:
            self._wakers.remove(wake)

    def exit_soon(self) -> None:
        """Exit the hard way, unless the block has ended in time."""
        timer = threading.Timer(PATIENCE, self._exit)
        timer.daemon = True
        self._timers.append(timer)
        timer.start()

    def _exit(self) -> None:
        logger.error("something would not stop, so the process exits without it")
        self.before_exiting()
        os._exit(1)
