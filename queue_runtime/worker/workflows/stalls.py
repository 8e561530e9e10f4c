"""Whether a handler can do nothing more until one of its waits ends.

Python has no public way to ask what a task is waiting for, so this reads the attributes that
debuggers and anyio read. Whatever it does not recognise counts as work in progress.
"""

import asyncio
from collections.abc import Callable, Collection, Container
from types import CodeType
from typing import Any

_AWAITED_BY: dict[CodeType, Callable[[Any], Collection[asyncio.Future[Any]]]] = {
    asyncio.tasks._wait.__code__: lambda names: names["fs"],  # type: ignore[attr-defined]
    asyncio.wait_for.__code__: lambda names: [names["fut"]],
    asyncio.TaskGroup.__aexit__.__code__: lambda names: names["self"]._tasks,
}
if _aexit := getattr(asyncio.TaskGroup, "_aexit", None):  # the body of `__aexit__` from 3.12.8
    _AWAITED_BY[_aexit.__code__] = _AWAITED_BY[asyncio.TaskGroup.__aexit__.__code__]


def is_stalled(handler: asyncio.Task[Any], waits: Container[asyncio.Future[Any]]) -> bool:
    todo: list[asyncio.Future[Any]] = [handler]
    seen: set[asyncio.Future[Any]] = set()
    while todo:
        if (future := todo.pop()) not in waits and future not in seen:
            seen.add(future)
            if not (further := [other for other in _awaited(future) if not other.done()]):
                return False
            todo += further
    return True


def _awaited(future: asyncio.Future[Any]) -> Collection[asyncio.Future[Any]]:
    if not isinstance(future, asyncio.Task):
        return getattr(future, "_children", ())  # of `asyncio.gather`
    if (waiter := getattr(future, "_fut_waiter", None)) is None or waiter.done():
        return ()
    coroutine: Any = future.get_coro()
    while inner := getattr(getattr(coroutine, "cr_await", None), "cr_frame", None):
        coroutine = coroutine.cr_await
        if inner.f_code in _AWAITED_BY and not hasattr(coroutine.cr_await, "cr_frame"):
            return _AWAITED_BY[inner.f_code](inner.f_locals)
    return [waiter]
