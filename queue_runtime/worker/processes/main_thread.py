"""Sharing a child process's main thread between its event loop and its `def` handlers.

Only the main thread can set a signal handler, and only there does an alarm interrupt a call. So
every handler runs there. While a `def` has the thread, the event loop goes on in another.
"""

import asyncio
import contextvars
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any

from queue_runtime.sync.threads import ThreadResult, start_thread

assert sys.platform != "win32"


class MainThread:
    def __init__(self) -> None:
        self._call: tuple[Callable[[], Any], asyncio.Future[ThreadResult]] | None = None

    def run(self, coroutine: Coroutine[Any, Any, None]) -> None:
        """As `asyncio.run`."""
        with asyncio.Runner() as runner:
            loop = runner.get_loop()
            task = loop.create_task(coroutine)
            task.add_done_callback(lambda _: loop.stop())
            while not task.done():
                loop.run_forever()
                if self._call:
                    fn, future = self._call
                    result = _beside(loop, fn)
                    self._call = None
                    if not future.done():
                        future.set_result(result)
            task.result()

    def start(self, fn: Callable[[], Any], name: str) -> asyncio.Future[ThreadResult]:
        """As `start_thread`, which it falls back on if the main thread is taken."""
        if self._call:
            return start_thread(fn, name)
        loop = asyncio.get_running_loop()
        self._call = partial(contextvars.copy_context().run, fn), loop.create_future()
        loop.stop()
        return self._call[1]


def _beside(loop: asyncio.AbstractEventLoop, fn: Callable[[], Any]) -> ThreadResult:
    """Call `fn` here, and run the loop in another thread until that has ended."""
    has_ended = False

    def stand_in() -> None:
        try:
            while not has_ended:
                loop.run_forever()
        except BaseException:  # a task has raised SystemExit or the like, which ends the process
            traceback.print_exc()
            os._exit(1)

    def hand_back() -> None:
        nonlocal has_ended
        has_ended = True
        loop.stop()

    thread = threading.Thread(target=stand_in, name="queue-runtime-loop", daemon=True)
    thread.start()
    try:
        try:
            return fn(), None
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)  # an alarm that it has left would ring in ours
    except BaseException as error:
        return None, error
    finally:
        loop.call_soon_threadsafe(hand_back)
        thread.join()
