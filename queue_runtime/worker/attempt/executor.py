"""The executor: running an attempt, from its stored arguments to an outcome for each job."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from queue_runtime.client.events import logger
from queue_runtime.errors import DatabaseError
from queue_runtime.event_loop import start_task, start_tasks
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import Cancelled, Discarded, Outcome, Released, Snoozed
from queue_runtime.model.policy import is_overdue, was_claimed_too_late
from queue_runtime.model.row import Row, policy_of
from queue_runtime.model.transitions import missed_deadline
from queue_runtime.model.unique import confirmed, is_unconfirmed
from queue_runtime.operations.jobs import by_name
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.sync.threads import on_event_loop
from queue_runtime.values import SECOND
from queue_runtime.worker.attempt.attempt import (
    Attempt,
    Phase,
    Result,
    Stage,
    current_attempt,
)
from queue_runtime.worker.attempt.depends import call_with_providers
from queue_runtime.worker.attempt.early import EarlyStarts
from queue_runtime.worker.attempt.handler import (
    Caller,
    call_in_task,
    call_in_thread,
    continues,
    through_middleware,
    was_suspended,
)
from queue_runtime.worker.attempt.log_capture import CAPTURE
from queue_runtime.worker.attempt.outcomes import (
    discard_for,
    fallback_outcome,
    is_end_of_a_process,
    outcomes_of,
)

_SIGNAL_LAG = 0.1
"""How much later than a handler's subprocess this process may hear of the same signal."""

_CONFIRM = BatchedOperation(by_name.confirm)

OnEnd: TypeAlias = Callable[[Attempt, Sequence[Outcome], float], None]
"""It is given the outcome of each claimed job, and the seconds that the attempt ran."""


class Remote(Protocol):
    """Runs some attempts in another process."""

    def takes(self, attempt: Attempt) -> bool: ...

    def forgo(self, attempt: Attempt) -> None:
        """The attempt will not run, so any process that its claim set aside is free."""

    async def run(self, attempt: Attempt) -> BaseException | None:
        """Leaves the jobs' results on the attempt, or else gives the error that prevented that."""


class Executor:
    def __init__(self, hooks: "ErrorHooks | None" = None, remote: Remote | None = None) -> None:
        self._hooks = hooks
        self._remote = remote
        self._early_starts = EarlyStarts()

    def start(self, attempts: Sequence[Attempt], on_end: OnEnd) -> None:
        """Each runs in a task of its own. `on_end` hears once of each that is not abandoned."""
        tasks = start_tasks([self.run(attempt, on_end) for attempt in attempts])
        for attempt, task in zip(attempts, tasks, strict=True):
            attempt.phase = Phase(task)

    async def run(self, attempt: Attempt, on_end: OnEnd) -> None:
        current_attempt.set(attempt)
        if attempt.services.keep_log:
            CAPTURE.check()
        phase, started = attempt.phase, time.perf_counter()
        try:
            may_start = True
            if attempt.not_before:
                may_start = await self._early_starts.wait(attempt)
                started = time.perf_counter()
            if not may_start or (_may_be_in_doubt(attempt) and not await _confirm(attempt)):
                value, error = None, None
                if self._remote:
                    self._remote.forgo(attempt)
            elif self._remote and self._remote.takes(attempt):
                value, error = None, await self._remote.run(attempt)
            else:
                value, error = await call_handler(attempt)
            if attempt.flow:
                attempt.flow.handler_ended(error)
            if attempt.has_side_work:
                await _finish_side_work(attempt)
            if attempt.flow:
                phase.enter(Stage.FINISHING)
                await attempt.flow.close(has_failed=error is not None)
            if phase.is_over:
                return
            phase.enter(Stage.ENDED)
            duration = time.perf_counter() - started
            if error is not None and await _came_of_the_stop(attempt, error):
                attempt.leave_out(
                    {**{row.id: Released() for row in attempt.rows}, **attempt.results}
                )
            outcomes = outcomes_of(attempt, value, error)
            if attempt.errors and self._hooks:
                await self._hooks.report(attempt.errors)
        except GeneratorExit:
            raise
        except BaseException as fault:  # a job with no outcome would stay `running` for ever
            phase.enter(Stage.ENDED)
            if phase.stage is Stage.ENDED:
                outcomes = [fallback_outcome(fault)] * len(attempt.claimed)
                on_end(attempt, outcomes, time.perf_counter() - started)
            if isinstance(fault, KeyboardInterrupt):
                raise
        else:
            on_end(attempt, outcomes, duration)
            current_attempt.set(None)
        finally:
            attempt.close()


def _may_be_in_doubt(attempt: Attempt) -> bool:
    for row in attempt.rows:  # a generator would cost every job four times as much
        if row.by_name or (row.unique_rule and (row.headers or is_unconfirmed(row))):
            return True
        if row.group_key and row.headers:
            return True
    return False


