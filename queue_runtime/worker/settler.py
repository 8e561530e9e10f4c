"""Writing outcomes. Whatever gathers during one write goes in the next: no timer, no delay."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.client.events import Events, EventType
from queue_runtime.client.log import logger
from queue_runtime.client.loops import Loop
from queue_runtime.errors import DatabaseUnavailable
from queue_runtime.model import transitions
from queue_runtime.model.outcomes import (
    Failed,
    Released,
    Settlement,
    Snoozed,
    Succeeded,
    Suspended,
)
from queue_runtime.model.row import Failure, Row, State
from queue_runtime.model.values import SECOND, storable
from queue_runtime.operations.lifecycle import settle
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.store import Store
from queue_runtime.worker.reporter import Reporter

MAX_WAITING = 500
"""With this many attempts unwritten, claiming pauses."""
ANNOUNCE_INTERVAL = 0.05
"""Other processes hear of finished jobs at most this often; their waiters poll in between."""
RETRY_INTERVAL = 0.1
"""How soon an outcome is tried again when its row was locked."""
MAX_REFUSALS = 50
"""An outcome that the database refuses this often is given up for a failed attempt."""

_EVENTS: dict[object, EventType] = {
    State.COMPLETED: EventType.JOB_COMPLETED,
    State.CANCELLED: EventType.JOB_CANCELLED,
    State.DISCARDED: EventType.JOB_DISCARDED,
    Failed: EventType.JOB_FAILED,
    Snoozed: EventType.JOB_SNOOZED,
    Released: EventType.JOB_RELEASED,
    Suspended: EventType.JOB_SUSPENDED,
}


class Ended(Struct, eq=False):
    """An attempt whose outcomes wait to be written. `settlements` has those that are left."""

    settlements: list[Settlement]
    duration: float = 0.0
    completed_itself: bool = False
    slot: str | None = None
    """The queue whose slot it keeps until then, if any."""
    refusals: int = 0


class Settler:
    def __init__(
        self,
        worker: str,
        store: Store,
        events: Events,
        reporter: Reporter,
        on_settled: Callable[[Sequence[Ended]], None],
    ) -> None:
        self.loop = Loop("storing outcomes", self._step)
        self._worker = worker
        self._store = store
        self._events = events
        self._reporter = reporter
        self._on_settled = on_settled
        self._waiting: list[Ended] = []
        self._announced_at = 0.0

    @property
    def is_behind(self) -> bool:
        return len(self._waiting) >= MAX_WAITING

    def add(self, attempt: Ended) -> None:
        if not self._waiting:
            self.loop.wake()
        self._waiting.append(attempt)

    async def _step(self) -> float | None:
        if not self._waiting:
            return None
        # After a failure, start again with one, in case the batch itself was too much.
        batch = self._waiting[: 1 if self.loop.fault else MAX_WAITING]
        try:
            await self._write(batch)
        except DatabaseUnavailable:
            self._waiting.append(self._waiting.pop(0))
            raise
        except Exception:
            await self._write_each(batch)
        del self._waiting[: len(batch)]
        self._store.notifier.publish([Topic.FINISHED])
        self._on_settled([attempt for attempt in batch if not attempt.settlements])
        for attempt in batch:
            if attempt.settlements:
                asyncio.get_running_loop().call_later(RETRY_INTERVAL, self.add, attempt)
        return 0 if self._waiting else None

    async def _write_each(self, batch: list[Ended]) -> None:
        """One outcome that the database refuses must not hold back the others."""
        for attempt in batch:
            try:
                await self._write([attempt])
            except DatabaseUnavailable:
                raise
            except Exception as error:
                attempt.refusals += 1
                if attempt.refusals == 1:
                    logger.error(
                        "the outcome of job %d was refused: %r",
                        attempt.settlements[0].row.id,
                        error,
                    )
                elif attempt.refusals == MAX_REFUSALS:
                    failure = Failure(storable(f"its outcome could not be stored: {error}", 2000))
                    attempt.settlements = [
                        Settlement(s.row, Failed(failure, SECOND), s.keep)
                        for s in attempt.settlements
                    ]

    async def _write(self, batch: list[Ended]) -> None:
        """Leaves in each attempt's `settlements` those that must be tried again."""
        all_of_them = [settlement for attempt in batch for settlement in attempt.settlements]
        if plain := list(filter(settle.is_plain_success, all_of_them)):
            work = partial(settle.complete, plain, self._announcement())
            completed = await self._store.write(work, settle.access_for(plain))
            batch = self._note_completed(batch, completed)
        if others := [settlement for attempt in batch for settlement in attempt.settlements]:
            stored, busy = await self._store.write(
                partial(settle.settle, others, self._announcement())
            )
            for attempt in batch:
                for settlement in attempt.settlements:
                    row = settlement.row
                    if row.id in stored and stored[row.id].token == row.token:
                        self._note(attempt, settlement, stored[row.id])
                    elif row.id not in busy:
                        await self._note_refused(attempt, settlement)
                attempt.settlements = [s for s in attempt.settlements if s.row.id in busy]

    def _note_completed(self, batch: list[Ended], completed: set[tuple[int, int]]) -> list[Ended]:
        """Gives the attempts that still have something to write."""
        tallies, listening = self._reporter.tallies, self._events.listeners
        for attempt in batch:
            left = []
            for settlement in attempt.settlements:
                row = settlement.row
                if (row.id, row.token) not in completed:
                    left.append(settlement)
                elif listening:
                    ended = (row.attempted_at or 0) + round(attempt.duration * SECOND)
                    self._note(
                        attempt, settlement, transitions.settled(row, settlement.outcome, ended)
                    )
                else:
                    tallies[row.queue].completed += 1
            attempt.settlements = left
        return [attempt for attempt in batch if attempt.settlements]

    def _note(self, attempt: Ended, settlement: Settlement, stored: Row) -> None:
        event = _EVENTS[stored.state if stored.is_final else type(settlement.outcome)]
        tally = self._reporter.tallies[stored.queue]
        tally.completed += event is EventType.JOB_COMPLETED
        tally.failed += event in (EventType.JOB_FAILED, EventType.JOB_DISCARDED)
        if self._events.listeners:
            row = replace(stored, args=settlement.row.args)
            self._events.emit(event, row, worker=self._worker, duration=attempt.duration)

    async def _note_refused(self, attempt: Ended, settlement: Settlement) -> None:
        row = settlement.row
        if attempt.completed_itself:
            found = await self._store.read(rows.fetch([row.id], args=False))
            now = (
                found[0] if found else transitions.settled(row, Succeeded(), row.attempted_at or 0)
            )
            if (now.token, now.state) == (row.token, State.COMPLETED):
                self._note(attempt, settlement, now)
                return
        logger.warning(
            "the outcome of job %d (%r) was dropped: this worker no longer holds it",
            row.id,
            row.kind,
        )

    def _announcement(self) -> list[str]:
        if time.monotonic() - self._announced_at < ANNOUNCE_INTERVAL:
            return []
        self._announced_at = time.monotonic()
        return [Topic.FINISHED]
