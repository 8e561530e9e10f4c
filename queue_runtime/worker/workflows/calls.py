"""The calls that one run of a handler has open, and the places in history that they take.

A call enters, starts, finishes, is given to the handler, and leaves. For a handler that makes one
step at a time that is all there is. Any other needs a `Scheduler` to say when each may go on.
"""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from queue_runtime.errors import InvalidInput
from queue_runtime.model.outcomes import Diverged, Outcome
from queue_runtime.model.workflows.history import History
from queue_runtime.model.workflows.records import Record, Required, StepState
from queue_runtime.sync.calls import waiting_call
from queue_runtime.values import check_name
from queue_runtime.worker.attempt.attempt import Attempt, StepTry, current_attempt
from queue_runtime.worker.attempt.handler import Suspension
from queue_runtime.worker.workflows.branches import Branches, TaskTeam
from queue_runtime.worker.workflows.call_sites import call_site
from queue_runtime.worker.workflows.frames import Future
from queue_runtime.worker.workflows.journal import Journal
from queue_runtime.worker.workflows.timers import Timer
from queue_runtime.worker.workflows.transactions import Watch

_SURE = int(Required.YES)
_UNLESS_CANCELLED = int(Required.UNLESS_CANCELLED)


class OpenCall(Struct, eq=False):
    """A call that the handler has made, and has yet to be given the outcome of."""

    record: Record
    """As far as it has come."""
    task: asyncio.Task[Any]
    is_own: bool
    """Whether the handler made it itself, and not in a task of its own."""
    is_in_thread: bool
    cancels_before: int
    is_repeatable: bool
    """False if a replay may have to do something else first."""
    rests_on: str | None
    """A step that a replay will have to run first, if its transaction is rolled back."""
    is_in_a_block: bool = False
    timed_code: str | None = None
    """A digest of the functions that made it, if they use timeouts."""
    choice: Record | None = None
    """To be stored before it begins. See `Timeouts`."""
    is_new: bool = True
    """Whether it has yet to begin, in this run or any other."""
    is_joined: bool = False
    """Whether its record is in the application's transaction."""
    is_given_up: bool = False
    is_first_of_its_task: bool = False
    team: TaskTeam | None = None
    latest_try: StepTry | None = None
    future: asyncio.Future[None] | None = None
    """What it awaits while it is blocked."""

    @property
    def is_blocked(self) -> bool:
        return self.future is not None and not self.future.done()

    @property
    def is_being_cancelled(self) -> bool:
        return self.task.cancelling() > self.cancels_before

    def wake(self) -> None:
        if self.future and not self.future.done():
            self.future.set_result(None)


