"""Workers that went without saying so. They stay listed, with the attempts that they took along."""

from collections import Counter
from collections.abc import Sequence

from queue_runtime.model.row import Row, State
from queue_runtime.model.values import SECOND
from queue_runtime.operations.lifecycle import workers
from queue_runtime.operations.lifecycle.workers import WorkerInfo
from queue_runtime.operations.maintenance import activity
from queue_runtime.storage.operation import Operation, query

KEPT = 24 * 3600 * SECOND
MOST_KEPT = 100

_IS_LOST = "stopped IS NULL AND expires_at <= {now}"


def lost() -> Operation[list[WorkerInfo]]:
    """The latest first."""
    found = yield from workers.described(_IS_LOST)
    return sorted(found, key=lambda worker: worker.seen_at, reverse=True)


def count(rescued: Sequence[Row]) -> Operation[None]:
    """Their workers could not count these attempts as failed, so whoever rescued them does."""
    holders = Counter(job.attempted_by.split()[-1] for job in rescued if job.attempted_by)
    for worker, attempts in sorted(holders.items()):
        yield from query(
            "UPDATE {workers} SET lost_attempts = coalesce(lost_attempts, 0) + :attempts"
            " WHERE id = :worker",
            worker=worker,
            attempts=attempts,
        )
    # A discard has been counted already, as every discard is.
    if queues := Counter(job.queue for job in rescued if job.state != State.DISCARDED):
        yield from activity.record({name: activity.Tally(failed=n) for name, n in queues.items()})


def forget_old() -> Operation[None]:
    """And the workers that did say so, once their last lease is over."""
    yield from query(
        f"""
        DELETE FROM {{workers}} WHERE id IN {{
            SELECT id FROM {{workers}} WHERE expires_at <= {{now}} AND id NOT IN (
                SELECT id FROM {{workers}} WHERE {_IS_LOST} AND expires_at > {{now}} - {KEPT}
                ORDER BY expires_at DESC LIMIT {MOST_KEPT}
            ) {{skip_locked}}
        }}
        """
    )
