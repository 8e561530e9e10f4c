"""Running the suspects of repeated crashes apart, so that the next crash shows whose it is."""

import asyncio
import time
from collections.abc import Callable, Mapping

from queue_runtime.client.log import logger
from queue_runtime.client.loops import Loop
from queue_runtime.model import crashes
from queue_runtime.model.row import Row
from queue_runtime.operations.lifecycle import suspects
from queue_runtime.storage.store import Store
from queue_runtime.worker.fetcher import Fetcher
from queue_runtime.worker.fleet.commons import Commons
from queue_runtime.worker.in_flight import InFlight
from queue_runtime.worker.settings import Settings


class Trials:
    """Its loop is woken by a poll that has seen a suspect."""

    def __init__(
        self,
        settings: Settings,
        store: Store,
        in_flight: InFlight,
        fetchers: Mapping[str, Fetcher],
        commons: Commons,
    ) -> None:
        self.loop = Loop("running the suspects of crashes", self._step)
        self._settings = settings
        self._store = store
        self._in_flight = in_flight
        self._fetchers = fetchers
        self._commons = commons

    async def _step(self) -> float | None:
        suspect = await self._next()
        if suspect is None or not await self._is_ours(suspect):
            return None
        async with self._commons.trial:
            try:
                return 0 if await self._try(suspect) else None
            finally:
                for fetcher in self._commons.fetchers:
                    fetcher.resume()

    async def _next(self) -> Row | None:
        settings = self._settings
        return await self._store.read(suspects.first(settings.queues, settings.definitions))

    async def _is_ours(self, suspect: Row) -> bool:
        """Any worker that has room for it may take it. Only one stops claiming to make room."""
        if self._has_room(suspect):
            return True
        return await self._store.read(suspects.least_busy(suspect)) == self._settings.id

    def _has_room(self, suspect: Row) -> bool:
        if crashes.is_solitary(suspect):
            return self._commons.is_idle
        return self._fetchers[suspect.queue].has_room

    async def _try(self, suspect: Row) -> bool:
        """Gives whether to go on to the next."""
        fetcher, alone = self._fetchers[suspect.queue], crashes.is_solitary(suspect)
        length = crashes.trial(suspect, self._settings.lease)
        for held in self._commons.fetchers if alone else [fetcher]:
            held.suspend()
        # Long jobs are not waited out: a crash beside them is excused, and earns a longer wait.
        patience = time.monotonic() + length
        while not self._has_room(suspect) and (left := patience - time.monotonic()) > 0:
            await _until(lambda: self._has_room(suspect), min(left, self._settings.poll_interval))
            if (still := await self._next()) is None or still.id != suspect.id:
                return True
        if (claimed := await fetcher.start_suspect(suspect)) is None:
            return False
        logger.warning(
            "job %d (%r) was running in %d crashes in a row, so it runs %s",
            claimed.id,
            claimed.kind,
            claimed.crashes,
            "alone" if alone else "apart from the other suspects",
        )
        if not alone:
            fetcher.resume()
        await _until(lambda: (claimed.id, claimed.token) not in self._in_flight.claims, length)
        return True


async def _until(done: Callable[[], bool], seconds: float) -> None:
    deadline, pause = time.monotonic() + seconds, 0.001
    while not done() and time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
