"""What the tasks of a handler are waiting for, and which timers could interrupt them.

This reads private names of asyncio and anyio. Whatever it does not recognise counts as work in
progress, so a name that goes missing makes a job keep its slot for longer.
"""

import asyncio
import contextlib
import gc
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from types import CellType, CodeType, FrameType, FunctionType, GeneratorType, MethodType
from typing import Any
from weakref import WeakSet

import anyio

from queue_runtime.worker.workflows.frames import EXITS, MAX_WRAPPERS, Future, frames_of, values_of
from queue_runtime.worker.workflows.timers import (
    Timer,
    as_completed_in,
    is_pending,
    timer_of_as_completed,
    timer_of_scope,
    timers_of_wait,
)

_LIBRARIES = ("asyncio", "anyio", "contextlib", "queue_runtime")
_WRAPPERS = (CellType, GeneratorType, enumerate, contextlib.AbstractContextManager)
_ASYNC_MANAGER = contextlib._AsyncGeneratorContextManager
_COMMON = frozenset({str, int, float, bool, type(None), FunctionType, CodeType, FrameType})
_HOLDERS = (asyncio.Future, list, tuple, set, dict)
_SCOPES = (asyncio.Timeout, anyio.CancelScope)
_LOCKS = (asyncio.Lock, asyncio.Semaphore)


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
    `teams` has the tasks whose calls are blocked, for each team that has any. The tasks in
    `calling` count as blocked at their calls.
    """

    def __init__(
        self,
        handler: Future | None,
        callers: Iterable[Future],
        blocked: Container[Future],
        threads: int,
        teams: Mapping[TaskTeam, list[Future]],
        calling: Collection[Future] | None = None,
    ) -> None:
        self._calling = calling
        self._teams = {
            member: (team.packages, [*callers, *team.workers])
            for team, callers in teams.items()
            for member in team.members
        }
        self._blocked = blocked
        self._threads = threads
        self._seen: dict[Future, bool] = {}
        self._held: list[Future] = []
        self._entered: list[object] = []
        self._acquiring: list[tuple[object, str]] = []
        self._has_callback = False
        self.timers: dict[Future, tuple[Timer, ...]] = {}
        """Those around each blocked future that has any, outermost first."""
        self.pending: dict[object, Timer] = {}
        """All that were found, by their source."""
        self.tasks: dict[asyncio.Task[Any], tuple[Timer, ...]] = {}
        """All that were found, with the timers around each."""
        self.busy_at = "an unknown line"
        """A place where the handler may have work in progress."""

        stalled = []
        for task in [handler, *callers] if handler else []:
            if not task.done():
                # The handler may not be waiting for these, but their timeouts count all the same.
                for awaiter in awaiters_of(task, self._seen) if task is not handler else ():
                    self._is_stalled(awaiter, ())
                stalled.append(self._is_stalled(task, ()))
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

    @property
    def are_unwinding(self) -> bool:
        """Whether one has an error in hand, and is busy with something other than a call."""
        for task in self.tasks:
            if not self._seen[task]:
                frames, is_in_a_call = frames_of(task, to_call=True)
                if not is_in_a_call and any(_has_an_error(link) for link, _ in frames):
                    return True
        return False

    def _is_stalled(self, future: Future, timers: tuple[Timer, ...]) -> bool:
        if future in self._blocked:
            if timers:
                self.timers[future] = timers
            return True
        if future not in self._seen:
            self._seen[future] = True
            if isinstance(future, asyncio.Task):
                self.tasks[future] = timers
                self._seen[future] = self._task_is_stalled(future, timers)
            else:
                self._seen[future] = self._all_stalled(_parts_of(future), timers)
        return self._seen[future]

    def _all_stalled(self, futures: Iterable[Future], timers: tuple[Timer, ...]) -> bool:
        stalled = [self._is_stalled(future, timers) for future in futures if not future.done()]
        return bool(stalled) and all(stalled)

    def _task_is_stalled(self, task: asyncio.Task[Any], timers: tuple[Timer, ...]) -> bool:
        waiter: Any = getattr(task, "_fut_waiter", None)
        is_runnable = waiter is None or waiter.done()
        if is_runnable and self._calling is None:
            return False
        own: list[Timer] = []
        awaited: Iterable[Future] = [] if is_runnable else [waiter]
        unfinished: list[Future] = []
        place, lock, is_in_thread = self.busy_at, None, False
        packages, active = self._teams.get(task, ((), []))
        is_calling = task in (self._calling or ())
        for coroutine, frame in frames_of(task, to_call=is_calling or waiter in self._blocked)[0]:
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
                own += self._notice(values_of(coroutine), unfinished, MAX_WRAPPERS)
            if module == "asyncio.tasks" and function in ("_wait", "wait_for"):
                names = frame.f_locals
                if waiter and names.get("waiter") is waiter:
                    awaited = names.get("fs") or [names.get("fut", waiter)]
                    own += timers_of_wait(coroutine, dict(names))
                else:  # from Python 3.12, `wait_for` is an `asyncio.timeout`
                    own += self._notice(values_of(coroutine), unfinished, MAX_WRAPPERS)
            elif module == "asyncio.tasks" and function == "_wait_for_one":  # of `as_completed`
                awaited = getattr(frame.f_locals.get("self"), "_todo", None) or unfinished
            elif module == "asyncio.locks" and function == "acquire":
                lock = frame.f_locals.get("self")
            elif function in ("__aexit__", "_aexit") and _is_group(frame.f_locals.get("self")):
                awaited = frame.f_locals["self"]._tasks
            is_in_thread |= module in ("asyncio.threads", "asgiref.sync", "anyio.to_thread")
        else:
            if is_calling:
                if timers or own:
                    self.timers[task] = (*timers, *self._found(own))
                return True
        own = own and self._found(own)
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
        return is_stalled and not is_runnable

    def _found(self, timers: list[Timer]) -> list[Timer]:
        """A scope that is also in a variable is met twice. Its later place is the right one."""
        latest_first = {timer.source: timer for timer in reversed(timers)}
        self.pending |= latest_first
        return list(latest_first.values())[::-1]

    def _team_read_in(self, frame: FrameType, package: str) -> tuple[Collection[str], list[Future]]:
        """A library may run in a task that one of its objects holds, while another task reads."""
        if any(package in packages for packages, _ in self._teams.values()):
            for value in getattr(frame.f_locals.get("self"), "__dict__", {}).values():
                if isinstance(value, asyncio.Task) and value in self._teams:
                    return self._teams[value]
        return (), []

    def _notice(self, values: list[Any], as_completed: list[Future], depth: int) -> Iterator[Timer]:
        """Among a frame's variables and open `with` blocks: its timers, tasks and locks."""
        for value in values:
            kind: type = type(value)
            if kind in _COMMON or not _is_notable(kind):
                continue
            if kind is list or kind is tuple:
                if value and issubclass(type(value[0]), asyncio.Future):
                    self._held += _tasks_in(value)
                continue
            if kind is MethodType and value.__name__ in EXITS:
                value, kind = value.__self__, type(value.__self__)
                if issubclass(kind, _LOCKS):
                    self._entered.append(value)
            if issubclass(kind, _HOLDERS):
                self._held += _tasks_in(value) if value else ()
            elif _is_group(value):
                self._held += value._tasks
                yield from timer_of_scope(
                    getattr(value, "cancel_scope", None), self._calling is not None
                )
            elif issubclass(kind, _SCOPES):
                yield from timer_of_scope(value, self._calling is not None)
            elif kind.__name__ == "TimerHandle":
                self._has_callback |= is_pending(value)
            elif depth and kind is _ASYNC_MANAGER:  # its timeouts are around the block's calls
                held, has_callback = len(self._held), self._has_callback
                yield from self._notice(values_of(value.gen), [], depth - 1)
                del self._held[held:]  # but its background work is its own
                self._has_callback = has_callback
            elif kind is not CellType and (parts := as_completed_in(value)):
                as_completed += (self._calling or ()) if parts.has_fired_unseen else parts.todo
                yield from timer_of_as_completed(parts)
            elif depth and issubclass(kind, _WRAPPERS):
                yield from self._notice(_inside(value), as_completed, depth - 1)


