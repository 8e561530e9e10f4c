"""Letting the calls of one handler go on in an order that every replay repeats.

History is given first, in its own order. After that, results are given one at a time as they come,
and the handler reacts to each before it is given the next. When every call waits and nothing else
can happen, the job suspends.
"""

import asyncio
import math
from collections import deque
from typing import Any

from queue_runtime.client.events import logger
from queue_runtime.errors import DatabaseUnavailable
from queue_runtime.event_loop import start_task
from queue_runtime.model.control_flow import Discard
from queue_runtime.model.outcomes import Diverged
from queue_runtime.model.workflows.records import Record, StepKind
from queue_runtime.worker.workflows.branches import Branches, current_team
from queue_runtime.worker.workflows.calls import Calls, OpenCall
from queue_runtime.worker.workflows.journal import WriteLockHeld
from queue_runtime.worker.workflows.timeouts import GLANCE, POLL, Timeouts
from queue_runtime.worker.workflows.waits import Parked, Waits
from queue_runtime.worker.workflows.write_lock import is_held_around, is_locked_out

PASSES = 8
"""Passes of the event loop in which a result reaches the handler, through nested task groups."""
_UNWINDING = 2.0
"""How long other branches start nothing while one of them has an error in hand."""
_MARGIN = 1.0
"""The most by which a job that cannot tell whether it is idle suspends ahead of its timeout."""
_MAX_FIRED = 1_000


def _after_passes(done: asyncio.Future[None], left: int) -> None:
    """Passes of the event loop, at half the cost of `asyncio.sleep(0)` for each."""
    if left > 1:
        done.get_loop().call_soon(_after_passes, done, left - 1)
    elif not done.done():
        done.set_result(None)


