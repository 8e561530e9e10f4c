"""Polling: one query that finds whatever a notification would have announced."""

from collections.abc import Callable

from queue_runtime.client.events import Events, EventType, logger
from queue_runtime.client.loops import Loop
from queue_runtime.model.row import State
from queue_runtime.operations.maintenance.poll import PollResult
from queue_runtime.operations.maintenance.poll import read as read_poll
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Topic, queue_topic
from queue_runtime.storage.store import Store
from queue_runtime.worker.attempt.attempt import Attempt, Stop
from queue_runtime.worker.leadership import Leadership
from queue_runtime.worker.settings import Settings
from queue_runtime.worker.slots import Slots


class Poller:
    def __init__(
        self,
        settings: Settings,
        store: Store,
        slots: Slots,
        leadership: Leadership,
        events: Events,
        on_suspects: Callable[[], None],
    ) -> None:
        self.loop = Loop("polling", self.poll)
        self._settings = settings
        self._store = store
        self._slots = slots
        self._leadership = leadership
        self._events = events
        self._on_suspects = on_suspects
        self._paused: set[str] = set()
        self._strays: dict[tuple[int, int], int] = {}

    async def poll(self) -> float:
        settings = self._settings
        running = self._slots.running  # claimed before the query, so it must show them
        polled = await self._store.read(read_poll(settings.id, settings.served))
        self._store.notifier.publish(
            [*map(queue_topic, polled.ready), *[Topic.WAKE_UP] * polled.wake_ups_due]
        )
        self._leadership.saw(polled)
        if polled.suspects:
            self._on_suspects()
        for queue in sorted(polled.paused ^ self._paused):
            event = EventType.QUEUE_PAUSED if queue in polled.paused else EventType.QUEUE_RESUMED
            self._events.emit(event, queue=queue, worker=settings.id)
        self._paused = polled.paused
        for attempt in running:
            phase = attempt.phase
            if not phase.is_over and (phase.is_overrunning or not phase.stopped):
                await self._check(attempt, polled)
        await self._release_strays(polled)
        return min(settings.poll_interval, settings.lease / 2)

    async def _check(self, attempt: Attempt, polled: PollResult) -> None:
        """A batch goes on while any of its jobs is wanted; the fence deals with the others."""
        claims = [polled.claims.get(row.id, (0, False)) for row in attempt.rows]
        wanted = [
            not cancelled
            for row, (token, cancelled) in zip(attempt.rows, claims, strict=True)
            if token == row.token
        ]
        if len(wanted) < len(claims) and (attempt.is_exclusive or not wanted):
            if not await self._completed_itself(attempt):
                logger.warning("job %d was taken from this worker; stopping it", attempt.rows[0].id)
                attempt.stop(Stop.LOST)
        elif wanted and not any(wanted):
            attempt.stop(Stop.CANCEL)
        elif (deadline := attempt.deadline) and deadline <= polled.now:  # the clock has jumped
            attempt.stop(Stop.DEADLINE)

    async def _completed_itself(self, attempt: Attempt) -> bool:
        if not attempt.completed_itself:
            return False
        claimed = attempt.rows[0]
        found = await self._store.read(rows.fetch([claimed.id], args=False))
        return all((row.token, row.state) == (claimed.token, State.COMPLETED) for row in found)

    async def _release_strays(self, polled: PollResult) -> None:
        """A claim can commit although its reply is lost. Nothing else would free those jobs."""
        slots = self._slots
        unknown = {(id, token) for id, (token, _) in polled.claims.items()} - slots.claims
        strays = {c for c in unknown if c in self._strays and slots.has_answers_to(self._strays[c])}
        self._strays = {c: self._strays.get(c, slots.claims_started) for c in unknown}
        if strays:
            found = await self._store.read(rows.fetch([id for id, _ in strays]))
            lost = [row for row in found if (row.id, row.token) in strays]
            slots.release(lost)
