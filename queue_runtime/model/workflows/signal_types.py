"""The type that a wait asks its signal to have.

A wait stores the type as a JSON Schema, so that a process without the application's code can show
it and check an answer. That check refuses what is sure not to fit, and the wait has the last word.
It also refuses a field that the type would drop, since a misspelt one would leave the default.
"""

import contextlib
import operator
from collections.abc import Iterator
from datetime import date, datetime
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypeAlias
from uuid import UUID

import msgspec

from queue_runtime.arguments.payloads import Codec, codec_for_type, json_text
from queue_runtime.arguments.payloads.records import adapter_for

Schema: TypeAlias = dict[str, Any]

MAX_SCHEMA = 20_000
_MAX_DEPTH = 30
_WORDS = {
    "string": "text",
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "null": "null",
    "array": "a list",
    "object": "an object",
}
_CLASSES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float, Decimal),
    "boolean": (bool,),
    "null": (type(None),),
    "array": (list,),
    "object": (dict,),
}
_FORMATS = {"date-time": datetime, "date": date, "uuid": UUID, "decimal": Decimal}
_BOUNDS = {
    "minimum": (operator.ge, "at least"),
    "maximum": (operator.le, "at most"),
    "exclusiveMinimum": (operator.gt, "above"),
    "exclusiveMaximum": (operator.lt, "below"),
}
_SIZES = {
    **dict.fromkeys(("minLength", "minItems"), (operator.ge, "at least")),
    **dict.fromkeys(("maxLength", "maxItems"), (operator.le, "at most")),
}


def signal_codec(annotation: Any) -> Codec:
    """Raises unless some value could fit, since the job would otherwise wait for ever."""
    try:
        hash(annotation)
    except TypeError:  # as Annotated[...] can be
        return _codec.__wrapped__(annotation)
    return _codec(annotation)


@lru_cache(256)
def _codec(annotation: Any) -> Codec:
    what = "the value does not fit the wait's type"
    return codec_for_type(annotation, what, of="a wait", other_arguments="signal= and timeout=")


def schema_text(annotation: Any) -> str | None:
    """None if any value fits, or if the type cannot be described."""
    try:
        return _schema_text(annotation)
    except TypeError:  # it cannot be hashed
        return _schema_text.__wrapped__(annotation)


@lru_cache(256)
def _schema_text(annotation: Any) -> str | None:
    for describe in (msgspec.json.schema, lambda type: adapter_for(type).json_schema()):
        with contextlib.suppress(Exception):  # a class's own hooks may raise anything
            text = json_text(describe(annotation))
            return text if text != "{}" and len(text) <= MAX_SCHEMA else None
    return None


def _resolved(schema: Any, root: Schema) -> Schema:
    if not isinstance(schema, dict):
        return {}
    if "$ref" in schema:
        found: Schema = root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2], {})
        return found
    return schema


def _choices(schema: Schema) -> list[Any] | None:
    return [schema["const"]] if "const" in schema else schema.get("enum")


def sketch(root: Schema) -> str:
    """For people: `{"approved": true or false, "note"?: text}`."""

    def of(part: Any, above: list[Schema]) -> str:
        schema = _resolved(part, root)
        if any(schema is outer for outer in above) or len(above) > 6:
            return "…"
        above = [*above, schema]
        if choices := _choices(schema):
            return " or ".join(map(json_text, choices))
        if members := schema.get("anyOf") or schema.get("oneOf"):
            return " or ".join(dict.fromkeys(of(member, above) for member in members))
        if fields := schema.get("properties"):
            marks = {name: "" if name in schema.get("required", ()) else "?" for name in fields}
            lines = (f"{json_text(n)}{marks[n]}: {of(field, above)}" for n, field in fields.items())
            return f"{{{', '.join(lines)}}}"
        if "prefixItems" in schema:
            return f"[{', '.join(of(item, above) for item in schema['prefixItems'])}]"
        if schema.get("items"):
            return f"[{of(schema['items'], above)}, …]"
        words = _WORDS.get(str(schema.get("type")), "anything")
        return f"{words} ({schema['format']})" if "format" in schema else words

    return of(root, [])


def misfit(value: Any, root: Schema) -> str | None:
    """What is wrong with a plain JSON value, if anything is."""
    return next(_misfits(value, root, root, "the value", 0), None)


def _misfits(value: Any, part: Any, root: Schema, where: str, depth: int) -> Iterator[str]:
    schema = _resolved(part, root)
    if depth > _MAX_DEPTH:
        return
    if members := schema.get("anyOf") or schema.get("oneOf"):
        found = [next(_misfits(value, m, root, where, depth + 1), None) for m in members]
        if None not in found:
            yield from (text for text in found if text and not text.startswith(f"{where} must"))
            yield f"{where} must be {sketch(_alone(schema, root))}"
    elif not _is_of_type(value, schema):
        yield f"{where} must be {sketch(_alone(schema, root))}"
    elif isinstance(value, dict):
        fields = schema.get("properties", {})
        others = schema.get("additionalProperties", "properties" not in schema)
        yield from (
            f"{where} lacks {json_text(n)}" for n in schema.get("required", ()) if n not in value
        )
        for name, member in value.items():
            if others is False and name not in fields:
                yield f"{where} may not have {json_text(name)}"
            yield from _misfits(member, fields.get(name, others), root, json_text(name), depth + 1)
    else:
        yield from _out_of_bounds(value, schema, where)
        first = schema.get("prefixItems", [])
        for n, item in enumerate(value if isinstance(value, list) else ()):
            wanted = first[n] if n < len(first) else schema.get("items")
            yield from _misfits(item, wanted, root, f"item {n + 1} of {where}", depth + 1)


def _alone(schema: Schema, root: Schema) -> Schema:
    return {**schema, "$defs": root.get("$defs", {})}


def _is_of_type(value: Any, schema: Schema) -> bool:
    if choices := _choices(schema):
        return json_text(value) in map(json_text, choices)
    if cls := _FORMATS.get(schema.get("format", "")):
        try:
            msgspec.convert(value, cls)
        except msgspec.ValidationError:
            return False
        return True
    return type(value) in _CLASSES.get(str(schema.get("type")), (type(value),))


def _out_of_bounds(value: Any, schema: Schema, where: str) -> Iterator[str]:
    if isinstance(value, str | list):
        for name, (holds, words) in _SIZES.items():
            if name in schema and not holds(len(value), schema[name]):
                yield f"the length of {where} must be {words} {schema[name]}"
    elif isinstance(value, int | float):
        for name, (holds, words) in _BOUNDS.items():
            if name in schema and not holds(value, schema[name]):
                yield f"{where} is not {words} {schema[name]}"
