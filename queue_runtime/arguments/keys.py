"""Keys made from a job's arguments. The canonical form is stored format: see docs/uniqueness.md."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any

import msgspec

from queue_runtime.arguments.payloads.records import is_model
from queue_runtime.arguments.payloads.text import write
from queue_runtime.errors import InvalidInput
from queue_runtime.values import MAX_KEY_BYTES, refuse, storable

_msgspec_alone = msgspec.json.Encoder()
_canonical_json = json.JSONEncoder(
    ensure_ascii=False, check_circular=False, separators=(",", ":"), sort_keys=True
)


def canonical(value: Any) -> str:
    """JSON text that is the same for equal values."""
    return _canonical_json.encode(_normal(value))


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def key_text(value: Any) -> str:
    """A value as a key that people can read: a string as it is, anything else in canonical form."""
    try:
        if type(value) in (str, int):
            return str(value)
        normal = _normal(value)
        return str.__str__(normal) if isinstance(normal, str) else canonical(normal)
    except InvalidInput:
        raise
    except (ValueError, RecursionError):  # a number of thousands of digits, or deep nesting
        raise refuse("a key", "small enough to write out", value) from None


def stored_key(value: object, what: str) -> str:
    """Any value as the key of a limit or of fair share."""
    key = storable(key_text(value))
    if len(key.encode()) > MAX_KEY_BYTES:
        raise refuse(what, f"at most {MAX_KEY_BYTES:,} bytes long", key)
    return key


def pick(values: Mapping[str, Any], path: str) -> Any:
    """The argument that `path` names. Dots lead into its fields, as in "order.tenant"."""
    value: Any = values
    for name in path.split("."):
        fields = _fields(value)
        if fields is None or name not in fields:
            raise InvalidInput(f"by={path!r} names no argument of this job: {name!r} is missing")
        value = fields[name]
    return value


def _fields(value: Any) -> Mapping[Any, Any] | None:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, msgspec.Struct):
        tag = value.__struct_config__
        return msgspec.structs.asdict(value) | ({tag.tag_field: tag.tag} if tag.tag_field else {})
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if is_model(type(value)):
        return {name: _model_field(value, name, item) for name, item in value}
    return None


def _model_field(model: Any, name: str, value: Any) -> Any:
    try:
        return _normal(value, in_model=True)
    except InvalidInput:  # it holds a type that its model writes, such as a URL or a path
        written = json.loads(write(model, "an argument in a key"))
        return written.get(name, written) if isinstance(written, dict) else written


def _normal(value: Any, in_model: bool = False) -> Any:
    if type(value) in (str, int):
        return value
    if type(value) is dict:
        return _normal_fields(value, in_model)
    if isinstance(value, Enum):
        return _normal(value.value, in_model)
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value
    if isinstance(value, Decimal):
        return _decimal(value)
    if isinstance(value, datetime):
        instant = value if value.utcoffset() is None else value.astimezone(UTC)
        return instant.isoformat(timespec="microseconds")
    if isinstance(value, list | tuple):
        return [_normal(item, in_model) for item in value]
    if isinstance(value, set | frozenset):
        return sorted((_normal(item, in_model) for item in value), key=canonical)
    if (fields := _fields(value)) is not None:
        return _normal_fields(fields, in_model)
    if in_model:
        return json.loads(write(value, "an argument in a key", _msgspec_alone))
    return json.loads(write(value, "an argument in a key"))


def _normal_fields(fields: Mapping[Any, Any], in_model: bool) -> dict[str, Any]:
    given = {name: item for name, item in fields.items() if item is not msgspec.UNSET}
    if in_model:
        _normal(list(given), in_model)  # the names may be of types that the model writes
    return {key_text(name): _normal(item, in_model) for name, item in given.items()}


def _decimal(value: Decimal) -> str:
    """Like `normalize()`, which would round to the precision of the caller's context."""
    sign, digits, exponent = value.as_tuple()
    if not isinstance(exponent, int):
        return str(value)
    significant = "".join(map(str, digits)).rstrip("0")
    if not significant:
        return "0"
    return f"{'-' * sign}{significant}e{exponent + len(digits) - len(significant)}"
