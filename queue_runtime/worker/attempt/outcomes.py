"""From what a handler returned or raised to the outcome of each of its jobs.

An exception is the application's own object, so reading it can raise too.
"""

import logging
import traceback
from collections.abc import Iterator
from concurrent.futures import BrokenExecutor
from subprocess import CalledProcessError
from types import CodeType, TracebackType
from typing import Any

from msgspec.structs import replace

from queue_runtime.client.events import logger
from queue_runtime.errors import ProcessDied, QueueError
from queue_runtime.model.control_flow import Cancel, Discard, Retry, Snooze
from queue_runtime.model.definition import Definition
from queue_runtime.model.generations import Continue
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import (
    Cancelled,
    Discarded,
    Diverged,
    Failed,
    Outcome,
    Released,
    Snoozed,
)
from queue_runtime.model.policy import DEFAULT_BACKOFF, Backoff, ErrorRule
from queue_runtime.model.row import Failure, Row
from queue_runtime.model.transitions import missed_deadline
from queue_runtime.values import SECOND, micros, storable
from queue_runtime.worker.attempt.attempt import NO_RESULT, Attempt, Result, Stop
from queue_runtime.worker.attempt.handler import Contained

MAX_MESSAGE = 2_000
MAX_TRACEBACK = 16_000
_MAX_LOGGED = 200
_MAX_LOGGED_LINE = 500

_CONTROL_FLOW = (Discard, Cancel, Retry, Snooze, Continue)


def outcomes_of(attempt: Attempt, value: Any, error: BaseException | None) -> list[Outcome]:
    """One for each claimed job. The errors of those that failed go in `attempt.errors`."""
    is_plain = value is None and error is None and attempt.decided is None and not attempt.entry
    if is_plain and not (attempt.phase.stopped or attempt.results or attempt.continued):
        return [NO_RESULT] * len(attempt.claimed)
    if (shared := _result_of_all(attempt, error)) is None:
        results = _returned(attempt, value)
    else:
        results = {row.id: shared for row in attempt.rows}
    results.update(attempt.results)
    outcomes, errors = [], [*attempt.errors]
    futile = attempt.futile_retry if shared is error else None
    for row in attempt.claimed:
        if isinstance(result := results[row.id], BaseException):
            outcome = outcome_of(result, row, attempt.definition, futile)
            if isinstance(outcome, Failed | Discarded):
                errors.append((row, as_reported(result)))
                if step := attempt.failed_step:
                    failure = replace(outcome.failure, step=step, is_final=bool(futile))
                    outcome = replace(outcome, failure=failure)
            outcomes.append(outcome)
        else:
            outcomes.append(result)
            if isinstance(result, Diverged):
                logger.error("job %d (%r) has diverged: %r", row.id, row.kind, result.mismatch)
    attempt.errors = errors
    return outcomes


def _result_of_all(attempt: Attempt, error: BaseException | None) -> Result | None:
    """A stop or a decision outranks what the handler did. None if what it returned counts."""
    phase, decided = attempt.phase, attempt.decided
    if phase.has_timed_out:
        timed_out = TimeoutError(f"the handler timed out after {attempt.timeout:g} s")
        timed_out.__cause__ = error
        return timed_out
    if phase.stopped is Stop.DEADLINE:
        return Discarded(missed_deadline(attempt.rows[0]))
    if phase.interrupted:
        return Cancelled() if phase.stopped is Stop.CANCEL else Released()
    if decided is None and error is None:
        return attempt.continued
    # What is raised after a suspension comes from middleware, such as a commit that failed.
    return decided if error is None or isinstance(decided, BaseException) else error


def _returned(attempt: Attempt, value: Any) -> dict[int, Result]:
    rows = attempt.rows
    if value is None or not attempt.definition.batch_size:
        return {row.id: _encoded(attempt, value) for row in rows}
    if isinstance(value, list | tuple) and len(value) == len(rows):
        return {
            row.id: item if isinstance(item, BaseException) else _encoded(attempt, item)
            for row, item in zip(rows, value, strict=True)
        }
    wanted = f"None, or a list with a result or an error for each of its {len(rows)} items"
    refusal = QueueError(f"a batch handler must return {wanted}")
    return {row.id: refusal for row in rows}


def _encoded(attempt: Attempt, value: Any) -> Result:
    try:
        succeeded = attempt.succeeded(value)
        return replace(succeeded, entry=attempt.entry) if attempt.entry else succeeded
    except Exception as error:
        return discard_for(error, "the handler returned, but its result is unusable")


def outcome_of(
    error: BaseException, row: Row, task: Definition, futile: str | None = None
) -> Outcome:
    """`futile` says why no other run could end differently."""
    cause = cause_of(error)
    kind = type(cause)
    hold = _asked_hold(cause, row, task) if issubclass(kind, Snooze | Retry) else None
    if issubclass(kind, Snooze) and not futile and (delay := _asked_delay(cause)) is not None:
        return Snoozed(delay, hold)
    if issubclass(kind, Cancel):
        return Cancelled(Failure(_text(cause)))
    hopeless = _hopeless(error, task.errors)
    message = _text(cause) if issubclass(kind, Discard) else describe([*hopeless, cause][0])
    message += f"\n{futile}" if futile else ""
    trace, is_whole = _traceback_text(_uncontained(error))
    failure = Failure(message, storable(trace, MAX_TRACEBACK))
    outcome: Failed | Discarded
    if issubclass(kind, Discard) or hopeless or futile:
        outcome = Discarded(failure)
    else:
        delay = _asked_delay(cause) if issubclass(kind, Retry) else None
        delay = _backoff(task.backoff, row, cause) if delay is None else delay
        outcome = Failed(failure, delay, hold)
    # A formatter prints an exception as it is, so only a short and harmless one is attached.
    attach = is_whole and len(message) <= _MAX_LOGGED and not issubclass(kind, _CONTROL_FLOW)
    _log(row, outcome, _uncontained(error) if attach and _is_harmless(trace) else None)
    return outcome


