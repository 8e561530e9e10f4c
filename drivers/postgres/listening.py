"""Hearing notifications, directly or through a pooler that can pass them on."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import NoReturn

from .server import Connection, Server

PING_INTERVAL = 5.0
_TRY_AGAIN = 600.0
_ROUNDS = 8


async def listen(server: Server, channel: str, deliver: Callable[[str | None], None]) -> NoReturn:
    connection = await _connect(server)
    try:
        with server.translating():
            closed = asyncio.Event()
            connection.add_termination_listener(lambda _: closed.set())
            await connection.add_listener(channel, lambda _c, _pid, _ch, text: deliver(str(text)))
            deliver(None)
            while True:  # a link that has gone silent reports nothing unless it is asked
                try:
                    await asyncio.wait_for(closed.wait(), PING_INTERVAL)
                except TimeoutError:
                    await connection.execute("SELECT 1")
                else:
                    raise ConnectionError("the listening connection was closed")
    finally:
        connection.terminate()


async def _connect(server: Server) -> Connection:
    """Waits for as long as a pooler is in the way."""
    while True:
        with ExitStack() as unless_usable, server.translating():
            connection = await server.connect(PING_INTERVAL)
            unless_usable.callback(connection.terminate)
            if not server.behind_pooler or await _can_listen(server, connection):
                unless_usable.pop_all()
                return connection
        await asyncio.sleep(_TRY_AGAIN)


async def _can_listen(server: Server, connection: Connection) -> bool:
    """On a shared backend LISTEN would succeed and stay there, so that is ruled out first."""
    other = await server.connect(PING_INTERVAL)
    try:
        return await _keeps_its_backend(connection, other) and await _hears(connection, other)
    finally:
        other.terminate()


async def _keeps_its_backend(connection: Connection, other: Connection) -> bool:
    """A pooler that shares backends lends ours to the other client, or gives us a different one.

    One that picks at random can do neither by chance, but not many times in a row.
    """
    ours = await _backend(connection)
    for _ in range(_ROUNDS):
        async with other.transaction():
            if await _backend(other) == ours or await _backend(connection) != ours:
                return False
    return True


async def _backend(connection: Connection) -> object:
    return await connection.fetchval("SELECT pg_backend_pid()")


async def _hears(connection: Connection, other: Connection) -> bool:
    channel, heard = f"queue_runtime_probe_{secrets.token_hex(8)}", asyncio.Event()

    def hear(*_: object) -> None:
        heard.set()

    await connection.add_listener(channel, hear)
    await other.execute(f"NOTIFY {channel}")
    with suppress(TimeoutError):
        await asyncio.wait_for(heard.wait(), PING_INTERVAL)
    await connection.remove_listener(channel, hear)
    return heard.is_set()
