"""Whether a worker has anything left to wait for."""

from queue_runtime.operations.lifecycle import wake_ups
from queue_runtime.operations.lifecycle.present import PRESENT, Served
from queue_runtime.operations.maintenance import expiry, schedules, timers
from queue_runtime.operations.maintenance.timers import IS_DELAYED
from queue_runtime.operations.waits import gates, upgrade
from queue_runtime.storage.effects import SOON
from queue_runtime.storage.operation import Operation, query


def has_work(served: Served, horizon: int) -> Operation[bool]:
    """Whether a job in one of the queues and kinds is due, or throttled for less than `horizon`.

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
                SELECT 1 FROM {{gates}} AS waited CROSS JOIN {{jobs}}
                WHERE (wake_at <= {{now}} + :horizon OR used > 0)
                    AND gate = waited.name AND queue = served_queue AND kind IN :kinds
                    AND {gates.WAITLISTED}
            )
        )
        UNION ALL SELECT 1 FROM {{nudges}}
        WHERE due_at <= {{now}} + CASE subject WHEN 'limit' THEN 0 ELSE :soon END
            AND {wake_ups.IS_KNOWN}
        UNION ALL SELECT 1 FROM {{schedules}} WHERE next_at <= {{now}} AND {schedules.FIRES}
        UNION ALL SELECT 1 WHERE {upgrade.RELEASABLE}
        UNION ALL SELECT 1 FROM {{jobs}} WHERE {expiry.CAN_EXPIRE} AND start_by <= {{now}}
        UNION ALL SELECT 1 FROM {{jobs}} WHERE wait_until <= {{now}}
        LIMIT 1
        """,
        **served.params,
        horizon=horizon,
        soon=min(horizon, SOON),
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
        ) OR EXISTS (SELECT 1 FROM {{jobs}} WHERE worker IS NOT NULL) OR {upgrade.RELEASABLE}
        THEN 0 END, (SELECT min(due_at) FROM {{nudges}}), {timers.NEXT_TIMES}, {{now}}
        """,
        **served.params,
    )
    return min((time - now for time in times if time is not None), default=None)
