"""Whether a job's arguments or error have what someone is looking for.

These rules decide, so every database gives the same answer. Each also names `clues`: a job can
match only if its stored JSON holds one of them, which lets a database pass over nearly all others.
"""

import re
from collections.abc import Iterator, Set
from typing import Any, NamedTuple

import msgspec

from queue_runtime.arguments import payloads
from queue_runtime.arguments.payloads import json_text
from queue_runtime.errors import InvalidInput
from queue_runtime.values import check_key, refuse

_EXACT_FLOATS = 1e15


class Argument:
    """The argument at `path` has one of `values`. Dots lead into objects and lists."""

    def __init__(self, path: object, *values: object) -> None:
        self._path = check_key(path, "the name of an argument")
        self._values = [
            payloads.read(payloads.encode(value, "the filter args"), Any, None) for value in values
        ]
        self._tests = [_has_same_items if isinstance(v, Set) else _contains for v in values]

    @property
    def clues(self) -> list[str]:
        return [self._clue(value) for value in self._values]

    def _clue(self, value: object) -> str:
        name = self._path.rpartition(".")[2]
        while isinstance(value, dict) and value:
            name, value = next(iter(value.items()))
        before = "" if name.isdigit() else f"{json_text(name)[1:]}:"
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        is_huge = type(value) is int and abs(value) >= _EXACT_FLOATS
        clue = (
            before
            if is_huge or value == 0 or type(value) in (list, dict)
            else before + json_text(value)
        )
        return clue[:500]

    def is_in(self, args: object) -> bool:
        return any(
            test(found, value)
            for found in _at(args, self._path)
            for test, value in zip(self._tests, self._values, strict=True)
        )


def _at(value: object, path: str) -> Iterator[object]:
    """A name may hold dots of its own, so a path can lead to several places."""
    members = dict(enumerate(value)) if isinstance(value, list) else value
    for key, member in members.items() if isinstance(members, dict) else ():
        if path == str(key):
            yield member
        elif path.startswith(f"{key}."):
            yield from _at(member, path[len(str(key)) + 1 :])


def _has_same_items(found: object, wanted: Any) -> bool:
    return isinstance(found, list) and sorted(map(json_text, found)) == sorted(
        map(json_text, wanted)
    )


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
        return sorted(json_text(case)[1:-1] for case in cases)

    def is_in(self, value: object) -> bool:
        if isinstance(value, dict):
            return any(map(self.is_in, value)) or any(map(self.is_in, value.values()))
        if isinstance(value, list):
            return any(map(self.is_in, value))
        return self._text in _folded(value if isinstance(value, str) else json_text(value))


_SIGMA = "\N{GREEK SMALL LETTER SIGMA}"


def _folded(text: str) -> str:
    """`lower` alone gives a sigma another form at the end of a word."""
    return text.lower().replace("ς", _SIGMA)


MAX_QUERY = 2000
_QUOTED = r'"(?:[^"\\]|\\.)*"'
_TERM = re.compile(rf"(?:(?P<name>[^\W\d][\w.-]*) ?= ?)?(?P<value>{_QUOTED}|'[^']*'(?!\S)|\S+)")
_PYTHONS = {"True": "true", "False": "false", "None": "null"}


class Query(NamedTuple):
    """What someone typed into a search box. A word may also be in the task's name."""

    ids: list[int]
    arguments: list[Argument]
    words: list[Text]


def query_of(typed: object) -> Query:
    """`#1501` is an id, `order=4711` an argument, and the rest words. Quotes keep text together."""
    if not isinstance(typed, str):
        raise refuse("the filter query", "text", typed)
    if len(typed) > MAX_QUERY:
        raise InvalidInput(f"a search may have at most {MAX_QUERY:,} characters")
    if typed.startswith("{") and isinstance(pasted := _readings(typed)[0], dict):
        return Query([], [Argument(*member) for member in pasted.items()], [])
    found, named = Query([], [], []), set()
    for term in _TERM.finditer(typed):
        name, value = term["name"], term["value"]
        if name in named:
            raise InvalidInput(f"the argument {name} is named twice, and can have only one value")
        if name:
            named.add(name)
            found.arguments.append(Argument(name, *_readings(value)))
        elif re.fullmatch(r"#\d{1,18},?", value):
            found.ids.append(int(value.strip("#,")))
        elif word := _readings(value)[-1]:
            found.words.append(Text(word))
    return found


def _readings(typed: str) -> list[Any]:
    """Whoever types 4713 cannot know whether it is stored as a number or as text, which is last."""
    try:
        value = msgspec.json.decode(_PYTHONS.get(typed, typed))
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return [typed[1:-1] if typed[1:] and typed[0] == typed[-1] in "'\"" else typed]
    return [value] if isinstance(value, str) else [value, typed]
