"""Extensions: how another task library takes part in a worker's start and stop."""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TypeVar

from queue_runtime.errors import InvalidInput
from queue_runtime.operations import entries
from queue_runtime.sync import threads
from queue_runtime.sync.forms import to_loop
from queue_runtime.values import Duration
from queue_runtime.worker.attempt.attempt import current_attempt
from queue_runtime.worker.attempt.handler import result_of_thread

T = TypeVar("T")


class Extension:
    """Override any of these, and give an instance to `runtime.extend`.

    The hooks are not called on an event loop, so they may block.
    """

    module: str | None = None
    """A child process imports this, if importing the runtime would not add the extension."""

    def load(self) -> Iterable[str]:
        """Register tasks and schedules, and give any more queues to serve by default.

        It is called each time that a worker or a child process is about to start.
        """
        return ()

    def around_process(self, *, is_child: bool) -> AbstractContextManager[object]:
        """Entered before a worker or a child process runs a job, and left after its last."""
        return nullcontext()

    def around_worker(self) -> AbstractContextManager[object]:
        """Entered when the worker has started, and left as its block ends."""
        return nullcontext()

    @staticmethod
    async def in_thread(fn: Callable[[], T]) -> T:
        """For an `async def` handler: call `fn` just as a plain `def` handler would be called."""
        if (attempt := current_attempt.get()) is None:
            raise InvalidInput("Extension.in_thread must be awaited in a handler")
        result: T = await result_of_thread(attempt, attempt.start_thread(fn))
        return result

    @staticmethod
    def put_with_success(name: str, value: str, *, keep: Duration | None) -> None:
        """From a handler: one final entry, which commits with the job's success or not at all."""
        if (attempt := current_attempt.get()) is None:
            raise InvalidInput("Extension.put_with_success must be called in a handler")
        attempt.entry = entries.checked(name, value, keep, attempt.services.registry.max_payload)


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


async def _in_thread(fn: Callable[[], T]) -> T:
    await to_loop()
    return await threads.in_thread(fn, "queue-runtime-extension")
