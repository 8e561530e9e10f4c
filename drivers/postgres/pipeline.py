"""Sending several statements in one round trip, which Postgres allows and asyncpg does not.

The statements are written to asyncpg's socket, just ahead of a call of asyncpg's own that either
commits or does nothing. Their rows are taken out of the reply, and all the rest is passed on. So
errors, timeouts, cancelling and the transaction's status remain asyncpg's business.

The messages are those of Postgres's extended query protocol, with every value as text.
"""

import asyncio
import struct
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from itertools import count
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

import asyncpg

from queue_runtime.driver import Query, Rows

from .server import STATEMENT_CACHE_SIZE, Connection

_MOST_BYTES = 40_000
"""A socket takes this much in one write. Postgres has no timeout for the middle of a pipeline, so
a process that froze with half of one sent would keep its locks."""

_INT16, _INT32 = struct.Struct("!h"), struct.Struct("!i")
_NULL = _INT32.pack(-1)

_Decoder: TypeAlias = Callable[[bytearray], Any]
_DECODERS: dict[int, _Decoder] = {
    16: lambda text: text == b"t",
    **dict.fromkeys((20, 21, 23, 26), int),
    **dict.fromkeys((700, 701), float),
    1700: lambda text: Decimal(text.decode()),
}
"""By the id of a type: booleans, integers, floats and numerics. Any other is left as text."""


class _Prepared(NamedTuple):
    name: bytes
    decoders: list[_Decoder]
    """One for each column, once the server has described the statement."""


_prepared_on: WeakKeyDictionary[Connection, dict[str, _Prepared]] = WeakKeyDictionary()
_numbers = count()


async def send(
    connection: Connection, queries: Iterable[Query], *, commit: bool, pooled: bool, timeout: float
) -> list[Rows]:
    """Run the queries in order, and give the rows of each.

    A transaction must be open, or the first query must begin one. That keeps a pooler from lending
    the backend to another client halfway. If `pooled`, no statement stays prepared.
    """
    known = None if pooled else _prepared_on.setdefault(connection, {})
    trip, results = _RoundTrip(known), []
    for sql, args in queries:
        values = _values(args)
        if trip.size and trip.size + len(values) > _MOST_BYTES:
            results += await trip.make(connection, "", timeout)
            trip = _RoundTrip(known)
        trip.add(sql, values)
    return results + await trip.make(connection, "COMMIT" if commit else "", timeout)


async def forget_prepared(connection: Connection, timeout: float) -> None:
    """Once a column has changed its type, the server refuses each statement that gives it."""
    _prepared_on.pop(connection, None)
    await connection.reload_schema_state()
    await connection.execute("DEALLOCATE ALL", timeout=timeout)


def keep_messages_whole(connection: Connection) -> None:
    """For one that is about to listen. Or a pipeline could begin with half a notification read."""
    transport = _transport_of(connection)
    if not isinstance(protocol := transport.get_protocol(), _WholeMessages):
        transport.set_protocol(_WholeMessages(protocol))


def _transport_of(connection: Connection) -> asyncio.Transport:
    transport: asyncio.Transport = connection._transport  # type: ignore[attr-defined]
    if connection.is_closed() or transport.is_closing():  # asyncpg hears of that a moment later
        raise ConnectionResetError("the connection was closed")
    return transport


class _WholeMessages(asyncio.Protocol):
    """It stands between the socket and asyncpg's protocol, and holds back a partial message."""

    def __init__(self, inner: Any = None) -> None:
        self._inner = inner
        self._unread = bytearray()

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while end := _end_of_message(unread, start):
            start = end
        if whole := bytes(unread[:start]):
            del unread[:start]
            self._inner.data_received(whole)

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()


def _end_of_message(data: bytearray, start: int) -> int:
    """0 if it has not all arrived."""
    if start + 5 > len(data):
        return 0
    end: int = start + 1 + _INT32.unpack_from(data, start + 1)[0]
    return end if end <= len(data) else 0


