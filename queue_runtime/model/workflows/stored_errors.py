"""Storing an exception as JSON, and making one that the same `except` clauses match.

Nothing is imported or called because of what is stored: a class is looked up among the exception
classes that this process already has, and its `__init__` is not run. Reading a detail that could
not be stored is reported, so that no handler takes its absence for an answer.
"""

import contextlib
import re
import reprlib
from collections.abc import Callable, Iterator
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from types import MemberDescriptorType
from typing import Any, TypeAlias, cast
from uuid import UUID

import msgspec
from msgspec import Struct

from queue_runtime.arguments.payloads import json_text, read
from queue_runtime.model.control_flow import Retry, Snooze
from queue_runtime.values import storable

MAX_MESSAGE = 2_000
MAX_VALUE_BYTES = 10_000
_MAX_ITEMS = 100
_MAX_DEPTH = 3

_Value: TypeAlias = tuple[str, Any]
"""The name of a type that JSON does not tell apart, or "", and the value as JSON has it."""

_TYPES: tuple[type, ...] = (tuple, set, frozenset, bytes, Decimal, UUID, datetime, date, timedelta)

_SECRET = re.compile(
    r"header|cookie|auth(?!or(_|s?$))|credential|password|secret|token|api_?key", re.I
)
_USER_IN_URL = re.compile(r"(?<=://)[^/\s'\"]*@")
_QUERY_IN_URL = re.compile(r"((?:://|url: )[^\s'\"?]{0,2000})\?[^\s'\"]*")
_STATUS: tuple[str, ...] = (
    "status_code",
    "status",
    "ok",
    "reason",
    "reason_phrase",
    "is_error",
    "is_success",
)
_STATUS += ("is_client_error", "is_server_error", "is_redirect")

Lacks: TypeAlias = Callable[[str], BaseException]
"""Is told which missing detail was read, and gives what to raise."""


class _Response(Struct):
    """All that is kept of an HTTP response. That of requests is false if its status is bad."""

    status: dict[str, int | bool | str]
    is_true: bool


class _Stored(Struct, omit_defaults=True):
    classes: list[str]
    """The error's class and then its bases, each as "module:name"."""
    message: str
    args: list[_Value] = []
    attributes: dict[str, _Value] = {}
    members: "list[_Stored]" = []
    cause: "_Stored | None" = None
    responses: dict[str, _Response] = {}
    missing: list[str] = []
    """The attributes that could not be stored."""


_UNREADABLE = _Stored(["builtins:Exception"], "(the stored error is unreadable)")


def encode(error: BaseException) -> str:
    return json_text(_stored(error, _MAX_DEPTH))


def decode(text: str, lacks: Lacks) -> Exception:
    return _rebuilt(read(text, _Stored, _UNREADABLE), lacks)


def describe(text: str) -> str:
    stored = read(text, _Stored, _UNREADABLE)
    name = stored.classes[0].rpartition(":")[2].rpartition(".")[2]
    return f"{name}: {stored.message}" if stored.message else name


def causes(error: BaseException) -> list[BaseException]:
    """The error, with all that it groups or was raised `from`, unless it asks for another run."""
    found: dict[int, BaseException] = {}
    todo: list[BaseException | None] = [error]
    while todo:
        if (one := todo.pop()) is not None and id(one) not in found:
            found[id(one)] = one
            if not issubclass(type(one), Retry | Snooze):
                todo += [one.__cause__, *_members(one)]
    return list(found.values())


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _stored(error: BaseException, depth: int) -> _Stored:
    classes = [_name(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)]
    attributes = dict(_attributes(error))
    is_http = any(name.lstrip("_").startswith(("request", "response")) for name in attributes)
    stored = _Stored(classes or _UNREADABLE.classes, _without_secrets(_message(error), is_http))
    for arg in error.args[:_MAX_ITEMS]:
        kept = _kept(_without_secrets(arg, is_http))
        stored.args.append(kept or ("", _without_secrets(storable(reprlib.repr(arg)), is_http)))
    for name, value in list(attributes.items())[:_MAX_ITEMS]:
        is_safe = not _is_secret(name, value) and _without_secrets(value, is_http) is value
        if is_safe and (kept := _kept(value)):
            stored.attributes[name] = kept
        elif response := _response(value):
            stored.responses[name] = response
        elif not _is_for_tracebacks(error, name):
            stored.missing.append(name)
    if depth:
        stored.members = [_stored(member, depth - 1) for member in _members(error)[:_MAX_ITEMS]]
        stored.cause = None if error.__cause__ is None else _stored(error.__cause__, depth - 1)
    return stored


def _is_for_tracebacks(error: BaseException, name: str) -> bool:
    """Python itself reads these when the handler logs the error."""
    return name.startswith("__") or (name == "obj" and isinstance(error, AttributeError))


def _is_secret(name: str, value: Any) -> bool:
    """A number, such as a count of tokens, is not."""
    return not isinstance(value, int | float | None) and bool(_SECRET.search(name))


