"""Storing an exception as JSON, and making one that the same `except` clauses match.

Nothing is imported or called because of what is stored: a class is looked up among the exception
classes that this process already has, and its `__init__` is not run.
"""

import contextlib
import reprlib
from collections.abc import Iterator
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from types import MemberDescriptorType
from typing import Any, TypeAlias, cast
from uuid import UUID

import msgspec
from msgspec import Struct

from queue_runtime.arguments.payloads import read
from queue_runtime.values import storable

MAX_MESSAGE = 2_000
MAX_VALUE_BYTES = 10_000
_MAX_ITEMS = 100
_MAX_DEPTH = 3

_Value: TypeAlias = tuple[str, Any]
"""The name of a type that JSON does not tell apart, or "", and the value as JSON has it."""

_TYPES: tuple[type, ...] = (tuple, set, frozenset, bytes, Decimal, UUID, datetime, date, timedelta)


class _Stored(Struct, omit_defaults=True):
    classes: list[str]
    """The error's class and then its bases, each as "module:name"."""
    message: str
    args: list[_Value] = []
    attributes: dict[str, _Value] = {}
    members: "list[_Stored]" = []
    cause: "_Stored | None" = None


_UNREADABLE = _Stored(["builtins:Exception"], "(the stored error is unreadable)")


def encode(error: BaseException) -> str:
    return msgspec.json.encode(_stored(error, _MAX_DEPTH)).decode()


def decode(text: str) -> Exception:
    return _rebuilt(read(text, _Stored, _UNREADABLE))


def describe(text: str) -> str:
    stored = read(text, _Stored, _UNREADABLE)
    name = stored.classes[0].rpartition(":")[2].rpartition(".")[2]
    return f"{name}: {stored.message}" if stored.message else name


def chain(error: BaseException) -> list[BaseException]:
    """The error, with all that it was raised from, was raised during, or groups."""
    found: dict[int, BaseException] = {}
    todo: list[BaseException | None] = [error]
    while todo:
        if (one := todo.pop()) is not None and id(one) not in found:
            found[id(one)] = one
            todo += [one.__cause__, one.__context__, *_members(one)]
    return list(found.values())


def _members(error: BaseException) -> tuple[BaseException, ...]:
    return error.exceptions if isinstance(error, BaseExceptionGroup) else ()


def _stored(error: BaseException, depth: int) -> _Stored:
    classes = [_name(cls) for cls in type(error).__mro__ if issubclass(cls, Exception)]
    attributes = {name: kept for name, value in _attributes(error) if (kept := _kept(value))}
    stored = _Stored(classes or _UNREADABLE.classes, _message(error))
    stored.args = [_kept(a) or ("", storable(reprlib.repr(a))) for a in error.args[:_MAX_ITEMS]]
    stored.attributes = dict(list(attributes.items())[:_MAX_ITEMS])
    if depth:
        stored.members = [_stored(member, depth - 1) for member in _members(error)[:_MAX_ITEMS]]
        stored.cause = None if error.__cause__ is None else _stored(error.__cause__, depth - 1)
    return stored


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
        if len(text) <= MAX_VALUE_BYTES:
            kept = tag, msgspec.json.decode(text)
            return kept if _restored(kept) == value else None
    return None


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


def _rebuilt(stored: _Stored) -> Exception:
    """As its own class if possible, and otherwise as the nearest base that can be made."""
    for name in stored.classes:
        with contextlib.suppress(Exception):
            error = _instance(_find(Exception, name), stored)
            if _message(error) == stored.message:
                return error
            with contextlib.suppress(TypeError):  # its class is final
                return _instance(_saying(type(error), stored.message), stored)
            return error
    return Exception(stored.message)


def _instance(cls: Any, stored: _Stored) -> Exception:
    builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    group = (stored.args[0][1], list(map(_rebuilt, stored.members))) if stored.members else ()
    try:
        error = builtin.__new__(cls, *group)
    except TypeError:  # an extension's class, which has a layout of its own
        error = cls.__new__(cls, stored.message, [])
    object.__setattr__(error, "args", group or tuple(map(_restored, stored.args)))
    for name, value in stored.attributes.items():
        with contextlib.suppress(AttributeError, TypeError):  # it is read-only
            object.__setattr__(error, name, _restored(value))
    if stored.cause:
        object.__setattr__(error, "__cause__", _rebuilt(stored.cause))
    return cast(Exception, error)


def _saying(cls: type, message: str) -> type:
    """A subclass, for an error whose text came from something that could not be stored."""
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__, "_stands_in": True}
    return type(cls.__name__, (cls,), {**names, "__str__": lambda _: message})
