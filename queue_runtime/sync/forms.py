"""The sync form of an async call runs that call's own coroutine.

The coroutine starts on the caller's thread, outside any event loop. So arguments are read, hooks
are called and `tx=` is used where a thread-bound connection or a lazy query expects it. It stays
there until it awaits `to_loop`, which `Connections.session` does, and only then may it use asyncio.
"""

import asyncio
import contextlib
import functools
import inspect
import os
import types
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Generator, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from contextvars import ContextVar
from typing import Any, Generic, ParamSpec, TypeVar, overload

from queue_runtime.sync import background
from queue_runtime.sync.calls import BlockingCall, unattended, waiting_call
from queue_runtime.sync.threads import on_event_loop

P = ParamSpec("P")
T = TypeVar("T")


@overload
def sync_form(call: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]: ...
@overload
def sync_form(
    call: Callable[P, AbstractAsyncContextManager[T]],
) -> Callable[P, AbstractContextManager[T]]: ...
@overload
def sync_form(call: Callable[P, AsyncIterator[T]]) -> Callable[P, Iterator[T]]: ...
def sync_form(call: Callable[..., Any]) -> Callable[..., Any]:
    """Write `get_sync = sync_form(get)` below a method that is awaited, entered or iterated."""

    def blocking(*args: Any, **kwargs: Any) -> Any:
        made = call(*args, **kwargs)
        if isinstance(made, Coroutine):
            return block(made)
        return Entered(made) if isinstance(made, AbstractAsyncContextManager) else iterate(made)

    return named_as_sync_form(call, blocking)


def named_as_sync_form(
    call: Callable[..., Any], blocking: Callable[..., Any]
) -> Callable[..., Any]:
    functools.update_wrapper(blocking, call)
    blocking.__name__ += "_sync"
    blocking.__qualname__ += "_sync"
    return blocking


class _Start:
    """Marks the time for which a coroutine is on its caller's thread."""

    def __init__(self) -> None:
        self.loop = on_event_loop()  # in a notebook the caller has one, which it is blocking
        self.is_over = False


_start: ContextVar[_Start | None] = ContextVar("queue_runtime_start", default=None)


def block(coroutine: Coroutine[Any, Any, T]) -> T:
    start = _Start()
    token = _start.set(start)
    try:
        loop = coroutine.send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    finally:
        start.is_over = True
        _start.reset(token)
    if loop is None:
        return background.run(_rest_of(coroutine))
    return BlockingCall(loop, _rest_of(coroutine)).result()


def on_callers_thread() -> bool:
    """Whether this is a blocking call that has not gone to a loop."""
    start = _start.get()
    return start is not None and not start.is_over and start.loop is on_event_loop()


@types.coroutine
def to_loop(loop: asyncio.AbstractEventLoop | None = None) -> Generator[Any, None, None]:
    """A blocking call goes on from here on `loop`, or on the background one."""
    if on_callers_thread():
        yield loop


async def _rest_of(coroutine: Coroutine[Any, Any, T]) -> T:
    return await _Resumed(coroutine)


class _Resumed(Generic[T]):
    """Python refuses to await a coroutine that has begun, but its iterator can be taken over."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()


async def in_caller(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await work on a `tx=`. A blocking call that has gone to a loop comes back for it."""
    if on_callers_thread() or (call := waiting_call()) is None:
        return await coroutine
    result: T = await call.in_caller(functools.partial(block, coroutine))
    return result


async def call_back(fn: Callable[[], T | Awaitable[T]]) -> T:
    """From a loop: call the application's function, on the thread of a caller who is blocked."""
    call = waiting_call()
    made = await call.in_caller(fn) if call else fn()
    if not inspect.isawaitable(made):
        return made
    await to_loop()
    result: T = await unattended(made)
    return result


class Entered(Generic[T]):
    """A `with` block for an async context manager, which lives on the background loop."""

    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager

    def __enter__(self) -> T:
        self._pid = os.getpid()
        with contextlib.ExitStack() as stack:
            self._loop = stack.enter_context(background.in_use())
            value = BlockingCall(self._loop, self._manager.__aenter__()).result()
            self._using = stack.pop_all()
        return value

    def __exit__(self, *exc_info: Any) -> bool | None:
        if self._pid != os.getpid():  # the loop, and what was entered on it, are the parent's
            return None
        with self._using:
            return BlockingCall(self._loop, self._manager.__aexit__(*exc_info)).result()


def iterate(items: AsyncIterator[T]) -> Iterator[T]:
    """A `for` loop for an async iterator, which lives on the background loop."""

    async def take() -> list[T]:
        try:
            return [await anext(items)]
        except StopAsyncIteration:
            return []

    # An async generator that is dropped unfinished is closed by its loop, so nobody waits for that.
    with background.in_use() as loop:
        while taken := BlockingCall(loop, take()).result():
            yield taken[0]
