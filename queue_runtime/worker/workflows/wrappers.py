"""Connections that a step reaches through other objects, such as a repository or a closure.

Only fields are followed, and none of the application's code is run. Collections and pools are not
entered, and nor is what all jobs share, since a transaction in there may be another job's.
That is no concern if the handler has itself begun it, in a `with` block around the step.
"""

import functools
import gc
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.transactions import is_connection

_DEPTH = 6
_MAX_FIELDS = 50
_STANDARD = frozenset({"function", "method", "partial", "SimpleNamespace", "Cursor"})


def wrapped_connections(
    attempt: Attempt, fn: Callable[..., Any], values: Sequence[Any]
) -> list[object]:
    """`values` are the arguments of `fn`. A small collection among them counts as a wrapper."""
    wrappers: list[object] = [fn] if getattr(fn, "__closure__", None) else []
    for value in values:
        if type(value) is dict and len(value) <= _MAX_FIELDS:
            wrappers += value.values()
        elif type(value) in (list, tuple) and len(value) <= _MAX_FIELDS:
            wrappers += value
        elif _may_wrap(value):
            wrappers.append(value)
    if not wrappers or next(_connections_in(wrappers, set()), None) is None:
        return []
    shared = [attempt.services.deps]
    for function in (fn, attempt.definition.fn):
        names = getattr(inspect.unwrap(function), "__globals__", {})
        shared += [value for value in names.values() if type(value) is not FunctionType]
    others = set(map(id, _connections_in(shared, set())))
    return list(_connections_in(wrappers, others))


def defaults_of(fn: object) -> list[object]:
    """A lambda in a loop is often given its values this way."""
    if type(fn) is not FunctionType:
        return []
    return [*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values()]


def connections_of(managers: Iterable[object]) -> Iterator[object]:
    """Those that are among these context managers, or whose transactions are."""
    for manager in managers:
        if is_connection(manager):
            yield manager
        elif type(manager).__name__.endswith(("Transaction", "SessionContextManager")):
            yield from itertools.islice(filter(is_connection, _fields(manager)), 1)


def _connections_in(values: Iterable[object], seen: set[int]) -> Iterator[object]:
    for _ in range(_DEPTH):
        fields: list[object] = []
        for value in values:
            if id(value) not in seen:
                seen.add(id(value))
                if is_connection(value):
                    yield value
                elif _may_wrap(value):
                    fields += _fields(value)
        if not (values := fields):
            return


def _fields(value: object) -> Iterable[object]:
    if isinstance(value, FunctionType):
        return [*gc.get_referents(*value.__closure__ or ()), *defaults_of(value)]
    if isinstance(value, functools.partial):
        return value.func, *value.args, *value.keywords.values()
    try:
        named = object.__getattribute__(value, "__dict__").values()
    except AttributeError:
        named = ()
    return [*named, *gc.get_referents(value)][:_MAX_FIELDS]


def _may_wrap(value: object) -> bool:
    cls: type = type(value)
    return _is_wrapper_class(cls)


@functools.lru_cache(1024)
def _is_wrapper_class(cls: type) -> bool:
    package, name = str(cls.__module__).partition(".")[0], cls.__name__
    if package in sys.stdlib_module_names:
        return name in _STANDARD
    is_shared = package.startswith("queue_runtime") or name.endswith(("Pool", "Engine"))
    return not (is_shared or issubclass(cls, type | dict | list | set))
