"""Storing what a job's holder reports: its outcome, progress and metadata.

Every write here is fenced by the claim's token. The common outcome, a success that only ends its
job, is stored with no row read. That is `transitions.after_outcome` in SQL, and the model check
holds the two together. A job that `store_successes` passes over is left for `store_outcomes`.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from queue_runtime.driver import Access, Batch, Statement
from queue_runtime.errors import JobCancelled, JobFailed
from queue_runtime.model import transitions
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import (
    Continued,
    NewJob,
    Notes,
    PendingOutcome,
    Succeeded,
    Suspended,
)
from queue_runtime.model.row import Row, State, deadline_of
from queue_runtime.model.streams import SHORTEST_KEEP
from queue_runtime.model.unique import rule_of
from queue_runtime.operations import unique
from queue_runtime.operations.jobs import enqueue
from queue_runtime.operations.limits import control as limit_holds
from queue_runtime.operations.workflows import dependencies, generations, steps, streams
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, Change, Effects
from queue_runtime.storage.operation import Operation, Queued, expecting, query, together


class Stored(NamedTuple):
    """`stored` has each job as it was written. Those in `busy` are locked: try them again."""

    stored: dict[int, Row]
    busy: set[int]


def is_held_by(row: Row | None, token: int) -> bool:
    return row is not None and row.token == token and row.state == State.RUNNING


def store_outcomes(
    outcomes: Sequence[PendingOutcome], announce: Collection[str] = (), *, wait: bool = False
) -> Operation[Stored]:
    """Any mix of outcomes. A job in neither part of the result was no longer held."""
    now, locked, busy = yield from rows.lock([p.row.id for p in outcomes], wait=wait)
    held = list(
        {p.row.id: p for p in outcomes if is_held_by(locked.get(p.row.id), p.row.token)}.values()
    )
    duplicates = [locked[p.row.id] for p in held if p.row.unique_key]
    _, successors, busy_duplicates = yield from unique.lock_successors(duplicates, wait=wait)
    with_readers = yield from streams.with_streams([p.row.id for p in held if p.keep == 0])

    changes: list[Change] = []
    handovers: list[Change] = []
    suspended: list[tuple[Row, Suspended]] = []
    continued: list[tuple[Row, Continued]] = []
    for pending in (p for p in held if p.row.id not in busy_duplicates):
        before, outcome = locked[pending.row.id], pending.outcome
        keep = SHORTEST_KEEP if before.id in with_readers else pending.keep
        after = transitions.noted(replace(before, keep=keep), pending.notes)
        after = transitions.after_outcome(after, outcome, now)
        if successor := successors.get(before.id):
            after = transitions.superseded(after, now)
            handovers.append((successor, transitions.succeeding(successor, now)))
        if isinstance(outcome, Suspended) and not after.is_final:
            suspended.append((after, outcome))
        if isinstance(outcome, Continued) and after.generation != before.generation:
            continued.append((after, outcome))
        changes.append((before, after))
    yield from generations.forget_history(continued)
    yield from steps.suspend(suspended)
    yield from enqueue.enqueue_children(
        [(job, *round) for job, how in suspended for round in how.rounds.items()]
    )

    yield from limit_holds.place_holds(limit_holds.holds_asked_for(p.outcome for p in held))
    gone = {after.id for _, after in changes if transitions.goes_at_once(after)}
    gone -= yield from dependencies.needed(gone)
    yield from rows.remove(gone)
    yield Effects(changes=(change for change in changes if change[0].id in gone))
    yield from rows.save(change for change in changes if change[0].id not in gone)
    yield from rows.save(handovers)  # only now is the key free
    yield Effects(topics=tuple(announce))
    return Stored({after.id: after for _, after in changes}, busy | busy_duplicates)


def lock_held(claimed: Row) -> Operation[Row]:
    """The job, for a write that its handler waits for."""
    _, locked, _ = yield from rows.lock([claimed.id], wait=True)
    if not is_held_by(locked.get(claimed.id), claimed.token):
        raise steps.lost(claimed.id)
    return locked[claimed.id]


def start_children(
    claimed: Row, write: steps.StepWrite, rounds: Mapping[str, Sequence[NewJob]]
) -> Operation[None]:
    """For a handler that goes on running. It may be repeated if its reply is lost."""
    job = yield from lock_held(claimed)
    yield from steps.store([write], wait=True)
    started = yield from query(
        "SELECT DISTINCT round FROM {jobs} WHERE parent_id = :id AND round IN :rounds",
        id=job.id,
        rounds=list(rounds),
    )
    parent = replace(job, is_parent=1)
    yield from rows.save([(job, parent)])
    names = {name for (name,) in started}
    yield from enqueue.enqueue_children(
        [(parent, name, children) for name, children in rounds.items() if name not in names]
    )


def complete_in_handler(pending: PendingOutcome, announce: Collection[str]) -> Operation[None]:
    """Raises unless the job completes, so that the handler's own writes roll back."""
    row = yield from lock_held(pending.row)
    if row.cancel_requested:
        raise JobCancelled(f"job {row.id} was cancelled, so it cannot complete", job_of(row))
    stored, _ = yield from store_outcomes([pending], announce, wait=True)
    if stored[row.id].state == State.DISCARDED:
        raise JobFailed(f"job {row.id} is past its deadline, so it cannot complete", job_of(row))


