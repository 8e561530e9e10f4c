"""The background work that keeps jobs moving. The leader does most of it."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

from queue_runtime.client.events import Events, EventType, emit_with_arguments, logger
from queue_runtime.client.loops import Loop
from queue_runtime.errors import Contended, DatabaseUnavailable
from queue_runtime.operations.admin import checks
from queue_runtime.operations.fair_share import starvation
from queue_runtime.operations.jobs import wake_ups
from queue_runtime.operations.maintenance import prune, repair, timers
from queue_runtime.operations.schedules import stored as schedules
from queue_runtime.operations.schedules import ticks
from queue_runtime.operations.workers import crashes
from queue_runtime.storage.operation import BATCH_SIZE, chunks
from queue_runtime.storage.store import Store
from queue_runtime.values import SECOND
from queue_runtime.worker.declarations import Declarations
from queue_runtime.worker.leadership import Leadership
from queue_runtime.worker.lease import Lease
from queue_runtime.worker.settings import Settings

_POLLS = 2
_POLLS_WHILE_STARVED = 0.1


class StarvationGuard:
    def __init__(self, store: Store, poll_interval: float) -> None:
        self._store = store
        self._poll_interval = poll_interval
        self._after = dict.fromkeys(
            (starvation.FOR_WORKERS, starvation.AT_LIMITS), starvation.START
        )

    async def step(self) -> float:
        polls: float = _POLLS
        for waiting, after in self._after.items():
            found, self._after[waiting] = await self._store.read(starvation.find(waiting, after))
            for ids in found:
                await self._store.write(partial(starvation.bring_forward, ids))
                polls = _POLLS_WHILE_STARVED
        return polls * self._poll_interval


class Ticker:
    """It runs when it is woken. `on_moved` hears that the next tick is now a later one."""

    def __init__(
        self, store: Store, on_moved: Callable[[], None], on_dormant: Callable[[], None]
    ) -> None:
        self.loop = Loop("firing schedules", self._step)
        self._store = store
        self._on_moved = on_moved
        self._on_dormant = on_dormant

    async def _step(self) -> None:
        active, undeclared = await self._store.read(ticks.due())
        moved = 0
        for names in chunks(active, ticks.SCHEDULES_AT_ONCE):
            moved += await self._fire(names)
        for names in chunks(undeclared):
            try:
                moved += await self._store.write(partial(ticks.make_dormant, names))
            finally:
                self._on_dormant()  # a worker that declares them may have come since the reading
        if moved:
            self._on_moved()

    async def _fire(self, names: Sequence[str]) -> int:
        """A batch that fails is halved, until the schedule that is the cause stands alone."""
        try:
            moved, skipped = await self._store.write(partial(ticks.fire, names), patient=False)
        except DatabaseUnavailable:
            raise
        except Exception as error:
            if half := len(names) // 2:
                return await self._fire(names[:half]) + await self._fire(names[half:])
            if not isinstance(error, Contended):
                logger.exception("schedule %r cannot fire, so it is paused", names[0])
                await self._store.write(partial(schedules.suspend, names[0]))
            return 0
        for name, id in skipped:
            logger.info("schedule %r skipped a duplicate of job %d", name, id)
        return moved


GAP = 0.005
"""A pause between batches, in which others can write and more work gathers."""

_LOCKED = 0.1
"""How soon to look again at something that is due, but that another has in hand."""

# Slow chores are timed in poll intervals, so that one option sets a worker's whole pace.
PRUNE_POLLS = 2
TIDY_POLLS = 10
INSPECT_POLLS = 5
CHECK_POLLS = 30
SWEEP_POLLS = 300


class Maintenance:
    def __init__(
        self, settings: Settings, store: Store, leadership: Leadership, lease: Lease, events: Events
    ) -> None:
        self.retries = 0
        """How often, under a set clock, wake-ups that were put off have been made due."""
        self._works_alone = False
        self._pruning = asyncio.Lock()
        self._settings = settings
        self._store = store
        self._leadership = leadership
        self._lease = lease
        self._events = events
        self._tidy_due = 0.0
        self._sweep_due = time.monotonic() + SWEEP_POLLS * settings.poll_interval
        self._slowdowns: list[str] = []
        self._findings: list[str] = []
        self.waking = Loop("waking jobs", self.wake_jobs)
        self.scheduling = Loop("scheduling", self._schedule)
        self.declarations = declarations = Declarations(settings, store, self._schedules_here)
        self._ticker = Ticker(store, self.scheduling.wake, declarations.recheck)
        guard = StarvationGuard(store, settings.poll_interval)
        self._rescuing = Loop("rescuing", self._rescue)
        duties = [
            self._rescuing,
            Loop("watching fair share", partial(self._as_leader, guard.step)),
            Loop("pruning", partial(self._as_leader, self._prune)),
            Loop("inspecting the database", partial(self._as_leader, self._inspect), 30),
            Loop("checking the queues", partial(self._as_leader, self._check), 30),
        ]
        leadership.duties = [self.scheduling, declarations.loop, *duties]
        self.loops = [self.waking, self.scheduling, self._ticker.loop, declarations.loop, *duties]

    @property
    def warnings(self) -> list[str]:
        return [*self._slowdowns, *self._findings]

    def work_alone(self) -> None:
        """Move due jobs on and rescue others, leader or not. The last leader may have died."""
        self._works_alone = True
        self.scheduling.wake()
        self._rescuing.wake()

    async def _as_leader(self, duty: Callable[[], Awaitable[float]]) -> float | None:
        return await duty() if self._leadership.is_leader else None

    async def wake_jobs(self) -> float | None:
        wait = await self._store.read(wake_ups.next_due())
        if wait is None or (wait > 0 and not await self._overtake_set_clock()):
            return wait and max(wait / SECOND, GAP)
        taken = await self._store.write(wake_ups.consume)
        return 0 if taken else 4 * GAP  # another worker has them

    async def _overtake_set_clock(self) -> bool:
        """Locks go in real time, while a test's clock stands still. Gives whether more is due."""
        store = self._store
        if not (store.bound.clock and (ids := await store.read(wake_ups.ahead_of_set_clock()))):
            return False
        await asyncio.sleep(4 * GAP)
        async with self._pruning:  # which may be what holds the lock
            await store.write(partial(wake_ups.make_due, ids))
        self.retries += 1
        return True

    def _schedules_here(self) -> bool:
        return self._leadership.is_leader or self._works_alone

    async def _schedule(self) -> float | None:
        if not self._schedules_here():
            return None
        job, tick = await self._store.read(timers.next_due())
        if tick is not None and tick <= 0:
            self._ticker.loop.wake()
        if job is not None and job <= 0:
            return 0 if await self._promote() else _LOCKED
        waits = [wait / SECOND if wait > 0 else _LOCKED for wait in (job, tick) if wait is not None]
        await asyncio.sleep(min([GAP, *waits]))  # however often new delays are announced
        return min([self._settings.poll_interval, *waits]) - GAP

    async def _promote(self) -> bool:
        moved, keyless = await self._store.write(timers.promote)
        if keyless and not await self._promote_keyless(keyless):
            blocked = [id for id in keyless if not await self._promote_keyless([id])]
            await self._store.write(partial(timers.postpone_keyless, blocked))
        return bool(moved or keyless)

    async def _promote_keyless(self, ids: list[int]) -> bool:
        with contextlib.suppress(Contended):
            await self._store.write(partial(timers.promote_keyless, ids), patient=False)
            return True
        return False

    async def _rescue(self) -> float | None:
        if not self._schedules_here():
            return None
        settings = self._settings
        if leases := await self._store.read(repair.abandoned(settings.id)):
            # Reads go on through an outage of writes. Our own write shows whether there is one.
            await self._lease.renew()
            await asyncio.sleep(0.05)
            ids = [id for id, lease in leases.items() if self._lease.has_had_time(lease / SECOND)]
            if ids and await self._take_back(ids) == BATCH_SIZE:
                return 0
        return min(settings.poll_interval, settings.lease / 4)

    async def _take_back(self, ids: list[int]) -> int:
        lost, released = await self._store.write(partial(repair.rescue, ids))
        if lost:
            logger.warning("rescued %d jobs from workers whose lease expired", len(lost))
        for event, jobs in ((EventType.JOB_RESCUED, lost), (EventType.JOB_RELEASED, released)):
            await emit_with_arguments(self._store, self._events, event, jobs, self._settings.id)
        if lost:
            await self._store.write(partial(crashes.count_losses, lost))
        return len(lost) + len(released)

    async def _prune(self) -> float:
        started = time.monotonic()
        if not await self.prune_some():
            return PRUNE_POLLS * self._settings.poll_interval
        # Pausing for as long as it worked leaves half of the write lock to claims.
        return max(time.monotonic() - started, GAP)

    async def prune_some(self) -> bool:
        """Gives whether there may be more."""
        async with self._pruning:
            expired_by, ids = await self._store.read(prune.expired())
            more = bool(ids) and await self._store.write(partial(prune.prune, expired_by, ids)) > 0
            if (now := time.monotonic()) >= self._tidy_due:
                if await self._store.write(prune.tidy):
                    return True
                self._tidy_due = now + TIDY_POLLS * self._settings.poll_interval
            return more

    async def _inspect(self) -> float:
        settings, store = self._settings, self._store
        slowdowns = await store.bound.driver.slowdowns(store.database)
        if slowdowns and not self._slowdowns:
            logger.warning("%s", "; ".join(slowdowns))
        elif self._slowdowns and not slowdowns:
            logger.info("the database is no longer slowed down")
        self._slowdowns = slowdowns
        if time.monotonic() >= self._sweep_due:
            await self._end_deadlocks()
            if settings.repair:
                await self._repair()
            self._sweep_due = time.monotonic() + SWEEP_POLLS * settings.poll_interval
        return INSPECT_POLLS * settings.poll_interval

    async def _check(self) -> float:
        findings = await self._store.read(checks.examine(thorough=False))
        self._findings = [finding.detail for finding in findings]
        return CHECK_POLLS * self._settings.poll_interval

    async def _end_deadlocks(self) -> None:
        while circle := await self._store.read(repair.find_deadlocks()):
            if not await self._store.write(partial(repair.resolve_deadlock, circle)):
                return  # it is locked, or has changed

    async def _repair(self) -> None:
        for work, patient in await self._store.read(repair.find_repairs()):
            with contextlib.suppress(Contended):  # the next sweep finds it again
                await self._store.write(work, patient=patient)
            await asyncio.sleep(GAP)
