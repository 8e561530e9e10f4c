"""The calls of one handler that cannot go on yet: ending them, or suspending the job for them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from msgspec.structs import replace

from queue_runtime.driver import Access
from queue_runtime.model import generations
from queue_runtime.model.outcomes import NewJob, Suspended
from queue_runtime.model.row import Wait
from queue_runtime.model.workflows import records
from queue_runtime.model.workflows.records import ROUNDS, Record, Required, StepKind, StepState
from queue_runtime.operations.workflows import signals
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.worker.workflows.calls import Calls, OpenCall
from queue_runtime.worker.workflows.journal import IsLockedOut

_STATUSES = BatchedOperation(signals.wait_statuses, lambda _: Access.READ)


@dataclass(eq=False, slots=True)
class Parked:
    """A call that waits for a time, a signal or children."""

    call: OpenCall
    delay: int | None = None
    """From its start to its deadline, for a record that has neither yet."""
    accept: Callable[[Record], Awaitable[Record | None]] | None = None
    """Is shown how the wait could end. Gives the record to store, or None to go on waiting."""
    children: tuple[NewJob, ...] | None = None
    """Those that it has yet to enqueue."""
    must_suspend: bool = False
    holds_lock: bool = False
    """Whether the handler has SQLite's write lock, so that nothing can be stored meanwhile."""


class Waits:
    def __init__(self, calls: Calls, is_locked_out: IsLockedOut) -> None:
        self._is_locked_out = is_locked_out
        self._calls, self._attempt, self._journal = calls, calls.attempt, calls.journal
        self._parked: dict[OpenCall, Parked] = {}
        self._ready: list[tuple[int, Record, Parked]] = []
        """What the last look found, latest first. A sleep or a round needs no second look."""

    def __bool__(self) -> bool:
        return bool(self._parked)

    def add(self, parked: Parked) -> None:
        call = parked.call
        is_sure = call.is_own and call.is_repeatable and not call.rests_on
        required = int(Required.YES) if is_sure and call.record.kind in ROUNDS else None
        call.record = replace(call.record, state=StepState.WAITING, required=required)
        self._parked[call] = parked
        if parked.holds_lock:
            self._calls.parked_with_lock.add(call)

    def remove(self, parked: Parked) -> None:
        del self._parked[parked.call]
        self._calls.parked_with_lock.discard(parked.call)

    @property
    def _unless(self) -> IsLockedOut | None:
        """Another branch may have SQLite's write lock, and need the scheduler before it lets go."""
        has_others = self._calls.callers or len(self._calls.open) > 1
        return self._is_locked_out if has_others and self._journal.has_one_writer else None

    def _pending(self) -> list[Parked]:
        return [parked for parked in self._parked.values() if parked.call.is_blocked]

    async def end_one(self) -> bool:
        """Let the call go on that could have done so first. Gives whether anything changed."""
        if not self._ready or self._ready[-1][1].kind not in (StepKind.SLEEP, *ROUNDS):
            self._ready = await self._look()
        if not self._ready:
            return False
        _, record, parked = self._ready.pop()
        await self._end(parked, record)
        return True

    async def _look(self) -> list[tuple[int, Record, Parked]]:
        if not (begun := [parked for parked in self._pending() if parked.children is None]):
            return []
        waits = {p.call.record.name: p.call.record.signal for p in begun if p.call.record.signal}
        rounds = [p.call.record.name for p in begun if p.call.record.kind in ROUNDS]
        ask = signals.Ask(self._attempt.rows[0].id, waits, rounds)
        status = await self._attempt.services.reads.submit(_STATUSES, ask)
        ready = []
        for parked in begun:
            if (call := parked.call).is_blocked:
                self._note(call, records.started(call.record, parked.delay, status.now))
                if self._may_end(parked) and (end := records.ready(call.record, status)):
                    ready.append((*end, parked))
        return sorted(ready, key=lambda found: (found[0], found[1].signal_id or 0))[::-1]

    def _may_end(self, parked: Parked) -> bool:
        """A signal still looks unread until the wait that took it is stored.

        A branch that has SQLite's write lock until the job suspends is not kept waiting.
        """
        holders = (self._parked[call] for call in self._calls.parked_with_lock)
        must_suspend = any(one.must_suspend for one in (parked, *holders))
        return not (must_suspend or self._journal.has_unstored_signal(parked.call.record.signal))

    async def _end(self, parked: Parked, ended: Record) -> None:
        call = parked.call
        record = await parked.accept(ended) if parked.accept else ended
        if record is None or not call.is_blocked:
            return
        if record.kind != StepKind.STEP:
            self._calls.finish(call, record)
            if parked.holds_lock:
                self._journal.note(call.record)
            else:
                await self._journal.store(call.record, self._unless)
        call.wake()

    def _note(self, call: OpenCall, record: Record) -> None:
        if record != self._journal.records.get(record.name):
            call.record = self._journal.stamped(record)
            self._journal.note(call.record)

    def _unstarted(self, pending: list[Parked]) -> dict[str, tuple[NewJob, ...]]:
        rounds = {}
        for parked in pending:
            if parked.children is not None:
                call, rounds[parked.call.record.name] = parked.call, parked.children
                call.record = replace(call.record, children=len(parked.children))
        return rounds

    async def start_children(self) -> None:
        """They need not wait for the rest of the handler."""
        pending = [p for p in self._pending() if p.children is not None and not p.holds_lock]
        if rounds := self._unstarted(pending):
            for parked in pending:
                parked.call.record = self._journal.stamped(parked.call.record)
            started = [parked.call.record for parked in pending]
            await self._journal.start_children(started, rounds)
            for parked in pending:
                parked.children = None

    def suspension(self) -> Suspended:
        if self._calls.note_timeouts:  # one may have fired since they were last watched
            self._calls.note_timeouts(None)
        pending, journal = self._pending(), self._journal
        rounds = self._unstarted(pending)
        journal.go_on(to_suspend=True)
        waiting = {parked.call.record.name: parked.call.record for parked in pending}
        journal.abandon_waits(but=waiting)
        journal.leave_cut_short(has_returned=False)
        deadlines = [record.due_at for record in waiting.values() if record.due_at is not None]
        # These are not noted, since no round may be stored without its children.
        changed = [r for r in waiting.values() if r != journal.records.get(r.name)]
        write = journal.unstored(*map(journal.stamped, changed))
        return Suspended(
            records=tuple(write.records),
            rounds={name: children for name, children in rounds.items() if children},
            waits=_reason(list(waiting.values())),
            until=min(deadlines, default=None),
            resets_attempts=write.resets_attempts,
            slow_calls=generations.slow_calls(journal.records.values()),
        )


def _reason(waiting: list[Record]) -> Wait:
    if any(record.kind in ROUNDS for record in waiting):
        return Wait.CHILDREN
    return Wait.SIGNAL if any(record.signal for record in waiting) else Wait.SLEEP
