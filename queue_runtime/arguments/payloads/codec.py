"""Storing annotated values. Each is decoded and compared before it is accepted."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any

import msgspec
from msgspec import inspect as types
from msgspec.structs import asdict

from queue_runtime.arguments.payloads import unset, zones
from queue_runtime.arguments.payloads.changes import changes
from queue_runtime.arguments.payloads.problems import Unmet, decoding_problem
from queue_runtime.arguments.payloads.records import is_model
from queue_runtime.arguments.payloads.shapes import Shape, load, shape_of
from queue_runtime.arguments.payloads.text import Number, write
from queue_runtime.arguments.payloads.type_notes import Node, Note, attach, detach
from queue_runtime.arguments.payloads.unannotated import ANY, needed, note_of, restored
from queue_runtime.errors import InvalidInput
from queue_runtime.values import Duration, refuse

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
        note = None
        if zones.has_time(text) and zones.has_zone(value):
            note = self._needed(partial(note_of, value))
        elif self._shape.is_open:
            note = self._needed(partial(self._shape.note_of, value))
        if note is not None:
            text = attach(text, note)
        try:
            self._verify(value, text)
        except InvalidInput:
            # A model validates the fields that it is given, and not its defaults.
            if unset.MARK not in text:
                raise
            text = attach(write(prepared, self.what, _lean_encoder), note)
            self._verify(value, text)
        return text

    def accept(self, text: str) -> str:
        """Check JSON from a sender that did not know the annotation, and give what to store."""
        plain, note = detach(text)
        text = attach(plain, self._needed(lambda: note))
        self._received(text)
        return text

    def _received(self, text: str) -> Any:
        """What would arrive, if this were sent."""
        return self.decode(text)

    def _needed(self, note: Callable[[], Note]) -> Note:
        try:
            return needed(note(), self._shape.info, strict=True)
        except Unmet as error:
            raise _Changed(f"{self.what}: {error}") from None

    def decode(self, text: str) -> Any:
        try:
            text, note = detach(text)
            if note and (note := needed(note, self._shape.info)):
                data = restored(msgspec.json.decode(text), note)
                value = msgspec.convert(data, self._shape.annotation, dec_hook=load, str_keys=True)
            else:
                value = self._decoder.decode(text)
            if not self._shape.is_plain:
                value = self._finish(value, text)
            if unset.MARK in text:
                unset.restore(value, text)
            return value
        except (msgspec.MsgspecError, Unmet, RecursionError) as error:
            problem = decoding_problem(error, text)
        # Raised here, it has no context, in which an error tracker would find the value.
        raise InvalidInput(f"{self.what}: {problem}")

    def _finish(self, decoded: Any, text: str) -> Any:
        return self._shape.finish(decoded, "$")

    def _verify(self, sent: Any, text: str) -> None:
        back = self.decode(text)
        if type(back) is type(sent) and type(sent) in (int, str, type(None)) and back == sent:
            return
        self._refuse(changes(sent, back, self._shape.match(sent)))

    def _refuse(self, found: Iterator[str]) -> None:
        if change := next(found, None):
            raise _Changed(f"{self.what}: {change}")


def codec_for_type(annotation: Any, what: str, *, of: str, other_arguments: str) -> Codec:
    """For the `type` argument `of` a wait or the like. Raises unless some value could fit."""
    if isinstance(annotation, str | int | Duration):
        raise refuse(f"{of}'s type", f"a type; pass {other_arguments} by name", annotation)
    codec = Codec(annotation, what)
    if codec.problem:
        raise InvalidInput(f"no value could fit {of}'s type: {codec.problem}")
    return codec


class ArgumentsCodec(Codec):
    """Stores a dict of arguments, and decodes it as a struct that has the defaults too."""

    def __init__(
        self, shapes: Mapping[str, Shape], defaults: Mapping[str, Callable[[], Any]], what: str
    ) -> None:
        self.shapes = shapes
        self.defaults = defaults
        self._collections = [name for name, shape in shapes.items() if shape.takes_items]
        super().__init__(_Arguments(shapes, defaults), what)

    def encode(self, value: Any) -> str:
        for name in self._collections:
            if name in value:
                try:
                    value = {**value, name: self.shapes[name].gathered(value[name])}
                except Unmet as error:
                    raise InvalidInput(f"{self.what}: {error} - at `$.{name}`") from None
        return super().encode(value)

    def names_in(self, text: str) -> Mapping[str, object]:
        """The arguments that were sent, as opposed to those left to their defaults."""
        return _members.decode(detach(text)[0])

    def _finish(self, decoded: Any, text: str) -> Any:
        for name in self.names_in(text):
            setattr(decoded, name, self.shapes[name].finish(getattr(decoded, name), f"$.{name}"))
        return decoded

    def _received(self, text: str) -> Any:
        back = asdict(self.decode(text))
        try:
            for name in () if self._shape.is_plain else self.names_in(text):
                self.shapes[name].check_sent(back[name], f"$.{name}")
        except Unmet as error:
            raise InvalidInput(f"{self.what}: {error}") from None
        return back

    def _verify(self, sent: Any, text: str) -> None:
        back = asdict(self.decode(text)) if self._shape.is_plain else self._received(text)
        try:
            if sent.items() <= back.items():
                return
        except (TypeError, ValueError):  # arrays have no truth value, which `changes` allows for
            pass
        for name, value in sent.items():
            self._refuse(changes(value, back[name], self.shapes[name].match(value), f"$.{name}"))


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
        places = (types.Field(name, name, shape.info) for name, shape in shapes.items())
        self.info = types.StructType(self.annotation, tuple(places))
        self._open = [name for name, shape in shapes.items() if shape.is_open]
        self.is_plain = all(shape.is_plain for shape in shapes.values())
        for name, shape in shapes.items():
            if shape.problem and name not in defaults:
                self.problem = self.problem or f"parameter {name!r}: {shape.problem}"

    def note_of(self, value: Any) -> Note:
        at = {name: note for name in self._open if (note := note_of(value.get(name)))}
        return Node(at=at) if at else None

    def prepare(self, value: Any) -> Any:
        return {
            name: self._shapes[name].prepare(item) if name in self._shapes else item
            for name, item in value.items()
        }


_own_codec: Callable[[Any], Codec] = lru_cache(256)(lambda cls: Codec(cls, cls.__name__))


def _unannotated(value: Any) -> Any:
    """With no annotation to go by, a model must at least survive being read as its own class."""
    if isinstance(value, Number):
        return msgspec.Raw(value.digits)
    if is_model(type(value)):
        try:
            return msgspec.Raw(_own_codec(type(value)).encode(value))
        except _Changed:
            raise
        except InvalidInput:  # a model that is only written is meant for another class to read
            pass
    return unset.marked(value)


_unannotated_encoder = msgspec.json.Encoder(enc_hook=_unannotated)


def decode(text: str, what: str) -> Any:
    """A stored value whose annotation is not known here."""
    return _open_codec(what).decode(text)


_open_codec: Callable[[str], Codec] = lru_cache(256)(partial(Codec, Any))


def encode(value: object, what: str) -> str:
    """JSON for a value whose annotation is not known here."""
    text = write(value, what, _unannotated_encoder)
    try:
        return attach(text, note_of(value))
    except Unmet as error:
        raise InvalidInput(f"{what}: {error}") from None


def with_former_types(edited: str, former: str) -> str:
    """Arguments are shown and edited as plain JSON, so each keeps the type that it still fits."""
    (plain, note), members, at = detach(edited), {}, {}
    try:
        former, former_note = detach(former)
        were = _members.decode(former)
    except msgspec.MsgspecError:  # the edit may be what mends them
        return edited
    if not isinstance(former_note, Node):
        return edited
    for name, raw in _members.decode(plain).items():
        own = note.member(name) if isinstance(note, Node) else None
        if own is None and name in were:
            value, was = msgspec.json.decode(raw), former_note.member(name)
            if repr(value) == repr(msgspec.json.decode(were[name])):
                raw, own = were[name], was
            else:
                with suppress(msgspec.ValidationError, Unmet):
                    restored(value, needed(was, ANY))
                    own = needed(was, ANY)
        members[name] = raw
        if own:
            at[name] = own
    return attach(msgspec.json.encode(members).decode(), Node(at=at) if at else None)
