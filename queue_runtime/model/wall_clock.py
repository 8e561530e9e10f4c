"""The moments at which a cron expression ticks in a zone whose clocks skip and repeat times."""

import heapq
from collections.abc import Iterator
from datetime import datetime, timedelta
from zoneinfo import ZoneInfo

from queue_runtime.model import cron
from queue_runtime.model.values import moment, timestamp

_MINUTE = timedelta(minutes=1)
_GIVES_UP_AFTER = timedelta(days=50 * 365)
"""An expression can name only times that the clocks skip, year after year."""


class WallClock:
    def __init__(self, expression: str, zone: str) -> None:
        self._expression = expression
        self._fixed = cron.has_fixed_times(expression)
        self._zone = ZoneInfo(zone)

    def ticks_after(self, after: int) -> Iterator[int]:
        """In order, and each once."""
        wall = self._wall(after)
        first, last = self._readings(wall)
        # If the clocks are about to go back, times that have been shown will be shown again.
        start = wall - timedelta(microseconds=last - first)
        upcoming: list[int] = []
        for wall in cron.wall_times(self._expression, start):
            ticks = self._ticks_at(wall)
            if not ticks and wall - self._wall(after) > _GIVES_UP_AFTER:
                return
            for tick in ticks:
                heapq.heappush(upcoming, tick)
            # A time's second showing must wait for the first showings of the times after it.
            while ticks and upcoming and upcoming[0] <= ticks[0]:
                if (tick := heapq.heappop(upcoming)) > after:
                    after = tick
                    yield tick

    def recent_ticks(self, since: int, until: int, count: int) -> list[int]:
        """The latest `count` ticks up to `until`, given that `since` was one."""
        # Walking back first bounds the walk forwards, however long nothing ran.
        seen: set[int] = set()
        for wall in cron.wall_times(self._expression, self._wall(until), reverse=True):
            seen.update(tick for tick in self._ticks_at(wall) if tick <= until)
            if len(seen) >= count or wall <= self._wall(since):
                break
        ticks = [max(since, min(seen)) if len(seen) >= count else since]
        for tick in self.ticks_after(ticks[0]):
            if tick > until:
                break
            ticks.append(tick)
        return ticks[-count:]

    def _ticks_at(self, wall: datetime) -> list[int]:
        """A fixed time ticks once whatever the clocks do. Any other ticks whenever it is shown."""
        first, last = self._readings(wall)
        if first <= last:
            return [first] if self._fixed or first == last else [first, last]
        if not self._fixed:
            return []
        while first > last:
            wall += _MINUTE
            first, last = self._readings(wall)
        return [first]

    def _readings(self, wall: datetime) -> tuple[int, int]:
        """When the clocks first and last show a time. For one that they skip, first > last."""
        first, last = (wall.replace(tzinfo=self._zone, fold=fold) for fold in (0, 1))
        return timestamp(first, "a tick"), timestamp(last, "a tick")

    def _wall(self, stamp: int) -> datetime:
        return moment(stamp).astimezone(self._zone).replace(tzinfo=None, fold=0)
