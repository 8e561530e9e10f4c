"""Writing what attempts report: outcomes, which wait in memory until stored, and progress."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from queue_runtime.client.events import Events, EventType, logger
from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.errors import Contended
from queue_runtime.model import transitions
from queue_runtime.model.outcomes import Failed, Released, Settlement, Snoozed, Succeeded, Suspended
from queue_runtime.model.row import Failure, Row, State
from queue_runtime.operations.jobs import complete
from queue_runtime.operations.workers import activity
from queue_runtime.operations.workers.activity import Tally
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import Operation
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import OUTAGES, BatchedOperation, Write, Writer, WriteSource
from queue_runtime.values import SECOND, storable
from queue_runtime.worker.attempt.attempt import Attempt

NOTES_INTERVAL = 0.1
TALLY_INTERVAL = 2.0

_NOTES = BatchedOperation(complete.store_notes, complete.access_for_notes)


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


MAX_HELD_UP = 100
"""With this many outcomes that could not be written, claiming pauses."""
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


class PendingOutcome(Settlement, eq=False, gc=False):
    """`duration` is the seconds that the handler ran."""

    duration: float = 0.0
    completed_itself: bool = False
    is_plain: bool = True
    """False once the shortcut for plain successes has passed it over."""
    refusals: int = 0


class _Written(NamedTuple):
    """`settled` is None if only the shortcut was tried. `own` jobs completed themselves."""

    completed: set[tuple[int, int]]
    settled: complete.Stored | None
    own: dict[int, Row]


class Completer(WriteSource):
    """Outcomes join the writer's next commit. Its loop retries those that a commit has failed."""

    def __init__(
        self,
        worker: str,
        store: Store,
        writer: Writer,
        events: Events,
        reporter: Reporter,
        on_catching_up: Callable[[], None],
    ) -> None:
        self.loop = Loop("storing outcomes", self._retry)
        self.unwritten: set[PendingOutcome] = set()
        self._worker = worker
        self._store = store
        self._writer = writer
        self._events = events
        self._reporter = reporter
        self._on_catching_up = on_catching_up
        self._waiting: list[PendingOutcome] = []
        self._held_up: set[PendingOutcome] = set()
        self._failed: deque[list[PendingOutcome]] = deque()
        self._announced_at = 0.0

    @property
    def is_behind(self) -> bool:
        """A claim commits with every other outcome, so only these can pile up."""
        return len(self._held_up) >= MAX_HELD_UP

    def add(self, *outcomes: PendingOutcome) -> None:
        if outcomes and not self._waiting:
            self._writer.wake(self)
        self._waiting += outcomes
        self.unwritten.update(outcomes)

    def take(self) -> Write | None:
        batch, self._waiting = self._waiting, []
        return self._write_of(batch) if batch else None

    def _write_of(self, batch: list[PendingOutcome]) -> Write:
        plain = [item for item in batch if item.is_plain and complete.is_plain(item)]
        access = (
            complete.access_for_successes(plain) if len(plain) == len(batch) else Access.TRANSACTION
        )
        work = partial(_write, batch, plain, access, self._announcement())
        return Write(work, access, partial(self._written, batch), partial(self._set_aside, batch))

    def _set_aside(self, batch: list[PendingOutcome], _: Exception) -> None:
        self._held_up.update(batch)
        self._failed.append(batch)
        self.loop.wake()

    async def _retry(self) -> float | None:
        """By halves, so that one outcome that is refused or must wait holds back no other."""
        pause = RETRY_INTERVAL
        for _ in range(len(self._failed)):
            write = self._write_of(batch := self._failed.popleft())
            try:
                (written,) = await self._store.write_together([[write.work]], write.access)
            except Exception as error:
                middle = len(batch) // 2
                self._failed += [half for half in (batch[:middle], batch[middle:]) if half]
                if isinstance(error, OUTAGES):
                    raise
                if middle:
                    pause = 0
                elif not isinstance(error, Contended):
                    _refused(batch[0], error)
            else:
                write.done(written)
        return pause if self._failed else None

    def _written(self, batch: list[PendingOutcome], written: _Written) -> None:
        left = self._note_completed(batch, written.completed)
        if written.settled is None:
            for item in left:
                item.is_plain = False
            self.add(*left)
        elif left := [item for item in left if not self._note_settled(item, written)]:
            self._held_up.update(left)
            asyncio.get_running_loop().call_later(RETRY_INTERVAL, self.add, *left)
        done = set(batch).difference(left) if left else batch
        self.unwritten.difference_update(done)
        self._store.notifier.publish([Topic.FINISHED])
        if self._held_up:
            self._held_up.difference_update(done)
            self._on_catching_up()

    def _note_completed(
        self, batch: list[PendingOutcome], completed: set[tuple[int, int]]
    ) -> list[PendingOutcome]:
        """Gives the others."""
        tallies, listening = self._reporter.tallies, self._events.listeners
        left = []
        for item in batch:
            row = item.row
            if (row.id, row.token) not in completed:
                left.append(item)
            elif listening:
                ended = (row.attempted_at or 0) + round(item.duration * SECOND)
                noted = transitions.noted(row, item.notes)
                self._note(item, transitions.after_outcome(noted, item.outcome, ended))
            else:
                tallies[row.queue].completed += 1
        return left

    def _note_settled(self, item: PendingOutcome, written: _Written) -> bool:
        """False if its row was locked."""
        assert written.settled
        row = item.row
        stored = written.settled.stored.get(row.id) or written.own.get(row.id)
        if stored and stored.token == row.token:
            self._note(item, stored)
        elif row.id in written.settled.busy:
            return False
        else:
            logger.warning(
                "the outcome of job %d (%r) was dropped: this worker no longer holds it",
                row.id,
                row.kind,
            )
        return True

    def _note(self, item: PendingOutcome, stored: Row) -> None:
        event = _EVENTS[stored.state if stored.is_final else type(item.outcome)]
        tally = self._reporter.tallies[stored.queue]
        tally.completed += event is EventType.JOB_COMPLETED
        tally.failed += event in (EventType.JOB_FAILED, EventType.JOB_DISCARDED)
        if self._events.listeners:
            row = replace(stored, args=item.row.args)
            self._events.emit(event, row, worker=self._worker, duration=item.duration)

    def _announcement(self) -> list[str]:
        if time.monotonic() - self._announced_at < ANNOUNCE_INTERVAL:
            return []
        self._announced_at = time.monotonic()
        return [Topic.FINISHED]


