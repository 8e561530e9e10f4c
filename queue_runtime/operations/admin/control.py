"""What an operator can do to jobs."""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from queue_runtime.arguments.payloads import check_merged_size, detach, merge_metadata, read
from queue_runtime.errors import InvalidInput, JobNotFound, JobStateError, UniqueConflict
from queue_runtime.model import fair_share, graphs, policy, transitions
from queue_runtime.model.definition import Definition
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.published import Published
from queue_runtime.model.row import DEAD, DELAYED, FINAL, SUSPENDED, Row, State, Wait
from queue_runtime.model.unique import DuplicateReason, key_with, rule_of, with_known_rule
from queue_runtime.operations import published, unique
from queue_runtime.operations.admin import obstacles, scan
from queue_runtime.operations.admin.filters import Where
from queue_runtime.operations.jobs import end_hooks, enqueue
from queue_runtime.operations.workflows import dependencies, trees, undo
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, Effects
from queue_runtime.storage.operation import Operation, chunks, query

Action: TypeAlias = Callable[[list[Row], int], Operation[list[int]]]
"""Takes locked rows and the time, and gives the ids of those that it changed."""


class Correction(NamedTuple):
    """`apply` gives a job its corrected arguments. `tasks` are those that this process has."""

    apply: Callable[[Row], Row]
    tasks: Mapping[str, Definition]


def on_one(id: int, action: Action) -> Operation[tuple[Row, bool]]:
    """The job afterwards, or as it last was if it is deleted, and whether it changed."""
    now, locked, _ = yield from rows.lock([id], wait=True)
    if not locked:
        raise JobNotFound(id)
    before = yield from rows.get(id)
    changed = yield from action([before], now)
    return next(iter((yield from rows.fetch([id]))), before), bool(changed)


def on_many(
    ids: Sequence[int], where: Where, action: Action, *, wait: bool = False
) -> Operation[tuple[int, set[int]]]:
    """How many of the jobs that still match were changed, and which were locked by others."""
    now, locked, busy = yield from rows.lock(ids, wait=wait)
    matching = yield from scan.matching(list(locked), where)
    changed = yield from action([locked[id] for id in matching], now)
    return len(changed), busy


def on_all(where: Where, action: Action) -> Operation[int]:
    """Every batch in one transaction, which is for the application's own."""
    changed, matches = 0, scan.Scan(where)
    while not matches.is_done:
        if ids := (yield from matches.step()):
            changed += (yield from on_many(ids, where, action, wait=True))[0]
    return changed


def unless_completed(action: Action, jobs: list[Row], now: int) -> Operation[list[int]]:
    for job in jobs:
        if job.state == State.COMPLETED:
            raise JobStateError(f"job {job.id} has completed, so it was not run again", job_of(job))
    return (yield from action(jobs, now))


def _apply(jobs: Sequence[Row], transition: Callable[[Row], Row]) -> Operation[list[int]]:
    changes = [(job, transition(job)) for job in jobs]
    yield from rows.save(changes)
    return [before.id for before, after in changes if before != after]


def cancel(jobs: list[Row], now: int, undo: bool = True) -> Operation[list[int]]:
    return _apply(jobs, partial(transitions.cancelled, now=now, undo=undo))


def pause(paused: bool, jobs: list[Row], now: int) -> Operation[list[int]]:
    transition = partial(transitions.paused, now=now, pause=paused)
    below = yield from trees.descendants([job.id for job in jobs if job.is_parent])
    for ids in chunks([child.id for child in below if child.state not in FINAL]):
        _, locked, _ = yield from rows.lock(ids, wait=True)
        yield from _apply(list(locked.values()), transition)
    return (yield from _apply(jobs, transition))


def update(
    columns: dict[str, Any], max_payload: int, jobs: list[Row], now: int
) -> Operation[list[int]]:
    def updated(job: Row) -> Row:
        # A turn counts only among jobs of one priority, so a waiting job is given a new one.
        moves = "run_at" in columns or ("priority" in columns and job.turn is not None)
        new = replace(fair_share.without_turn(job) if moves else job, **columns)
        if "metadata" in columns:
            check_merged_size(job.metadata, new.metadata, max_payload)
            new.metadata = merge_metadata(job.metadata, new.metadata)
        if not moves:
            return new
        new.start_by = new.start_by and policy.start_by(new, new.run_at)
        return transitions.rescheduled(new, now)

    return _apply(jobs, updated)


