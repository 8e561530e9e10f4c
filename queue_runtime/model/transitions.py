"""The state machine: what each event does to a job.

Every function takes a row and gives the row as it should be stored. The hot path is also written in
SQL: the claim, the plain success, and the plain wake at a limit or in a group.
"""

from typing import Any

from msgspec.structs import replace

from queue_runtime.arguments.payloads import json_text, read
from queue_runtime.model import crashes, fair_share, policy, unique
from queue_runtime.model.explanation import time_text
from queue_runtime.model.limits import paid_gates
from queue_runtime.model.outcomes import (
    Cancelled,
    Continued,
    Crashed,
    Discarded,
    Diverged,
    Failed,
    NewJob,
    Notes,
    Outcome,
    Recalled,
    Released,
    Snoozed,
    Succeeded,
    Suspended,
)
from queue_runtime.model.row import (
    DELAYED,
    HISTORY,
    SUSPENDED,
    Failure,
    Row,
    Standing,
    State,
    Wait,
    deadline_of,
    policy_of,
)
from queue_runtime.values import MAX_INT, storable

SUPERSEDED = Failure("superseded by a newer job with the same unique key")


def born(new_job: NewJob, now: int, **columns: Any) -> Row:
    due = now + new_job.row.run_at if new_job.due_at is None else new_job.due_at
    created_at = new_job.row.created_at or now  # a schedule's job can be dated from its tick
    row = replace(new_job.row, created_at=created_at, run_at=due, **columns)
    row.start_by = policy.start_by(row, due)
    return route(row, now)


def route(row: Row, now: int, later: str = State.SCHEDULED) -> Row:
    """Put an unfinished job that is not running where it belongs."""
    if unique.lacks_key(row):
        return row  # it stays retryable until the scheduler has taken its key back
    # Groups, fair share and limits are passed last, so they are decided anew here.
    row = fair_share.without_turn(row)
    waits = None if row.waits in (Wait.GROUP, Wait.FAIR_SHARE, Wait.LIMIT) else row.waits
    if waits in (None, Wait.UNDO):
        waits = Wait.UNDO if row.awaits_undo else None
    standing = row.standing
    if row.group_key and standing != Standing.STARTED:
        # A dependant stands aside, since what it waits for may be behind it in the same group.
        is_held_up = row.paused or row.run_at > now or waits == Wait.UNDO
        aside = waits == Wait.DEPENDENCIES or (is_held_up and row.awaits_undo != row.id)
        standing = None if aside else Standing.WAITING
    if waits or row.paused:
        return replace(row, state=State.PENDING, waits=waits, standing=standing)
    if row.run_at > now:
        lets_go = later == State.RETRYABLE and later not in unique.rule_of(row).states
        held_key = None if lets_go else row.held_key
        return replace(row, state=later, waits=None, standing=standing, held_key=held_key)
    if row.group_key:
        return replace(row, state=State.PENDING, waits=Wait.GROUP, standing=standing)
    return _past_group(row)


def _past_group(row: Row) -> Row:
    if row.paid and row.gate in paid_gates(row):
        row = replace(row, gate=None)  # it need not wait behind jobs that have yet to pay
    if row.gate:
        return parked(row, row.gate)
    return _awaiting_turn(row) if fair_share.needs_turn(row, None) else woken(row)


def _awaiting_turn(row: Row) -> Row:
    return replace(fair_share.without_turn(row), state=State.PENDING, waits=Wait.FAIR_SHARE)


def offered(row: Row) -> Row:
    """The job is first in its group's order."""
    if undos_await_group(row):
        return replace(row, standing=Standing.STARTED)  # an offer could be taken back
    started = row.standing == Standing.STARTED
    return _past_group(row if started else replace(row, standing=Standing.OFFERED))


def parked(row: Row, gate: str) -> Row:
    row = replace(row, state=State.PENDING, waits=Wait.LIMIT, gate=gate)
    return _awaiting_turn(row) if fair_share.needs_turn(row, gate) else row


def woken(row: Row) -> Row:
    return replace(row, state=State.AVAILABLE, waits=None)


def awaiting_children(row: Row, now: int) -> Row:
    waits = row.waits if row.waits == Wait.DEPENDENCIES else Wait.CHILDREN  # those come first
    return route(replace(row, waits=waits, is_parent=1), now)


def unblocked(row: Row, now: int) -> Row:
    """What the job waited for has happened."""
    return route(replace(row, waits=None, wait_until=None, diverged_in=None), now)


