"""Arguments and rows as a pipeline's messages carry them, with every value as text."""

import struct
from collections.abc import Callable, Sequence
from decimal import Decimal
from operator import call
from types import NoneType
from typing import Any, NamedTuple, TypeAlias

import asyncpg

INT32 = struct.Struct("!i")
_INT16 = struct.Struct("!h")
_NULL = INT32.pack(-1)
_ROW = ord("D")
_MOST_LAYOUTS = 32

_Decoder: TypeAlias = Callable[[bytes], Any]
_DECODERS: dict[int, _Decoder] = {
    16: lambda text: text == b"t",
    **dict.fromkeys((20, 21, 23, 26), int),
    **dict.fromkeys((700, 701), float),
    1700: lambda text: Decimal(text.decode()),
}
"""By the id of a type: booleans, integers, floats and numerics. Any other is left as text."""
_NOTHING: _Decoder = dict[bytes, None]().get
"""Decodes a NULL: it gives None, and is faster than a function written in Python."""


def values_of(args: Sequence[Any]) -> bytes:
    """The end of a Bind message: the arguments, with no formats for them or for the result."""
    parts = [b"\0\0", _INT16.pack(len(args))]
    for value in args:
        if value is None:
            parts.append(_NULL)
            continue
        if type(value) is list:
            value = f"{{{_elements(value)}}}"
        elif not isinstance(value, str):
            value = _literal(value)
        try:
            text = value.encode()
        except UnicodeEncodeError as error:
            raise asyncpg.DataError(f"an argument is not valid text: {error.reason}") from None
        parts += (INT32.pack(len(text)), text)
    return b"".join([*parts, b"\0\0"])


def _elements(values: list[Any]) -> str:
    types = set(map(type, values))
    if types <= {int, float, NoneType}:
        return repr(values)[1:-1].replace("None", "NULL")
    if types == {str} and (text := "\0".join(values)).count("\0") < len(values):
        return _literal(text).replace("\0", '","')
    return ",".join(map(_literal, values))


def _literal(value: Any) -> str:
    """As it is written in an array."""
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    if isinstance(value, int):
        return int.__repr__(value)  # also for a bool or an enum
    return "NULL" if value is None else repr(float(value))


class _Layout(NamedTuple):
    """How to cut up, in one step, a row whose values have these `lengths`."""

    lengths: tuple[int, ...]
    read_lengths: struct.Struct
    read_values: struct.Struct
    decoders: list[_Decoder]


class RowReader:
    """Decodes one statement's rows.

    A loop over the columns is slow in Python. But rows of one size nearly always have values of the
    same lengths, so a size that comes twice is given a layout.
    """

    def __init__(self) -> None:
        self._decoders: list[_Decoder] = []
        self._layouts: dict[int, _Layout | None] = {}

    def describe(self, data: bytes, at: int) -> None:
        """Each column has its name, and then 18 bytes, of which the id of its type starts at 6."""
        (columns,) = _INT16.unpack_from(data, at)
        at += 2
        for _ in range(columns):
            at = data.index(0, at) + 1
            self._decoders.append(_DECODERS.get(INT32.unpack_from(data, at + 6)[0], bytes.decode))
            at += 18

    def read(self, data: bytes, start: int, rows: list[tuple[Any, ...]]) -> int:
        """Add the whole rows that begin at `start`, and give where they end."""
        layouts, arrived = self._layouts, len(data)
        while start + 5 <= arrived and data[start] == _ROW:
            (size,) = INT32.unpack_from(data, start + 1)
            if start + size >= arrived:
                break
            at, layout = start + 7, layouts.get(size)
            if layout and layout.read_lengths.unpack_from(data, at) == layout.lengths:
                values = layout.read_values.unpack_from(data, at)
                rows.append(tuple(map(call, layout.decoders, values)))
            else:
                rows.append(self._read_slowly(data, at, size))
            start += size + 1
        return start

    def _read_slowly(self, data: bytes, at: int, size: int) -> tuple[Any, ...]:
        values, lengths = list[Any](), list[int]()
        for decode in self._decoders:
            (length,) = INT32.unpack_from(data, at)
            lengths.append(length)
            at += 4
            values.append(None if length < 0 else decode(data[at : (at := at + length)]))
        layouts = self._layouts
        if len(layouts) > _MOST_LAYOUTS:
            layouts.clear()
        is_second = size in layouts and layouts[size] is None
        layouts[size] = self._layout(lengths) if is_second else None
        return tuple(values)

    def _layout(self, lengths: list[int]) -> _Layout:
        widths = [max(length, 0) for length in lengths]
        return _Layout(
            tuple(lengths),
            struct.Struct("!" + "".join([f"i{width}x" for width in widths])),
            struct.Struct("!" + "".join([f"4x{width}s" for width in widths])),
            [_NOTHING if n < 0 else d for n, d in zip(lengths, self._decoders, strict=True)],
        )
