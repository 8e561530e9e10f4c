"""Storing annotated values. Each is decoded and compared before it is accepted."""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec.structs import asdict

from queue_runtime.arguments.payloads import unset
from queue_runtime.arguments.payloads.changes import changes
from queue_runtime.arguments.payloads.constraints import Unmet
from queue_runtime.arguments.payloads.records import is_model
from queue_runtime.arguments.payloads.shapes import Shape, load, shape_of
from queue_runtime.arguments.payloads.text import write
from queue_runtime.errors import InvalidInput

_whole_encoder = msgspec.json.Encoder(enc_hook=unset.marked)
_lean_encoder = msgspec.json.Encoder(enc_hook=partial(unset.marked, lean=True))
_members = msgspec.json.Decoder(dict[str, msgspec.Raw])


class _Changed(InvalidInput):
    """A value decodes, but not as it was sent."""


class Codec:
    """Stores values of one annotated type."""

    def __init__(self, annotation: Any, what: str) -> None:
        self.what = what
        self._shape = annotation if isinstance(annotation, Shape) else shape_of(annotation)
        self._decoder = msgspec.json.Decoder(self._shape.annotation, dec_hook=load)

    @property
    def problem(self) -> str | None:
        """Why no value could be stored, if that is so."""
        return self._shape.problem

    def encode(self, value: Any) -> str:
        """The value as JSON that is known to decode to it."""
        prepared = value if self._shape.is_plain else self._shape.prepare(value)
        text = write(prepared, self.what, _whole_encoder)
        try:
            self._verify(value, text)
        except InvalidInput:
            # A model validates the fields that it is given, and not its defaults.
            if unset.MARK not in text:
                raise
            text = write(prepared, self.what, _lean_encoder)
            self._verify(value, text)
        return text

    def decode(self, text: str) -> Any:
        try:
            value = self._decoder.decode(text)
            if not self._shape.is_plain:
                value = self._finish(value, text)
            if unset.MARK in text:
                unset.restore(value, text)
        except (msgspec.MsgspecError, Unmet, RecursionError) as error:
            raise InvalidInput(f"{self.what}: {error}") from None
        return value

    def _finish(self, decoded: Any, text: str) -> Any:
        return self._shape.finish(decoded, "$")

    def _verify(self, sent: Any, text: str) -> None:
        back = self.decode(text)
        self._refuse(changes(sent, back, self._shape.match(sent)))

    def _refuse(self, found: Iterator[str]) -> None:
        if change := next(found, None):
            raise _Changed(f"{self.what}: {change}")


class ArgumentsCodec(Codec):
    """Stores a dict of arguments, and decodes it as a struct that has the defaults too."""

    def __init__(
        self, shapes: Mapping[str, Shape], defaults: Mapping[str, Callable[[], Any]], what: str
    ) -> None:
        self._shapes = shapes
        super().__init__(_Arguments(shapes, defaults), what)

    def names_in(self, text: str) -> Mapping[str, object]:
        """The arguments that were sent, as opposed to those left to their defaults."""
        return _members.decode(text)

    def _finish(self, decoded: Any, text: str) -> Any:
        for name in self.names_in(text):
            setattr(decoded, name, self._shapes[name].finish(getattr(decoded, name), f"$.{name}"))
        return decoded

    def _verify(self, sent: Any, text: str) -> None:
        back = asdict(self.decode(text))
        try:
            if sent.items() <= back.items():
                return
        except (TypeError, ValueError):  # arrays have no truth value, which `changes` allows for
            pass
        for name, value in sent.items():
            self._refuse(changes(value, back[name], self._shapes[name].match(value), f"$.{name}"))


class _Arguments(Shape):
    def __init__(
        self, shapes: Mapping[str, Shape], defaults: Mapping[str, Callable[[], Any]]
    ) -> None:
        fields = [
            (name, shape.annotation, msgspec.field(default_factory=defaults[name]))
            if name in defaults
            else (name, shape.annotation)
            for name, shape in shapes.items()
        ]
        self._shapes = shapes
        self.annotation = msgspec.defstruct(
            "Arguments", fields, kw_only=True, forbid_unknown_fields=True
        )
        self.is_plain = all(shape.is_plain for shape in shapes.values())
        for name, shape in shapes.items():
            if shape.problem and name not in defaults:
                self.problem = self.problem or f"parameter {name!r}: {shape.problem}"

    def prepare(self, value: Any) -> Any:
        return {
            name: self._shapes[name].prepare(item) if name in self._shapes else item
            for name, item in value.items()
        }


_own_codec: Callable[[Any], Codec] = lru_cache(256)(lambda cls: Codec(cls, cls.__name__))


def _unannotated(value: Any) -> Any:
    """With no annotation to go by, a model must at least survive being read as its own class."""
    if is_model(type(value)):
        try:
            return msgspec.Raw(_own_codec(type(value)).encode(value))
        except _Changed:
            raise
        except InvalidInput:  # a model that is only written is meant for another class to read
            pass
    return unset.marked(value)


_unannotated_encoder = msgspec.json.Encoder(enc_hook=_unannotated)


def encode(value: object, what: str) -> str:
    """JSON for a value whose annotation is not known here."""
    return write(value, what, _unannotated_encoder)
