"""Flows that have stopped because a replay did not match their history.

Such a job waits for other code, or for an operator. Trying it again costs no attempt, and changes
nothing unless it then matches.
"""

from collections.abc import Mapping, Sequence

from queue_runtime.arguments.payloads import read
from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import Failure, Row, Wait
from queue_runtime.operations.wait_reason import WaitReason
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, nothing, query

_DIVERGED = "FROM {jobs} WHERE diverged_in > '' AND waits = 'diverged'"


class Divergence(WaitReason):
    name = Wait.DIVERGED

    def explain(self, job: Row) -> Operation[Explanation | None]:
        causes = [failure.message for failure in read(job.errors, list[Failure], ())]
        text = (
            f"has diverged from its history: {''.join(causes[-1:])}. It is tried again when a"
            " worker with other code starts, or when it is retried"
        )
        return nothing(say(job, Reason.DIVERGED, text))


def under_other_code(codes: Mapping[str, str]) -> Operation[list[int]]:
    """The jobs that diverged under other code than that which a worker has for their kinds."""
    found = yield from query(f"SELECT id, kind, diverged_in {_DIVERGED}")
    return [id for id, kind, code in found if codes.get(kind, code) != code]


def try_again(ids: Sequence[int]) -> Operation[None]:
    now, locked, _ = yield from rows.lock(ids)
    jobs = [job for job in locked.values() if job.waits == Wait.DIVERGED]
    yield from rows.save((job, transitions.unblocked(job, now)) for job in jobs)


def counts(most: int) -> Operation[list[tuple[str, str, int, int]]]:
    """Each queue and kind that has any, with how many, and the id of one."""
    found = yield from query(
        f"""
        SELECT queue, kind, count(*), min(id)
        FROM (SELECT id, queue, kind {_DIVERGED} LIMIT {most:d}) AS diverged GROUP BY queue, kind
        """
    )
    return sorted((queue, kind, count, id) for queue, kind, count, id in found)
