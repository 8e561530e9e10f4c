"""Running a plain function beside the event loop.

Each call has a thread of its own, so the worker's slots are the only limit and the host's thread
pools are left alone. It is a daemon, so one that never ends cannot keep the process from exiting.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable, Coroutine
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")

Ending: TypeAlias = tuple[Any, BaseException | None]
"""A result or an error. A future cannot carry every error itself: StopIteration is refused."""


def start_thread(fn: Callable[[], Any], name: str) -> asyncio.Future[Ending]:
    """The future is done when the thread has ended. Shield it: a thread cannot be cancelled."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Ending] = loop.create_future()

    def run() -> None:
        ending: Ending
        try:
            ending = fn(), None
        except BaseException as error:
            ending = None, error
        with contextlib.suppress(RuntimeError):  # the thread outlived the loop
            loop.call_soon_threadsafe(future.set_result, ending)

    threading.Thread(
        target=contextvars.copy_context().run, args=[run], name=name, daemon=True
    ).start()
    return future


def on_event_loop() -> asyncio.AbstractEventLoop | None:
    """The event loop that is running in this thread, if any."""
    try:
        return asyncio.get_running_loop()
    except RuntimeError:
        return None


def run_now(coroutine: Coroutine[Any, Any, T]) -> T:
    """Finish a coroutine that never suspends, so that sync callers share the async code."""
    try:
        coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    raise AssertionError("a synchronous call tried to wait")
