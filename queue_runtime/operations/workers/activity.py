"""Counts of attempts by queue and by task. They outlive the jobs, and cost little to read.

A queue has a row for each minute of a day. A task is counted three times over, in periods of a
minute, ten minutes and an hour, and the shorter ones go sooner. So it has at most about 170 rows,
however many jobs and workers there are.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import TypeAlias

import msgspec

from queue_runtime.arguments.payloads import json_text
from queue_runtime.driver import Batch
from queue_runtime.model.activity import HOUR, MINUTE, Figures, Period, Tally, figures
from queue_runtime.storage.operation import Operation, clock, query
from queue_runtime.values import moment

DAY = 24 * HOUR
_KEPT_BY_SPAN = {MINUTE: 71 * MINUTE, 10 * MINUTE: 7 * HOUR + 10 * MINUTE, HOUR: 49 * HOUR}

Tallies: TypeAlias = Mapping[tuple[str, str], Tally]
"""By queue and kind."""

_COUNTS = (("started", int), ("completed", int), ("failed", int), ("waited", float))
_ADDED = """
    started = sums.started + excluded.started, completed = sums.completed + excluded.completed,
    failed = sums.failed + excluded.failed, waited = sums.waited + excluded.waited
"""
_run_times = msgspec.json.Decoder(dict[int, int]).decode


def report(reporter: str, number: int, tallies: Tallies) -> Operation[None]:
    """A report that is sent again, because its reply was lost, counts once."""
    is_new = yield from query(
        """
        INSERT INTO {activity_reports} AS latest (reporter, number, reported_at)
        VALUES (:reporter, :number, {now})
        ON CONFLICT (reporter) DO UPDATE
        SET number = excluded.number, reported_at = excluded.reported_at
        WHERE latest.number < excluded.number RETURNING 1
        """,
        reporter=reporter,
        number=number,
    )
    if is_new:
        yield from record(tallies)


def record(tallies: Tallies) -> Operation[None]:
    by_queue: dict[str, Tally] = defaultdict(Tally)
    by_kind: dict[str, Tally] = defaultdict(Tally)
    for (queue, kind), tally in tallies.items():
        by_queue[queue].add(tally)
        by_kind[kind].add(tally)
    yield from query(
        f"""
        INSERT INTO {{activity}} AS sums (minute, queue, started, completed, failed, waited)
        SELECT {{now}} / {MINUTE} * {MINUTE}, queue, started, completed, failed, waited
        FROM :tallies AS tally WHERE true ON CONFLICT (minute, queue) DO UPDATE SET {_ADDED}
        """,
        tallies=Batch.of_rows(
            (("queue", str), *_COUNTS), [(q, *_counts(by_queue[q])) for q in sorted(by_queue)]
        ),
    )
    yield from _record_tasks(by_kind)


def _counts(tally: Tally) -> tuple[int, int, int, float]:
    return tally.started, tally.completed, tally.failed, tally.waited


def _record_tasks(tallies: Mapping[str, Tally]) -> Operation[None]:
    """The first statement locks the rows, in order, so the second loses nobody's run times."""
    values = [(span, k, *_counts(tallies[k])) for span in _KEPT_BY_SPAN for k in sorted(tallies)]
    stored = yield from query(
        f"""
        INSERT INTO {{task_activity}} AS sums
            (span, start, kind, first_at, started, completed, failed, waited)
        SELECT span, {{now}} / span * span, kind, {{now}}, started, completed, failed, waited
        FROM :tallies AS tally WHERE true ON CONFLICT (span, start, kind) DO UPDATE SET {_ADDED}
        RETURNING span, start, kind, run_times
        """,
        tallies=Batch.of_rows((("span", int), ("kind", str), *_COUNTS), values),
    )
    merged = [
        (span, start, kind, json_text(dict(_decoded(text) + tallies[kind].run_times)))
        for span, start, kind, text in stored
        if tallies[kind].run_times
    ]
    if merged:
        columns = (("span", int), ("start", int), ("kind", str), ("run_times", str))
        yield from query(
            """
            INSERT INTO {task_activity} (span, start, kind, run_times)
            SELECT span, start, kind, run_times FROM :merged AS merged WHERE true
            ON CONFLICT (span, start, kind) DO UPDATE SET run_times = excluded.run_times
            """,
            merged=Batch.of_rows(columns, merged),
        )


