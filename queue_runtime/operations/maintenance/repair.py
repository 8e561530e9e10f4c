"""Freeing jobs that are stuck: behind a dead worker, in a circle of waits, or after outside damage.

A group can close a circle, since its head stays there while it waits for others. So
can two handlers that gather at the same moment, if each one's child runs after the other's job.
"""

from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from queue_runtime.model import transitions
from queue_runtime.model.outcomes import Crashed, Failed, Outcome, PendingOutcome, Released
from queue_runtime.model.row import Failure, Row, State, Wait
from queue_runtime.operations.jobs import complete, logs
from queue_runtime.operations.jobs.wake_ups import BY_NAME, REASONS
from queue_runtime.operations.wait_reason import Repair
from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workflows import streams
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import BATCH_SIZE, Operation, chunks, query

# A claim is good for one lease even if its worker's row has lapsed, as after a freeze.
# A job that has crashed before is rescued no later than the others of its worker, since they
# are the evidence that it was not alone.
ABANDONED = """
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
        WHERE {ABANDONED} AND worker <> :rescuer
        ORDER BY coalesce(crashes, 0) DESC LIMIT {BATCH_SIZE}
        """,
        rescuer=rescuer,
    )
    return {id: lease for id, lease in found}


class Rescued(NamedTuple):
    """The jobs as they now are, without their arguments, which can be large."""

    lost: list[Row]
    released: list[Row]
    """Their worker was asked to stop, so they have used no attempt."""


_TIMED_OUT = Failed(
    Failure("TimeoutError: the handler timed out, and was still running when its worker stopped")
)


def rescue(ids: list[int]) -> Operation[Rescued]:
    found = yield from query(
        f"SELECT {rows.WITHOUT_ARGS} FROM {{jobs}} AS job WHERE id IN :ids AND {ABANDONED}",
        ids=ids,
    )
    jobs = {values[0]: Row(*values) for values in found}
    counts = yield from query(
        "SELECT worker, count(*) FROM {jobs} WHERE worker IS NOT NULL GROUP BY worker"
    )
    lone = {worker for worker, count in counts if count == 1}
    stopped = yield from workers.asked_to_stop({job.worker or "" for job in jobs.values()})
    outcomes: dict[int, Outcome] = {}
    for id, job in jobs.items():
        if (profile := stopped.get(job.worker or "")) is None:
            outcomes[id] = Crashed(job.worker in lone)
        else:
            outcomes[id] = _TIMED_OUT if id in profile.past_timeout else Released()
    pending = [PendingOutcome(job, outcomes[id], job.keep) for id, job in jobs.items()]
    stored, _ = yield from complete.store_outcomes(pending, [Topic.FINISHED, Topic.CONTROL])
    return Rescued(
        lost=[job for id, job in stored.items() if not isinstance(outcomes[id], Released)],
        released=[job for id, job in stored.items() if isinstance(outcomes[id], Released)],
    )


def find_deadlocks() -> Operation[list[int]]:
    """The jobs of one circle, if there is any."""
    found = yield from query(
        """
        SELECT id FROM {jobs}
        WHERE state = 'pending' AND standing IS NOT NULL AND waits NOT IN ('group', 'fair', 'limit')
        UNION SELECT id FROM {jobs}
        WHERE state = 'pending' AND waits = 'dependencies' AND parent_id IS NOT NULL
        """
    )
    pairs: list[tuple[int, int]] = []
    seen: set[int] = set()
    frontier = {id for (id,) in found}
    while frontier:
        seen |= frontier
        further: list[tuple[int, int]] = []
        for ids in chunks(list(frontier)):
            further += yield from _blockers((yield from rows.fetch(ids, args=False)))
        pairs += further
        frontier = {blocker for _, blocker in further} - seen
    return _circle(pairs)


def resolve_deadlock(ids: list[int]) -> Operation[bool]:
    """If the circle still stands, discard its newest job that holds a group, or else dependant."""
    now, locked, _ = yield from rows.lock(ids)
    pairs = yield from _blockers(locked.values())
    circle = set(_circle(pairs))
    holders = {first for id, first in pairs if id in circle and locked[id].waits == Wait.GROUP}
    dependants = {id for id in circle if locked[id].waits == Wait.DEPENDENCIES}
    if not (holders or dependants):
        return False
    *others, newest = sorted(holders or dependants)
    if dependants:
        cause = f"it and jobs {sorted(circle - {newest})[:20]} waited for each other"
    else:
        cause = f"its tree and those of jobs {others} waited for each other's groups"
    failure = Failure(f"deadlock: {cause}. Retry it" if holders else f"deadlock: {cause}")
    job = locked[newest]
    yield from rows.save([(job, transitions.finished(job, State.DISCARDED, now, failure))])
    return True


def _blockers(jobs: Collection[Row]) -> Operation[list[tuple[int, int]]]:
    pairs = []
    for name, reason in BY_NAME.items():
        if waiting := [job for job in jobs if job.waits == name]:
            pairs += yield from reason.blockers(waiting)
    return pairs


def _circle(pairs: list[tuple[int, int]]) -> list[int]:
    graph: TopologicalSorter[int] = TopologicalSorter()
    for waiter, blocker in pairs:
        graph.add(waiter, blocker)
    try:
        graph.prepare()
    except CycleError as error:
        return list(error.args[1][1:])
    return []


def find_repairs() -> Operation[list[Repair]]:
    repairs = yield from logs.sweep()
    repairs += yield from streams.sweep()
    for reason in REASONS:
        repairs += yield from reason.sweep()
    return repairs
