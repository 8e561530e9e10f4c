"""The calls of one handler that cannot go on yet: ending them, or suspending the job for them."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from msgspec.structs import replace

from queue_runtime.client.events import logger
from queue_runtime.driver import Access
from queue_runtime.errors import InvalidInput
from queue_runtime.model.outcomes import NewJob, Suspended
from queue_runtime.model.row import Wait
from queue_runtime.model.workflows import records
from queue_runtime.model.workflows.records import ROUNDS, Record, StepState
from queue_runtime.operations.workflows import signals
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.values import storable
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.attempt.handler import Suspension
from queue_runtime.worker.workflows.journal import Journal

_WAIT_STATUSES = BatchedOperation(signals.wait_statuses, lambda _: Access.READ)


@dataclass(eq=False)
class Parked:
    """One such call. Its future is given the record as it is once the wait is over."""

    record: Record
    delay: int | None = None
    """From its start to its deadline, for a record that has neither yet."""
    decode: Callable[[str], Any] = str
    children: tuple[NewJob, ...] | None = None
    """Those that it has yet to enqueue."""
    must_suspend: bool = False
    future: asyncio.Future[Record] = field(default_factory=asyncio.Future)
    task: asyncio.Task[Any] | None = field(default_factory=asyncio.current_task)


class Waits:
    def __init__(self, attempt: Attempt, journal: Journal) -> None:
        self._attempt = attempt
        self._row = attempt.rows[0]
        self._store = attempt.services.store
        self._journal = journal
        self._parked: dict[asyncio.Future[Record], Parked] = {}

    def __len__(self) -> int:
        return len(self._parked)

    def __contains__(self, future: object) -> bool:
        return future in self._parked

    @property
    def end_by_themselves(self) -> bool:
        """Whether the job would soon run again, whatever the rest of its handler has yet to do."""
        return all(parked.record.kind in ROUNDS for parked in self._parked.values())

    async def until_over(self, parked: Parked) -> Record:
        self._parked[parked.future] = parked
        try:
            return await parked.future
        finally:
            del self._parked[parked.future]

    def _pending(self) -> list[Parked]:
        return [parked for parked in self._parked.values() if not parked.future.done()]

    async def end_one(self) -> bool:
        """Let the call go on that could have done so first. Gives whether anything changed."""
        pending = self._pending()
        stored = [parked for parked in pending if parked.children is None]
        if not stored and all(parked.record.kind in ROUNDS for parked in pending):
            return False
        names = {parked.record.signal for parked in stored if parked.record.signal}
        rounds = [parked.record.name for parked in stored if parked.record.kind in ROUNDS]
        ask = signals.Ask(self._row.id, names, rounds)
        status = await self._attempt.services.reads.submit(_WAIT_STATUSES, ask)
        ripe = []
        for parked in pending:
            parked.record = records.started(parked.record, parked.delay, status.now)
            if parked.children is None and not parked.future.done():
                self._journal.note(parked.record)
                if not parked.must_suspend and (over := records.ready(parked.record, status)):
                    ripe.append((*over, parked))
        if not ripe:
            return False
        _, record, parked = min(ripe, key=lambda found: found[0])
        if await self._fits(parked, record):
            if record.state != StepState.WAITING:
                await self._journal.store(record)
            if not parked.future.done():
                parked.future.set_result(record)
        return True

    async def _fits(self, parked: Parked, record: Record) -> bool:
        """A signal that does not is set aside."""
        if record.signal_id is None:
            return True
        try:
            parked.decode(record.result or "")
        except Exception as error:  # a model's own validator may raise anything
            reason = storable(str(error) if isinstance(error, InvalidInput) else repr(error), 500)
        else:
            return True
        work = partial(signals.set_aside, self._row, record.signal_id, record.name, reason)
        if not await self._store.write(work):
            raise self._journal.lose()
        logger.warning("job %d (%r) set a signal aside: %r", self._row.id, self._row.kind, reason)
        return False

    def suspend(self) -> None:
        """Decide the attempt, and unwind the handler."""
        pending, journal = self._pending(), self._journal
        waiting = {parked.record.name: parked.record for parked in pending}
        self.abandon_all()
        for record in waiting.values():
            journal.note(record)
        write, all_records = journal.last_write(), journal.records.values()
        has_caught = any(record.state == StepState.RAISED for record in all_records)
        suspended = Suspended(
            records=tuple(write.records),
            outdated=tuple(write.forgotten),
            rounds={p.record.name: p.children for p in pending if p.children},
            waits=_reason(list(waiting.values())),
            until=min((r.due_at for r in waiting.values() if r.due_at is not None), default=None),
            has_caught=has_caught,
        )
        self._attempt.decide(suspended)
        self._unwind(pending)

    def _unwind(self, pending: list[Parked]) -> None:
        """A handler that waits through other tasks is cancelled, not shown them as done."""
        handler = self._attempt.handler_task
        for parked in pending:
            if handler is None or parked.task is handler:
                parked.future.set_exception(Suspension())
            else:
                parked.future.cancel()
        if handler and all(parked.task is not handler for parked in pending):
            handler.cancel()

    def abandon_all(self) -> None:
        """So that no signal or child wakes the job for a wait that its handler has left."""
        for record in list(self._journal.records.values()):
            if record.state == StepState.WAITING:
                self._journal.note(replace(record, state=StepState.ABANDONED))

    def fail_all(self, error: Exception) -> None:
        for parked in self._pending():
            parked.future.set_exception(error)

    def cancel_all(self) -> None:
        for parked in self._pending():
            parked.future.cancel()


def _reason(waiting: list[Record]) -> Wait:
    if any(record.kind in ROUNDS for record in waiting):
        return Wait.CHILDREN
    return Wait.SIGNAL if any(record.signal for record in waiting) else Wait.SLEEP
