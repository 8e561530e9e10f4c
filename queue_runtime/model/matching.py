"""Whether a job's arguments or error have what someone is looking for.

These rules decide, so every database gives the same answer. Each also names `clues`: a job can
match only if its stored JSON holds one of them, which lets a database pass over nearly all others.
"""

import re
from collections.abc import Iterator
from typing import Any

import msgspec

from queue_runtime.arguments import payloads
from queue_runtime.values import check_key, refuse

_EXACT_FLOATS = 1e15


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


class Argument:
    """The argument at `path` has `value`. Dots lead into objects, and into lists by position."""

    def __init__(self, path: object, value: object) -> None:
        self._path = check_key(path, "the name of an argument")
        self._value = payloads.read(payloads.encode(value, "the filter args"), Any, None)

    @property
    def clues(self) -> list[str]:
        name, value = self._path.rpartition(".")[2], self._value
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
        before = "" if name.isdigit() else f"{_json(name)[1:]}:"
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        is_huge = type(value) is int and abs(value) >= _EXACT_FLOATS
        clue = (
            before
            if is_huge or value == 0 or type(value) in (list, dict)
            else before + _json(value)
        )
        return [clue[:500]]

    def is_in(self, args: object) -> bool:
        return any(_contains(found, self._value) for found in _at(args, self._path))


def _at(value: object, path: str) -> Iterator[object]:
    """A name may hold dots of its own, so a path can lead to several places."""
    members = dict(enumerate(value)) if isinstance(value, list) else value
    for key, member in members.items() if isinstance(members, dict) else ():
        if path == str(key):
            yield member
        elif path.startswith(f"{key}."):
            yield from _at(member, path[len(str(key)) + 1 :])


def _contains(found: object, wanted: object) -> bool:
    if isinstance(found, dict) and isinstance(wanted, dict):
        return all(name in found and _contains(found[name], v) for name, v in wanted.items())
    if isinstance(found, list) and isinstance(wanted, list):
        return len(found) == len(wanted) and all(map(_contains, found, wanted))
    return found == wanted and isinstance(found, bool) == isinstance(wanted, bool)


class Text:
    """Text, in any case, within one name or value of the arguments, or within the error."""

    def __init__(self, text: object) -> None:
        if not isinstance(text, str):
            raise refuse("the filter search", "text, or a list of texts", text)
        self._text = _folded(check_key(text, "the filter search"))

    @property
    def clues(self) -> list[str]:
        """Databases agree on the case of ASCII letters alone, so a clue has no other letters."""
        sure = "".join(c if c.isascii() or c == c.upper() else "\0" for c in self._text)
        if longest := max(re.split(r'[\0-\x1f"\\]', sure), key=len).strip():
            return [longest]
        first = self._text[0]
        cases = {first, first.upper()[0], first.title()[0], "ς" if first == _SIGMA else first}
        return sorted(_json(case)[1:-1] for case in cases)

    def is_in(self, value: object) -> bool:
        if isinstance(value, dict):
            return any(map(self.is_in, value)) or any(map(self.is_in, value.values()))
        if isinstance(value, list):
            return any(map(self.is_in, value))
        return self._text in _folded(value if isinstance(value, str) else _json(value))


_SIGMA = "\N{GREEK SMALL LETTER SIGMA}"


def _folded(text: str) -> str:
    """`lower` alone gives a sigma another form at the end of a word."""
    return text.lower().replace("ς", _SIGMA)