def delete(strict: bool, jobs: list[Row], now: int) -> Operation[list[int]]:
    """A job goes with its descendants, unless one is running or has steps to undo.

    Then all are spared, or `strict` raises.
    """
    owing = yield from undo.still_owed([job for job in jobs if job.state != State.RUNNING])
    for job in (job for job in jobs if strict and job.id in owing):
        raise JobStateError(f"job {job.id} was not deleted: {obstacles.OWES_UNDO}", job_of(job))
    doomed = []
    for job in (job for job in jobs if job.id not in owing):
        spared = job.state == State.RUNNING
        if job.is_parent and not spared:
            if below := (yield from trees.lock_descendants(job, unless=[State.RUNNING])):
                yield from _remove(*below)
            spared = not below
        if not spared:
            doomed.append(job)
        elif strict:
            what = (
                "is running" if job.state == State.RUNNING else "has a descendant that is running"
            )
            raise JobStateError(f"job {job.id} {what}; cancel it, then delete it", job_of(job))
    yield from _remove([job.id for job in doomed], doomed)
    yield from trees.note_deleted(doomed)
    return [job.id for job in doomed]


def _remove(ids: list[int], jobs: list[Row]) -> Operation[None]:
    """`jobs` has at least those of them that are unfinished."""
    yield from end_hooks.enqueue_before_deleting(jobs)
    yield from rows.remove(ids)
    yield Effects(changes=((job, NO_JOB) for job in jobs))


def delete_unneeded(jobs: list[Row], now: int) -> Operation[list[int]]:
    """For bulk deletes, which also spare what a parent or a dependant may yet read."""
    needed = yield from obstacles.unread_by_parent(jobs)
    unneeded = [job for job in jobs if job.id not in needed]
    deleted = yield from delete(False, [job for job in unneeded if not job.is_final], now)
    finished = [job for job in unneeded if job.is_final]
    unread = yield from obstacles.unread_by_dependant(finished)
    return deleted + (yield from delete(False, [j for j in finished if j.id not in unread], now))


def reap(jobs: list[Row], now: int) -> Operation[list[int]]:
    """Like `delete`, but jobs of other kinds stay: those below a reaped job go on as roots."""
    owing = yield from undo.still_owed([replace(job, is_parent=None) for job in jobs])
    doomed = [job for job in jobs if job.state != State.RUNNING and job.id not in owing]
    yield from trees.detach_children([job.id for job in doomed if job.is_parent])
    return (yield from delete(False, [replace(job, is_parent=None) for job in doomed], now))


def retry(
    strict: bool, correct: Correction | None, jobs: list[Row], now: int
) -> Operation[list[int]]:
    """A job whose unique key is taken is left as it is, or `strict` raises."""
    asked = {job.id for job in jobs}
    jobs = yield from worth_retrying(jobs, strict)
    jobs = yield from _with_stopped_trees(jobs, strict)
    undone = yield from obstacles.undone(jobs)
    for job in (job for job in jobs if strict and job.id in undone):
        raise obstacles.refusal(job, undone[job.id])
    jobs = [job for job in jobs if job.id not in undone]
    if correct:
        jobs = yield from _corrected(jobs, correct, now)
    jobs = [
        job
        for job in jobs
        if job.is_final or job.waits == Wait.DIVERGED or transitions.is_delayed(job, now)
    ]
    rivals = yield from unique.rivals(jobs, ignore=DuplicateReason.COOLDOWN)
    for id, rival in rivals.items() if strict else ():
        raise _key_taken(id, "retried", rival)
    jobs = [job for job in jobs if job.id not in rivals]

    casualties = yield from lock_casualties(jobs)
    if any(job.unique_key for job in casualties.values()):
        rivals = yield from unique.rivals([*jobs, *casualties.values()], DuplicateReason.COOLDOWN)
    restored = {job.id: job for job in [*jobs, *casualties.values()] if job.id not in rivals}
    places = yield from _places(restored.values())

    def retried(job: Row) -> Row:
        job = job if job.waits == Wait.DUPLICATE else transitions.keyed(job)
        if job.is_final and job.id not in casualties:
            job = replace(job, start_by=None)  # an expired job is wanted after all
        return transitions.retried(job, now, places.get(job.id, 0))

    yield from _apply(list(restored.values()), retried)
    tops = [job for job in restored.values() if job.parent_id and job.parent_id not in restored]
    _, parents, _ = yield from rows.lock({job.parent_id or 0 for job in tops}, wait=True)
    waiting = [p for p in parents.values() if not p.is_final and p.state != State.RUNNING]
    yield from _apply(waiting, partial(transitions.awaiting_children, now=now))
    flows = yield from trees.with_open_calls([job.id for job in restored.values() if job.is_parent])
    yield from replay_now(flows, now)
    paused = {parent.id for parent in parents.values() if parent.paused}
    if held := [job.id for job in tops if job.is_final and job.parent_id in paused]:
        yield from pause(True, (yield from rows.fetch(held, args=False)), now)
    return [id for id in restored if id in asked]


