"""What a manual retry brings back with a job: all that ended because that job did."""

from collections.abc import Collection

from queue_runtime.errors import JobStateError
from queue_runtime.model.job import job_of
from queue_runtime.model.row import DEAD, Row, State
from queue_runtime.operations.waits import edges, trees
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation


def lock_casualties(jobs: Collection[Row]) -> Operation[dict[int, Row]]:
    """The dead descendants of these locked jobs and the dependants that they let down, in turn."""
    found = {job.id: job for job in jobs}
    fresh = [job for job in jobs if job.is_final]
    while fresh:
        below = yield from _dead_below({job.id for job in fresh if job.is_parent})
        downstream = yield from edges.cancelled_by([job.id for job in fresh])
        _, locked, _ = yield from rows.lock((below | downstream).difference(found), wait=True)
        fresh = [
            job
            for job in locked.values()
            if job.state in DEAD and (job.id in below or job.waits_for)
        ]
        found |= {job.id: job for job in fresh}
    given = {job.id for job in jobs}
    return {id: job for id, job in found.items() if id not in given}


def _dead_below(parents: set[int]) -> Operation[set[int]]:
    """A completed child keeps its result, so nothing below it is needed again."""
    dead: set[int] = set()
    for child in (yield from trees.descendants(parents)):
        if (child.parent_id in parents or child.parent_id in dead) and child.state in DEAD:
            dead.add(child.id)
    return dead


def worth_retrying(jobs: list[Row], strict: bool) -> Operation[list[Row]]:
    """Leave out those that would be cancelled again at once, for which `strict` raises.

    One whose cause is among `jobs` is left out too, since it comes back with that job.
    """
    let_down = {j.id: j.waits_for for j in jobs if j.state == State.CANCELLED and j.waits_for}
    if not let_down:
        return jobs
    causes = yield from rows.fetch(set(let_down.values()), args=False)
    mended = {cause.id for cause in causes if cause.state not in DEAD}
    futile = {id for id, cause in let_down.items() if cause not in mended}
    for job in (job for job in jobs if strict and job.id in futile):
        advice = "Retry that job, which restores this one" if causes else "Enqueue it anew"
        raise JobStateError(f"job {job.id} cannot be retried: {job.error}. {advice}", job_of(job))
    return [job for job in jobs if job.id not in futile]