_HELD = """
    FROM :done AS done CROSS JOIN {jobs}
    WHERE {id = job} AND token = claim AND state = 'running' AND cancel_requested IS NULL
"""
_COMPLETE = f"""
    UPDATE {{jobs}} SET state = 'completed', result = value, keep = retention,
        finalized_at = moment, expires_at = moment + CASE WHEN parent_id IS NULL THEN retention END,
        progress = coalesce(reported, progress), held_key = NULL,
        worker = NULL, lease = NULL, slots = NULL, standing = NULL, paused = NULL, start_by = NULL
    FROM (SELECT {{now}} AS moment) AS clock, (
        SELECT job, value, retention, reported {_HELD} AND coalesce(awaited, 0) <= was_awaited
        {{skip_locked}}
    ) AS held
    WHERE {{id = job}} RETURNING id, token
"""
_UNTIED = f"""
    SELECT id, token {_HELD} AND awaited IS NULL AND is_parent IS NULL
        AND (SELECT 1 FROM {{streams}} WHERE job_id = job LIMIT 1) IS NULL
"""
_CLAIMS = (("job", int), ("claim", int))
_DONE = (*_CLAIMS, ("value", str), ("retention", int), ("reported", str), ("was_awaited", int))


def is_plain(pending: PendingOutcome) -> bool:
    row, notes = pending.row, pending.notes
    return (
        type(pending.outcome) is Succeeded
        and row.deadline is None
        and (row.policy is None or deadline_of(row) is None)
        and (notes is None or notes.metadata is None)
        and (row.unique_key is None or _frees_its_key(row.unique_rule))
        and (pending.keep != 0 or not (row.parent_id or row.is_parent or row.awaited))
    )


@lru_cache(256)
def _frees_its_key(unique_rule: str | None) -> bool:
    rule = rule_of(Row(unique_rule=unique_rule))
    return not rule.replace and State.COMPLETED not in rule.states


def access_for_successes(plain: Sequence[PendingOutcome]) -> Access:
    alone = not [p for p in plain if p.keep == 0 or not p.row.is_plain]
    return Access.ONE_WRITE if alone else Access.TRANSACTION


class Completed:
    """The ids and tokens of the jobs that have completed. They are known after the commit."""

    def __init__(self, statement: Queued) -> None:
        self._statement = statement

    @cached_property
    def _claims(self) -> set[tuple[Any, ...]]:
        return set(map(tuple, self._statement.rows))

    def __contains__(self, claim: object) -> bool:
        return claim in self._claims


