"""A handler's parameters and return type, as the codecs for its jobs."""

import inspect
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import cached_property, partial
from inspect import Parameter
from typing import Annotated, Any, Union, get_args, get_origin

from msgspec.structs import asdict, astuple

from queue_runtime.arguments import functions
from queue_runtime.arguments.functions import annotations_of, default_of, is_async, is_field
from queue_runtime.arguments.outlines import Outline, field_of
from queue_runtime.arguments.payloads import ArgumentsCodec, Codec, plain_json
from queue_runtime.arguments.payloads.constraints import members_of, unaliased
from queue_runtime.arguments.payloads.shapes import Shape, Unusable, shape_of
from queue_runtime.arguments.providers import Providers, mark_in, provided_in
from queue_runtime.errors import ConfigurationError, InvalidInput

__all__ = ["Signature", "annotations_of", "is_async", "step_codec"]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


class Signature:
    """Annotations are resolved on first use, so that they may name classes defined later."""

    def __init__(self, fn: Callable[..., Any], kind: str, *, context: bool, batch: bool) -> None:
        parameters = list(functions.signature_of(fn).parameters.values())
        takes_context = bool(parameters) and functions.names_context(parameters[0].annotation)
        if takes_context and not context:
            raise ConfigurationError(f"task {kind!r} takes a Context, so it needs context=True")
        if context and not (parameters and parameters.pop(0).kind in _POSITIONAL):
            raise ConfigurationError(
                f"task {kind!r} has context=True, so its first parameter must take the Context"
            )
        provided = provided_in(fn, parameters)
        self._places = {
            p.name: place
            for place, p in enumerate(parameters, int(context))
            if p.name in provided and p.kind in _POSITIONAL
        }
        parameters = [p for p in parameters if p.name not in provided]
        if batch and [p.kind in _POSITIONAL for p in parameters] != [True]:
            raise ConfigurationError(f"batch task {kind!r} must take one parameter: a list")
        self.names = tuple(p.name for p in parameters)
        self.providers = Providers(kind, provided, () if batch else self.names)
        self._imposed: type | None = None
        self._fn, self._kind, self._batch = fn, kind, batch
        self._stored = inspect.Signature(parameters)
        self._positional = [p for p in parameters if p.kind in _POSITIONAL]
        self._all_positional = self._positional == parameters
        self._plain = all(p.kind is Parameter.POSITIONAL_OR_KEYWORD for p in parameters)
        takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in parameters)
        self._shadowed = [p.name for p in parameters if takes_any and p.kind is p.POSITIONAL_ONLY]
        # Only a decorator can tell how an argument was passed, or that a default was left out.
        self._decorated = not batch and functions.is_decorated(fn)

    def impose(self, cls: type) -> None:
        """The parameters are of this type, however they are annotated."""
        self._imposed = cls

    def check(self) -> None:
        """Refuse a task whose arguments or result could never be stored."""
        try:
            _ = self.arguments
        except InvalidInput as error:
            raise ConfigurationError(str(error)) from None
        if self.result.problem and not functions.returns_nothing(self._fn):
            raise ConfigurationError(_cannot_store(self.result))

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        """The stored form of a call's arguments."""
        if kwargs and (provided := self.providers.provided.keys() & kwargs):
            raise InvalidInput(
                f"arguments of {self._kind!r}: {min(provided)!r} has a Depends, which fills it for"
                " each run, so leave it out"
            )
        text = self.arguments.encode(self.bind(args, kwargs))
        # Every reader of JSON skips this last line, which has a space for each positional argument.
        return f"{text}\n{' ' * len(args)}" if self._decorated else text

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name. Defaults are left out, so a deploy may change them."""
        if self._all_positional and not kwargs and len(args) == len(self.names):
            return dict(zip(self.names, args, strict=False))
        if self._plain and not args and len(kwargs) == len(self.names):
            return kwargs  # decoding finds a wrong name
        # Python gives `**kwargs` a keyword that is named like a positional-only parameter, but
        # older versions of `inspect` refuse it.
        surplus = {name: kwargs[name] for name in self._shadowed if name in kwargs}
        try:
            named = {name: value for name, value in kwargs.items() if name not in surplus}
            bound = self._stored.bind(*args, **named).arguments
        except TypeError as error:
            raise InvalidInput(f"arguments of {self._kind!r}: {error}") from None
        if surplus:
            bound.setdefault(self.names[-1], {}).update(surplus)
        return bound

    def values(self, stored: str) -> dict[str, Any]:
        """Typed arguments by name, defaults included."""
        return asdict(self.arguments.decode(stored))

    def key_values(self, stored: str) -> dict[str, Any]:
        """The same for making keys, in which an unannotated value counts as its plain JSON."""
        return self.values(plain_json(stored))

    def outline(self, names: Collection[str]) -> Outline:
        """Of these parameters, for keys that are made where the task is not known."""
        fields = {}
        for name, parameter in self._stored.parameters.items():
            if name in names:
                try:
                    annotation = self._stored_type(parameter)
                except ConfigurationError:  # it has a default, and can be given no value
                    annotation = Any
                fields[name] = field_of(annotation, None if self._batch else default_of(parameter))
        return Outline(fields=fields)

    def call_arguments(self, stored: str) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """Stored arguments as the handler's `*args` and `**kwargs`."""
        if self._all_positional and not self._decorated:
            return astuple(self.arguments.decode(stored)), {}
        values = self.values(stored)
        args = inspect.BoundArguments(self._stored, values).args
        wanted = self._as_sent(stored) if self._decorated else self.names
        if self._decorated and len(args) == len(self._positional):  # nothing is left for *args
            args = args[: self._count_by_position(stored, wanted)]
        kwargs, taken = {}, min(len(args), len(self._positional))
        for parameter in list(self._stored.parameters.values())[taken:]:
            if parameter.kind is Parameter.VAR_KEYWORD:
                kwargs.update(values[parameter.name])
            elif parameter.name in wanted and parameter.kind is not Parameter.VAR_POSITIONAL:
                kwargs[parameter.name] = values[parameter.name]
        return args, kwargs

    def for_providers(self, stored: str) -> Mapping[str, Any]:
        """The arguments by name, less those that were left to a default of None."""
        if self._batch:
            return {}
        sent, values = self.arguments.names_in(stored), self.values(stored)
        for name, parameter in self._stored.parameters.items():
            if parameter.kind is Parameter.VAR_KEYWORD:
                values = values[name] | values
        return {
            n: v for n, v in values.items() if v is not None or n in sent or n not in self.names
        }

    def with_provided(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], provided: Mapping[str, Any]
    ) -> Callable[[], Any]:
        """The handler's call, with its providers' values among the other arguments."""
        args, kwargs = list(args), {**kwargs, **provided}
        for name, place in self._places.items():
            if place < len(args):
                args.insert(place, kwargs.pop(name))
        return partial(self._fn, *args, **kwargs)

    def _as_sent(self, stored: str) -> tuple[str, ...]:
        """The parameters to pass. Python fills in the rest, but it cannot read a `Field`."""
        sent, parameters = self.arguments.names_in(stored), self._stored.parameters
        return tuple(n for n, p in parameters.items() if n in sent or is_field(p.default))

    def _count_by_position(self, stored: str, passed: tuple[str, ...]) -> int:
        """As many as the caller passed so. A call by name passes the required ones by position."""
        _, is_recorded, spaces = stored.rpartition("}\n")
        count = 0
        for index, parameter in enumerate(self._positional):
            was = index < len(spaces) if is_recorded else parameter.default is Parameter.empty
            must = parameter.kind is Parameter.POSITIONAL_ONLY or not self._takes_keywords
            if parameter.name in passed and (was or must):
                count = index + 1
        return count

    @cached_property
    def _takes_keywords(self) -> bool:
        """A wrapper that takes only `*args` must be given every argument by position."""
        try:
            outer = functions.signature_of(self._fn, follow_wrapped=False).parameters
        except ValueError:  # it is written in C, as the wrapper of functools.cache is
            return True
        takes_any = any(p.kind is Parameter.VAR_KEYWORD for p in outer.values())
        return takes_any or all(name in outer for name in self.names)

    @cached_property
    def arguments(self) -> ArgumentsCodec:
        shapes, defaults = {}, {}
        for name, parameter in self._stored.parameters.items():
            if default := None if self._batch else default_of(parameter):
                defaults[name] = default
            try:
                shapes[name] = shape_of(self._stored_type(parameter))
            except ConfigurationError as error:
                if not default:
                    raise ConfigurationError(f"task {self._kind!r}: {error}") from None
                shapes[name] = Unusable(str(error))
        codec = ArgumentsCodec(shapes, defaults, f"arguments of {self._kind!r}")
        if codec.problem:
            raise InvalidInput(_cannot_store(codec))
        return codec

    @cached_property
    def result(self) -> Codec:
        return Codec(_result_shape(self._fn, self._batch), f"result of {self._kind!r}")

    def _stored_type(self, parameter: Parameter) -> Any:
        if self._imposed:
            return self._imposed
        hint: Any = annotations_of(self._fn, [parameter.name]).get(parameter.name, Any)
        if mark_in(hint):
            raise InvalidInput(
                f"task {self._kind!r}: the Depends in the annotation of {parameter.name!r} is"
                " defined below the task; move it above"
            )
        if self._batch:
            return _item_type(hint)
        if parameter.kind is Parameter.VAR_POSITIONAL:
            return list[hint]
        if parameter.kind is Parameter.VAR_KEYWORD:
            return dict[str, hint]
        return Annotated[hint, parameter.default] if is_field(parameter.default) else hint


