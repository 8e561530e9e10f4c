"""One call of a handler: its jobs, where it is in its life, and what it has under way."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial
from typing import Any, Protocol, TypeAlias, TypeVar

from msgspec import Struct

from queue_runtime.arguments.payloads import check_size
from queue_runtime.client.registry import Registry
from queue_runtime.model.definition import Definition
from queue_runtime.model.job import Job, job_of
from queue_runtime.model.outcomes import Continued, Notes, Outcome, Succeeded
from queue_runtime.model.row import Row, deadline_of
from queue_runtime.model.unique import rule_of
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import Writer
from queue_runtime.sync.threads import ThreadResult, start_thread
from queue_runtime.values import SECOND

T = TypeVar("T")

Result: TypeAlias = Outcome | BaseException
"""What has become of a job: its outcome, or the error from which the outcome follows."""


class Stop(Enum):
    """Why a handler is told to stop."""

    TIMEOUT = "it timed out"
    CANCEL = "its job was cancelled"
    DEADLINE = "its job's deadline has passed"
    SHUTDOWN = "the worker is stopping"
    LOST = "the worker lost its claim"

    @property
    def ends_the_job(self) -> bool:
        """If so, no later run could finish a step that this one interrupts."""
        return self in (Stop.CANCEL, Stop.DEADLINE)


class Stage(Enum):
    STARTING = auto()
    IN_TASK = auto()
    IN_THREAD = auto()
    FINISHING = auto()
    """The handler has returned, but a step or a thread that it started has not."""
    ENDED = auto()
    ABANDONED = auto()
    """The worker has left, and will report no outcome."""


class Phase:
    stage = Stage.STARTING
    stopped: Stop | None = None
    interrupted = False
    """Whether the handler has been told of the stop. A thread that never asks has not."""
    is_over = False
    _stopped_in: Stage | None = None

    def __init__(self, task: asyncio.Task[None]) -> None:
        self.task = task

    @property
    def is_overrunning(self) -> bool:
        """Whether a thread has passed its timeout without being told. How it ends then stands."""
        is_untold = self._stopped_in is Stage.IN_THREAD and not self.interrupted
        return self.stopped is Stop.TIMEOUT and is_untold

    @property
    def has_timed_out(self) -> bool:
        return self.stopped is Stop.TIMEOUT and not self.is_overrunning

    def enter(self, stage: Stage) -> None:
        if not self.is_over:
            self.stage = stage
            self.is_over = stage is _ENDED or stage is _ABANDONED

    def stop(self, reason: Stop) -> bool:
        """Only the first call counts, so that a cancelled handler's `finally` blocks can await."""
        is_graver = reason is Stop.LOST and self.is_overrunning  # what it does no longer stands
        if self.is_over or (self.stopped and not is_graver):
            return False
        self.stopped, self._stopped_in = reason, self.stage
        if self.stage is Stage.IN_TASK:
            self.task.cancel()
        self.interrupted = self.stage in (Stage.STARTING, Stage.IN_TASK)
        return True

    def should_stop(self) -> bool:
        """For the handler to ask. Once it has been told so, what it returns no longer counts."""
        self.interrupted |= self.stopped is not None
        return self.interrupted


_ENDED, _ABANDONED = Stage.ENDED, Stage.ABANDONED


class SideWork:
    def __init__(self) -> None:
        self.shielded: set[asyncio.Future[Any]] = set()
        """What cancelling cannot or must not end: threads, and the storing of a step."""
        self._steps: dict[asyncio.Future[None], asyncio.Task[Any]] = {}
        self.protected: set[asyncio.Future[Any]] = set()
        """The tasks of steps that have an undo. A cancel lets those end; a timeout does not."""

    @property
    def under_way(self) -> set[asyncio.Future[Any]]:
        return self.shielded.union(self._steps)

    async def shield(self, work: asyncio.Future[Any]) -> Any:
        """The work's result. If the caller is cancelled, the work goes on."""
        await self.keep(work)
        return work.result()

    def keep(self, work: asyncio.Future[Any]) -> asyncio.Future[None]:
        """Gives a future that is done when the work is, which costs less than a shield."""
        ended: asyncio.Future[None] = work.get_loop().create_future()

        def end(work: asyncio.Future[Any]) -> None:
            self.shielded.discard(work)
            if not work.cancelled():
                work.exception()  # or asyncio would log one that nobody is left to hear of
            if not ended.done():
                ended.set_result(None)

        self.shielded.add(work)
        work.add_done_callback(end)
        return ended

    def add_step(self, task: asyncio.Task[Any]) -> asyncio.Future[None]:
        """Gives what `end_step` takes."""
        ended: asyncio.Future[None] = task.get_loop().create_future()
        self._steps[ended] = task
        return ended

    def end_step(self, ended: asyncio.Future[None]) -> None:
        del self._steps[ended]
        ended.set_result(None)

    def cancel_steps(self) -> None:
        for task in self._steps.values():
            if not (task.cancelling() or task in self.protected):
                task.cancel()

    def protect(self, task: asyncio.Future[Any]) -> None:
        self.protected.add(task)
        task.add_done_callback(self.protected.discard)

    def cancel_protected(self) -> None:
        while self.protected:
            self.protected.pop().cancel()


