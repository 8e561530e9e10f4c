"""What the tasks of a handler are waiting for, and which timers could interrupt them.

Python has no public way to ask, so this reads what debuggers read. It is the only module that uses
private names of asyncio and anyio. Whatever it does not recognise counts as work in progress, so
a name that goes missing makes a job keep its slot for longer, and changes no result.
"""

import asyncio
import contextlib
import gc
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from types import CellType, CodeType, FrameType, GeneratorType, MethodType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, WeakSet

import anyio

Future: TypeAlias = asyncio.Future[Any]

_LIBRARIES = ("asyncio", "anyio", "contextlib", "queue_runtime")
_WRAPPERS = (CellType, GeneratorType, enumerate, contextlib.AbstractContextManager)
_MAX_WRAPPERS = 4
_LOCKS = (asyncio.Lock, asyncio.Semaphore)

_moved: WeakKeyDictionary[Future, float] = WeakKeyDictionary()
"""The deadlines of calls of `asyncio.wait` that have been moved, by the future that they await."""


@dataclass(eq=False)
class Timer:
    """A timeout around some of the handler's calls. Times are those of the event loop."""

    when: float
    move_to: Callable[[float], None]
    cancels: bool = True
    """`asyncio.wait` does not, so no record tells that its timer has fired."""
    has_work: bool = False
    """Whether it is also around work in progress."""


class TaskTeam:
    """The tasks of one run of a library, which hand work to each other in ways that cannot be seen.

    While a call that it has made is blocked, those of its tasks that are inside `packages` are
    taken to wait for that call, and for the tasks that have said that they are `working`.
    """

    def __init__(self, packages: Collection[str]) -> None:
        self.packages = packages
        self.members: WeakSet[Future] = WeakSet()
        self.workers: list[Future] = []

    def join(self) -> None:
        if task := asyncio.current_task():
            self.members.add(task)

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        task: Any = asyncio.current_task()
        self.members.add(task)
        self.workers.append(task)
        try:
            yield
        finally:
            self.workers.remove(task)


current_team: ContextVar[TaskTeam | None] = ContextVar("queue_runtime_team", default=None)