_step_codecs: dict[tuple[Any, int], tuple[Codec, object]] = {}


def step_codec(fn: Callable[..., Any]) -> Codec:
    """The codec for what a step's function returns. Raises if that could never be stored."""
    inner = functions.innermost(fn)
    namespace = getattr(inner, "__globals__", None)
    # Lambdas and closures are made anew for each call, so the key is what the annotation depends
    # on. The entry holds the namespace, which keeps its id from being reused.
    key = functions.written_annotations(inner).get("return", Any), id(namespace)
    try:
        return _step_codecs[key][0]
    except (KeyError, TypeError) as miss:  # Annotated[...] can be unhashable
        can_cache = isinstance(miss, KeyError)
    codec = Codec(_result_shape(fn, batch=False), "the result of a step")
    if codec.problem and not functions.returns_nothing(fn):
        raise ConfigurationError(_cannot_store(codec))
    if can_cache and not codec.problem:
        if len(_step_codecs) >= 1024:
            _step_codecs.clear()
        _step_codecs[key] = codec, namespace
    return codec


def _cannot_store(codec: Codec) -> str:
    return f"{codec.what} cannot be stored as annotated: {codec.problem}"


def _result_shape(fn: Callable[..., Any], batch: bool) -> Shape:
    try:
        hint = annotations_of(fn, ["return"]).get("return", Any)
    except ConfigurationError as error:
        return Unusable(str(error))
    cls = get_origin(hint) or hint
    if isinstance(cls, type) and issubclass(cls, Awaitable):
        hint = (get_args(hint) or [Any])[-1]
    return shape_of(_item_type(hint) if batch else hint)


def _item_type(hint: Any) -> Any:
    """The `X` of `list[X]`, `list[X | Exception]` or `list[X] | None`."""
    items = [
        item
        for member in members_of(unaliased(hint))
        for argument in get_args(member)[:1]
        for item in members_of(argument)
        if not (type(item) is type and issubclass(item, BaseException))
    ]
    return Union[*items] if items else Any
