"""The end of a run: whether a retry could help, and what is still to be stored."""

import contextlib
from collections.abc import Callable, Iterable

from msgspec.structs import replace

from queue_runtime.client.events import logger
from queue_runtime.errors import ClaimLost, DatabaseUnavailable
from queue_runtime.model import generations
from queue_runtime.model.control_flow import Discard
from queue_runtime.model.outcomes import Suspended
from queue_runtime.model.row import Wait
from queue_runtime.model.workflows import stored_errors
from queue_runtime.model.workflows.records import UNKNOWN, StepKind, StepState
from queue_runtime.operations.workflows.undo import recalling_job
from queue_runtime.worker.attempt.outcomes import cause_of
from queue_runtime.worker.workflows.calls import Calls


def fail(
    calls: Calls, escaped: BaseException, is_hopeless: Callable[[BaseException], bool] | None
) -> None:
    """Note which call's error has escaped, and if every retry would meet it again."""
    attempt, journal = calls.attempt, calls.journal
    causes = set(map(id, stored_errors.causes(escaped)))
    for name in (name for error, name in calls.failures if id(error) in causes):
        attempt.failed_step = name
        if (record := journal.records.get(name)) and name not in journal.tentative:
            advice = f"To make that call anew, retry the job with from_step={name!r}"
            if record.state == StepState.CAUGHT:
                advice += ". To give a step retries of its own, use ctx.using(max_attempts=...)"
            attempt.futile_retry = (
                f"Every retry would meet this failure of {name!r} again. {advice}"
            )
            break
    else:
        if is_hopeless and is_hopeless(cause_of(escaped)):
            attempt.futile_retry = "Every retry would end in the same way"
    journal.tentative.clear()


async def store_the_rest(calls: Calls, *, has_returned: bool, has_failed: bool) -> None:
    """A suspension or a `Continue` takes what is left along with its outcome."""
    attempt, journal = calls.attempt, calls.journal
    for name in journal.joined.marked:  # a rollback has taken their effects too
        journal.unmark(name)
    if not has_failed:
        if isinstance(attempt.decided, Suspended) and await _suspends(calls, attempt.decided):
            return
        if attempt.completed_itself:
            return
        if has_returned and not calls.are_stopped:
            for record in list(journal.tentative.values()):
                if record.state == StepState.ABANDONED or record.kind == StepKind.TIMEOUT:
                    journal.note(record)
            journal.abandon_waits(but=())
            journal.leave_cut_short(has_returned=True)
            if attempt.continued and await _continues(calls):
                unstored = tuple(journal.unstored().records)
                attempt.continued = replace(attempt.continued, records=unstored)
                return
    if journal.has_unstored:
        with contextlib.suppress(ClaimLost, DatabaseUnavailable):
            await journal.flush()


async def _suspends(calls: Calls, suspended: Suspended) -> bool:
    """Whether the job does, with all that is left to store."""
    attempt, journal, job = calls.attempt, calls.journal, calls.attempt.rows[0]
    if suspended.slow_calls and not job.slow_calls:
        text = "job %d (%r) has stored %d calls, which make each replay slow. %s"
        logger.warning(text, job.id, job.kind, suspended.slow_calls, generations.REMEDY)
    if journal.joined.uncommitted and not attempt.must_roll_back:
        await _refuse_if_rolled_back(calls, journal.joined.uncommitted)
    return attempt.decided is suspended and not (attempt.phase.stopped or journal.has_unmarked)


async def _continues(calls: Calls) -> bool:
    """A replay makes the undo of a call that is left behind, so `Continue` waits for that."""
    attempt, journal = calls.attempt, calls.journal
    if journal.joined.last:
        await _refuse_if_rolled_back(calls, journal.joined.names)
    needs_history = any(r.is_left_to_undo and r.undo == UNKNOWN for r in journal.records.values())
    if needs_history and not attempt.decided:
        with contextlib.suppress(ClaimLost):
            await journal.flush()
        if await attempt.services.store.read(recalling_job(attempt.rows[0].id)):
            attempt.decide(Suspended((), {}, Wait.UNDO))
    return not attempt.decided


async def _refuse_if_rolled_back(calls: Calls, steps: Iterable[str]) -> None:
    stored, _ = await calls.journal.read()
    for name in steps:
        if name not in stored or stored[name].state != StepState.COMPLETED:
            calls.attempt.decided = Discard(
                f"the handler waited or continued inside the transaction of step {name!r}, and"
                " unwinding it rolled that step back. End the transaction before the sleep, the"
                " wait or the Continue"
            )
            return
