"""One job's records: those that earlier runs stored, and those that this run has yet to."""

import asyncio
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from functools import cached_property, partial

from msgspec.structs import replace

from queue_runtime.driver import Access
from queue_runtime.errors import ClaimLost, DatabaseUnavailable
from queue_runtime.event_loop import start_task
from queue_runtime.model.outcomes import NewJob, Released
from queue_runtime.model.streams import Head
from queue_runtime.model.workflows.records import ROUNDS, UNKNOWN, Record, StepState
from queue_runtime.operations.jobs import complete
from queue_runtime.operations.workflows import steps, streams
from queue_runtime.operations.workflows.steps import StepWrite
from queue_runtime.storage.operation import Operation, together
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.code import digest_of
from queue_runtime.worker.workflows.emitter import Emitter
from queue_runtime.worker.workflows.transactions import JoinedSteps, Transaction, TransactionLocks


def _load(ids: Sequence[int]) -> Operation[list[tuple[dict[str, Record], list[Head]]]]:
    records, heads = yield from together(steps.load_together(ids), streams.heads_of(ids))
    return list(zip(records, heads, strict=True))


_OUTAGE_PAUSE = 0.25
_SLOW_WRITE = 0.02
_LOADS = BatchedOperation(_load, lambda _: Access.READ)
_PLAIN_STEPS = BatchedOperation(steps.store_plain, steps.access_for_plain)
_STEPS = BatchedOperation(steps.store_together, steps.access_for)

IsLockedOut = Callable[[], Awaitable[bool]]
"""Tells whether a write would wait for ever, since the handler has SQLite's write lock."""


class WriteLockHeld(DatabaseUnavailable):
    """Trying again would not help, since it may be the handler that holds SQLite's write lock."""


