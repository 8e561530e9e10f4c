"""Letting the calls of one handler go on in an order that every replay repeats.

History is given first, in its own order. After that, results are given one at a time as they come,
and the handler reacts to each before it is given the next. When every call waits and nothing else
can happen, the job suspends. A handler that makes one call at a time passes straight through.
"""

import asyncio
import contextlib
import math
import time
from collections import deque
from typing import Any

from msgspec.structs import replace

from queue_runtime.client.events import logger
from queue_runtime.errors import DatabaseUnavailable
from queue_runtime.event_loop import start_task
from queue_runtime.model.control_flow import Discard
from queue_runtime.model.outcomes import Diverged, Outcome
from queue_runtime.model.workflows.history import History
from queue_runtime.model.workflows.records import Record, Required, StepKind, StepState
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.attempt.handler import Suspension, until_suspended
from queue_runtime.worker.workflows.branches import (
    Branches,
    Future,
    TaskTeam,
    Timer,
    current_team,
    is_in_a_block,
)
from queue_runtime.worker.workflows.journal import Journal, WriteLockHeld
from queue_runtime.worker.workflows.timeouts import Timeouts
from queue_runtime.worker.workflows.waits import OpenCall, Parked, Waits

_TICKS = 8
"""Passes of the event loop in which a result reaches the handler, through nested task groups."""
_POLL = 0.25
"""How often waits are looked at while other work keeps the job running."""
_GLANCE = 0.005
_HEADROOM = 1.0
"""How far off a timer is kept while the calls under it only wait for their place in history."""
_MAX_FIRED = 1_000
_OUTERMOST = until_suspended.__code__
_FEW = 10
"""With more calls open than this, their timeouts are looked for less often than at each change."""


def _tick(done: asyncio.Future[None], left: int) -> None:
    """Passes of the event loop, at half the cost of `asyncio.sleep(0)` for each."""
    if left > 1:
        done.get_loop().call_soon(_tick, done, left - 1)
    elif not done.done():
        done.set_result(None)


def _turn(call: OpenCall) -> int:
    return call.record.turn or 0


