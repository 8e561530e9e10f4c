"""Failing the attempts of workers whose lease has run out."""

from queue_runtime.model.outcomes import Settlement
from queue_runtime.model.row import Row
from queue_runtime.model.transitions import LEASE_EXPIRED
from queue_runtime.operations.lifecycle import settle
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query

# A claim is good for one lease even if its worker's row has lapsed, as after a freeze.
_ABANDONED = """
    worker IS NOT NULL AND attempted_at + lease <= {now} AND NOT EXISTS (
        SELECT 1 FROM {workers} AS holder WHERE holder.id = job.worker AND holder.expires_at > {now}
    )
"""


def abandoned(rescuer: str) -> Operation[dict[int, int]]:
    """The length of the lease, by job id."""
    found = yield from query(
        f"""
        SELECT id, lease FROM {{jobs}} AS job
        WHERE {_ABANDONED} AND worker <> :rescuer LIMIT {BATCH_SIZE}
        """,
        rescuer=rescuer,
    )
    return {id: lease for id, lease in found}


def rescue(ids: list[int]) -> Operation[list[Row]]:
    """Gives the jobs as they now are, without their arguments, which can be large."""
    found = yield from query(
        f"SELECT {rows.WITHOUT_ARGS} FROM {{jobs}} AS job WHERE id IN :ids AND {_ABANDONED}",
        ids=ids,
    )
    jobs = {values[0]: Row(*values) for values in found}
    settlements = [Settlement(job, LEASE_EXPIRED, job.keep) for job in jobs.values()]
    stored, _ = yield from settle.settle(settlements, [Topic.FINISHED, Topic.CONTROL])
    return list(stored.values())
