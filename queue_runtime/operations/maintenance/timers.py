"""Moving jobs on when their time comes: delayed jobs, retries, sleepers and those that are late."""

from collections.abc import Sequence

from msgspec.structs import replace

from queue_runtime.driver import Rows
from queue_runtime.model import transitions
from queue_runtime.model.policy import has_expired
from queue_runtime.model.row import DELAYED, Failure, Row, State
from queue_runtime.model.unique import lacks_key
from queue_runtime.operations import unique
from queue_runtime.operations.schedules import stored as schedules
from queue_runtime.operations.workflows import signals
from queue_runtime.storage import rows
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query, together
from queue_runtime.values import SECOND

CAN_EXPIRE = "start_by IS NOT NULL AND finalized_at IS NULL AND worker IS NULL"
HAS_DEADLINE = "deadline IS NOT NULL AND finalized_at IS NULL AND worker IS NULL"
"""Each is in the words of its index."""

IS_DELAYED = "state IN ('scheduled', 'retryable')"
NEXT_TIMES = f"""
    (SELECT min(run_at) FROM {{jobs}} WHERE {IS_DELAYED}),
    (SELECT min(start_by) FROM {{jobs}} WHERE {CAN_EXPIRE}),
    (SELECT min(deadline) FROM {{jobs}} WHERE {HAS_DEADLINE}),
    (SELECT min(wait_until) FROM {{jobs}} WHERE wait_until IS NOT NULL),
    (SELECT min(next_at) FROM {{schedules}} WHERE {schedules.FIRES})
"""


def next_due() -> Operation[tuple[int | None, int | None]]:
    """How long until a delayed job is due, or one wakes or expires, and until a schedule ticks."""
    ((*times, tick, now),) = yield from query(f"SELECT {NEXT_TIMES}, {{now}}")
    waits = [time - now for time in times if time is not None]
    return min(waits, default=None), None if tick is None else tick - now


def promote() -> Operation[tuple[int, list[int]]]:
    """How many jobs moved on, and the ids of due retries that must first take their key back."""
    moved = (yield from _end_late_jobs()) + (yield from signals.wake_due())
    due = yield from query(
        f"""
        SELECT {rows.WITHOUT_ARGS}, {{now}} FROM {{jobs}} WHERE {IS_DELAYED} AND run_at <= {{now}}
        ORDER BY run_at LIMIT {BATCH_SIZE} {{skip_locked}}
        """
    )
    jobs = [Row(*values[:-1]) for values in due]
    now = max([values[-1] for values in due] + [job.run_at for job in jobs], default=0)
    ready = [job for job in jobs if not lacks_key(job)]
    yield from rows.save((job, transitions.route(job, now)) for job in ready)
    return moved + len(ready), [job.id for job in jobs if lacks_key(job)]


def promote_keyless(ids: Sequence[int]) -> Operation[None]:
    """This can meet a duplicate that is not yet committed, so it is run apart, and impatiently."""
    now, due = yield from _lock_keyless(ids)
    rivals = yield from unique.rivals(due)

    def promoted(job: Row) -> Row:
        if job.id not in rivals:
            return transitions.route(transitions.keyed(job), now)
        reason = Failure(
            f"its unique key was taken by job {rivals[job.id]} while it waited to retry"
        )
        return transitions.finished(job, State.DISCARDED, now, reason)

    yield from rows.save((job, promoted(job)) for job in due)


def postpone_keyless(ids: Sequence[int]) -> Operation[None]:
    now, due = yield from _lock_keyless(ids)
    yield from rows.save((job, replace(job, run_at=now + SECOND // 2)) for job in due)


def _lock_keyless(ids: Sequence[int]) -> Operation[tuple[int, list[Row]]]:
    now, locked, _ = yield from rows.lock(ids)
    due = [j for j in locked.values() if j.state in DELAYED and j.run_at <= now and lacks_key(j)]
    return now, sorted(due, key=lambda job: (job.run_at, job.id))


def _end_late_jobs() -> Operation[int]:
    def passed(column: str, where: str) -> Operation[Rows]:
        return query(
            f"""
            SELECT {rows.WITHOUT_ARGS}, {{now}} FROM {{jobs}} WHERE {where} AND {column} <= {{now}}
            ORDER BY {column} LIMIT {BATCH_SIZE} {{skip_locked}}
            """
        )

    def ended(job: Row, now: int) -> Row:
        return (transitions.expired if has_expired(job, now) else transitions.overdue)(job, now)

    found = yield from together(passed("start_by", CAN_EXPIRE), passed("deadline", HAS_DEADLINE))
    late = {values[0]: (Row(*values[:-1]), values[-1]) for some in found for values in some}
    yield from rows.save((job, ended(job, now)) for job, now in late.values())
    return len(late)
