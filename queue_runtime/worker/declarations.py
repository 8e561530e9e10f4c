"""Keeping the stored tasks, schedules, limits and hooks as the live workers declare them."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from queue_runtime.client.events import logger
from queue_runtime.client.loops import Loop
from queue_runtime.errors import Contended
from queue_runtime.model.published import Published
from queue_runtime.operations import published
from queue_runtime.operations.jobs import by_name, end_hooks
from queue_runtime.operations.limits import control as limits
from queue_runtime.operations.schedules import stored as schedules
from queue_runtime.operations.schedules import ticks
from queue_runtime.operations.workers import declarations
from queue_runtime.operations.workflows import divergence
from queue_runtime.storage.operation import BATCH_SIZE, chunks
from queue_runtime.storage.store import Store
from queue_runtime.worker.settings import Settings

_ROSTER_POLLS = 2
_UNPROMPTED_POLLS = 300
"""A worker with a very short lease can come, go and be forgotten between two readings."""


async def publish_tasks(store: Store, tasks: Mapping[str, Published]) -> None:
    """Jobs that were sent by name before this get their tasks' options too."""
    if outdated := await store.read(published.outdated(tasks)):
        await store.write(partial(published.publish, outdated))
    for kind in await store.read(by_name.waiting(tasks)):
        while await store.write(partial(by_name.complete, kind, tasks[kind])) == BATCH_SIZE:
            pass


class Declarations:
    """There can be thousands, so they are only compared when a worker has come or gone."""

    def __init__(self, settings: Settings, store: Store, fires_ticks: Callable[[], bool]) -> None:
        self.loop = Loop("keeping declarations", self._step)
        self._settings = settings
        self._allowances = settings.allowances
        self._store = store
        self._fires_ticks = fires_ticks
        self._seen: object = None
        self._roster: object = None
        self._roster_changed = False
        self._checks_owed = 0
        self._codes: dict[str, str] = {}
        self._checked_at = time.monotonic()

    def recheck(self) -> None:
        """Twice, because another worker may still be acting on what it read before the change."""
        self._checks_owed = 2

    async def wake_diverged(self) -> None:
        """Give this worker's code a try at the flows that other code could not replay."""
        self._codes = self._settings.codes_that_may_diverge
        if self._codes:
            for ids in chunks(await self._store.read(divergence.under_other_code(self._codes))):
                await self._store.write(partial(divergence.try_again, ids), patient=False)

    async def _step(self) -> float:
        settings, fires_ticks = self._settings, self._fires_ticks()
        declares = settings.plans or self._allowances or settings.hooks
        stale = time.monotonic() - self._checked_at > _UNPROMPTED_POLLS * settings.poll_interval
        if declares or self._codes or fires_ticks or stale:
            roster = await self._store.read(declarations.roster())
            if stale or (roster, fires_ticks) != self._seen:
                self._roster_changed |= self._roster not in (None, roster)
                self._seen, self._roster = (roster, fires_ticks), roster
                self.recheck()
            if self._checks_owed:
                await self._check(is_live=roster.get(settings.id, False), fires_ticks=fires_ticks)
        return _ROSTER_POLLS * settings.poll_interval

    async def _check(self, *, is_live: bool, fires_ticks: bool) -> None:
        self._checks_owed -= 1
        self._checked_at = time.monotonic()
        try:
            if fires_ticks:
                await self._awaken_schedules()
            if is_live:
                await self._restore_tasks()
            if is_live and self._allowances:
                await self._restore_limits()
            if is_live and self._settings.hooks:
                await self._restore_hooks()
            if is_live and self._settings.plans:
                await self._restore_schedules()
            if is_live and self._roster_changed:  # one that has left may have stopped some flows
                await self.wake_diverged()
                self._roster_changed = False
        except Exception as error:
            self.recheck()
            if not isinstance(error, Contended):
                raise

    async def _awaken_schedules(self) -> None:
        for names in chunks(await self._store.read(ticks.declared_again())):
            if await self._store.write(partial(ticks.awaken, names)) < len(names):
                self.recheck()  # some are locked

    async def _restore_tasks(self) -> None:
        tasks = self._settings.published
        won = await self._store.read(declarations.tasks_won(self._settings.id, tasks))
        await publish_tasks(self._store, {kind: tasks[kind] for kind in won})

    async def _restore_limits(self) -> None:
        store = self._store
        stored = await store.read(limits.all_terms())
        for name in await store.read(declarations.limits_won(self._settings.id, self._allowances)):
            allowance = self._allowances[name]
            if name not in stored or stored[name].declared != allowance:
                await store.write(partial(limits.declare, {name: allowance}), patient=False)
                logger.info("limit %r is again as this worker declares it", name)

    async def _restore_hooks(self) -> None:
        store, settings = self._store, self._settings
        if missing := await store.read(end_hooks.missing(settings.hooks)):
            await store.write(partial(end_hooks.declare, settings.id, missing), patient=False)

    async def _restore_schedules(self) -> None:
        store, plans = self._store, {plan.name: plan for plan in self._settings.plans}
        won = await store.read(declarations.schedules_won(self._settings.id, plans))
        for some in chunks([plans[name] for name in sorted(won)]):
            if outdated := await store.read(schedules.outdated(some, declared=True)):
                await store.write(partial(schedules.put, outdated, declared=True), patient=False)
                for plan in outdated:
                    logger.info("schedule %r is again as this worker declares it", plan.name)
