"""Counts of attempts, the figures that come from them, and when a task has got worse.

Run times are counted in buckets, eight to each doubling. Counts add up across workers and periods,
as percentiles would not, and a percentile that is read from them is within 5%.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from math import floor, log2
from typing import NamedTuple

from queue_runtime.values import SECOND, moment

MINUTE = 60 * SECOND
HOUR = 60 * MINUTE

_BUCKETS_PER_DOUBLING = 8
_SHORTEST = 0.0001


def bucket_of(seconds: float) -> int:
    return floor(log2(seconds if seconds > _SHORTEST else _SHORTEST) * _BUCKETS_PER_DOUBLING)


@dataclass(slots=True)
class Tally:
    """`waited` is the microseconds from due to started, summed. `run_times` is by bucket."""

    started: int = 0
    completed: int = 0
    failed: int = 0
    waited: float = 0.0
    run_times: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, parts: Iterable["Tally"]) -> "Tally":
        total = cls()
        for part in parts:
            total.add(part)
        return total

    def add(self, other: "Tally") -> None:
        self.started += other.started
        self.completed += other.completed
        self.failed += other.failed
        self.waited += other.waited
        self.run_times.update(other.run_times)

    @property
    def ended(self) -> int:
        return self.completed + self.failed

    @property
    def timed(self) -> int:
        return self.run_times.total()

    @property
    def failed_share(self) -> float | None:
        return self.failed / self.ended if self.ended else None

    @property
    def mean_wait(self) -> float | None:
        return self.waited / self.started / SECOND if self.started else None

    def percentile(self, share: float) -> float | None:
        """The seconds within which this share of the runs ended."""
        left = share * self.timed
        for bucket, count in sorted(self.run_times.items()):
            if (left := left - count) <= 0:
                return float(2 ** ((bucket + 0.5) / _BUCKETS_PER_DOUBLING))
        return None


class Period(NamedTuple):
    """`first_at` is when its first attempt was counted."""

    start: int
    first_at: int
    tally: Tally


@dataclass(frozen=True, slots=True)
class Figures:
    """A task's attempts from `since` on. Times are seconds, and None if nothing was measured.

    `per_minute` is of completed jobs. `median` and `p95` are of the time that the handler ran.
    """

    since: datetime
    started: int
    completed: int
    failed: int
    per_minute: float
    failed_share: float | None
    mean_wait: float | None
    median: float | None
    p95: float | None


def figures(tally: Tally, since: int, until: int) -> Figures:
    return Figures(
        since=moment(since),
        started=tally.started,
        completed=tally.completed,
        failed=tally.failed,
        per_minute=tally.completed * MINUTE / max(until - since, MINUTE),
        failed_share=tally.failed_share,
        mean_wait=tally.mean_wait,
        median=tally.percentile(0.5),
        p95=tally.percentile(0.95),
    )


FEWEST = 5
"""Fewer runs or failures than this prove nothing."""
_SLOWER = 3
_NOTICEABLE = 0.1
"""Seconds. A smaller difference in run time may be no more than a busy worker."""
_FAILING = 0.2
_MOSTLY_FAILING = 0.5
_ENOUGH_TO_FAIL = 20


def slowdown(periods: Sequence[Period], now: int) -> str | None:
    """The rest of a sentence, if the latest runs take several times as long as earlier ones did."""
    latest = _latest(periods, now, lambda tally: tally.timed >= FEWEST)
    if latest.timed < FEWEST or (median := latest.percentile(0.5) or 0) < _NOTICEABLE:
        return None

    def is_alike(tally: Tally) -> bool:
        return (tally.percentile(0.5) or median) > median / 2

    before = _before(periods, is_alike, lambda tally: tally.timed >= FEWEST)
    usual, usual_longest = before.percentile(0.5) or 0, before.percentile(0.9) or 0
    if before.timed < FEWEST or median <= usual_longest:
        return None
    if median < max(usual * _SLOWER, usual + _NOTICEABLE):
        return None
    text = f"the median of its last {latest.timed:,} runs is {_seconds(median)}"
    return f"has become slower: {text}, against {_seconds(usual)} before"


def _seconds(value: float) -> str:
    return f"{value:,.0f} s" if value >= 10 else f"{value:.2g} s"


def failing(periods: Sequence[Period], now: int) -> str | None:
    """The same, if many of the latest attempts fail. Retries may be hiding that."""
    latest = _latest(periods, now, lambda t: t.ended >= _ENOUGH_TO_FAIL or t.failed >= 2 * FEWEST)
    if latest.failed < FEWEST or (share := latest.failed_share or 0) < _FAILING:
        return None

    def is_alike(tally: Tally) -> bool:
        return tally.failed >= tally.ended * share / 3

    def is_enough(tally: Tally) -> bool:
        return tally.ended >= _ENOUGH_TO_FAIL // 2

    text = f"{latest.failed:,} of its last {latest.ended:,} attempts failed"
    before = _before(periods, is_alike, is_enough)
    is_no_chance = latest.failed >= FEWEST + 2 * latest.ended * (before.failed_share or 0)
    if is_enough(before) and not is_alike(before) and is_no_chance:
        return f"has begun to fail: {text}, against {before.failed_share:.0%} before"
    return f"is failing: {text}" if share >= _MOSTLY_FAILING else None


def _latest(periods: Sequence[Period], now: int, is_enough: Callable[[Tally], bool]) -> Tally:
    """As few of the last hour's periods as are enough, or else all of them."""
    total = Tally()
    for period in reversed(periods):
        if is_enough(total) or period.first_at < now - HOUR:
            break
        total.add(period.tally)
    return total


def _before(
    periods: Sequence[Period], is_alike: Callable[[Tally], bool], is_enough: Callable[[Tally], bool]
) -> Tally:
    """What came before the stretch of periods that are like the latest.

    The period in which the change came is a mixture, so it is left out if the rest is enough.
    """
    end = len(periods)
    while end and is_alike(periods[end - 1].tally):
        end -= 1
    total = Tally.of(period.tally for period in periods[: max(end - 1, 0)])
    if end and not is_enough(total):
        total.add(periods[end - 1].tally)
    return total
