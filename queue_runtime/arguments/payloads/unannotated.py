"""Values that no annotation describes: noting their types, and making them again from JSON.

A note is taken from the value alone, since a sender may not know the annotation. What the
annotation does describe is then left out of it.
"""

from collections import deque
from collections.abc import Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, get_origin
from uuid import UUID

import msgspec
from msgspec import inspect as types

from queue_runtime.arguments.payloads import zones
from queue_runtime.arguments.payloads.constraints import listed
from queue_runtime.arguments.payloads.problems import Unmet, step
from queue_runtime.arguments.payloads.records import field_names, fields_of, is_model
from queue_runtime.arguments.payloads.text import Number, is_lazy_text, write
from queue_runtime.arguments.payloads.type_notes import Node, Note, map_members

ANY = types.AnyType()
OPAQUE = types.CustomType(type)
"""A place whose value a class or pydantic reads for itself."""

_TEXTS: dict[str, type] = {
    "decimal": Decimal,
    "uuid": UUID,
    "datetime": datetime,
    "date": date,
    "time": time,
    "timedelta": timedelta,
    "bytes": bytes,
    "bytearray": bytearray,
}
_KEYS: dict[str, type] = {"int": int, "float": float}
_ARRAYS: dict[str, type] = {"set": set, "frozenset": frozenset, "tuple": tuple}
_SCALARS = _TEXTS | _KEYS
_ZONED = (types.DateTimeType, types.TimeType, types.CustomType)
_MINUTE = timedelta(minutes=1)
_PLAIN: tuple[dict[str, Any], ...] = ({}, {"keys": None}, {"type": "list"})
_JSON = frozenset((str, int, float, bool, type(None)))


def note_of(value: Any, in_set: bool = False) -> Note:
    """What the JSON of a value does not say. The value must have been written without an error."""
    if type(value) in _JSON:
        return None
    if isinstance(value, dict):
        return _note_of_mapping(value)
    if isinstance(value, list | tuple):
        # Elsewhere a tuple may arrive as a list, but a set cannot hold one.
        return _node(enumerate(value), in_set, type="tuple" if in_set else "list")
    if isinstance(value, set | frozenset):
        return _node(enumerate(value), True, type="set" if isinstance(value, set) else "frozenset")
    if isinstance(value, Number):
        return Node(number=value.digits)
    if isinstance(value, datetime | time) and (value.utcoffset() or _MINUTE) % _MINUTE:
        raise Unmet("JSON has no time zone offset with seconds; convert the time to UTC")
    if zone := zones.zone_of(value):
        return Node(zone=zone)
    if name := _name_among(_TEXTS, value):
        return name
    if isinstance(value, Mapping):
        return _note_of_mapping(value)
    if isinstance(value, str | int | float) or is_lazy_text(value):  # it equals its plain form
        return None
    if isinstance(value, memoryview):
        return "bytes"
    if is_model(type(value)) and zones.has_zone(value):
        return _note_of_model(value)
    config = getattr(value, "__struct_config__", None)
    is_array = isinstance(value, deque) or (config and config.array_like)
    return _node(
        _written_members(value), cls=type(value).__name__, type="list" if is_array else None
    )


def _name_among(classes: Mapping[str, type], value: object) -> str | None:
    return next((name for name, cls in classes.items() if isinstance(value, cls)), None)


def _note_of_mapping(value: Mapping[Any, Any]) -> Note:
    if {*map(type, value)} <= {str}:
        return _node(value.items())
    names = msgspec.json.decode(write(dict.fromkeys(value, 0), "a key"))
    if len(names) < len(value):
        raise Unmet("two keys of a dict have one form in JSON, so one would be missing on arrival")
    of_keys = {str(i): _name_among(_KEYS, key) or note_of(key) for i, key in enumerate(value)}
    return _node(zip(names, value.values(), strict=True), keys=_joined(of_keys))


def _note_of_model(model: Any) -> Node:
    """A model writes and reads its fields for itself, so only their zones are noted."""
    fields = fields_of(model) or {}
    is_root = type(model).__pydantic_root_model__
    note = needed(note_of(fields["root"] if is_root else fields), OPAQUE)
    node = note if isinstance(note, Node) else Node()
    return msgspec.structs.replace(node, cls=type(model).__name__)


def _written_members(value: Any) -> Iterable[tuple[object, Any]]:
    if isinstance(value, deque):
        return enumerate(value)
    if field_names(type(value)) is None:
        return ()
    fields = {k: None if v is msgspec.UNSET else v for k, v in (fields_of(value) or {}).items()}
    if not isinstance(value, msgspec.Struct):
        return fields.items()
    if (config := value.__struct_config__).array_like:
        return enumerate(fields.values(), 1 if config.tag_field else 0)
    return zip(value.__struct_encode_fields__, fields.values(), strict=True)


def _node(members: Iterable[tuple[object, Any]], in_set: bool = False, **own: Any) -> Node | None:
    notes = {k: None if type(item) in _JSON else note_of(item, in_set) for k, item in members}
    return _joined(notes, **own)


