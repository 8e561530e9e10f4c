"""How the values of one annotation are read: by msgspec if it can, and otherwise by pydantic."""

from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, Set
from functools import cached_property
from itertools import islice
from typing import Annotated, Any, get_origin

import msgspec
from msgspec import inspect as types

from queue_runtime.arguments.payloads.changes import Match
from queue_runtime.arguments.payloads.constraints import checker, listed, members_of, unaliased
from queue_runtime.arguments.payloads.problems import Unmet, problem_in
from queue_runtime.arguments.payloads.records import (
    adapter_for,
    class_adapter,
    fields_of,
    is_model,
    validate,
)
from queue_runtime.arguments.payloads.text import TEXT_TYPES, Adapted, is_lazy_text
from queue_runtime.arguments.payloads.type_notes import Note
from queue_runtime.arguments.payloads.unannotated import ANY, OPAQUE, has_open_places, note_of
from queue_runtime.arguments.payloads.zones import rezoned

MAX_ITERATED = 1_000_000
"""How many items are taken from an iterator, which may have no end."""

_SCALARS = (str, int, float)
_WRITTEN_WHOLE = (list, tuple, set, frozenset, deque, str, bytes, bytearray, memoryview, Mapping)


class Shape:
    """Stands between msgspec and the handler. This one passes plain JSON through."""

    annotation: Any = Any
    """What msgspec decodes."""
    info: types.Type = ANY
    """What that says of each place within a value."""
    takes_items = False
    """Whether it is a list, a set or the like, which any iterable can fill."""
    is_plain = True
    """Whether msgspec does all of the work, so that `prepare` and `finish` may be skipped."""
    problem: str | None = None
    """Why no value could be stored, if that is so."""

    @cached_property
    def is_open(self) -> bool:
        """Whether a value may have a part that the annotation does not describe."""
        return has_open_places(self.info, set())

    def note_of(self, value: Any) -> Note:
        return note_of(value) if self.is_open else None

    def gathered(self, value: Any) -> Any:
        """The items of a generator, a range or the like, where a collection is wanted."""
        if not self.takes_items or isinstance(value, _WRITTEN_WHOLE) or is_lazy_text(value):
            return value
        if not isinstance(value, Iterable) or fields_of(value) is not None:
            return value
        if len(items := list(islice(value, MAX_ITERATED + 1))) > MAX_ITERATED:
            raise Unmet(f"an iterable may give {MAX_ITERATED:,} items at most")
        return items

    def prepare(self, value: Any) -> Any:
        """What to write for a value."""
        return value

    def finish(self, decoded: Any, path: str) -> Any:
        """The value for what msgspec decoded. Raises `Unmet`."""
        return decoded

    def check_sent(self, value: Any, path: str) -> None:
        """Raises `Unmet` for a decoded argument that must not be stored."""

    def match(self, value: Any) -> Match:
        return Match.MEANING


class Unusable(Shape):
    """An annotation that cannot be read. That matters only once there is a value to store."""

    info = OPAQUE
    is_plain = False

    def __init__(self, problem: str) -> None:
        self.problem = problem

    def finish(self, decoded: Any, path: str) -> Any:
        if decoded is not None:
            raise Unmet(f"`{path}` cannot be stored as annotated: {self.problem}")


class _Native(Shape):
    def __init__(self, annotation: Any, info: types.Type) -> None:
        self.annotation, self.info = annotation, info
        self._check = checker(annotation)
        self._check_sent = self._check and checker(annotation, sending=True)
        self.is_plain = self._check is None
        if cls := _obstacle(info, []):
            self.problem = f"{getattr(cls, '__name__', cls)} has no JSON form"

    def finish(self, decoded: Any, path: str) -> Any:
        if self._check:
            self._check(decoded, path)
        return decoded

    def check_sent(self, value: Any, path: str) -> None:
        if self._check_sent:
            self._check_sent(value, path)


