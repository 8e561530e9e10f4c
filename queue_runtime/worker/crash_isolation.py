"""Running the suspects of repeated crashes apart, so that the next crash shows whose it is."""

import asyncio
import time
from collections.abc import Callable, Mapping

from queue_runtime.client.events import logger
from queue_runtime.client.loops import Loop
from queue_runtime.model.crashes import is_solitary, isolation_seconds
from queue_runtime.model.row import Row
from queue_runtime.operations.workers import crashes
from queue_runtime.storage.store import Store
from queue_runtime.worker.claimer import Claimer
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.shared_resources import SharedResources
from queue_runtime.worker.slots import Slots


class CrashIsolation:
    """Its loop is woken by a poll that has seen a suspect."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        slots: Slots,
        claimers: Mapping[str, Claimer],
        resources: SharedResources,
    ) -> None:
        self.loop = Loop("running the suspects of crashes", self._step)
        self._settings = settings
        self._store = store
        self._slots = slots
        self._claimers = claimers
        self._resources = resources

    async def _step(self) -> float | None:
        suspect = await self._next()
        if suspect is None or not await self._is_ours(suspect):
            return None
        async with self._resources.isolation:
            try:
                return 0 if await self._isolate(suspect) else None
            finally:
                for claimer in self._resources.claimers:
                    claimer.resume()

    async def _next(self) -> Row | None:
        settings = self._settings
        return await self._store.read(
            crashes.first_to_isolate(settings.queues, settings.definitions)
        )

    async def _is_ours(self, suspect: Row) -> bool:
        """Any worker that has room for it may take it. Only one stops claiming to make room."""
        if self._has_room(suspect):
            return True
        return await self._store.read(crashes.least_busy(suspect)) == self._settings.id

    def _has_room(self, suspect: Row) -> bool:
        if is_solitary(suspect):
            return self._resources.is_idle
        return self._slots.has_room(suspect.queue)

    async def _isolate(self, suspect: Row) -> bool:
        """Gives whether to go on to the next."""
        claimer, alone = self._claimers[suspect.queue], is_solitary(suspect)
        length = isolation_seconds(suspect, self._settings.lease)
        for each in self._resources.claimers if alone else [claimer]:
            each.suspend()
        # Long jobs are not waited out: a crash beside them is excused, and earns a longer wait.
        patience = time.monotonic() + length
        while not self._has_room(suspect) and (left := patience - time.monotonic()) > 0:
            await _until(lambda: self._has_room(suspect), min(left, self._settings.poll_interval))
            if (still := await self._next()) is None or still.id != suspect.id:
                return True
        if (claimed := await claimer.claim_suspect(suspect)) is None:
            return False
        logger.warning(
            "job %d (%r) was running in %d crashes in a row, so it runs %s",
            claimed.id,
            claimed.kind,
            claimed.crashes,
            "alone" if alone else "apart from the other suspects",
        )
        if not alone:
            claimer.resume()
        await _until(lambda: (claimed.id, claimed.token) not in self._slots.claims, length)
        return True


async def _until(done: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not done() and time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
