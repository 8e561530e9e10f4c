"""The completer: storing outcomes, which wait in memory until they have been committed."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Container
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from queue_runtime.arguments.payloads import read
from queue_runtime.client.events import Events, EventType, logger
from queue_runtime.client.loops import Loop
from queue_runtime.client.results import Results
from queue_runtime.driver import Access
from queue_runtime.errors import Contended
from queue_runtime.model import transitions
from queue_runtime.model.outcomes import (
    Continued,
    Discarded,
    Diverged,
    Failed,
    PendingOutcome,
    Recalled,
    Released,
    Snoozed,
    Succeeded,
    Suspended,
)
from queue_runtime.model.row import Failure, Row, State
from queue_runtime.operations import entries
from queue_runtime.operations.jobs import complete
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.operation import Operation, Work
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import OUTAGES, Write, Writer, WriteSource
from queue_runtime.values import SECOND, storable
from queue_runtime.worker.reporter import Reporter

MAX_DELAYED = 100
"""With this many outcomes that could not be written, claiming pauses."""
ANNOUNCE_INTERVAL = 0.05
"""Other processes hear of finished jobs at most this often; their waiters poll in between."""
RETRY_INTERVAL = 0.1
"""How soon an outcome is tried again when its row was locked."""
MAX_REFUSALS = 50
"""An outcome that the database refuses this often is given up for a failed attempt."""
WORTH_A_COMMIT = 10
"""So many jobs with `keep=0` are deleted beside the next claim, and not ahead of it."""

_EVENTS: dict[object, EventType] = {
    State.COMPLETED: EventType.JOB_COMPLETED,
    State.CANCELLED: EventType.JOB_CANCELLED,
    State.DISCARDED: EventType.JOB_DISCARDED,
    Failed: EventType.JOB_FAILED,
    Snoozed: EventType.JOB_SNOOZED,
    Released: EventType.JOB_RELEASED,
    Recalled: EventType.JOB_RELEASED,
    Suspended: EventType.JOB_SUSPENDED,
    Continued: EventType.JOB_CONTINUED,
    Diverged: EventType.JOB_SUSPENDED,
}


class _Written(NamedTuple):
    """`others` is None if only the shortcut was tried. `own` jobs were stored before this write."""

    completed: Container[tuple[int, int]]
    others: complete.Stored | None
    own: dict[int, Row]

    def stored(self, claimed: Row) -> Row | None:
        """The job as this claim's outcome left it, unless that took the shortcut."""
        row = (self.others and self.others.stored.get(claimed.id)) or self.own.get(claimed.id)
        return row if row and row.token == claimed.token else None

    def has_completed(self, claimed: Row) -> bool:
        if row := self.stored(claimed):
            return row.state == State.COMPLETED
        return (claimed.id, claimed.token) in self.completed


class Completer(WriteSource):
    """Outcomes join the writer's next commit. Its loop retries those that a commit has failed."""

    def __init__(
        self,
        worker: str,
        store: Store,
        writer: Writer,
        events: Events,
        results: Results,
        reporter: Reporter,
        on_catching_up: Callable[[], None],
    ) -> None:
        self.loop = Loop("storing outcomes", self._retry)
        self.pending: set[PendingOutcome] = set()
        self._worker = worker
        self._store = store
        self._writer = writer
        self._events = events
        self._results = results
        self._reporter = reporter
        self._on_catching_up = on_catching_up
        self._waiting: list[PendingOutcome] = []
        self._delayed: set[PendingOutcome] = set()
        self._failed: deque[list[PendingOutcome]] = deque()
        self._passed_over: set[PendingOutcome] = set()
        """Those that the shortcut for plain successes could not store."""
        self._refusals: Counter[PendingOutcome] = Counter()
        self._announced_at = 0.0

    @property
    def is_behind(self) -> bool:
        """A claim commits with every other outcome, so only these can pile up."""
        return len(self._delayed) >= MAX_DELAYED

    def add(self, *outcomes: PendingOutcome) -> None:
        if outcomes and not self._waiting:
            self._writer.wake(self)
        self._waiting += outcomes
        self.pending.update(outcomes)

    def take(self) -> Write | None:
        batch, self._waiting = self._waiting, []
        return self._write_of(batch) if batch else None

    def _write_of(self, batch: list[PendingOutcome]) -> Write:
        plain = [item for item in batch if complete.is_plain(item)]
        if self._passed_over:
            plain = [item for item in plain if item not in self._passed_over]
        are_plain, announce = len(plain) == len(batch), self._announcement()
        access = complete.access_for_successes(plain) if are_plain else Access.TRANSACTION
        work = partial(_write, batch, plain, self._in_doubt(batch), access, announce)
        write = Write(work, access, partial(self._written, batch), partial(self._set_aside, batch))
        if puts := _entries_of(batch):
            return write._replace(
                work=partial(_with_entries, puts, work),
                access=Access.TRANSACTION,
                is_independent=access is Access.ONE_WRITE,
            )
        if are_plain and access is Access.TRANSACTION:
            if complete.are_tied_by_groups_alone(plain):
                return write._replace(work=partial(_send, plain, announce))
            if len(plain) >= WORTH_A_COMMIT and all(item.row.is_plain for item in plain):
                return write._replace(is_independent=True)
        return write

    def _in_doubt(self, batch: list[PendingOutcome]) -> set[PendingOutcome]:
        """A write that failed may have committed, and only lost its reply."""
        return self._delayed.intersection(batch) if self._delayed else set()

    def _set_aside(self, batch: list[PendingOutcome], _: Exception) -> None:
        self._delayed.update(batch)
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
                    self._refused(batch[0], error)
            else:
                write.done(written)
        return pause if self._failed else None

    def _refused(self, item: PendingOutcome, error: Exception) -> None:
        self._refusals[item] += 1
        if self._refusals[item] == 1:
            logger.error("the outcome of job %d was refused: %r", item.row.id, error)
        elif self._refusals[item] == MAX_REFUSALS:
            failure = Failure(storable(f"its outcome could not be stored: {error}", 2000))
            item.replace_with(Failed(failure, SECOND))

    def _written(self, batch: list[PendingOutcome], written: _Written) -> None:
        left = self._note_completed(batch, written.completed)
        if written.others is None:
            self._passed_over.update(left)
            self.add(*left)
        elif left := [item for item in left if not self._note_stored(item, written)]:
            self._delayed.update(left)
            asyncio.get_running_loop().call_later(RETRY_INTERVAL, self.add, *left)
        done = set(batch).difference(left) if left else batch
        self.pending.difference_update(done)
        if self._passed_over:
            self._passed_over.difference_update(done)
        for item in self._refusals.keys() & done if self._refusals else ():
            del self._refusals[item]
        self._store.notifier.publish([Topic.FINISHED])
        if self._delayed:
            self._delayed.difference_update(done)
            self._on_catching_up()

    def _note_completed(
        self, batch: list[PendingOutcome], completed: Container[tuple[int, int]]
    ) -> list[PendingOutcome]:
        """Gives the others."""
        count_completed, listening = self._reporter.count_completed, self._events.listeners
        is_awaited, left = self._results.awaits, []
        for item in batch:
            row = item.row
            if (row.id, row.token) not in completed:
                left.append(item)
            elif listening or is_awaited(row.id):
                ended = (row.attempted_at or 0) + round(item.duration * SECOND)
                noted = transitions.noted(row, item.notes)
                self._note(item, transitions.after_outcome(noted, item.outcome, ended))
            else:
                count_completed(row, item.duration)
        return left

    def _note_stored(self, item: PendingOutcome, written: _Written) -> bool:
        """False if its row was locked."""
        assert written.others
        row = item.row
        if stored := written.stored(row):
            self._note(item, stored)
        elif row.id in written.others.busy:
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
        if event is EventType.JOB_COMPLETED:
            self._reporter.count_completed(stored, item.duration)
            if item.keep != 0:
                self._results.answer(stored.id, stored)
        elif event in (EventType.JOB_FAILED, EventType.JOB_DISCARDED):
            self._reporter.count_failed(stored, item.duration)
        elif event is EventType.JOB_SUSPENDED:
            self._reporter.count_run(stored, item.duration)
        if self._events.listeners:
            row = replace(stored, args=stored.args or item.row.args)
            self._events.emit(event, row, worker=self._worker, duration=item.duration)

    def _announcement(self) -> list[str]:
        if time.monotonic() - self._announced_at < ANNOUNCE_INTERVAL:
            return []
        self._announced_at = time.monotonic()
        return [Topic.FINISHED]


