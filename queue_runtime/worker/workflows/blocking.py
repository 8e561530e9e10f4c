"""The sync forms of a context's calls, for a handler that is a plain `def`."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, ParamSpec, TypeVar

from queue_runtime.sync.calls import BlockingCall
from queue_runtime.sync.forms import named_as_sync_form
from queue_runtime.worker.attempt.attempt import Attempt

P = ParamSpec("P")
T = TypeVar("T")


def in_attempt(attempt: Attempt, call: Callable[[], Awaitable[T]], *, may_stop: bool = True) -> T:
    """Make the call on the attempt's event loop, and wait for it.

    A thread cannot be cancelled, so this is where it learns of a stop. It is told only once, as a
    task is, so that it can run steps to clean up after a cancel.
    """

    async def run() -> T:
        if may_stop and not attempt.phase.interrupted and attempt.phase.should_stop():
            raise asyncio.CancelledError
        return await call()

    return BlockingCall(attempt.phase.task.get_loop(), run()).result()


def sync_form(method: Callable[P, Awaitable[T]], *, may_stop: bool = True) -> Callable[P, T]:
    """Write `sleep_sync = sync_form(sleep)` below a method of a context."""

    def blocking(context: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(method, context, *args, **kwargs)
        return in_attempt(context._attempt, call, may_stop=may_stop)

    return named_as_sync_form(method, blocking)
