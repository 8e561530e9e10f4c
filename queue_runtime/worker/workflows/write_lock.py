"""Whether a step's write is waiting for SQLite's write lock, which is waiting for the step.

That is so if the lock is in the hands of the step's own branch, or of one that awaits it. Any other
holder will let go by itself, so the step waits for that.
"""

import asyncio
from collections.abc import Iterator

from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.branches import awaiters_of
from queue_runtime.worker.workflows.frames import in_hand
from queue_runtime.worker.workflows.transactions import JoinedSteps, has_write_lock, is_connection
from queue_runtime.worker.workflows.wrappers import connections_of, wrapped_connections


async def is_held_around(task: asyncio.Task[object], attempt: Attempt, joined: JoinedSteps) -> bool:
    if await has_write_lock(attempt, joined.of_own_branch().values()):
        return True
    for branch in (task, *reversed(awaiters_of(task))):
        if await has_write_lock(attempt, _connections_among(attempt, await in_hand(branch))):
            return True
    return await has_write_lock(attempt, filter(is_connection, attempt.provided))


def _connections_among(attempt: Attempt, values: list[object]) -> Iterator[object]:
    """A collection of connections is more likely to have one for each branch."""
    yield from connections_of(values)
    single = [value for value in values if type(value) not in (list, tuple, dict)]
    yield from wrapped_connections(attempt, attempt.definition.fn, single)