NO_RESULT = Succeeded()

current_attempt: ContextVar["Attempt | None"] = ContextVar("queue_runtime_attempt", default=None)


class StepTry(Struct, eq=False):
    """One call of a step's function."""

    attempt: "Attempt"
    step: str
    started: float
    has_transaction: bool
    is_running: bool = True
    is_replaced: bool = False
    """Whether a later try has begun."""


current_try: ContextVar[StepTry | None] = ContextVar("queue_runtime_try", default=None)


def current_job() -> Job | None:
    """The job that this code runs for, in a handler's own threads and tasks too."""
    attempt = current_attempt.get()
    return attempt.jobs[0] if attempt else None


@dataclass(frozen=True)
class Services:
    """What a worker gives each attempt. `store` has the application's connections."""

    registry: Registry
    store: Store
    writer: Writer
    reads: Writer
    deps: Any
    installation: str
    """The name that sets this queue apart from all others."""
    make_context: Callable[["Attempt"], Any]
    notes_changed: Callable[[], None]
    store_notes: Callable[["Attempt"], Awaitable[None]]
    is_stopping: Callable[[], bool]
    """Whether this process has been asked to stop."""
    on_stop: Callable[["Attempt"], None] = lambda _: None
    on_end: Callable[["Attempt"], None] = lambda _: None
    """It hears only of an attempt that was told to stop, or that has logged."""
    keep_log: Callable[["Attempt", logging.LogRecord], None] | None = None
    shard: str | None = None
    start_thread: Callable[[Callable[[], Any], str], asyncio.Future[ThreadResult]] = start_thread
    """In a child process, this gives the main thread if that is free."""


class Flow(Protocol):
    """The replay of a handler that has steps, sleeps or waits."""

    @property
    def is_replaying(self) -> bool: ...

    def running_steps(self) -> dict[str, tuple[float, float]]:
        """By name: how many seconds into the attempt each began, and how long it has run."""

    def handler_ended(self, error: BaseException | None) -> None:
        """Its providers and middleware have yet to unwind."""

    async def close(self, *, has_failed: bool) -> None:
        """All has unwound."""


class StepsElsewhere:
    """The steps that a child process is running, timed by the worker's monotonic clock."""

    def __init__(self, started: float) -> None:
        self._started = started
        self._began: dict[str, float] = {}

    def note(self, name: str, *, begins: bool) -> None:
        if begins:
            self._began[name] = time.monotonic()
        else:
            self._began.pop(name, None)

    def running_steps(self) -> dict[str, tuple[float, float]]:
        now = time.monotonic()
        return {name: (at - self._started, now - at) for name, at in self._began.items()}


