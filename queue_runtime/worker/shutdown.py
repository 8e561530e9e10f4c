"""Stopping a worker, against one deadline."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Sequence
from functools import partial

import anyio

from queue_runtime.client.events import logger
from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.errors import DatabaseError
from queue_runtime.event_loop import start_task
from queue_runtime.operations.workers import leader
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage.store import Store
from queue_runtime.worker.attempt.attempt import Stop
from queue_runtime.worker.attempt.executor import ErrorHooks
from queue_runtime.worker.leadership import Leadership
from queue_runtime.worker.lease import Lease
from queue_runtime.worker.reporter import Reporter
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.slots import Slots

UNWIND = 0.5
"""After the grace, cancelled handlers get this long for their `finally` blocks."""
OVERTIME = 1.0
"""After the grace, everything is over in this long."""
_LAST_CHORE = 3.0
"""Within the grace, maintenance that is under way is waited for this long."""


class Shutdown:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        slots: Slots,
        hooks: ErrorHooks,
        reporter: Reporter,
        lease: Lease,
        leadership: Leadership,
    ) -> None:
        self.requested = asyncio.Event()
        self._settings = settings
        self._store = store
        self._slots = slots
        self._hooks = hooks
        self._reporter = reporter
        self._lease = lease
        self._leadership = leadership
        self._grace_ends = math.inf

    def request(self, grace: float) -> None:
        self._grace_ends = min(self._grace_ends, time.monotonic() + grace)
        self.requested.set()

    async def run(self, chores: Sequence[Loop]) -> None:
        """The worker's other loops must go on: they keep the lease and store the outcomes."""
        slots, worker = self._slots, self._settings.id
        self._lease.announce_stop()
        self._leadership.withdraw()
        await self._until(lambda: not (slots.running or self._hooks.under_way), 0)
        for attempt in slots.running:
            attempt.stop(Stop.SHUTDOWN)
        await self._until(lambda: not slots.running, UNWIND)
        self._hooks.close()
        slots.abandon()
        await self._finish(chores)
        await self._until(lambda: slots.is_idle and self._leadership.has_withdrawn, OVERTIME)
        signing_off = start_task(self._sign_off())
        await self._until(signing_off.done, OVERTIME)
        if signing_off.cancel() or not slots.is_idle:
            logger.warning("worker %s stopped in haste: what it holds is left to its lease", worker)
        logger.info("worker %s has stopped", worker)

    async def _finish(self, chores: Sequence[Loop]) -> None:
        """One that was cut off just after its commit would not report the jobs that it ended."""
        for loop in chores:
            loop.finish()
        enough = time.monotonic() + _LAST_CHORE
        await self._until(
            lambda: time.monotonic() > enough or not any(loop.is_working for loop in chores), UNWIND
        )

    async def after_failed_start(self) -> None:
        """A start that was cut short must not leave a leader that never leads."""
        worker = self._settings.id
        with anyio.move_on_after(OVERTIME, shield=True), contextlib.suppress(DatabaseError):
            await self._store.write(partial(leader.resign, worker), Access.ONE_WRITE)
            retire = partial(workers.retire, worker, self._lease.profile, 0)
            await self._store.write(retire, Access.ONE_WRITE)

    async def _sign_off(self) -> None:
        settings, slots = self._settings, self._slots
        try:
            if slots.is_idle:  # whatever is still ours was claimed without a reply
                slots.release(await self._store.read(workers.held_by(settings.id)))
                await self._until(lambda: slots.is_idle, OVERTIME)
            retire = partial(
                workers.retire, settings.id, self._lease.profile, settings.lease_micros
            )
            await self._store.write(retire, Access.ONE_WRITE)
            await self._reporter.store_tallies()
        except DatabaseError as error:
            logger.warning("worker %s could not sign off: %s", settings.id, error)

    async def _until(self, done: Callable[[], bool], overtime: float) -> None:
        """The deadline is read each time, since a second request may bring it forward."""
        while not done() and time.monotonic() < self._grace_ends + overtime:
            await asyncio.sleep(0.002)