async def _confirm(attempt: Attempt) -> bool:
    """Whether the jobs are as their task would have made them. If not, they now have outcomes."""
    services, scope = attempt.services, attempt.services.registry.scope.names
    claims = [by_name.Claim(row, attempt.definition, scope) for row in attempt.rows]
    if not (claims := [claim for claim in claims if claim.is_in_doubt]):
        return True
    outcome: Outcome = Released()
    try:
        with attempt.timeout_paused():
            asked = [services.writer.submit(_CONFIRM, claim) for claim in claims]
            may_run = all(await asyncio.gather(*asked))
    except DatabaseError as error:
        logger.warning("job %d could not be checked for duplicates: %s", claims[0].job.id, error)
        may_run, outcome = False, Snoozed(SECOND)
    if not may_run:
        attempt.leave_out({row.id: outcome for row in attempt.rows})
    for claim in claims:  # or a child process would ask again
        claim.job.unique_rule = confirmed(claim.job).unique_rule
    return may_run


async def call_handler(attempt: Attempt) -> tuple[Any, BaseException | None]:
    """Gives what it returned, and what it raised."""
    if attempt.phase.stopped:
        return None, None
    if attempt.rows[0].undo_of and policy_of(attempt.rows[0]).recalls:
        return None, await _recall_undo(attempt)
    if not (arguments := _arguments(attempt)):
        if attempt.may_have_history:
            await _keep_if_started(attempt)
        return None, None
    caller: Caller = call_in_thread if attempt.definition.in_thread else call_in_task
    if attempt.definition.signature.providers.provided:
        caller = call_with_providers
    attempt.phase.enter(Stage.IN_TASK)
    try:
        return await through_middleware(caller, attempt, *arguments), None
    except KeyboardInterrupt:  # on the loop's thread, this is the host's Ctrl-C
        raise
    except BaseException as error:
        if not (on_event_loop() and asyncio.current_task() is attempt.phase.task):
            raise  # the loop has gone, and the garbage collector is closing this coroutine
        # A library can make steps in a handler that has no context.
        unwinds = not isinstance(error, Exception) and was_suspended(attempt)
        return None, None if continues(attempt, error) or unwinds else error


async def _recall_undo(attempt: Attempt) -> BaseException | None:
    attempt.phase.enter(Stage.IN_TASK)
    try:
        await attempt.services.make_context(attempt)._recall_undo()
    except (Exception, asyncio.CancelledError) as error:
        return error
    return None


def _arguments(attempt: Attempt) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
    """Jobs that are too late or do not decode are left out. None if that is all of them."""
    definition = attempt.definition
    decoded = []
    left_out: dict[int, Result] = {}
    for row in attempt.rows:
        if row.start_by is not None and was_claimed_too_late(row):
            left_out[row.id] = Cancelled()
            continue
        if row.deadline is not None and is_overdue(row, row.attempted_at or 0):
            left_out[row.id] = Discarded(missed_deadline(row))
            continue
        try:
            decoded.append(definition.signature.call_arguments(row.args))
        except Exception as error:
            left_out[row.id] = discard_for(error, "its arguments do not decode")
    if left_out:
        attempt.leave_out(left_out)
    if not decoded:
        return None
    return ([[item for (item,), _ in decoded]], {}) if definition.batch_size else decoded[0]


async def _keep_if_started(attempt: Attempt) -> None:
    """A flow whose arguments a deploy has made unreadable waits for code that can read them."""
    ((id, result),) = attempt.results.items()
    replay = attempt.services.make_context(attempt)._replay
    if isinstance(result, Exception) and (diverged := await replay.refuse_arguments(str(result))):
        attempt.leave_out({id: diverged})


async def _came_of_the_stop(attempt: Attempt, error: BaseException) -> bool:
    """A deploy may signal every process, so those that a handler has started end before it."""
    if attempt.phase.stopped or not is_end_of_a_process(error):
        return False
    if not attempt.services.is_stopping():
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(_SIGNAL_LAG)
    return attempt.services.is_stopping()


async def _finish_side_work(attempt: Attempt) -> None:
    phase, side_work = attempt.phase, attempt.side_work
    phase.enter(Stage.FINISHING)
    if phase.stopped:
        side_work.cancel_steps()
    while side_work.under_way and not phase.is_over:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(side_work.under_way)


HOOK_PATIENCE = 1.0
"""An outcome waits this long for the hooks. After that they go on beside it."""
HOOK_TIMEOUT = 30.0
"""A call of a hook is cancelled after this long."""


class ErrorHooks:
    """The `on_error` middleware."""

    def __init__(self, hooks: Sequence[Callable[..., Any]]) -> None:
        self.under_way: set[asyncio.Task[None]] = set()
        self._hooks = hooks
        self._closed = False

    async def report(self, errors: Sequence[tuple[Row, BaseException]]) -> None:
        if not self._hooks:
            return
        task = start_task(self._call_all(errors))
        self.under_way.add(task)
        task.add_done_callback(self.under_way.discard)
        with contextlib.suppress(asyncio.CancelledError):  # a handler can cancel its own task
            await asyncio.wait([task], timeout=HOOK_PATIENCE)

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
                async with asyncio.timeout(HOOK_TIMEOUT):
                    await reporting
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:
            logger.exception("%r failed, or did not end in time, for job %d", hook, row.id)
