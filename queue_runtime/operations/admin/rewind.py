"""Retrying a job that has steps: from one of them, from its start, or with new arguments."""

import reprlib

from queue_runtime.errors import InvalidInput, JobStateError
from queue_runtime.model import transitions
from queue_runtime.model.job import job_of
from queue_runtime.model.row import Row, State
from queue_runtime.model.workflows.records import ROUNDS, Record
from queue_runtime.operations.admin import control, obstacles
from queue_runtime.operations.workflows import signals, steps, trees, undo
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, chunks, query
from queue_runtime.values import check_name


def first_step(from_step: object, restart: bool) -> str | None:
    if from_step is not None and restart:
        raise InvalidInput("retry takes from_step or restart, and not both")
    return None if restart else check_name(from_step, "from_step")


def retry_from(
    step: str | None, retry: control.Action, jobs: list[Row], now: int
) -> Operation[list[int]]:
    """Forget `step` and those stored after it, or with None all of them, and then `retry`."""
    (job,) = jobs
    if job.state == State.RUNNING:
        message = f"job {job.id} is running; pause or cancel it before its steps are forgotten"
        raise JobStateError(message, job_of(job))
    records = list((yield from steps.load(job.id)).values())
    forgotten = records[0 if step is None else _index(job, step, records) :]
    names = {record.name for record in forgotten}
    forgotten += [r for r in records if r.is_hidden and r.call in names and r.name not in names]
    job = yield from _undoing_first(job, forgotten, step is None, now)
    yield from steps.forget([(job.id, record.name) for record in forgotten])
    yield from _disown(job, [record.name for record in forgotten if record.kind in ROUNDS])
    yield from retry([job], now)
    yield from control.replay_now([job.id], now)
    return [job.id]


def _undoing_first(job: Row, forgotten: list[Record], is_restart: bool, now: int) -> Operation[Row]:
    """An unfinished flow's forgotten steps are undone first.

    A step that is done again after its undo must not pass for a repeat, so its key changes.
    """
    names = [record.name for record in forgotten]
    for reason in (yield from obstacles.undone([job], names)).values():
        raise obstacles.refusal(job, reason)
    if why := (yield from undo.why_not_to_forget(job, forgotten)):
        raise obstacles.refusal(job, why)
    new, calls = job, {(job.id, name) for name in names}
    if not job.is_final and (yield from undo.enqueue([job.id], steps=calls)):
        new = transitions.behind_undo(job, job.id, now)
    is_undone = new is not job or any(record.undone_by for record in forgotten)
    if is_restart or is_undone:
        new = transitions.restarted(new)
        yield from steps.accept_changes(job.id)
    yield from rows.save([(job, new)])
    return new


def retry_corrected(
    correct: control.Correction,
    keep_steps: bool,
    rewinds: bool,
    retry: control.Action,
    jobs: list[Row],
    now: int,
) -> Operation[list[int]]:
    """What was stored or sent for the old arguments counts only if the caller says so."""
    (job,) = jobs
    if job.state == State.RUNNING or not control.changes_arguments(job, correct):
        return (yield from retry(jobs, now))
    if not (keep_steps or rewinds) and (records := (yield from steps.load(job.id))):
        raise InvalidInput(
            f"job {job.id} has stored {reprlib.repr(list(records))} under its old arguments. To"
            " give it new ones, say what becomes of those: restart, from_step or keep_steps"
        )
    changed = yield from retry(jobs, now)
    yield from steps.accept_changes(job.id)
    yield from signals.set_aside_unread([] if keep_steps else [job.id])
    return changed


def _index(job: Row, step: str, records: list[Record]) -> int:
    names = [record.name for record in records]
    if step not in names:
        raise InvalidInput(
            f"job {job.id} has stored no step {step!r}, only {reprlib.repr(names[::-1])}, latest"
            " first. A step that has not finished runs again with a plain retry"
        )
    return names.index(step)


def _disown(job: Row, rounds: list[str]) -> Operation[None]:
    """The children of forgotten rounds become roots, and are cancelled if they are unfinished."""
    if not rounds:
        return
    found = yield from query(
        "SELECT id FROM {jobs} WHERE parent_id = :id AND round IN :rounds", id=job.id, rounds=rounds
    )
    for ids in chunks(sorted(id for (id,) in found)):
        now, children, _ = yield from rows.lock(ids, wait=True)
        yield from control.cancel(list(children.values()), now)
        yield from trees.detach(list(children))
