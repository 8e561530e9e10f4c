"""The constraints that pydantic and annotated_types put in `Annotated`, which msgspec ignores.

They only check a decoded value. One that a validator would change is refused when it is sent: the
sender may have applied the same validator already, and twice is not always the same as once.
"""

import types
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Annotated, Any, get_args, get_origin

import msgspec
import typing_extensions

from queue_runtime.arguments.payloads.problems import Unmet, problem_in, step
from queue_runtime.arguments.payloads.records import adapter_for, field_names, fields_of

Check = Callable[[Any, str], None]
"""Takes a value and its path, and raises `Unmet`."""

_QUALIFIERS = (typing.Required, typing.NotRequired, typing.Final)


def unaliased(hint: Any) -> Any:
    """The type that a `NewType` or a `type` statement stands for."""
    origin = get_origin(hint)
    if isinstance(hint, typing.NewType):
        return unaliased(hint.__supertype__)
    if type(hint).__name__ == "TypeAliasType":
        return unaliased(hint.__value__)
    if type(origin).__name__ == "TypeAliasType":
        given = dict(zip(origin.__type_params__, get_args(hint), strict=False))
        wanted = tuple(given.get(p, Any) for p in getattr(origin.__value__, "__parameters__", ()))
        return unaliased(origin.__value__[wanted] if wanted else origin.__value__)
    return unaliased(get_args(hint)[0]) if origin in _QUALIFIERS else hint


def listed(hint: Any) -> Any:
    """The type with a list for each `Iterable` in it, since that is what arrives."""
    origin, args = get_origin(hint), get_args(hint)
    inner = tuple(map(listed, args))
    if (origin or hint) is Iterable:
        return types.GenericAlias(list, inner or (Any,))
    if all(new is old for new, old in zip(inner, args, strict=True)):
        return hint
    generic: Any = typing.Union if origin is types.UnionType else origin
    return generic[inner]


def members_of(hint: Any) -> tuple[Any, ...]:
    """The members of a union. Any other type is its own only member."""
    return get_args(hint) if get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def checker(hint: Any, *, sending: bool = False) -> Check | None:
    """What checks the constraints anywhere within `hint`, or None if it has none."""
    if not _is_constrained(hint, []):
        return None
    adapters: dict[int, Any] = {}
    known: dict[int, tuple[Any, dict[Any, Any]]] = {}

    def check(hint: Any, value: Any, path: str) -> None:
        if id(hint) not in known:  # the entry holds the hint, which keeps its id from being reused
            parts = {key: part for key, part in _parts(hint).items() if _is_constrained(part, [])}
            adapters[id(hint)] = _adapter(unaliased(hint))
            known[id(hint)] = hint, parts
        parts, bare = known[id(hint)][1], unaliased(hint)
        if len(members_of(bare)) > 1:
            _check_union(check, members_of(bare), value, path)
        elif get_origin(bare) is Annotated:
            for part in parts.values():
                check(part, value, path)
            _validate(adapters[id(hint)], value, path, sending)
        else:
            for key, part in parts.items():
                for further, item in _items(bare, key, value):
                    check(part, item, path + further)

    return lambda value, path: check(hint, value, path)


def _parts(hint: Any) -> dict[Any, Any]:
    """The types directly within one: a class's fields by name, or else its arguments by index."""
    hint = unaliased(hint)
    cls = get_origin(hint) or hint
    if cls is Annotated:
        return {0: hint.__origin__}
    names = field_names(cls)
    if names is None and not (typing_extensions.is_typeddict(cls) or hasattr(cls, "_fields")):
        return {} if cls is typing.Literal else dict(enumerate(get_args(hint)))
    if fields := getattr(cls, "__pydantic_fields__", None):
        return {name: Annotated[field.annotation, field] for name, field in fields.items()}
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError:  # msgspec has read the fields, so this is a name that no field uses
        return {}
    given = dict(zip(getattr(cls, "__parameters__", ()), get_args(hint), strict=False))
    return {
        name: given.get(part, part) if isinstance(part, typing.TypeVar) else part
        for name, part in hints.items()
        if names is None or name in names
    }


def _rules(hint: Any) -> list[Any]:
    return [
        rule
        for rule in (hint.__metadata__ if get_origin(hint) is Annotated else ())
        if hasattr(rule, "__get_pydantic_core_schema__")
        or any(c.__module__.startswith(("pydantic", "annotated_types")) for c in type(rule).__mro__)
    ]


def _is_constrained(hint: Any, seen: list[Any]) -> bool:
    if hint in seen:
        return False
    seen.append(hint)
    parts = _parts(hint).values()
    return bool(_rules(unaliased(hint))) or any(_is_constrained(part, seen) for part in parts)


def _adapter(hint: Any) -> Any:
    if not (rules := _rules(hint)):
        return None
    return adapter_for(hint, any_class=True) or adapter_for(Annotated[Any, *rules])


def _validate(adapter: Any, value: Any, path: str, sending: bool) -> None:
    try:
        valid = adapter.validate_python(value) if adapter else value
    except Exception as error:
        raise Unmet(problem_in(error, path, value)) from None
    if sending and not (valid is None or valid is value or valid == value):
        raise Unmet(f"a validator would change the value; apply it before sending - at `{path}`")


def _check_union(
    check: Callable[[Any, Any, str], None], members: tuple[Any, ...], value: Any, path: str
) -> None:
    """The value must meet one of the members that it could be."""
    failure = None
    for member in members:
        if _could_be(member, value):
            try:
                return check(member, value, path)
            except Unmet as unmet:
                failure = failure or unmet
    if failure:
        raise failure
    return None


def _could_be(hint: Any, value: Any) -> bool:
    hint = unaliased(hint)
    cls = get_origin(hint) or hint
    if cls is Annotated:
        return _could_be(hint.__origin__, value)
    if cls is typing.Literal:
        return value in get_args(hint)
    if len(members_of(hint)) > 1:
        return any(_could_be(member, value) for member in members_of(hint))
    if typing_extensions.is_typeddict(cls):
        return isinstance(value, dict)
    return cls is Any or not isinstance(cls, type) or isinstance(value, cls)


def _items(hint: Any, key: str | int, value: Any) -> list[tuple[str, Any]]:
    """The values that one of `_parts(hint)` describes, each with its step in a path."""
    if isinstance(key, str):
        fields = value._asdict() if hasattr(value, "_asdict") else fields_of(value) or value
        is_given = isinstance(fields, Mapping) and key in fields
        return [(f".{key}", fields[key])] if is_given and not _is_default(value, key) else []
    if isinstance(value, Mapping):
        return [(step(name), item if key else name) for name, item in value.items()]
    if get_origin(hint) is tuple and ... not in get_args(hint):
        return [(f"[{key}]", value[key])]
    is_array = isinstance(value, Collection)
    return [(f"[{index}]", item) for index, item in enumerate(value)] if is_array else []


def _is_default(record: Any, name: str) -> bool:
    """A field may hold None or UNSET for want of a value, whatever its constraints say."""
    return getattr(record, name, ...) is None or getattr(record, name, ...) is msgspec.UNSET
