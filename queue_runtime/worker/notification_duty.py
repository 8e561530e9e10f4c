"""Answering notifications in shifts, so that one enqueue does not send a fleet to claim."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Protocol

from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.operations.jobs import claim
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage.store import Store
from queue_runtime.worker.settings import Settings

SMALL_FLEET = 4
"""Up to this many workers all answer everything."""
ON_DUTY = 2
"""With two, a shift has no gap even if one has died, or their clocks differ by a little."""
SHIFT = 0.05
_ROSTER_POLLS = 5
_TIME_TO_CLAIM = 0.02


class _Claimer(Protocol):
    @property
    def is_behind(self) -> bool: ...

    def poke(self) -> None: ...


class NotificationDuty:
    """Workers with the same queues and tasks find their shifts from the clock and their order.

    One that is on duty and cannot take what waits calls all of the others. Nothing depends on
    the shifts being right, since every worker also polls.
    """

    def __init__(self, settings: Settings, store: Store, claimers: Mapping[str, _Claimer]) -> None:
        self.counting = Loop("counting its peers", self._count)
        self.calling = Loop("calling its peers", self._call)
        self._settings = settings
        self._store = store
        self._claimers = claimers
        self._place, self._size = 0, 1
        self._answered: set[str] = set()

    def on_duty(self, answer: Callable[[], None]) -> None:
        shift = int(time.time() / SHIFT)
        if self._size <= SMALL_FLEET or (shift - self._place) % self._size < ON_DUTY:
            answer()

    def heard_of_work(self, queue: str) -> None:
        self.on_duty(partial(self._answer, queue))

    def _answer(self, queue: str) -> None:
        self._claimers[queue].poke()
        if self._size > SMALL_FLEET:
            self._answered.add(queue)
            self.calling.wake()

    async def _count(self) -> float:
        settings = self._settings
        self._place, self._size = await self._store.read(
            workers.place_among_peers(settings.id, settings.role)
        )
        return _ROSTER_POLLS * settings.poll_interval

    async def _call(self) -> None:
        answered, self._answered = self._answered, set()
        if answered:
            await asyncio.sleep(_TIME_TO_CLAIM)
        for queue in answered:
            if self._claimers[queue].is_behind and await self._has_work(queue):
                await self._store.write(partial(workers.call_peers, queue), Access.ONE_WRITE)

    async def _has_work(self, queue: str) -> bool:
        return bool(
            await self._store.read(claim.available_kinds(queue, self._settings.definitions))
        )
