"""When a schedule ticks: at an interval, or by a cron expression on a zone's wall clock."""

import heapq
from collections.abc import Iterator
from datetime import UTC, date, datetime, time, timedelta
from itertools import takewhile
from typing import Literal, TypeAlias
from zoneinfo import ZoneInfo

from msgspec import Struct

from queue_runtime.errors import InvalidInput
from queue_runtime.model import cron
from queue_runtime.model import cron as expressions
from queue_runtime.model.outcomes import NewJob
from queue_runtime.values import SECOND, Duration, micros, moment, refuse, timestamp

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

    def latest_tick(self, since: int, until: int) -> int:
        """The last one up to `until`, given that `since` was one."""
        # Walking back first bounds the walk forwards, however long nothing ran.
        latest = since
        for wall in cron.wall_times(self._expression, self._wall(until), reverse=True):
            passed = [tick for tick in self._ticks_at(wall) if tick <= until]
            if passed or wall <= self._wall(since):
                latest = max([since, *passed[:1]])
                break
        return max([latest, *takewhile(lambda tick: tick <= until, self.ticks_after(latest))])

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


Missed: TypeAlias = Literal["once", "skip", "all"]

TICKS_AT_ONCE = 100
"""With `missed="all"`, how many ticks one transaction makes up for. The rest are still due."""

_LATE = 60 * SECOND
_LAST_MOMENT = time.max.replace(fold=1)
_TRIED_FROM = timestamp(datetime(2026, 1, 1, tzinfo=UTC), "a time")
"""Recent enough for the zones' present rules, under which an expression may never fire."""


class Timetable(Struct, frozen=True, omit_defaults=True):
    cron: str | None = None
    every: int | None = None
    tz: str = "UTC"
    missed: Missed = "once"
    written: str | None = None
    """The expression as it was given, if `cron` had to be spelled differently."""

    @classmethod
    def checked(
        cls, cron: str | None, every: Duration | None, tz: str | ZoneInfo, missed: Missed
    ) -> "Timetable":
        if (cron is None) == (every is None):
            raise InvalidInput("a schedule takes either cron= or every=")
        if missed not in ("once", "skip", "all"):
            raise refuse("missed", '"once", "skip" or "all"', missed)
        try:
            zone = ZoneInfo(str(tz)).key
        except (KeyError, ValueError, OSError, TypeError, RecursionError):  # it tries an import
            raise InvalidInput(
                f"tz={tz!r} is no time zone; use a name like Europe/Berlin"
            ) from None
        if every is not None:
            return cls(None, micros(every, "every", positive=True), zone, missed)
        plain = expressions.checked(cron)
        timetable = cls(plain, None, zone, missed, None if plain == cron else cron)
        timetable.first_after(_TRIED_FROM)
        for surprise in expressions.surprises(plain):
            raise InvalidInput(
                f"cron={cron!r}: {surprise}. If that is meant, list those values; for a steady"
                " interval, use every= instead"
            )
        return timetable

    def first_after(self, now: int) -> int:
        if self.every:
            return now + self.every
        for tick in self._wall_clock.ticks_after(now):
            return tick
        raise InvalidInput(f"cron={self.written or self.cron!r} never fires in {self.tz}")

    def due(self, next_at: int, now: int) -> tuple[list[int], int]:
        """The ticks to fire, given that `next_at` has passed, and the next one after those."""
        if self.missed == "all":
            ticks, upcoming = [next_at], self.first_after(next_at)
            while upcoming <= now and len(ticks) < TICKS_AT_ONCE:
                ticks.append(upcoming)
                upcoming = self.first_after(upcoming)
            return ticks, upcoming
        latest, upcoming = self.around(next_at, now)
        on_time = now - latest <= min(_LATE, (upcoming - latest) // 2)
        return ([latest] if on_time or self.missed == "once" else []), upcoming

    def around(self, passed_tick: int, now: int) -> tuple[int, int]:
        """The latest tick up to `now`, and the first after it."""
        if self.every:
            latest = now - (now - passed_tick) % self.every
            return latest, latest + self.every
        if (upcoming := self.first_after(passed_tick)) > now:
            return passed_tick, upcoming
        return self._wall_clock.latest_tick(passed_tick, now), self.first_after(now)

    def between(self, start: date, end: date, known_tick: int, now: int) -> Iterator[int]:
        """The ticks from `start` to `end` that have passed. A date stands for all of its day."""
        first, last = self._bound(start, "start", time.min), self._bound(end, "end", _LAST_MOMENT)
        if first > last:
            raise InvalidInput(f"start ({start}) must not be later than end ({end})")
        last = min(last, now)
        if self.every:
            return iter(range(first + (known_tick - first) % self.every, last + 1, self.every))
        return takewhile(lambda tick: tick <= last, self._wall_clock.ticks_after(first - 1))

    def _bound(self, given: object, what: str, time_of_day: time) -> int:
        if isinstance(given, date) and not isinstance(given, datetime):
            given = datetime.combine(given, time_of_day, ZoneInfo(self.tz))
        return timestamp(given, what)

    @property
    def _wall_clock(self) -> WallClock:
        return WallClock(self.cron or "", self.tz)


class Plan(Struct, frozen=True):
    """A schedule as it is stored: what to enqueue, and when."""

    name: str
    new_job: NewJob
    timetable: Timetable
