r"""The note that says which types the plain JSON of a payload stands for.

It is written only for what no annotation describes. The JSON stays as it is, so filters, keys and
people read it as any other, and the note is one more member at its end:

    {"price":"1.10","stock":{"7":3},"\u0024types":{"at":{"price":"decimal","stock":{"keys":...}}}}

Any value but an object is first wrapped, as `{"\u0024value":...}`. The encoder never escapes a
dollar sign, so no member that a user names can be mistaken for either.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeAlias

import msgspec

_TYPES = r',"\u0024types":'
_VALUE = r'{"\u0024value":'


class Node(msgspec.Struct, omit_defaults=True):
    """The note for a value that a type's name alone does not describe."""

    type: str | None = None
    """For an array, whether it is a list, a set, a frozenset or a tuple."""
    cls: str | None = None
    """The name of a class that only an annotation can bring back."""
    number: str | None = None
    """The digits of a number, as somebody typed them."""
    zone: str | None = None
    """The name of a time's zone, which no annotation can say."""
    keys: "Node | None" = None
    """An object's keys, taken as an array."""
    each: "Node | str | None" = None
    at: "dict[str, Node | str]" = {}
    """Members by name or by index, unless `each` describes them all."""

    def member(self, name: object) -> "Note":
        return self.each or self.at.get(str(name))


Note: TypeAlias = Node | str | None

_decode_note = msgspec.json.Decoder(Node | str).decode


def attach(text: str, note: Note) -> str:
    if note is None:
        return text
    opening = text[:-1] if text.startswith("{") else _VALUE + text
    return f"{opening}{_TYPES}{msgspec.json.encode(note).decode()}}}"


def detach(text: str) -> tuple[str, Note]:
    """The plain JSON and its note."""
    if _TYPES not in text:
        return text, None
    opening, _, closing = text.rpartition(_TYPES)
    plain = opening.removeprefix(_VALUE) if opening.startswith(_VALUE) else opening + "}"
    return plain, _decode_note(closing.rstrip()[:-1])


def plain_json(text: str) -> str:
    """The text without its note, and with its sets in order, so that equal sets read alike."""
    plain, note = detach(text)
    if note is None or 'set"' not in text[len(plain) - 1 :]:
        return plain
    return msgspec.json.encode(_with_sorted_sets(msgspec.json.decode(plain), note)).decode()


def without_zones(note: Note) -> Note:
    if not isinstance(note, Node):
        return note
    if note.zone:
        return "datetime"
    at = {name: without_zones(item) for name, item in note.at.items()}
    parts = {"keys": without_zones(note.keys), "each": without_zones(note.each), "at": at}
    return msgspec.structs.replace(note, **parts)


def map_members(data: Any, node: Node, change: Callable[[Any, Note], Any]) -> Any:
    if isinstance(data, dict):
        return {name: change(item, node.member(name)) for name, item in data.items()}
    if isinstance(data, list):
        return [change(item, node.member(index)) for index, item in enumerate(data)]
    return data


def _with_sorted_sets(data: Any, note: Note) -> Any:
    if not isinstance(note, Node):
        return data
    data = map_members(data, note, _with_sorted_sets)
    if note.type in ("set", "frozenset") and isinstance(data, list):
        data.sort(key=msgspec.json.encode)
        with suppress(TypeError):  # items of several types stay in the order of their JSON
            return sorted(data)
    return data