def is_end_of_a_process(error: BaseException) -> bool:
    return issubclass(type(cause_of(error)), CalledProcessError | BrokenExecutor | ProcessDied)


def fallback_outcome(error: BaseException) -> Failed:
    """For when deciding an outcome has itself gone wrong."""
    return Failed(Failure(describe(error)), SECOND)


def discard_for(cause: BaseException, what: str) -> Discard:
    discard = Discard(f"{what}: {_text(cause)}")
    discard.__cause__ = cause
    return discard


def cause_of(error: BaseException) -> BaseException:
    """The error that decides. In a group, the gravest does: a failure outranks a snooze."""
    return min(_leaves(error), key=_gravity)


def as_reported(error: BaseException) -> BaseException:
    """What `on_error` is given: all that was raised, unless the handler chose the outcome."""
    cause = cause_of(error)
    return cause if issubclass(type(cause), _CONTROL_FLOW) else _uncontained(error)


def describe(error: BaseException) -> str:
    text = _text(error)
    return storable(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def _uncontained(error: BaseException) -> BaseException:
    return error.error if type(error) is Contained else error


def _leaves(error: BaseException) -> Iterator[BaseException]:
    pending = [error]
    while pending:
        error = _uncontained(pending.pop())
        if issubclass(type(error), BaseExceptionGroup):
            pending += reversed(vars(BaseExceptionGroup)["exceptions"].__get__(error))
        else:
            yield error


def _hopeless(error: BaseException, rule: ErrorRule) -> list[BaseException]:
    """The errors that `retry_on` or `discard_on` rules out. What a handler chose stands."""
    failures = (leaf for leaf in _leaves(error) if not issubclass(type(leaf), _CONTROL_FLOW))
    return [failure for failure in failures if not rule.retries(type(failure))]


def _gravity(error: BaseException) -> int:
    for rank, kind in ((0, Discard), (1, Cancel), (3, Retry), (4, Snooze), (5, Continue)):
        if issubclass(type(error), kind):
            return rank
    return 2


def _text(error: BaseException) -> str:
    try:
        return storable(str.__str__(str(error)), MAX_MESSAGE)
    except (Exception, SystemExit):
        return "(the error has no readable message)"


def _asked_delay(request: BaseException) -> int | None:
    """A subclass may have left `delay` unset, or set it to anything."""
    try:
        return micros(request.delay, "delay")  # type: ignore[attr-defined]
    except Exception:
        return None


def _asked_hold(request: Any, row: Row, task: Definition) -> str | None:
    """A hold that cannot be placed is no reason to lose the snooze or the retry."""
    try:
        return None if request.hold is None else task.gate_of(request.hold, row)
    except Exception as error:
        logger.error("job %d (%r) cannot hold its limit: %r", row.id, row.kind, _text(error))
        return None


def _backoff(backoff: Backoff, row: Row, error: BaseException) -> int:
    job = job_of(row)
    try:
        return micros(backoff(job, error), "a backoff")
    except (Exception, SystemExit):
        logger.exception("the backoff of task %r failed, so the default is used", row.kind)
        return micros(DEFAULT_BACKOFF(job, error), "a backoff")


def _is_harmless(trace: str) -> bool:
    return len(trace) <= MAX_TRACEBACK and all(
        len(line) <= _MAX_LOGGED_LINE and line.isprintable() for line in trace.split("\n")
    )


def _log(row: Row, outcome: Failed | Discarded, attached: BaseException | None) -> None:
    final = isinstance(outcome, Discarded) or row.attempt >= row.max_attempts
    logger.log(
        logging.ERROR if final else logging.WARNING,
        "job %d (%r) %s on attempt %d of %d: %r",
        row.id,
        row.kind,
        "was discarded" if final else "failed",
        row.attempt,
        row.max_attempts,
        storable(outcome.failure.message, _MAX_LOGGED),
        exc_info=None if attached is None else (type(attached), attached, attached.__traceback__),
    )


_MAX_CACHED = 256

_stacks: dict[tuple[tuple[str, CodeType, int], ...], str] = {}
"""Formatting reads and parses the source. Jobs tend to fail in the same place, so it is kept."""


def _traceback_text(error: BaseException) -> tuple[str, bool]:
    """The text, and whether it is whole. If the error cannot be read, it is the stack alone."""
    stack = _stack(vars(BaseException)["__traceback__"].__get__(error))
    try:
        is_alone = error.__cause__ is None and error.__context__ is None
        if is_alone and not isinstance(error, BaseExceptionGroup):
            return stack + "".join(traceback.format_exception_only(error)), True
        return "".join(traceback.format_exception(error)), True
    except (Exception, SystemExit):
        return stack + type(error).__name__, False


def _stack(top: TracebackType | None) -> str:
    places, entry = [], top
    while entry:
        code = entry.tb_frame.f_code
        places.append((code.co_filename, code, entry.tb_lasti))  # code compares without its file
        entry = entry.tb_next
    key = tuple(places)
    if key and key not in _stacks:
        if len(_stacks) >= _MAX_CACHED:
            _stacks.clear()
        _stacks[key] = "Traceback (most recent call last):\n" + "".join(traceback.format_tb(top))
    return _stacks.get(key, "")
