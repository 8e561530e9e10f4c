"""From how a handler ended to the outcome of each of its jobs, and the `on_error` hooks.

An exception is the application's own object, so reading it can raise too.
"""

import asyncio
import contextlib
import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import CodeType, TracebackType
from typing import Any

from queue_runtime.client.events import logger
from queue_runtime.errors import QueueError
from queue_runtime.model.control_flow import Cancel, Discard, Retry, Snooze
from queue_runtime.model.definition import Definition
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import Cancelled, Discarded, Failed, Outcome, Released, Snoozed
from queue_runtime.model.policy import DEFAULT_BACKOFF, Backoff, ErrorRule
from queue_runtime.model.row import Failure, Row
from queue_runtime.values import SECOND, micros, storable
from queue_runtime.worker.attempt.attempt import Attempt, Stop
from queue_runtime.worker.attempt.results import Contained, Decided, Ending, Fates, Raised, Returned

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
    trace, is_whole = _traceback_text(_uncontained(error))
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


def outcomes_of(attempt: Attempt, ending: Ending, left_out: Mapping[int, Ending]) -> Fates:
    endings = {**_by_job(attempt, _overruled(attempt, ending)), **left_out}
    fates = Fates([], [])
    for row in attempt.claimed:
        match _encoded(attempt, endings[row.id]):
            case Decided(outcome):
                fates.outcomes.append(outcome)
            case Raised(error):
                fates.outcomes.append(outcome := outcome_of(error, row, attempt.definition))
                if isinstance(outcome, Failed | Discarded):
                    fates.errors.append((row, as_reported(error)))
    return fates


def _overruled(attempt: Attempt, ending: Ending) -> Ending:
    """A stop or a verdict outranks what the handler did."""
    phase, verdict = attempt.phase, attempt.verdict
    if phase.stopped is Stop.TIMEOUT:
        error = TimeoutError(f"the handler timed out after {attempt.timeout:g} s")
        error.__cause__ = ending.error if isinstance(ending, Raised) else None
        return Raised(error)
    if phase.interrupted:
        return Decided(Cancelled() if phase.stopped is Stop.CANCEL else Released())
    if isinstance(verdict, BaseException):
        return Raised(verdict)
    # What is raised after a suspension comes from middleware, such as a commit that failed.
    return ending if verdict is None or isinstance(ending, Raised) else Decided(verdict)


def _by_job(attempt: Attempt, ending: Ending) -> dict[int, Ending]:
    rows = attempt.rows
    if attempt.definition.batch_size and isinstance(ending, Returned) and ending.value is not None:
        items = ending.value
        if isinstance(items, list | tuple) and len(items) == len(rows):
            return {
                row.id: Raised(item) if isinstance(item, BaseException) else Returned(item)
                for row, item in zip(rows, items, strict=True)
            }
        wanted = f"None, or a list with a result or an error for each of its {len(rows)} items"
        ending = Raised(QueueError(f"a batch handler must return {wanted}"))
    return {row.id: ending for row in rows}


def _encoded(attempt: Attempt, ending: Ending) -> Decided | Raised:
    if not isinstance(ending, Returned):
        return ending
    try:
        return Decided(attempt.succeeded(ending.value))
    except Exception as error:
        what = "the handler returned, but its result is unusable"
        return Raised(discard_for(error, what))


PATIENCE = 1.0
"""An outcome waits this long for the hooks. After that they go on beside it."""
TIMEOUT = 30.0
"""A call of a hook is cancelled after this long."""


class ErrorHooks:
    def __init__(self, hooks: Sequence[Callable[..., Any]]) -> None:
        self.under_way: set[asyncio.Task[None]] = set()
        self._hooks = hooks
        self._closed = False

    async def report(self, errors: Sequence[tuple[Row, BaseException]]) -> None:
        if not (errors and self._hooks):
            return
        task = asyncio.create_task(self._call_all(errors))
        self.under_way.add(task)
        task.add_done_callback(self.under_way.discard)
        with contextlib.suppress(asyncio.CancelledError):  # a handler can cancel its own task
            await asyncio.wait([task], timeout=PATIENCE)

    def close(self) -> None:
        self._closed = True
        for task in self.under_way:
            task.cancel()

    async def _call_all(self, errors: Sequence[tuple[Row, BaseException]]) -> None:
        for row, error in errors:
            for hook in list(self._hooks):
                if not self._closed:
                    await self._call(hook, row, error)

    async def _call(self, hook: Callable[..., Any], row: Row, error: BaseException) -> None:
        try:
            if inspect.isawaitable(reporting := hook(job_of(row), error)):
                async with asyncio.timeout(TIMEOUT):
                    await reporting
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:
            logger.exception("%r failed, or did not end in time, for job %d", hook, row.id)
