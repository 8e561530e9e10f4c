"""Noticing that the server has ended an idle connection, before a call is sent on it.

asyncpg takes a connection for open until it has read the socket's end. The server's last message
comes some time before that, and an event loop that was busy has read neither.
"""

import asyncio
import os
import sys
from typing import Any

from .server import Connection


def put_to_rest(connection: Connection) -> None:
    if transport := open_transport(connection):
        transport.set_protocol(_Resting(transport))


def wake(connection: Connection) -> bool:
    """Whether it can still be used."""
    if not (transport := open_transport(connection)):
        return False
    resting: Any = transport.get_protocol()
    transport.set_protocol(resting.inner)
    return not _has_unread(transport)


def open_transport(connection: Connection) -> asyncio.Transport | None:
    transport: asyncio.Transport = connection._transport  # type: ignore[attr-defined]
    # asyncpg hears that a transport is closing a moment later.
    return None if connection.is_closed() or transport.is_closing() else transport


class _Resting(asyncio.Protocol):
    """A server has nothing to say to an idle session, except that it is over."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self.inner = transport.get_protocol()
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        self._transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self.inner.connection_lost(exc)


def _has_unread(transport: asyncio.Transport) -> bool:
    if sys.platform == "win32":  # there the system reads ahead for the loop, and leaves nothing
        return False
    try:
        os.read(transport.get_extra_info("socket").fileno(), 1)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
