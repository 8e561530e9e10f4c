"""A handler's parameters and return type, as the codecs for its jobs."""

import asyncio
import inspect
import operator
import types
import typing
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from functools import cached_property, lru_cache, partial, reduce
from inspect import Parameter
from typing import Any

import msgspec
from msgspec.structs import asdict, astuple

from queue_runtime.errors import ConfigurationError, InvalidInput
from queue_runtime.model.payloads import Codec

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def _innermost(fn: Callable[..., Any]) -> Any:
    while isinstance(fn, partial):
        fn = fn.func
    return inspect.unwrap(fn if inspect.isroutine(fn) or inspect.isclass(fn) else type(fn).__call__)


def annotations_of(fn: Callable[..., Any], names: typing.Iterable[str]) -> dict[str, Any]:
    """The named annotations alone: the others may be imported only for type checkers."""
    fn = _innermost(fn)
    written = getattr(fn, "__annotations__", {})
    wanted = types.SimpleNamespace(__annotations__={n: written[n] for n in names if n in written})
    try:
        return typing.get_type_hints(wanted, getattr(fn, "__globals__", {}), include_extras=True)
    except NameError as error:
        raise ConfigurationError(
            f"the annotations of {fn.__name__}() are needed at run time, but {error};"
            " define or import that name at the top of its module"
        ) from None


def is_async(fn: object) -> bool:
    return inspect.iscoroutinefunction(fn) or inspect.iscoroutinefunction(type(fn).__call__)


def step_codec(fn: Callable[..., Any]) -> Codec:
    """The codec for what a step's function returns."""
    annotation = annotations_of(fn, ["return"]).get("return", Any)
    if typing.get_origin(annotation) in (Awaitable, Coroutine, asyncio.Future, asyncio.Task):
        annotation = (typing.get_args(annotation) or [Any])[-1]
    try:
        hash(annotation)
    except TypeError:  # as Annotated[...] can be
        return _step_codec.__wrapped__(annotation)
    return _step_codec(annotation)


@lru_cache(256)
def _step_codec(annotation: Any) -> Codec:
    return Codec(annotation, "the result of a step")


class Signature:
    """Annotations are resolved on first use, so that they may name classes defined later."""

    def __init__(self, fn: Callable[..., Any], kind: str, *, context: bool, batch: bool) -> None:
        parameters = list(inspect.signature(fn).parameters.values())
        takes_context = bool(parameters) and _names_context(parameters[0].annotation)
        if takes_context and not context:
            raise ConfigurationError(f"task {kind!r} takes a Context, so it needs context=True")
        if context and not (parameters and parameters.pop(0).kind in _POSITIONAL):
            raise ConfigurationError(
                f"task {kind!r} has context=True, so its first parameter must take the Context"
            )
        if batch and [p.kind in _POSITIONAL for p in parameters] != [True]:
            raise ConfigurationError(f"batch task {kind!r} must take one parameter: a list")
        self.names = tuple(p.name for p in parameters)
        self._fn, self._kind, self._batch = fn, kind, batch
        self._signature = inspect.Signature(parameters)
        self._all_positional = all(p.kind in _POSITIONAL for p in parameters)
        self._plain = all(p.kind is Parameter.POSITIONAL_OR_KEYWORD for p in parameters)

    def check(self) -> None:
        """Refuse a task whose arguments or result could never be stored."""
        try:
            _ = self.arguments, self.result
        except (ConfigurationError, InvalidInput) as error:
            raise ConfigurationError(f"task {self._kind!r} cannot run: {error}") from None

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. Defaults are left out, so a deploy may change them."""
        if self._all_positional and not kwargs and len(args) == len(self.names):
            return dict(zip(self.names, args, strict=False))
        if self._plain and not args and len(kwargs) == len(self.names):
            return kwargs  # decoding finds a wrong name
        try:
            return self._signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise InvalidInput(f"arguments of {self._kind!r}: {error}") from None

    def values(self, stored: str) -> dict[str, Any]:
        """Typed arguments by name, defaults included."""
        return asdict(self.arguments.decode(stored))

    def call_arguments(self, stored: str) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """Stored arguments as the handler's `*args` and `**kwargs`."""
        if self._all_positional:
            return astuple(self.arguments.decode(stored)), {}
        bound = inspect.BoundArguments(self._signature, self.values(stored))
        return bound.args, bound.kwargs

    @cached_property
    def arguments(self) -> Codec:
        hints = annotations_of(self._fn, self.names)
        fields = [
            self._field(parameter, hints.get(name, Any))
            for name, parameter in self._signature.parameters.items()
        ]
        struct = msgspec.defstruct("Arguments", fields, kw_only=True, forbid_unknown_fields=True)
        return Codec(struct, f"arguments of {self._kind!r}")

    @cached_property
    def result(self) -> Codec:
        hint = annotations_of(self._fn, ["return"]).get("return", Any)
        return Codec(_item_type(hint) if self._batch else hint, f"result of {self._kind!r}")

    def _field(self, parameter: Parameter, hint: Any) -> Any:
        name, default = parameter.name, parameter.default
        if self._batch:
            return name, _item_type(hint)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return name, list[hint], []
        if parameter.kind is Parameter.VAR_KEYWORD:
            return name, dict[str, hint], {}
        if default is Parameter.empty:
            return name, hint
        return name, hint, msgspec.field(default_factory=lambda: default)


def _names_context(annotation: object) -> bool:
    cls = typing.get_origin(annotation) or annotation
    return isinstance(cls, type) and cls.__module__ == "queue_runtime.worker.context"


def _members(hint: Any) -> tuple[Any, ...]:
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return typing.get_args(hint) if is_union else (hint,)


def _item_type(hint: Any) -> Any:
    """The `X` of `list[X]`, `list[X | Exception]` or `list[X] | None`."""
    items = [
        item
        for member in _members(hint)
        for argument in typing.get_args(member)[:1]
        for item in _members(argument)
        if not (type(item) is type and issubclass(item, BaseException))
    ]
    return reduce(operator.or_, items) if items else Any
