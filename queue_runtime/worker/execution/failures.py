"""From what a handler raised to the outcome of its job.

An exception is the application's own object, so reading it can raise too.
"""

import logging
from collections.abc import Iterator
from typing import Any

from queue_runtime.client.log import logger
from queue_runtime.model.backoff import DEFAULT_BACKOFF, Backoff
from queue_runtime.model.definition import Definition
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import Cancelled, Discarded, Failed, Outcome, Snoozed
from queue_runtime.model.policy import ErrorRule
from queue_runtime.model.row import Failure, Row
from queue_runtime.model.values import SECOND, micros, storable
from queue_runtime.model.verdicts import Cancel, Discard, Retry, Snooze
from queue_runtime.worker.execution import tracebacks
from queue_runtime.worker.execution.endings import Contained

MAX_MESSAGE = 2_000
MAX_TRACEBACK = 16_000
_MAX_LOGGED = 200
_MAX_LOGGED_LINE = 500

_VERDICTS = (Discard, Cancel, Retry, Snooze)


def outcome_of(error: BaseException, row: Row, task: Definition) -> Outcome:
    cause = cause_of(error)
    kind = type(cause)
    hold = _asked_hold(cause, row, task) if issubclass(kind, Snooze | Retry) else None
    if issubclass(kind, Snooze) and (delay := _asked_delay(cause)) is not None:
        return Snoozed(delay, hold)
    if issubclass(kind, Cancel):
        return Cancelled(Failure(_text(cause)))
    hopeless = _hopeless(error, task.errors)
    message = _text(cause) if issubclass(kind, Discard) else describe([*hopeless, cause][0])
    trace, is_whole = tracebacks.text_of(_uncontained(error))
    failure = Failure(message, storable(trace, MAX_TRACEBACK))
    outcome: Failed | Discarded
    if issubclass(kind, Discard) or hopeless:
        outcome = Discarded(failure)
    else:
        delay = _asked_delay(cause) if issubclass(kind, Retry) else None
        delay = _backoff(task.backoff, row, cause) if delay is None else delay
        outcome = Failed(failure, delay, hold)
    # A formatter prints an exception as it is, so only a short and harmless one is attached.
    attach = is_whole and len(message) <= _MAX_LOGGED and not issubclass(kind, _VERDICTS)
    _log(row, outcome, _uncontained(error) if attach and _is_harmless(trace) else None)
    return outcome


def unjudged(error: BaseException) -> Failed:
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
    """What `on_error` is given: all that was raised, unless the handler chose its own fate."""
    cause = cause_of(error)
    return cause if issubclass(type(cause), _VERDICTS) else _uncontained(error)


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
    """The errors that `retry_on` or `discard_on` rules out. A handler's own verdict stands."""
    failures = (leaf for leaf in _leaves(error) if not issubclass(type(leaf), _VERDICTS))
    return [failure for failure in failures if not rule.retries(type(failure))]


def _gravity(error: BaseException) -> int:
    for rank, kind in ((0, Discard), (1, Cancel), (3, Retry), (4, Snooze)):
        if issubclass(type(error), kind):
            return rank
    return 2


def _text(error: BaseException) -> str:
    try:
        return storable(str.__str__(str(error)), MAX_MESSAGE)
    except (Exception, SystemExit):
        return "(the error has no readable message)"


def _asked_delay(verdict: BaseException) -> int | None:
    """A subclass may have left `delay` unset, or set it to anything."""
    try:
        return micros(verdict.delay, "delay")  # type: ignore[attr-defined]
    except Exception:
        return None


def _asked_hold(verdict: Any, row: Row, task: Definition) -> str | None:
    """A hold that cannot be placed is no reason to lose the snooze or the retry."""
    try:
        return None if verdict.hold is None else task.gate_of(verdict.hold, row.args)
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
