"""Hooks around enqueueing and running jobs."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from queue_runtime.model.call import Call
from queue_runtime.model.job import Job

if TYPE_CHECKING:
    from queue_runtime.worker.context import Context


class Middleware:
    """Override any of these. The first middleware in the runtime's list is the outermost."""

    def on_enqueue(self, call: Call[Any]) -> Call[Any]:
        """Give the call to store. It is asked about each child of a tree too."""
        return call

    async def around(self, ctx: "Context[Any]", call_next: Callable[..., Awaitable[Any]]) -> Any:
        """Run the handler with `await call_next()`, and return its result."""
        return await call_next()

    def on_error(self, job: Job, error: BaseException) -> Awaitable[None] | None:
        """An attempt failed or timed out. This may be an `async def`."""
        return None
