"""Each kind of timeout in asyncio and anyio, as a `Timer` that can be read and moved.

This and `branches` are the modules that use private names of those libraries.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import FrameType, GeneratorType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import anyio

from queue_runtime.worker.workflows.frames import Future

_RESOLUTION = 0.001
"""How early an event loop may run a timer."""
_moved: WeakKeyDictionary[Any, float] = WeakKeyDictionary()
"""The deadlines of calls of `asyncio.wait` or `as_completed` that have been moved, by source."""
_done: WeakKeyDictionary[Future, WeakSet[Future] | None] = WeakKeyDictionary()
"""What calls of `asyncio.wait` have returned as done."""
_cut_off: WeakSet[Any] = WeakSet()
"""The calls of `as_completed` that have timed out."""


@dataclass(eq=False)
class Timer:
    """A timeout around some of the handler's calls. Times are those of the event loop."""

    source: object
    """What it is in every look: a scope, or the future that it ends."""
    when: float
    move_to: Callable[[float], None]
    is_firing: Callable[[], bool]
    has_fired: Callable[[], bool]
    """Whether it has taken effect. One that is firing may yet be beaten by a result."""
    cancels: bool = True
    """`asyncio.wait` does not."""
    has_work: bool = False
    """Whether it is also around work in progress."""

    @property
    def interrupted(self) -> Future | None:
        """The task that an `asyncio.timeout` has cancelled, until it has left the block."""
        return getattr(self.source, "_task", None) if _is_expiring(self.source) else None


def is_pending(handle: asyncio.TimerHandle) -> bool:
    return not handle.cancelled() and handle.when() > asyncio.get_running_loop().time()


def _due(handle: Any) -> float:
    """For a delay of under a millisecond, uvloop gives a handle that has no time."""
    when: float = handle.when() if hasattr(handle, "when") else asyncio.get_running_loop().time()
    return when


def timer_of_scope(scope: object, even_if_firing: bool) -> Iterator[Timer]:
    """A timeout may have begun to fire between the start of a call and the first look at it."""
    if isinstance(scope, asyncio.Timeout):
        is_firing = even_if_firing and _is_expiring(scope)
        is_set = getattr(scope, "_timeout_handler", None) or is_firing
        if is_set and (when := scope.when()) is not None:
            yield Timer(scope, when, partial(_reschedule, scope), scope.expired, scope.expired)
    elif isinstance(scope, anyio.CancelScope):
        now = asyncio.get_running_loop().time
        is_firing = getattr(scope, "_active", False) and scope.deadline <= now() + _RESOLUTION
        if not (getattr(scope, "_timeout_handle", None) or (even_if_firing and is_firing)):
            return
        yield Timer(
            scope,
            scope.deadline,
            partial(setattr, scope, "deadline"),
            lambda: scope.cancel_called and scope.deadline <= now() + _RESOLUTION,
            lambda: scope.cancelled_caught and scope.deadline <= now() + _RESOLUTION,
        )


def _is_expiring(scope: object) -> bool:
    return getattr(getattr(scope, "_state", None), "value", None) == "expiring"


def _reschedule(scope: asyncio.Timeout, when: float) -> None:
    with contextlib.suppress(RuntimeError):  # its block has ended
        scope.reschedule(when)


class Sheltered(asyncio.Future[None]):
    """While its task awaits this, a timeout of that task alone can be taken back as it fires.

    That is for one whose time is up as its block begins, since it fires before it can be seen.
    `postpone` is given the timeout's source, and gives its new time, or None to let it fire.
    """

    def __init__(self, task: Future, postpone: Callable[[object], float | None]) -> None:
        super().__init__(loop=task.get_loop())
        self._task, self._postpone = task, postpone

    def cancel(self, msg: object = None) -> bool:
        scope = None if self.done() else _scope_firing_in(sys._getframe().f_back, self._task)
        if scope is None or (when := self._postpone(scope)) is None:
            return super().cancel(msg)
        if twin := getattr(scope, "_cancel_handle", None):  # anyio may have begun to cancel twice
            twin.cancel()
        self.get_loop().call_soon(_take_back, scope, self._task, when)
        return True


def _scope_firing_in(frame: FrameType | None, task: Future) -> object:
    if frame and frame.f_code.co_name == "_on_timeout":
        scope = frame.f_locals.get("self")
        if isinstance(scope, asyncio.Timeout) and getattr(scope, "_task", None) is task:
            return scope
    elif frame and frame.f_code.co_name == "_deliver_cancellation":
        scope = frame.f_locals.get("origin")
        if isinstance(scope, anyio.CancelScope) and _tasks_under(scope) == {task}:
            return scope if scope.deadline <= task.get_loop().time() + _RESOLUTION else None
    return None


def _tasks_under(scope: Any) -> set[Future]:
    return {scope._host_task}.union(scope._tasks, *map(_tasks_under, scope._child_scopes))


def _take_back(scope: Any, task: Any, when: float) -> None:
    task.uncancel()
    if _is_expiring(scope):
        scope._state = type(scope._state).ENTERED
        scope.reschedule(when)
    else:
        scope._cancel_handle.cancel()
        scope._cancel_called, scope._cancel_handle = False, None
        scope._pending_uncancellations -= 1
        scope.deadline = when


