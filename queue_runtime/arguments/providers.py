"""`Depends`: parameters that a provider fills for each run, and that are never stored."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from inspect import Parameter
from typing import Annotated, Any, ForwardRef, NamedTuple, TypeAlias, get_args, get_origin

from queue_runtime.arguments import functions
from queue_runtime.arguments.payloads.constraints import unaliased
from queue_runtime.arguments.payloads.problems import problem_in
from queue_runtime.arguments.payloads.records import adapter_for
from queue_runtime.errors import ConfigurationError, InvalidInput
from queue_runtime.values import refuse

Function: TypeAlias = Callable[..., Any]

_BY_NAME = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


class Provided(NamedTuple):
    """What `Depends` gives. The fields are named as FastAPI's are."""

    dependency: Any
    use_cache: bool
    scope: str | None = None
    """With "function", it is cleaned up before the providers that have no such scope."""


def Depends(dependency: Function | None = None, *, use_cache: bool = True) -> Any:
    """As a parameter's default, or in `Annotated`: fill it by calling `dependency` for each run.

    That is a function or a generator, sync or async, and by default the annotated class. It is
    called once in a run, however many ask for it, unless `use_cache` is false.
    """
    if dependency is not None:
        _check(dependency)
    return Provided(dependency, use_cache)


def provided_in(fn: Function, parameters: Iterable[Parameter]) -> dict[str, Provided]:
    """Those of the function's parameters that have a `Depends`, in order."""
    found = {}
    for parameter in parameters:
        hint = _hint(fn, parameter)
        if mark := parameter.default if _is_mark(parameter.default) else mark_in(hint):
            where = f"parameter {parameter.name!r} of {_name(fn)}"
            if parameter.kind not in _BY_NAME:
                raise ConfigurationError(f"{where} has a Depends, so it must take a keyword")
            dependency = mark.dependency or _annotated_class(hint, where)
            found[parameter.name] = Provided(
                _check(dependency), mark.use_cache, _scope_of(mark, where)
            )
    return found


_HONOURED = ("dependency", "use_cache", "scope", "scopes")
"""`scopes` only fills a `SecurityScopes` parameter, and a provider with one is refused."""
_INSTEAD = {
    "scope": "make it once with the worker's deps=, and take it from ctx.deps",
    "max_concurrency": "give the task a ConcurrencyLimit",
}


def _scope_of(mark: Any, where: str) -> str | None:
    """Refuses each option of FastAPI's that a job would otherwise ignore."""
    options = getattr(mark, "__dict__", {})
    for name, value in options.items():
        is_known = value in ("function", "request") if name == "scope" else name in _HONOURED
        if not (is_known or value is None or name.startswith("_")):
            raise ConfigurationError(
                f"{where} has Depends({name}={value!r}), which a job cannot honour;"
                f" {_INSTEAD.get(name, 'leave it out')}"
            )
    return "function" if options.get("scope") == "function" else None


def mark_in(hint: Any) -> Any:
    """The `Depends` of an `Annotated[X, Depends(...)]`, or None."""
    with contextlib.suppress(NameError):  # a `type` statement may name what is not defined yet
        if get_origin(hint := unaliased(hint)) is Annotated:
            return next(filter(_is_mark, reversed(get_args(hint)[1:])), None)
    return None


