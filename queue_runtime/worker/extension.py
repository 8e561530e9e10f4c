"""Extensions: how another task library takes part in a worker's start and stop."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

from queue_runtime.sync.forms import to_loop
from queue_runtime.sync.threads import start_thread


class Extension:
    """Override any of these, and give an instance to `runtime.extend`.

    None of them is called on an event loop, so they may block.
    """

    module: str | None = None
    """A child process imports this, if importing the runtime would not add the extension."""

    def load(self) -> Iterable[str]:
        """Register tasks and schedules, and give any more queues to serve by default.

        It is called each time that a worker or a child process is about to start.
        """
        return ()

    def around_process(self, *, is_child: bool) -> AbstractContextManager[object]:
        """Entered before a worker or a child runs its first job, and left after its last."""
        return nullcontext()

    def around_worker(self) -> AbstractContextManager[object]:
        """Entered when the worker has started, and left as its block ends."""
        return nullcontext()


async def load(extensions: Iterable[Extension]) -> set[str]:
    """Gives the queues that they add."""
    return {queue for extension in extensions for queue in await _in_thread(extension.load)}


@contextlib.asynccontextmanager
async def entered(blocks: Iterable[AbstractContextManager[object]]) -> AsyncIterator[None]:
    stack, is_needed = ExitStack(), False
    try:
        for block in blocks:
            is_needed = True
            await _in_thread(partial(stack.enter_context, block))
        yield
    finally:
        if is_needed:
            await _in_thread(stack.close)


async def _in_thread(fn: Callable[[], Any]) -> Any:
    await to_loop()
    result, error = await start_thread(fn, "queue-runtime-extension")
    if error is not None:
        raise error
    return result
