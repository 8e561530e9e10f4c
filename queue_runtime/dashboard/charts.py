"""The geometry of charts, in percent of the plot."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from queue_runtime import Activity, Figures
from queue_runtime.dashboard.formatting import compact, duration, number, percent

MAX_COLUMNS = 72


class Column(NamedTuple):
    """Its `heights` are stacked."""

    at: datetime
    heights: list[float]
    caption: str


class Chart(NamedTuple):
    """`scale` labels the top, the middle and the bottom."""

    columns: list[Column]
    scale: list[str]
    is_empty: bool


def throughput(activity: Sequence[Activity]) -> Chart:
    """Completed and failed attempts per minute."""
    return _scaled(
        [_attempts(span[0].minute, span, len(span)) for span in _spans(activity)], compact
    )


def waits(activity: Sequence[Activity]) -> Chart:
    """The mean time from due to started."""
    return _scaled([_wait(span[0].minute, span) for span in _spans(activity)], duration)


def task_throughput(history: Sequence[Figures]) -> Chart:
    minutes = (history[1].since - history[0].since).total_seconds() / 60 if history[1:] else 1
    return _scaled([_attempts(part.since, [part], minutes) for part in history], compact)


def task_waits(history: Sequence[Figures]) -> Chart:
    return _scaled([_wait(part.since, [part]) for part in history], duration)


def failed_shares(history: Sequence[Figures]) -> Chart:
    def column(part: Figures) -> Column:
        caption = f"{part.failed:,} of {part.failed + part.completed:,} attempts failed"
        return Column(part.since, [part.failed_share or 0], caption)

    return _scaled(list(map(column, history)), percent)


def run_times(history: Sequence[Figures]) -> Chart:
    """The median, and above it the rest of the way to the 95th percentile."""

    def column(part: Figures) -> Column:
        if part.median is None or part.p95 is None:
            return Column(part.since, [0, 0], "no run ended")
        caption = f"median {duration(part.median)}, 95th percentile {duration(part.p95)}"
        return Column(part.since, [part.median, part.p95 - part.median], caption)

    return _scaled(list(map(column, history)), duration)


def _attempts(at: datetime, parts: Sequence[Activity | Figures], minutes: float) -> Column:
    completed = sum(part.completed for part in parts) / minutes
    failed = sum(part.failed for part in parts) / minutes
    caption = f"{number(completed)} completed and {number(failed)} failed per minute"
    return Column(at, [completed, failed], caption)


def _wait(at: datetime, parts: Sequence[Activity | Figures]) -> Column:
    started = sum(part.started for part in parts)
    wait = sum((part.mean_wait or 0) * part.started for part in parts) / (started or 1)
    return Column(
        at, [wait], f"waited {duration(wait)} on average" if started else "no job started"
    )


def _spans(activity: Sequence[Activity]) -> list[Sequence[Activity]]:
    size = math.ceil(len(activity) / MAX_COLUMNS)
    return [activity[start : start + size] for start in range(0, len(activity), size)]


def _scaled(columns: list[Column], label: Callable[[float], str]) -> Chart:
    peak = max(sum(column.heights) for column in columns)
    if not peak:
        return Chart([c._replace(heights=[]) for c in columns], ["", "", "0"], True)
    power = 10.0 ** math.floor(math.log10(peak))
    top = next(
        step * power for step in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10, 12) if step * power >= peak
    )
    scaled = [c._replace(heights=[100 * height / top for height in c.heights]) for c in columns]
    return Chart(scaled, [label(top), label(top / 2), "0"], False)
