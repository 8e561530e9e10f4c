"""Giving their tasks' options to the jobs that were sent by name before any worker had the task.

This happens when that worker starts, and before it claims. Of jobs that turn out to be duplicates,
the one that an enqueue would have kept goes on, and the others are cancelled.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from queue_runtime.model import policy, transitions
from queue_runtime.model.published import Published
from queue_runtime.model.row import Failure, Row, State
from queue_runtime.model.unique import rule_of
from queue_runtime.operations import unique
from queue_runtime.storage import rows
from queue_runtime.storage.operation import BATCH_SIZE, Operation, clock, query

_UNSTARTED = "by_name IS NOT NULL AND attempted_at IS NULL AND finalized_at IS NULL"


def waiting(tasks: Mapping[str, Published]) -> Operation[list[str]]:
    """The kinds that have such jobs."""
    if not (kinds := [kind for kind, task in tasks.items() if task.changes_jobs]):
        return []
    found = yield from query(
        f"SELECT DISTINCT kind FROM {{jobs}} WHERE {_UNSTARTED} AND kind IN :kinds", kinds=kinds
    )
    return [kind for (kind,) in found]


def complete(kind: str, task: Published) -> Operation[int]:
    """Gives how many jobs it took, which is at most a batch."""
    is_debounced = rule_of(task.row).replace  # so the latest call wins
    found = yield from query(
        f"""
        SELECT {rows.COLUMNS} FROM {{jobs}} WHERE {_UNSTARTED} AND kind = :kind
        ORDER BY id {"DESC" if is_debounced else ""} LIMIT {BATCH_SIZE} {{skip_locked}}
        """,
        kind=kind,
    )
    before, now = [Row(*values) for values in found], (yield from clock())
    after = [_completed(job, task) for job in before]
    rivals = yield from unique.rivals(after)

    def placed(job: Row) -> Row:
        if job.id in rivals:
            reason = Failure(f"it is a duplicate of job {rivals[job.id]}")
            return transitions.finished(job, State.CANCELLED, now, reason)
        return transitions.rescheduled(job if job.held_key else transitions.keyed(job), now)

    yield from rows.save(zip(before, map(placed, after), strict=True))
    return len(before)


def _completed(job: Row, task: Published) -> Row:
    """A key that it gains is not yet held. One that the call gave it stays as it is."""
    is_tied = job.parent_id or job.is_parent or job.awaited or job.unique_key
    new = task.applied(job, may_be_unique=not is_tied)
    kind = job.kind if job.unique_key else new.kind
    start_by = job.start_by or policy.start_by(new, new.due)
    return replace(new, kind=kind, held_key=job.held_key, start_by=start_by)
