"""Why a bulk change passes over a job. The changes ask here too, so the answers agree."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise

from queue_runtime.errors import JobStateError
from queue_runtime.model import transitions
from queue_runtime.model.job import job_of
from queue_runtime.model.row import DEAD, Row, State
from queue_runtime.model.unique import DuplicateReason
from queue_runtime.operations import unique
from queue_runtime.operations.workflows import dependencies, trees, undo
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, clock

OWES_UNDO = "it has steps to undo, which a delete would skip. Cancel it first, with or without undo"


def of_jobs(verb: str, ids: Sequence[int]) -> Operation[dict[int, str]]:
    """By id, a reason that goes on from "Job 7 was left, because". Nothing is changed."""
    return (yield from BY_VERB[verb]((yield from rows.fetch(ids, args=False))))


def _to_retry(jobs: list[Row]) -> Operation[dict[int, str]]:
    now = yield from clock()
    due = [job for job in jobs if job.is_final or transitions.is_delayed(job, now)]
    rivals = yield from unique.rivals(due, DuplicateReason.COOLDOWN, look_only=True)
    found = {id: f"job {rival} holds its unique key" for id, rival in rivals.items()}
    found |= yield from undone(jobs)
    causes = yield from futile(jobs)
    retried = {job.id for job in jobs} - found.keys()
    for id, cause in causes.items():
        while cause in causes:
            cause = causes[cause]
        if cause not in retried:
            found[id] = f"it was cancelled with job {cause}, and comes back when that is retried"
    return found


def undone(jobs: list[Row], forgetting: Collection[str] = ()) -> Operation[dict[int, str]]:
    """The dead flows that a retry would let build on a step that has been undone."""
    dead = [job for job in jobs if job.state in DEAD and (job.token or job.is_parent)]
    below = yield from trees.dead_below({job.id for job in dead if job.is_parent})
    steps = yield from undo.first_undone([job.id for job in dead] + list(below))
    found = {}
    for job in (yield from rows.fetch(below & steps.keys(), args=False)) if steps else ():
        lineage = [job, *(yield from trees.ancestors(job))]
        for child, parent in pairwise(lineage):
            if child.round not in forgetting:
                rewind = f"from_step={child.round!r} or restart, or else " * bool(child.round)
                found[parent.id] = (
                    f"job {job.id} below it has been undone, so it needs {rewind}that job restarted"
                )
    for id, step in steps.items():
        if step not in forgetting:
            found[id] = (
                f"its step {step!r} has been undone, so it needs restart, or a from_step at or"
                " before that"
            )
    return {job.id: found[job.id] for job in dead if job.id in found}


def refusal(job: Row, reason: str) -> JobStateError:
    return JobStateError(f"job {job.id} cannot be retried as asked: {reason}", job_of(job))


def futile(jobs: list[Row]) -> Operation[dict[int, int]]:
    """The jobs that a retry would cancel again at once, each with the job that let it down."""
    let_down = {j.id: j.waits_for for j in jobs if j.state == State.CANCELLED and j.waits_for}
    if not let_down:
        return {}
    causes = yield from rows.fetch(set(let_down.values()), args=False)
    mended = {cause.id for cause in causes if cause.state not in DEAD}
    return {id: cause for id, cause in let_down.items() if cause not in mended}


def _to_cancel(jobs: list[Row]) -> Operation[dict[int, str]]:
    yield from ()
    asked = (job for job in jobs if job.state == State.RUNNING and job.cancel_requested)
    return {job.id: "it has already been asked to stop" for job in asked}


def _to_delete(jobs: list[Row]) -> Operation[dict[int, str]]:
    below = yield from trees.descendants([job.id for job in jobs if job.is_parent])
    busy = trees.with_ancestors(
        {child.id for child in below if child.state == State.RUNNING}, below
    )
    finished = [job for job in jobs if job.is_final]
    found = dict.fromkeys((yield from unread_by_dependant(finished)), "a dependant needs it")
    found |= dict.fromkeys((yield from unread_by_parent(finished)), "its parent needs it")
    found |= dict.fromkeys((yield from undo.still_owed(jobs)), OWES_UNDO)
    found |= dict.fromkeys(busy, "a job below it is running")
    found |= {job.id: "it is running" for job in jobs if job.state == State.RUNNING}
    return {job.id: found[job.id] for job in jobs if job.id in found}


def unread_by_parent(jobs: list[Row]) -> Operation[set[int]]:
    """The finished jobs whose parent has not completed: even a dead one may be retried."""
    above = {job.parent_id for job in jobs if job.parent_id and job.is_final}
    parents = yield from rows.fetch(above, args=False)
    readers = {parent.id for parent in parents if parent.state != State.COMPLETED}
    return {job.id for job in jobs if job.is_final and job.parent_id in readers}


def unread_by_dependant(jobs: list[Row]) -> Operation[set[int]]:
    """Those that have an unfinished dependant, or a descendant with one."""
    below = yield from trees.descendants([job.id for job in jobs if job.is_parent])
    members = [job.id for job in jobs] + [child.id for child in below]
    return trees.with_ancestors((yield from dependencies.unread(members)), below)


BY_VERB: dict[str, Callable[[list[Row]], Operation[dict[int, str]]]] = {
    "retry": _to_retry,
    "cancel": _to_cancel,
    "delete": _to_delete,
}
