"""The handler's own timeouts, from asyncio or anyio: watching them, and repeating what they did.

That one has fired is history. A timeout has no name, so it is known by a call that it was around,
and by how many others lay between the two. If it is the only one around a call that it cancels,
that call's record says enough. A replay fires those again, and holds off the rest.

A timeout around anything else cannot be seen. So if code that uses timeouts awaits something that
is not a call, the step or child that it then comes to is stored as its *choice* before it begins.
A replay that chooses otherwise diverges, even if that step was never stored.
"""

import asyncio
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from queue_runtime.model.outcomes import Released
from queue_runtime.model.workflows import records
from queue_runtime.model.workflows.records import Record, Required, StepKind
from queue_runtime.worker.workflows.branches import Branches
from queue_runtime.worker.workflows.calls import Calls, OpenCall
from queue_runtime.worker.workflows.timers import Sheltered, Timer, is_taken_as_completed

GLANCE = 0.005
POLL = 0.25
"""How soon, and at last how often, to look again while other work keeps the job running."""
_HEADROOM = 1.0
"""How far off a timer is kept while the calls under it only wait for their place in history."""
_LEAD = 0.005
"""Timers run in order, however late. So one that is this far ahead of another can stop it."""
_FEW = 10
"""With more calls open than this, their timeouts are looked for less often than at each change."""
_MOST_RERUNS = 3
"""A stall does not come this often in a row. A timeout that has no time left does."""
_MOST_COUNTED = 100_000

_reruns: dict[tuple[int, str], int] = {}
"""By job and call. An entry is left behind if the job goes on in another process."""


class _Watched(NamedTuple):
    timer: Timer
    call: str
    depth: int


def _cancelling(call: OpenCall, around: Iterable[Timer]) -> set[object]:
    """The timeouts that have cancelled it.

    anyio's passes over a task that is cancelled already, but not one that waits for another to end.
    """
    firing = {timer.source for timer in around if timer.cancels and timer.is_firing()}
    asyncios = {timer.source for timer in around if timer.interrupted is call.task}
    requests = call.task.cancelling() - call.cancels_before
    return asyncios if 0 < requests <= len(asyncios) else firing


