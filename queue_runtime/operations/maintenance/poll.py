"""What a worker asks from time to time: what notifications missed, and whether any work is left."""

from typing import NamedTuple

from queue_runtime.operations import gates
from queue_runtime.operations.jobs.claim import PRESENT, Served
from queue_runtime.operations.jobs.wake_ups import IS_TIMER
from queue_runtime.operations.maintenance import repair, timers
from queue_runtime.operations.maintenance.timers import IS_DELAYED
from queue_runtime.operations.schedules import stored as schedules
from queue_runtime.operations.workers import crashes
from queue_runtime.storage.operation import Operation, query


class PollResult(NamedTuple):
    """All that a notification could have told a worker."""

    claims: dict[int, tuple[int, bool]]
    """The token and the cancel request of each job that it holds."""
    ready: set[str]
    paused: set[str]
    wake_ups_due: bool
    vacancy: bool
    resigning: str | None
    suspects: bool
    now: int


def read(worker: str, served: Served) -> Operation[PollResult]:
    found = yield from query(
        f"""
        WITH {PRESENT}
        SELECT 'claim', '', id, token, coalesce(cancel_requested, 0) FROM {{jobs}}
        WHERE worker = :worker
        UNION ALL SELECT 'now', '', {{now}}, 0, 0
        UNION ALL SELECT 'paused', name, 0, 0, 0 FROM {{queues}} WHERE paused_at IS NOT NULL
        UNION ALL SELECT 'vacancy', '', 0, 0, 0 FROM {{leader}} WHERE expires_at <= {{now}}
        UNION ALL SELECT 'resigning', worker, 0, 0, 0 FROM {{leader}} WHERE resign = 1
        UNION ALL SELECT 'wake_ups_due', '', 0, 0, 0
        WHERE (SELECT min(due_at) FROM {{nudges}}) <= {{now}}
        UNION ALL SELECT 'suspects', '', 0, 0, 0
        WHERE (SELECT min(crashes) FROM {{jobs}} WHERE {crashes.WAITING}) IS NOT NULL
        UNION ALL SELECT 'ready', at_queue, 0, 0, 0 FROM present WHERE at_kind IN :kinds
        """,
        worker=worker,
        **served.params,
    )
    claims = {id: (token, bool(cancel)) for tag, _, id, token, cancel in found if tag == "claim"}

    def names(wanted: str) -> set[str]:
        return {name for tag, name, *_ in found if tag == wanted}

    paused = names("paused")
    resigning = min(names("resigning"), default=None)
    return PollResult(
        claims,
        names("ready") - paused,
        paused,
        bool(names("wake_ups_due")),
        bool(names("vacancy")),
        resigning,
        bool(names("suspects")),
        next(now for tag, _, now, *_ in found if tag == "now"),
    )


def has_work(served: Served, horizon: int, soon: int) -> Operation[bool]:
    """Whether a job in one of the queues and kinds is due, or throttled for less than `horizon`.

    With a `horizon`, a dead worker's job counts too, since its rescue is only a matter of time.
    So does a wake-up that is put off by no more than `soon`.
    It is one statement, so that a job which is moving from one state to the next is not missed.
    """
    found = yield from query(
        f"""
        WITH {PRESENT}
        SELECT 1 FROM :served AS served
        WHERE NOT EXISTS (
            SELECT 1 FROM {{queues}} WHERE name = served_queue AND paused_at IS NOT NULL
        ) AND (
            served_queue IN (SELECT at_queue FROM present WHERE at_kind IN :kinds) OR EXISTS (
                SELECT 1 FROM {{jobs}} WHERE {IS_DELAYED} AND run_at <= {{now}}
                    AND queue = served_queue AND kind IN :kinds
            ) OR EXISTS (
                SELECT 1 FROM {{gates}} WHERE (wake_at <= {{now}} + :horizon OR used > 0) AND (
                    SELECT 1 FROM {{jobs}} WHERE gate = name AND queue = served_queue
                        AND kind IN :kinds AND {gates.WAITLISTED} ORDER BY gate, queue, kind LIMIT 1
                ) IS NOT NULL
            )
        )
        UNION ALL SELECT 1 FROM {{nudges}}
        WHERE due_at <= {{now}} + CASE WHEN {IS_TIMER} THEN 0 ELSE CAST(:soon AS bigint) END
        UNION ALL SELECT 1 FROM {{schedules}} WHERE next_at <= {{now}} AND {schedules.FIRES}
        UNION ALL SELECT 1 FROM {{jobs}} WHERE {timers.CAN_EXPIRE} AND start_by <= {{now}}
        UNION ALL SELECT 1 FROM {{jobs}} WHERE {timers.HAS_DEADLINE} AND deadline <= {{now}}
        UNION ALL SELECT 1 FROM {{jobs}} WHERE wait_until <= {{now}}
        UNION ALL SELECT 1 FROM {{jobs}} AS job WHERE {repair.ABANDONED if horizon else "false"}
        LIMIT 1
        """,
        **served.params,
        horizon=horizon,
        soon=soon,
    )
    return bool(found)


def until_needed(served: Served) -> Operation[int | None]:
    """How long until the database could need this worker, if nothing is enqueued meanwhile.

    Any worker's running job may come to need a rescue.
    """
    ((*times, now),) = yield from query(
        f"""
        WITH {PRESENT}
        SELECT CASE WHEN EXISTS (
            SELECT 1 FROM present WHERE at_kind IN :kinds
                AND at_queue NOT IN (SELECT name FROM {{queues}} WHERE paused_at IS NOT NULL)
        ) OR EXISTS (SELECT 1 FROM {{jobs}} WHERE worker IS NOT NULL)
        THEN 0 END, (SELECT min(due_at) FROM {{nudges}}), {timers.NEXT_TIMES}, {{now}}
        """,
        **served.params,
    )
    return min((time - now for time in times if time is not None), default=None)
