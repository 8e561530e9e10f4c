"""Standing for leader."""

import time
from functools import partial

from queue_runtime.client.events import Events, EventType, logger
from queue_runtime.client.loops import Loop
from queue_runtime.driver import Access
from queue_runtime.operations.maintenance.poll import PollResult
from queue_runtime.operations.workers import leader
from queue_runtime.storage.store import Store
from queue_runtime.values import micros
from queue_runtime.worker.settings import Settings


class Leadership:
    def __init__(self, settings: Settings, store: Store, events: Events) -> None:
        self.loop = Loop("leader election", self.step)
        self.duties: list[Loop] = []
        self._settings = settings
        self._store = store
        self._events = events
        self._term = settings.renew_interval * 4
        self._until = 0.0
        self._abstain_until = 0.0
        self._announced = False
        self._voting = False
        self._vacancy = True
        self._asked_to_resign = False
        self._standing = settings.leader

    @property
    def is_leader(self) -> bool:
        return time.monotonic() < self._until

    def saw(self, polled: PollResult) -> None:
        self._vacancy = polled.vacancy
        self._asked_to_resign = polled.resigning == self._settings.id
        if self._vacancy or self._asked_to_resign:
            self.loop.wake()

    def withdraw(self) -> None:
        """For good: the worker is stopping."""
        self._standing = False
        self.loop.wake()

    @property
    def has_withdrawn(self) -> bool:
        """Or has failed to, in which case its term will run out."""
        return bool(self.loop.fault) or not (self._standing or self._announced or self._voting)

    async def step(self) -> float | None:
        worker, started = self._settings.id, time.monotonic()
        self._voting = True
        try:
            if self._asked_to_resign or (self._announced and not self._standing):
                self._until = 0.0
                await self._store.write(partial(leader.resign, worker), Access.ONE_WRITE)
                self._asked_to_resign = False
                # Long enough for a successor that only polls. With none, this worker returns.
                self._abstain_until = started + 1.5 * self._settings.poll_interval
            elif (
                self._standing
                and started >= self._abstain_until
                and (self._vacancy or self._announced)
            ):
                self._vacancy = False
                work = partial(leader.stand, worker, micros(self._term, "term"))
                leads = await self._store.write(work, Access.ONE_WRITE)
                self._announce()  # the term may have run out meanwhile, and put the duties to sleep
                self._until = started + self._term if leads else 0.0
        finally:
            self._voting = False
            self._announce()
        return self._settings.renew_interval if self._announced else None

    def _announce(self) -> None:
        if self._announced != self.is_leader:
            self._announced = self.is_leader
            worker = self._settings.id
            logger.info(
                "worker %s is %s the leader", worker, "now" if self._announced else "no longer"
            )
            event = EventType.LEADER_ELECTED if self._announced else EventType.LEADER_RESIGNED
            self._events.emit(event, worker=worker)
            for duty in self.duties:
                duty.wake()