class Scheduler:
    def __init__(self, calls: Calls, started: float) -> None:
        self._calls = calls
        self._attempt, self._journal, self._loop = calls.attempt, calls.journal, calls.loop
        timeout = self._attempt.timeout or math.inf
        self._deadline = started + timeout - min(timeout / 10, _MARGIN)
        self._waits = Waits(calls, self._is_locked_out)
        self._timeouts = Timeouts(calls)
        self._starting: list[OpenCall] = []
        self._finished: deque[OpenCall] = deque()
        self._task: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._must_look = False
        self._looked_at = 0.0
        self._glance = GLANCE
        self._fired = 0
        self._held_until = 0.0
        self._clear_looks = 0

    # A call's way: enter, then either replay or begin, maybe park, and finished. Last, leave.

    def enter(self, call: OpenCall) -> None:
        if team := current_team.get():
            call.team = team
            team.join()
        if not (call.is_own or call.task in self._calls.callers):
            call.is_first_of_its_task = True
            self._calls.callers.add(call.task)
            call.task.add_done_callback(self._caller_ended)
        self._timeouts.enter(call)

    def _caller_ended(self, task: asyncio.Task[Any]) -> None:
        self._calls.callers.discard(task)
        self._changed.set()

    def leave(self, call: OpenCall) -> None:
        self._changed.set()
        self._timeouts.leave(call)

    async def replay(self, call: OpenCall) -> None:
        """Wait for the call's place in history. If it was given up, the handler does so again."""
        name, calls = call.record.name, self._calls
        if call.record.inside:  # the step around it could not go on meanwhile
            return
        calls.history.reach(name)
        if not (self._is_alone(call) and calls.history.gives_at_once(name)):
            calls.replaying[name] = call
            self._timeouts.guard_soon(call)
            try:
                await self._block(call, self._timeouts.shelter(call))
            finally:
                calls.replaying.pop(name, None)

    async def begin(self, call: OpenCall) -> None:
        """Wait until history is over, and the handler has reacted to all that it was given."""
        calls = self._calls
        is_first = not (self._task or self._journal.tentative) and len(calls.open) == 1
        may_start = (is_first or self._is_alone(call)) and calls.history.next is None
        if may_start or call.record.inside or self._attempt.phase.interrupted:
            calls.start(call)
        else:
            self._starting.append(call)
            await self._block(call)
        calls.check_may_go_on(call, has_entered=True)

    async def park(self, parked: Parked) -> None:
        """Returns once the wait is over, unless the job suspends first."""
        call = parked.call
        if call.record.kind != StepKind.STEP and not parked.must_suspend:
            parked.holds_lock = await self._calls.holds_lock()
        may_be_in_one = call.is_in_a_block or parked.must_suspend
        if may_be_in_one and self._journal.has_one_writer and not self._is_alone(call):
            parked.holds_lock = parked.holds_lock or await is_held_around(self._calls, call)
        if self._calls.is_closed and not call.is_own:
            raise asyncio.CancelledError
        self._must_look = True
        self._waits.add(parked)
        try:
            await self._block(call)
        finally:
            self._waits.remove(parked)

    async def finished(self, call: OpenCall) -> None:
        """Wait until the handler may be given the call's outcome."""
        if not (self._is_alone(call) or call.record.inside or self._calls.is_closed):
            self._finished.append(call)
            await self._block(call)

    def _is_alone(self, call: OpenCall) -> bool:
        calls = self._calls
        return call.is_own and len(calls.open) == 1 and not (self._task and calls.callers)

    async def _block(self, call: OpenCall, future: asyncio.Future[None] | None = None) -> None:
        future = call.future = future or self._loop.create_future()
        self._calls.blocked[future] = call
        self._changed.set()
        self._task = self._task or start_task(self._run())
        try:
            await future
        finally:
            del self._calls.blocked[future]
            call.future = None

    def close(self, *, has_returned: bool) -> None:
        """The handler has ended. Steps that it left under way finish, and nothing else does."""
        starts = has_returned and self._calls.history.next is None and self._attempt.decided is None
        steps = [c for c in self._starting if starts and c.record.kind == StepKind.STEP]
        self._timeouts.close()
        for call in [*steps, *self._finished]:
            call.wake()
        self._starting, self._finished = [], deque()
        for future in self._calls.blocked:
            future.cancel()
        self._changed.set()

    async def closed(self) -> None:
        self.close(has_returned=False)
        if self._task:
            await asyncio.wait([self._task])

    # The scheduler's own task, which runs while any call is blocked

    async def _run(self) -> None:
        calls, phase = self._calls, self._attempt.phase
        try:
            while await self._settled():
                if (decided := self._attempt.decided) is not None:
                    calls.stop(decided)
                elif (record := calls.history.next) and not phase.interrupted:
                    await self._give_history(record)
                elif calls.replaying and not phase.interrupted:
                    self._reopen()
                elif self._starting or self._finished:
                    await self._go_on()
                elif self._waits and (self._must_look or self._is_time_to_look):
                    await self._end_a_wait()
                else:
                    await self._suspend_if_idle()
        except Exception as error:
            calls.stop(error)
        finally:
            self._task = None

    async def _settled(self) -> bool:
        """Let the handler react to what it was last given. Gives whether any call is blocked.

        An error that is on its way out of the handler must not be made final by another branch.
        So each time that it leaves something tentative behind, it has longer.
        """
        passes, tentative = PASSES, 0
        while passes:
            _after_passes(done := self._loop.create_future(), passes)
            await done
            before, tentative = tentative, len(self._journal.tentative)
            passes = 3 * PASSES if tentative > before and not self._handler_goes_on else 0
        self._changed.clear()
        self._timeouts.release()
        has_work = bool(self._calls.blocked) or self._timeouts.one_is_next
        return has_work and not self._attempt.phase.is_over

    async def _change(self) -> None:
        """Code between calls tells nobody when it ends, so look again soon, and then less often."""
        left = self._deadline - self._loop.time()
        pause = min(2 * self._glance, POLL, max(left, GLANCE) if left > -_MARGIN else POLL)
        self._glance = GLANCE

        def look_again() -> None:
            self._glance = pause
            self._changed.set()

        timer = self._loop.call_later(pause, look_again)
        await self._changed.wait()
        timer.cancel()

    # Giving history

    async def _give_history(self, record: Record) -> None:
        calls, timeouts = self._calls, self._timeouts
        if record.kind == StepKind.TIMEOUT:
            if timeouts.fire_again(record):
                await asyncio.sleep(0)  # so that it has fired before timers are held off again
            elif record.name in calls.history:
                await self._wait_for_handler(record)
        elif (call := calls.replaying.get(record.name)) and record.is_result:
            if record.name in calls.history.timed:
                timeouts.watch()
            call.wake()
            if len(calls.replaying) > 1:  # the handler may begin an `asyncio.wait` for the others
                timeouts.guard_soon()
        elif len(calls.open) > len(calls.blocked):
            timeouts.hold_off(calls.look())
            await self._change()
        else:
            await self._wait_for_handler(record)

    async def _wait_for_handler(self, record: Record) -> None:
        """It has yet to make the call that is next in history, or to give that call up."""
        branches, is_required = self._calls.look(), self._calls.history.requires(record)
        due = self._timeouts.hold_off(branches)
        if not (branches.are_idle if is_required else branches.are_stalled):
            if self._loop.time() < self._deadline:
                await self._change()
            else:
                self._calls.diverge(
                    f"the handler had not reached {record.call!r} by its timeout, and was waiting"
                    f" at {branches.busy_at}"
                )
            return
        if is_required:  # an `asyncio.wait` may have timed out before it was seen
            due = {t for around in branches.timers.values() for t in around if not t.cancels}
        if due and self._fired < _MAX_FIRED:
            self._fired += 1
            self._timeouts.fire(min(due, key=lambda timer: timer.when))
        else:
            self._pass_over(branches)

    def _pass_over(self, branches: Branches) -> None:
        """The next record, and those after it that the handler cannot reach either."""
        calls, history = self._calls, self._calls.history
        has_cancelled_a_branch = any(  # by choice, and not because it was too slow for a timeout
            (task.cancelled() or task.cancelling()) and not any(t.is_firing() for t in timers)
            for task, timers in calls.branches_seen.items()
        )
        is_certain = not branches.wait_for_locks
        is_uncut = branches.are_idle and not has_cancelled_a_branch
        history.pass_over(is_certain=is_certain, is_uncut=is_uncut)
        while (later := history.next) and later.name not in calls.replaying:
            may_yet_come = history.requires(later) and not branches.are_idle
            if may_yet_come or later.kind == StepKind.TIMEOUT:
                break
            history.pass_over(is_certain=is_certain, is_uncut=is_uncut)

    def _reopen(self) -> None:
        """History is over, and the handler still waits for calls that it once gave up."""
        for name, call in self._calls.replaying.items():
            if call.is_blocked and (later := self._calls.history.result_after(name)):
                self._calls.diverge(
                    f"an earlier run gave up on {name!r} and went on to {later.name!r}, but this"
                    " one waits for it"
                )
            call.wake()

    # New work

    @property
    def _handler_goes_on(self) -> bool:
        return any(call.is_own for call in self._starting)

    async def _go_on(self) -> None:
        self._starting = [call for call in self._starting if call.future]
        if not (is_held := self._is_unwinding()):
            for call in self._calls.open if self._handler_goes_on else ():
                if call.is_being_cancelled:  # a step may take a while to unwind
                    self._calls.give_up(call)
            for call in self._starting:
                self._calls.start(call)
                call.wake()
            self._starting, self._held_until, self._clear_looks = [], 0.0, 0
        if self._finished:
            self._finished.popleft().wake()
        elif is_held:
            await self._change()

    def _is_unwinding(self) -> bool:
        """Whether a branch is cleaning up after an error, which may yet end the attempt.

        A call that another branch began meanwhile would make final both that failure and the
        giving up of the calls that it has cancelled, although the handler never went on from them.
        An error cannot be seen while it passes from one task to the next, so this looks twice.
        """
        if not (self._journal.tentative and self._starting) or self._handler_goes_on:
            return False
        now = self._loop.time()
        self._held_until = self._held_until or now + _UNWINDING
        if now >= self._held_until:
            return False
        self._clear_looks = 0 if self._calls.look().are_unwinding else self._clear_looks + 1
        if self._clear_looks == 1:
            self._changed.set()
        return self._clear_looks < 2

    # Waits

    async def _is_locked_out(self) -> bool:
        return await is_locked_out(self._calls, [*self._starting, *self._finished])

    @property
    def _is_time_to_look(self) -> bool:
        return self._loop.time() - self._looked_at > POLL

    async def _end_a_wait(self) -> None:
        self._must_look = False
        try:
            if await self._waits.end_one():  # another call may have asked meanwhile
                self._must_look = True
        except WriteLockHeld:
            raise
        except DatabaseUnavailable:
            self._must_look = True
            await asyncio.sleep(POLL)
        self._looked_at = self._loop.time()

    async def _suspend_if_idle(self) -> None:
        calls = self._calls
        if len(calls.open) == len(calls.blocked) and not any(f.done() for f in calls.blocked):
            branches = calls.look()
            timers = [timer.when for around in branches.timers.values() for timer in around]
            if branches.are_idle and not timers:
                calls.stop(self._waits.suspension())
            elif branches.are_idle and min(timers) > self._deadline:
                self._refuse_timer(calls.blocked[next(iter(branches.timers))].record.name)
            elif self._loop.time() > self._deadline:
                row = self._attempt.rows[0]
                text = "job %d (%r) kept its slot until its timeout, and suspends. It was at %s"
                logger.warning(text, row.id, row.kind, branches.busy_at)
                calls.stop(self._waits.suspension())
        if self._attempt.decided is not None:
            return
        try:
            await self._waits.start_children()
        except DatabaseUnavailable:
            await asyncio.sleep(POLL)
        await self._change()

    def _refuse_timer(self, name: str) -> None:
        """A job that is under way is kept for the code that mends this."""
        message = (
            f"{name!r} is under an asyncio or anyio timeout that is longer than the task's own, so"
            " it could never fire. Use ctx.wait(..., timeout=), or race against ctx.sleep"
        )
        is_under_way = any(record.position for record in self._journal.records.values())
        code = self._journal.code
        self._calls.stop(Diverged(message, code) if is_under_way else Discard(message))
