"""Keeping the zone of a time. JSON has only its offset, which is wrong once the clocks change.

The zone's name goes in the payload's note, so the JSON and the keys made from it stay as they are.
"""

import re
from collections import deque
from collections.abc import Mapping
from datetime import datetime, time
from typing import Any
from zoneinfo import ZoneInfo

import msgspec

from queue_runtime.arguments.payloads.problems import Unmet
from queue_runtime.arguments.payloads.records import fields_of, is_model

_SEQUENCES = (list, tuple, deque)
_SETS = (set, frozenset)
_LEAVES = frozenset((str, int, float, bool, type(None)))

has_time = re.compile(r":\d\d:\d\d").search
"""A quick look at JSON text, which spares most payloads the walk of `has_zone`."""


def zone_of(value: object) -> str | None:
    """UTC needs no name, since its offset never changes."""
    zone = value.tzinfo if isinstance(value, datetime | time) else None
    return zone.key if isinstance(zone, ZoneInfo) and zone.key != "UTC" else None


def has_zone(value: Any) -> bool:
    if type(value) in _LEAVES:
        return False
    if isinstance(value, datetime | time):
        return zone_of(value) is not None
    if isinstance(value, Mapping):
        return any(map(has_zone, value.values())) or any(map(has_zone, value))
    if isinstance(value, _SEQUENCES + _SETS):
        return any(map(has_zone, value))
    return any(map(has_zone, (fields_of(value) or {}).values()))


def in_zone(data: Any, name: str) -> Any:
    """The time that JSON stands for. If its class wrote it in a form of its own, it is left so."""
    try:
        zone = ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise Unmet(f"this host does not know the time zone {name!r}; install tzdata") from None
    try:
        if "T" not in str(data):
            return msgspec.convert(data, time).replace(tzinfo=zone)
        written = msgspec.convert(data, datetime)
    except msgspec.ValidationError:
        return data
    if written.tzinfo is None:
        return data
    for fold in (0, 1):  # `astimezone` would move a time that the clocks skip
        if (same := written.replace(tzinfo=zone, fold=fold)).utcoffset() == written.utcoffset():
            return same
    return written.astimezone(zone)


def rezoned(value: Any, data: Any) -> Any:
    """pydantic reads only JSON, so what it has made of `data` is given its zones afterwards."""
    if not has_zone(data):
        return value
    if getattr(type(value), "__pydantic_root_model__", False):
        vars(value)["root"] = rezoned(value.root, data)
    elif isinstance(data, datetime | time):
        return data if _was_read_from(value, data) else value
    elif isinstance(value, _SETS):
        return type(value)(_among(item, data) for item in value)
    elif isinstance(value, _SEQUENCES) and isinstance(data, list) and len(value) == len(data):
        return getattr(value, "_make", type(value))(map(rezoned, value, data))
    elif isinstance(value, dict) and isinstance(data, dict) and len(value) == len(data):
        pairs = zip(list(value.items()), data.items(), strict=True)
        value.clear()
        for (key, item), (name, member) in pairs:
            value[rezoned(key, name)] = rezoned(item, data.get(key, member))
    elif isinstance(data, dict):
        for name, item in (fields_of(value) or {}).items():
            if (new := rezoned(item, _member(value, name, data))) is not item:
                object.__setattr__(value, name, new)  # the record may be frozen
    return value


def _was_read_from(value: Any, data: datetime | time) -> bool:
    """False if a validator has changed the time, or has given it a zone of its own choice."""
    if not isinstance(value, datetime | time) or value.isoformat() != data.isoformat():
        return False
    return value.tzinfo is None or type(value.tzinfo).__module__.startswith("pydantic")


def _among(item: Any, written: Any) -> Any:
    """A set has lost its order, so an item is matched with its JSON by value."""
    for member in written:
        if has_zone(new := rezoned(item, member)):
            return new
    return item


def _member(record: Any, name: str, data: dict[str, Any]) -> Any:
    field = type(record).model_fields.get(name) if is_model(type(record)) else None
    return data.get(name, data.get(field.alias) if field else None)
