"""A day of per-minute counts for each queue. They outlive the jobs, and cost nothing to read."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime

from queue_runtime.driver import Batch
from queue_runtime.storage.operation import Operation, clock, query
from queue_runtime.values import SECOND, moment

MINUTE = 60 * SECOND
KEPT = 24 * 60 * MINUTE


@dataclass(slots=True)
class Tally:
    started: int = 0
    completed: int = 0
    failed: int = 0
    waited: float = 0.0


@dataclass(frozen=True, slots=True)
class Activity:
    """One minute's attempts. `mean_wait` is the seconds from due to started."""

    minute: datetime
    started: int
    completed: int
    failed: int
    mean_wait: float | None


def record(tallies: Mapping[str, Tally]) -> Operation[None]:
    columns = (
        ("queue", str),
        ("started", int),
        ("completed", int),
        ("failed", int),
        ("waited", float),
    )
    values = [(q, t.started, t.completed, t.failed, t.waited) for q, t in sorted(tallies.items())]
    yield from query(
        f"""
        INSERT INTO {{activity}} AS sums (minute, queue, started, completed, failed, waited)
        SELECT {{now}} / {MINUTE} * {MINUTE}, queue, started, completed, failed, waited
        FROM :tallies AS tally WHERE true
        ON CONFLICT (minute, queue) DO UPDATE SET started = sums.started + excluded.started,
            completed = sums.completed + excluded.completed, failed = sums.failed + excluded.failed,
            waited = sums.waited + excluded.waited
        """,
        tallies=Batch.of_rows(columns, values),
    )


def recent(minutes: int, queue: str | None) -> Operation[list[Activity]]:
    last = (yield from clock()) // MINUTE * MINUTE
    wanted = range(last - (minutes - 1) * MINUTE, last + 1, MINUTE)
    found = yield from query(
        f"""
        SELECT minute, sum(started), sum(completed), sum(failed), sum(waited) FROM {{activity}}
        WHERE minute >= :first {"" if queue is None else "AND queue = :queue"} GROUP BY minute
        """,
        first=wanted[0],
        queue=queue,
    )
    tallies = {at: Tally(int(s), int(c), int(f), waited) for at, s, c, f, waited in found}
    return [_activity(at, tallies.get(at, Tally())) for at in wanted]


def _activity(minute: int, tally: Tally) -> Activity:
    wait = tally.waited / tally.started / SECOND if tally.started else None
    return Activity(moment(minute), tally.started, tally.completed, tally.failed, wait)


def forget_old() -> Operation[None]:
    yield from query(f"DELETE FROM {{activity}} WHERE minute < {{now}} - {KEPT}")
