"""Whether a write is waiting for SQLite's write lock, which is waiting for the writer.

That is so if the lock is in the hands of the writer's own branch, of one that awaits it, or of one
that is parked. Any other holder will let go by itself, so the writer waits for that.
"""

from collections.abc import Iterable, Iterator

from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.branches import awaiters_of
from queue_runtime.worker.workflows.calls import Calls, OpenCall
from queue_runtime.worker.workflows.frames import in_hand
from queue_runtime.worker.workflows.transactions import has_write_lock, is_connection
from queue_runtime.worker.workflows.wrappers import connections_of, wrapped_connections


async def is_locked_out(calls: Calls, waiting: Iterable[OpenCall]) -> bool:
    """`waiting` has the calls that cannot go on until the write is over."""
    for call in [*waiting, *calls.parked_with_lock]:
        if await is_held_around(calls, call):
            return True
    return False


async def is_held_around(calls: Calls, call: OpenCall) -> bool:
    attempt, task = calls.attempt, call.task
    joined = calls.journal.joined.of_branch(None if call.is_in_thread else task)
    if await has_write_lock(attempt, joined.values()):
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
