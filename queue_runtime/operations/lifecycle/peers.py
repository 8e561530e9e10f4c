"""Workers that can stand in for one another, because they have the same queues and tasks."""

from queue_runtime.driver import Statement
from queue_runtime.operations.waits.served import IS_LIVE
from queue_runtime.storage.operation import Operation, query


def place(worker: str, role: str) -> Operation[tuple[int, int]]:
    """How many live peers come before this worker, and how many there are with it."""
    ((before, others),) = yield from query(
        f"""
        SELECT count(CASE WHEN id < :worker THEN 1 END), count(*) FROM {{workers}}
        WHERE {IS_LIVE} AND id <> :worker AND profile LIKE :role
        """,
        worker=worker,
        role=f'%"role":"{role}"%',
    )
    return before, others + 1


def call_topic(queue: str) -> str:
    return f"all:{queue}"


def call(queue: str) -> Operation[None]:
    """Ask every worker of the queue to claim, whether it is on duty or not."""
    yield Statement("", announce=[call_topic(queue)])
