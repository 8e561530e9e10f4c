"""Connections that are opened as they are needed, and closed when they no longer are.

asyncpg's own pool opens a connection for each caller that finds none idle, and fails that caller
if the server is full. Here callers share the open ones until they have waited long enough to need
another, so a fleet of workers leaves the server's connections to the application.
"""

import asyncio
import contextvars
import math
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import NamedTuple
from weakref import WeakValueDictionary

from queue_runtime.driver import DatabaseFull
from queue_runtime.errors import DatabaseError, DatabaseUnavailable
from queue_runtime.event_loop import start_task

from .idling import put_to_rest, wake
from .server import FAILURES, Connection, Server

IDLE_LIFETIME = 10.0
"""Seconds after which a connection that is not needed is closed, unless it is the only one."""
PATIENCE = 0.05
"""Another is opened when callers have lately waited for this long, all together."""
CROWDED_PATIENCE = 2.0
"""On a crowded server one caller must have waited for this long, times the pool's own factor."""
UNCOUNTED_PATIENCE = 0.3
"""And for this long on one that may have filled since its connections were last counted."""
_TICK = 0.005
_CANCEL_TIME = 1.0
_ASK_AGAIN = 1.0
CLOSED = "the runtime was closed during this call"


class _Lately:
    """A sum of seconds, which fades in about a second."""

    _total = _at = 0.0

    def __float__(self) -> float:
        return self._total * math.exp(self._at - time.monotonic())

    def add(self, seconds: float) -> None:
        self._total, self._at = float(self) + seconds, time.monotonic()


class _Waiter(NamedTuple):
    future: asyncio.Future[Connection]
    since: float
    timeout: float


