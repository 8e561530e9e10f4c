"""Letting concurrent calls of one handler go on one at a time, in an order that a replay repeats.

Of two calls that race, the one that was stored first is given its result first, and the handler
reacts before the other is. When every call waits and nothing else can happen, the job suspends.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
import time
from collections.abc import Iterator

from queue_runtime.errors import DatabaseUnavailable
from queue_runtime.model.workflows.records import Record
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.journal import WriteLockHeld
from queue_runtime.worker.workflows.stalls import is_stalled
from queue_runtime.worker.workflows.waits import Parked, Waits

_TICKS = 8
"""Passes of the event loop in which a result reaches the handler, through nested task groups."""
_POLL = 0.25
"""How often waits are looked at while other work keeps the job running."""
_GLANCE = 0.01
PATIENCE = 5.0
"""How long code outside steps may keep a job from suspending."""


class Turns:
    def __init__(self, attempt: Attempt, waits: Waits) -> None:
        self._attempt = attempt
        self._waits = waits
        self._calls = 0
        self._queue: list[tuple[float, int, asyncio.Future[None]]] = []
        self._arrivals = itertools.count()
        self._conductor: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._parkings = 0
        self._is_closed = False

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        self._calls += 1
        try:
            yield
        finally:
            self._calls -= 1
            self._changed.set()

    async def take(self, position: float = math.inf) -> None:
        """Wait for this call's turn. One that this run has finished comes after all stored ones."""
        if self._calls == 1 and not self._conductor:
            handler = self._attempt.handler_task
            if position == math.inf or handler is None or handler is asyncio.current_task():
                return
        turn: asyncio.Future[None] = asyncio.Future()
        heapq.heappush(self._queue, (position, next(self._arrivals), turn))
        self._rouse()
        await turn

    async def give_way(self) -> None:
        """Let the calls that were started with this one be given their stored results first."""
        if self._attempt.handler_task not in (None, asyncio.current_task()):
            await asyncio.sleep(0)
        while any(position < math.inf for position, _, _ in self._queue[:1]):
            await self.take()

    async def park(self, parked: Parked) -> Record:
        """Gives the record once its wait is over, unless the job suspends first."""
        if self._is_closed:
            raise asyncio.CancelledError
        self._parkings += 1
        self._rouse()
        return await self._waits.until_over(parked)

    def close(self) -> None:
        """The handler has ended, so nothing may wait any more."""
        self._is_closed = True
        self._waits.cancel_all()
        self._changed.set()

    def _rouse(self) -> None:
        self._changed.set()
        self._conductor = self._conductor or asyncio.create_task(self._conduct())

    async def _conduct(self) -> None:
        looked_at, looked_for, busy_at = 0.0, 0, time.monotonic()
        try:
            while await self._settled():
                if self._queue:
                    if not (turn := heapq.heappop(self._queue)[2]).done():
                        turn.set_result(None)
                    busy_at = time.monotonic()
                elif looked_for != self._parkings or time.monotonic() - looked_at > _POLL:
                    parkings = self._parkings
                    looked_for = 0 if await self._look() else parkings
                    looked_at = time.monotonic()
                elif self._calls > len(self._waits):
                    await self._change(_POLL)
                    busy_at = time.monotonic()
                elif self._may_suspend() or time.monotonic() - busy_at > PATIENCE:
                    self._waits.suspend()
                else:
                    await self._change(_GLANCE)
        finally:
            self._conductor = None

    async def _settled(self) -> bool:
        """Let the handler react to what it was last given. Gives whether any call is left."""
        for _ in range(_TICKS):
            await asyncio.sleep(0)
        self._changed.clear()
        return bool(self._queue or self._waits) and not self._attempt.phase.is_over

    async def _look(self) -> bool:
        try:
            return await self._waits.end_one()
        except WriteLockHeld as error:
            self._waits.fail_all(error)
        except DatabaseUnavailable:
            await asyncio.sleep(_POLL)
        except Exception as error:
            self._waits.fail_all(error)
        return True

    def _may_suspend(self) -> bool:
        handler = self._attempt.handler_task
        return handler is None or self._waits.end_by_themselves or is_stalled(handler, self._waits)

    async def _change(self, timeout: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await self._changed.wait()