class Journal:
    """A record is stored, noted or tentative.

    A value is stored before the handler is given it. What is noted goes with the next write, and
    no step begins before that. A failure, or a call that the handler gave up on, is tentative: it
    is noted when the handler goes on to another call, and forgotten if the attempt ends first.
    No record is stored before the items that were emitted ahead of it. While the handler itself
    keeps SQLite locked, a value is only noted, and steps go on.

    A step that has an undo is marked as begun before its effect. Its result replaces the mark, and
    an error removes it. So a mark that is left is that of a step which was cut short.
    """

    emitter: Emitter | None = None
    """Most jobs have no stream."""
    _was_locked_out = False

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._store = attempt.services.store
        self.joined = JoinedSteps()
        self.code = digest_of(attempt.definition)
        self.records: dict[str, Record] = {}
        """The latest of each name, stored or noted."""
        self.tentative: dict[str, Record] = {}
        self._noted: dict[str, Record] = {}
        self._in_doubt: dict[str, Record] = {}
        """Noted records that went into a transaction which the application may roll back."""
        self.cut_short: dict[str, Record] = {}
        """The steps whose marks an earlier run or try has left, and that are not under way."""
        self._unmarked: dict[str, Record] = {}
        self._sequence = 0
        self._attempts_used = self._row.attempt - 1
        self.has_one_writer = self._store.bound.has_one_writer
        self._may_block_itself = self.has_one_writer and bool(
            attempt.definition.signature.providers.provided
        )

    @cached_property
    def locks(self) -> TransactionLocks:
        return TransactionLocks()

    async def read(self) -> tuple[dict[str, Record], list[Head]]:
        """The stored records, and the heads of the job's streams."""
        return await self._attempt.services.reads.submit(_LOADS, self._row.id)

    def start_from(self, records: dict[str, Record]) -> None:
        self.records = {n: r for n, r in records.items() if r.state != StepState.BEGUN}
        self.cut_short = {name: record for name, record in records.items() if record.is_cut_short}
        self._sequence = max((record.sequence or 0 for record in records.values()), default=0)

    def stamped(self, record: Record) -> Record:
        """The record with the next place in history."""
        self._sequence += 1
        return replace(record, sequence=self._sequence, code=self.code)

    def note(self, record: Record) -> None:
        self.tentative.pop(record.name, None)
        self.records[record.name] = self._noted[record.name] = record

    def go_on(self, *, to_suspend: bool = False) -> None:
        """What is tentative becomes final. A failed child may still be retried during a wait."""
        for record in list(self.tentative.values()):
            if not (to_suspend and record.kind in ROUNDS and record.failures):
                self.note(record)

    async def mark(self, step: Record, unless: IsLockedOut | None) -> None:
        self._unmarked.pop(step.name, None)
        if earlier := self.records.get(step.name):
            mark = replace(earlier, state=StepState.WAITING)
        else:
            mark = self.stamped(step)
            mark.state = StepState.BEGUN
        mark.undo = UNKNOWN
        await self._write_unless(unless, mark)

    def unmark(self, name: str) -> None:
        """It goes with the next write. A result that has been stored is not touched."""
        self._unmarked[name] = Record(name, state=StepState.BEGUN)

    @property
    def has_unmarked(self) -> bool:
        return bool(self._unmarked)

    def abandon_waits(self, but: Container[str]) -> None:
        """So that no signal or child wakes the job for a wait that its handler has left."""
        for record in list(self.records.values()):
            if record.state == StepState.WAITING and record.name not in but:
                self.note(self.stamped(replace(record.abandoned(), fingerprint=None)))

    def leave_cut_short(self, *, has_returned: bool) -> None:
        """Those that the handler has gone on without are undone, whatever becomes of the flow."""
        for name, mark in self.cut_short.items():
            record = self.records.get(name)
            if record is None and has_returned and name not in self.tentative:
                record = self.stamped(mark.abandoned())
            is_left = record and record.state == StepState.ABANDONED and record.result is None
            if record and is_left and not record.undone_by:
                self.note(replace(record, undo=UNKNOWN))

    def has_unstored_signal(self, name: str | None) -> bool:
        return any(r.signal_id and r.signal == name for r in self._noted.values())

    @property
    def has_unstored(self) -> bool:
        return bool(self._noted or self._in_doubt or self._unmarked)

    async def flush(self, unless: IsLockedOut | None = None) -> None:
        if self.has_unstored:
            await self._write_unless(unless)

    async def store(self, record: Record, unless: IsLockedOut | None = None) -> None:
        """What the record tells of has happened, so if this gives up it goes with the next."""
        self.records[record.name] = record
        self._noted.pop(record.name, None)
        try:
            if not await self._write_unless(unless, record):
                self._noted.setdefault(record.name, self.records[record.name])
        except asyncio.CancelledError:
            self._noted.setdefault(record.name, self.records[record.name])
            raise

    async def start_children(
        self, records: Sequence[Record], rounds: Mapping[str, Sequence[NewJob]]
    ) -> None:
        """For a handler that keeps running. One that suspends starts them with its outcome."""
        if self.emitter:
            await self.emitter.outbox.flush()
        write = self.unstored(*records)
        try:
            await self._store.write(partial(complete.start_children, self._row, write, rounds))
        except ClaimLost:
            raise self.lose() from None
        self._written(write)
        self.records |= {r.name: r for r in records if r.name not in self._noted}

    def unstored(self, *more: Record) -> StepWrite:
        records = more
        if self.has_unstored:
            records = (*self._unmarked.values(), *(self._in_doubt | self._noted).values(), *more)
        resets = self._attempts_used > 0 and any(record.ends_a_wait for record in records)
        return StepWrite(self._row.id, self._row.token, records, resets)

    def _written(self, write: StepWrite) -> None:
        for unstored in (self._noted, self._in_doubt, self._unmarked):
            if unstored:
                for record in write.records:
                    if unstored.get(record.name) is record:
                        del unstored[record.name]
        if write.resets_attempts:
            self._attempts_used = 0
            self._attempt.count_afresh()

    async def _write(self, *more: Record) -> None:
        """With all that is unstored: in the worker's next commit, or alone if it must wait."""
        writer, write = self._attempt.services.writer, self.unstored(*more)
        batched = _PLAIN_STEPS if len(write.records) == 1 and write.records[0].is_plain else _STEPS
        while not self._attempt.phase.is_over:
            try:
                if self.emitter and self.emitter.outbox.has_unstored:
                    await self.emitter.outbox.flush()
                is_held = (
                    not self._may_block_itself and await writer.submit(batched, write)
                ) or len(await self._store.write(partial(steps.store, [write], wait=True))) > 0
            except DatabaseUnavailable as error:
                if self._may_block_itself:
                    raise WriteLockHeld(
                        f"job {self._row.id} could not store a step. If its handler has a"
                        " transaction open, commit that first, or give it to the step with"
                        f" ctx.using(tx=...): {error}"
                    ) from error
                await asyncio.sleep(_OUTAGE_PAUSE)
            else:
                if not is_held:
                    raise self.lose()
                self._written(write)
                return

    async def _write_unless(self, is_locked_out: IsLockedOut | None, *more: Record) -> bool:
        """Gives whether it wrote. Another branch may take the lock while it waits."""
        if is_locked_out is None:
            await self._write(*more)
            return True
        if self._was_locked_out and await is_locked_out():
            return False
        writing, pause = start_task(self._write(*more)), _SLOW_WRITE
        try:
            self._was_locked_out = False
            while not (await asyncio.wait([writing], timeout=pause))[0]:
                if await is_locked_out() and not writing.done():
                    self._was_locked_out = True
                    return False
                pause = min(2 * pause, _OUTAGE_PAUSE)
        finally:
            if not writing.cancel() and not writing.cancelled():
                writing.exception()  # or asyncio would log it, if this is cancelled
        writing.result()
        return True

    async def store_in(self, tx: Transaction, record: Record) -> None:
        """On SQLite what is noted goes too, since the transaction has the lock that it needs."""
        self._may_block_itself = self.has_one_writer
        if self.emitter and (emitted := await self.emitter.before_transaction()):
            await tx.write(streams.store(emitted))
        self._noted.pop(record.name, None)
        noted: dict[str, Record] = {}
        if self.has_one_writer:
            noted, self._noted = self._noted, noted
            self._in_doubt |= noted
        write = StepWrite(self._row.id, self._row.token, [*noted.values(), record])
        try:
            is_first = await tx.write(steps.store_in_transaction(write))
        except ClaimLost:
            raise self.lose() from None
        if not is_first:
            self._attempt.decide(Released())  # the next run is given the other's result
            raise ClaimLost(f"an earlier attempt has just committed step {record.name!r}")
        self.records[record.name] = record

    def lose(self) -> ClaimLost:
        error = steps.lost(self._row.id)
        self._attempt.decide(error)
        return error
