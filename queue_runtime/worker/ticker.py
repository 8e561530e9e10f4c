"""Firing the schedules that are due, in a loop of its own so that no delayed job waits for it."""

from collections.abc import Callable, Sequence
from functools import partial

from queue_runtime.client.log import logger
from queue_runtime.client.loops import Loop
from queue_runtime.errors import Contended, DatabaseUnavailable
from queue_runtime.operations.maintenance import schedules, ticks
from queue_runtime.storage.operation import chunks
from queue_runtime.storage.store import Store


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