class Branches:
    """A look at a handler whose `blocked` futures only the scheduler can end.

    `callers` are the tasks that have made calls, and `threads` counts the calls of threads.
    The frames outside `outermost` are those of middleware. `teams` has the tasks whose calls are
    blocked, for each team that has any.
    """

    def __init__(
        self,
        handler: Future | None,
        callers: Iterable[Future],
        blocked: Container[Future],
        threads: int,
        outermost: CodeType,
        teams: Mapping[TaskTeam, list[Future]],
    ) -> None:
        self._teams = {
            member: (team.packages, [*callers, *team.workers])
            for team, callers in teams.items()
            for member in team.members
        }
        self._blocked = blocked
        self._threads = threads
        self._outermost = outermost
        self._seen: dict[Future, bool] = {}
        self._held: list[Future] = []
        self._entered: list[object] = []
        self._acquiring: list[tuple[object, str]] = []
        self._has_callback = False
        self.timers: dict[Future, tuple[Timer, ...]] = {}
        """Those around each blocked future that has any."""
        self.busy_at = "an unknown line"
        """A place where the handler may have work in progress."""

        roots = [handler, *callers] if handler else []
        stalled = [self._is_stalled(task, ()) for task in roots if not task.done()]
        others = []
        while self._held:
            if not (task := self._held.pop()).done():
                others.append(self._is_stalled(task, ()))
        for lock, place in self._acquiring:
            if lock not in self._entered:  # so it is not one of these branches that holds it
                stalled.append(False)
                self.busy_at = place
        self.are_stalled = all(stalled)
        """Whether all that the handler awaits, and all that has made a call, is blocked."""
        self.are_idle = self.are_stalled and all(others) and not self._has_callback
        """Whether the tasks that it has only started are too."""
        self.wait_for_locks = bool(self._acquiring)

    def _is_stalled(self, future: Future, timers: tuple[Timer, ...]) -> bool:
        if future in self._blocked:
            if timers:
                self.timers[future] = timers
            return True
        if future not in self._seen:
            self._seen[future] = True
            if isinstance(future, asyncio.Task):
                self._seen[future] = self._task_is_stalled(future, timers)
            else:
                self._seen[future] = self._all_stalled(getattr(future, "_children", ()), timers)
        return self._seen[future]

    def _all_stalled(self, futures: Iterable[Future], timers: tuple[Timer, ...]) -> bool:
        stalled = [self._is_stalled(future, timers) for future in futures if not future.done()]
        return bool(stalled) and all(stalled)

    def _task_is_stalled(self, task: asyncio.Task[Any], timers: tuple[Timer, ...]) -> bool:
        if (waiter := getattr(task, "_fut_waiter", None)) is None or waiter.done():
            return False
        own: list[Timer] = []
        awaited: Iterable[Future] = [waiter]
        unfinished: list[Future] = []
        place, lock, is_in_thread = self.busy_at, None, False
        packages, active = self._teams.get(task, ((), []))
        for coroutine, frame in self._frames(task):
            module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
            package = module.partition(".")[0]
            if self._teams and not packages:
                packages, active = self._team_read_in(frame, package)
            if package in packages:
                if task not in active:
                    awaited = active
                    break
            elif package not in _LIBRARIES:
                place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                own += self._notice(gc.get_referents(coroutine), unfinished, _MAX_WRAPPERS)
            if module == "asyncio.tasks" and function in ("_wait", "wait_for"):
                names = frame.f_locals
                if names.get("waiter") is waiter:
                    awaited = names.get("fs") or [names.get("fut", waiter)]
                    own += _timer_of_wait(names.get("timeout_handle"), waiter, "fs" not in names)
                else:  # from Python 3.12, `wait_for` is an `asyncio.timeout`
                    own += self._notice(gc.get_referents(coroutine), unfinished, _MAX_WRAPPERS)
            elif module == "asyncio.tasks" and function == "_wait_for_one":  # of `as_completed`
                awaited = getattr(frame.f_locals.get("self"), "_todo", unfinished)
            elif module == "asyncio.locks" and function == "acquire":
                lock = frame.f_locals.get("self")
            elif function in ("__aexit__", "_aexit") and _is_group(frame.f_locals.get("self")):
                awaited = frame.f_locals["self"]._tasks
            is_in_thread |= module in ("asyncio.threads", "asgiref.sync", "anyio.to_thread")
        if lock is not None:
            self._acquiring.append((lock, place))
            return True
        if is_in_thread and self._threads:
            self._threads -= 1
            return True
        earlier, self.busy_at = self.busy_at, place
        if is_stalled := self._all_stalled(awaited, (*timers, *own)):
            self.busy_at = earlier
        for timer in own:
            timer.has_work = not is_stalled
        return is_stalled

    def _team_read_in(self, frame: FrameType, package: str) -> tuple[Collection[str], list[Future]]:
        """A library may run in a task that one of its objects holds, while another task reads."""
        if any(package in packages for packages, _ in self._teams.values()):
            for value in getattr(frame.f_locals.get("self"), "__dict__", {}).values():
                if isinstance(value, asyncio.Task) and value in self._teams:
                    return self._teams[value]
        return (), []

    def _frames(self, task: asyncio.Task[Any]) -> list[tuple[object, FrameType]]:
        found: list[tuple[object, FrameType]] = []
        link: object = task.get_coro()
        while link is not None and not asyncio.isfuture(link):
            for frame_name, next_name in _LINKS:
                if frame := getattr(link, frame_name, None):
                    found = [] if frame.f_code is self._outermost else [*found, (link, frame)]
                    link = getattr(link, next_name)
                    break
            else:  # such as what an async generator's `__anext__` gives
                inner = gc.get_referents(link)
                link = next((i for i in inner if any(hasattr(i, n) for n, _ in _LINKS)), None)
        return found

    def _notice(self, values: list[Any], as_completed: list[Future], depth: int) -> Iterator[Timer]:
        """Among a frame's variables and open `with` blocks: its timers, tasks and locks."""
        for value in values:
            kind = type(value)
            if kind is MethodType and value.__name__ in ("__exit__", "__aexit__"):
                value, kind = value.__self__, type(value.__self__)
                if issubclass(kind, _LOCKS):
                    self._entered.append(value)
            if issubclass(kind, asyncio.Future | list | tuple | set | dict):
                self._held += _tasks_in(value)
            elif _is_group(value):
                self._held += value._tasks
                yield from _timer_of(getattr(value, "cancel_scope", None))
            elif issubclass(kind, asyncio.Timeout | anyio.CancelScope):
                yield from _timer_of(value)
            elif issubclass(kind, asyncio.TimerHandle):
                self._has_callback |= _is_pending(value)
            elif depth and issubclass(kind, _WRAPPERS):
                if kind is GeneratorType and value.__name__ == "as_completed" and value.gi_frame:
                    as_completed += value.gi_frame.f_locals.get("todo", ())
                yield from self._notice(_inside(value), as_completed, depth - 1)


_LINKS = (("cr_frame", "cr_await"), ("ag_frame", "ag_await"), ("gi_frame", "gi_yieldfrom"))


def _inside(wrapper: Any) -> list[Any]:
    if not issubclass(type(wrapper), contextlib.AbstractContextManager):
        return gc.get_referents(wrapper)
    return [wrapper.gen] if type(wrapper).__module__ == "contextlib" and _has_gen(wrapper) else []


def _has_gen(manager: object) -> bool:
    return "gen" in getattr(manager, "__dict__", ())


def _is_group(value: object) -> bool:
    return type(value).__name__ == "TaskGroup" and isinstance(getattr(value, "_tasks", None), set)


def _tasks_in(value: Any) -> Iterator[Future]:
    """Only a collection that starts with a future is searched, since others may be huge."""
    if issubclass(type(value), asyncio.Future):
        if isinstance(value, asyncio.Task) or hasattr(value, "_children"):
            yield value
    elif type(value) in (list, tuple, set, dict):
        for members in (value, value.values()) if type(value) is dict else (value,):
            if issubclass(type(next(iter(members), None)), asyncio.Future):
                for member in members:
                    yield from _tasks_in(member)


def _is_pending(handle: asyncio.TimerHandle) -> bool:
    return not handle.cancelled() and handle.when() > asyncio.get_running_loop().time()


def _timer_of(scope: object) -> Iterator[Timer]:
    if isinstance(scope, asyncio.Timeout):
        if getattr(scope, "_timeout_handler", None) and (when := scope.when()) is not None:
            yield Timer(when, scope.reschedule)
    elif isinstance(scope, anyio.CancelScope) and getattr(scope, "_timeout_handle", None):
        yield Timer(scope.deadline, partial(setattr, scope, "deadline"))


def _timer_of_wait(handle: Any, waiter: Any, cancels: bool) -> Iterator[Timer]:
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

    if hasattr(handle, "when"):
        yield Timer(_moved.get(waiter) or handle.when(), move_to, cancels)
