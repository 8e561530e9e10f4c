"""Whether a worker has anything left to wait for."""

from collections.abc import Collection

from queue_runtime.operations.lifecycle import pulse, wake_ups
from queue_runtime.operations.maintenance import expiry, schedules
from queue_runtime.operations.maintenance.timers import IS_DELAYED
from queue_runtime.operations.waits import gates, upgrade
from queue_runtime.storage.effects import SOON
from queue_runtime.storage.operation import Operation, query


def has_work(served: Collection[tuple[str, str]], horizon: int) -> Operation[bool]:
    """Whether a job in one of the queues and kinds is due, or throttled for less than `horizon`.

    It is one statement, so that a job which is moving from one state to the next is not missed.
    """
    found = yield from query(
        f"""
        SELECT 1 FROM :served AS served
        WHERE NOT EXISTS (
            SELECT 1 FROM {{queues}} WHERE name = served_queue AND paused_at IS NOT NULL
        ) AND (
            EXISTS (
                SELECT 1 FROM {{jobs}}
                WHERE state = 'available' AND queue = served_queue AND kind = served_kind
            ) OR EXISTS (
                SELECT 1 FROM {{jobs}} WHERE {IS_DELAYED} AND run_at <= {{now}}
                    AND queue = served_queue AND kind = served_kind
            ) OR EXISTS (
                SELECT 1 FROM {{gates}} AS waited CROSS JOIN {{jobs}}
                WHERE (wake_at <= {{now}} + :horizon OR used > 0)
                    AND gate = waited.name AND queue = served_queue AND kind = served_kind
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
        served=pulse.served_batch(served),
        horizon=horizon,
        soon=min(horizon, SOON),
    )
    return bool(found)