def _with_stopped_trees(jobs: list[Row], strict: bool) -> Operation[list[Row]]:
    """A descendant that is still stopping would end cancelled after the retry had passed it by."""
    below = yield from trees.descendants([job.id for job in jobs if job.is_parent and job.is_final])
    if not (running := [child.id for child in below if child.state == State.RUNNING]):
        return jobs
    stopping = {j.id for j in (yield from rows.fetch(running, args=False)) if j.cancel_requested}
    for child in reversed(below):
        if child.id in stopping:
            stopping.add(child.parent_id)
    for job in (job for job in jobs if strict and job.is_final and job.id in stopping):
        message = f"job {job.id} has a descendant that is still stopping; retry it after that"
        raise JobStateError(message, job_of(job))
    return [job for job in jobs if job.id not in stopping]


def replay_now(ids: Collection[int], now: int) -> Operation[None]:
    """Let the handlers of locked jobs say what they wait for, unless `with_children` must end."""
    if not ids:
        return
    found = yield from query(
        """
        SELECT DISTINCT parent_id FROM {jobs}
        WHERE parent_id IN :ids AND finalized_at IS NULL AND round IS NULL
        """,
        ids=list(ids),
    )
    jobs = yield from rows.fetch(set(ids).difference(id for (id,) in found), args=False)
    suspended = [job for job in jobs if job.waits in SUSPENDED]
    yield from _apply(suspended, partial(transitions.unblocked, now=now))


def _places(jobs: Collection[Row]) -> Operation[dict[int, int]]:
    """Retried jobs go to the back of their groups, unless their tree is still unfinished.

    They then keep the tree's place: with two, it and another tree could wait for each other.
    """
    if not any(job.group_key for job in jobs):
        return {}
    (back,) = yield from rows.next_ids(1)
    parents = yield from rows.fetch({job.parent_id for job in jobs if job.parent_id}, args=False)
    unfinished = {parent.id for parent in parents if not parent.is_final}
    for job in sorted(jobs, key=lambda job: job.id):  # parents first
        if job.parent_id in unfinished:
            unfinished.add(job.id)
    return {job.id: job.place if job.place and job.id in unfinished else back for job in jobs}


def _key_taken(id: int, verb: str, rival: int) -> UniqueConflict:
    return UniqueConflict(f"job {id} cannot be {verb}: job {rival} holds its unique key", rival)


def _corrected(jobs: list[Row], correct: Correction, now: int) -> Operation[list[Row]]:
    for job in jobs:
        if job.state == State.RUNNING:
            raise JobStateError(
                f"job {job.id} is running; its arguments cannot change", job_of(job)
            )
    new = []
    for job in jobs:
        new.append((yield from _with_new_arguments(job, correct)))
    moving = [job for job, was in zip(new, jobs, strict=True) if job.unique_key != was.unique_key]
    for id, rival in (yield from unique.rivals(moving, DuplicateReason.COOLDOWN)).items():
        raise _key_taken(id, "given these arguments", rival)
    new = [transitions.keyed(job) if job in moving and not job.is_final else job for job in new]
    new = [job if job.state in DELAYED else transitions.rescheduled(job, now) for job in new]
    yield from rows.save(zip(jobs, new, strict=True))
    return new


def changes_arguments(job: Row, correct: Correction) -> bool:
    return _canonical(correct.apply(job).args) != _canonical(job.args)


