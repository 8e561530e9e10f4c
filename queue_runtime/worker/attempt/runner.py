"""Running an attempt, from its stored arguments to an outcome for each of its jobs."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from queue_runtime.model.outcomes import Cancelled, Outcome
from queue_runtime.model.policy import was_claimed_too_late
from queue_runtime.model.row import Row
from queue_runtime.worker.attempt.attempt import NO_RESULT, Attempt, Stage, current_attempt
from queue_runtime.worker.attempt.depends import ProvidingExecutor
from queue_runtime.worker.attempt.executors import Executor, ThreadExecutor
from queue_runtime.worker.attempt.outcomes import discard_for, outcomes_of, unjudged
from queue_runtime.worker.attempt.results import Decided, Ending, Fates, Raised, Returned

_NOTHING = Returned()


class Hooks(Protocol):
    async def report(self, errors: Sequence[tuple[Row, BaseException]]) -> None: ...


class RemoteExecutor(Protocol):
    """Runs the some attempts in another process, which judges them if it survives."""

    is_used: bool

    def takes(self, attempt: Attempt) -> bool: ...

    async def run(self, attempt: Attempt) -> Ending | Fates: ...


class Runner:
    """`on_end` hears once of each attempt that is not abandoned: its outcomes and its seconds."""

    def __init__(
        self,
        hooks: Hooks,
        on_end: Callable[[Attempt, Sequence[Outcome], float], None],
        remote: RemoteExecutor | None = None,
    ) -> None:
        self._hooks = hooks
        self._on_end = on_end
        self._remote = remote if remote and remote.is_used else None
        self._in_task = Executor()
        self._in_thread = ThreadExecutor()
        self._providing = ProvidingExecutor()

    def _executor_for(self, attempt: Attempt) -> Executor:
        if attempt.definition.signature.providers.provided:
            return self._providing
        return self._in_thread if attempt.definition.in_thread else self._in_task

    async def run(self, attempt: Attempt) -> None:
        current_attempt.set(attempt)
        phase, started = attempt.phase, time.perf_counter()
        left_out: dict[int, Ending] = {}
        try:
            ending: Ending = _NOTHING
            fates = None
            if self._remote and self._remote.takes(attempt):
                answer = await self._remote.run(attempt)
                if isinstance(answer, Fates):
                    fates = answer
                else:
                    ending = answer
            elif not phase.stopped and (arguments := _arguments(attempt, left_out)):
                phase.enter(Stage.IN_TASK)
                ending = await self._executor_for(attempt).run(attempt, *arguments)
            if attempt.on_handler_end:
                phase.enter(Stage.FINISHING)
                await attempt.on_handler_end(ending)
            if attempt.has_side_work:
                await _finish_side_work(attempt)
            if phase.is_over:
                return
            phase.enter(Stage.ENDED)
            duration = time.perf_counter() - started
            is_plain = type(ending) is Returned and ending.value is None
            if is_plain and not (phase.stopped or attempt.verdict or left_out or fates):
                outcomes: Sequence[Outcome] = [NO_RESULT] * len(attempt.claimed)
            else:
                outcomes, errors = fates or outcomes_of(attempt, ending, left_out)
                await self._hooks.report(errors)
        except GeneratorExit:
            raise
        except BaseException as error:  # a job with no outcome would stay `running` for ever
            phase.enter(Stage.ENDED)
            if phase.stage is Stage.ENDED:
                outcomes = [unjudged(error)] * len(attempt.claimed)
                self._on_end(attempt, outcomes, time.perf_counter() - started)
            if isinstance(error, KeyboardInterrupt):
                raise
        else:
            self._on_end(attempt, outcomes, duration)
            # Both refer back to the attempt, which would stay in memory until a collection.
            current_attempt.set(None)
            attempt.on_handler_end = None


def _arguments(
    attempt: Attempt, left_out: dict[int, Ending]
) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
    """Jobs that have expired or do not decode get their ending here. None if that is all."""
    definition = attempt.definition
    decoded = []
    for row in attempt.rows:
        if row.start_by is not None and was_claimed_too_late(row):
            left_out[row.id] = Decided(Cancelled())
            continue
        try:
            decoded.append(definition.signature.call_arguments(row.args))
        except Exception as error:
            left_out[row.id] = Raised(discard_for(error, "its arguments do not decode"))
    if left_out:
        attempt.leave_out(set(left_out))
    if not decoded:
        return None
    return ([[item for (item,), _ in decoded]], {}) if definition.batch_size else decoded[0]


async def _finish_side_work(attempt: Attempt) -> None:
    phase, side_work = attempt.phase, attempt.side_work
    phase.enter(Stage.FINISHING)
    if phase.stopped:
        side_work.cancel_steps()
    while side_work.under_way and not phase.is_over:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.wait(side_work.under_way)