def resumed(row: Row, now: int) -> Row:
    """A signal or a deadline has come. The job is due from now: it was not late while it slept."""
    if row.waits not in SUSPENDED:
        return replace(row, wait_until=None)
    # If it was never delayed, only its producer's clock can have put its time ahead of ours.
    earliest = min(row.run_at, now) if row.run_at == row.created_at else row.run_at
    return unblocked(replace(row, run_at=max(earliest, min(row.wait_until or now, now))), now)


def noted(row: Row, notes: Notes | None) -> Row:
    if notes is None:
        return row
    notes = Notes(row.progress, row.metadata).updated(notes)
    return replace(row, progress=notes.progress, metadata=notes.metadata)


def after_outcome(row: Row, outcome: Outcome, now: int) -> Row:
    """The running attempt has ended."""
    row, workers = fair_share.without_turn(row), row.attempted_by
    if workers and workers.count(" ") > HISTORY:
        workers = "".join(f" {worker}" for worker in workers.split()[-HISTORY:])
    row = replace(row, worker=None, lease=None, slots=None, attempted_by=workers)
    if policy.was_claimed_too_late(row):
        return expired(_refunded(row), now)
    if not isinstance(outcome, Released) or outcome.has_begun:
        row.start_by, row.deadline = None, deadline_of(row)
    if row.cancel_requested:
        return finished(row, State.CANCELLED, now)
    if policy.is_overdue(row, now):
        return overdue(row, now)
    if row.crashes and not isinstance(outcome, Crashed | Released | Succeeded):
        row = replace(row, crashes=None)  # it has survived an attempt, and may have more
    match outcome:
        case Succeeded(result):
            return finished(replace(row, result=result), State.COMPLETED, now)
        case Failed(failure, delay) if row.attempt < row.max_attempts:
            row = replace(_recorded(row, failure, now), run_at=now + delay)
            return route(row, now, State.RETRYABLE)
        case Failed(failure) | Discarded(failure):
            return finished(row, State.DISCARDED, now, failure)
        case Cancelled(reason):
            return finished(row, State.CANCELLED, now, reason)
        case Snoozed(delay):
            return route(replace(_refunded(row), run_at=now + delay), now)
        case Crashed(alone):
            return _crashed(row, alone, now)
        case Released():
            return route(_refunded(row), now)
        case Suspended():
            return _suspended(_refunded(row), outcome, now)
        case Continued():
            return _continued(row, outcome, now)
        case Recalled(job):
            place = row.id if job.row.group_key else None
            same = {name: getattr(row, name) for name in ("id", "token", "undo_of", "awaited")}
            return born(job, now, place=place, **same)
        case Diverged(mismatch, code):
            row = _refunded(_recorded(row, Failure(storable(mismatch, 2_000)), now))
            return route(replace(row, waits=Wait.DIVERGED, diverged_in=code), now)
    raise AssertionError(outcome)


def _suspended(row: Row, how: Suspended, now: int) -> Row:
    """It keeps its unique key and its place in its group, and nothing else."""
    attempt = 0 if how.resets_attempts else row.attempt
    row = replace(row, waits=how.waits, wait_until=how.until, attempt=attempt)
    row.slow_calls = how.slow_calls
    if how.waits == Wait.UNDO:
        row.awaits_undo = row.id
    return awaiting_children(row, now) if how.waits == Wait.CHILDREN else route(row, now)


def _continued(row: Row, how: Continued, now: int) -> Row:
    """It keeps its unique key and its place in its group, and goes to the back of its queue."""
    due = now + how.delay if how.due_at is None else how.due_at
    row = replace(row, **how.columns, generation=(row.generation or 0) + 1, run_at=due, attempt=0)
    row.attempted_by = row.paid = row.slow_calls = None
    return route(row, now)


def _crashed(row: Row, alone: bool, now: int) -> Row:
    failure = crashes.failure_of(row, alone)
    after = replace(row, crashes=min((row.crashes or 0) + 1, MAX_INT))
    if crashes.is_excused(row, alone):
        after = _refunded(_recorded(after, failure, now))
    elif row.attempt < row.max_attempts:
        after = _recorded(after, failure, now)
    else:
        return finished(after, State.DISCARDED, now, failure)
    return route(replace(after, run_at=now), now, State.RETRYABLE)


def _refunded(row: Row) -> Row:
    return replace(row, attempt=max(row.attempt - 1, 0))


def _recorded(row: Row, failure: Failure, now: int) -> Row:
    entry = replace(failure, attempt=row.attempt, at=now)
    history = [*read(row.errors, list[Failure], ()), entry][-HISTORY:]
    headline = storable(failure.message.partition("\n")[0], 200)
    return replace(row, error=headline, errors=json_text(history))


