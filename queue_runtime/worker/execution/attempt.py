"""One call of a handler, from its arguments to its jobs' outcomes."""

import asyncio
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, partial
from typing import Any

from queue_runtime.client.engine import Engine
from queue_runtime.client.threads import start_thread
from queue_runtime.errors import QueueError
from queue_runtime.model.definition import Definition
from queue_runtime.model.job import Job, job_of
from queue_runtime.model.outcomes import (
    Cancelled,
    Discarded,
    Failed,
    Notes,
    Outcome,
    Released,
    Settlement,
    Succeeded,
    Suspended,
)
from queue_runtime.model.payloads import check_size
from queue_runtime.model.row import Row
from queue_runtime.model.unique import rule_of
from queue_runtime.model.verdicts import Discard
from queue_runtime.storage.store import Store
from queue_runtime.worker.execution.failures import outcome_of
from queue_runtime.worker.execution.side_work import SideWork

logger = logging.getLogger("queue_runtime")

_NO_RESULT = Succeeded()
_current: ContextVar["Attempt | None"] = ContextVar("queue_runtime_attempt", default=None)


def current_job() -> Job | None:
    """The job that this code runs for, in a handler's own threads and tasks too."""
    attempt = _current.get()
    return attempt.jobs[0] if attempt else None


class Stop(Enum):
    """Why a handler was interrupted."""

    TIMEOUT = "it timed out"
    CANCEL = "its job was cancelled"
    SHUTDOWN = "the worker is stopping"
    LOST = "the worker lost its claim"


@dataclass(frozen=True)
class Surroundings:
    """What a worker gives each attempt. `store` has the application's connections."""

    engine: Engine
    store: Store
    deps: Any
    make_context: Callable[["Attempt"], Any]
    notes_changed: Callable[[], None]