def _write(
    batch: list[PendingOutcome],
    plain: list[PendingOutcome],
    access: Access,
    announce: Collection[str],
) -> Operation[_Written]:
    completed = yield from complete.store_successes(plain, announce)
    if access is Access.ONE_WRITE or len(completed) == len(batch):
        return _Written(completed, None, {})
    rest = [item for item in batch if (item.row.id, item.row.token) not in completed]
    settled = yield from complete.store_outcomes(rest, () if plain else announce)
    own = {
        row.id: transitions.after_outcome(
            row, Succeeded(), row.attempted_at or 0
        )  # if it is deleted
        for row in (item.row for item in rest if item.completed_itself)
        if row.id not in settled.stored and row.id not in settled.busy
    }
    if own:
        own |= {row.id: row for row in (yield from rows.fetch(own, args=False))}
    own = {id: row for id, row in own.items() if row.state == State.COMPLETED}
    return _Written(completed, settled, own)


def _refused(item: PendingOutcome, error: Exception) -> None:
    item.refusals += 1
    if item.refusals == 1:
        logger.error("the outcome of job %d was refused: %r", item.row.id, error)
    elif item.refusals == MAX_REFUSALS:
        failure = Failure(storable(f"its outcome could not be stored: {error}", 2000))
        item.outcome, item.notes = Failed(failure, SECOND), None
