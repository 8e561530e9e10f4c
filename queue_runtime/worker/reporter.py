"""Storing what a worker reports besides outcomes: progress, slow steps, and counts of attempts."""

import asyncio
import secrets
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from functools import partial
from itertools import groupby
from operator import attrgetter

from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.model.activity import Tally, bucket_of
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs import complete
from queue_runtime.operations.workers import activity
from queue_runtime.operations.workers.activity import Tallies
from queue_runtime.operations.workflows.steps import RunningStep, store_running
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import BatchedOperation, Writer
from queue_runtime.values import SECOND
from queue_runtime.worker.attempt.attempt import Attempt

NOTES_INTERVAL = 0.1
TALLY_INTERVAL = 2.0
SLOW_STEP = 0.5
"""Seconds. A step that has run for less will be stored before anyone could look at it."""

_NOTES = BatchedOperation(complete.store_notes, complete.access_for_notes)
_kind = attrgetter("kind")


class Reporter:
    def __init__(
        self, worker: str, store: Store, writer: Writer, running: Callable[[], Iterable[Attempt]]
    ) -> None:
        self.loop = Loop("storing progress", self._step)
        self._worker = worker
        self._store = store
        self._writer = writer
        self._running = running
        self._tallies: defaultdict[tuple[str, str], Tally] = defaultdict(Tally)
        self._name = secrets.token_hex(8)
        self._slow_steps: list[RunningStep] = []
        self._reports = 0
        self._unconfirmed: Tallies = {}
        """The latest report, until it is known to be stored."""
        self._tallied_at = time.monotonic()

    def count_started(self, queue: str, jobs: Collection[Row]) -> None:
        for kind, rows in groupby(jobs, _kind):
            waits = [(row.attempted_at or 0) - row.due for row in rows]
            tally = self._tallies[queue, kind]
            tally.started += len(waits)
            tally.waited += sum(waits)

    def count_completed(self, job: Row, duration: float) -> None:
        tally = self._tallies[job.queue, job.kind]
        tally.completed += 1
        tally.run_times[bucket_of(duration)] += 1

    def count_failed(self, job: Row, duration: float | None = None) -> None:
        """With no `duration`, it was discarded without being run here."""
        self._tallies[job.queue, job.kind].failed += 1
        if duration is not None:
            self.count_run(job, duration)

    def count_run(self, job: Row, duration: float) -> None:
        self._tallies[job.queue, job.kind].run_times[bucket_of(duration)] += 1

    async def store_notes(self, *attempts: Attempt) -> None:
        """A job that another transaction has locked is not waited for: that may be the handler."""
        noted = {a: new for a in attempts if (new := a.unstored_notes) and not a.phase.is_over}
        if noted:
            report = {row.id: (row.token, new) for a, new in noted.items() for row in a.rows}
            written = await self._writer.submit(_NOTES, report)
            for attempt, new in noted.items():
                if written.issuperset([row.id for row in attempt.rows]):
                    attempt.stored_notes = new

    async def store_tallies(self) -> None:
        """A report that fails is sent again as it was, and later counts gather behind it."""
        self._tallied_at = time.monotonic()
        await self._send_report()
        if self._tallies and not self._unconfirmed:
            self._unconfirmed, self._tallies = self._tallies, defaultdict(Tally)
            self._reports += 1
            await self._send_report()

    async def _send_report(self) -> None:
        if report := self._unconfirmed:
            await self._store.write(partial(activity.report, self._name, self._reports, report))
            if self._unconfirmed is report:  # a shutdown may have sent it, and then another
                self._unconfirmed = {}

    async def _store_slow_steps(self) -> None:
        slow: list[RunningStep] = []
        for attempt in self._running():
            job, flow = attempt.rows[0], attempt.flow or attempt.steps_elsewhere
            for name, (began, ran) in flow.running_steps().items() if flow else ():
                if ran >= SLOW_STEP:
                    at = (job.attempted_at or 0) + round(began * SECOND)
                    slow.append(RunningStep(job.id, job.token, name, at))
        if (slow := sorted(slow)) != self._slow_steps:
            await self._store.write(partial(store_running, self._worker, slow), Access.ONE_WRITE)
            self._slow_steps = slow

    async def _step(self) -> float:
        if time.monotonic() - self._tallied_at >= TALLY_INTERVAL:
            await self.store_tallies()
            await self._store_slow_steps()
        if noted := [attempt for attempt in self._running() if attempt.unstored_notes]:
            await self.store_notes(*noted)
            await asyncio.sleep(NOTES_INTERVAL)
            return 0
        return TALLY_INTERVAL
