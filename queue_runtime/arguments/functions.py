"""The application's functions: what they declare behind decorators, and calling a lifespan."""

import contextlib
import dis
import inspect
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, AbstractContextManager, AsyncExitStack
from functools import partial
from itertools import pairwise
from typing import Any

from queue_runtime.errors import ConfigurationError

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    # Annotations are evaluated when they are asked for, and may name what is not defined yet.
    signature_of = partial(inspect.signature, annotation_format=Format.FORWARDREF)
    written_annotations = partial(get_annotations, format=Format.FORWARDREF)
else:
    signature_of = inspect.signature

    def written_annotations(fn: Any) -> dict[str, Any]:
        return getattr(fn, "__annotations__", {})


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def _layers(fn: Any) -> Iterator[Any]:
    """The callable, and then each one that it hands its arguments to."""
    yield fn
    if isinstance(fn, partial):
        yield from _layers(fn.func)
    elif hasattr(fn, "__wrapped__"):
        yield from _layers(inspect.unwrap(fn))
    elif not (inspect.isroutine(fn) or inspect.isclass(fn)):
        yield from _layers(type(fn).__call__)


def innermost(fn: Callable[..., Any]) -> Any:
    if type(fn) is types.FunctionType and not hasattr(fn, "__wrapped__"):  # as for most steps
        return fn
    *_, last = _layers(fn)
    return last


def is_decorated(fn: Callable[..., Any]) -> bool:
    return any(hasattr(layer, "__wrapped__") for layer in _layers(fn))


def annotations_of(fn: Callable[..., Any], names: Iterable[str]) -> dict[str, Any]:
    """The named annotations alone: the others may be imported only for type checkers."""
    fn = innermost(fn)
    written = written_annotations(fn)
    wanted = types.SimpleNamespace(__annotations__={n: written[n] for n in names if n in written})
    parameters = {parameter.__name__: parameter for parameter in getattr(fn, "__type_params__", ())}
    try:
        return typing.get_type_hints(
            wanted, getattr(fn, "__globals__", {}), parameters, include_extras=True
        )
    except (NameError, AttributeError, TypeError, SyntaxError) as error:
        raise ConfigurationError(
            f"the annotations of {fn.__name__}() are needed at run time, but {error};"
            " define or import that name at the top of its module"
        ) from None


def is_field(default: object) -> bool:
    """Whether a default is pydantic's `Field(...)` or FastAPI's `Query(...)` and the like."""
    fields = sys.modules.get("pydantic.fields")
    return bool(fields and isinstance(default, fields.FieldInfo))


def default_of(parameter: inspect.Parameter) -> Callable[[], Any] | None:
    """What gives the parameter its value when none was sent. None means that it is required."""
    default = parameter.default
    if parameter.kind is inspect.Parameter.VAR_POSITIONAL:
        return list
    if parameter.kind is inspect.Parameter.VAR_KEYWORD:
        return dict
    if is_field(default):
        make = partial(default.get_default, call_default_factory=True)
        return None if default.is_required() else make
    return None if default is inspect.Parameter.empty else lambda: default


def bound_keywords(fn: Callable[..., Any]) -> set[str]:
    """Those that a `partial` has filled, though its signature shows them as defaults."""
    return {name for layer in _layers(fn) if isinstance(layer, partial) for name in layer.keywords}


def names_context(annotation: object) -> bool:
    cls = typing.get_origin(annotation) or annotation
    return isinstance(cls, type) and cls.__module__ == "queue_runtime.worker.context"


def returns_nothing(fn: Callable[..., Any]) -> bool:
    """Whether every `return` in the function gives None, whatever its annotation says."""
    code = getattr(innermost(fn), "__code__", None)
    if code is None:
        return False
    for before, step in pairwise(dis.get_instructions(code)):
        if step.opname == "RETURN_CONST" and step.argval is not None:
            return False
        loads_none = before.opname == "LOAD_CONST" and before.argval is None
        if step.opname == "RETURN_VALUE" and (step.is_jump_target or not loads_none):
            return False
    return True


async def entered(make: Callable[[], Any], stack: AsyncExitStack) -> Any:
    """What a function gives is awaited or entered, as a lifespan would be."""
    if inspect.isasyncgenfunction(make):
        make = contextlib.asynccontextmanager(make)
    elif inspect.isgeneratorfunction(make):
        make = contextlib.contextmanager(make)
    made = make()
    if isinstance(made, AbstractAsyncContextManager):
        return await stack.enter_async_context(made)
    if isinstance(made, AbstractContextManager):
        return stack.enter_context(made)
    return await made if inspect.isawaitable(made) else made
