"""Hearing notifications, directly or through a pooler that can pass them on."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import NoReturn

from queue_runtime.errors import DatabaseError

from .pipeline import keep_messages_whole
from .pool import Reserve, Shared, joined
from .server import FAILURES, Connection, Server

PING_INTERVAL = 5.0
_TRY_AGAIN = 600.0
_PARTING = 0.5
_ROUNDS = 8


async def listen(server: Server, channel: str, deliver: Callable[[str | None], None]) -> NoReturn:
    """Waits for as long as a pooler is in the way."""
    async with joined(server) as shared:
        while True:
            await asyncio.sleep(max(shared.listening_failed_at + _TRY_AGAIN - time.monotonic(), 0))
            with shared.reserve.needed(), server.translating():
                await _listen(shared, channel, deliver)


async def _listen(shared: Shared, channel: str, deliver: Callable[[str | None], None]) -> None:
    """Returns only if notifications cannot arrive. Other schemas listen on the same connection."""
    reserve, closed = shared.reserve, asyncio.Event()

    def hear(_connection: object, _pid: int, _channel: str, text: object) -> None:
        if not closed.is_set():
            deliver(str(text))

    def notice_closing(_connection: object) -> None:
        closed.set()

    async with _taken(reserve) as connection:
        keep_messages_whole(connection)
        if not await _carries_notifications(shared, connection):
            return
        await connection.add_listener(channel, hear)
        connection.add_termination_listener(notice_closing)
    try:
        deliver(None)
        while not closed.is_set():  # a link that has gone silent reports nothing unless it is asked
            with suppress(TimeoutError):
                async with asyncio.timeout(PING_INTERVAL):
                    await closed.wait()
            quiet = time.monotonic() - reserve.answered_at > PING_INTERVAL / 2
            if quiet and not (closed.is_set() or reserve.is_taken):
                async with _taken(reserve) as current:
                    await current.execute("SELECT 1", timeout=PING_INTERVAL)
        raise ConnectionError("the listening connection was closed")
    finally:
        closed.set()
        connection.remove_termination_listener(notice_closing)
        if reserve.is_shared and not connection.is_closed():
            with suppress(*FAILURES, DatabaseError):
                async with asyncio.timeout(_PARTING), _taken(reserve):
                    await connection.remove_listener(channel, hear)


@asynccontextmanager
async def _taken(reserve: Reserve) -> AsyncIterator[Connection]:
    connection = await reserve.take(PING_INTERVAL)
    try:
        yield connection
    except BaseException:
        connection.terminate()
        raise
    finally:
        reserve.give_back(connection)


async def _carries_notifications(shared: Shared, connection: Connection) -> bool:
    """Many schemas may ask at once, and one trial answers them all."""
    server = shared.pool.server
    if not server.behind_pooler or shared.listens_through is connection:
        return True
    if time.monotonic() < shared.listening_failed_at + _TRY_AGAIN:
        return False
    if await _can_listen(server, connection):
        shared.listens_through = connection
        return True
    shared.listening_failed_at = time.monotonic()
    return False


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
        async with asyncio.timeout(PING_INTERVAL):
            await heard.wait()
    await connection.remove_listener(channel, hear)
    return heard.is_set()
