"""Comparing a value that was sent with the value that would arrive."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, auto
from typing import Any

import msgspec

from queue_runtime.arguments.payloads.problems import step
from queue_runtime.arguments.payloads.records import fields_of, is_model
from queue_runtime.arguments.payloads.type_notes import without_zones
from queue_runtime.arguments.payloads.unannotated import needed, note_of

_BINARY = (bytes, bytearray, memoryview)
_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)


class Match(Enum):
    """How closely what arrives must match what was sent."""

    EQUAL = auto()
    """As within a model, whose fields already have their annotated types."""
    MEANING = auto()
    """An annotation may convert it, as text to a UUID, or a UUID to text."""
    INPUT = auto()
    """It is the input of a class, as a dict for a model is, so validators may work on it."""


def changes(sent: Any, back: Any, match: Match, path: str = "$") -> Iterator[str]:
    """What would be spoiled, and where. Values are not quoted, as they may be large or private."""
    if _equal(sent, back):
        return
    ours, theirs = _fields(sent), _fields(back)
    if problem := _wrong_type(sent, back, match, ours, theirs):
        yield f"{problem} - at `{path}`"
    elif ours is not None and theirs is not None:
        if isinstance(sent, Mapping) and is_model(type(back)):
            yield from _untyped_inputs(sent, back, path)
        yield from _changed_fields(ours, theirs, _match_within(sent, back, match), path)
    elif isinstance(sent, _SEQUENCES) and isinstance(back, _SEQUENCES) and len(sent) == len(back):
        for index, pair in enumerate(zip(sent, back, strict=True)):
            yield from changes(*pair, match, f"{path}[{index}]")
    elif match is Match.EQUAL or (match is Match.MEANING and _comparable(sent, back)):
        yield _changed(path)


def _untyped_inputs(sent: Mapping[Any, Any], model: Any, path: str) -> Iterator[str]:
    """pydantic reads a model's input from plain JSON, so a field with no type cannot keep one."""
    for name, field in type(model).model_fields.items():
        given = sent.get(name, sent.get(field.alias))
        if _equal(given, getattr(model, name, None)) or not (note := note_of(given)):
            continue
        with suppress(TypeError, NameError):  # msgspec does not know every annotation
            if needed(without_zones(note), msgspec.inspect.type_info(field.annotation)):
                yield f"`{path}.{name}` would arrive as plain JSON; give that field its type"


def _changed(path: str) -> str:
    return (
        f"`{path}` would arrive with another value. It is stored as JSON and validated again, so"
        " it must be written whole, and a validator or __post_init__ must accept its own output"
        " unchanged"
    )


def _equal(sent: Any, back: Any) -> bool:
    if isinstance(sent, datetime) and isinstance(back, datetime) and sent.tzinfo and back.tzinfo:
        return not sent - back  # in an hour that the clocks repeat, == is false across zones
    if isinstance(sent, Decimal) and isinstance(back, Decimal) and sent.is_nan():
        return back.is_nan()
    try:
        return bool(sent == back)
    except (TypeError, ValueError):  # arrays compare item by item, and have no truth value
        return type(sent) is type(back) and repr(sent) == repr(back)


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    fields = fields_of(value)
    if fields is not None and is_model(type(value)):
        return fields | (value.__pydantic_private__ or {})
    return fields


def _wrong_type(
    sent: Any,
    back: Any,
    match: Match,
    ours: Mapping[Any, Any] | None,
    theirs: Mapping[Any, Any] | None,
) -> str | None:
    if isinstance(sent, _BINARY) and isinstance(back, str):
        return "bytes would come back as base64 text; annotate them as bytes, or decode them"
    if isinstance(sent, str) and isinstance(back, _BINARY):
        return "text would be read as base64, since its annotation is bytes; encode it"
    if type(sent) is type(back):
        return None
    becomes = f"a {type(sent).__name__} would come back as a {type(back).__name__}"
    is_subclass = isinstance(sent, type(back)) and not isinstance(sent, Mapping)
    if is_subclass and (lost := [name for name in ours or () if name not in (theirs or ())]):
        return f"{becomes}, without {lost}"
    if match is Match.EQUAL:
        return becomes
    if match is Match.MEANING and type(back) is str and not _has_plain_form(sent):
        return f"{becomes}; annotate it as what it is, or convert it"
    return None


def _has_plain_form(value: Any) -> bool:
    """Whether the value is one, such as a UUID, that an annotation of `str` may convert."""
    try:
        msgspec.to_builtins(value)
    except TypeError:
        return is_model(type(value)) or isinstance(value, date)
    return True


def _match_within(sent: Any, back: Any, match: Match) -> Match:
    if isinstance(back, Mapping):
        return match if isinstance(sent, Mapping) else Match.INPUT
    if not isinstance(sent, type(back)) and not isinstance(back, type(sent)):
        return Match.INPUT
    return Match.EQUAL if match is Match.EQUAL or is_model(type(back)) else Match.MEANING


def _changed_fields(
    ours: Mapping[Any, Any], theirs: Mapping[Any, Any], match: Match, path: str
) -> Iterator[str]:
    converted_keys = {*map(type, ours)} != {*map(type, theirs)}
    if match is Match.MEANING and converted_keys and len(ours) == len(theirs):
        theirs = dict(zip(ours, theirs.values(), strict=True))
    for name, item in ours.items():
        if name in theirs:
            if not _is_remade(name, item, theirs[name]):
                yield from changes(item, theirs[name], match, path + step(name))
        elif match is not Match.INPUT:
            yield f"`{path}{step(name)}` would be missing on arrival; declare it in the annotation"
    if match is Match.EQUAL:
        yield from (_changed(path + step(name)) for name in theirs if name not in ours)


def _is_remade(name: object, sent: Any, back: Any) -> bool:
    """Whether this is private equipment, such as a lock, that each instance makes for itself."""
    return str(name).startswith("_") and type(sent) is type(back) and _has_no_equality(sent)


def _has_no_equality(value: Any) -> bool:
    cls: Any = type(value)
    return cls.__eq__ is object.__eq__ and not isinstance(value, Enum)


def _comparable(sent: Any, back: Any) -> bool:
    """Whether two unequal values are of one kind, so that no conversion explains it."""
    if isinstance(sent, _SETS) and isinstance(back, _SETS):
        return len(sent) != len(back) or {*map(type, sent)} == {*map(type, back)}
    if isinstance(sent, int) and isinstance(back, float):
        return True
    return isinstance(back, type(sent)) or isinstance(sent, type(back))