def _send(plain: list[PendingOutcome], announce: Collection[str]) -> Operation[_Written]:
    return _Written((yield from complete.send_successes(plain, announce)), None, {})


def _write(
    batch: list[PendingOutcome],
    plain: list[PendingOutcome],
    in_doubt: set[PendingOutcome],
    access: Access,
    announce: Collection[str],
) -> Operation[_Written]:
    completed = yield from complete.store_successes(plain, announce)
    if access is Access.ONE_WRITE or len(completed) == len(batch):
        return _Written(completed, None, {})
    left = [item for item in batch if (item.row.id, item.row.token) not in completed]
    others = yield from complete.store_outcomes(left, () if plain else announce)
    own = {  # as each would be, in case it has been deleted
        row.id: transitions.after_outcome(row, Succeeded(), row.attempted_at or 0)
        for row in (item.row for item in left if item.completed_itself)
        if row.id not in others.stored and row.id not in others.busy
    }
    if own:
        own |= {row.id: row for row in (yield from rows.fetch(own, args=False))}
    own = {id: row for id, row in own.items() if row.state == State.COMPLETED}
    unheld = [
        i for i in left if i in in_doubt and i.row.id not in others.busy | others.stored.keys()
    ]
    return _Written(completed, others, own | (yield from _stored_before(unheld)))


def _entries_of(batch: list[PendingOutcome]) -> list[tuple[Row, entries.Put]]:
    return [
        (item.row, entries.Put(*outcome.entry, is_final=1))
        for item in batch
        if type(outcome := item.outcome) is Succeeded and outcome.entry
    ]


def _with_entries(puts: list[tuple[Row, entries.Put]], work: Work[_Written]) -> Operation[_Written]:
    """Drop the entry of a success that lost to a cancel, a deadline or a newer claim."""
    written = yield from work()
    if due := [put for claimed, put in puts if written.has_completed(claimed)]:
        yield from entries.put(due)
    return written


def _stored_before(items: list[PendingOutcome]) -> Operation[dict[int, Row]]:
    """The jobs whose success or failure an earlier write did store, as it left them."""
    if not items:
        return {}
    jobs = {job.id: job for job in (yield from rows.fetch([i.row.id for i in items], args=False))}
    return {
        item.row.id: transitions.after_outcome(item.row, item.outcome, item.row.attempted_at or 0)
        for item in items
        if _has_outcome(jobs.get(item.row.id), item)
    }


def _has_outcome(job: Row | None, item: PendingOutcome) -> bool:
    match item.outcome:
        case Succeeded() if job is None:
            return item.keep == 0
        case Succeeded() if job:
            return job.state == State.COMPLETED and job.token == item.row.token
        case Failed(failure) | Discarded(failure) if job:
            history = read(job.errors, list[Failure], ())
            return (item.row.attempt, failure.message) in [(f.attempt, f.message) for f in history]
    return False
