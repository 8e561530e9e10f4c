"""The claimer: claiming from one queue whenever it may have work and there are free slots."""

import asyncio
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.errors import Contended
from queue_runtime.model.definition import Definition
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs import claim
from queue_runtime.operations.jobs.claim import Bookmark, Claimed, Request
from queue_runtime.operations.limits import waitlists
from queue_runtime.storage.rows import Width
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import Write, Writer, WriteSource
from queue_runtime.worker.processes.pool import IdleProcesses
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.shared_resources import SharedResources
from queue_runtime.worker.slots import Reservation, Slots

MAX_CLAIM = 250
"""More slots than this are filled by several claims, so that the host's tasks run in between."""
DEEP_BACKLOG = 2000


class Position:
    """Where to look for the next jobs.

    The index entries of claimed jobs stay at the front of a Postgres queue until a vacuum, which
    an old transaction can put off for ever. So deep in a backlog a claim starts where the last
    one ended, and only about a tenth of the time is spent looking from the front.
    """

    def __init__(self) -> None:
        self._bookmark: Bookmark | None = None
        self._streak = 0
        self._front_due = 0.0

    def after(self) -> Bookmark | None:
        deep = self._streak >= DEEP_BACKLOG and time.monotonic() < self._front_due
        return self._bookmark if deep else None

    def moved(self, request: Request, claimed: Claimed, took: float) -> None:
        self._streak = self._streak + len(claimed.runs) if claimed.more else 0
        self._bookmark = claimed.bookmark
        if request.after is None:
            self._front_due = time.monotonic() + min(10 * took, 1.0)


