"""Sending several statements in one round trip, which Postgres allows and asyncpg does not.

The statements are written to asyncpg's socket, just ahead of a call of asyncpg's own that either
commits or does nothing. Their rows are taken out of the reply, and all the rest is passed on. So
errors, timeouts, cancelling and the transaction's status remain asyncpg's business.

The messages are those of Postgres's extended query protocol.
"""

import asyncio
from collections.abc import Iterable
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from queue_runtime.driver import Query, Rows

from .idling import open_transport
from .server import STATEMENT_CACHE_SIZE, Connection
from .wire import INT32, RowReader, values_of

_MOST_BYTES = 40_000
"""A socket takes this much in one write. Postgres has no timeout for the middle of a pipeline, so
a process that froze with half of one sent would keep its locks."""


class _Prepared(NamedTuple):
    name: bytes
    reader: RowReader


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
        values = values_of(args)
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
    if not (transport := open_transport(connection)):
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


def _end_of_message(data: bytes | bytearray, start: int) -> int:
    """0 if it has not all arrived."""
    if start + 5 > len(data):
        return 0
    end: int = start + 1 + INT32.unpack_from(data, start + 1)[0]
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
            prepared = self._new[sql] = _Prepared(name, RowReader())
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
        self._unread += data
        if not _end_of_message(self._unread, 0):  # a large row is not copied until it is whole
            return
        unread, start, passed_on = bytes(self._unread), 0, bytearray()
        while end := _end_of_message(unread, start):
            kind = chr(unread[start])
            if kind == "D":  # a row, and perhaps more
                end = self._statements[len(self._results)][1].reader.read(unread, start, self._rows)
            elif kind in "Tn":  # a statement's columns, or that it has none
                sql, prepared = self._statements[len(self._results)]
                if kind == "T":
                    prepared.reader.describe(unread, start + 5)
                if self._known is not None:
                    self._known[sql] = prepared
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
        del self._unread[:start]
        if passed_on:
            self._inner.data_received(bytes(passed_on))


def _message(kind: bytes, body: bytes) -> bytes:
    return kind + INT32.pack(len(body) + 4) + body


_EXECUTE = _message(b"E", b"\0\0\0\0\0")
_SYNC = _message(b"S", b"")