class Timeouts:
    def __init__(self, calls: Calls) -> None:
        self._calls, self._loop = calls, calls.loop
        self._watched: dict[object, _Watched] = {}
        """Those that have yet to fire, by their source."""
        self._around: dict[str, tuple[Timer, ...]] = {}
        """By the name of a call, innermost first."""
        self._fired: set[object] = set()
        self._fired_again: set[object] = set()
        self._kept_places: dict[object, tuple[Record, asyncio.Handle]] = {}
        """In history, for those that may yet overrule one that has fired inside them."""
        self._just_given: set[asyncio.Task[Any]] = set()
        """The tasks that have awaited nothing since their last call."""
        self._next_watch: asyncio.Handle | None = None
        self._next_watch_at = self._watch_at = self._guard_at = 0.0
        self._will_guard = False
        self._held_off: dict[object, tuple[Timer, set[OpenCall]]] = {}
        """By their source, with the calls that they must not interrupt."""
        self._renewal: asyncio.TimerHandle | None = None

    def enter(self, call: OpenCall) -> None:
        history, name = self._calls.history, call.record.name
        is_known = name in history and name not in history.timed
        if call.is_first_of_its_task and not call.is_in_thread and len(self._calls.open) <= _FEW:
            if not isinstance(self._loop, asyncio.BaseEventLoop):
                self._catch_up(call)
            elif not is_known and is_taken_as_completed(call.task):  # it may be due in this pass
                self.watch()
        if not is_known and not call.is_in_thread and (call.is_in_a_block or not call.is_own):
            self._watch_soon()
        if call.timed_code and call.task not in self._just_given:
            self._choose(call)

    def _catch_up(self, call: OpenCall) -> None:
        """uvloop runs timers first, so one may have fired before the call's task began.

        If history has the call as in time, it is too late to hold that off. So the job runs again.
        """
        calls, name = self._calls, call.record.name
        around = self.watch().timers.get(call.task, ())
        reruns = _reruns.pop(key := (calls.attempt.rows[0].id, name), 0)
        if name in calls.history and any(t.is_firing() for t in around) and reruns < _MOST_RERUNS:
            stored = calls.journal.records[name]
            timeouts = (record.sequence or 0 for record in calls.history.timeouts)
            if stored.is_result and all(at > (stored.sequence or 0) for at in timeouts):
                if len(_reruns) >= _MOST_COUNTED:
                    _reruns.clear()
                _reruns[key] = reruns + 1
                raise calls.end(Released())

    def leave(self, call: OpenCall) -> None:
        if call.timed_code and call.task not in self._just_given:
            self._just_given.add(call.task)
            self._loop.call_soon(self._just_given.discard, call.task)
        if self._calls.open and not self._calls.history.next:
            self._watch_soon()

    def close(self) -> None:
        self._calls.note_timeouts = None
        self._held_off.clear()
        self._renew()
        if self._next_watch:
            self._next_watch.cancel()
        for _, check in self._kept_places.values():
            check.cancel()

    def _choose(self, call: OpenCall) -> None:
        calls, record = self._calls, call.record
        is_stored = record.name in calls.journal.records or calls.history.has_chosen(record.name)
        is_handlers = call.is_repeatable and not (call.team or record.inside or calls.are_stopped)
        if record.has_effect and is_handlers and not is_stored:
            self._note_fired()
            required = Required.YES if call.is_own else Required.UNLESS_CANCELLED
            choice = records.choice(record.name, call.timed_code, required, call.rests_on)
            call.choice = calls.interpose(choice)

    # Watching

    def _watch_soon(self) -> None:
        """A task's timeouts can be seen only while it is suspended, as it is by the next pass."""
        is_too_soon = len(self._calls.open) > _FEW and self._watch_at > self._loop.time()
        when = self._watch_at if is_too_soon else 0.0
        if self._next_watch:
            if self._next_watch_at <= when:
                return
            self._next_watch.cancel()
        self._watch_from(when, GLANCE)

    def _watch_from(self, when: float, pause: float) -> None:
        self._next_watch_at = when
        if when:
            self._next_watch = self._loop.call_at(when, self._keep_watch, pause)
        else:
            self._next_watch = self._loop.call_soon(self._keep_watch, pause)

    def _keep_watch(self, pause: float) -> None:
        """Code between calls may begin an `asyncio.wait` for a call that is already open."""
        self._next_watch = None
        if self._calls.is_closed or not self._calls.open or self._calls.are_stopped:
            return
        started = time.thread_time()
        branches = self.watch()
        now, cost = self._loop.time(), 10 * (time.thread_time() - started)
        self._watch_at = now + cost
        may_wait_again = not all(timer.cancels for timer in branches.pending.values())
        if self._calls.callers and (may_wait_again or not branches.are_idle):
            self._watch_from(now + max(pause, cost), min(2 * pause, POLL))

    def watch(self) -> Branches:
        self._note_fired()
        branches, now = self._calls.look_around(), self._loop.time()
        self._watched = {
            source: watched
            for source, watched in self._watched.items()
            if source in branches.pending or watched.timer.when <= now
        }
        for call in self._calls.open if branches.timers else ():
            name = call.record.name
            if not call.record.inside and (around := branches.timers.get(call.task)):
                self._around[name] = around[::-1]
                for depth, timer in enumerate(self._around[name]):
                    if timer.source not in self._fired:
                        self._watched[timer.source] = _Watched(timer, name, depth)
        self._calls.note_timeouts = self._note_fired if self._watched else None
        return branches

    def _note_fired(self, given_up: OpenCall | None = None) -> None:
        """Like a call that was given up, one that has fired is final once the handler goes on."""
        calls = self._calls
        if not self._watched or calls.are_stopped:
            return
        around = self._around.get(given_up.record.name, ()) if given_up else ()
        cancelling = _cancelling(given_up, around) if given_up else set()
        # Of those that cancel a call together, the outermost decides where the handler goes on.
        outermost_first = sorted(self._watched.items(), key=lambda item: -item[1].depth)
        for source, (timer, call, depth) in outermost_first:
            if source not in cancelling and (not timer.has_fired() or self._is_undecided(source)):
                continue
            self._forget(source)
            if stored := next((r for r in calls.history.timeouts if self._of(r) is source), None):
                calls.history.remove(stored.name)
            elif source not in cancelling or len(around) > 1:
                record, _ = self._kept_places.get(source, (None, None))
                if not (record and record.call == call):
                    self._keep_places_ahead_of(timer, call, depth)
                    record = calls.interpose(records.timeout(call, depth))
                calls.journal.tentative[record.name] = record

    def _keep_places_ahead_of(self, inner: Timer, call: str, depth: int) -> None:
        """An outer timeout that fires before the handler has left this one's block decides."""

        def check(source: object) -> None:
            if not inner.interrupted:
                self._kept_places.pop(source, None)

        around = self._around[call] if inner.interrupted else ()
        for at in range(len(around) - 1, depth, -1):
            if (outer := around[at]).cancels and outer.source in self._watched:
                if earlier := self._kept_places.get(outer.source):
                    earlier[1].cancel()
                soon = self._loop.time() + _LEAD
                if outer.when < soon and not (
                    outer.is_firing() or outer.source in self._fired_again
                ):
                    # Or it may fire in this pass, and be checked only in the next.
                    outer.when = soon
                    outer.move_to(soon)
                self._kept_places[outer.source] = (
                    self._calls.interpose(records.timeout(call, at)),
                    self._loop.call_at(outer.when, check, outer.source),
                )

    def _is_undecided(self, source: object) -> bool:
        """Whether it is still on its way to its call, where an outer one may overrule it."""
        timer, name, depth = self._watched[source]
        for call in self._calls.open if timer.interrupted else ():
            if call.record.name == name and not call.is_given_up:
                outer = self._around[name][depth + 1 :]
                return call.is_being_cancelled or any(t.cancels and t.is_firing() for t in outer)
        return False

    def _of(self, record: Record) -> object:
        """The source of a stored timeout, if this run has seen it."""
        around, depth = self._around.get(record.call, ()), int(record.result or 0)
        return around[depth].source if depth < len(around) else None

    def _forget(self, source: object) -> None:
        self._watched.pop(source, None)
        self._fired.add(source)

    # Replaying

    @property
    def one_is_next(self) -> bool:
        calls = self._calls
        is_next = (record := calls.history.next) is not None and record.kind == StepKind.TIMEOUT
        return is_next and not (calls.is_closed or calls.are_stopped)

    def fire_again(self, record: Record) -> bool:
        """Gives whether the handler is under that timeout."""
        pending, source = self.watch().pending, self._of(record)
        if source in self._fired or source not in pending:
            return False
        self._forget(source)
        self.fire(pending[source])
        self._calls.history.remove(record.name)
        return True

    def fire(self, timer: Timer) -> None:
        self._held_off.pop(timer.source, None)
        self._fired_again.add(timer.source)
        timer.move_to(self._loop.time())

    def shelter(self, call: OpenCall) -> Sheltered:
        """For a call to await until it has its place in history."""
        return Sheltered(call.task, partial(self._postpone, call))

    def _postpone(self, call: OpenCall, source: object) -> float | None:
        first = self._calls.history.next
        is_due = first and first.name == call.record.name and not first.is_result
        if is_due or source in self._fired_again or call.cancels_before or self._calls.are_stopped:
            return None
        self._loop.call_soon(self.guard_soon)  # which looks once it has been taken back
        return self._loop.time() + _HEADROOM

    def guard_soon(self, arriving: OpenCall | None = None) -> None:
        """The guard runs ahead of the timers that are due in the same pass of the event loop."""
        pause = self._guard_at - self._loop.time() if len(self._calls.open) > _FEW else 0
        if arriving and arriving.is_first_of_its_task and pause <= 0:
            self._guard(arriving)  # that of a `wait_for` may be due in this very pass
        if not self._will_guard:
            self._will_guard = True
            if pause > 0:
                self._loop.call_later(pause, self._guard)
            else:
                self._loop.call_soon(self._guard)

    def _guard(self, arriving: OpenCall | None = None) -> None:
        self._will_guard &= arriving is not None
        if self._calls.replaying and not self._calls.is_closed:
            started = time.thread_time()
            self.hold_off(self._calls.look(arriving), arriving)
            self._guard_at = self._loop.time() + 5 * (time.thread_time() - started)

    def hold_off(self, branches: Branches, arriving: OpenCall | None = None) -> set[Timer]:
        """Waiting for its place in history must not time a call out.

        Gives the timers that may fire: those around the next record, if it was given up.
        """
        history = self._calls.history
        first = history.next
        due: set[Timer] = set()
        in_time: set[Timer] = set()
        others: set[Timer] = set()
        under: dict[Timer, set[OpenCall]] = {}
        for future, around in branches.timers.items():
            if (call := self._calls.blocked.get(future, arriving)) is None:
                continue
            for timer in around:
                under.setdefault(timer, set()).add(call)
            if call.record.name not in history:
                others.update(timer for timer in around if not timer.has_work)
            elif call.record.is_result:
                in_time.update(around)
            else:
                (due if first and first.name == call.record.name else others).update(around)
        for timer, calls in under.items():
            if timer in in_time or (timer in others and timer not in due):
                self._held_off[timer.source] = timer, calls
            else:
                self._held_off.pop(timer.source, None)
        self._renew()
        return due - in_time

    def _renew(self) -> None:
        """It runs again just ahead of the first of them, so that no stall lets one through."""
        if self._renewal:
            self._renewal.cancel()
            self._renewal = None
        if timers := [timer for timer, _ in self._held_off.values()]:
            earliest = self._loop.time() + _HEADROOM
            for timer in timers:
                if timer.when < earliest:
                    timer.when = earliest
                    timer.move_to(earliest)
            first = min(timer.when for timer in timers)
            self._renewal = self._loop.call_at(first - _LEAD, self._renew)

    def release(self) -> None:
        """The handler has reacted to what it was given, so the timers around that may run."""
        is_replaying = self._calls.history.next is not None
        for source, (_, calls) in list(self._held_off.items()):
            if not (is_replaying and any(call.is_blocked for call in calls)):
                del self._held_off[source]
