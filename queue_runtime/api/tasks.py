"""A collection of tasks and schedules."""

import weakref
from collections.abc import Callable, Coroutine, Sequence
from typing import (
    Any,
    Concatenate,
    Literal,
    NamedTuple,
    ParamSpec,
    Protocol,
    TypeAlias,
    TypeVar,
    Unpack,
    overload,
)
from zoneinfo import ZoneInfo

from queue_runtime.api.producer import Producer
from queue_runtime.api.selection import Blocks, select
from queue_runtime.api.task import Task
from queue_runtime.errors import ConfigurationError, InvalidInput
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.definition import Definition, TaskOptions, allowances_of
from queue_runtime.model.timetable import Missed, Timetable
from queue_runtime.values import Duration, check_name, refuse
from queue_runtime.worker.context import Context

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")

Async: TypeAlias = Coroutine[Any, Any, R]


class TaskDecorator(Protocol):
    @overload
    def __call__(self, fn: Callable[P, Async[R]], /) -> Task[P, R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Task[P, R]: ...


class ContextTaskDecorator(Protocol):
    @overload
    def __call__(self, fn: Callable[Concatenate[Context[Any], P], Async[R]], /) -> Task[P, R]: ...
    @overload
    def __call__(self, fn: Callable[Concatenate[Context[Any], P], R], /) -> Task[P, R]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(
        self, fn: Callable[[list[Item]], Async[Sequence[R | BaseException]]], /
    ) -> Task[[Item], R]: ...
    @overload
    def __call__(self, fn: Callable[[list[Item]], Any], /) -> Task[[Item], Any]: ...
    @overload
    def __call__(self, fn: Callable[[Context[Any], list[Item]], Any], /) -> Task[[Item], Any]: ...


class Declaration(NamedTuple):
    name: str
    call: Call[Any]
    timetable: Timetable

    @classmethod
    def checked(cls, name: str, call: Call[Any], timetable: Timetable) -> "Declaration":
        if "\n" in check_name(name, "a schedule's name"):
            raise refuse("a schedule's name", "on one line", name)
        if calls_in([call])[0]._options.due_at is not None:
            raise InvalidInput("a schedule decides when its jobs run, so its call has no run_at")
        _refuse_what_happens_once(call)
        return cls(name, call, timetable)


def _refuse_what_happens_once(call: Call[Any]) -> None:
    if any(isinstance(dependency, int) for dependency in call._options.after):
        raise InvalidInput("a schedule outlasts any job, so its call cannot run `after` one")
    if call._options.row.start_by is not None:
        raise InvalidInput("a schedule's jobs cannot all expire at one time; give a duration")
    if call._options.row.deadline is not None:
        raise InvalidInput("a schedule's jobs cannot all have one deadline; give a duration")
    for child in call.children:
        _refuse_what_happens_once(child)


class Tasks:
    """Tasks and schedules with no database, for a module of an application.

    `runtime.include(tasks)` makes them the runtime's, along with any that are added later.
    """

    def __init__(self) -> None:
        self._definitions: dict[str, Definition] = {}
        self._declarations: dict[str, Declaration] = {}
        self._includers: list[weakref.ref[Tasks]] = []
        self._kept: list[Tasks] = []
        """Every includer that is no runtime, and the latest that is. Others may be dropped."""

    @property
    def kinds(self) -> list[str]:
        """The names and aliases of the registered tasks."""
        return sorted(self._definitions)

    @property
    def _runtime(self) -> Producer | None:
        return select(self._runtimes)

    def _runtimes(self) -> dict[Producer, Blocks]:
        """Those that include these, directly or not."""
        found: dict[Producer, Blocks] = {}
        for includer in self._live_includers():
            found |= includer._runtimes()
        return found

    def _live_includers(self) -> list["Tasks"]:
        return [includer for weak in self._includers if (includer := weak())]

    @overload
    def task(self, fn: Callable[P, Async[R]], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
    @overload
    def task(self, fn: Callable[P, R], /, **options: Unpack[TaskOptions]) -> Task[P, R]: ...
    @overload
    def task(
        self, /, *, context: Literal[True], **options: Unpack[TaskOptions]
    ) -> ContextTaskDecorator: ...
    @overload
    def task(
        self, /, *, context: Literal[False] = False, **options: Unpack[TaskOptions]
    ) -> TaskDecorator: ...
    def task(
        self,
        fn: Callable[..., Any] | None = None,
        /,
        *,
        context: bool = False,
        **options: Unpack[TaskOptions],
    ) -> Any:
        """Register a function as a task. With `context=True` its first argument is a `Context`."""
        register = self._registrar(context, None, options)
        return register if fn is None else register(fn)

    def batch(
        self, *, size: int = 100, context: bool = False, **options: Unpack[TaskOptions]
    ) -> BatchDecorator:
        """Register a function that takes a list of up to `size` items, each enqueued singly."""
        return self._registrar(context, size, options)

    def _registrar(
        self, context: bool, size: int | None, options: TaskOptions
    ) -> Callable[[Callable[..., Any]], Task[Any, Any]]:
        def register(fn: Callable[..., Any]) -> Task[Any, Any]:
            definition = Definition(fn, context, size, **options)
            self._add(definition)
            return Task(self, definition, definition.options)

        return register

    def schedule(
        self,
        name: str,
        call: Call[Any],
        *,
        cron: str | None = None,
        every: Duration | None = None,
        tz: str | ZoneInfo = "UTC",
        missed: Missed = "once",
    ) -> None:
        """Enqueue `call` at each tick, for as long as some live worker has this declaration."""
        self._declare(Declaration.checked(name, call, Timetable.checked(cron, every, tz, missed)))

    def include(self, tasks: "Tasks") -> None:
        if not isinstance(tasks, Tasks) or tasks is self:
            raise refuse("what is included", "another Tasks()", tasks)
        for definition in tasks._definitions.values():
            self._add(definition)
        for declaration in tasks._declarations.values():
            self._declare(declaration)
        tasks._includers = [weakref.ref(one) for one in (*tasks._live_includers(), self)]
        if isinstance(self, Producer):
            tasks._kept = [kept for kept in tasks._kept if not isinstance(kept, Producer)]
        tasks._kept.append(self)

    def _add(self, definition: Definition) -> None:
        for kind in definition.kinds:
            if self._definitions.get(kind, definition) is not definition:
                first, second = (_where(d) for d in (self._definitions[kind], definition))
                raise ConfigurationError(
                    f"two tasks are named {kind!r}: {first} and {second}; give one of them name="
                )
        if definition.limits:
            allowances_of([*self._definitions.values(), definition])
        for includer in self._live_includers():
            includer._add(definition)
        self._definitions.update(dict.fromkeys(definition.kinds, definition))

    def _declare(self, declaration: Declaration) -> None:
        if self._declarations.setdefault(declaration.name, declaration) is not declaration:
            raise ConfigurationError(f"two schedules are named {declaration.name!r}")
        for includer in self._live_includers():
            includer._declare(declaration)


def _where(definition: Definition) -> str:
    fn = definition.fn
    return f"{getattr(fn, '__module__', '?')}.{getattr(fn, '__qualname__', definition.name)}"
