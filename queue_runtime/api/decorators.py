"""The types of the decorators that `task(...)` and `batch(...)` return."""

from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, overload

from queue_runtime.api.task import Task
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