def finished(row: Row, state: State, now: int, failure: Failure | None = None) -> Row:
    if failure:
        row = _recorded(row, failure, now)
    row = replace(row, state=state, finalized_at=now, waits=None, paused=None)
    row.waits_for = row.wait_until = row.diverged_in = None
    if row.awaits_undo in (None, row.undo_of):
        return _let_go(row)
    return _holding_group(row)


def _holding_group(dead: Row) -> Row:
    """A flow that was retried after it ended has to reach the head of its group again."""
    if dead.standing == Standing.STARTED:
        return dead
    return replace(dead, standing=Standing.WAITING if undos_await_group(dead) else None)


def undos_await_group(row: Row) -> bool:
    """A flow's undos never run beside another job of its group."""
    has_run_in_one = bool(row.group_key and row.token)
    return has_run_in_one and row.awaits_undo == row.id and row.standing != Standing.STARTED


def _let_go(row: Row) -> Row:
    """A final job leaves its group, keeps its key only by its rule, and may be pruned."""
    row, now = replace(row, standing=None, awaits_undo=None), row.finalized_at or 0
    if row.held_key:
        holds = unique.holds(row) if row.held_key == row.unique_key else {}
        row.held_until = max(filter(None, holds.values()), default=None)
        row.held_key = row.held_key if holds else None
    if row.parent_id:
        row.expires_at = None  # a tree goes with its root
    elif row.state == State.DISCARDED:
        row.expires_at = now  # pruning adds the queue's retention
    elif row.keep is not None and not unique.is_kept_for_its_key(row):
        row.expires_at = max(now + row.keep, row.held_until or 0)
    return row


def being_undone(dead: Row, before: Row) -> Row:
    """A flow that has just ended takes back its key and its group, so that its undos run first."""
    row = replace(dead, awaits_undo=dead.id, standing=before.standing, held_key=before.held_key)
    return _holding_group(replace(row, held_until=None, expires_at=None))


def past_undo(row: Row, now: int) -> Row:
    """The undo jobs that it waited for have ended."""
    return _let_go(row) if row.is_final else rescheduled(replace(row, awaits_undo=None), now)


def behind_undo(row: Row, flow: int | None, now: int) -> Row:
    return rescheduled(replace(row, awaits_undo=flow), now)


def restarted(row: Row) -> Row:
    return replace(row, restarts=(row.restarts or 0) + 1)


def missed_deadline(row: Row) -> Failure:
    return Failure(f"it had not finished by its deadline, {time_text(deadline_of(row) or 0)}")


def overdue(row: Row, now: int) -> Row:
    return finished(row, State.DISCARDED, now, missed_deadline(row))


def expired(row: Row, now: int) -> Row:
    reason = Failure(f"expired: it had not started by {time_text(row.start_by or 0)}")
    return finished(replace(row, attempted_at=None), State.CANCELLED, now, reason)


def goes_at_once(row: Row) -> bool:
    """Whether a job that has just ended an attempt is deleted rather than stored (`keep=0`)."""
    kept = row.expires_at != row.finalized_at
    return row.state == State.COMPLETED and not kept and not row.is_parent


def cancelled(row: Row, now: int, undo: bool = True) -> Row:
    if row.is_final:
        return row
    if not undo:
        row = replace(row, skips_undo=1)
    if row.state == State.RUNNING:
        return replace(row, cancel_requested=1)
    return finished(row, State.CANCELLED, now)


def duplicating(row: Row, rival: int, now: int) -> Row:
    """The job has turned out to be a duplicate before its handler was called."""
    row = _recorded(_refunded(unkeyed(row)), Failure(f"it is a duplicate of job {rival}"), now)
    return cancelled(row, now)


def paused(row: Row, now: int, pause: bool) -> Row:
    """A running job finishes its attempt: the flag only keeps it from starting another."""
    if row.is_final or bool(row.paused) == pause:
        return row
    return rescheduled(replace(row, paused=1 if pause else None), now)


def rescheduled(row: Row, now: int) -> Row:
    """The job's due time or pause flag has changed."""
    if row.is_final or row.state == State.RUNNING:
        return row
    backing_off = row.state == State.RETRYABLE or (row.state == State.PENDING and _failed_last(row))
    return route(row, now, State.RETRYABLE if backing_off else State.SCHEDULED)