def _decoded(run_times: str | None) -> Counter[int]:
    return Counter(_run_times(run_times or "{}"))


@dataclass(frozen=True, slots=True)
class Activity:
    """One minute's attempts. `mean_wait` is the seconds from due to started."""

    minute: datetime
    started: int
    completed: int
    failed: int
    mean_wait: float | None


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
    return Activity(moment(minute), tally.started, tally.completed, tally.failed, tally.mean_wait)


@dataclass(frozen=True, slots=True)
class TaskActivity:
    """How a task did in the period that was asked for, and in up to a day before that.

    `history` is the period in up to 60 equal parts, if it was asked for.
    """

    kind: str
    now: Figures
    earlier: Figures | None
    history: list[Figures]


def of_tasks(
    minutes: int, kinds: Collection[str] | None, history: bool
) -> Operation[list[TaskActivity]]:
    now = yield from clock()
    starts = window(now, minutes)
    found = yield from periods(starts, kinds)
    return [_of_task(kind, found[kind], starts, now, history) for kind in sorted(found)]


def window(now: int, minutes: int) -> range:
    """The starts of the periods that make up the last `minutes`."""
    span = MINUTE if minutes <= 60 else 10 * MINUTE if minutes <= 360 else HOUR
    last, count = now // span * span, -(-minutes * MINUTE // span)
    return range(last - (count - 1) * span, last + 1, span)


def periods(
    starts: range, kinds: Collection[str] | None = None
) -> Operation[dict[str, list[Period]]]:
    """Each task's, oldest first: those of a window, and the day before it in as few as cover it."""
    spans = [span for span in _KEPT_BY_SPAN if span >= starts.step]
    firsts = [*(starts.start // span * span for span in spans[1:]), starts.start - DAY]
    of_kinds = "" if kinds is None else "AND kind IN :kinds"
    select = f"""
        SELECT kind, start, first_at, started, completed, failed, waited, run_times
        FROM {{task_activity}} WHERE span = :span{{n}} AND start >= :first{{n}}
            AND start < :end{{n}} {of_kinds}
    """
    params: dict[str, int] = {}
    for n, stretch in enumerate(zip(spans, firsts, [starts.stop, *firsts], strict=False)):
        params |= dict(zip((f"span{n}", f"first{n}", f"end{n}"), stretch, strict=True))
    sql = " UNION ALL ".join(select.replace("{n}", str(n)) for n in range(len(spans)))
    rows = yield from query(sql, kinds=list(kinds or ()), **params)
    found: dict[str, list[Period]] = defaultdict(list)
    for kind, start, first_at, started, completed, failed, waited, text in sorted(map(tuple, rows)):
        tally = Tally(started, completed, failed, waited, _decoded(text))
        found[kind].append(Period(start, first_at, tally))
    return found


def _of_task(
    kind: str, own: Sequence[Period], starts: range, now: int, history: bool
) -> TaskActivity:
    """A task that is new is measured from its first attempt, so that its rate is not diluted."""
    since, first = starts.start, own[0].first_at // MINUTE * MINUTE
    recent = {period.start: period.tally for period in own if period.start >= since}
    before = Tally.of(period.tally for period in own if period.start < since)
    return TaskActivity(
        kind=kind,
        now=figures(Tally.of(recent.values()), max(since, first), now),
        earlier=figures(before, first, since) if first < since else None,
        history=[
            figures(recent.get(start, Tally()), start, min(start + starts.step, now))
            for start in (starts if history else ())
        ],
    )


def forget_old() -> Operation[None]:
    yield from query(f"DELETE FROM {{activity}} WHERE minute < {{now}} - {DAY}")
    yield from query(f"DELETE FROM {{activity_reports}} WHERE reported_at < {{now}} - {DAY}")
    old = " OR ".join(f"span = {s} AND start < {{now}} - {k}" for s, k in _KEPT_BY_SPAN.items())
    yield from query(f"DELETE FROM {{task_activity}} WHERE {old}")
