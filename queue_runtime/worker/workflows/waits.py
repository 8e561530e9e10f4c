"""The calls of one handler that cannot go on yet: ending them, or suspending the job for them."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from queue_runtime.driver import Access
from queue_runtime.model import generations
from queue_runtime.model.outcomes import NewJob, Suspended
from queue_runtime.model.row import Wait
from queue_runtime.model.workflows import records
from queue_runtime.model.workflows.records import ROUNDS, Record, StepKind, StepState
from queue_runtime.operations.workflows import signals
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.worker.attempt.attempt import Attempt
from queue_runtime.worker.workflows.branches import TaskTeam
from queue_runtime.worker.workflows.journal import Journal

_STATUSES = BatchedOperation(signals.wait_statuses, lambda _: Access.READ)


@dataclass(eq=False, slots=True)
class OpenCall:
    """A call that the handler has made, and has yet to be given the outcome of."""

    record: Record
    """As far as it has come."""
    task: asyncio.Task[Any]
    is_own: bool
    """Whether the handler made it itself, and not in a task of its own."""
    is_in_thread: bool
    cancels_before: int
    is_new: bool = True
    """Whether it has yet to begin, in this run or any other."""
    is_repeatable: bool = True
    """False if a replay may have to do something else first."""
    rests_on: str | None = None
    """A step that a replay will have to run first, if its transaction is rolled back."""
    is_joined: bool = False
    """Whether its record is in the application's transaction."""
    is_given_up: bool = False
    is_first_of_its_task: bool = False
    team: TaskTeam | None = None
    future: asyncio.Future[None] | None = None
    """What it awaits while it is blocked."""

    @property
    def is_blocked(self) -> bool:
        return self.future is not None and not self.future.done()

    def wake(self) -> None:
        if self.future and not self.future.done():
            self.future.set_result(None)


@dataclass(eq=False)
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


Finish = Callable[[OpenCall, Record], Record]
"""Gives an outcome its place in history."""


class Waits:
    def __init__(self, attempt: Attempt, journal: Journal) -> None:
        self._attempt = attempt
        self._journal = journal
        self._parked: dict[OpenCall, Parked] = {}
        self._ready: list[tuple[int, Record, Parked]] = []
        """What the last look found, latest first. A sleep or a round needs no second look."""

    def __bool__(self) -> bool:
        return bool(self._parked)

    @contextlib.contextmanager
    def holding(self, parked: Parked) -> Iterator[None]:
        parked.call.record = replace(parked.call.record, state=StepState.WAITING)
        self._parked[parked.call] = parked
        try:
            yield
        finally:
            del self._parked[parked.call]

    def _pending(self) -> list[Parked]:
        return [parked for parked in self._parked.values() if parked.call.is_blocked]

    async def end_one(self, finish: Finish) -> bool:
        """Let the call go on that could have done so first. Gives whether anything changed."""
        if not self._ready or self._ready[-1][1].kind not in (StepKind.SLEEP, *ROUNDS):
            self._ready = await self._look()
        if not self._ready:
            return False
        _, record, parked = self._ready.pop()
        await self._end(parked, record, finish)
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
        """A signal still looks unread until the wait that took it is stored."""
        signal = parked.call.record.signal
        return not (parked.must_suspend or self._journal.has_unstored_signal(signal))

    async def _end(self, parked: Parked, ended: Record, finish: Finish) -> None:
        call = parked.call
        record = await parked.accept(ended) if parked.accept else ended
        if record is None or not call.is_blocked:
            return
        if record.kind != StepKind.STEP:
            finish(call, record)
            if parked.holds_lock:
                self._journal.note(call.record)
            else:
                await self._journal.store(call.record)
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
        pending, journal = self._pending(), self._journal
        rounds = self._unstarted(pending)
        journal.go_on(to_suspend=True)
        waiting = {parked.call.record.name: parked.call.record for parked in pending}
        self.abandon_all(but=waiting)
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

    def abandon_all(self, but: dict[str, Record]) -> None:
        """So that no signal or child wakes the job for a wait that its handler has left."""
        for record in list(self._journal.records.values()):
            if record.state == StepState.WAITING and record.name not in but:
                unreached = replace(record.abandoned(), fingerprint=None)
                self._journal.note(self._journal.stamped(unreached))


def _reason(waiting: list[Record]) -> Wait:
    if any(record.kind in ROUNDS for record in waiting):
        return Wait.CHILDREN
    return Wait.SIGNAL if any(record.signal for record in waiting) else Wait.SLEEP