class Scheduler:
    def __init__(self, attempt: Attempt, journal: Journal, started: float) -> None:
        self._attempt = attempt
        self._journal = journal
        self._loop = asyncio.get_running_loop()
        timeout = attempt.timeout or math.inf
        self._deadline = started + timeout - min(timeout / 10, 1)
        self.history = History((), journal.code)
        self.waits = Waits(attempt, journal)
        self._calls: set[OpenCall] = set()
        self._callers: set[asyncio.Task[Any]] = set()
        self._blocked: dict[asyncio.Future[None], OpenCall] = {}
        self._replaying: dict[str, OpenCall] = {}
        self._starting: list[OpenCall] = []
        self._finished: deque[OpenCall] = deque()
        self._last_given = 0
        self._branches_given: set[object] = set()
        """The tasks that have had a result since the handler's own task last made a call."""
        self._task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._must_look = False
        self._looked_at = 0.0
        self._glance = _GLANCE
        self._fired = 0
        self._guard_at = 0.0
        self._will_guard = False
        self._is_closed = False
        self._timeouts = Timeouts()
        self._next_watch: asyncio.Handle | None = None
        self._watch_at = 0.0
        self._tasks: dict[asyncio.Task[Any], tuple[Timer, ...]] = {}
        """The branches seen while history was given, with the timers around each."""

    # A call's way: enter, then either replay or begin, maybe park, and give. Last, leave.

    def enter(self, record: Record, is_in_thread: bool) -> OpenCall:
        task, attempt = asyncio.current_task(), self._attempt
        assert task
        handler = attempt.handler_task
        is_own = task in (handler, attempt.phase.task) or not (handler or self._is_closed)
        call = OpenCall(record, task, is_own, is_in_thread, task.cancelling())
        self._check_may_go_on(call)
        self._calls.add(call)
        if team := current_team.get():
            call.team = team
            team.join()
        if is_own:
            self._branches_given.clear()
        elif task not in self._callers:
            call.is_first_of_its_task = True
            self._callers.add(task)
            task.add_done_callback(self._caller_ended)
        is_known = record.name in self.history and record.name not in self.history.timed
        if not (is_in_thread or is_known) and (not is_own or is_in_a_block(3, _OUTERMOST)):
            self._watch_soon()
        return call

    def _caller_ended(self, task: asyncio.Task[Any]) -> None:
        self._callers.discard(task)
        self._changed.set()

    def leave(self, call: OpenCall) -> None:
        self._calls.remove(call)
        if self._task:
            self._changed.set()
        if self._calls and not self.history.next:
            self._watch_soon()

    async def replay(self, call: OpenCall) -> None:
        """Wait for the call's place in history. If it was given up, the handler does so again."""
        name, history = call.record.name, self.history
        if call.record.inside:  # the step around it could not go on meanwhile
            return history.remove(name)
        history.reach(name)
        is_next = (first := history.next) and first.name == name and name not in history.timed
        if not (is_next and self._is_alone(call) and first and first.is_result):
            self._replaying[name] = call
            self._guard_soon(call)
            try:
                await self._block(call)
            finally:
                self._replaying.pop(name, None)
        history.remove(name)
        if not call.is_own:
            self._branches_given.add(call.task)
        elif not self._callers:
            self._tasks.clear()
        return None

    async def begin(self, call: OpenCall) -> None:
        """Wait until history is over, and the handler has reacted to all that it was given."""
        is_first = not (self._task or self._journal.tentative) and len(self._calls) == 1
        may_start = (is_first or self._is_alone(call)) and self.history.next is None
        if may_start or call.record.inside or self._attempt.phase.interrupted:
            self._let_start(call)
        else:
            self._starting.append(call)
            await self._block(call)
        self._check_may_go_on(call, has_entered=True)

    async def park(self, parked: Parked) -> None:
        """Returns once the wait is over, unless the job suspends first."""
        if self._is_closed and not parked.call.is_own:
            raise asyncio.CancelledError
        self._must_look = True
        with self.waits.holding(parked):
            await self._block(parked.call)

    def finish(self, call: OpenCall, record: Record) -> Record:
        """Give a call's outcome its place in history, before it is stored."""
        if not call.is_own:
            self._branches_given.add(call.task)
        is_first = call.is_own or len(self._branches_given) == 1
        required = Required.YES if is_first else Required.UNLESS_CANCELLED
        call.record = self._journal.stamped(record, int(call.is_repeatable and required))
        call.record.rests_on = call.rests_on
        return call.record

    async def give(self, call: OpenCall) -> None:
        """Wait until the handler may be given the call's outcome."""
        if not (self._is_alone(call) or call.record.inside or self._is_closed):
            self._finished.append(call)
            await self._block(call)
        if self._timeouts.watched:
            self._note_timeouts()
        record, journal = call.record, self._journal
        if record.inside:
            pass
        elif (record.turn or 0) > self._last_given:
            self._last_given = record.turn or 0
        elif not call.is_joined:  # another has overtaken it while it was being stored
            record = self._move_to_the_end(call)
            self._last_given = record.turn or 0
        if record.state == StepState.CAUGHT:
            journal.tentative[record.name] = record
        elif record.state == StepState.FAILED:
            journal.note(record)

    def _move_to_the_end(self, call: OpenCall) -> Record:
        required = call.record.required and int(Required.UNLESS_CANCELLED)
        call.record = self._journal.stamped(call.record, required)
        if call.record.state != StepState.CAUGHT:
            self._journal.note(call.record)
        return call.record

    def give_up(self, call: OpenCall) -> None:
        """The call was cancelled. That is history if the handler did it, and not the worker."""
        record, attempt = call.record, self._attempt
        if call.is_given_up or call.is_joined or record.inside:
            return
        if attempt.phase.interrupted or attempt.decided is not None:
            return
        call.is_given_up = True
        self._note_timeouts(call)
        was_history = record.name in self.history
        self.history.remove(record.name)
        if not (was_history and record.state == StepState.ABANDONED):
            call.record = self._journal.stamped(record.abandoned())
            self._last_given = call.record.turn or 0
            self._journal.tentative[record.name] = call.record

    @property
    def has_one_call(self) -> bool:
        return len(self._calls) == 1

    def _is_alone(self, call: OpenCall) -> bool:
        return call.is_own and len(self._calls) == 1 and not (self._task and self._callers)

    def _let_start(self, call: OpenCall) -> None:
        if self._timeouts.watched:
            self._note_timeouts()
        if call.is_new and self._journal.tentative:
            self._journal.go_on()
        call.is_new = False

    async def _block(self, call: OpenCall) -> None:
        future = call.future = self._loop.create_future()
        self._blocked[future] = call
        self._changed.set()
        self._task = self._task or start_task(self._run())
        try:
            await future
        finally:
            del self._blocked[future]
            call.future = None

    # The handler's own timeouts

    def _watch_soon(self) -> None:
        """A task's timeouts can be seen only while it is suspended, as it is by the next pass."""
        if isinstance(self._next_watch, asyncio.TimerHandle):
            self._next_watch.cancel()
        elif self._next_watch:
            return
        if len(self._calls) > _FEW and (pause := self._watch_at - self._loop.time()) > 0:
            self._next_watch = self._loop.call_later(pause, self._keep_watch, _GLANCE)
        else:
            self._next_watch = self._loop.call_soon(self._keep_watch, _GLANCE)

    def _keep_watch(self, pause: float) -> None:
        """Code between calls may begin an `asyncio.wait` for a call that is already open."""
        self._next_watch = None
        if self._is_closed or not self._calls:
            return
        started = time.thread_time()
        branches = self._watch()
        cost = 10 * (time.thread_time() - started)
        self._watch_at = self._loop.time() + cost
        may_wait_again = not all(timer.cancels for timer in branches.pending.values())
        if self._callers and (may_wait_again or not branches.are_idle):
            next_pause = min(2 * pause, _POLL)
            self._next_watch = self._loop.call_later(max(pause, cost), self._keep_watch, next_pause)

    def _watch(self) -> Branches:
        self._note_timeouts()
        calling = {call.task for call in self._calls}
        branches = Branches(
            self._attempt.handler_task, self._callers, (), 0, _OUTERMOST, {}, calling
        )
        self._timeouts.notice(self._calls, branches, self._loop.time())
        if self.history.next:
            self._tasks |= branches.tasks
        return branches

    def _note_timeouts(self, given_up: OpenCall | None = None) -> None:
        """Like a call that was given up, one that has fired is final once the handler goes on."""
        if self._attempt.phase.interrupted or self._attempt.decided is not None:
            return
        for fired in self._timeouts.fired(self.history, given_up):
            record = self._journal.stamped(fired)
            self._last_given = record.turn or 0
            name = f"(timeout {record.turn})"
            self._journal.tentative[name] = replace(record, name=name)
            for call in sorted(filter(self._is_stored_but_ungiven, self._calls), key=_turn):
                self._move_to_the_end(call)

    def _is_stored_but_ungiven(self, call: OpenCall) -> bool:
        record = call.record
        is_new_result = record.is_history and record.is_result and record.name not in self.history
        is_stored = self._journal.records.get(record.name) is record
        return is_new_result and is_stored and not (call.is_joined or call.is_given_up)

    @property
    def _has_timeout_to_fire(self) -> bool:
        is_over = self._is_closed or self._attempt.phase.interrupted or self._attempt.decided
        return not is_over and bool((r := self.history.next) and r.kind == StepKind.TIMEOUT)

    async def _fire_again(self, record: Record) -> None:
        branches = self._watch()
        if self._timeouts.fire_again(record, branches, self._loop.time()):
            self.history.remove(record.name)
            await asyncio.sleep(0)  # so that it has fired before timers are held off again
        elif record.name in self.history:
            await self._wait_for_handler(record)

    # Ending the run

    def _check_may_go_on(self, call: OpenCall, *, has_entered: bool = False) -> None:
        attempt = self._attempt
        decided, phase = attempt.decided, attempt.phase
        if isinstance(decided, BaseException):  # the handler caught it, and must not go on
            raise decided
        if decided is not None:
            raise Suspension if call.is_own else asyncio.CancelledError
        is_stopped = phase.interrupted and not attempt.is_being_cancelled
        is_left_behind = self._is_closed and not (call.is_own or has_entered or call.record.inside)
        if is_stopped or is_left_behind or phase.is_over:
            raise asyncio.CancelledError

    def diverge(self, mismatch: str) -> BaseException:
        """Stop the flow. Gives what the caller is to raise."""
        return self.end(Diverged(mismatch, self._journal.code))

    def end(self, outcome: Outcome) -> BaseException:
        self._stop(outcome)
        is_own = self._attempt.handler_task in (None, asyncio.current_task())
        return Suspension() if is_own else asyncio.CancelledError()

    def _stop(self, result: Outcome | BaseException) -> None:
        """A handler that waits through other tasks is cancelled, not shown them as done."""
        self._attempt.decide(result)
        handler = self._attempt.handler_task
        is_told = handler in (None, asyncio.current_task()) or self._is_closed
        for future, call in self._blocked.items():
            if call.is_own and not future.done():
                future.set_exception(result if isinstance(result, Exception) else Suspension())
                is_told = True
            else:
                future.cancel()
        if handler and not is_told:
            handler.cancel()

    def close(self, *, has_returned: bool) -> None:
        """The handler has ended. Steps that it left under way finish, and nothing else does."""
        starts = has_returned and self.history.next is None and self._attempt.decided is None
        steps = [c for c in self._starting if starts and c.record.kind == StepKind.STEP]
        self._is_closed = True
        if self._next_watch:
            self._next_watch.cancel()
        for call in [*steps, *self._finished]:
            call.wake()
        self._starting, self._finished = [], deque()
        for future in self._blocked:
            future.cancel()
        self._changed.set()

    async def closed(self) -> None:
        if self._task:
            await asyncio.wait([self._task])

    # The scheduler's own task, which runs while any call is blocked

    async def _run(self) -> None:
        try:
            while await self._settled():
                if (decided := self._attempt.decided) is not None:
                    self._stop(decided)
                elif (record := self.history.next) and not self._attempt.phase.interrupted:
                    await self._give_history(record)
                elif self._replaying and not self._attempt.phase.interrupted:
                    self._reopen()
                elif self._starting or self._finished:
                    self._go_on()
                elif self.waits and (self._must_look or self._is_time_to_look):
                    await self._end_a_wait()
                else:
                    await self._suspend_if_idle()
        except Exception as error:
            self._stop(error)
        finally:
            self._task = None

    async def _settled(self) -> bool:
        """Let the handler react to what it was last given. Gives whether any call is blocked."""
        # An error that is on its way out of the handler must not be made final by another branch.
        ticks = _TICKS * (4 if self._journal.tentative else 1)
        done = self._loop.create_future()
        _tick(done, ticks)
        await done
        self._changed.clear()
        has_work = bool(self._blocked) or self._has_timeout_to_fire
        return has_work and not self._attempt.phase.is_over

    async def _give_history(self, record: Record) -> None:
        call = self._replaying.get(record.name)
        if record.kind == StepKind.TIMEOUT:
            await self._fire_again(record)
        elif call and record.is_result:
            if record.name in self.history.timed:
                self._watch()
            call.wake()
            if len(self._replaying) > 1:  # the handler may begin an `asyncio.wait` for the others
                self._guard_soon()
        elif len(self._calls) > len(self._blocked):
            self._hold_off_timers(self._branches())
            await self._change()
        else:
            await self._wait_for_handler(record)

    async def _wait_for_handler(self, record: Record) -> None:
        """It has yet to make the call that is next in history, or to give that call up."""
        branches, is_required = self._branches(), self.history.requires(record)
        due = self._hold_off_timers(branches)
        if not (branches.are_idle if is_required else branches.are_stalled):
            if self._loop.time() < self._deadline:
                await self._change()
            else:
                self.diverge(
                    f"the handler had not reached {record.name!r} by its timeout, and was waiting"
                    f" at {branches.busy_at}"
                )
            return
        if is_required:  # an `asyncio.wait` may have timed out before it was seen
            due = {t for around in branches.timers.values() for t in around if not t.cancels}
        if due and self._fired < _MAX_FIRED:
            self._fired += 1
            min(due, key=lambda timer: timer.when).move_to(self._loop.time())
            return
        history, is_certain = self.history, not branches.wait_for_locks
        is_uncut = branches.are_idle and not self._has_cancelled_a_branch
        history.pass_over(is_certain=is_certain, is_uncut=is_uncut)
        while (later := history.next) and later.name not in self._replaying:
            if later.kind == StepKind.TIMEOUT or (
                history.requires(later) and not branches.are_idle
            ):
                break
            history.pass_over(is_certain=is_certain, is_uncut=is_uncut)

    @property
    def _has_cancelled_a_branch(self) -> bool:
        """By its own choice, and not because a replay was too slow for a timeout."""
        return any(
            (task.cancelled() or task.cancelling()) and not any(t.is_firing() for t in timers)
            for task, timers in self._tasks.items()
        )

    def _reopen(self) -> None:
        """History is over, and the handler still waits for calls that it once gave up."""
        for name, call in self._replaying.items():
            if call.is_blocked and (later := self.history.result_after(name)):
                self.diverge(
                    f"an earlier run gave up on {name!r} and went on to {later.name!r}, but this"
                    " one waits for it"
                )
            call.wake()

    def _guard_soon(self, arriving: OpenCall | None = None) -> None:
        """The guard runs ahead of the timers that are due in the same pass of the event loop."""
        pause = self._guard_at - self._loop.time() if len(self._calls) > _FEW else 0
        if arriving and arriving.is_first_of_its_task and pause <= 0:
            self._guard_timers(arriving)  # that of a `wait_for` may be due in this very pass
        if not self._will_guard:
            self._will_guard = True
            if pause > 0:
                self._loop.call_later(pause, self._guard_timers)
            else:
                self._loop.call_soon(self._guard_timers)

    def _guard_timers(self, arriving: OpenCall | None = None) -> None:
        self._will_guard &= arriving is not None
        if self._replaying and not self._is_closed:
            started = time.thread_time()
            self._hold_off_timers(self._branches(arriving), arriving)
            self._guard_at = self._loop.time() + 5 * (time.thread_time() - started)

    def _hold_off_timers(self, branches: Branches, arriving: OpenCall | None = None) -> set[Timer]:
        """Waiting for its place in history must not time a call out.

        Gives the timers that may fire: those around the next record, if it was given up.
        """
        first = self.history.next
        due: set[Timer] = set()
        in_time: set[Timer] = set()
        others: set[Timer] = set()
        for future, around in branches.timers.items():
            if (call := self._blocked.get(future, arriving)) is None:
                continue
            if call.record.name not in self.history:
                others.update(timer for timer in around if not timer.has_work)
            elif call.record.is_result:
                in_time.update(around)
            else:
                (due if first and first.name == call.record.name else others).update(around)
        earliest = self._loop.time() + _HEADROOM
        for timer in in_time | (others - due):
            if timer.when < earliest:
                timer.move_to(earliest)
        return due - in_time

    def _go_on(self) -> None:
        starting, self._starting = [call for call in self._starting if call.future], []
        if any(call.is_own for call in starting):
            for call in self._calls:  # a step may take a while to unwind
                if call.task.cancelling() > call.cancels_before:
                    self.give_up(call)
        for call in starting:
            self._let_start(call)
            call.wake()
        if self._finished:
            self._finished.popleft().wake()

    @property
    def _is_time_to_look(self) -> bool:
        return self._loop.time() - self._looked_at > _POLL

    async def _end_a_wait(self) -> None:
        self._must_look = False
        try:
            if await self.waits.end_one(self.finish):  # another call may have asked meanwhile
                self._must_look = True
        except WriteLockHeld:
            raise
        except DatabaseUnavailable:
            self._must_look = True
            await asyncio.sleep(_POLL)
        self._looked_at = self._loop.time()

    async def _suspend_if_idle(self) -> None:
        if len(self._calls) == len(self._blocked) and not any(f.done() for f in self._blocked):
            branches = self._branches()
            timers = [timer.when for around in branches.timers.values() for timer in around]
            if branches.are_idle and not timers:
                self._stop(self.waits.suspension())
            elif branches.are_idle and min(timers) > self._deadline:
                self._refuse_timer(branches)
            elif self._loop.time() > self._deadline:
                row = self._attempt.rows[0]
                text = "job %d (%r) kept its slot until its timeout, and suspends. It was at %s"
                logger.warning(text, row.id, row.kind, branches.busy_at)
                self._stop(self.waits.suspension())
        if self._attempt.decided is not None:
            return
        try:
            await self.waits.start_children()
        except DatabaseUnavailable:
            await asyncio.sleep(_POLL)
        await self._change()

    def _refuse_timer(self, branches: Branches) -> None:
        """A job that is under way is kept for the code that mends this."""
        name = self._blocked[next(iter(branches.timers))].record.name
        message = (
            f"{name!r} is under an asyncio or anyio timeout that is longer than the task's own, so"
            " it could never fire. Use ctx.wait(..., timeout=), or race against ctx.sleep"
        )
        is_under_way = any(record.position for record in self._journal.records.values())
        self._stop(Diverged(message, self._journal.code) if is_under_way else Discard(message))

    def _branches(self, arriving: OpenCall | None = None) -> Branches:
        handler = self._attempt.handler_task
        blocked = {arriving.task, *self._blocked} if arriving else self._blocked
        threads = sum(call.is_in_thread for call in self._blocked.values())
        teams: dict[TaskTeam, list[Future]] = {}
        for call in (*self._blocked.values(), arriving):
            if call and call.team:
                teams.setdefault(call.team, []).append(call.task)
        branches = Branches(handler, self._callers, blocked, threads, _OUTERMOST, teams)
        if self.history.next:
            self._tasks |= branches.tasks
        return branches

    async def _change(self) -> None:
        """Code between calls tells nobody when it ends, so look again soon, and then less often."""
        left = self._deadline - self._loop.time()
        self._glance = min(2 * self._glance, _POLL)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(
                min(self._glance, max(left, _GLANCE) if left > 0 else _POLL)
            ):
                await self._changed.wait()
            self._glance = _GLANCE
