"""Connections that are opened as they are needed, and closed when they no longer are.

asyncpg's own pool tries to clean a connection that it is given back, which hangs on a silent
link. Here a connection in any doubt is dropped, and the server rolls back.
"""

import asyncio
import contextvars
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from queue_runtime.errors import DatabaseUnavailable

from .failures import FAILURES, ServerFull
from .server import Connection, Server

IDLE_LIFETIME = 10.0
"""Seconds after which an unused connection is closed, unless it is the only one."""
_CANCEL_TIME = 1.0
_ASK_AGAIN = 1.0


class _Idle(NamedTuple):
    connection: Connection
    until: float


class Pool:
    """It has no size of its own: its user limits how many connections are taken at once."""

    def __init__(self, server: Server, timeout: float) -> None:
        self._server = server
        self._timeout = timeout
        self._closed = False
        self._idle: deque[_Idle] = deque()
        self._taken: set[Connection] = set()
        self._connecting = 0
        self._turns: deque[asyncio.Future[Connection]] = deque()
        self._abandoned: set[asyncio.Task[None]] = set()
        self._shrinking: asyncio.TimerHandle | None = None

    async def take(self) -> Connection:
        """While the server is full, callers take turns with the connections that are open."""
        if connection := self._take_idle():
            return connection
        deadline = time.monotonic() + self._timeout
        if self._turns and (connection := await self._wait_for_turn(deadline)):
            return connection
        first_try = True
        while True:
            try:
                return await self._connect()
            except ServerFull:
                if connection := self._take_idle():
                    return connection
                hopeful = self._taken or (first_try and self._connecting)
                if not hopeful or time.monotonic() >= deadline:
                    raise
            if connection := await self._wait_for_turn(deadline):
                return connection
            first_try = False

    def give_back(self, connection: Connection) -> None:
        if self._closed or connection.is_closed() or connection.is_in_transaction():
            self._taken.remove(connection)
            connection.terminate()
        elif self._turns:
            self._turns.popleft().set_result(connection)
        else:
            self._taken.remove(connection)
            self._idle.append(_Idle(connection, time.monotonic() + IDLE_LIFETIME))
            if self._shrinking is None:
                self._shrink()

    def abandon(self, connection: Connection) -> None:
        """Close a connection whose statement may still be running, without holding up its user."""
        self._taken.remove(connection)
        task = asyncio.create_task(_cancel_and_close(connection))
        self._abandoned.add(task)
        task.add_done_callback(self._abandoned.remove)
        task.add_done_callback(lambda _: connection.terminate())  # even if it never started

    def drop_idle(self) -> None:
        while self._idle:
            self._idle.pop().connection.terminate()

    async def close(self) -> None:
        self._closed = True
        self.drop_idle()
        if self._shrinking:
            self._shrinking.cancel()
        if self._abandoned:  # the event loop may end next
            await asyncio.wait(self._abandoned)

    def _take_idle(self) -> "Connection | None":
        """The one that was used last, so that those which are not needed grow old."""
        while self._idle:
            connection = self._idle.pop().connection
            if not connection.is_closed():
                self._taken.add(connection)
                return connection
        return None

    async def _connect(self) -> Connection:
        if self._closed:
            raise DatabaseUnavailable("the runtime was closed during this call")
        self._connecting += 1
        try:
            connection = await self._server.connect(self._timeout)
        finally:
            self._connecting -= 1
        self._taken.add(connection)
        return connection

    async def _wait_for_turn(self, deadline: float) -> "Connection | None":
        """The next connection that is given back, or None when it is time to ask the server."""
        turn: asyncio.Future[Connection] = asyncio.get_running_loop().create_future()
        self._turns.append(turn)
        try:
            await asyncio.wait([turn], timeout=min(_ASK_AGAIN, deadline - time.monotonic()))
        except asyncio.CancelledError:
            if turn.done():
                self.give_back(turn.result())
            raise
        finally:
            if not turn.done():
                self._turns.remove(turn)
        return turn.result() if turn.done() else None

    def _shrink(self) -> None:
        self._shrinking = None
        while self._idle and len(self._idle) + len(self._taken) > 1:
            if (left := self._idle[0].until - time.monotonic()) > 0:
                self._shrinking = asyncio.get_running_loop().call_later(
                    left, self._shrink, context=contextvars.Context()
                )
                return
            self._idle.popleft().connection.terminate()


async def _cancel_and_close(connection: Connection) -> None:
    """A backend that waits for a lock does not notice that its client has gone.

    asyncpg sends it a cancel request. `close` waits for that, and `terminate` would stop it.
    """
    with suppress(*FAILURES):
        async with asyncio.timeout(_CANCEL_TIME):
            await connection.close()
