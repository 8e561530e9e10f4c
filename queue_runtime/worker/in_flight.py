"""The attempts that a worker holds, from their claim until their outcome is stored."""

import asyncio
from collections.abc import Callable, Collection, Sequence

from queue_runtime.client.events import EventType, logger, report_discards
from queue_runtime.client.registry import Registry
from queue_runtime.model.outcomes import Outcome, Released
from queue_runtime.model.row import Row
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import Writer
from queue_runtime.worker.attempt.attempt import Attempt, Phase, Services, Stop
from queue_runtime.worker.attempt.logs import JobLogs
from queue_runtime.worker.attempt.outcomes import ErrorHooks
from queue_runtime.worker.attempt.runner import RemoteExecutor, Runner
from queue_runtime.worker.completer import Completer, PendingOutcome, Reporter
from queue_runtime.worker.context import Context
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.stuck import Stuck


class InFlight:
    """Starts attempts, passes their outcomes to the completer, and frees their slots."""

    def __init__(
        self,
        settings: Settings,
        registry: Registry,
        own: Store,
        shared: Store,
        deps: object,
        remote: RemoteExecutor,
    ) -> None:
        """`own` is the worker's connections, and `shared` those that handlers use."""
        self.attempts: set[Attempt] = set()
        self.left_running: set[int] = set()
        self.busy: dict[str, int] = {}
        """Slots in use, by queue."""
        self.claims_started = 0
        self.claims_in_flight: set[int] = set()
        self.on_room: dict[str, Callable[[bool], None]] = {}
        """What to call when a queue can take a job, with whether one may have become available."""
        self.on_free_slot: dict[str, Callable[[], None]] = {}
        """For queues whose slots are shared with other runtimes."""
        self.started = 0
        self.writer = writer = Writer(own, shared)
        self.reads = Writer(shared, shared)
        self.reporter = reporter = Reporter(own, writer, self.attempts)
        self.completer = Completer(
            settings.id, own, writer, registry.events, reporter, self._caught_up
        )
        self._settings = settings
        self._events = registry.events
        self.stuck = Stuck(settings.id, registry.events)
        self.hooks = ErrorHooks(registry.on_error)
        self._logs = None if registry.job_logs is None else JobLogs(registry.job_logs, writer)
        self._services = Services(
            registry=registry,
            store=shared,
            writer=writer,
            reads=self.reads,
            deps=deps,
            shard=settings.shard,
            make_context=Context,
            notes_changed=reporter.loop.wake,
            store_notes=reporter.store_notes,
            on_stop=self.stuck.told_to_stop,
            keep_log=self._logs.keep if self._logs else None,
        )
        self._runner = Runner(self.hooks, self._ended, remote)
        self._timers: dict[Attempt, asyncio.TimerHandle] = {}
        self._loop = asyncio.get_running_loop()
        self._store = own
        own.on_discards = self._discarded

    @property
    def running(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if not attempt.phase.is_over]

    @property
    def is_idle(self) -> bool:
        return not (self.attempts or self.completer.unwritten or self.claims_in_flight)

    @property
    def claims(self) -> set[tuple[int, int]]:
        """The id and token of each job that this worker knows it holds."""
        held = [row for attempt in self.attempts for row in attempt.claimed]
        held += [item.row for item in self.completer.unwritten]
        return {(row.id, row.token) for row in held}

    def start(self, queue: str, runs: list[list[Row]]) -> None:
        started = [
            Attempt(run, self._settings.definitions[run[0].kind], self._services) for run in runs
        ]
        self.attempts.update(started)
        self.started += len(started)
        self.busy[queue] = self.busy.get(queue, 0) + len(started)
        for attempt in started:
            attempt.phase = Phase(self._loop.create_task(self._runner.run(attempt)))
        self._loop.call_soon(self._start_timers, started)

        jobs = [row for run in runs for row in run]
        tally = self.reporter.tallies[queue]
        tally.started += len(jobs)
        tally.waited += sum([(row.attempted_at or 0) - row.due for row in jobs])
        for row in jobs if self._events.listeners else ():
            self._events.emit(EventType.JOB_STARTED, row, worker=self._settings.id)

    def _start_timers(self, started: list[Attempt]) -> None:
        """This runs after each handler's first turn, so one that never waits needs no timer."""
        for attempt in started:
            if attempt.phase.is_over or attempt.waits_for_process:
                continue
            if timeout := attempt.timeout:
                self._timers[attempt] = self._loop.call_later(timeout, attempt.stop, Stop.TIMEOUT)

    def _ended(self, attempt: Attempt, outcomes: Sequence[Outcome], duration: float) -> None:
        self.attempts.remove(attempt)
        if timer := self._timers.pop(attempt, None):
            timer.cancel()
        if attempt.phase.stopped:
            self.stuck.ended(attempt)
        if self._logs:
            self._logs.ended(attempt)
        keep, notes = attempt.definition.keep, attempt.unstored_notes
        for index, row in enumerate(attempt.claimed):
            self.completer.add(
                PendingOutcome(
                    row, outcomes[index], keep, notes, duration, attempt.completed_itself
                )
            )
        self.busy[row.queue] -= 1
        if self.on_free_slot:
            self.on_free_slot[row.queue]()
        self.on_room[row.queue](not row.is_plain)  # its end may wake the next of its group

    def _caught_up(self) -> None:
        for has_room in self.on_room.values():
            has_room(False)

    async def _discarded(self, jobs: list[Row]) -> None:
        """Those that this worker ran are reported with their outcome, which knows more."""
        own = self.claims
        others = [job for job in jobs if (job.id, job.token) not in own]
        for job in others:
            self.reporter.tallies[job.queue].failed += 1
        await report_discards(self._store, self._events, others, self._settings.id)

    def abandon(self) -> None:
        """Stop waiting for handlers. Their jobs are released, or else left to their lease.

        A job is not released while its thread lives, or while it could break an order or a limit.
        """
        self.hooks.close()
        for attempt in self.running:
            self.attempts.remove(attempt)
            logger.warning("the handler of job %d did not stop in time", attempt.claimed[0].id)
            if attempt.side_work.held or attempt.is_exclusive:
                self.left_running.update(row.id for row in attempt.claimed)
            else:
                self.give_back(attempt.claimed)
            attempt.abandon()
            self.stuck.ended(attempt)

    def give_back(self, jobs: Collection[Row]) -> None:
        """Release jobs whose handlers never started, or are beyond waiting for."""
        for row in (row for row in jobs if row.id not in self.left_running):
            keep = self._settings.definitions[row.kind].keep
            self.completer.add(PendingOutcome(row, Released(), keep))