def _with_new_arguments(job: Row, correct: Correction) -> Operation[Row]:
    """A unique job gets the key that an enqueue with these arguments would have."""
    if not changes_arguments(job, correct):
        return job
    if job.unique_key is None:
        return correct.apply(job)
    if local := correct.tasks.get(job.kind):
        task, values = Published.of(local, ()), local.key_values
    else:
        task = (yield from published.find([job.kind])).get(job.kind, Published(Row()))
        values = task.key_values
    own_rule = rule_of(task.row) if local or task.arguments else None
    if not (known := with_known_rule(job, values, own_rule, is_predicted=not local)):
        raise InvalidInput(
            f"this job is unique, and its new key cannot be worked out without the task"
            f" {job.kind!r}; make the change in a process that has it, for example with --app"
        )
    new = correct.apply(known)
    return transitions.rekeyed(new, key_with(new, values(new.args)))


def _canonical(args: str) -> bytes:
    plain = read(args, dict, None)
    return msgspec.json.encode([plain, plain and detach(args)[1]], order="sorted")


def clone(id: int, correct: Correction | None) -> Operation[Row]:
    yield from rows.lock([id], wait=True)
    original = yield from rows.get(id)
    if not original.is_final:
        message = f"job {id} is {original.state}; only a finished job can be cloned"
        raise JobStateError(message, job_of(original))
    row = transitions.cloned(original)
    if correct:
        row = yield from _with_new_arguments(row, correct)
    has_same_key = row.unique_key == original.unique_key
    asking = original if has_same_key else row
    for rival in (yield from unique.rivals([asking], DuplicateReason.COOLDOWN)).values():
        raise _key_taken(id, "cloned", rival)
    if has_same_key:
        yield from rows.save([(original, transitions.unkeyed(original))])
    clones: dict[int, NewJob] = {}
    new_job = yield from _cloned_tree(original, transitions.keyed(row), clones)
    graphs.redirect(clones)
    (new,) = yield from enqueue.enqueue([new_job])
    if not isinstance(new, int) and new.reason:  # its rival committed only now
        raise _key_taken(id, "cloned", new.id)
    return (yield from rows.get(new if isinstance(new, int) else new.id))


def _cloned_tree(original: Row, row: Row, clones: dict[int, NewJob]) -> Operation[NewJob]:
    """With the children from `with_children`. The clone's handler gathers the others again."""
    if original.deleted_children:
        message = f"job {original.id} cannot be cloned: one of its children has been deleted"
        raise JobStateError(message, job_of(original))
    new_job = clones[original.id] = NewJob(transitions.route(row, 0))
    if policy.has_dependencies(original):
        new_job.after = tuple((yield from dependencies.dependencies_of(original.id)))
    children = []
    given = (yield from trees.child_ids(original.id)).get(None, []) if original.is_parent else []
    for ids in chunks(given):
        for child in (yield from rows.fetch(ids)):
            children.append((yield from _cloned_tree(child, transitions.cloned(child), clones)))
    new_job.children = tuple(children)
    return new_job


def lock_casualties(jobs: Collection[Row]) -> Operation[dict[int, Row]]:
    """The dead descendants of these locked jobs and the dependants that they let down, in turn."""
    found = {job.id: job for job in jobs}
    fresh = [job for job in jobs if job.is_final]
    while fresh:
        below = yield from trees.dead_below({job.id for job in fresh if job.is_parent})
        downstream = yield from dependencies.cancelled_by([job.id for job in fresh])
        _, locked, _ = yield from rows.lock((below | downstream).difference(found), wait=True)
        fresh = [
            job
            for job in locked.values()
            if job.state in DEAD and (job.id in below or job.waits_for)
        ]
        found |= {job.id: job for job in fresh}
    given = {job.id for job in jobs}
    return {id: job for id, job in found.items() if id not in given}


def worth_retrying(jobs: list[Row], strict: bool) -> Operation[list[Row]]:
    """Leave out those that would be cancelled again at once, for which `strict` raises.

    One whose cause is among `jobs` is left out too, since it comes back with that job.
    """
    futile = yield from obstacles.futile(jobs)
    for job in (job for job in jobs if strict and job.id in futile):
        cause = yield from rows.fetch([futile[job.id]], args=False)
        advice = "Retry that job, which restores this one" if cause else "Enqueue it anew"
        raise JobStateError(f"job {job.id} cannot be retried: {job.error}. {advice}", job_of(job))
    return [job for job in jobs if job.id not in futile]
