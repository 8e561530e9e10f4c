"""A worker's slots: what takes up each one, from a claim until its outcome is on its way.

The claimer reserves free slots, and fills them with the jobs that it has claimed. The executor runs
those. As each attempt ends, its outcomes go to the completer, and its slot is free again.
"""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from queue_runtime.client.events import EventType, logger
from queue_runtime.model.outcomes import Outcome, PendingOutcome, Released
from queue_runtime.model.row import Row
from queue_runtime.worker.attempt.attempt import Attempt, Services, Stop
from queue_runtime.worker.attempt.executor import Executor
from queue_runtime.worker.attempt.outcomes import outcomes_of
from queue_runtime.worker.completer import Completer
from queue_runtime.worker.processes.pool import IdleProcesses
from queue_runtime.worker.reporter import Reporter
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.shared_resources import Share


class Reservation(NamedTuple):
    """A claim that is under way. `processes` are the idle child processes set aside for it."""

    number: int
    queue: str
    processes: int


@dataclass(slots=True)
class _Queue:
    on_room: Callable[[bool], None]
    share: Share | None
    busy: int = 0
    knows_of_room: bool = False
    """Whether `on_room` has been called since the last claim asked for slots."""


class Slots:
    def __init__(
        self,
        settings: Settings,
        services: Services,
        idle_processes: IdleProcesses,
        executor: Executor,
        completer: Completer,
        reporter: Reporter,
    ) -> None:
        self.attempts: set[Attempt] = set()
        self.attempts_started = 0
        self.claims_started = 0
        self._settings = settings
        self._services = services
        self._idle_processes = idle_processes
        self._executor = executor
        self._completer = completer
        self._reporter = reporter
        self._queues: dict[str, _Queue] = {}
        self._reservations: set[int] = set()
        self._left_running: dict[int, Attempt] = {}

    @property
    def running(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if not attempt.phase.is_over]

    @property
    def busy(self) -> dict[str, int]:
        """The slots in use in each queue that is served, or that still has a job running."""
        in_use = {name: queue.busy for name, queue in self._queues.items() if queue.busy}
        return dict.fromkeys(self._settings.queues, 0) | in_use

    @property
    def is_idle(self) -> bool:
        return not (self.attempts or self._completer.pending or self._reservations)

    @property
    def claims(self) -> set[tuple[int, int]]:
        """The id and token of each job that this worker knows it holds."""
        held = [row for attempt in self.attempts for row in attempt.claimed]
        held += [pending.row for pending in self._completer.pending]
        return {(row.id, row.token) for row in held}

    @property
    def past_timeout(self) -> list[int]:
        """The ids of the jobs whose handlers have run on past their timeout."""
        attempts = self.attempts.union(self._left_running.values())
        late = [attempt for attempt in attempts if attempt.phase.stopped is Stop.TIMEOUT]
        return sorted(row.id for attempt in late for row in attempt.claimed)

    def has_answers_to(self, claims: int) -> bool:
        """Whether the first so many claims are all over."""
        return all(number > claims for number in self._reservations)

    def open(self, queue: str, on_room: Callable[[bool], None], share: Share | None) -> None:
        """`on_room` hears that a slot is free, and whether a job may have become available too."""
        self._queues[queue] = _Queue(on_room, share)

    def free(self, queue: str) -> int:
        return self._settings.queues.get(queue, 0) - self._queues[queue].busy

    def has_room(self, queue: str) -> bool:
        share = self._queues[queue].share
        return self.free(queue) > 0 and not (share and share.is_exhausted)

    def ask(self, queue: str, most: int) -> int:
        """How many slots a claim may fill now. With 0, `on_room` is called when there are some."""
        self._queues[queue].knows_of_room = False
        count = min(self.free(queue), most)
        if count <= 0 or self._completer.is_behind:
            return 0
        share = self._queues[queue].share
        return share.take(count) if share else count

    def offer_room(self) -> None:
        """The completer is no longer behind."""
        for queue in self._queues.values():
            queue.on_room(False)

    def reserve(self, queue: str, processes: int = 0) -> Reservation:
        """A claim begins. However it ends, `fill` follows."""
        self.claims_started += 1
        self._reservations.add(self.claims_started)
        return Reservation(self.claims_started, queue, self._idle_processes.take(processes))

    def fill(
        self,
        reservation: Reservation,
        runs: Sequence[list[Row]],
        not_before: Mapping[int, float],
        *,
        start: bool,
    ) -> None:
        """The claim is over. Each run is the jobs of one attempt, which starts or is released."""
        count = len(runs) if start else 0
        if share := self._queues[reservation.queue].share:
            count = share.fill(count)
        self.release([row for run in runs[count:] for row in run])
        if count:
            self._start(reservation.queue, runs[:count], not_before)
        if in_process := self._idle_processes.kinds:
            used = sum(run[0].kind in in_process for run in runs[:count])
            self._idle_processes.add(reservation.processes - used)
        self._reservations.remove(reservation.number)

    def _start(
        self, queue: str, runs: Sequence[list[Row]], not_before: Mapping[int, float]
    ) -> None:
        definitions, services = self._settings.definitions, self._services
        attempts = [Attempt(run, definitions[run[0].kind], services) for run in runs]
        for attempt in attempts if not_before else ():
            attempt.not_before = not_before.get(attempt.claimed[0].id)
        self.attempts.update(attempts)
        self.attempts_started += len(attempts)
        self._queues[queue].busy += len(attempts)
        self._executor.start(attempts, self._ended)
        asyncio.get_running_loop().call_soon(_start_timeouts, attempts)

        jobs, events = [row for run in runs for row in run], services.registry.events
        self._reporter.count_started(queue, jobs)
        for row in jobs if events.listeners else ():
            events.emit(EventType.JOB_STARTED, row, worker=self._settings.id)

    def _ended(self, attempt: Attempt, outcomes: Sequence[Outcome], duration: float) -> None:
        self.attempts.remove(attempt)
        if attempt.phase.stopped or attempt.lines_logged:
            self._services.on_end(attempt)
        keep, notes = attempt.definition.keep, attempt.unstored_notes
        for index, row in enumerate(attempt.claimed):
            self._completer.add(
                PendingOutcome(
                    row, outcomes[index], keep, notes, duration, attempt.completed_itself
                )
            )
        queue = self._queues[row.queue]
        queue.busy -= 1
        if queue.share:
            queue.share.vacate()
        may_wake_another = not row.is_plain  # such as the next of its group
        if may_wake_another or not queue.knows_of_room:
            queue.knows_of_room = True
            queue.on_room(may_wake_another)

    def abandon(self) -> None:
        """Stop waiting for handlers. Their jobs are released, or else left to their lease.

        A job is not released while its thread lives, or while it could break an order or a limit.
        """
        for attempt in self.running:
            self.attempts.remove(attempt)
            logger.warning("the handler of job %d did not stop in time", attempt.claimed[0].id)
            if attempt.side_work.shielded or attempt.is_exclusive:
                self._left_running |= {row.id: attempt for row in attempt.claimed}
            elif attempt.phase.has_timed_out:
                outcomes = outcomes_of(attempt, None, None)
                for row, outcome in zip(attempt.claimed, outcomes, strict=True):
                    self._completer.add(PendingOutcome(row, outcome, attempt.definition.keep))
            else:
                self.release(attempt.claimed)
            attempt.abandon()
            self._services.on_end(attempt)

    def release(self, jobs: Collection[Row]) -> None:
        """Give back jobs whose handlers never started, or are beyond waiting for."""
        for row in (row for row in jobs if row.id not in self._left_running):
            keep = self._settings.definitions[row.kind].keep
            self._completer.add(PendingOutcome(row, Released(), keep))


def _start_timeouts(attempts: Sequence[Attempt]) -> None:
    """This runs after each handler has begun, so one that never waits needs no timer."""
    for attempt in attempts:
        if not (attempt.phase.is_over or attempt.waits_for_process):
            attempt.start_timeout()