def _joined(notes: Mapping[Any, Note], **own: Any) -> Node | None:
    at = {str(name): note for name, note in notes.items() if note is not None}
    if len(at) == len(notes) > 1:
        first, *others = at.values()
        if all(note == first for note in others):
            return Node(each=first, **own)
    return Node(at=at, **own) if at or own not in _PLAIN else None


def needed(note: Note, info: types.Type, path: str = "$", *, strict: bool = False) -> Note:
    """The part of a note that the annotation does not say.

    Where neither can bring a class back it is read as plain JSON or, with `strict`, refused.
    """
    if note is None:
        return None
    options = _options(info)
    is_open = ANY in options
    if isinstance(note, str):
        return note if is_open else None
    if note.number:
        is_exact = any(isinstance(one, types.DecimalType | types.CustomType) for one in options)
        return note if is_exact else None
    if note.cls and is_open and strict:
        raise Unmet(
            f"a {note.cls} would arrive as plain JSON; annotate it as what it is, or convert it"
            f" - at `{path}`"
        )
    if note.zone:
        return note if is_open or any(isinstance(one, _ZONED) for one in options) else None
    place = _container(options, note)
    fields, rest = _parts(place)
    at = {name: note.each for name in fields if note.each} or note.at
    kept = {
        name: needed(item, fields.get(name, rest), path + step(name), strict=strict)
        for name, item in at.items()
    }
    key = place.key_type if isinstance(place, types.DictType) else ANY if is_open else OPAQUE
    keys = needed(note.keys, types.ListType(key), path, strict=strict)
    node = Node(
        keys=keys if isinstance(keys, Node) else None,
        each=None if fields else needed(note.each, rest, f"{path}[...]", strict=strict),
        at={name: item for name, item in kept.items() if item},
    )
    if node == Node() and not (is_open and note.type in _ARRAYS):
        return None
    node.type = note.type if is_open else note.type and "list"
    node.cls = note.cls if len(options) > 1 else None  # it tells a union's members apart
    return node


def _options(info: types.Type) -> list[types.Type]:
    """The members of a union, or else the type itself."""
    if isinstance(info, types.Metadata):
        return _options(info.type)
    if isinstance(info, types.UnionType):
        return [option for member in info.types for option in _options(member)]
    if isinstance(info, types.CustomType) and (get_origin(info.cls) or info.cls) is Iterable:
        return [_as_list(info.cls)]
    return [ANY if isinstance(info, types.CustomType) and info.cls is object else info]


@lru_cache(256)
def _as_list(iterable: Any) -> types.Type:
    return types.type_info(listed(iterable))


def _container(options: list[types.Type], note: Node) -> types.Type:
    """The member of a union that the note is about."""

    def fit(option: types.Type) -> tuple[bool, ...]:
        fields, rest = _parts(option)
        is_array = isinstance(option, types.CollectionType) or "0" in fields
        return (
            getattr(getattr(option, "cls", None), "__name__", "") == note.cls,
            bool(fields) or rest is not _NOTHING,
            is_array == bool(note.type),
            len(fields.keys() & note.at.keys()) == len(note.at),
        )

    return options[0] if len(options) == 1 else max(options, key=fit)


_NOTHING = types.NoneType()


def _parts(info: types.Type) -> tuple[dict[str, types.Type], types.Type]:
    """The types of the members that have their own, by name or index, and that of any other."""
    if isinstance(info, types.AnyType | types.CustomType):
        return {}, info
    if isinstance(info, types.CollectionType):
        return {}, info.item_type
    if isinstance(info, types.DictType):
        return {}, info.value_type
    if isinstance(info, types.TupleType):
        return {str(index): item for index, item in enumerate(info.item_types)}, _NOTHING
    fields: Iterable[types.Field] = getattr(info, "fields", ())
    if isinstance(info, types.NamedTupleType) or getattr(info, "array_like", False):
        first = 1 if getattr(info, "tag_field", None) else 0
        return {str(index): field.type for index, field in enumerate(fields, first)}, _NOTHING
    return {field.encode_name: field.type for field in fields}, _NOTHING


def has_open_places(info: types.Type, seen: set[int]) -> bool:
    """Whether a value of this type can have a part that the type does not describe."""
    if id(info) in seen:
        return False
    seen.add(id(info))
    for option in _options(info):
        fields, rest = _parts(option)
        parts = [*fields.values(), rest, getattr(option, "key_type", _NOTHING)]
        if option == ANY or any(has_open_places(part, seen) for part in parts):
            return True
    return False


def restored(data: Any, note: Note) -> Any:
    """Decoded JSON, with the types that the note gives it. Raises msgspec's errors."""
    if note is None:
        return data
    if isinstance(note, str):
        return msgspec.convert(data, _SCALARS.get(note, Any), str_keys=True, strict=note in _TEXTS)
    if note.number:
        return Decimal(note.number)
    if note.zone:
        return zones.in_zone(data, note.zone)
    data = map_members(data, note, restored)
    if note.keys and isinstance(data, dict):
        return dict(zip(restored(list(data), note.keys), data.values(), strict=True))
    return msgspec.convert(data, _ARRAYS[note.type]) if note.type in _ARRAYS else data
