"""Starting tasks on the application's event loop, whichever task factory it has set."""

import asyncio
from collections.abc import Coroutine, Iterable, Iterator
from contextlib import contextmanager
from contextvars import Context
from typing import Any, TypeVar

T = TypeVar("T")


def start_task(
    coroutine: Coroutine[Any, Any, T], *, name: str | None = None, context: Context | None = None
) -> asyncio.Task[T]:
    """As `asyncio.create_task`, but the coroutine never begins before this has returned.

    Under `asyncio.eager_task_factory` it would, before its caller had stored the task. Such a
    factory cannot be recognised once another has wrapped it, as Sentry's does.
    """
    loop = asyncio.get_running_loop()
    if loop.get_task_factory() is None:
        return loop.create_task(coroutine, name=name, context=context)
    has_returned = False

    async def begin() -> T:
        if not has_returned:
            await asyncio.sleep(0)
        return await coroutine

    task = loop.create_task(begin(), name=name, context=context)
    has_returned = True
    task.add_done_callback(lambda _: coroutine.close())  # it may be cancelled before it begins
    return task


def start_tasks(coroutines: Iterable[Coroutine[Any, Any, T]]) -> list[asyncio.Task[T]]:
    """`start_task` for each. Finding the running loop takes a system call, so that is done once."""
    loop = asyncio.get_running_loop()
    if loop.get_task_factory() is None:
        return [asyncio.Task(coroutine, loop=loop) for coroutine in coroutines]
    return list(map(start_task, coroutines))


@contextmanager
def default_task_factory() -> Iterator[None]:
    """For a block with no `await`, in which anyio starts a task. It cannot start one eagerly."""
    loop = asyncio.get_running_loop()
    factory = loop.get_task_factory()
    loop.set_task_factory(None)
    try:
        yield
    finally:
        loop.set_task_factory(factory)
