"""One job's records: those that earlier runs stored, and those that this run has yet to."""

import asyncio
from collections.abc import Collection, Sequence
from functools import partial

from queue_runtime.driver import Access, AsyncTransaction
from queue_runtime.errors import ClaimLost, DatabaseUnavailable
from queue_runtime.model.outcomes import Released
from queue_runtime.model.workflows.records import Record, StepState
from queue_runtime.operations.workflows import steps
from queue_runtime.operations.workflows.steps import StepWrite
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.sync.forms import in_caller
from queue_runtime.worker.attempt.attempt import Attempt

_OUTAGE_PAUSE = 0.25
_LOADS = BatchedOperation(steps.load_together, lambda _: Access.READ)
_STEPS = BatchedOperation(steps.store_together, steps.access_for)
_STEPS_ON_NODES = BatchedOperation(steps.lock_and_store)


class WriteLockHeld(DatabaseUnavailable):
    """Trying again would not help, since it may be the handler that holds SQLite's write lock."""


class Journal:
    """A result is stored at once. A failure or a deadline is noted, and goes with the next write.

    That spares the attempt a write for a failure that ends it, and keeps every write out of the
    application's transaction's way while that is unwinding.
    """

    def __init__(self, attempt: Attempt) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._store = attempt.services.store
        self.records: dict[str, Record] = {}
        self._have_rows: set[str] = set()
        self._noted: dict[str, Record] = {}
        self._in_doubt: dict[str, Record] = {}
        """Noted records that went into a transaction which the application may roll back."""
        dialect = self._store.bound.driver.dialect
        self._batched = _STEPS_ON_NODES if dialect.has_nodes else _STEPS
        self._has_one_writer = not dialect.locks_rows
        self._may_block_itself = self._has_one_writer and bool(attempt.provided)
        self.awaits_provider = False
        """Whether nothing more can be stored until a provider commits, as it does on suspending."""
        self._storing_noted = asyncio.Lock()

    async def load(self) -> None:
        self.records = await self._attempt.services.reads.submit(_LOADS, self._row.id)
        self._have_rows = set(self.records)

    def note(self, record: Record) -> None:
        if record != self.records.get(record.name):
            self.records[record.name] = self._noted[record.name] = record

    def drop_plain_failures(self) -> None:
        """For a handler that has returned with no further step, so that nothing rests on them."""
        self._noted = {name: r for name, r in self._noted.items() if r.state != StepState.RAISED}

    async def flush(self) -> None:
        if self._noted:
            await self.store()

    async def store(self, *records: Record) -> None:
        """What the records tell of has happened, so this outlasts a cancelled handler."""
        await self._attempt.side_work.shield(asyncio.create_task(self._save(records)))

    async def store_step(self, record: Record) -> None:
        """The same, without the cost of a task, since the attempt waits for its steps anyway."""
        if self._noted or self._storing_noted.locked():
            return await self.store(record)
        self.records[record.name] = record
        write = self._write_of([record])
        try:
            return await self._write(write)
        except asyncio.CancelledError:
            self._attempt.side_work.keep(asyncio.create_task(self._write(write)))
            raise

    async def _save(self, records: Sequence[Record]) -> None:
        for record in records:
            self._noted.pop(record.name, None)
            self.records[record.name] = record
        async with self._storing_noted:  # a step may not begin while another stores these
            noted = list(self._noted.values())
            await self._write(self._write_of([*noted, *records]))
            for record in noted:
                if self._noted.get(record.name) is record:
                    del self._noted[record.name]

    def _write_of(self, records: Sequence[Record], forgotten: Collection[str] = ()) -> StepWrite:
        names = [record.name for record in records]
        outdated = self._have_rows.intersection([*names, *forgotten])
        self._have_rows.update(names)
        return StepWrite(self._row.id, self._row.token, records, outdated)

    async def _write(self, write: StepWrite) -> None:
        while (write.records or write.forgotten) and not self._attempt.phase.is_over:
            try:
                held = await self._commit(write)
            except DatabaseUnavailable as error:
                if self._may_block_itself:
                    raise WriteLockHeld(
                        f"job {self._row.id} could not store a step. If its handler has a"
                        " transaction open, commit that first, or give it to the step with"
                        f" ctx.using(tx=...): {error}"
                    ) from error
                await asyncio.sleep(_OUTAGE_PAUSE)
            else:
                if not held:
                    raise self.lose()
                return

    async def _commit(self, write: StepWrite) -> bool:
        """With the worker's next commit, or alone if it must wait for a lock."""
        writer = self._attempt.services.writer
        if not self._may_block_itself and await writer.submit(self._batched, write):
            return True
        return bool(await self._store.write(partial(steps.store, [write], wait=True)))

    async def store_in(self, tx: AsyncTransaction, record: Record, is_provided: bool) -> None:
        """With what is noted, since the transaction may hold the lock that a flush would need."""
        bound = self._store.bound
        self._may_block_itself = self._has_one_writer
        self.awaits_provider |= self._has_one_writer and is_provided
        self._noted.pop(record.name, None)
        noted, self._noted = self._noted, {}
        self._in_doubt |= noted
        operation = steps.store_in_transaction(self._write_of([*noted.values(), record]))
        try:
            is_first = await in_caller(bound.write_in(tx, operation, Access.TRANSACTION))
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

    def last_write(self, forgotten: Collection[str] = ()) -> StepWrite:
        """All that may be unstored, for when the handler has unwound."""
        noted, self._noted = self._noted, {}
        in_doubt, self._in_doubt = self._in_doubt, {}
        write = self._write_of(list(noted.values()), forgotten)
        records = [r for name, r in (in_doubt | noted).items() if name not in forgotten]
        return write._replace(records=records)

    async def close(self, forgotten: Collection[str]) -> None:
        await self._write(self.last_write(forgotten))