class Wanted:
    """A provider's parameter that takes the job's argument of its name, if there is one."""

    def __init__(self, fn: Function, parameter: Parameter) -> None:
        hint = unaliased(_hint(fn, parameter) or Any)
        if functions.is_field(parameter.default):
            hint = Annotated[hint, parameter.default]
        marks = get_args(hint)[1:] if get_origin(hint) is Annotated else ()
        fields = list(filter(functions.is_field, marks))
        aliases = [alias for field in fields for alias in (field.validation_alias, field.alias)]
        self.name = parameter.name
        self.names = [*(alias for alias in aliases if isinstance(alias, str)), self.name]
        defaults = [parameter, *(parameter.replace(default=field) for field in fields)]
        self._default = next(filter(None, map(functions.default_of, defaults)), None)
        self.is_required = self._default is None
        self._adapter = adapter_for(hint, any_class=True) if fields else None
        self._is_described = bool(fields)
        self._where = f"arguments of {_name(fn)}"

    def keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Python fills in a plain default, but it cannot read one from a `Query(...)`."""
        for name in self.names:
            if name in arguments:
                return {self.name: self._validated(arguments[name])}
        if self._default is None:
            return {self.name: None}  # the task's own default
        return {self.name: self._default()} if self._is_described else {}

    def _validated(self, value: Any) -> Any:
        try:
            return self._adapter.validate_python(value) if self._adapter else value
        except ValueError as error:
            problem = problem_in(error, f"$.{self.name}", value)
        raise InvalidInput(f"{self._where}: {problem}")


class Provider:
    """A dependency's function, and where its own arguments come from."""

    def __init__(self, fn: Function) -> None:
        self.fn = _check(fn)
        self.is_async = functions.is_async(inner := functions.innermost(fn))
        self.is_async |= functions.is_async(fn) or inspect.isasyncgenfunction(inner)
        self.yields = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        try:
            parameters = list(functions.signature_of(fn).parameters.values())
        except ValueError:  # it is written in C
            parameters = []
        self.provided = provided_in(fn, parameters)
        rest = [p for p in parameters if p.name not in self.provided and p.kind in _BY_NAME]
        self.contexts = [p.name for p in rest if functions.names_context(_hint(fn, p))]
        filled = {*self.contexts, *functions.bound_keywords(fn)}
        self.wanted = [Wanted(fn, p) for p in rest if p.name not in filled]

    def keywords(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """What it takes of the job's arguments. Raises `InvalidInput`."""
        return {k: v for wanted in self.wanted for k, v in wanted.keywords(arguments).items()}


class Providers:
    """Those of one task. Each function is inspected once."""

    def __init__(self, kind: str, provided: Mapping[str, Provided], names: Collection[str]) -> None:
        self.provided = provided
        self._kind = kind
        self._names = names
        self._known: dict[Function, Provider] = {}

    def check(self, overrides: Mapping[Function, Function]) -> None:
        def visit(provided: Mapping[str, Provided], path: tuple[Function, ...]) -> None:
            for fn, _, scope in provided.values():
                provider = self.choose(fn, path, overrides)
                if (
                    provider.yields
                    and not scope
                    and any(p.scope for p in provider.provided.values())
                ):
                    raise ConfigurationError(
                        f"task {self._kind!r} depends on {_name(fn)}, which would outlast a"
                        ' provider of its own that has scope="function"; give it that scope too'
                    )
                visit(provider.provided, (*path, fn))

        visit(self.provided, ())

    def choose(
        self, fn: Function, path: tuple[Function, ...], overrides: Mapping[Function, Function]
    ) -> Provider:
        """`path` is what is being provided already. An override may ask for what it replaces."""
        if path.count(fn) > (fn in overrides):
            circle = ", which needs ".join(map(_name, (*path[path.index(fn) :], fn)))
            raise ConfigurationError(f"task {self._kind!r} has a circle of Depends: {circle}")
        chosen = fn if fn in path else overrides.get(fn, fn)
        if (provider := self._known.get(_check(chosen))) is None:
            provider = Provider(chosen)
            required = [wanted for wanted in provider.wanted if wanted.is_required]
            if missing := [one.name for one in required if not {*one.names} & {*self._names}]:
                raise ConfigurationError(
                    f"task {self._kind!r} depends on {_name(chosen)}, whose parameter"
                    f" {missing[0]!r} nothing fills; give it a default, a Depends, the type"
                    " Context, or the name of one of the task's arguments"
                )
            self._known[chosen] = provider
        return provider


def _check(fn: Function) -> Function:
    if not (callable(fn) and isinstance(fn, Hashable)):
        raise refuse("a dependency", "a hashable function or class, not the result of a call", fn)
    return fn


def _is_mark(value: object) -> bool:
    fastapi = sys.modules.get("fastapi.params")
    return isinstance(value, (Provided, fastapi.Depends) if fastapi else Provided)


def _hint(fn: Function, parameter: Parameter) -> Any:
    """The annotation, or None if it names something that is not defined."""
    if not isinstance(parameter.annotation, str | ForwardRef):
        return None if parameter.annotation is parameter.empty else parameter.annotation
    inner = functions.innermost(fn)
    with contextlib.suppress(ConfigurationError):
        written_on = inner.__init__ if inspect.isclass(inner) else inner
        return functions.annotations_of(written_on, [parameter.name]).get(parameter.name)
    return None


def _annotated_class(hint: Any, where: str) -> Any:
    hint = unaliased(hint)
    cls = get_args(hint)[0] if get_origin(hint) is Annotated else hint
    if not inspect.isclass(cls):
        raise ConfigurationError(
            f"{where} has an empty Depends(), so its annotation must be a class defined above it"
        )
    return cls


def _name(fn: Function) -> str:
    return f"{getattr(functions.innermost(fn), '__qualname__', fn)}()"