def _failed_last(row: Row) -> bool:
    """Whether the latest attempt failed, rather than snoozed or gathered."""
    history = read(row.errors, list[Failure], ())
    return bool(history and row.attempted_at and history[-1].at >= row.attempted_at)


def is_delayed(row: Row, now: int) -> bool:
    """A job that is paused, or waits for its children, can have a delay too."""
    return row.state in DELAYED or (row.state == State.PENDING and row.due > now)


def retried(row: Row, now: int, place: int) -> Row:
    """A manual retry. A final job needs its key back first, and goes to the back of its group."""
    if row.waits == Wait.DIVERGED:
        return unblocked(replace(row, run_at=now), now)
    if is_delayed(row, now):
        return route(replace(row, run_at=now), now)
    if not row.is_final:
        return row
    row = replace(
        fair_share.without_turn(row),
        run_at=now,
        attempt=min(row.attempt, MAX_INT - 1),
        max_attempts=max(row.max_attempts, min(row.attempt + 1, MAX_INT)),
        finalized_at=None,
        expires_at=None,
        held_until=None,
        result=None,
        crashes=None if row.state == State.COMPLETED else row.crashes,
        paid=None if row.state == State.COMPLETED else row.paid,
        cancel_requested=None,
        skips_undo=None,
        deadline=None if policy.is_overdue(row, now) or policy_of(row).deadline else row.deadline,
        paused=None,
        place=place if row.group_key else None,
        waits=_first_wait(row),
        waits_for=None,
        start_by=None if row.attempted_at else row.start_by,
    )
    return awaiting_children(row, now) if row.is_parent else route(row, now)


def _first_wait(row: Row) -> Wait | None:
    return Wait.DEPENDENCIES if policy.has_dependencies(row) else None


def keyed(row: Row) -> Row:
    return replace(row, held_key=row.unique_key)


def unkeyed(row: Row) -> Row:
    return replace(row, held_key=None)


def rekeyed(row: Row, key: str) -> Row:
    """With another key it has yet to take that, and no longer follows its old duplicate."""
    if key == row.unique_key:
        return row
    waits = None if row.waits == Wait.DUPLICATE else row.waits
    return replace(row, unique_key=key, held_key=None, held_until=None, waits=waits)


def cloned(row: Row) -> Row:
    """A new job with the same call. It has yet to take its unique key."""
    same = ("kind", "queue", "args", "priority", "max_attempts", "keep", "policy", "by_name")
    labels = ("metadata", "tags", "headers", "tick")
    ties = ("unique_key", "unique_rule", "group_key", "gate", "cost", "fair_key", "weight")
    columns = {name: getattr(row, name) for name in same + labels + ties}
    return Row(**columns, waits=_first_wait(row), awaits_undo=row.awaits_undo)


def revived(holder: Row, newcomer: Row) -> Row:
    """The token carries on, so that a worker from the old life still cannot write."""
    return replace(newcomer, id=holder.id, token=holder.token, awaited=holder.awaited)


def replaced(holder: Row, newcomer: Row, now: int) -> Row:
    """Debounce: a waiting job takes on a newer call."""
    max_delay = unique.rule_of(newcomer).max_delay
    latest = newcomer.run_at if max_delay is None else holder.created_at + max_delay
    same_group = (holder.queue, holder.group_key) == (newcomer.queue, newcomer.group_key)
    row = replace(
        revived(holder, newcomer),
        created_at=holder.created_at,
        restarts=restarted(holder).restarts if holder.token else None,
        awaits_undo=holder.awaits_undo,
        run_at=min(newcomer.run_at, latest),
        held_key=holder.held_key,
        waits=holder.waits if holder.waits == Wait.DUPLICATE else None,
        paused=holder.paused or newcomer.paused,
        errors=holder.errors,
        error=holder.error,
        place=holder.place if same_group else newcomer.place,
        standing=holder.standing if same_group else None,
    )
    return route(row, now)


def following(newcomer: Row, now: int) -> Row:
    """Debounce: the call arrived while its running duplicate runs, and waits for that to end."""
    row = replace(newcomer, held_key=unique.successor_key(newcomer), waits=Wait.DUPLICATE)
    return replaced(row, row, now)


def succeeding(successor: Row, now: int) -> Row:
    """Debounce: the running duplicate has made way, so its successor takes the key."""
    return unblocked(keyed(successor), now)


def superseded(row: Row, now: int) -> Row:
    """Debounce: the attempt has ended and a successor waits, so this job makes way."""
    row = unkeyed(row)
    return row if row.is_final else finished(row, State.CANCELLED, now, SUPERSEDED)
