"""As much of an annotation as a key depends on, in a form that can be stored.

With it, a process that lacks a task predicts the key that the task gives a call: it fills in the
defaults, and knows that "1.5" and "1.50" are one decimal. It cannot run a validator or choose among
a union's members, so the worker confirms the key before the job runs.
"""

import contextlib
import json
import re
import uuid
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import msgspec
from msgspec import Struct
from msgspec import inspect as types

from queue_runtime.arguments import keys
from queue_runtime.arguments.payloads.constraints import unaliased
from queue_runtime.arguments.payloads.records import is_model

_PARSED = {cls.__name__: cls for cls in (Decimal, datetime, date, time, timedelta, uuid.UUID)}
"""The types that have several spellings of one value."""
_MAX_DEPTH = 8
_GUESSABLE_LENGTH = 3
"""So few characters or significant digits could be worked out from any key made from them."""
_SECRET_NAME = re.compile("auth|cred|key|pass|pin|pw|salt|secret|sign|token", re.IGNORECASE)
WITHHELD = '"(the default)"'


class Outline(Struct, frozen=True, omit_defaults=True):
    """With nothing set, a value counts as it is written."""

    parsed: str | None = None
    items: "Outline | None" = None
    """Of a list or a set, or the values of a mapping."""
    is_set: bool = False
    is_choice: bool = False
    """Whether the annotation lists its values, as a `Literal` or an `Enum` does."""
    fields: "dict[str, Field] | None" = None

    @property
    def defaults(self) -> dict[str, str]:
        return {name: f.default for name, f in (self.fields or {}).items() if f.default}


class Field(Struct, frozen=True, omit_defaults=True):
    outline: Outline = Outline()
    default: str | None = None
    """In canonical form."""
    alias: str | None = None


def field_of(annotation: Any, default: Callable[[], Any] | None, depth: int = 0) -> Field:
    try:
        info = types.type_info(unaliased(annotation))
    except (TypeError, NameError, RecursionError):
        info = types.AnyType()
    return Field(_outline(info, depth), _canonical(default))


def _canonical(default: Callable[[], Any] | None) -> str | None:
    with contextlib.suppress(Exception):  # then the job could not be keyed by it either
        if default and (value := default()) is not msgspec.UNSET:
            return keys.canonical(value)
    return None


def _outline(info: types.Type, depth: int) -> Outline:
    if depth > _MAX_DEPTH:
        return Outline()
    within = partial(_outline, depth=depth + 1)
    match info:
        case types.Metadata(type=inner):
            return _outline(inner, depth)
        case types.UnionType(types=(one, types.NoneType()) | (types.NoneType(), one)):
            return _outline(one, depth)
        case types.LiteralType() | types.EnumType():
            return Outline(is_choice=True)
        case types.SetType() | types.FrozenSetType():
            return Outline(items=within(info.item_type), is_set=True)
        case types.ListType() | types.VarTupleType():
            return Outline(items=within(info.item_type))
        case types.DictType():
            return Outline(items=within(info.value_type))
        case types.StructType() | types.DataclassType() | types.TypedDictType():
            return Outline(fields=_record(info, within))
        case types.CustomType(cls=cls) if is_model(cls):
            return Outline(fields=_model(cls, depth + 1))
    name = type(info).__name__.removesuffix("Type").lower()
    return Outline(parsed=next((known for known in _PARSED if known.lower() == name), None))


def _record(info: Any, outline: Callable[[types.Type], Outline]) -> dict[str, Field]:
    def default_of(field: types.Field) -> Callable[[], Any] | None:
        if field.default is not msgspec.NODEFAULT:
            return lambda: field.default
        return None if field.default_factory is msgspec.NODEFAULT else field.default_factory

    fields = {
        field.name: Field(outline(field.type), _canonical(default_of(field)), field.encode_name)
        for field in info.fields
    }
    if tag_field := getattr(info, "tag_field", None):
        fields[tag_field] = Field(Outline(is_choice=True), keys.canonical(info.tag))
    return fields


def _model(cls: Any, depth: int) -> dict[str, Field]:
    fields = {}
    for name, field in cls.model_fields.items():
        default = partial(field.get_default, call_default_factory=True)
        found = field_of(field.annotation, None if field.is_required() else default, depth)
        fields[name] = msgspec.structs.replace(found, alias=field.alias)
    return fields


def discreet(outline: Outline, public: str | None = None) -> Outline:
    """With a stand-in for each default that could be a secret, such as one from the environment.

    `public` is the path of a value that jobs store in the clear anyway.
    """
    first, _, rest = (public or "").partition(".")

    def field_without_secret(name: str, field: Field) -> Field:
        value = json.loads(field.default or "null")
        is_shown = name == public or _is_harmless(name, value, field.outline)
        within = discreet(field.outline, rest if name == first else None)
        return Field(within, field.default if is_shown else WITHHELD, field.alias)

    fields = outline.fields and {n: field_without_secret(n, f) for n, f in outline.fields.items()}
    items = outline.items and discreet(outline.items)
    return msgspec.structs.replace(outline, items=items, fields=fields)


def _is_harmless(name: str, value: Any, outline: Outline) -> bool:
    """Any text may be a secret, whatever it is called, unless its annotation lists it."""
    if not value or value is True:
        return True
    if _SECRET_NAME.search(name):
        return False
    if isinstance(value, list):
        return all(_is_harmless(name, item, outline.items or Outline()) for item in value)
    if isinstance(value, dict):
        fields = outline.fields or {}
        return all(k in fields and _is_harmless(k, v, fields[k].outline) for k, v in value.items())
    if outline.is_choice or outline.parsed not in (None, "UUID"):
        return True
    return len(value if isinstance(value, str) else str(value).strip("-0.")) <= _GUESSABLE_LENGTH


def typed(value: Any, outline: Outline) -> Any:
    """A decoded JSON value as one that has its key. What does not fit is left as it is."""
    if outline.parsed:
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(value, _PARSED[outline.parsed])
    elif outline.fields is not None and isinstance(value, dict):
        return _typed_fields(dict(value), outline.fields)
    elif outline.items and isinstance(value, dict):
        return {name: typed(item, outline.items) for name, item in value.items()}
    elif outline.items and isinstance(value, list):
        items = [typed(item, outline.items) for item in value]
        if not outline.is_set:
            return items
        return [item for _, item in sorted({keys.canonical(i): i for i in items}.items())]
    return value


def _typed_fields(given: dict[str, Any], fields: dict[str, Field]) -> dict[str, Any]:
    found = {}
    for name, field in fields.items():
        if (written := field.alias if field.alias in given else name) in given:
            found[name] = typed(given.pop(written or name), field.outline)
        elif field.default is not None:
            found[name] = json.loads(field.default)
    return given | found
