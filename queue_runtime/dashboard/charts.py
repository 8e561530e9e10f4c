"""The geometry of the overview's charts, in percent of the plot."""

import math
from collections.abc import Callable, Sequence
from datetime import datetime
from typing import NamedTuple

from queue_runtime import Activity
from queue_runtime.dashboard.formatting import compact, duration, number

MAX_COLUMNS = 72


class Column(NamedTuple):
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
    columns = []
    for span in _spans(activity):
        completed = sum(minute.completed for minute in span) / len(span)
        failed = sum(minute.failed for minute in span) / len(span)
        caption = f"{number(completed)} completed and {number(failed)} failed per minute"
        columns.append(Column(span[0].minute, [completed, failed], caption))
    return _scaled(columns, compact)


def waits(activity: Sequence[Activity]) -> Chart:
    """The mean time from due to started."""
    columns = []
    for span in _spans(activity):
        started = sum(minute.started for minute in span)
        wait = sum((minute.mean_wait or 0) * minute.started for minute in span) / (started or 1)
        caption = f"waited {duration(wait)} on average" if started else "no job started"
        columns.append(Column(span[0].minute, [wait], caption))
    return _scaled(columns, duration)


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
