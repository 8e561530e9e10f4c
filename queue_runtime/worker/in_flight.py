"""The attempts that a worker holds, from their claim until their outcome is stored."""

import asyncio
import logging
from collections.abc import Callable, Collection, Sequence

from queue_runtime.client.discards import report_discards
from queue_runtime.client.engine import Engine
from queue_runtime.client.events import EventType
from queue_runtime.model.outcomes import Released
from queue_runtime.model.row import Row
from queue_runtime.storage.store import Store
from queue_runtime.worker.context import Context
from queue_runtime.worker.execution.attempt import Attempt, Stop, Surroundings
from queue_runtime.worker.reporter import Reporter
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.settler import Settler

logger = logging.getLogger("queue_runtime")

FEW_SLOTS = 10


class InFlight:
    """Starts attempts, passes their outcomes to the settler, and frees their slots."""

    def __init__(
        self, settings: Settings, engine: Engine, own: Store, shared: Store, deps: object
    ) -> None:
        """`own` is the worker's connections, and `shared` those that handlers use."""
        self.attempts: set[Attempt] = set()
        self.left_running: set[int] = set()
        self.busy: dict[str, int] = {}
        """Slots in use, by queue."""
        self.claims_started = 0
        self.claims_in_flight: set[int] = set()
        self.on_room: dict[str, Callable[[], None]] = {}
        self.reporter = Reporter(own, self.attempts)
        self.settler = Settler(settings.id, own, engine.events, self.reporter, self._settled)
        self._settings = settings
        self._events = engine.events
        self._surroundings = Surroundings(engine, shared, deps, Context, self.reporter.loop.wake)
        self._loop = asyncio.get_running_loop()
        self._store = own
        own.on_discards = self._discarded

    @property
    def running(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if not attempt.finished]

    @property
    def is_idle(self) -> bool:
        return not (self.attempts or self.claims_in_flight)

    def start(self, queue: str, runs: list[list[Row]]) -> None:
        started = [
            Attempt(
                run, self._settings.definitions[run[0].kind], self._surroundings, self._finished
            )
            for run in runs
        ]
        self.attempts.update(started)
        self.busy[queue] = self.busy.get(queue, 0) + len(started)
        for attempt in started:
            attempt.task = self._loop.create_task(attempt.run())
        self._loop.call_soon(self._start_timers, started)

        jobs = [row for run in runs for row in run]
        tally = self.reporter.tallies[queue]
        tally.started += len(jobs)
        tally.waited += sum([(row.attempted_at or 0) - row.run_at for row in jobs])
        for row in jobs if self._events.listeners else ():
            self._events.emit(EventType.JOB_STARTED, row, worker=self._settings.id)

    def _start_timers(self, started: list[Attempt]) -> None:
        """This runs after each handler's first turn, so one that never waits needs no timer."""
        for attempt in started:
            if not attempt.finished and (timeout := attempt.definition.timeout):
                attempt.timer = self._loop.call_later(timeout, attempt.stop, Stop.TIMEOUT)

    def _finished(self, attempt: Attempt) -> None:
        if attempt.timer:
            attempt.timer.cancel()
        attempt.task = None
        # A grouped job's successor may outrank all that is available, but is not on offer until
        # the outcome is stored. With few slots that order shows, so the slot waits for it.
        row = attempt.rows[0]
        if row.group_key and self._settings.queues.get(row.queue, 0) <= FEW_SLOTS:
            attempt.keeps_slot = True
        else:
            self._free(row.queue)
        self.settler.add(attempt)

    def _free(self, queue: str) -> None:
        self.busy[queue] -= 1
        self.on_room[queue]()

    def _settled(self, attempts: Sequence[Attempt]) -> None:
        self.attempts.difference_update(attempts)
        for attempt in attempts:
            if attempt.keeps_slot:
                self._free(attempt.rows[0].queue)
        for wake in self.on_room.values():
            wake()

    async def _discarded(self, jobs: list[Row]) -> None:
        """Those that this worker ran are reported with their outcome, which knows more."""
        own = {(row.id, row.token) for attempt in self.attempts for row in attempt.claimed}
        others = [job for job in jobs if (job.id, job.token) not in own]
        for job in others:
            self.reporter.tallies[job.queue].failed += 1
        await report_discards(self._store, self._events, others, self._settings.id)

    def abandon(self) -> None:
        """Stop waiting for handlers. Their jobs are released, or else left to their lease.

        A job is not released while its thread lives, or while it could break an order or a limit.
        """
        for attempt in self.running:
            self.attempts.remove(attempt)
            logger.warning("the handler of job %d did not stop in time", attempt.claimed[0].id)
            if attempt.side_work.held or attempt.is_exclusive:
                self.left_running.update(row.id for row in attempt.claimed)
            else:
                self.give_back(attempt.claimed)
            attempt.abandon()

    def give_back(self, jobs: Collection[Row]) -> None:
        """Release jobs whose handlers never started, or are beyond waiting for."""
        for row in (row for row in jobs if row.id not in self.left_running):
            attempt = Attempt(
                [row], self._settings.definitions[row.kind], self._surroundings, self._finished
            )
            attempt.finished = True
            attempt.settle_as(Released())
            self.attempts.add(attempt)
            self.settler.add(attempt)
