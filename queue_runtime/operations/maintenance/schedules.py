"""Schedules. A tick's job and the move to the next tick commit together, so each fires once."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec
from msgspec.structs import replace

from queue_runtime.errors import InvalidInput, NotFound, QueueError
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.payloads import read
from queue_runtime.model.row import Row
from queue_runtime.model.timetable import Missed, Plan, Timetable
from queue_runtime.model.values import SECOND, moment
from queue_runtime.operations.lifecycle import enqueue, workers
from queue_runtime.operations.lifecycle.unique import Receipt
from queue_runtime.storage.effects import Effects, Topic
from queue_runtime.storage.operation import Operation, clock, contains, query

_IS_ACTIVE = f"""(declared IS NULL OR EXISTS (
    SELECT 1 FROM {{workers}}
    WHERE {workers.IS_LIVE} AND {contains("schedules", ":newline || schedule.name || :newline")}
))"""
FIRES = f"paused IS NULL AND {_IS_ACTIVE}"
"""A schedule from code fires only while a live worker declares it, so removing it stops it."""

_FORGOTTEN_AFTER = 30 * 86400 * SECOND


@dataclass(frozen=True, slots=True)
class Schedule:
    """`declared` ones come from code, and are `active` only while a live worker declares them."""

    name: str
    kind: str
    queue: str
    args: dict[str, Any]
    cron: str | None
    every: timedelta | None
    tz: str
    missed: Missed
    paused: bool
    declared: bool
    active: bool
    next_run_at: datetime
    last_run_at: datetime | None


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def find(name: str | None = None) -> Operation[list[Schedule]]:
    found = yield from query(
        f"""
        SELECT name, draft, timetable, paused, declared, {_IS_ACTIVE}, next_at, last_at
        FROM {{schedules}} AS schedule {"" if name is None else "WHERE name = :name"} ORDER BY name
        """,
        name=name,
        newline="\n",
    )
    return [_schedule(*values) for values in found]


def _schedule(name: str, new_job: str, timetable: str, *state: Any) -> Schedule:
    paused, declared, active, next_at, last_at = state
    row = read(new_job, NewJob, NewJob(Row())).row
    when = read(timetable, Timetable, Timetable())
    return Schedule(
        name=name,
        kind=row.kind,
        queue=row.queue,
        args=read(row.args, dict, {}),
        cron=when.cron,
        every=timedelta(microseconds=when.every) if when.every else None,
        tz=when.tz,
        missed=when.missed,
        paused=bool(paused),
        declared=bool(declared),
        active=bool(active),
        next_run_at=moment(next_at),
        last_run_at=moment(last_at),
    )


def put(plans: Sequence[Plan], *, declared: bool, overwrite: bool = True) -> Operation[None]:
    """An existing schedule keeps its pause, and its next tick unless the timetable changed."""
    update = """UPDATE SET draft = excluded.draft, timetable = excluded.timetable,
        declared = excluded.declared, next_at = CASE WHEN schedule.timetable = excluded.timetable
        THEN schedule.next_at ELSE excluded.next_at END"""
    found = yield from query(
        "SELECT name, draft, timetable, declared FROM {schedules} WHERE name IN :names",
        names=[plan.name for plan in plans],
    )
    stored = {name: (new_job, timetable, bool(flag)) for name, new_job, timetable, flag in found}
    # Writing an unchanged row would make a starting worker wait for whoever has it locked.
    plans = [
        plan
        for plan in plans
        if plan.name not in stored
        or (
            overwrite
            and stored[plan.name] != (_json(plan.new_job), _json(plan.timetable), declared)
        )
    ]
    if not plans:
        return
    now = yield from clock()
    for plan in sorted(plans, key=lambda plan: plan.name):
        yield from query(
            f"""
            INSERT INTO {{schedules}} AS schedule (name, draft, timetable, declared, next_at)
            VALUES (:name, :draft, :timetable, :declared, :next_at)
            ON CONFLICT (name) DO {update if overwrite else "NOTHING"}
            """,
            name=plan.name,
            draft=_json(plan.new_job),
            timetable=_json(plan.timetable),
            declared=1 if declared else None,
            next_at=plan.timetable.first_after(now),
        )
    yield Effects(topics=(Topic.DUE,))


def put_by_hand(plan: Plan) -> Operation[Schedule]:
    yield from _refuse_declared(plan.name)
    yield from put([plan], declared=False)
    return (yield from find(plan.name))[0]


def _refuse_declared(name: str) -> Operation[None]:
    """The change would last only until the next worker starts."""
    if any(schedule.declared and schedule.active for schedule in (yield from find(name))):
        raise declared_in_code(name)


def declared_in_code(name: str) -> InvalidInput:
    return InvalidInput(f"schedule {name!r} is declared in code; pause it, or change the code")


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no schedule named {name!r}")


def _load(name: str, *, lock: bool) -> Operation[tuple[NewJob, Timetable, int, int | None]]:
    for new_job, timetable, next_at, paused in (
        yield from query(
            "SELECT draft, timetable, next_at, paused FROM {schedules} WHERE name = :name"
            + (" {for_update}" if lock else ""),
            name=name,
        )
    ):
        try:
            when = msgspec.json.decode(timetable, type=Timetable)
            return msgspec.json.decode(new_job, type=NewJob), when, next_at, paused
        except msgspec.MsgspecError as error:
            raise QueueError(
                f"schedule {name!r} is damaged ({error}); put it again, or delete it"
            ) from None
    raise _missing(name)


def pause(name: str, paused: bool) -> Operation[Schedule]:
    """Ticks that fall inside a pause are not made up for."""
    _, timetable, next_at, was_paused = yield from _load(name, lock=True)
    now = yield from clock()
    if was_paused and next_at <= now:
        _, next_at = timetable.due(next_at, now)
    yield from query(
        "UPDATE {schedules} SET paused = :paused, next_at = :next_at WHERE name = :name",
        name=name,
        paused=1 if paused else None,
        next_at=next_at,
    )
    yield Effects(topics=(Topic.DUE,))
    return (yield from find(name))[0]


def suspend(name: str) -> Operation[None]:
    """Pause a schedule whose row is damaged, without reading it."""
    yield from query("UPDATE {schedules} SET paused = 1 WHERE name = :name", name=name)


def delete(name: str) -> Operation[None]:
    yield from _refuse_declared(name)
    sql = "DELETE FROM {schedules} WHERE name = :name RETURNING name"
    if not (yield from query(sql, name=name)):
        raise _missing(name)


def trigger(name: str) -> Operation[tuple[NewJob, int | Receipt]]:
    new_job, *_ = yield from _load(name, lock=False)  # an open transaction must not hold up ticks
    return new_job, (yield from enqueue.enqueue([new_job]))[0]


def due() -> Operation[list[str]]:
    found = yield from query(
        f"SELECT name FROM {{schedules}} AS schedule WHERE next_at <= {{now}} AND {FIRES}",
        newline="\n",
    )
    return [name for (name,) in found]


def fire(name: str) -> Operation[Sequence[int | Receipt]]:
    new_job, timetable, next_at, paused = yield from _load(name, lock=True)
    now = yield from clock()
    if paused or next_at > now:
        return []  # another leader was first
    ticks, next_at = timetable.due(next_at, now)
    yield from query(
        "UPDATE {schedules} SET next_at = :next_at, last_at = coalesce(:last_at, last_at)"
        " WHERE name = :name",
        name=name,
        next_at=next_at,
        last_at=max(ticks, default=None),
    )
    new_jobs = [replace(new_job, due_at=tick + new_job.row.run_at) for tick in ticks]
    return (yield from enqueue.enqueue(new_jobs))


def forget_removed() -> Operation[None]:
    yield from query(
        f"""
        DELETE FROM {{schedules}} WHERE name IN {{
            SELECT name FROM {{schedules}} AS schedule
            WHERE next_at < {{now}} - {_FORGOTTEN_AFTER} AND paused IS NULL AND NOT {_IS_ACTIVE}
            {{skip_locked}}
        }}
        """,
        newline="\n",
    )
