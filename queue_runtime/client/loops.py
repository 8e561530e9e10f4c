"""Background loops that sleep until they are woken or due, and the one that hears notifications."""

import asyncio
import contextlib
import contextvars
import logging
import math
from collections.abc import Awaitable, Callable, Sequence, Sized

from queue_runtime.client.events import logger
from queue_runtime.errors import DatabaseError
from queue_runtime.event_loop import start_task
from queue_runtime.storage.effects import Topic
from queue_runtime.storage.notifier import Notifier
from queue_runtime.storage.store import Store

FIRST_POLL = 0.02
SLOWEST_POLL = 0.5


class Loop:
    """`step` does some work, and gives the seconds until it should run again (None: when woken)."""

    def __init__(
        self, name: str, step: Callable[[], Awaitable[float | None]], max_backoff: float = 1.0
    ) -> None:
        self.name = name
        self.fault: str | None = None
        self.is_working = False
        self._is_finishing = False
        self._step = step
        self._max_backoff = max_backoff
        self._backoff = 0.0
        self._ignored_from = math.inf
        self._woken = asyncio.Event()
        self.wake = self._woken.set

    async def run(self) -> None:
        while not self._is_finishing:
            self._woken.clear()
            self.is_working = True
            try:
                delay = await self._step()
            except Exception as error:
                self.is_working = False
                await asyncio.sleep(self.failed(error))
                continue
            self.is_working = False
            self.recovered()
            await self._sleep(delay)

    def finish(self) -> None:
        """Begin no further step."""
        self._is_finishing = True

    def pause(self, shortest: float) -> None:
        """Until `resume`, a step that asks for a delay this long runs only when it is woken."""
        self._ignored_from = shortest

    def resume(self) -> None:
        self._ignored_from = math.inf
        self.wake()

    def recovered(self) -> None:
        if self.fault:
            logger.info("%s has recovered", self.name)
            self.fault, self._backoff = None, 0.0

    def failed(self, error: Exception) -> float:
        """Gives the seconds to wait before the next try."""
        expected = isinstance(error, DatabaseError)
        fault = str(error) if expected else repr(error)
        if fault != self.fault:
            level = logging.WARNING if expected else logging.ERROR
            logger.log(
                level, "%s failed and will retry: %s", self.name, fault, exc_info=not expected
            )
        self.fault = fault
        self._backoff = min(self._backoff * 2 or 0.05, self._max_backoff)
        return self._backoff

    async def _sleep(self, delay: float | None) -> None:
        if delay is None or delay >= self._ignored_from:
            await self._woken.wait()
        elif delay <= 0:
            await asyncio.sleep(0)
        else:
            timer = asyncio.get_running_loop().call_later(delay, self.wake)
            try:
                await self._woken.wait()
            finally:
                timer.cancel()


class SessionLoop(Loop):
    """One with a task of its own, which starts when first needed and lasts until `stop`."""

    _task: asyncio.Task[None] | None = None

    def start(self) -> None:
        if self._task is None:
            self._task = start_task(self.run(), context=contextvars.Context())

    async def stop(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.wait([self._task])


class Poll(SessionLoop):
    """Asks the database on behalf of all of its `waiters`.

    Announcements may be missing, so it polls: quickly after any news, and then more slowly.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], Awaitable[float | None]],
        waiters: Sized,
        notifier: Notifier,
        topics: Sequence[Topic],
        slowest: float = SLOWEST_POLL,
    ) -> None:
        super().__init__(name, step)
        self._waiters = waiters
        self._notifier = notifier
        self._topics = topics
        self._slowest = slowest
        self._interval = FIRST_POLL

    async def run(self) -> None:
        with contextlib.ExitStack() as subscriptions:
            for topic in self._topics:
                subscriptions.enter_context(self._notifier.subscribed(topic, self.hurry))
            await super().run()

    def hurry(self) -> None:
        if self._waiters:
            self._interval = FIRST_POLL
            self.start()
            self.wake()

    def next_interval(self) -> float:
        self._interval = min(self._interval * 1.5, self._slowest)
        return self._interval


class Listener:
    """It starts when first needed, reconnects by itself, and lasts until the runtime closes."""

    def __init__(self, store: Store) -> None:
        self.loop = SessionLoop("listening for notifications", self._listen, max_backoff=2)
        self.listening = asyncio.Event()
        self._store = store

    def start(self) -> None:
        if self._store.bound.notify:
            self.loop.start()

    async def _listen(self) -> None:
        try:
            await self._store.bound.driver.listen(self._deliver)
        finally:
            self.listening.clear()

    def _deliver(self, message: str | None) -> None:
        self.listening.set()
        self.loop.recovered()
        self._store.notifier.receive(message)
