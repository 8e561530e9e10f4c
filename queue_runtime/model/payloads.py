"""JSON for arguments, results and metadata: a value round-trips or is refused."""

import dataclasses
import math
import sys
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from queue_runtime.errors import InvalidInput
from queue_runtime.model.values import check_key, refuse

MAX_DEPTH = 100
DEFAULT_MAX_BYTES = 16 * 1024 * 1024
_BINARY = (bytes, bytearray, memoryview)


def is_model(cls: object) -> bool:
    """Whether `cls` is a pydantic model. If nobody has imported pydantic, it is not."""
    pydantic = sys.modules.get("pydantic")
    return bool(pydantic and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel))


def _dump(value: Any) -> Any:
    if is_model(type(value)):
        # JSON mode would hide these problems behind nulls and asterisks.
        _inspect(value.model_dump(by_alias=False, round_trip=True))
        return value.model_dump(mode="json", by_alias=False, round_trip=True)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _load(cls: Any, value: Any) -> Any:
    if cls is object:
        return value
    if is_model(cls):
        return cls.model_validate_json(msgspec.json.encode(value), by_alias=True, by_name=True)
    raise TypeError(f"{cls!r} has no JSON form")


def _inspect(value: Any, depth: int = 0) -> None:
    """Refuse what would not come back as it went in."""
    if isinstance(value, dict | list | tuple | set | frozenset):
        if depth >= MAX_DEPTH:
            raise RecursionError
        for item in value.values() if isinstance(value, dict) else value:
            if type(item) not in (str, int):
                _inspect(item, depth + 1)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON has no {value}")
    elif hasattr(value, "get_secret_value"):
        raise TypeError(f"{type(value).__name__} would be stored in the clear; pass an id instead")


_encoder = msgspec.json.Encoder(enc_hook=_dump)
_sorting_encoder = msgspec.json.Encoder(enc_hook=_dump, order="sorted")


def encode(value: object, what: str, encoder: msgspec.json.Encoder = _encoder) -> str:
    try:
        text = encoder.encode(value).decode()
        # NaN is written as null and depth needs brackets, so most payloads need no walk.
        if "null" in text or (len(text) > 2 * MAX_DEPTH and _brackets(text) > MAX_DEPTH):
            _inspect(msgspec.to_builtins(value, enc_hook=_dump))
    except RecursionError:
        raise InvalidInput(f"{what}: nested deeper than {MAX_DEPTH} levels") from None
    except UnicodeError:
        raise InvalidInput(f"{what}: text with a lone surrogate cannot be stored") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise InvalidInput(f"{what} cannot be stored: {error}") from None
    return text


def _brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def check_size(text: str, limit: int, what: str) -> str:
    if len(text) * 4 > limit and (size := len(text.encode())) > limit:
        raise InvalidInput(
            f"{what}: {size:,} bytes is past the limit of {limit:,}; store the data elsewhere and"
            " pass its id, or raise Runtime(max_payload=)"
        )
    return text


def _loss(given: Any, back: Any) -> str | None:
    """What decoding spoiled. A change that keeps the meaning, as of text to a UUID, is fine."""
    if isinstance(given, _BINARY) and isinstance(back, str):
        return "bytes would come back as base64 text; annotate them as bytes, or decode them"
    if isinstance(given, str) and isinstance(back, _BINARY):
        return "text would be read as base64, since its annotation is bytes; encode it"
    parts, kept = _parts(given), _parts(back)
    is_subclass = isinstance(given, type(back)) and not isinstance(given, dict)
    if is_subclass and (lost := [name for name in parts if name not in kept]):
        return (
            f"a {type(given).__name__} would come back as a {type(back).__name__}, without {lost}"
        )
    changed = (name for name in parts if name in kept and parts[name] != kept[name])
    return next(filter(None, (_loss(parts[name], kept[name]) for name in changed)), None)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, dict):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, Struct):
        return asdict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if is_model(type(value)) else {}


class Codec:
    """Stores values of one annotated type."""

    def __init__(self, annotation: Any, what: str) -> None:
        self.what = what
        try:
            self._decoder = msgspec.json.Decoder(annotation, dec_hook=_load)
        except (TypeError, NameError) as error:
            raise InvalidInput(f"{what} cannot be stored as annotated: {error}") from None

    def encode(self, value: object) -> str:
        """The value as JSON that is known to decode."""
        text = encode(value, self.what)
        back = self.decode(text)
        if type(value) is dict and isinstance(back, Struct):  # as arguments are
            back = asdict(back)
        if back != value and (loss := _loss(value, back)):
            raise InvalidInput(f"{self.what}: {loss}")
        return text

    def decode(self, text: str) -> Any:
        try:
            return self._decoder.decode(text)
        except (msgspec.MsgspecError, RecursionError) as error:
            raise InvalidInput(f"{self.what}: {error}") from None


_decoder = cache(msgspec.json.Decoder)


def read(text: str | None, annotation: Any, fallback: Any) -> Any:
    """Stored JSON for display, where a damaged column must not hide the rest of the job."""
    if text is None:
        return fallback
    try:
        return _decoder(annotation).decode(text)
    except (msgspec.MsgspecError, RecursionError):
        return fallback


# Tags and metadata are JSON with each member alone on its line. JSON escapes line breaks within
# strings, so a filter is an exact substring search, the same on every database.


def tag_line(tag: object) -> str:
    return f"\n{encode(check_key(tag, 'a tag'), 'a tag')}\n"


def metadata_line(key: object, value: object) -> str:
    if not isinstance(key, str):
        raise refuse("a key of metadata", "a string", key)
    return f"\n{encode({key: value}, 'metadata', _sorting_encoder)[1:-1]}\n"


def encode_tags(tags: object) -> str | None:
    if isinstance(tags, str) or not isinstance(tags, Iterable):
        raise refuse("tags", "a list of strings", tags)
    lines = dict.fromkeys(map(tag_line, tags))
    return f"[{','.join(lines)}]" if lines else None


def encode_metadata(metadata: object) -> str | None:
    if not isinstance(metadata, Mapping):
        raise refuse("metadata", "a mapping", metadata)
    lines = [metadata_line(key, value) for key, value in metadata.items()]
    return f"{{{','.join(lines)}}}" if lines else None


def merge_metadata(stored: str | None, changes: str | None) -> str | None:
    """A shallow merge, in which null is a value like any other."""
    return encode_metadata(read(stored, dict, {}) | read(changes, dict, {}))
