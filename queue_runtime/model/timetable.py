"""When a schedule ticks."""

from collections import deque
from collections.abc import Iterator
from datetime import datetime
from itertools import islice, takewhile
from typing import Literal, TypeAlias
from zoneinfo import ZoneInfo

from cronsim import CronSim, CronSimError
from msgspec import Struct

from queue_runtime.errors import InvalidInput
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.values import SECOND, Duration, micros, moment, refuse, timestamp

Missed: TypeAlias = Literal["once", "skip", "all"]

MAX_MISSED = 100
"""With `missed="all"`, how many of the latest ticks are made up for."""

_LATE = 60 * SECOND
_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}


class Timetable(Struct, frozen=True, omit_defaults=True):
    cron: str | None = None
    every: int | None = None
    tz: str = "UTC"
    missed: Missed = "once"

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
        except (KeyError, ValueError, OSError):
            raise InvalidInput(
                f"tz={tz!r} is no time zone; use a name like Europe/Berlin"
            ) from None
        if every is not None:
            return cls(None, micros(every, "every", positive=True), zone, missed)
        # With a sixth field for seconds, cronsim stops handling daylight saving.
        if not isinstance(cron, str) or len(_expand(cron).split()) != 5:
            raise InvalidInput(
                f"cron={cron!r} must have five fields or be one of {', '.join(_ALIASES)};"
                " for seconds use every="
            )
        timetable = cls(cron, None, zone, missed)
        try:
            timetable.first_after(0)
        except CronSimError as error:
            raise InvalidInput(f"cron={cron!r} is not valid: {error}") from None
        return timetable

    def first_after(self, now: int) -> int:
        if self.every:
            return now + self.every
        for tick in self._cron_ticks(now):
            return tick
        raise InvalidInput(f"cron={self.cron!r} never fires")

    def due(self, next_at: int, now: int) -> tuple[list[int], int]:
        """The ticks to fire, given that `next_at` has passed, and the first one still to come."""
        if self.every:
            passed = range(next_at, now + 1, self.every)
            ticks, upcoming = list(passed[-MAX_MISSED:]), passed[-1] + self.every
        else:
            ticks, upcoming = self._cron_ticks_between(next_at, now), self.first_after(now)
        if self.missed == "all":
            return ticks, upcoming
        latest = ticks[-1]
        on_time = now - latest <= min(_LATE, (upcoming - latest) // 2)
        return ([latest] if on_time or self.missed == "once" else []), upcoming

    def _cron_ticks_between(self, first: int, last: int) -> list[int]:
        # Walking back first bounds the walk forwards, however long nothing ran.
        earlier = (timestamp(tick, "a tick") for tick in self._simulate(last, reverse=True))
        recent = list(islice(takewhile(first.__le__, earlier), MAX_MISSED + 1))
        start = recent[-1] if len(recent) > MAX_MISSED else first
        ticks = takewhile(last.__ge__, self._cron_ticks(start))
        return list(deque([start, *ticks], MAX_MISSED))

    def _cron_ticks(self, after: int) -> Iterator[int]:
        # Started inside a repeated hour, cronsim can give a time that has passed.
        for tick in self._simulate(after):
            if (stamp := timestamp(tick, "a tick")) > after:
                after = stamp
                yield stamp

    def _simulate(self, start: int, reverse: bool = False) -> Iterator[datetime]:
        local = moment(start).astimezone(ZoneInfo(self.tz))
        return CronSim(_expand(self.cron or ""), local, reverse=reverse)


def _expand(cron: str) -> str:
    return _ALIASES.get(cron.strip().lower(), cron)


class Plan(Struct, frozen=True):
    """A schedule as it is stored: what to enqueue, and when."""

    name: str
    new_job: NewJob
    timetable: Timetable