def _without_secrets(value: Any, is_http: bool) -> Any:
    """The same object, unless it is text with a URL that may hold a password or a key."""
    if type(value) is not str:
        return value
    text = _USER_IN_URL.sub("", value)
    text = _QUERY_IN_URL.sub(r"\1", text) if is_http else text
    return value if text == value else text


def _response(value: Any) -> _Response | None:
    with contextlib.suppress(Exception):
        found = {name: getattr(value, name, None) for name in _STATUS}
        if isinstance(found["status_code"] or found["status"], int):
            status = {name: v for name, v in found.items() if isinstance(v, int | str)}
            return _Response(msgspec.to_builtins(status), bool(value))
    return None


class _StoredResponse:
    def __init__(self, name: str, stored: _Response, lacks: Lacks) -> None:
        self._name, self._is_true, self._lacks = name, stored.is_true, lacks
        vars(self).update(stored.status)

    def __bool__(self) -> bool:
        return self._is_true

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name) if name.startswith("_") else self._lacks(f"{self._name}.{name}")


def _name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def _message(error: BaseException) -> str:
    try:
        return storable(str(error), MAX_MESSAGE)
    except Exception:
        return "(the error has no readable message)"


def _attributes(error: BaseException) -> Iterator[tuple[str, Any]]:
    """Slots too, which is where the built-in errors keep `errno` and the like."""
    for cls in type(error).__mro__:
        if cls is BaseExceptionGroup:  # its members are stored as such
            continue
        for name, member in vars(cls).items():
            is_slot = isinstance(member, MemberDescriptorType) and not name.startswith("__")
            if is_slot and (value := getattr(error, name, None)) is not None:
                yield name, value
    yield from vars(error).items()


def _kept(value: Any) -> _Value | None:
    """None unless the value is small, and comes back equal."""
    cls = type(value)
    with contextlib.suppress(Exception):
        text = msgspec.json.encode(value)
        tag = _name(cls) if cls in _TYPES or isinstance(value, Enum) else ""
        if len(text) <= MAX_VALUE_BYTES and not _has_secret_key(value):
            kept = tag, msgspec.json.decode(text)
            return kept if _restored(kept) == value else None
    return None


def _has_secret_key(value: Any) -> bool:
    if isinstance(value, dict):
        return any(_is_secret(str(k), v) or _has_secret_key(v) for k, v in value.items())
    return isinstance(value, list | tuple) and any(map(_has_secret_key, value))


def _restored(kept: _Value) -> Any:
    tag, value = kept
    cls = tag and (next((t for t in _TYPES if _name(t) == tag), None) or _find(Enum, tag))
    try:
        return msgspec.convert(value, cls) if cls else value
    except msgspec.ValidationError:  # a deploy has changed the enum
        return value


def _find(base: type, name: str) -> Any:
    """The newest subclass of that name. Unlike an import, this finds one made in a function."""
    todo = [base]
    while todo:
        cls = todo.pop()
        if _name(cls) == name and "_stands_in" not in vars(cls):
            return cls
        todo += type.__subclasses__(cls)
    return None


def _rebuilt(stored: _Stored, lacks: Lacks) -> Exception:
    """As its own class if possible, and otherwise as the nearest base that can be made."""
    for name in stored.classes:
        with contextlib.suppress(Exception):
            error = _instance(_find(Exception, name), stored, lacks)
            if _message(error) == stored.message and not stored.missing:
                return error
            with contextlib.suppress(TypeError):  # its class is final
                return _instance(_stand_in(type(error), stored, lacks), stored, lacks)
            return error
    return Exception(stored.message)


def _instance(cls: Any, stored: _Stored, lacks: Lacks) -> Exception:
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    members = [_rebuilt(member, lacks) for member in stored.members]
    group = (stored.args[0][1], members) if members else ()
    try:
        error = builtin.__new__(cls, *group)
    except TypeError:  # an extension's class, which has a layout of its own
        error = cls.__new__(cls, stored.message, [])
    object.__setattr__(error, "args", group or tuple(map(_restored, stored.args)))
    attributes = {name: _restored(value) for name, value in stored.attributes.items()}
    attributes |= {name: _StoredResponse(name, r, lacks) for name, r in stored.responses.items()}
    for name, value in attributes.items():
        with contextlib.suppress(AttributeError, TypeError):  # it is read-only
            object.__setattr__(error, name, value)
    if stored.cause:
        object.__setattr__(error, "__cause__", _rebuilt(stored.cause, lacks))
    return cast(Exception, error)


def _stand_in(cls: type, stored: _Stored, lacks: Lacks) -> type:
    """A subclass, for an error that had something which could not be stored."""

    def missing(name: str) -> property:
        def get(error: Exception) -> Any:
            if name in vars(error):
                return vars(error)[name]
            raise lacks(name.lstrip("_"))

        return property(get, lambda error, value: vars(error).update({name: value}))

    names: dict[str, Any] = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    names["_stands_in"] = True
    names["__str__"] = lambda _: stored.message
    names["__repr__"] = lambda _: f"{cls.__name__}({stored.message!r})"
    return type(cls.__name__, (cls,), names | {name: missing(name) for name in stored.missing})
