r"""Keeping any text in a database whose encoding is not UTF8.

A character that the encoding lacks is stored as JSON would escape it, so "€" is `\u20ac`, and is
restored when it is read. Stored JSON therefore means the same to whoever else reads it. A backslash
that would be mistaken for the start of such an escape is stored as `\u005c`.
"""

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import cache, lru_cache
from typing import Any, TypeAlias

from queue_runtime.driver import Query, Rows

Execute: TypeAlias = Callable[[str, Sequence[Any]], Rows]
ExecuteAsync: TypeAlias = Callable[[str, Sequence[Any]], Awaitable[Rows]]
ExecuteAll: TypeAlias = Callable[[Sequence[Query], bool], Awaitable[Sequence[Rows]]]

_HOLD_ANYTHING = ("UTF8", "SQL_ASCII")
_CODECS = {
    **{f"LATIN{n}": f"latin{n}" for n in range(1, 11)},
    **{f"ISO_8859_{n}": f"iso8859_{n}" for n in range(5, 9)},
    **{f"WIN{n}": f"cp{n}" for n in (866, 874, *range(1250, 1259))},
    "KOI8R": "koi8_r",
    "KOI8U": "koi8_u",
    "EUC_CN": "gb2312",
    "EUC_JP": "euc_jp",
    "EUC_KR": "euc_kr",
}
# Python has these, but Postgres does not, or gives another character back.
_DISPUTED = {"euc_jp": "\xa2\xa3\xa6\xac\u2016\u2212\u301c"}

_ESCAPE = r"\\ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|\\u(?!d[89a-f])[0-9a-f]{4}"
_WHEN_STORING = re.compile(rf"\\\\|{_ESCAPE}|\\?[^\0-\x7f]")
_WHEN_READING = re.compile(rf"\\\\|{_ESCAPE}")
_BACKSLASH = r"\u005c"


def escaping(execute: Execute, encoding: str) -> Execute:
    if encoding in _HOLD_ANYTHING:
        return execute
    escapes = _escapes(encoding)
    return lambda sql, args: escapes.read(execute(sql, escapes.store(args)))


def escaping_async(execute: ExecuteAsync, encoding: str) -> ExecuteAsync:
    if encoding in _HOLD_ANYTHING:
        return execute
    escapes = _escapes(encoding)

    async def escaped(sql: str, args: Sequence[Any]) -> Rows:
        return escapes.read(await execute(sql, escapes.store(args)))

    return escaped


def escaping_all(execute: ExecuteAll, encoding: str) -> ExecuteAll:
    if encoding in _HOLD_ANYTHING:
        return execute
    escapes = _escapes(encoding)

    async def escaped(queries: Sequence[Query], commits: bool) -> Sequence[Rows]:
        stored = [Query(sql, escapes.store(args)) for sql, args in queries]
        return list(map(escapes.read, await execute(stored, commits)))

    return escaped


class _Escapes:
    def __init__(self, codec: str) -> None:
        self._codec = codec
        self._stored = lru_cache(4096)(self._stored_form)
        self._meant = lru_cache(4096)(self._meaning)

    def store(self, values: Sequence[Any]) -> list[Any]:
        return [self._store(value) for value in values]

    def read(self, rows: Rows) -> Rows:
        return [tuple(map(self._read, row)) for row in rows]

    def _store(self, value: Any) -> Any:
        if isinstance(value, str):
            return _WHEN_STORING.sub(lambda match: self._stored(match[0]), value)
        return self.store(value) if isinstance(value, list) else value

    def _read(self, value: Any) -> Any:
        if isinstance(value, str):
            return _WHEN_READING.sub(lambda match: self._meant(match[0]), value)
        return value

    def _stored_form(self, token: str) -> str:
        if token.isascii():
            return token if self._meaning(token) == token else _BACKSLASH + token[1:]
        backslash, character = token[:-1], token[-1]
        if not self._lacks(character):
            return token
        return _BACKSLASH * len(backslash) + json.dumps(character)[1:-1]

    def _meaning(self, token: str) -> str:
        character: str = json.loads(f'"{token}"')
        return character if token == _BACKSLASH or self._lacks(character) else token

    def _lacks(self, character: str) -> bool:
        encoded = character.encode(self._codec, "ignore")
        return (
            encoded.decode(self._codec, "ignore") != character
            or len(encoded) > 3  # Python spells a missing Korean syllable out, and Postgres cannot
            or character in _DISPUTED.get(self._codec, "")
        )


@cache
def _escapes(encoding: str) -> _Escapes:
    return _Escapes(_CODECS.get(encoding, "ascii"))
