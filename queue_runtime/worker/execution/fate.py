"""Deciding the outcome of each job of an attempt, from how its handler ended."""

from collections.abc import Mapping

from queue_runtime.errors import QueueError
from queue_runtime.model.outcomes import Cancelled, Discarded, Failed, Released
from queue_runtime.worker.execution import failures
from queue_runtime.worker.execution.attempt import Attempt
from queue_runtime.worker.execution.endings import Decided, Ending, Fates, Raised, Returned
from queue_runtime.worker.execution.phase import Stop


def judge(attempt: Attempt, ending: Ending, left_out: Mapping[int, Ending]) -> Fates:
    endings = {**_by_job(attempt, _overruled(attempt, ending)), **left_out}
    fates = Fates([], [])
    for row in attempt.claimed:
        match _encoded(attempt, endings[row.id]):
            case Decided(outcome):
                fates.outcomes.append(outcome)
            case Raised(error):
                fates.outcomes.append(
                    outcome := failures.outcome_of(error, row, attempt.definition)
                )
                if isinstance(outcome, Failed | Discarded):
                    fates.errors.append((row, failures.as_reported(error)))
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
        return Raised(failures.discard_for(error, what))