def awaiters_of(future: Future, seen: Container[Future] = ()) -> list[asyncio.Task[Any]]:
    """The tasks that wait for it, through one another: the outermost first, and none `seen`."""
    chain = [future]
    while future not in seen and (up := [f for f in _waiting_for(future) if f not in chain]):
        chain.append(future := up[0])
    return [one for one in chain[:0:-1] if isinstance(one, asyncio.Task)]


def gathers_around(task: Future) -> list[Future]:
    """Each `asyncio.gather` that awaits it, or did until it raised another branch's error."""
    seen, futures = {task}, [task]
    while futures:
        woken = {one for one in _woken_by(futures.pop()) if one not in seen}
        seen |= woken
        futures += woken
    return [future for future in seen if hasattr(future, "_children")]


def _waiting_for(future: Future) -> Iterator[Future]:
    return (other for other in _woken_by(future) if not other.done())


def _woken_by(future: Future) -> Iterator[Future]:
    for callback, _ in getattr(future, "_callbacks", None) or ():
        near = [getattr(callback, "__self__", None)]
        module = getattr(getattr(callback, "func", callback), "__module__", None)
        if str(module).startswith(("asyncio", "anyio")):
            near += getattr(callback, "args", ())
            near += gc.get_referents(*getattr(callback, "__closure__", None) or ())
        for value in near:
            if _is_group(value):
                scope = getattr(value, "cancel_scope", None)
                value = getattr(value, "_parent_task", None) or getattr(scope, "_host_task", None)
            if isinstance(value, asyncio.Future):
                yield value


def _has_an_error(coroutine: object) -> bool:
    """Whether it is handling one, which is the last thing it refers to, or its task group is."""
    *values, last = gc.get_referents(coroutine)
    owners = (value.__self__ if type(value) is MethodType else value for value in values)
    return issubclass(type(last), Exception) or any(
        getattr(group, "_errors", None) or getattr(group, "_exceptions", None)
        for group in filter(_is_group, owners)
    )


@lru_cache(4096)
def _is_notable(kind: type) -> bool:
    """Few of a frame's values are, and sorting them is most of the cost of a look."""
    names = ("TaskGroup", "TimerHandle", "_AsCompletedIterator")  # anyio and uvloop have their own
    notable = (MethodType, _ASYNC_MANAGER, *_HOLDERS, *_SCOPES, *_WRAPPERS)
    return issubclass(kind, notable) or kind.__name__ in names


def _inside(wrapper: Any) -> list[Any]:
    if not issubclass(type(wrapper), contextlib.AbstractContextManager):
        return values_of(wrapper)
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


def _parts_of(future: Future) -> Iterable[Future]:
    """What an `asyncio.gather` or an `asyncio.shield` stands for."""
    for callback, _ in getattr(future, "_callbacks", None) or ():
        if getattr(callback, "__qualname__", "").startswith("shield.<locals>._outer"):
            cells = [cell.cell_contents for cell in callback.__closure__]
            return [inner for inner in cells if asyncio.isfuture(inner) and inner is not future]
    return getattr(future, "_children", ())