class Pool:
    """It has no size of its own: its users limit how many connections they take at once."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.reserve = Reserve(self)
        self._factor = random.uniform(1, 3)
        """A stall holds up every worker at once, and each must count what the others opened."""
        self._closed = False
        self._idle: list[Connection] = []
        self._taken: dict[Connection, float] = {}
        """Since when, the earliest first."""
        self._needed_until: dict[Connection, float] = {}
        self._waiters: deque[_Waiter] = deque()
        self._waited = _Lately()
        self._overlapped = _Lately()
        """How long callers would have waited with only one connection."""
        self._abandoned: set[asyncio.Task[None]] = set()
        self._growing: asyncio.Task[None] | None = None
        self._shrinking: asyncio.TimerHandle | None = None

    @property
    def _has_several(self) -> bool:
        return len(self._idle) + len(self._taken) > 1

    @property
    def is_busy(self) -> bool:
        """Whether it has more than one connection, or may soon want more."""
        return self._has_several or float(self._waited) > PATIENCE / 2

    async def take(self, timeout: float) -> Connection:
        """An idle connection, or else the next that is given back or opened."""
        if connection := self.take_idle():
            return connection
        waiter = _Waiter(asyncio.get_running_loop().create_future(), time.monotonic(), timeout)
        self._waiters.append(waiter)
        if self._growing is None or self._growing.done():
            self._growing = start_task(self._grow(), context=contextvars.Context())
        try:
            await asyncio.wait([waiter.future])
        except asyncio.CancelledError:
            if not waiter.future.done():
                self._waiters.remove(waiter)
            elif not waiter.future.exception():
                self.give_back(waiter.future.result())
            raise
        return waiter.future.result()

    def take_idle(self) -> "Connection | None":
        """The one that was used last, so that those which are not needed grow old."""
        while self._idle:
            connection = self._idle.pop()
            if wake(connection):
                self._taken[connection] = time.monotonic()
                return connection
            self._needed_until.pop(connection, None)
            connection.terminate()
        return None

    def give_back(self, connection: Connection) -> None:
        usable = not (self._closed or connection.is_closed() or connection.is_in_transaction())
        is_spare = self.server.is_crowded and self._has_several
        if usable and self._waiters and (not is_spare or self._needs_another(time.monotonic())):
            waiter, now = self._waiters.popleft(), time.monotonic()
            self._waited.add(now - waiter.since)
            waiter.future.set_result(connection)
            return
        since = self._taken.pop(connection)
        if not usable or is_spare:
            self._needed_until.pop(connection, None)
            connection.terminate()
            return
        if self._was_needed(since) or connection not in self._needed_until:
            self._needed_until[connection] = time.monotonic() + IDLE_LIFETIME
        put_to_rest(connection)
        self._idle.append(connection)
        if self._shrinking is None:
            self._shrink()

    def _was_needed(self, since: float) -> bool:
        """Use alone does not show it: an idle worker's polls coincide, and take all there are."""
        if not self._taken:
            return float(self._overlapped) > PATIENCE / 2
        now, other_since = time.monotonic(), next(iter(self._taken.values()))
        self._overlapped.add(now - max(since, other_since))
        return float(self._overlapped) > PATIENCE / 2 or now - other_since > PATIENCE

    def abandon(self, connection: Connection) -> None:
        """Close a connection whose statement may still be running, without holding up its user."""
        self._taken.pop(connection, None)
        self._needed_until.pop(connection, None)
        task = start_task(_cancel_and_close(connection))
        self._abandoned.add(task)
        task.add_done_callback(self._abandoned.remove)
        task.add_done_callback(lambda _: connection.terminate())  # even if it never started

    def drop_idle(self) -> None:
        while self._idle:
            self._drop(self._idle[-1])

    async def close(self) -> None:
        self._closed = True
        self.drop_idle()
        self._refuse(list(self._waiters), DatabaseUnavailable(CLOSED))
        if self._shrinking:
            self._shrinking.cancel()
        if self._growing:
            self._growing.cancel()
        if ending := {*self._abandoned, *filter(None, [self._growing])}:
            await asyncio.wait(ending)  # the event loop may end next

    async def _grow(self) -> None:
        """Opens one at a time. While the server is full, callers share the open ones."""
        full: DatabaseUnavailable | None = None
        not_before = 0.0
        while self._waiters:
            now = time.monotonic()
            if self._taken and not (now >= not_before and self._needs_another(now)):
                if full:
                    self._refuse([w for w in self._waiters if now > w.since + w.timeout], full)
                await asyncio.sleep(_TICK)
                continue
            asking = list(self._waiters)
            try:
                if self._taken and self.server.is_crowded and self.reserve.is_open:
                    await self.reserve.count_connections(asking[0].timeout)
                    if not (self._waiters and self._taken):
                        continue
                    self.server.leave_the_last_connections()
                connection = await self.server.connect(asking[0].timeout)
            except Exception as error:
                if isinstance(error, DatabaseFull) and (self._taken or self._idle):
                    full, not_before = error, time.monotonic() + _ASK_AGAIN
                else:
                    self._refuse(asking, error)
                continue
            self._taken[connection] = time.monotonic()
            self.give_back(connection)
            full, self._waited = None, _Lately()

    def _needs_another(self, now: float) -> bool:
        first = self._waiters[0]
        if self.server.is_crowded:
            return now - first.since > self._factor * min(CROWDED_PATIENCE, first.timeout / 4)
        if self.server.may_have_filled:
            return now - first.since > min(UNCOUNTED_PATIENCE, first.timeout / 4)
        return float(self._waited) + sum(now - waiter.since for waiter in self._waiters) > PATIENCE

    def _refuse(self, waiters: list[_Waiter], error: Exception) -> None:
        for waiter in waiters:
            if waiter in self._waiters:
                self._waiters.remove(waiter)
                waiter.future.set_exception(error)

    def _shrink(self) -> None:
        self._shrinking = None
        while self._idle and self._has_several:
            first = min(self._idle, key=self._needed_until.__getitem__)
            if (left := self._needed_until[first] - time.monotonic()) > 0:
                self._shrinking = asyncio.get_running_loop().call_later(
                    left, self._shrink, context=contextvars.Context()
                )
                return
            self._drop(first)

    def _drop(self, idle: Connection) -> None:
        self._idle.remove(idle)
        del self._needed_until[idle]
        idle.terminate()