class Attempt:
    """`claimed` has all of its jobs, and `rows` those that reach the handler."""

    phase: Phase
    # Most attempts set none of these, so they are defaults and not work for `__init__`.
    decided: Result | None = None
    """How the attempt ends, whatever its handler goes on to do."""
    results: Mapping[int, Result] = {}
    """By id, those of the jobs that no handler runs in this process."""
    errors: Sequence[tuple[Row, BaseException]] = ()
    """For the `on_error` hooks."""
    not_before: float | None = None
    """On the monotonic clock, when its rate limits let it start, if that is after its claim."""
    waits_for_process = False
    """Its timeout then counts from when it has one, and not from its claim."""
    handler_task: asyncio.Task[Any] | None = None
    """Where the handler runs, if that is on this event loop."""
    flow: Flow | None = None
    steps_elsewhere: StepsElsewhere | None = None
    continued: Continued | None = None
    """What stands for the handler's result, if it raised `Continue`."""
    failed_step: str | None = None
    """The call whose error ended the attempt, or in which it timed out."""
    futile_retry: str | None = None
    """Why no retry could help with the handler's error."""
    must_roll_back = False
    """Whether providers must not commit when the job suspends, since a step's try has failed."""
    provided: Sequence[object] = ()
    """What `Depends` gave the handler, and its providers."""
    completed_itself = False
    entry: tuple[str, str, int | None] | None = None
    """As in `Succeeded`."""
    lines_logged = 0
    notes: Notes | None = None
    stored_notes: Notes | None = None
    _side_work: SideWork | None = None
    _timer: asyncio.TimerHandle | None = None
    _deadline: asyncio.TimerHandle | None = None
    _pauses: Sequence[list[float]] = ()
    """When each began, and when it ended if it has."""

    def __init__(self, rows: list[Row], definition: Definition, services: Services) -> None:
        self.rows = self.claimed = rows
        self.definition = definition
        self.services = services

    @cached_property
    def jobs(self) -> list[Job]:
        return [job_of(row) for row in self.rows]

    @property
    def timeout(self) -> float | None:
        return self.definition.timeout_for(self.claimed)

    @property
    def thread_name(self) -> str:
        return f"job-{self.claimed[0].id}"

    @property
    def is_exclusive(self) -> bool:
        """Whether a group, a limit or a debounce forbids its overlapping with other jobs."""
        return any(row.group_key or row.slots or rule_of(row).replace for row in self.claimed)

    @property
    def may_have_history(self) -> bool:
        task = self.definition
        return task.context and not task.batch_size and self.rows[0].token > 1

    @property
    def may_have_kept_signals(self) -> bool:
        task, job = self.definition, self.rows[0]
        return task.context and not (task.batch_size or job.generation) and bool(job.unique_key)

    @property
    def is_being_cancelled(self) -> bool:
        """A deadline is a cancel, as far as the handler can tell."""
        return self.phase.stopped is not None and self.phase.stopped.ends_the_job

    @property
    def has_protected_steps(self) -> bool:
        return self._side_work is not None and bool(self._side_work.protected)

    async def protect_step(self) -> None:
        """A step that has an undo is about to begin. In a child process, the worker must know."""

    def protected_step_ended(self) -> None:
        pass

    def note_step(self, name: str, *, begins: bool) -> None:
        """A step's function begins, or has ended. From a child process, the worker must know."""
        if self.steps_elsewhere:
            self.steps_elsewhere.note(name, begins=begins)

    def count_afresh(self) -> None:
        """This is now the job's first attempt. `jobs` stays as it was."""
        _ = self.jobs
        self.rows[0].attempt = 1

    @property
    def unstored_notes(self) -> Notes | None:
        return None if self.notes is self.stored_notes else self.notes

    @property
    def side_work(self) -> SideWork:
        self._side_work = self._side_work or SideWork()
        return self._side_work

    @property
    def has_side_work(self) -> bool:
        return self._side_work is not None and bool(self._side_work.under_way)

    def leave_out(self, results: Mapping[int, Result]) -> None:
        """These jobs will not reach a handler in this process, and have these results instead."""
        self.results = results
        self.rows = [row for row in self.rows if row.id not in results] or self.rows
        vars(self).pop("jobs", None)

    def decide(self, result: Result) -> None:
        """End the attempt in this way, whatever the handler goes on to do. The first stands."""
        if self.decided is None:
            self.decided = result

    def start_timeout(self) -> None:
        if timeout := self.timeout:
            self._timer = self.phase.task.get_loop().call_later(timeout, self._time_out, 0.0)
        first = self.claimed[0]
        if (first.policy or first.deadline) and (deadline := self.deadline):
            left = (deadline - (first.attempted_at or 0)) / SECOND
            self._deadline = self.phase.task.get_loop().call_later(left, self.stop, Stop.DEADLINE)

    @property
    def deadline(self) -> int | None:
        """A batch goes on while any of its jobs has time left."""
        deadlines = [deadline_of(row) or 0 for row in self.claimed]
        return max(deadlines) if all(deadlines) else None

    @contextmanager
    def timeout_paused(self) -> Iterator[None]:
        """From any thread: the time that this block takes is added to the timeout."""
        pause = [time.monotonic()]
        vars(self).setdefault("_pauses", []).append(pause)
        try:
            yield
        finally:
            pause.append(time.monotonic())

    def _time_out(self, added: float) -> None:
        now = time.monotonic()
        paused = sum([*pause, now][1] - pause[0] for pause in self._pauses)
        if paused > added:
            loop = self.phase.task.get_loop()
            self._timer = loop.call_later(max(paused - added, 0.01), self._time_out, paused)
        else:
            self.stop(Stop.TIMEOUT)

    def close(self) -> None:
        """Let go of all that refers back to the attempt, or it would wait for a collection."""
        if self._timer:
            self._timer.cancel()
        if self._deadline:
            self._deadline.cancel()
        self.flow, self.errors = None, ()

    def stop(self, reason: Stop) -> None:
        if self.phase.stop(reason):
            if self.phase.stage is Stage.FINISHING:
                self.side_work.cancel_steps()
            self.services.on_stop(self)
        may_interrupt = self.phase.interrupted or self.phase.stage is Stage.FINISHING
        if self._side_work and may_interrupt and not reason.ends_the_job:
            self._side_work.cancel_protected()

    def abandon(self) -> None:
        waits_for_others = self.has_side_work
        self.phase.enter(Stage.ABANDONED)
        if waits_for_others:
            self.phase.task.cancel()

    def start_thread(self, fn: Callable[[], Any]) -> asyncio.Future[ThreadResult]:
        """Every piece of the application's sync code runs by way of this."""
        if hooks := self.services.registry.in_thread:
            fn = partial(within, hooks, fn)
        # The providers' thread lasts as long as the handler. An async one needs the main thread.
        is_beside = self.definition.signature.providers.provided and not self.definition.in_thread
        start = start_thread if is_beside else self.services.start_thread
        return start(fn, self.thread_name)

    def succeeded(self, result: Any) -> Succeeded:
        if result is None:
            return NO_RESULT
        codec = self.definition.signature.result
        limit = self.services.registry.max_payload
        return Succeeded(check_size(codec.encode(result), limit, codec.what))


def within(hooks: Iterable[Callable[[], AbstractContextManager[Any]]], call: Callable[[], T]) -> T:
    """Make the call inside the context manager that each hook gives."""
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook())
        return call()
