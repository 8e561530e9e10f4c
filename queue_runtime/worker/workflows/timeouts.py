"""The handler's own timeouts, from asyncio or anyio. That one has fired is history.

A timeout has no name. It is known by a call that it was around, and by how many others lay between
the two. If it is the only one around a call that it cancels, that call's record says enough.
"""

import asyncio
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from queue_runtime.model.workflows.history import History
from queue_runtime.model.workflows.records import Record, StepKind, StepState
from queue_runtime.worker.workflows.branches import Branches, Timer
from queue_runtime.worker.workflows.waits import OpenCall


class _Watched(NamedTuple):
    timer: Timer
    call: str
    depth: int


def _cancelling(call: OpenCall, around: Iterable[Timer]) -> set[object]:
    """The timeouts that have cancelled it. anyio's passes over a task that is cancelled already."""
    firing = {timer.source for timer in around if timer.cancels and timer.is_firing()}
    asyncios: set[object] = {source for source in firing if isinstance(source, asyncio.Timeout)}
    requests = call.task.cancelling() - call.cancels_before
    return asyncios if 0 < requests <= len(asyncios) else firing


class Timeouts:
    def __init__(self) -> None:
        self.watched: dict[object, _Watched] = {}
        """Those that have yet to fire, by their source."""
        self._around: dict[str, tuple[Timer, ...]] = {}
        """By the name of a call, innermost first."""
        self._fired: set[object] = set()

    def notice(self, calls: Iterable[OpenCall], branches: Branches, now: float) -> None:
        self.watched = {
            source: watched
            for source, watched in self.watched.items()
            if source in branches.pending or watched.timer.when <= now
        }
        for call in calls:
            name = call.record.name
            if not call.record.inside and (around := branches.timers.get(call.task)):
                self._around[name] = around[::-1]
                for depth, timer in enumerate(self._around[name]):
                    if timer.source not in self._fired:
                        self.watched[timer.source] = _Watched(timer, name, depth)

    def fired(self, history: History, given_up: OpenCall | None = None) -> Iterator[Record]:
        """Records for those that have fired since the last time, unless history has them."""
        around = self._around.get(given_up.record.name, ()) if given_up else ()
        cancelling = _cancelling(given_up, around) if given_up else set()
        # Of those that cancel a call together, the outermost decides where the handler goes on.
        outermost_first = sorted(self.watched.items(), key=lambda item: -item[1].depth)
        for source, (timer, call, depth) in outermost_first:
            if source not in cancelling and not timer.has_fired():
                continue
            self._forget(source)
            if stored := next((r for r in history.timeouts if self._source(r) is source), None):
                history.remove(stored.name)
            elif source not in cancelling or len(around) > 1:
                yield Record("", StepKind.TIMEOUT, StepState.TIMED_OUT, str(depth), rests_on=call)

    def fire_again(self, record: Record, branches: Branches, now: float) -> bool:
        """Gives whether the handler is under that timeout."""
        source = self._source(record)
        if source in self._fired or not (timer := branches.pending.get(source)):
            return False
        self._forget(source)
        timer.move_to(now)
        return True

    def _source(self, record: Record) -> object:
        around, depth = self._around.get(record.rests_on or "", ()), int(record.result or 0)
        return around[depth].source if depth < len(around) else None

    def _forget(self, source: object) -> None:
        self.watched.pop(source, None)
        self._fired.add(source)
