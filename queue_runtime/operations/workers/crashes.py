"""Workers that went without saying so, and the jobs that may have killed them.

A lost worker stays listed, with the attempts that it took along. An ordinary claim passes over a
job that is to run in isolation.
"""

from collections import Counter
from collections.abc import Collection, Sequence

from queue_runtime.model.activity import Tally
from queue_runtime.model.crashes import SUSPECT
from queue_runtime.model.row import Row, State
from queue_runtime.operations.workers import activity
from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workers.registry import WorkerInfo
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, query
from queue_runtime.values import SECOND

KEPT = 24 * 3600 * SECOND
MOST_KEPT = 100

_IS_LOST = "stopped IS NULL AND expires_at <= {now}"


def lost_workers() -> Operation[list[WorkerInfo]]:
    """The latest first."""
    found = yield from workers.described(_IS_LOST)
    return sorted(found, key=lambda worker: worker.seen_at, reverse=True)


def count_losses(rescued: Sequence[Row]) -> Operation[None]:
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
    if lost := Counter((job.queue, job.kind) for job in rescued if job.state != State.DISCARDED):
        yield from activity.record({task: Tally(failed=n) for task, n in lost.items()})


def forget_old() -> Operation[None]:
    """And the workers that did say so, once their last lease is over and they hold no job."""
    yield from query(
        f"""
        DELETE FROM {{workers}} WHERE id IN {{
            SELECT id FROM {{workers}} WHERE expires_at <= {{now}} AND id NOT IN (
                SELECT id FROM {{workers}} WHERE {_IS_LOST} AND expires_at > {{now}} - {KEPT}
                ORDER BY expires_at DESC LIMIT {MOST_KEPT}
            ) AND id NOT IN (SELECT worker FROM {{jobs}} WHERE worker IS NOT NULL) {{skip_locked}}
        }}
        """
    )


WAITING = f"state = 'available' AND crashes >= {SUSPECT}"
UNSUSPECTED = f"coalesce(crashes, 0) < {SUSPECT}"


def first_to_isolate(queues: Collection[str], kinds: Collection[str]) -> Operation[Row | None]:
    """The next to be tried. The least suspect come first, since they hold up the least."""
    found = yield from query(
        f"""
        SELECT {rows.WITHOUT_ARGS} FROM {{jobs}}
        WHERE {WAITING} AND queue || '' IN :queues AND kind IN :kinds
            AND queue NOT IN (SELECT name FROM {{queues}} WHERE paused_at IS NOT NULL)
        ORDER BY crashes, id LIMIT 1
        """,  # `|| ''` keeps the planner off the claim's index, which holds the whole backlog
        queues=list(queues),
        kinds=list(kinds),
    )
    return Row(*found[0]) if found else None


def least_busy(suspect: Row) -> Operation[str | None]:
    """The one worker that should empty itself for a suspect, so that the others go on working."""
    able = [
        (sum(worker.running.values()), worker.id)
        for worker in (yield from workers.live())
        if suspect.queue in worker.queues and suspect.kind in worker.kinds
    ]
    return min(able)[1] if able else None
