"""What a job leaves behind when it continues, and finding the flows that ought to."""

from collections.abc import Sequence

from queue_runtime.model.outcomes import Continued
from queue_runtime.model.row import Row
from queue_runtime.operations.workflows import steps, streams, trees
from queue_runtime.operations.workflows.steps import StepWrite
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, execute, query


def forget_history(continued: Sequence[tuple[Row, Continued]]) -> Operation[None]:
    """For locked jobs that still run. A signal that has been read stays only if it has a key.

    An answer that its wait never read goes too, or the next wait of that name would take it.
    """
    if not continued:
        return
    ids = [job.id for job, _ in continued]
    last = [StepWrite(job.id, job.token, how.records) for job, how in continued if how.records]
    if last:
        yield from steps.store(last, wait=True)
    yield from rows.forget_steps(ids)
    yield from streams.forget_history(ids)
    yield from execute(
        """
        DELETE FROM {signals}
        WHERE job_id IN :ids AND key IS NULL AND coalesce(taken_by, for_wait) IS NOT NULL
        """,
        ids=ids,
    )
    if parents := [job.id for job, _ in continued if job.is_parent]:
        gathered = yield from query(
            "SELECT id FROM {jobs} WHERE parent_id IN :ids AND round IS NOT NULL", ids=parents
        )
        yield from trees.detach([id for (id,) in gathered])


def slow_flows(most: int) -> Operation[list[tuple[str, str, int, int, int]]]:
    """Each queue and kind that has any, with how many, the most calls, and the id of one."""
    found = yield from query(
        f"""
        SELECT queue, kind, count(*), max(slow_calls), min(id) FROM (
            SELECT id, queue, kind, slow_calls FROM {{jobs}}
            WHERE slow_calls IS NOT NULL AND finalized_at IS NULL LIMIT {most:d}
        ) AS slow GROUP BY queue, kind
        """
    )
    return sorted((queue, kind, count, calls, id) for queue, kind, count, calls, id in found)