async def _cancel_and_close(connection: Connection) -> None:
    """A backend that waits for a lock does not notice that its client has gone.

    asyncpg sends it a cancel request. `close` waits for that, and `terminate` would stop it.
    """
    with suppress(*FAILURES):
        async with asyncio.timeout(_CANCEL_TIME):
            await connection.close()


class Reserve:
    """The one connection that is kept out of the pool. It listens, and leases can always have it.

    It is opened when it is first taken, and closed when nobody needs it any more.
    """

    def __init__(self, pool: Pool) -> None:
        self.answered_at = 0.0
        self.is_counting = False
        """It is then taken for so short a time that a lease should wait for it."""
        self._pool = pool
        self._connection: Connection | None = None
        self._in_use = asyncio.Lock()
        self._needs = 0

    @property
    def is_open(self) -> bool:
        return not (self._connection is None or self._connection.is_closed())

    @property
    def is_taken(self) -> bool:
        return self._in_use.locked()

    @property
    def is_shared(self) -> bool:
        return self._needs > 1

    @contextmanager
    def needed(self) -> Iterator[None]:
        self._needs += 1
        try:
            yield
        finally:
            self._needs -= 1
            if self._connection and not (self._needs or self.is_taken):
                self._connection.terminate()

    async def take(self, timeout: float) -> Connection:
        await self._in_use.acquire()
        try:
            if self._connection is None or self._connection.is_closed():
                self._connection = await self._pool.server.connect(timeout)
        except BaseException:
            self._in_use.release()
            raise
        return self._connection

    def give_back(self, connection: Connection) -> None:
        if not self._needs or connection.is_closed() or connection.is_in_transaction():
            connection.terminate()
        self.answered_at = time.monotonic()
        self._in_use.release()

    def abandon(self, connection: Connection) -> None:
        self._connection = None
        self._pool.abandon(connection)
        self._in_use.release()

    async def count_connections(self, timeout: float) -> None:
        """For a pool whose own are all held up. If it fails, the last count stands."""
        if self.is_taken:
            return
        with suppress(DatabaseError, *FAILURES):
            connection, release = await self.take(timeout), self.abandon
            self.is_counting = True
            try:
                await self._pool.server.count_connections(connection, timeout)
                release = self.give_back
            finally:
                self.is_counting = False
                release(connection)


class Shared:
    """The connections of all that use a database on one event loop, in whichever schema."""

    def __init__(self, server: Server) -> None:
        self.pool = Pool(server)
        self.reserve = self.pool.reserve
        self.users = 0
        self.listens_through: Connection | None = None
        """A connection to a pooler that has been seen to pass notifications on."""
        self.listening_failed_at = -math.inf


_open: WeakValueDictionary[object, Shared] = WeakValueDictionary()


def join(server: Server) -> Shared:
    key = _key(server)
    if (shared := _open.get(key)) is None:
        shared = _open[key] = Shared(server)
    shared.users += 1
    return shared


async def leave(shared: Shared) -> None:
    shared.users -= 1
    if not shared.users:
        _open.pop(_key(shared.pool.server), None)
        await shared.pool.close()


@asynccontextmanager
async def joined(server: Server) -> AsyncIterator[Shared]:
    shared = join(server)
    try:
        yield shared
    finally:
        await leave(shared)


def _key(server: Server) -> object:
    address = server.address
    settings = (address.hosts, address.pooled, address.connect_timeout, address.role)
    return (
        asyncio.get_running_loop(),
        settings,
        frozenset(address.options.items()),
        server.credentials,
    )
