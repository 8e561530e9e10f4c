"""Failing the attempts of workers whose lease has run out."""

from queue_runtime.model.outcomes import Crashed, Settlement
from queue_runtime.model.row import Row
from queue_runtime.operations.lifecycle import settle
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query

# A claim is good for one lease even if its worker's row has lapsed, as after a freeze.
# A job that has crashed before is rescued no later than the others of its worker, since they
# are the evidence that it was not alone.
_ABANDONED = """
    worker IS NOT NULL AND attempted_at + lease <= {now} AND NOT EXISTS (
        SELECT 1 FROM {workers} AS holder WHERE holder.id = job.worker AND holder.expires_at > {now}
    ) AND worker NOT IN (
        SELECT worker FROM {jobs}
        WHERE worker IS NOT NULL AND crashes > 0 AND attempted_at + lease > {now}
    )
"""


def abandoned(rescuer: str) -> Operation[dict[int, int]]:
    """The length of the lease, by job id."""
    found = yield from query(
        f"""
        SELECT id, lease FROM {{jobs}} AS job
        WHERE {_ABANDONED} AND worker <> :rescuer
        ORDER BY coalesce(crashes, 0) DESC LIMIT {BATCH_SIZE}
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
    counts = yield from query(
        "SELECT worker, count(*) FROM {jobs} WHERE worker IS NOT NULL GROUP BY worker"
    )
    lone = {worker for worker, count in counts if count == 1}
    settlements = [Settlement(job, Crashed(job.worker in lone), job.keep) for job in jobs.values()]
    stored, _ = yield from settle.settle(settlements, [Topic.FINISHED, Topic.CONTROL])
    return list(stored.values())