def are_tied_by_groups_alone(plain: Sequence[PendingOutcome]) -> bool:
    return all(p.keep != 0 and replace(p.row, group_key=None).is_plain for p in plain)


def send_successes(
    plain: Sequence[PendingOutcome], announce: Collection[str]
) -> Operation[Completed]:
    """`store_successes` with no wait, for jobs that `are_tied_by_groups_alone`.

    It does no harm to wake the group of a job that turns out not to have completed.
    """
    done = Batch.of_rows(_DONE, list(map(_done, plain)))
    yield (queued := Queued(Statement(_COMPLETE, {"done": done}, announce)))
    yield Effects(changes=[(p.row, NO_JOB) for p in plain if p.row.group_key])
    return Completed(queued)


def store_successes(
    plain: Sequence[PendingOutcome], announce: Collection[str]
) -> Operation[set[tuple[int, int]]]:
    """Gives the ids and tokens of the jobs that have completed."""
    completed = yield from _delete([p.row for p in plain if p.keep == 0])
    done = [_done(pending) for pending in plain if pending.keep != 0]
    tied = [pending.row for pending in plain if not pending.row.is_plain]
    if done:
        statement = Statement(_COMPLETE, {"done": Batch.of_rows(_DONE, done)}, announce)
        if not tied:
            found = yield statement
        else:  # what their end wakes can then be read in the same round trip
            found = yield from expecting([values[:2] for values in done], statement)
        completed.update(map(tuple, found))
    elif completed:
        yield Effects(topics=announce)
    if tied:  # to other jobs, each is as good as gone
        yield Effects(changes=((row, NO_JOB) for row in tied if (row.id, row.token) in completed))
    return completed


def _done(pending: PendingOutcome) -> tuple[Any, ...]:
    row, progress = pending.row, pending.notes and pending.notes.progress
    return row.id, row.token, pending.outcome.result, pending.keep, progress, row.awaited or 0  # type: ignore[union-attr]


def _delete(unkept: list[Row]) -> Operation[set[tuple[int, int]]]:
    if not unkept:
        return set()
    needed, held = yield from together(
        dependencies.needed([row.id for row in unkept]),  # which locks the others
        query(_UNTIED, done=Batch.of_rows(_CLAIMS, [(row.id, row.token) for row in unkept])),
    )
    claims = {(id, token) for id, token in held if id not in needed}
    yield from rows.remove([id for id, _ in claims])
    return claims


Report: TypeAlias = Mapping[int, tuple[int, Notes]]
"""A claim's token and all of its notes so far, by job id."""

_COLUMNS = (("job", int), ("claim", int), ("reported", str))


def access_for_notes(reports: Sequence[Report]) -> Access:
    merges = any(notes.metadata for report in reports for _, notes in report.values())
    return Access.TRANSACTION if merges else Access.ONE_WRITE


def store_notes(reports: Sequence[Report]) -> Operation[list[set[int]]]:
    """Each report is given the ids of all the jobs that were written."""
    latest = {id: noted for report in reports for id, noted in report.items()}
    write = _set_progress if access_for_notes(reports) is Access.ONE_WRITE else _merge
    return [(yield from write(latest))] * len(reports)


def _set_progress(report: Report) -> Operation[set[int]]:
    reported = [(id, token, notes.progress) for id, (token, notes) in report.items()]
    found = yield from query(
        """
        UPDATE {jobs} SET progress = coalesce(reported, progress) FROM (
            SELECT job, reported FROM :reported AS reports CROSS JOIN {jobs}
            WHERE {id = job} AND token = claim AND state = 'running' {skip_locked}
        ) AS held WHERE {id = job} RETURNING id
        """,
        reported=Batch.of_rows(_COLUMNS, reported),
    )
    return {id for (id,) in found}


def _merge(report: Report) -> Operation[set[int]]:
    _, locked, _ = yield from rows.lock(report)
    held = [row for id, row in locked.items() if is_held_by(row, report[id][0])]
    yield from rows.save((row, transitions.noted(row, report[row.id][1])) for row in held)
    return {row.id for row in held}
