"""Backing off when idle, so that a process can serve many runtimes that have nothing to do."""

import random
import time
from collections.abc import Sequence

from queue_runtime.client.loops import Listener, Loop
from queue_runtime.operations.maintenance import poll
from queue_runtime.storage.store import Store
from queue_runtime.values import SECOND
from queue_runtime.worker.lease import Lease
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.slots import Slots

QUIET_POLLS = 3
"""A back-off starts when nothing was claimed for this long, and ends this early for a timer."""
MOST_POLLS = 30
"""The longest between two looks at an idle database."""
CHORE_POLLS = 600
"""A back-off ends after about this long, so that pruning and the other chores are done."""


class IdleBackoff:
    """Meanwhile the timers of a worker's loops are paused, and one query stands in for them all.

    It runs whenever a notification arrives, and else more seldom the more runtimes there are.
    """

    def __init__(
        self,
        settings: Settings,
        store: Store,
        listener: Listener,
        slots: Slots,
        lease: Lease,
        loops: Sequence[Loop],
        runtimes: int,
    ) -> None:
        self.loop = Loop("watching for work", self._step)
        self._settings = settings
        self._store = store
        self._listener = listener
        self._slots = slots
        self._lease = lease
        self._loops = loops
        self._interval = min(runtimes, MOST_POLLS) * settings.poll_interval
        self._claims_seen = -1
        self._until: float | None = None

    def notice(self) -> None:
        if self._until is not None:
            self.loop.wake()

    async def _step(self) -> float:
        quiet = QUIET_POLLS * self._settings.poll_interval
        try:
            left = await self._time_until_needed() - quiet
        except Exception:
            self._end()
            raise
        if left <= 0:
            self._end()
            return quiet
        self._begin()
        listening = self._listener.listening.is_set()
        return min(left, self._interval if listening else self._settings.poll_interval)

    async def _time_until_needed(self) -> float:
        slots = self._slots
        claims, self._claims_seen = self._claims_seen, slots.claims_started
        if self._until is None and claims != self._claims_seen:
            return 0
        wait = await self._store.read(poll.until_needed(self._settings.served))
        if slots.attempts:
            return 0
        waits = [CHORE_POLLS * self._settings.poll_interval]
        if wait is not None:
            waits.append(wait / SECOND)
        if self._until is not None:
            waits.append(self._until - time.monotonic())
        return min(waits)

    def _begin(self) -> None:
        if self._until is None:
            length = CHORE_POLLS * self._settings.poll_interval
            self._until = time.monotonic() + length * random.uniform(0.5, 1)
            self._lease.stretch(self._interval)
            for loop in self._loops:
                loop.pause(min(self._settings.poll_interval, self._settings.renew_interval) / 2)
            self.loop.wake()  # a notification that came during the query was not noticed

    def _end(self) -> None:
        if self._until is not None:
            self._until = None
            self._lease.stretch(0)
            for loop in self._loops:
                loop.resume()
