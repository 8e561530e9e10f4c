"""When a schedule ticks."""

import warnings
from datetime import UTC, datetime
from typing import Literal, TypeAlias
from zoneinfo import ZoneInfo

from msgspec import Struct

from queue_runtime.errors import InvalidInput
from queue_runtime.model import cron as expressions
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.values import SECOND, Duration, micros, refuse, timestamp
from queue_runtime.model.wall_clock import WallClock

Missed: TypeAlias = Literal["once", "skip", "all"]

MAX_MISSED = 100
"""With `missed="all"`, how many of the latest ticks are made up for."""

_LATE = 60 * SECOND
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
            advice = "For a steady interval, use every= instead"
            warnings.warn(f"cron={cron!r}: {surprise}. {advice}", stacklevel=3)
        return timetable

    def first_after(self, now: int) -> int:
        if self.every:
            return now + self.every
        for tick in self._wall_clock.ticks_after(now):
            return tick
        raise InvalidInput(f"cron={self.written or self.cron!r} never fires in {self.tz}")

    def due(self, next_at: int, now: int) -> tuple[list[int], int]:
        """The ticks to fire, given that `next_at` has passed, and the first one still to come."""
        if self.every:
            passed = range(next_at, now + 1, self.every)
            ticks, upcoming = list(passed[-MAX_MISSED:]), passed[-1] + self.every
        elif (upcoming := self.first_after(next_at)) > now:
            ticks = [next_at]
        else:
            wanted = MAX_MISSED if self.missed == "all" else 1
            ticks = self._wall_clock.recent_ticks(next_at, now, wanted)
            upcoming = self.first_after(now)
        if self.missed == "all":
            return ticks, upcoming
        latest = ticks[-1]
        on_time = now - latest <= min(_LATE, (upcoming - latest) // 2)
        return ([latest] if on_time or self.missed == "once" else []), upcoming

    @property
    def _wall_clock(self) -> WallClock:
        return WallClock(self.cron or "", self.tz)


class Plan(Struct, frozen=True):
    """A schedule as it is stored: what to enqueue, and when."""

    name: str
    new_job: NewJob
    timetable: Timetable
