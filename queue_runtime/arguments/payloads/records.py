"""Values with named fields: dataclasses, and the classes of attrs, msgspec and pydantic.

pydantic is optional, and is imported only for a type that needs it.
"""

import dataclasses
import sys
import warnings
from collections.abc import Callable
from functools import lru_cache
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


def validate(adapter: Any, data: Any) -> Any:
    """Plain JSON values as the adapter's type. Strict types convert only from JSON text."""
    return adapter.validate_json(msgspec.json.encode(data), by_alias=True, by_name=True)


def problem_in(error: Exception, path: str) -> str:
    """What a validator raised, with the path of the field and without the value itself."""
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        return "; ".join(
            f"{problem['msg']} - at `{'.'.join(map(str, (path, *problem['loc'])))}`"
            for problem in error.errors()[:5]
        )
    return f"{error} - at `{path}`"
