"""Which fields of a pydantic model were set, so that `exclude_unset` means the same on arrival.

A field that was never set is still stored, since its default may be a new id or may differ in
the worker. A tab after its colon says that it was unset. That is white space to every other
reader, whereas an added member would upset a model that forbids or keeps extra ones. JSON
escapes tabs within strings, so the mark cannot be mistaken.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, Literal, get_origin

import msgspec

from queue_runtime.arguments.payloads.records import fields_of, is_model
from queue_runtime.arguments.payloads.text import Adapted, jsonable

MARK = "\t"


def marked(value: Any, *, lean: bool = False) -> Any:
    """Like `jsonable`, with unset fields marked. `lean` leaves out those with fixed defaults."""
    data = jsonable(value)
    for model, members, in_set in _models(
        value.value if isinstance(value, Adapted) else value, data
    ):
        for name, field in type(model).model_fields.items():
            if name in model.model_fields_set or name not in members:
                continue
            if (lean or in_set) and _can_omit(field, vars(model).get(name)):
                del members[name]
            elif not in_set:  # a set arrives in another order, so a mark would not find its model
                members[name] = msgspec.Raw(MARK.encode() + msgspec.json.encode(members[name]))
    return data


def restore(value: Any, text: str) -> None:
    """Unset the fields of `value` that are marked in the text that it was decoded from."""
    data = msgspec.json.decode(text.replace(f'":{MARK}', '\\t":'))  # each mark moves into its name
    for model, members, _ in _models(value, data):
        unset = [name for name in type(model).model_fields if name + MARK in members]
        model.model_fields_set.difference_update(unset)


def _can_omit(field: Any, value: Any) -> bool:
    is_tag = get_origin(field.annotation) is Literal  # which tells a union's members apart
    return not is_tag and bool(field.default == value)


def _models(value: Any, data: Any, in_set: bool = False) -> Iterator[tuple[Any, Any, bool]]:
    """Each model within `value` and its JSON object within `data`, the innermost first."""
    if not isinstance(data, dict | list):
        return
    if getattr(type(value), "__pydantic_root_model__", False):
        yield from _models(value.root, data, in_set)
        return
    for item, member in _paired(value, data):
        if isinstance(member, dict | list):
            yield from _models(item, member, in_set or isinstance(value, set | frozenset))
    if is_model(type(value)) and isinstance(data, dict):
        yield value, data, in_set


def _paired(value: Any, data: dict[str, Any] | list[Any]) -> list[tuple[Any, Any]]:
    """The parts of a value, each with what was written for it."""
    fields = value if isinstance(value, Mapping) else fields_of(value)
    if isinstance(data, list):
        if isinstance(value, msgspec.Struct):  # written as an array, which may begin with a tag
            data = data[1:] if value.__struct_config__.tag_field else data
            value = msgspec.structs.astuple(value)
        is_array = isinstance(value, list | tuple | deque | set | frozenset)
        return list(zip(value, data, strict=False)) if is_array else []
    if fields is None:
        return []
    if not all(isinstance(name, str) for name in fields):
        return list(zip(fields.values(), data.values(), strict=False))
    names = getattr(type(value), "__struct_encode_fields__", fields)
    return [
        (item, data.get(name, data.get(name + MARK)))
        for name, item in zip(names, fields.values(), strict=True)
    ]
