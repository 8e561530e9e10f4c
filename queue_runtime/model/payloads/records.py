"""Values with named fields: dataclasses, and the classes of attrs, msgspec and pydantic."""

import dataclasses
import sys
from typing import Any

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