class Attempt:
    # Most attempts set none of these, so they are defaults and not work for `__init__`.
    stopped: Stop | None = None
    interrupted = False
    """Whether the handler was told to stop. A thread that never asks is not."""
    abandoned = False
    completed_itself = False
    notes: Notes | None = None
    stored_notes: Notes | None = None
    verdict: Suspended | BaseException | None = None
    """Set by the context, and stands whatever the handler then does."""
    timer: asyncio.TimerHandle | None = None
    task: asyncio.Task[None] | None = None
    in_handler = False
    finished = False
    keeps_slot = False
    refusals = 0
    duration = 0.0
    settlements: Sequence[Settlement] = ()
    _side_work: SideWork | None = None
    _jobs: list[Job] | None = None

    def __init__(
        self,
        rows: list[Row],
        definition: Definition,
        surroundings: Surroundings,
        on_finish: Callable[["Attempt"], None],
    ) -> None:
        self.rows = self.claimed = rows
        self.definition = definition
        self.surroundings = surroundings
        self._on_finish = on_finish

    @property
    def jobs(self) -> list[Job]:
        self._jobs = self._jobs or [job_of(row) for row in self.rows]
        return self._jobs

    @property
    def is_exclusive(self) -> bool:
        """Whether a group, a limit or a debounce forbids its overlapping with other jobs."""
        return any(row.group_key or row.slots or rule_of(row).replace for row in self.rows)

    @property
    def unstored_notes(self) -> Notes | None:
        return None if self.notes is self.stored_notes else self.notes

    @cached_property
    def storing_notes(self) -> asyncio.Lock:
        """Of two writes at once, one could skip the job as locked, or the older could land last."""
        return asyncio.Lock()

    @property
    def side_work(self) -> SideWork:
        self._side_work = self._side_work or SideWork()
        return self._side_work

    def stop(self, reason: Stop) -> None:
        """A handler is cancelled once, so that its `finally` blocks can await."""
        if self.stopped or self.finished:
            return
        self.stopped = reason
        if self.in_handler and self.task and not self.definition.in_thread:
            self.interrupted = True
            self.task.cancel()
        elif not self.in_handler and self._side_work:
            self._side_work.cancel_steps()

    def abandon(self) -> None:
        """The worker is leaving, and will report no outcome for this attempt."""
        self.abandoned = True
        if self.task and self._side_work and self._side_work.under_way:
            self.task.cancel()

    def stepping(self) -> AbstractContextManager[None]:
        """A step in a task of its own can outlive the handler, as when one beside it raises."""
        task = asyncio.current_task()
        return nullcontext() if task is None or task is self.task else self.side_work.step_in(task)

    async def in_thread(self, fn: Callable[[], Any]) -> Any:
        result, error = await self.side_work.hold(start_thread(fn, f"job-{self.rows[0].id}"))
        if isinstance(error, KeyboardInterrupt | GeneratorExit):  # not meant for the event loop
            raise RuntimeError(f"the thread raised {type(error).__name__}") from error
        if error is not None:
            raise error
        return await result if inspect.isawaitable(result) else result

    def settle_as(self, outcome: Outcome) -> None:
        self.settlements = [Settlement(row, outcome, self.definition.keep) for row in self.rows]

    async def run(self) -> None:
        _current.set(self)
        started = time.perf_counter()
        rows, ending = self.rows, None
        endings: dict[int, Any] = {}
        try:
            if not self.stopped:
                args, kwargs = self._arguments(endings)
                self.in_handler = True
                ending = await self._call(args, kwargs) if self.rows else None
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:
            ending = _Raised(error)
        ran, self.in_handler = self.in_handler, False
        if side_work := self._side_work:
            if self.stopped:
                side_work.cancel_steps()
            while side_work.under_way and not self.abandoned:
                await asyncio.wait(side_work.under_way)
        if self.abandoned:
            return
        self.finished = True
        self.duration = time.perf_counter() - started
        if ending is None and not (self.stopped or self.verdict or endings):
            outcomes: list[Outcome] = [_NO_RESULT] * len(rows)
        else:
            endings |= self._endings(ending, ran)
            outcomes = [await self._outcome(row, endings[row.id]) for row in rows]
        keep, notes = self.definition.keep, self.unstored_notes
        self.rows, self._jobs = rows, None
        self.settlements = [
            Settlement(row, outcome, keep, notes)
            for row, outcome in zip(rows, outcomes, strict=True)
        ]
        self._on_finish(self)

    def _arguments(self, endings: dict[int, Any]) -> tuple[Sequence[Any], Any]:
        """Jobs whose arguments do not decode get their ending here, and leave `rows`."""
        signature = self.definition.signature
        decoded = []
        for row in self.rows:
            try:
                decoded.append(signature.call_arguments(row.args))
            except Exception as error:
                endings[row.id] = _Raised(_discard(error, "its arguments do not decode"))
        if endings:
            self.rows = [row for row in self.rows if row.id not in endings]
        if self.definition.batch_size or not decoded:
            return [[item for (item,), _ in decoded]], {}
        return decoded[0]

    def _call(self, args: Sequence[Any], kwargs: Any) -> Any:
        definition, arounds = self.definition, self.surroundings.engine.around
        if not (definition.context or definition.in_thread or arounds):
            return definition.fn(*args, **kwargs)
        context = self.surroundings.make_context(self)
        call = partial(definition.fn, *([context] if definition.context else ()), *args, **kwargs)
        if definition.in_thread:
            call = partial(self.in_thread, call)
        for around in reversed(arounds):
            call = partial(around, context, _ignoring_arguments(call))
        return call()

    def _endings(self, ending: Any, ran: bool) -> dict[int, Any]:
        """For each job that reached the handler: a value, a `_Raised` or a `_Decided`."""
        if self.stopped is Stop.TIMEOUT:
            error = TimeoutError(f"the handler timed out after {self.definition.timeout:g} s")
            error.__cause__ = ending.error if isinstance(ending, _Raised) else None
            ending = _Raised(error)
        elif self.stopped and (self.interrupted or not ran):
            ending = _Decided(Cancelled() if self.stopped is Stop.CANCEL else Released())
        elif self.verdict:
            is_error = isinstance(self.verdict, BaseException)
            ending = _Raised(self.verdict) if is_error else _Decided(self.verdict)  # type: ignore[arg-type]
        elif self.definition.batch_size and not isinstance(ending, _Raised | None):
            if isinstance(ending, list | tuple) and len(ending) == len(self.rows):
                items = [_Raised(i) if isinstance(i, BaseException) else i for i in ending]
                return {row.id: item for row, item in zip(self.rows, items, strict=True)}
            wanted = (
                f"None, or a list with a result or an error for each of its {len(self.rows)} items"
            )
            ending = _Raised(QueueError(f"a batch handler must return {wanted}"))
        return {row.id: ending for row in self.rows}

    async def _outcome(self, row: Row, ending: Any) -> Outcome:
        if isinstance(ending, _Decided):
            return ending.outcome
        if isinstance(ending, _Raised):
            error = ending.error
        else:
            try:
                return self.succeeded(ending)
            except Exception as unstorable:
                error = _discard(unstorable, "the handler returned, but its result is unusable")
        outcome = outcome_of(error, row, self.definition.backoff)
        if isinstance(outcome, Failed | Discarded):
            await self._report(row, error)
        return outcome

    def succeeded(self, result: Any) -> Succeeded:
        if result is None:
            return _NO_RESULT
        codec = self.definition.signature.result
        limit = self.surroundings.engine.max_payload
        return Succeeded(check_size(codec.encode(result), limit, codec.what))

    async def _report(self, row: Row, error: BaseException) -> None:
        for on_error in self.surroundings.engine.on_error:
            try:
                if inspect.isawaitable(reporting := on_error(job_of(row), error)):
                    await reporting
            except (Exception, asyncio.CancelledError):
                logger.exception("%r failed", on_error)


@dataclass(slots=True)
class _Raised:
    error: BaseException


@dataclass(slots=True)
class _Decided:
    outcome: Outcome


def _discard(cause: Exception, what: str) -> Discard:
    discard = Discard(f"{what}: {cause}")
    discard.__cause__ = cause
    return discard


def _ignoring_arguments(call: Callable[[], Any]) -> Callable[..., Any]:
    """So that `call_next(ctx)`, a habit from web frameworks, works as well as `call_next()`."""
    return lambda *_: call()
