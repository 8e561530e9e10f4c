"""Values with named fields: dataclasses, and the classes of attrs, msgspec and pydantic.

pydantic is optional, and is imported only for a type that needs it.
"""

import dataclasses
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import Any, NewType

import msgspec


def is_model(cls: object) -> bool:
    """Whether `cls` is a pydantic model. If nobody has imported pydantic, it is not."""
    pydantic = sys.modules.get("pydantic")
    return bool(pydantic and isinstance(cls, type) and issubclass(cls, pydantic.BaseModel))


def field_names(cls: Any) -> list[str] | None:
    """The fields of a class that msgspec stores field by field. For any other class, None."""
    if not isinstance(cls, type):
        return None
    if issubclass(cls, msgspec.Struct):
        return list(cls.__struct_fields__)
    if dataclasses.is_dataclass(cls):
        return [field.name for field in dataclasses.fields(cls)]
    if hasattr(cls, "__attrs_attrs__"):
        return [attribute.name for attribute in cls.__attrs_attrs__]
    return None


def fields_of(value: Any) -> dict[str, Any] | None:
    """A record's fields by name. For any other value, None."""
    if is_model(type(value)):
        declared = {name: vars(value).get(name) for name in type(value).model_fields}
        return declared | (value.model_extra or {})
    if (names := field_names(type(value))) is None:
        return None
    return {name: getattr(value, name, msgspec.UNSET) for name in names}


_NOT_DATA = ("callable", "is-instance", "is-subclass")


def adapter_for(annotation: Any, *, any_class: bool = False) -> Any:
    """A `TypeAdapter`, or None if pydantic is not installed or cannot handle the annotation.

    With `any_class`, a class that pydantic does not know is checked with `isinstance`.
    """
    if not find_spec("pydantic"):
        return None
    import pydantic

    config = pydantic.ConfigDict(
        arbitrary_types_allowed=any_class, ser_json_bytes="base64", val_json_bytes="base64"
    )
    # pydantic refuses a config for a bare dataclass, though it applies one to a wrapped one.
    wrap: Any = NewType
    try:
        with warnings.catch_warnings(action="ignore"):  # about a Field's alias or default
            adapter = pydantic.TypeAdapter(wrap("Value", annotation), config=config)
    except (pydantic.PydanticUserError, NameError, TypeError):
        return None
    if not getattr(adapter, "pydantic_complete", False):
        return None
    return adapter if any_class or adapter.core_schema["type"] not in _NOT_DATA else None


class_adapter: Callable[[Any], Any] = lru_cache(256)(adapter_for)


_with_numbers = msgspec.json.Encoder(decimal_format="number")


def validate(validate_json: Callable[..., Any], data: Any) -> Any:
    """Plain JSON values as pydantic reads them. Strict types convert only from JSON text.

    A `Decimal` in the data is a number whose digits matter. pydantic reads every number as a
    float first, so those that turn out to be for a `Decimal` are given to it again, as text.
    """
    read = partial(validate_json, by_alias=True, by_name=True)
    text = _with_numbers.encode(data)
    value = read(text)
    if text == msgspec.json.encode(data):
        return value
    return read(_with_numbers.encode(_quoted(data, set(map(float, _decimals_in(value))))))


def _decimals_in(value: Any) -> Iterator[Decimal]:
    fields = value if isinstance(value, Mapping) else fields_of(value)
    if isinstance(value, Decimal):
        yield value
    elif fields is not None or isinstance(value, list | tuple | set | frozenset | deque):
        for item in value if fields is None else fields.values():
            yield from _decimals_in(item)


def _quoted(data: Any, rounded: set[float]) -> Any:
    if isinstance(data, dict):
        return {name: _quoted(item, rounded) for name, item in data.items()}
    if isinstance(data, list):
        return [_quoted(item, rounded) for item in data]
    return str(data) if isinstance(data, Decimal) and float(data) in rounded else data
