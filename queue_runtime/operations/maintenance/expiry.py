"""Cancelling the jobs that have not started in time."""

from queue_runtime.model import transitions
from queue_runtime.model.row import Row
from queue_runtime.storage import rows
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query

CAN_EXPIRE = "start_by IS NOT NULL AND finalized_at IS NULL AND worker IS NULL"
"""In the words of the index on deadlines."""


def expire() -> Operation[int]:
    found = yield from query(
        f"""
        SELECT {rows.WITHOUT_ARGS}, {{now}} FROM {{jobs}} WHERE {CAN_EXPIRE} AND start_by <= {{now}}
        ORDER BY start_by LIMIT {BATCH_SIZE} {{skip_locked}}
        """
    )
    late = [(Row(*values[:-1]), values[-1]) for values in found]
    yield from rows.save((job, transitions.expired(job, now)) for job, now in late)
    return len(late)