def timers_of_wait(wait: Any, names: Mapping[str, Any]) -> Iterator[Timer]:
    """Of `asyncio.wait` or `wait_for`: its timeout, and any `asyncio.sleep` that it races."""
    handle, waiter = names.get("timeout_handle"), names["waiter"]
    if (inner := names.get("fut")) is not None:
        yield from _timer_of_future(handle, waiter, inner.cancelled, cancels=True)
        return
    members = names.get("fs", ())
    is_race = names.get("return_when") == asyncio.FIRST_COMPLETED
    if handle is None and not is_race:
        return
    done = _done_by_the_end_of(waiter, members)

    def has_timed_out() -> bool:
        return wait.cr_frame is None and len(done()) < (1 if is_race else len(members))

    yield from _timer_of_future(handle, waiter, has_timed_out, cancels=False)
    for task in members if is_race else ():
        sleep = task.get_coro() if isinstance(task, asyncio.Task) else None
        if (frame := getattr(sleep, "cr_frame", None)) and frame.f_code is asyncio.sleep.__code__:

            def has_won(task: Future = task) -> bool:
                return wait.cr_frame is None and done() == {task}

            variables = frame.f_locals
            yield from _timer_of_future(variables.get("h"), variables.get("future"), has_won, False)


def _done_by_the_end_of(waiter: Future, members: Collection[Future]) -> Callable[[], set[Future]]:
    """Gives what an `asyncio.wait` returned as done. Its task is woken just before this is."""

    def done(_: object = None) -> set[Future]:
        if (found := _done.get(waiter)) is None:
            found = _done[waiter] = WeakSet(member for member in members if member.done())
        return set(found)

    if waiter not in _done:
        _done[waiter] = None
        waiter.add_done_callback(done)
    return done


def _timer_of_future(
    handle: Any, waiter: Any, has_effect: Callable[[], bool], cancels: bool
) -> Iterator[Timer]:
    def move_to(when: float) -> None:
        handle.cancel()
        _moved[waiter] = when
        if when <= waiter.get_loop().time():
            fire(when)
        else:
            waiter.get_loop().call_at(when, fire, when)

    def fire(when: float) -> None:
        if _moved.get(waiter) == when and not waiter.done():
            waiter.set_result(None)

    def is_firing() -> bool:
        is_due = (_moved.get(waiter) or due) <= waiter.get_loop().time() + _RESOLUTION
        return waiter.done() and not waiter.cancelled() and is_due

    def has_fired() -> bool:
        return is_firing() and has_effect()

    if handle is not None:
        due = _moved.get(waiter) or _due(handle)
        yield Timer(waiter, due, move_to, is_firing, has_fired, cancels)


class _AsCompleted(NamedTuple):
    """The state of one call of `asyncio.as_completed`."""

    queue: Any
    todo: Collection[Future]
    handle: asyncio.TimerHandle | None
    time_out: Any

    @property
    def has_fired_unseen(self) -> bool:
        """It has then forgotten its tasks, and left a None for each."""
        return self.queue not in _moved and None in getattr(self.queue, "_queue", ())


def as_completed_in(value: Any) -> _AsCompleted | None:
    if type(value) is GeneratorType and value.__name__ == "as_completed" and value.gi_frame:
        get, names = value.gi_frame.f_locals.get, "done todo timeout_handle _on_timeout"
    elif type(value).__name__ == "_AsCompletedIterator":  # from Python 3.13
        get, names = partial(getattr, value), "_done _todo _timeout_handle _handle_timeout"
    else:
        return None
    queue, todo, handle, time_out = (get(name, None) for name in names.split())
    return _AsCompleted(queue, todo or (), handle, time_out)


def is_taken_as_completed(task: Future) -> bool:
    callbacks = getattr(task, "_callbacks", None) or ()
    names = (getattr(callback, "__qualname__", "") for callback, _ in callbacks)
    return any(name.startswith(("as_completed.", "_AsCompletedIterator.")) for name in names)


def timer_of_as_completed(parts: _AsCompleted) -> Iterator[Timer]:
    """Its timer is replaced, so that it cannot overtake a task that is already done."""
    queue, todo, handle, time_out = parts
    loop = asyncio.get_running_loop()
    if parts.has_fired_unseen:
        yield Timer(queue, loop.time(), lambda _: None, lambda: True, lambda: True, cancels=False)
    if not (queue and todo and handle and time_out):
        return

    def move_to(when: float) -> None:
        _moved[queue] = when
        if when <= loop.time():
            fire(when)
        else:
            loop.call_at(when, fire, when)

    def fire(when: float) -> None:
        if _moved.get(queue) != when or not todo:
            return
        if any(task.done() for task in todo):
            loop.call_soon(fire, when)
        else:
            _cut_off.add(queue)
            time_out()

    def has_fired() -> bool:
        return queue in _cut_off

    if queue not in _moved:
        handle.cancel()
        _moved[queue] = when = _due(handle)
        loop.call_at(when, fire, when)
    yield Timer(queue, _moved[queue], move_to, has_fired, has_fired, cancels=False)