class _Pydantic(Shape):
    info = OPAQUE
    is_plain = False

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter

    def prepare(self, value: Any) -> Any:
        return Adapted(value, self._adapter) if self._fits(value) else value

    def finish(self, decoded: Any, path: str) -> Any:
        try:
            return _validate(self._adapter.validate_json, decoded)
        except Exception as error:
            raise Unmet(problem_in(error, path, decoded)) from None

    def match(self, value: Any) -> Match:
        # What fits one member of a union must not arrive as another.
        return Match.EQUAL if self._fits(value) else Match.MEANING

    def _fits(self, value: Any) -> bool:
        """Whether the value has its type already, unlike the text of a URL."""
        try:
            valid = self._adapter.validate_python(value, strict=True)
            return valid is value or bool(valid == value)
        except Exception:
            return False


def shape_of(annotation: Any) -> Shape:
    written = unaliased(annotation)
    bare = listed(written)
    shape = _shape_of(annotation if bare is written else bare, bare)
    wanted = [member for member in members_of(bare) if member is not type(None)]
    shape.takes_items = all(map(_is_collection, wanted))
    return shape


def _is_collection(hint: Any) -> bool:
    if get_origin(hint) is Annotated:
        return _is_collection(hint.__origin__)
    return (get_origin(hint) or hint) in (list, tuple, set, frozenset, Sequence, Collection, Set)


def _shape_of(annotation: Any, bare: Any) -> Shape:
    try:
        msgspec.json.Decoder(bare)
        info = types.type_info(bare)
    except (TypeError, NameError, RecursionError) as error:
        adapter = adapter_for(annotation)
        return _Pydantic(adapter) if adapter else Unusable(str(error))
    foreign = [cls for cls in _custom_classes(info, []) if not _is_simple(cls)]
    if foreign and not any(map(_is_secret, foreign)) and (adapter := adapter_for(annotation)):
        return _Pydantic(adapter)
    return _Native(bare, info)


def load(cls: Any, data: Any) -> Any:
    """An instance of a class that msgspec does not know."""
    if cls is object:
        return data
    if is_model(cls):
        return _validate(cls.model_validate_json, data)
    if (get_origin(cls) or cls) is Iterable:
        return msgspec.convert(data, listed(cls), dec_hook=load, str_keys=True)
    if _is_simple(cls):
        base = next((base for base in _SCALARS if issubclass(cls, base)), str)
        return cls(msgspec.convert(data, base))
    if _can_load(cls):
        return _validate(class_adapter(cls).validate_json, data)
    raise TypeError(f"{cls!r} has no JSON form")


def _validate(validate_json: Callable[..., Any], data: Any) -> Any:
    return rezoned(validate(validate_json, data), data)


def _is_simple(cls: Any) -> bool:
    """Whether the class can make its own instances from JSON."""
    if cls is object or is_model(cls) or (get_origin(cls) or cls) is Iterable:
        return True
    is_scalar = isinstance(cls, type) and issubclass(cls, TEXT_TYPES + _SCALARS)
    return is_scalar and not hasattr(cls, "__get_pydantic_core_schema__")


def _is_secret(cls: Any) -> bool:
    return hasattr(cls, "get_secret_value")


def _can_load(cls: Any) -> bool:
    return _is_simple(cls) or (not _is_secret(cls) and class_adapter(cls) is not None)


def _within(info: types.Type, *, required: bool = False) -> Iterator[types.Type]:
    for value in msgspec.structs.astuple(info):
        for part in value if isinstance(value, tuple) else (value,):
            if isinstance(part, types.Type):
                yield part
            elif isinstance(part, types.Field) and (part.required or not required):
                yield part.type


def _custom_classes(info: types.Type, seen: list[int]) -> Iterator[Any]:
    if isinstance(info, types.CustomType):
        yield info.cls
    elif id(info) not in seen:
        seen.append(id(info))
        for part in _within(info):
            yield from _custom_classes(part, seen)


def _obstacle(info: types.Type, above: list[int]) -> Any:
    """A class that cannot be stored, and that values of this type cannot do without."""
    if isinstance(info, types.CustomType):
        return None if _can_load(info.cls) else info.cls
    if id(info) in above:
        return None
    found = (_obstacle(part, [*above, id(info)]) for part in _within(info, required=True))
    if isinstance(info, types.UnionType):
        first = next(found)
        return first if first and all(found) else None
    return next(filter(None, found), None)
