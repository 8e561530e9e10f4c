"""Firing schedules. A tick's job and the move to the next tick commit together, so each fires once.

A schedule from code fires only while a live worker declares it. One that falls due with no such
worker is marked dormant, so that looking for the next tick does not pass over it again and again.
"""

from collections.abc import Sequence
from datetime import date
from itertools import islice
from typing import NamedTuple

from msgspec.structs import replace

from queue_runtime.driver import Batch
from queue_runtime.errors import InvalidInput
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import policy_of
from queue_runtime.model.unique import rule_of
from queue_runtime.operations.jobs import enqueue
from queue_runtime.operations.schedules import stored as schedules
from queue_runtime.operations.schedules.stored import DORMANT, FIRES
from queue_runtime.operations.unique import Receipt
from queue_runtime.operations.workers import declarations
from queue_runtime.storage.effects import Effects, Topic
from queue_runtime.storage.operation import Operation, clock, query

SCHEDULES_AT_ONCE = 100
"""Working out a tick takes time on the event loop, and a schedule may have 100 to make up for."""
MAX_BACKFILL = 10_000


class Due(NamedTuple):
    """Names, the longest overdue first."""

    active: list[str]
    undeclared: list[str]


def due() -> Operation[Due]:
    found = yield from query(
        f"SELECT name, declared FROM {{schedules}} WHERE {FIRES} AND next_at <= {{now}}"
        " ORDER BY next_at"
    )
    from_code = {name for name, declared in found if declared}
    undeclared = from_code and from_code - (yield from declarations.live_schedules())
    return Due([name for name, _ in found if name not in undeclared], sorted(undeclared))


def fire(names: Sequence[str]) -> Operation[tuple[int, list[tuple[str, int]]]]:
    """How many moved on to their next tick, and which skipped a duplicate of which job.

    Those that are locked are left out, as are those that another leader has just fired.
    """
    # With the conditions in the statement, a planner may look for the names among all that is due.
    found = yield from query(
        "SELECT name, draft, timetable, next_at, paused, {now} FROM {schedules}"
        " WHERE name IN :names {skip_locked}",
        names=list(names),
    )
    moves: list[tuple[str, int, int | None]] = []
    fired: list[tuple[str, NewJob]] = []
    for name, draft, timetable, next_at, paused, now in found:
        if paused or next_at > now:
            continue
        plan = schedules.decoded(name, draft, timetable)
        ticks, upcoming = plan.timetable.due(next_at, now)
        moves.append((name, upcoming, max(ticks, default=None)))
        fired += [(name, _job_at(tick, plan.new_job)) for tick in ticks]
    if not moves:
        return 0, []
    yield from query(
        """
        UPDATE {schedules} SET next_at = upcoming, last_at = coalesce(latest, last_at)
        FROM :moves AS moves WHERE name = moved
        """,
        moves=Batch.of_rows((("moved", str), ("upcoming", int), ("latest", int)), moves),
    )
    receipts = yield from enqueue.enqueue([new_job for _, new_job in fired])
    return len(moves), [
        (name, receipt.id)
        for (name, _), receipt in zip(fired, receipts, strict=True)
        if isinstance(receipt, Receipt) and receipt.reason
    ]


def _job_at(tick: int, new_job: NewJob) -> NewJob:
    """A unique period counts from the tick, or one late firing would keep the next tick out."""
    row = replace(new_job.row, tick=tick)
    if rule_of(row).period is not None:
        row = replace(row, created_at=tick)
    return replace(new_job, row=row, due_at=tick + row.run_at)


def backfill(
    name: str, start: date, end: date, ignore_unique: bool
) -> Operation[tuple[list[NewJob], Sequence[int | Receipt]]]:
    """A job for each past tick in a range. They are late on purpose, so none expires."""
    plan, next_at, _ = yield from schedules.load(name, lock=False)
    passed = plan.timetable.between(start, end, next_at, (yield from clock()))
    ticks = list(islice(passed, MAX_BACKFILL + 1))
    if len(ticks) > MAX_BACKFILL:
        raise InvalidInput(
            f"schedule {name!r} has more than {MAX_BACKFILL:,} ticks from {start} to {end}."
            " Backfill a shorter range at a time"
        )
    row = plan.new_job.row
    row = replace(row, start_by=None, policy=replace(policy_of(row), expires=None).stored)
    if row.unique_key and ignore_unique:
        row = replace(row, unique_key=None, unique_rule=None, held_key=None)
        row.group_key = row.group_key or name
    elif row.unique_key and len(ticks) > 1:
        raise InvalidInput(
            f"the call of schedule {name!r} is unique, so all but one of these {len(ticks):,} ticks"
            " would be duplicates. With ignore_unique they run one after another, whether or not"
            " the job of a new tick runs beside them"
        )
    new_jobs = [_job_at(tick, replace(plan.new_job, row=row)) for tick in ticks]
    return new_jobs, (yield from enqueue.enqueue(new_jobs)) if new_jobs else []


def make_dormant(names: Sequence[str]) -> Operation[int]:
    return (yield from _mark(names, DORMANT))


def declared_again() -> Operation[list[str]]:
    """The dormant schedules that a live worker declares."""
    found = yield from query(f"SELECT name FROM {{schedules}} WHERE declared = {DORMANT}")
    dormant = {name for (name,) in found}
    return sorted(dormant and dormant & (yield from declarations.live_schedules()))


def awaken(names: Sequence[str]) -> Operation[int]:
    """Their next ticks have stayed as they were, so `missed` applies."""
    yield Effects(topics=(Topic.DUE,))
    return (yield from _mark(names, 1))


def _mark(names: Sequence[str], declared: int) -> Operation[int]:
    marked = yield from query(
        """
        UPDATE {schedules} SET declared = :declared WHERE name IN {
            SELECT name FROM {schedules} WHERE name IN :names AND declared IS NOT NULL {skip_locked}
        } RETURNING 1
        """,
        names=list(names),
        declared=declared,
    )
    return len(marked)