class Calls:
    history = History((), "")
    """Until one is loaded, it is this empty one, which nothing can change."""
    is_closed = False
    """Whether the handler has ended."""
    has_failed = False
    """Whether it ended with an error."""
    note_timeouts: Callable[[OpenCall | None], None] | None = None
    """Puts those that have fired in history. It is told of a call that is being given up."""
    _last_given = 0
    _next_failure: asyncio.Future[None] | None = None

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt
        self.loop = asyncio.get_running_loop()
        self.journal = Journal(attempt)
        self.open: set[OpenCall] = set()
        self.blocked: dict[asyncio.Future[None], OpenCall] = {}
        self.replaying: dict[str, OpenCall] = {}
        """Those of the blocked that wait for their places in history."""
        self.parked_with_lock: set[OpenCall] = set()
        """Those of the blocked that wait with SQLite's write lock in their branch's hands."""
        self.callers: set[asyncio.Task[Any]] = set()
        """The unfinished tasks, other than the handler's own, that have made calls."""
        self.branches_seen: dict[asyncio.Task[Any], tuple[Timer, ...]] = {}
        """The tasks that were found while history was given, with the timers around each."""
        self.failures: list[tuple[BaseException, str]] = []
        """What calls have raised, with their names."""
        self._names: set[str] = set()
        self._ungiven: OrderedDict[OpenCall, int] = OrderedDict()
        """The calls that have finished and have yet to be given, with their places in order."""
        self._branches_given: set[object] = set()
        """The tasks that have had a result since the handler's own task last made a call."""

    # A call's way

    def enter(self, record: Record) -> OpenCall:
        attempt, joined = self.attempt, self.journal.joined
        task, handler = asyncio.current_task(self.loop), attempt.handler_task
        assert task
        is_own = task is handler or task is attempt.phase.task or not (handler or self.is_closed)
        is_in_thread = waiting_call() is not None
        # The handler's other threads cannot be watched, so no replay is sure to reach their calls.
        is_repeatable = current_attempt.get() is attempt and not joined.are_in_several_branches
        call = OpenCall(
            record, task, is_own, is_in_thread, task.cancelling(), is_repeatable, joined.last
        )
        self.check_may_go_on(call)
        self.take_name(check_name(record.name, "a step's name"))
        if not is_in_thread:
            call.is_in_a_block, call.timed_code = call_site(3)
        if is_own and self._branches_given:
            self._branches_given.clear()
        self.open.add(call)
        return call

    def take_name(self, name: str) -> None:
        if name in self._names:
            raise InvalidInput(
                f"the name {name!r} is repeated in this job; each step, sleep, wait and"
                " gather needs its own. In a loop, put the count in the name"
            )
        self._names.add(name)

    def replayed(self, call: OpenCall) -> None:
        """Its stored record has had its place."""
        self.history.remove(call.record.name)
        if not call.is_own:
            self._branches_given.add(call.task)
        elif not self.callers:
            self.branches_seen.clear()

    def start(self, call: OpenCall) -> None:
        """The handler goes on to new work, so what was tentative is final."""
        if self.note_timeouts:
            self.note_timeouts(None)
        if self._ungiven:
            self._move_overtaken()
        if call.is_new and self.journal.tentative:
            self.journal.go_on()
        call.is_new = False

    def finish(self, call: OpenCall, record: Record) -> Record:
        """Give a call's outcome its place in history, before it is stored."""
        if not call.is_own:
            self._branches_given.add(call.task)
        required = _SURE if call.is_own or len(self._branches_given) == 1 else _UNLESS_CANCELLED
        record = self._place(call, record)
        record.required, record.rests_on = required if call.is_repeatable else 0, call.rests_on
        return record

    def give(self, call: OpenCall) -> None:
        """The handler is about to learn the call's outcome."""
        if self.note_timeouts:
            self.note_timeouts(None)
        record = call.record
        if record.inside:
            pass
        elif (sequence := record.sequence or 0) > self._last_given:
            self._last_given = sequence
        elif not call.is_joined:  # another has overtaken it while it was being stored
            record = self._move_to_the_end(call)
            self._last_given = record.sequence or 0
        self._ungiven.pop(call, None)
        if self._next_failure and record.state != StepState.COMPLETED:
            self.tell_of_failure()
        if record.state == StepState.CAUGHT:
            self.journal.tentative[record.name] = record
        elif record.state == StepState.FAILED:
            self.journal.note(record)

    def give_up(self, call: OpenCall) -> None:
        """The call was cancelled. That is history if the handler did it, and not the worker."""
        record = call.record
        if call.is_given_up or call.is_joined or record.inside or self.are_stopped:
            return
        call.is_given_up = True
        if self.note_timeouts:
            self.note_timeouts(call)
        was_history = record.name in self.history
        self.history.remove(record.name)
        if not (was_history and record.state == StepState.ABANDONED):
            call.record = self.journal.stamped(record.abandoned())
            self._last_given = call.record.sequence or 0
            self.journal.tentative[record.name] = call.record

    def interpose(self, hidden: Record) -> Record:
        """Give it the next place in history, ahead of the results that are still to be given."""
        record = self.journal.stamped(hidden)
        record.name = f"({record.kind} {record.sequence})"
        self._last_given = record.sequence or 0
        self._move_overtaken()
        return record

    def _move_overtaken(self) -> None:
        """Or after a crash they would be given first, and a replay could decide otherwise."""
        while self._ungiven and next(iter(self._ungiven.values())) < self._last_given:
            call, _ = self._ungiven.popitem(last=False)
            is_settled = call.is_joined or call.is_given_up or call not in self.open
            if call.record.is_history and not is_settled:
                self._move_to_the_end(call)

    def _move_to_the_end(self, call: OpenCall) -> Record:
        record = self._place(call, call.record)
        record.required = record.required and _UNLESS_CANCELLED
        if record.state not in (StepState.CAUGHT, StepState.FAILED):  # which wait to be given
            self.journal.note(record)
        return record

    def _place(self, call: OpenCall, record: Record) -> Record:
        call.record = record = self.journal.stamped(record)
        self._ungiven.pop(call, None)
        self._ungiven[call] = record.sequence or 0
        return record

    # What the handler is doing

    def next_failure(self) -> asyncio.Future[None]:
        """It is done when the handler is next given a failure, or itself fails."""
        self._next_failure = self._next_failure or self.loop.create_future()
        return self._next_failure

    def tell_of_failure(self) -> None:
        if self._next_failure:
            self._next_failure.set_result(None)
            self._next_failure = None

    async def holds_lock(self) -> bool:
        """Whether the handler has SQLite's write lock, so that nothing can be stored meanwhile."""
        joined = self.journal.joined
        if joined.last:
            await joined.find_uncommitted()
        return self.journal.has_one_writer and (
            bool(joined.uncommitted)
            or (len(self.open) == 1 and await Watch.holds_lock(self.attempt))
        )

    def look(self, arriving: OpenCall | None = None) -> Branches:
        """At what waits for the blocked calls, and for one that is about to block."""
        blocked = {arriving.task, *self.blocked} if arriving else self.blocked
        threads = sum(call.is_in_thread for call in self.blocked.values())
        teams: dict[TaskTeam, list[Future]] = {}
        for call in (*self.blocked.values(), arriving):
            if call and call.team:
                teams.setdefault(call.team, []).append(call.task)
        handler = self.attempt.handler_task
        return self._seen(Branches(handler, self.callers, blocked, threads, teams))

    def look_around(self) -> Branches:
        """At the timers around every open call."""
        handler, calling = self.attempt.handler_task, {call.task for call in self.open}
        return self._seen(Branches(handler, self.callers, (), 0, {}, calling))

    def _seen(self, branches: Branches) -> Branches:
        if self.history.next:
            self.branches_seen |= branches.tasks
        return branches

    # Ending the run

    @property
    def are_stopped(self) -> bool:
        """Whether it is the worker, or an outcome, that is ending the run."""
        return self.attempt.phase.interrupted or self.attempt.decided is not None

    def check_may_go_on(self, call: OpenCall, *, has_entered: bool = False) -> None:
        attempt = self.attempt
        decided, phase = attempt.decided, attempt.phase
        if decided is not None:  # the handler may have caught it, and must not go on
            if isinstance(decided, BaseException):
                raise decided
            raise Suspension if call.is_own else asyncio.CancelledError
        is_stopped = phase.interrupted and not attempt.is_being_cancelled
        is_left_behind = self.is_closed and not (call.is_own or has_entered or call.record.inside)
        if is_stopped or is_left_behind or phase.is_over:
            raise asyncio.CancelledError

    def diverge(self, mismatch: str) -> BaseException:
        """Stop the flow. Gives what the caller is to raise."""
        return self.end(Diverged(mismatch, self.journal.code))

    def end(self, outcome: Outcome) -> BaseException:
        self.stop(outcome)
        is_own = self.attempt.handler_task in (None, asyncio.current_task())
        return Suspension() if is_own else asyncio.CancelledError()

    def stop(self, result: Outcome | BaseException) -> None:
        """A handler that waits through other tasks is cancelled, not shown them as done."""
        self.attempt.decide(result)
        handler = self.attempt.handler_task
        is_told = handler in (None, asyncio.current_task()) or self.is_closed
        for future, call in self.blocked.items():
            if call.is_own and not future.done():
                future.set_exception(result if isinstance(result, Exception) else Suspension())
                is_told = True
            else:
                future.cancel()
        if handler and not is_told:
            handler.cancel()
