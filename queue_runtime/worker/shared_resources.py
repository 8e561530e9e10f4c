"""What the workers of several runtimes share in one process: each queue's slots, and threads."""

import asyncio
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Protocol

from queue_runtime.worker import stuck

GRANT_LASTS = 0.5
"""A claim keeps slots for this long, so that a database which hangs keeps none from the others."""


class SharedSlots:
    """Free slots are divided among the claimers that wait for some, in the order they asked."""

    def __init__(self, size: int) -> None:
        self.free = size
        self._line: dict[Share, None] = {}
        self._will_hand_out = False

    def ask(self, share: "Share") -> None:
        self._line[share] = None
        self._hand_out()

    def add(self, count: int) -> None:
        """Those that come free in one pass of the event loop are handed out together."""
        self.free += count
        if self._line and not self._will_hand_out:
            self._will_hand_out = True
            asyncio.get_running_loop().call_soon(self._hand_out)

    def _hand_out(self) -> None:
        self._will_hand_out = False
        while self._line and self.free > 0:
            share, count = next(iter(self._line)), math.ceil(self.free / len(self._line))
            del self._line[share]
            self.free -= count
            share.grant(count)


class Share:
    """What a claimer asks before it claims."""

    def __init__(self, slots: SharedSlots, wake: Callable[[], None]) -> None:
        self._slots = slots
        self._wake = wake
        self._granted = 0
        self._lapse: asyncio.TimerHandle | None = None

    @property
    def is_exhausted(self) -> bool:
        return self._granted + self._slots.free <= 0

    def take(self, wanted: int) -> int:
        """How many of its free slots a claim may fill. With 0, the claimer is woken later."""
        if not self._granted:
            self._slots.ask(self)
        return min(wanted, self._granted)

    def fill(self, claimed: int) -> int:
        """The claim is over. Gives how many of the attempts that it brought may start."""
        self._give_up_grant()
        starting = min(claimed, self._slots.free)
        self._slots.add(-starting)
        return starting

    def vacate(self) -> None:
        self._slots.add(1)

    def grant(self, count: int) -> None:
        self._granted += count
        if self._lapse is None:
            self._lapse = asyncio.get_running_loop().call_later(GRANT_LASTS, self._give_up_grant)
        self._wake()

    def _give_up_grant(self) -> None:
        if self._lapse:
            self._lapse.cancel()
        self._slots.add(self._granted)
        self._granted, self._lapse = 0, None


class _Slots(Protocol):
    @property
    def is_idle(self) -> bool: ...


class _Claimer(Protocol):
    def suspend(self) -> None: ...
    def resume(self) -> None: ...


class SharedResources:
    """A worker that serves one runtime has its own, and shares nothing."""

    def __init__(self, runtimes: int = 1) -> None:
        self.runtimes = runtimes
        self.isolation = asyncio.Lock()
        """A crash ends the whole process, so it tries one suspect at a time."""
        self._watching = ExitStack()
        self._slots: dict[str, SharedSlots] = {}
        self._members: dict[_Slots, Mapping[str, _Claimer]] = {}

    @property
    def is_idle(self) -> bool:
        return all(slots.is_idle for slots in self._members)

    @property
    def claimers(self) -> list[_Claimer]:
        return [claimer for of_one in self._members.values() for claimer in of_one.values()]

    @contextmanager
    def joined(self, slots: _Slots, claimers: Mapping[str, _Claimer]) -> Iterator[None]:
        if not self._members:
            self._watching.enter_context(stuck.watching())
        self._members[slots] = claimers
        try:
            yield
        finally:
            del self._members[slots]
            if not self._members:
                self._watching.close()

    def share(self, queue: str, concurrency: int, wake: Callable[[], None]) -> Share | None:
        if self.runtimes == 1:
            return None
        return Share(self._slots.setdefault(queue, SharedSlots(concurrency)), wake)
