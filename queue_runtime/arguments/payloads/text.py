"""Values as JSON text, whatever they are annotated as, and the limits on that text."""

import math
import sys
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, datetime
from functools import cache
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network
from pathlib import PurePath
from typing import Any

import msgspec

from queue_runtime.arguments.payloads.problems import step
from queue_runtime.arguments.payloads.records import class_adapter, is_model
from queue_runtime.arguments.payloads.type_notes import plain_json
from queue_runtime.errors import InvalidInput

MAX_DEPTH = 100
DEFAULT_MAX_BYTES = 16 * 1024 * 1024

TEXT_TYPES = (PurePath, IPv4Address, IPv6Address, IPv4Network, IPv6Network)
"""The classes that are stored as `str(value)`, and that are made again from that text."""

# A subclass is stored as its base's value, whatever its own `__str__` or `__int__` says.
_AS_BASE: dict[type, Any] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    datetime: datetime.isoformat,
    date: date.isoformat,
}


class Adapted:
    """A value that pydantic must write, since its annotation may say how."""

    def __init__(self, value: Any, adapter: Any) -> None:
        self.value, self.adapter = value, adapter


class Number:
    """A number in typed JSON, whose digits a float would not keep for a `Decimal`."""

    def __init__(self, digits: str) -> None:
        self.digits = digits

    def __repr__(self) -> str:
        return self.digits


def exact_number(digits: str) -> float | Number:
    """What a JSON parser should make of a fraction that is to be an argument or a signal."""
    number = float(digits)
    return Number(digits) if repr(number) != digits and math.isfinite(number) else number


def is_lazy_text(value: object) -> bool:
    """Whether it comes from Django's `gettext_lazy`, `reverse_lazy` or the like."""
    django = sys.modules.get("django.utils.functional")
    return bool(django and isinstance(value, django.Promise) and value == str(value))


def jsonable(value: Any) -> Any:
    """Plain JSON values for one that msgspec cannot write."""
    if isinstance(value, Adapted):
        return _dumped(value.adapter.dump_python, value.value, warnings=False)
    if is_model(type(value)):
        return _dumped(value.model_dump)
    if isinstance(value, TEXT_TYPES) or is_lazy_text(value):
        return str.__str__(str(value))
    if isinstance(value, Number):
        return float(value.digits)
    _inspect(value)
    for base, convert in _AS_BASE.items():
        if isinstance(value, base):
            return convert(value)
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, deque):
        return list(value)
    if hasattr(value, "__get_pydantic_core_schema__") and (adapter := class_adapter(type(value))):
        return _dumped(adapter.dump_python, value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def _dumped(dump: Any, *value: Any, **options: Any) -> Any:
    # JSON mode would hide these problems behind nulls and asterisks.
    with suppress(TypeError):  # pydantic can write a set of models in JSON mode alone
        _inspect(dump(*value, by_alias=False, round_trip=True, **options))
    return dump(*value, mode="json", by_alias=False, round_trip=True, **options)


def _inspect(value: Any, depth: int = 0) -> None:
    """Refuse what JSON cannot hold, or should not."""
    if isinstance(value, dict | list | tuple | set | frozenset | deque):
        if depth >= MAX_DEPTH:
            raise RecursionError
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            if type(item) not in (str, int):
                try:
                    _inspect(item, depth + 1)
                except _Unfit as error:
                    error.path.insert(0, name)
                    raise
    elif isinstance(value, float) and not math.isfinite(value):
        raise _Unfit(f"JSON has no {value}")
    elif hasattr(value, "get_secret_value"):
        raise _Unfit(f"{type(value).__name__} would be stored in the clear; pass an id instead")


class _Unfit(ValueError):
    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[object] = []

    def __str__(self) -> str:
        path = "".join(map(step, self.path)).removeprefix(".")
        return self.problem + (f" - in `{path}`" if path else "")


_encoder = msgspec.json.Encoder(enc_hook=jsonable)


def write(value: object, what: str, encoder: msgspec.json.Encoder = _encoder) -> str:
    try:
        text = encoder.encode(value).decode()
        # NaN is written as null and depth needs brackets, so most payloads need no walk.
        if "null" in text or (len(text) > 2 * MAX_DEPTH and _brackets(text) > MAX_DEPTH):
            _inspect(msgspec.to_builtins(value, enc_hook=jsonable))
    except RecursionError:
        raise InvalidInput(f"{what}: nested deeper than {MAX_DEPTH} levels") from None
    except UnicodeError:
        raise InvalidInput(f"{what}: text with a lone surrogate cannot be stored") from None
    except (TypeError, ValueError, OverflowError, msgspec.EncodeError) as error:
        raise InvalidInput(f"{what} cannot be stored: {error}") from None
    return text


def json_text(value: object) -> str:
    """JSON for a value of our own, which needs none of the checks of `write`."""
    return msgspec.json.encode(value).decode()


def _brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def check_size(text: str, limit: int, what: str) -> str:
    if len(text) * 4 > limit and (size := len(text.encode())) > limit:
        raise InvalidInput(
            f"{what}: {size:,} bytes is past the limit of {limit:,}; store the data elsewhere and"
            " pass its id, or raise Runtime(max_payload=)"
        )
    return text


_decoder = cache(msgspec.json.Decoder)


def read(text: str | None, annotation: Any, fallback: Any) -> Any:
    """Plain JSON values for display, where a damaged column must not hide the rest of the job."""
    if text is None:
        return fallback
    try:
        return _decoder(annotation).decode(plain_json(text))
    except (msgspec.MsgspecError, RecursionError):
        return fallback
