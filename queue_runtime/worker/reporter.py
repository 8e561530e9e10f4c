"""Storing what is worth seeing but not worth a write of its own: progress, metadata and counts."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Collection
from functools import partial

from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.operations.lifecycle import notes
from queue_runtime.operations.maintenance import activity
from queue_runtime.operations.maintenance.activity import Tally
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import Joint, Writer
from queue_runtime.worker.execution.attempt import Attempt

NOTES_INTERVAL = 0.1
TALLY_INTERVAL = 2.0

_NOTES = Joint(notes.store, notes.access_for)


class Reporter:
    def __init__(self, store: Store, writer: Writer, attempts: Collection[Attempt]) -> None:
        self.tallies: defaultdict[str, Tally] = defaultdict(Tally)
        self.loop = Loop("storing progress", self._step)
        self._store = store
        self._writer = writer
        self._attempts = attempts
        self._tallied_at = time.monotonic()

    async def store_notes(self, *attempts: Attempt) -> None:
        """A job that another transaction has locked is not waited for: that may be the handler."""
        noted = {a: new for a in attempts if (new := a.unstored_notes) and not a.phase.is_over}
        if noted:
            report = {row.id: (row.token, new) for a, new in noted.items() for row in a.rows}
            written = await self._writer.submit(_NOTES, report)
            for attempt, new in noted.items():
                if written.issuperset([row.id for row in attempt.rows]):
                    attempt.stored_notes = new

    async def _step(self) -> float:
        if time.monotonic() - self._tallied_at >= TALLY_INTERVAL:
            await self.store_tallies()
        if noted := [a for a in self._attempts if a.unstored_notes and not a.phase.is_over]:
            await self.store_notes(*noted)
            await asyncio.sleep(NOTES_INTERVAL)
            return 0
        return TALLY_INTERVAL

    async def store_tallies(self) -> None:
        """These are only statistics: a write that fails is not repeated."""
        self._tallied_at = time.monotonic()
        tallies, self.tallies = self.tallies, defaultdict(Tally)
        if tallies:
            await self._store.write(partial(activity.record, tallies), Access.ONE_WRITE)
