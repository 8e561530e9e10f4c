"""Making a thread or a greenlet wait for a coroutine that runs on another thread's event loop."""

import asyncio
import contextlib
import sys
import threading
from collections.abc import Callable, Coroutine
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from queue_runtime.errors import DatabaseUnavailable, InvalidInput
from queue_runtime.event_loop import start_task
from queue_runtime.sync.threads import ThreadResult, new_mailbox, on_event_loop

T = TypeVar("T")


class _ThisThread(threading.local):
    while_waiting: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext
    """A thread that holds something which the loop needs can let go of it meanwhile."""


this_thread = _ThisThread()


class BlockingCall(Generic[T]):
    """Starts a coroutine on `loop`, with a copy of the caller's context variables."""

    _task: asyncio.Task[ThreadResult]

    def __init__(self, loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, T]) -> None:
        if loop.is_closed() or sys.is_finalizing():  # nothing would ever answer
            coroutine.close()
            raise DatabaseUnavailable("the runtime was closed before this call")
        if loop is on_event_loop():
            coroutine.close()
            raise InvalidInput(
                "this blocking call would stop the event loop that has to serve it;"
                " await its async form instead"
            )
        self._loop = loop
        self._mailbox = new_mailbox()
        self._interrupted = False
        self.ended: asyncio.Future[None] = loop.create_future()
        """For code on that loop."""
        loop.call_soon_threadsafe(self._start, coroutine)

    def result(self) -> T:
        """An interruption, such as Ctrl-C or a gevent timeout, cancels the coroutine.

        As with `await`, the coroutine then unwinds first. A second interruption leaves it to that.
        """
        try:
            self._wait()
        except BaseException:
            # The second pass of the loop lets a task that has only just been made begin first.
            self._tell_loop(self._loop.call_soon, self._interrupt)
            if not self.ended.done():
                self._wait()
            raise
        result: T = _unwrap(self._task.result())
        return result

    def _wait(self) -> None:
        while True:
            with this_thread.while_waiting():
                errand = self._mailbox.get()
            if errand is None:
                return
            errand()

    async def in_caller(self, fn: Callable[[], Any]) -> Any:
        """From the loop: have the waiting thread call `fn`."""
        if self._interrupted:
            raise asyncio.CancelledError
        answer: asyncio.Future[ThreadResult] = self._loop.create_future()

        def errand() -> None:
            ended_with: ThreadResult
            try:
                ended_with = fn(), None
            except BaseException as error:
                ended_with = None, error
            self._tell_loop(answer.set_result, ended_with)

        self._mailbox.put(errand)
        return _unwrap(await asyncio.shield(answer))

    def _tell_loop(self, callback: Callable[..., object], *args: object) -> None:
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback, *args)

    def _start(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._task = start_task(self._run(coroutine))
        self._task.add_done_callback(self._end)

    async def _run(self, coroutine: Coroutine[Any, Any, T]) -> ThreadResult:
        _serving.set(self)
        try:
            return await coroutine, None
        except GeneratorExit:
            raise
        except BaseException as error:  # even SystemExit is the caller's, and not the loop's
            return None, error

    def _interrupt(self) -> None:
        self._interrupted = True
        self._task.cancel()

    def _end(self, task: object) -> None:
        self.ended.set_result(None)
        self._mailbox.put(None)


_serving: ContextVar[BlockingCall[Any] | None] = ContextVar("queue_runtime_serving", default=None)


def waiting_call() -> BlockingCall[Any] | None:
    """The call that the current task serves. The tasks and threads that it starts serve none."""
    if (call := _serving.get()) is None:
        return None
    with contextlib.suppress(RuntimeError):  # this thread has no loop
        if call._task is asyncio.current_task():
            return call
    return None


async def unattended(awaitable: Any) -> Any:
    """Await the application's own async code, whose calls are not those of the waiting thread."""
    token = _serving.set(None)
    try:
        return await awaitable
    finally:
        _serving.reset(token)


def _unwrap(ended_with: ThreadResult) -> Any:
    result, error = ended_with
    if error is not None:
        raise error
    return result
