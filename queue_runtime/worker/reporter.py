"""Storing what a worker reports besides outcomes: its jobs' progress, and each queue's tallies."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial

from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs import complete
from queue_runtime.operations.workers import activity
from queue_runtime.operations.workers.activity import Tally
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import BatchedOperation, Writer
from queue_runtime.worker.attempt.attempt import Attempt

NOTES_INTERVAL = 0.1
TALLY_INTERVAL = 2.0

_NOTES = BatchedOperation(complete.store_notes, complete.access_for_notes)


class Reporter:
    def __init__(
        self, store: Store, writer: Writer, running: Callable[[], Iterable[Attempt]]
    ) -> None:
        self.loop = Loop("storing progress", self._step)
        self._store = store
        self._writer = writer
        self._running = running
        self._tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self._tallied_at = time.monotonic()

    def count_started(self, queue: str, jobs: Collection[Row]) -> None:
        tally = self._tallies[queue]
        tally.started += len(jobs)
        tally.waited += sum([(row.attempted_at or 0) - row.due for row in jobs])

    def count_completed(self, queue: str) -> None:
        self._tallies[queue].completed += 1

    def count_failed(self, queue: str) -> None:
        self._tallies[queue].failed += 1

    async def store_notes(self, *attempts: Attempt) -> None:
        """A job that another transaction has locked is not waited for: that may be the handler."""
        noted = {a: new for a in attempts if (new := a.unstored_notes) and not a.phase.is_over}
        if noted:
            report = {row.id: (row.token, new) for a, new in noted.items() for row in a.rows}
            written = await self._writer.submit(_NOTES, report)
            for attempt, new in noted.items():
                if written.issuperset([row.id for row in attempt.rows]):
                    attempt.stored_notes = new

    async def store_tallies(self) -> None:
        """These are only statistics: a write that fails is not repeated."""
        self._tallied_at = time.monotonic()
        tallies, self._tallies = self._tallies, defaultdict(Tally)
        if tallies:
            await self._store.write(partial(activity.record, tallies), Access.ONE_WRITE)

    async def _step(self) -> float:
        if time.monotonic() - self._tallied_at >= TALLY_INTERVAL:
            await self.store_tallies()
        if noted := [attempt for attempt in self._running() if attempt.unstored_notes]:
            await self.store_notes(*noted)
            await asyncio.sleep(NOTES_INTERVAL)
            return 0
        return TALLY_INTERVAL
