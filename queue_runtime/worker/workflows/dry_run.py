"""Replaying a flow without going on with it: to check a deploy, or to ask for an undo.

The handler is given its history, and is stopped once it has made every stored call. No step runs
and no wait ends. Its providers roll back, and so does whatever it writes through a runtime.
"""

import asyncio
import contextvars
import dataclasses
from collections.abc import Awaitable, Iterable
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple, Self, TypeVar

from msgspec.structs import replace

from queue_runtime.event_loop import start_task
from queue_runtime.model.call import Call
from queue_runtime.model.control_flow import Cancel, Retry, Snooze
from queue_runtime.model.definition import Definition
from queue_runtime.model.outcomes import Diverged, Released
from queue_runtime.model.row import Row
from queue_runtime.model.step_policy import StepPolicy
from queue_runtime.model.workflows.records import Record, StepState
from queue_runtime.storage.store import rolls_back
from queue_runtime.sync.threads import start_thread
from queue_runtime.values import Duration
from queue_runtime.worker.attempt.attempt import (
    Attempt,
    Phase,
    Services,
    Stage,
    Stop,
    current_attempt,
)
from queue_runtime.worker.attempt.executor import call_handler
from queue_runtime.worker.attempt.outcomes import cause_of, describe
from queue_runtime.worker.workflows.calls import OpenCall
from queue_runtime.worker.workflows.children import Child
from queue_runtime.worker.workflows.replay import Replay, Work
from queue_runtime.worker.workflows.rounds import Round
from queue_runtime.worker.workflows.step_function import Function
from queue_runtime.worker.workflows.waits import Parked

T = TypeVar("T")

PATIENCE = 30.0
"""Seconds for a handler to get through its history, unless its own timeout is shorter."""
_UNWIND = 1.0


class ReplayProblem(StrEnum):
    """What would go wrong with a flow."""

    DIVERGES = "diverges"
    FAILS = "fails"
    LATE = "late"
    GONE = "gone"


class DryRunResult(NamedTuple):
    """`message` names no job, so that flows with the same trouble have the same one."""

    problem: ReplayProblem | None
    message: str
    misses_its_wait: bool = False
    """Whether the handler did not come to a call that the job is waiting in."""


class DryRun(Replay):
    late: tuple[Record, Record] | None = None
    """A new call, and the furthest stored one that the handler had yet to make."""

    @classmethod
    def of(cls, flow: Row, task: Definition, services: Services) -> Self:
        row = replace(flow, token=flow.token + 1, attempt=max(flow.attempt, 1))
        row.start_by = row.deadline = None
        attempt = Attempt([row], task, _muted(services))
        attempt.must_roll_back = True
        return cls(attempt, asyncio.get_running_loop().time())

    async def load(self) -> None:
        self.emitter.outbox.is_closed = True
        await super().load()

    async def emit(self, value: object, stream: str) -> None:
        pass

    async def step(self, name: str, function: Function, policy: StepPolicy) -> Any:
        return await self._unless_last(super().step(name, function, policy))

    async def sleep(self, name: str, duration: Duration | None, until: datetime | None) -> None:
        return await self._unless_last(super().sleep(name, duration, until))

    async def wait(self, *args: Any) -> Any:
        return await self._unless_last(super().wait(*args))

    async def gather(self, name: str, calls: Iterable[Call[Any]]) -> list[Child[Any]]:
        return await self._unless_last(super().gather(name, calls))

    async def run(self, name: str, call: Call[Any], policy: StepPolicy) -> Any:
        return await self._unless_last(super().run(name, call, policy))

    async def _unless_last(self, call: Awaitable[T]) -> T:
        """What follows the last stored call has never run, and may do anything."""
        try:
            result = await call
        except Exception as error:
            if any(error is failure for failure, _ in self._calls.failures):
                self._stop_if_through()
            raise
        self._stop_if_through()
        return result

    def _stop_if_through(self) -> None:
        history = self._calls.history
        if history.next is None and not history.still_ahead:
            raise self._calls.end(Released())

    async def _call(self, wanted: Record, work: Work, round: Round | None = None) -> Record:
        return await super()._call(wanted, self._hold, round)

    async def _hold(self, call: OpenCall) -> None:
        if not (call.record.position or self.late) and (ahead := self._calls.history.still_ahead):
            self.late = call.record, ahead[-1]
        self._stop_if_through()
        await self._schedule().park(Parked(call, must_suspend=True))

    async def close(self, *, has_failed: bool) -> None:
        await self._stop_calls()

    def result(self, error: BaseException | None) -> DryRunResult:
        attempt = self._attempt
        ending = next(iter(attempt.results.values()), attempt.decided or error)
        if isinstance(ending, Diverged):
            return DryRunResult(ReplayProblem.DIVERGES, f"would diverge: {ending.mismatch}")
        if attempt.phase.stopped:
            return DryRunResult(ReplayProblem.FAILS, "would fail: its replay took too long")
        is_chosen = isinstance(ending, BaseException) and isinstance(
            cause_of(ending), Snooze | Retry | Cancel
        )
        if isinstance(ending, BaseException) and not is_chosen:
            return DryRunResult(ReplayProblem.FAILS, f"would fail: {describe(cause_of(ending))}")
        ahead = self._calls.history.still_ahead
        gone = next((r for r in ahead if r.state == StepState.WAITING), None)
        if self.late:
            new, furthest = self.late
            message = (
                f"would make the new {new.kind} {new.name!r} late: it has already got as far as"
                f" {furthest.name!r}"
            )
            if gone:
                message += f", and waits in {gone.name!r} even if that call is gone"
            return DryRunResult(ReplayProblem.LATE, message, bool(gone))
        if gone and not is_chosen:
            message = f"waits in the {gone.kind} {gone.name!r}, a call that is gone"
            return DryRunResult(ReplayProblem.GONE, message, True)
        return DryRunResult(None, "replays as it was stored")


async def check(flow: Row, task: Definition, services: Services) -> DryRunResult:
    """For a job that has stored calls."""
    replay = DryRun.of(flow, task, services)
    return replay.result(await play(replay))


async def play(replay: DryRun, patience: float | None = PATIENCE) -> BaseException | None:
    """Gives what the handler raised."""
    attempt = replay._attempt

    async def run() -> BaseException | None:
        current_attempt.set(attempt)
        rolls_back.set(True)
        _, error = await call_handler(attempt)
        replay.handler_ended(error)
        await replay.close(has_failed=error is not None)
        return error

    running = start_task(run(), context=contextvars.copy_context())
    attempt.phase = Phase(running)  # type: ignore[arg-type]
    try:
        await asyncio.wait(
            [running], timeout=min(filter(None, (attempt.timeout, patience)), default=None)
        )
    finally:
        if not running.done():
            attempt.stop(Stop.TIMEOUT)
            await asyncio.wait([running], timeout=_UNWIND)
        attempt.phase.enter(Stage.ENDED)
        attempt.close()
    return running.result() if running.done() and not running.cancelled() else None


async def store_nothing(attempt: Attempt) -> None:
    pass


def _muted(services: Services) -> Services:
    return dataclasses.replace(
        services,
        notes_changed=lambda: None,
        store_notes=store_nothing,
        on_stop=lambda _: None,
        keep_log=None,
        start_thread=start_thread,
    )
