"""Storing what a job's holder reports. Every write here is fenced by the claim's token."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from queue_runtime.errors import JobCancelled
from queue_runtime.model import transitions
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import Settlement, Suspended
from queue_runtime.model.row import Row, State
from queue_runtime.operations.lifecycle import steps
from queue_runtime.operations.waits import debounce, edges
from queue_runtime.operations.waits import holds as limit_holds
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Change, Effects
from queue_runtime.storage.operation import Operation


class Settled(NamedTuple):
    """`stored` has each job as it was written. Those in `busy` are locked: try them again."""

    stored: dict[int, Row]
    busy: set[int]


def holds(row: Row | None, token: int) -> bool:
    return row is not None and row.token == token and row.state == State.RUNNING


def settle(
    settlements: Sequence[Settlement], announce: Collection[str] = (), *, wait: bool = False
) -> Operation[Settled]:
    """Any mix of outcomes. A job in neither part of the result was no longer held."""
    now, locked, busy = yield from rows.lock([s.row.id for s in settlements], wait=wait)
    held = list(
        {s.row.id: s for s in settlements if holds(locked.get(s.row.id), s.row.token)}.values()
    )
    duplicates = [locked[s.row.id] for s in held if s.row.unique_key]
    _, successors, busy_duplicates = yield from debounce.lock_successors(duplicates, wait=wait)

    changes: list[Change] = []
    handovers: list[Change] = []
    suspended: list[tuple[Row, Suspended]] = []
    for settlement in (s for s in held if s.row.id not in busy_duplicates):
        before, outcome = locked[settlement.row.id], settlement.outcome
        after = transitions.noted(replace(before, keep=settlement.keep), settlement.notes)
        after = transitions.settled(after, outcome, now)
        if successor := successors.get(before.id):
            after = transitions.superseded(after, now)
            handovers.append((successor, transitions.succeeding(successor, now)))
        if isinstance(outcome, Suspended) and not after.is_final:
            suspended.append((after, outcome))
        changes.append((before, after))
    yield from steps.suspend(suspended)

    yield from limit_holds.place(limit_holds.asked_for(s.outcome for s in held))
    gone = {after.id for _, after in changes if transitions.goes_at_once(after)}
    gone -= yield from edges.needed(gone)
    yield from rows.remove(gone)
    yield Effects(changes=(change for change in changes if change[0].id in gone))
    yield from rows.save(change for change in changes if change[0].id not in gone)
    yield from rows.save(handovers)  # only now is the key free
    yield Effects(topics=tuple(announce))
    return Settled({after.id: after for _, after in changes}, busy | busy_duplicates)


def lock_held(claimed: Row) -> Operation[Row]:
    """The job, for a write that its handler waits for."""
    _, locked, _ = yield from rows.lock([claimed.id], wait=True)
    if not holds(locked.get(claimed.id), claimed.token):
        raise steps.lost(claimed.id)
    return locked[claimed.id]


def complete_in_handler(settlement: Settlement, announce: Collection[str]) -> Operation[None]:
    """Raises unless the job completes, so that the handler's own writes roll back."""
    row = yield from lock_held(settlement.row)
    if row.cancel_requested:
        raise JobCancelled(f"job {row.id} was cancelled, so it cannot complete", job_of(row))
    yield from settle([settlement], announce, wait=True)