class _RoundTrip(_WholeMessages):
    """Until its statements are answered, it takes their replies out of what it passes on."""

    def __init__(self, known: dict[str, _Prepared] | None) -> None:
        super().__init__()
        self.size = 0
        self._known = known
        self._new: dict[str, _Prepared] = {}
        self._messages: list[bytes] = []
        self._statements: list[tuple[str, _Prepared]] = []
        self._results: list[Rows] = []
        self._rows: list[tuple[Any, ...]] = []

    def add(self, sql: str, values: bytes) -> None:
        known, message = self._known, b""
        if known is None or not (prepared := known.get(sql) or self._new.get(sql)):
            name = b"\0" if known is None else b"queue_runtime_%d\0" % next(_numbers)
            prepared = self._new[sql] = _Prepared(name, [])
            message = _message(b"P", name + sql.encode() + b"\0\0\0") + _message(b"D", b"S" + name)
        message += _message(b"B", b"\0" + prepared.name + values) + _EXECUTE
        self._messages.append(message)
        self._statements.append((sql, prepared))
        self.size += len(message)

    async def make(self, connection: Connection, then: str, timeout: float) -> list[Rows]:
        if self._messages:
            self._transport = _transport_of(connection)
            self._inner = inner = self._transport.get_protocol()
            if isinstance(inner, _WholeMessages):
                self._unread, inner._unread = inner._unread, self._unread
            self._transport.set_protocol(self)
            self._transport.write(b"".join([*self._making_room(), *self._messages, _SYNC]))
        await connection.execute(then, timeout=timeout)
        return self._results

    def _making_room(self) -> list[bytes]:
        """Messages that drop the oldest prepared statements, but none that is about to be used."""
        known = self._known
        if not known or len(known) <= STATEMENT_CACHE_SIZE:
            return []
        oldest = set(list(known)[: len(known) // 10]) - {sql for sql, _ in self._statements}
        return [_message(b"C", b"S" + known.pop(sql).name) for sql in oldest]

    def data_received(self, data: bytes) -> None:
        unread, start, passed_on = self._unread, 0, bytearray()
        unread += data
        while end := _end_of_message(unread, start):
            kind = chr(unread[start])
            if kind == "D":  # a row
                decoders = self._statements[len(self._results)][1].decoders
                self._rows.append(_row(unread, start + 7, decoders))
            elif kind in "Tn":  # a statement's columns, or that it has none
                self._described(_decoders(unread, start + 5) if kind == "T" else [])
            elif kind in "CI":  # a statement's end. asyncpg needs a status for its empty call.
                self._results.append(self._rows)
                self._rows = []
                passed_on += unread[start:end]
            elif kind == "Z":  # the answer to our Sync
                self._transport.set_protocol(self._inner)
                passed_on += unread[end:]
                end = len(unread)
            elif kind not in "123t":  # an error, a notice or a notification
                passed_on += unread[start:end]
            start = end
        del unread[:start]
        if passed_on:
            self._inner.data_received(bytes(passed_on))

    def _described(self, decoders: list[_Decoder]) -> None:
        sql, prepared = self._statements[len(self._results)]
        prepared.decoders[:] = decoders
        if self._known is not None:
            self._known[sql] = prepared


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + _INT32.pack(len(body) + 4) + body


_EXECUTE = _message(b"E", b"\0\0\0\0\0")
_SYNC = _message(b"S", b"")


def _values(args: Sequence[Any]) -> bytes:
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
        parts += (_INT32.pack(len(text)), text)
    return b"".join([*parts, b"\0\0"])


def _elements(values: list[Any]) -> str:
    if set(map(type, values)) <= {int, float}:
        return ",".join(map(repr, values))
    return ",".join(map(_literal, values))


def _literal(value: Any) -> str:
    """As it is written in an array."""
    if isinstance(value, str):
        return '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    if isinstance(value, int):
        return int.__repr__(value)  # also for a bool or an enum
    return "NULL" if value is None else repr(float(value))


def _decoders(data: bytearray, at: int) -> list[_Decoder]:
    """Each column has its name, and then 18 bytes, of which the id of its type starts at 6."""
    (columns,), decoders = _INT16.unpack_from(data, at), []
    at += 2
    for _ in range(columns):
        at = data.index(0, at) + 1
        decoders.append(_DECODERS.get(_INT32.unpack_from(data, at + 6)[0], bytearray.decode))
        at += 18
    return decoders


def _row(data: bytearray, at: int, decoders: list[_Decoder]) -> tuple[Any, ...]:
    values: list[Any] = []
    for decode in decoders:
        if data[at] == 0xFF:  # a length of -1
            values.append(None)
            at += 4
        else:
            start = at + 4
            at = start + _INT32.unpack_from(data, at)[0]
            values.append(decode(data[start:at]))
    return tuple(values)
