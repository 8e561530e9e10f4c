"""Hooks around enqueueing and running jobs."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from queue_runtime.model.call import Call
from queue_runtime.model.job import Job
from queue_runtime.model.scope import check_scope
from queue_runtime.values import refuse
from queue_runtime.worker.context import Context


class Middleware:
    """Override any of these. The first middleware in the runtime's list is the outermost."""

    scope: tuple[str, ...] | None = None
    """The headers that say whose job it is, or `()` if none does.

    Jobs that differ in one share no batch, unique key or group. With None, any header may.
    """

    def on_enqueue(self, call: Call[Any]) -> Call[Any]:
        """Give the call to store. It is asked about each child of a tree too."""
        return call

    async def around(self, ctx: Context[Any], call_next: Callable[..., Awaitable[Any]]) -> Any:
        """Run the handler with `await call_next()`, and return its result."""
        return await call_next()

    def in_thread(self) -> AbstractContextManager[Any]:
        """Give a context manager, to enter on the thread that runs a `def` handler or step."""
        return nullcontext()

    def in_step(self, job: Job, name: str) -> AbstractContextManager[Any]:
        """Give a context manager, to enter around each try of a step. A replay makes no try."""
        return nullcontext()

    def on_error(self, job: Job, error: BaseException) -> Awaitable[None] | None:
        """An attempt failed or timed out. This may be an `async def`."""
        return None


def hooks_of(middleware: Iterable[Middleware]) -> dict[str, list[Any]]:
    """By name, only the hooks that are overridden, so that the others cost nothing.

    With them are the `scopes` of the middleware that could set or act on a job's headers.
    """
    given = list(middleware)
    for one in given:
        if not isinstance(one, Middleware):
            raise refuse("middleware", "instances of Middleware subclasses", one)
        check_scope(one.scope, "a middleware's scope")
    hooks = {
        name: [getattr(m, name) for m in given if getattr(type(m), name) is not default]
        for name in ("on_enqueue", "around", "in_thread", "in_step", "on_error")
        if (default := getattr(Middleware, name))
    }
    seeing = [hook.__self__ for name in hooks if name != "on_error" for hook in hooks[name]]
    return hooks | {"scopes": [m.scope for m in given if m.scope or any(m is s for s in seeing)]}