class Claimer(WriteSource):
    """Adds a claim to the writer's next commit, for the slots that are free by then."""

    claims = True

    def __init__(
        self,
        queue: str,
        settings: Settings,
        store: Store,
        writer: Writer,
        slots: Slots,
        idle_processes: IdleProcesses,
        resources: SharedResources,
        may_claim: Callable[[], bool],
    ) -> None:
        self.loop = Loop(f"claiming from queue {queue!r}", self._pass_over_locked_jobs)
        self._queue = queue
        self._settings = settings
        self._store = store
        self._writer = writer
        self._slots = slots
        self._idle_processes = idle_processes
        self._may_claim = may_claim
        self._position = Position()
        self._most = MAX_CLAIM
        self._may_have_work = True
        self._suspended = False
        self._between_claims = asyncio.Event()
        self._between_claims.set()
        tasks = settings.definitions
        self._with_processes = _Kinds.of(tasks, idle_processes.kinds)
        self._without_processes = _Kinds.of(
            {kind: task for kind, task in tasks.items() if kind not in idle_processes.kinds},
            frozenset(),
        )
        self._admitting = self._gates_were_busy = False
        self._width = Width.WHOLE
        self._expect_room = self._expect_most_kinds = False
        self._found_only_processes = False
        self._limited = [kind for kind, task in tasks.items() if task.limits]
        self._pass_over_due = time.monotonic()
        self._must_pass_over = False
        slots.open(queue, self._wake, resources.share(queue, settings.queues[queue], self._wake))

    @property
    def is_behind(self) -> bool:
        """Whether the queue may have jobs that it has not yet taken."""
        return self._may_have_work or not self._between_claims.is_set()

    def poke(self) -> None:
        self._wake(may_have_work=True)

    def suspend(self) -> None:
        """Claim no ordinary job until `resume`."""
        self._suspended = True

    def resume(self) -> None:
        self._suspended = False
        self._wake()

    def _wake(self, may_have_work: bool = False) -> None:
        self._may_have_work |= may_have_work
        if self._may_have_work:
            self._writer.wake(self)

    async def claim_suspect(self, suspect: Row) -> Row | None:
        """The job as it was claimed, if there is a slot and its limits admit it."""
        while not self._between_claims.is_set():
            await self._between_claims.wait()
        if not (self._slots.has_room(self._queue) and self._may_claim()):
            return None
        request = self._request(self._settings.definitions, 1)._replace(suspect=suspect.id)
        reservation = self._reserve()
        claimed = Claimed([], False, None)
        try:
            claimed = await self._store.write(partial(claim.claim_and_admit, request))
        finally:
            self._fill(reservation, claimed)
            self._allow_next_claim()
        return claimed.runs[0][0] if claimed.runs else None

    def take(self) -> Write | None:
        if self._suspended or not (self._between_claims.is_set() and self._may_claim()):
            return None
        if not (slots := self._slots.ask(self._queue, self._most)):
            return None
        self._may_have_work = False
        kinds = self._with_processes if self._idle_processes.count > 0 else self._without_processes
        if self._idle_processes.kinds and kinds is self._without_processes:
            self._idle_processes.when_free(self.poke)
        if not kinds.all:
            return None
        reservation = self._reserve(processes=slots)
        processes = reservation.processes
        if processes and (self._found_only_processes or not self._without_processes.all):
            slots = processes  # to pick more would only lock jobs that cannot start
        admits = not kinds.plain or (self._admitting and bool(kinds.special))
        request = self._request(kinds.all if admits else kinds.plain, slots)._replace(
            after=self._position.after(),
            in_process=self._idle_processes.kinds,
            processes=processes,
            width=self._width,
            expect_room=admits and self._expect_room,
            expect_most_kinds=self._expect_most_kinds,
        )
        sent = _Sent(reservation, time.monotonic(), request, kinds, admits)
        if admits:
            work, access = partial(claim.claim_and_admit, request), Access.TRANSACTION
        else:
            work, access = partial(claim.claim, request, kinds.special), Access.ONE_WRITE
        done, failed = partial(self._claimed, sent), partial(self._failed, sent)
        alone, takes_back = self._gates_were_busy, request.expect_room
        return Write(work, access, done, failed, alone=alone, takes_slots_back=takes_back)

    def _claimed(self, sent: "_Sent", claimed: Claimed) -> None:
        request, special = sent.request, sent.kinds.special
        self.loop.recovered()
        self._fill(sent.reservation, claimed)
        # A claim looks at each job that it asks for, even if it has no room for their arguments.
        self._most = min(2 * len(claimed.runs) + 1, MAX_CLAIM) if claimed.was_heavy else MAX_CLAIM
        self._position.moved(request, claimed, time.monotonic() - sent.at)
        if claimed.runs:
            self._width = claimed.width
        self._expect_room = claimed.had_room
        more = claimed.more or request.after is not None  # or else the front has not been seen
        found = {run[0].kind for run in claimed.runs}
        self._expect_most_kinds = claimed.more and 4 * len(found) >= len(request.definitions)
        self._gates_were_busy = claimed.gates_were_busy
        if sent.admits:
            self._admitting = claimed.gates_were_busy or not found.isdisjoint(special)
            self._found_only_processes = bool(found) and found <= request.in_process
        elif special and not claimed.runs:  # a job that needs admitting may be in the way
            self._admitting = more = True
        self._may_have_work |= more
        self._allow_next_claim()
        if self._limited and not more and time.monotonic() >= self._pass_over_due:
            self._must_pass_over = True
            self.loop.wake()

    def _failed(self, sent: "_Sent", error: Exception) -> None:
        self._slots.fill(sent.reservation, [], {}, start=False)
        self._may_have_work = True
        pause = 0 if isinstance(error, Contended) else self.loop.failed(error)
        asyncio.get_running_loop().call_later(pause, self._allow_next_claim)

    def _reserve(self, processes: int = 0) -> Reservation:
        self._between_claims.clear()
        return self._slots.reserve(self._queue, processes)

    def _fill(self, reservation: Reservation, claimed: Claimed) -> None:
        self._slots.fill(reservation, claimed.runs, claimed.not_before, start=self._may_claim())

    def _allow_next_claim(self) -> None:
        self._between_claims.set()
        if self._slots.free(self._queue) > 0:
            self._wake()

    async def _pass_over_locked_jobs(self) -> None:
        """Each poll finds such a job available, and so leads here again."""
        if self._must_pass_over:
            self._must_pass_over = False
            self._pass_over_due = time.monotonic() + self._settings.poll_interval / 2
            if awake := await self._store.read(waitlists.awake(self._queue, self._limited)):
                await self._store.write(partial(waitlists.pass_over, self._queue, awake))

    def _request(self, definitions: Mapping[str, Definition], slots: int) -> Request:
        settings = self._settings
        return Request(
            settings.id,
            settings.lease_micros,
            self._queue,
            definitions,
            slots,
            scope=settings.scope,
        )


class _Kinds(NamedTuple):
    """`plain` are claimed in one statement. `special` are picked first, and then admitted."""

    all: Mapping[str, Definition]
    plain: Mapping[str, Definition]
    special: list[str]

    @classmethod
    def of(cls, tasks: Mapping[str, Definition], in_process: frozenset[str]) -> "_Kinds":
        # If every kind needs a process, the claim's own limit is enough to count them.
        counted = () if in_process == tasks.keys() else in_process
        special = [kind for kind, task in tasks.items() if task.needs_admission or kind in counted]
        return cls(tasks, {kind: tasks[kind] for kind in tasks if kind not in special}, special)


class _Sent(NamedTuple):
    """A claim that is under way."""

    reservation: Reservation
    at: float
    request: Request
    kinds: _Kinds
    admits: bool
