"""From what a handler raised to the outcome of its job."""

import logging
import traceback

from queue_runtime.model.backoff import DEFAULT_BACKOFF, Backoff
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import Cancelled, Discarded, Failed, Outcome, Snoozed
from queue_runtime.model.row import Failure, Row
from queue_runtime.model.values import micros, storable
from queue_runtime.model.verdicts import Cancel, Discard, Retry, Snooze

logger = logging.getLogger("queue_runtime")

MAX_MESSAGE = 2_000
MAX_TRACEBACK = 16_000
_MAX_LOGGED = 200


def outcome_of(error: BaseException, row: Row, backoff: Backoff) -> Outcome:
    try:
        return _outcome_of(error, row, backoff)
    except Exception as unreadable:  # an attempt with no outcome would hold its job for ever
        return _outcome_of(unreadable, row, backoff)


def _outcome_of(error: BaseException, row: Row, backoff: Backoff) -> Outcome:
    match error:
        case Snooze():
            return Snoozed(micros(error.delay, "delay"))
        case Cancel():
            return Cancelled(Failure(_text(error)))
        case Discard():
            outcome: Failed | Discarded = Discarded(_failure(_text(error), error))
        case Retry(delay=float(delay)):
            outcome = Failed(_failure(_describe(error), error), micros(delay, "delay"))
        case _:
            outcome = Failed(_failure(_describe(error), error), _delay(backoff, row, error))
    _log(row, error, outcome)
    return outcome


def _text(error: BaseException) -> str:
    try:
        return storable(str(error), MAX_MESSAGE)
    except Exception:
        return "(the error has no readable message)"


def _describe(error: BaseException) -> str:
    text = _text(error)
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _failure(message: str, error: BaseException) -> Failure:
    return Failure(message, storable("".join(traceback.format_exception(error)), MAX_TRACEBACK))


def _delay(backoff: Backoff, row: Row, error: BaseException) -> int:
    job = job_of(row)
    try:
        return micros(backoff(job, error), "a backoff")
    except Exception:
        logger.exception("the backoff of task %r failed, so the default is used", row.kind)
        return micros(DEFAULT_BACKOFF(job, error), "a backoff")


def _log(row: Row, error: BaseException, outcome: Failed | Discarded) -> None:
    final = isinstance(outcome, Discarded) or row.attempt >= row.max_attempts
    message = outcome.failure.message
    # A formatter prints an exception as it is, so only a short and harmless one is attached.
    harmless = all(line.isprintable() for line in (outcome.failure.traceback or "").split("\n"))
    attach = harmless and len(message) <= _MAX_LOGGED and not isinstance(error, Retry | Discard)
    logger.log(
        logging.ERROR if final else logging.WARNING,
        "job %d (%r) %s on attempt %d of %d: %r",
        row.id,
        row.kind,
        "was discarded" if final else "failed",
        row.attempt,
        row.max_attempts,
        storable(message, _MAX_LOGGED),
        exc_info=error if attach else None,
    )
