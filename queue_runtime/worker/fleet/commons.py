"""What the workers of several runtimes share in one process."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Protocol

from queue_runtime.worker import watchdog
from queue_runtime.worker.fleet.slots import Share, Slots
from queue_runtime.worker.in_flight import InFlight


class _Fetcher(Protocol):
    def suspend(self) -> None: ...
    def resume(self) -> None: ...


class Commons:
    """A worker that serves one runtime has its own, and shares nothing."""

    def __init__(self, runtimes: int = 1) -> None:
        self.runtimes = runtimes
        self.trial = asyncio.Lock()
        """A crash ends the whole process, so it tries one suspect at a time."""
        self._watchdog = ExitStack()
        self._slots: dict[str, Slots] = {}
        self._members: dict[InFlight, Mapping[str, _Fetcher]] = {}

    @property
    def is_idle(self) -> bool:
        return all(in_flight.is_idle for in_flight in self._members)

    @property
    def fetchers(self) -> list[_Fetcher]:
        return [fetcher for of_one in self._members.values() for fetcher in of_one.values()]

    @contextmanager
    def joined(self, in_flight: InFlight, fetchers: Mapping[str, _Fetcher]) -> Iterator[None]:
        if not self._members:
            self._watchdog.enter_context(watchdog.watching())
        self._members[in_flight] = fetchers
        try:
            yield
        finally:
            del self._members[in_flight]
            if not self._members:
                self._watchdog.close()

    def share(self, queue: str, concurrency: int, wake: Callable[[], None]) -> Share | None:
        if self.runtimes == 1:
            return None
        return Share(self._slots.setdefault(queue, Slots(concurrency)), wake)
