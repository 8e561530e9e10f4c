"""Storing schedules, and managing them."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import msgspec

from queue_runtime.arguments.payloads import json_text, read
from queue_runtime.driver import Batch
from queue_runtime.errors import InvalidInput, NotFound, QueueError
from queue_runtime.model import scope
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import Row
from queue_runtime.model.timetable import Missed, Plan, Timetable
from queue_runtime.operations.jobs import enqueue
from queue_runtime.operations.unique import Receipt
from queue_runtime.operations.workers import declarations
from queue_runtime.storage.effects import Effects, Topic
from queue_runtime.storage.operation import BATCH_SIZE, Operation, chunks, clock, query
from queue_runtime.values import SECOND, moment

DORMANT = 2
"""What `declared` holds once a schedule has fallen due with no live worker to declare it."""

FIRES = "paused IS NULL AND coalesce(declared, 1) = 1"
"""Neither paused nor dormant, in the words of the index on next ticks."""

_FORGOTTEN_AFTER = 30 * 86400 * SECOND
_PUT = (("name", str), ("draft", str), ("timetable", str), ("declared", int), ("next_at", int))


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


def find(name: str | None = None) -> Operation[list[Schedule]]:
    found = yield from query(
        f"""
        SELECT name, draft, timetable, paused, declared, next_at, last_at
        FROM {{schedules}} {"" if name is None else "WHERE name = :name"} ORDER BY name
        """,
        name=name,
    )
    live = yield from declarations.live_schedules()
    return [_schedule(live, *values) for values in found]


def _schedule(live: set[str], name: str, new_job: str, timetable: str, *state: Any) -> Schedule:
    paused, declared, next_at, last_at = state
    row = read(new_job, NewJob, NewJob(Row())).row
    when = read(timetable, Timetable, Timetable())
    return Schedule(
        name=name,
        kind=row.kind,
        queue=row.queue,
        args=read(row.args, dict, {}),
        cron=when.written or when.cron,
        every=timedelta(microseconds=when.every) if when.every else None,
        tz=when.tz,
        missed=when.missed,
        paused=bool(paused),
        declared=bool(declared),
        active=not declared or name in live,
        next_run_at=moment(next_at),
        last_run_at=moment(last_at),
    )


def outdated(
    plans: Sequence[Plan], *, declared: bool, overwrite: bool = True
) -> Operation[list[Plan]]:
    """Those of the plans that `put` would write."""
    found = yield from query(
        "SELECT name, draft, timetable, declared FROM {schedules} WHERE name IN :names",
        names=[plan.name for plan in plans],
    )
    stored = {values[0]: tuple(values) for values in found}
    return [
        plan
        for plan in plans
        if plan.name not in stored or (overwrite and stored[plan.name] != _values(plan, declared))
    ]


def _values(plan: Plan, declared: bool) -> tuple[str, str, str, int | None]:
    return plan.name, json_text(plan.new_job), json_text(plan.timetable), 1 if declared else None


def put(plans: Sequence[Plan], *, declared: bool, overwrite: bool = True) -> Operation[None]:
    """An existing schedule keeps its pause, and its next tick unless the timetable changed."""
    # Writing an unchanged row would make a starting worker wait for whoever has it locked.
    plans = yield from outdated(plans, declared=declared, overwrite=overwrite)
    if not plans:
        return
    update = """UPDATE SET draft = excluded.draft, timetable = excluded.timetable,
        declared = excluded.declared, next_at = CASE WHEN schedule.timetable = excluded.timetable
        THEN schedule.next_at ELSE excluded.next_at END"""
    now = yield from clock()
    first = {when: when.first_after(now) for when in {plan.timetable for plan in plans}}

    def stored(plan: Plan) -> tuple[object, ...]:
        return *_values(plan, declared), first[plan.timetable]

    for some in chunks(sorted(plans, key=lambda plan: plan.name)):
        yield from query(
            f"""
            INSERT INTO {{schedules}} AS schedule (name, draft, timetable, declared, next_at)
            SELECT name, draft, timetable, declared, next_at FROM :plans AS plans WHERE true
            ON CONFLICT (name) DO {update if overwrite else "NOTHING"}
            """,
            plans=Batch.of_rows(_PUT, list(map(stored, some))),
        )
    yield Effects(topics=(Topic.DUE,))


def put_by_hand(plan: Plan, scope_names: Sequence[str]) -> Operation[Schedule]:
    yield from _refuse_declared(plan.name)
    if scope_names:
        yield from put([plan], declared=False, overwrite=False)  # two tenants may come at once
        yield from _refuse_another_tenants(plan, scope_names)
    yield from put([plan], declared=False)
    return (yield from find(plan.name))[0]


def _refuse_another_tenants(plan: Plan, scope_names: Sequence[str]) -> Operation[None]:
    found = yield from query("SELECT draft FROM {schedules} WHERE name = :name", name=plan.name)
    for (new_job,) in found:
        owner = scope.chosen(read(new_job, NewJob, NewJob(Row())).row, scope_names)
        if owner and owner != scope.chosen(plan.new_job.row, scope_names):
            raise InvalidInput(
                f"schedule {plan.name!r} is another tenant's, so it was not replaced. Names are"
                " shared: put the tenant in the name, or delete that schedule first"
            )


def _refuse_declared(name: str) -> Operation[None]:
    """The change would last only until the next worker starts."""
    if any(schedule.declared and schedule.active for schedule in (yield from find(name))):
        raise declared_in_code(name)


def declared_in_code(name: str) -> InvalidInput:
    return InvalidInput(f"schedule {name!r} is declared in code; pause it, or change the code")


def _missing(name: str) -> NotFound:
    return NotFound(f"there is no schedule named {name!r}")


def decoded(name: str, new_job: str, timetable: str) -> Plan:
    try:
        when = msgspec.json.decode(timetable, type=Timetable)
        return Plan(name, msgspec.json.decode(new_job, type=NewJob), when)
    except msgspec.MsgspecError as error:
        raise QueueError(
            f"schedule {name!r} is damaged ({error}); put it again, or delete it"
        ) from None


def load(name: str, *, lock: bool) -> Operation[tuple[Plan, int, int | None]]:
    for new_job, timetable, next_at, paused in (
        yield from query(
            "SELECT draft, timetable, next_at, paused FROM {schedules} WHERE name = :name"
            + (" {for_update}" if lock else ""),
            name=name,
        )
    ):
        return decoded(name, new_job, timetable), next_at, paused
    raise _missing(name)


def pause(name: str, paused: bool) -> Operation[Schedule]:
    """Ticks that fall inside a pause are not made up for."""
    plan, next_at, was_paused = yield from load(name, lock=True)
    now = yield from clock()
    if was_paused and next_at <= now:
        _, next_at = plan.timetable.around(next_at, now)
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


def trigger(name: str, record: bool) -> Operation[tuple[NewJob, int | Receipt]]:
    """`record` makes it the last run, which locks the row. An open transaction must not do that."""
    plan, *_ = yield from load(name, lock=False)
    if record:
        yield from query(
            """
            UPDATE {schedules} SET last_at = {now}
            WHERE name IN {SELECT name FROM {schedules} WHERE name = :name {skip_locked}}
            """,
            name=name,
        )
    return plan.new_job, (yield from enqueue.enqueue([plan.new_job]))[0]


def forget_removed() -> Operation[bool]:
    """Gives whether there may be more."""
    overdue = f"next_at < {{now}} - {_FORGOTTEN_AFTER} AND paused IS NULL AND declared IS NOT NULL"
    found = yield from query(
        f"SELECT name FROM {{schedules}} WHERE {overdue} LIMIT {BATCH_SIZE} {{skip_locked}}"
    )
    names = {name for (name,) in found}
    if removed := names and names - (yield from declarations.live_schedules()):
        yield from query("DELETE FROM {schedules} WHERE name IN :names", names=list(removed))
    return len(removed) == BATCH_SIZE
