"""Keeping a worker's lease, and knowing when it has lapsed."""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from queue_runtime.client.events import logger
from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage.store import Store
from queue_runtime.values import SECOND
from queue_runtime.worker.attempt.attempt import Stop
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.slots import Slots
from queue_runtime.worker.stuck import Stuck

_SLOW_RENEWAL = 0.1
_MARGIN = 0.9
"""The lease is trusted for this part of its length, so that handlers stop before a rescue."""


class Lease:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        slots: Slots,
        stuck: Stuck,
        on_regained: Callable[[], None],
    ) -> None:
        self.loop = Loop("renewing the lease", self._step, min(settings.renew_interval / 2, 1))
        self._settings = settings
        self._store = store
        self._slots = slots
        self._stuck = stuck
        self._on_regained = on_regained
        self._renewed_at = self._valid_until = -math.inf
        self._idle_delay = 0.0
        self._failed = False
        self._is_stopping = False
        self._timer: asyncio.TimerHandle | None = None
        self._outages: deque[tuple[float, float]] = deque(maxlen=100)

    @property
    def is_valid(self) -> bool:
        return time.monotonic() < self._valid_until

    @property
    def profile(self) -> workers.Profile:
        return replace(
            self._settings.profile,
            stuck=self._stuck.job_ids,
            idle_delay=self._idle_delay,
            is_stopping=self._is_stopping,
            past_timeout=self._slots.past_timeout if self._is_stopping else [],
        )

    def announce_stop(self) -> None:
        """So that its jobs use no attempt, even if it is killed before it has signed off."""
        self._is_stopping = True
        self.loop.wake()

    def stretch(self, idle_delay: float) -> None:
        """An idle worker renews this much less often, for a lease that is longer to match."""
        self._idle_delay = idle_delay
        self.loop.wake()

    def has_had_time(self, lease: float) -> bool:
        """Whether a live worker with this lease would have renewed it by now.

        After an outage every lease looks expired. Starting up counts as one, of unknown length.
        """
        now = time.monotonic()
        return not any(length >= lease / 2 > now - ended for ended, length in self._outages)

    async def _step(self) -> float:
        await self.renew()
        return self._settings.renew_interval + self._idle_delay

    async def renew(self, store: Store | None = None) -> None:
        settings = self._settings
        names = [plan.name for plan in settings.plans]
        length = settings.lease + 2 * self._idle_delay
        work = partial(workers.renew, settings.id, self.profile, names, round(length * SECOND))
        started = time.monotonic()
        until = started + length * _MARGIN
        self._valid_until = min(self._valid_until, until)  # the write may shorten it, unanswered
        try:
            await (store or self._store).write(work, Access.ONE_WRITE)
        except Exception:
            self._failed = True
            raise
        now, was_valid = time.monotonic(), self.is_valid
        if self._failed or not was_valid or now - started > _SLOW_RENEWAL:
            self._outages.append((now, now - self._renewed_at))
        self._failed = False
        if started >= self._renewed_at:
            self._renewed_at, self._valid_until = started, until
        self.close()
        self._timer = asyncio.get_running_loop().call_later(self._valid_until - now, self._lapsed)
        if not was_valid:
            self._on_regained()

    def _lapsed(self) -> None:
        """Another worker may now be given the same group or slot, whatever we can reach."""
        for attempt in list(self._slots.running):
            if attempt.is_exclusive:
                logger.warning("the lease has lapsed, so job %d is stopped", attempt.rows[0].id)
                attempt.stop(Stop.LOST)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
