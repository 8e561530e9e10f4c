"""Starting aiosqlite's thread so that it is never in the way of a program's exit."""

import asyncio
import threading
from typing import Any

import aiosqlite

from .connection import Connection, Settings


class _Threaded(aiosqlite.Connection):
    stopping: asyncio.Future[Any] | None = None

    def stop(self) -> asyncio.Future[Any] | None:
        self.stopping = super().stop()
        return self.stopping


async def connect_on_thread(settings: Settings) -> aiosqlite.Connection:
    connection = _made_by_a_daemon(settings)
    try:
        return await connection
    finally:
        # After a failure the thread reports its end, with a traceback if the loop has closed.
        if connection.stopping:
            await connection.stopping


def _made_by_a_daemon(settings: Settings) -> _Threaded:
    """The thread would keep an unclosed program from exiting, unless a daemon makes it."""
    made: list[_Threaded] = []

    def make() -> None:
        made.append(_Threaded(lambda: Connection(settings), iter_chunk_size=64))

    maker = threading.Thread(target=make, daemon=True)
    maker.start()
    maker.join()
    return made[0]
