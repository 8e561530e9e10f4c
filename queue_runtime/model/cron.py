"""Reading cron expressions, and the times on a wall clock that they name. No zone is involved."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import NamedTuple

from cronsim import CronSim, CronSimError

from queue_runtime.errors import InvalidInput

_ALIASES = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_BOTH_DAYS = "&"
"""Before the days of the week, it says that the day of the month must match as well."""
_MONTHS = "january february march april may june july august september october november december"
_WEEKDAYS = "sunday monday tuesday wednesday thursday friday saturday"


class _Field(NamedTuple):
    """Its `values` count in `unit`s, and start again with each `cycle`."""

    unit: str
    cycle: str
    values: range
    names: str = ""

    def number(self, text: str) -> int | None:
        if re.fullmatch(r"[0-9]{1,2}", text):
            is_sunday = (self.cycle, text) == ("week", "7")
            return int(text) if is_sunday or int(text) in self.values else None
        named = zip(self.values, self.names.split(), strict=False)
        return next((n for n, name in named if len(text) >= 3 and name.startswith(text)), None)

    def plain(self, text: str) -> str:
        if text == "?" and self.unit == "day":
            return "*"
        text = re.sub(r"[A-Za-z]{4,}", lambda word: self._abbreviated(word[0]), text)
        return ",".join(map(self._unwrapped, text.split(",")))

    def _abbreviated(self, word: str) -> str:
        return word if self.number(word.lower()) is None else word[:3]

    def _unwrapped(self, term: str) -> str:
        """A range that runs past the end of the cycle, as `sat-sun` does, becomes a list."""
        if not (match := re.fullmatch(r"(\w+)-(\w+)(?:/([1-9][0-9]?))?", term.lower())):
            return term
        first, last, step = self.number(match[1]), self.number(match[2]), int(match[3] or 1)
        if first is None or last is None or first <= last:
            return term
        if step > 1 and self.cycle == "month":
            return term  # where the steps fall would depend on the month's length, so it is refused
        values = [*range(first, self.values.stop), *range(self.values.start, last + 1)]
        return ",".join(map(str, values[::step]))

    def surprise(self, term: str) -> str | None:
        """Says what a step does, if it is too long to be the usual time between two ticks."""
        span, _, text = term.partition("/")
        step, length = int(text or 1), len(self.values)
        if step == length or step <= (length // 2 if span == "*" else length):
            return None
        first = self.values.start if span == "*" else self.number(span.partition("-")[0].lower())
        if first is None:
            return None
        at = " and ".join(map(str, range(first, self.values.stop, step) or [first]))
        return (
            f"{term} does not mean every {step} {self.unit}s. A step starts again each"
            f" {self.cycle}, so this would fire every {self.cycle}, at {self.unit} {at}"
        )


_FIELDS = (
    _Field("minute", "hour", range(60)),
    _Field("hour", "day", range(24)),
    _Field("day", "month", range(1, 32)),
    _Field("month", "year", range(1, 13), _MONTHS),
    _Field("day", "week", range(7), _WEEKDAYS),
)


def checked(cron: object) -> str:
    """The expression in the spelling that cronsim, and so every release, can read."""
    if isinstance(cron, str) and cron.strip().lower() in _ALIASES:
        return cron
    texts = re.sub(r",\s+", ",", cron).split() if isinstance(cron, str) else []
    if len(texts) != len(_FIELDS):
        raise InvalidInput(
            f"cron={cron!r} must have five fields or be one of {', '.join(_ALIASES)};"
            " for seconds use every="
        )
    both = _BOTH_DAYS if texts[-1].startswith(_BOTH_DAYS) else ""
    texts[-1] = texts[-1].removeprefix(both)
    plain = [field.plain(text) for field, text in zip(_FIELDS, texts, strict=True)]
    plain[-1] = both + plain[-1]
    expression = str(cron) if plain == str(cron).split() else " ".join(plain)
    try:
        if next(wall_times(expression, datetime(2000, 1, 1)), None) is None and both:  # noqa: DTZ001
            raise ValueError("no day matches both of its day fields")
    except (CronSimError, ValueError) as error:  # Python refuses a number of 5,000 digits
        raise InvalidInput(f"cron={cron!r} is not valid: {error}") from None
    return expression


def surprises(cron: str) -> Iterator[str]:
    """What a checked expression does that its author is unlikely to have meant."""
    for field, text in zip(_FIELDS, _expanded(cron).split(), strict=True):
        for term in text.split(","):
            if re.fullmatch(r"[^/]+/[0-9]+", term) and (surprise := field.surprise(term)):
                yield surprise


def has_fixed_times(cron: str) -> bool:
    """Whether it names times of day, rather than a pace that is kept through the hours."""
    minute, hour, *_ = _expanded(cron).split()
    return not (minute.startswith("*") or hour.startswith("*"))


def wall_times(cron: str, start: datetime, *, reverse: bool = False) -> Iterator[datetime]:
    """The matching minutes after a naive `start`, or before it.

    cronsim is never given a zone: it can loop for ever when the clocks change off the hour.
    """
    *others, weekdays = _expanded(cron).split()
    times = CronSim(" ".join([*others, weekdays.removeprefix(_BOTH_DAYS)]), start, reverse=reverse)
    times.day_and |= weekdays.startswith(_BOTH_DAYS)
    return times


def _expanded(cron: str) -> str:
    return _ALIASES.get(cron.strip().lower(), cron)
