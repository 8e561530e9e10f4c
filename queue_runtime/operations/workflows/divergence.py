"""Flows that other code has run: those that have diverged, and those that it left waiting.

A job whose replay did not match its history waits for other code, or for an operator. Trying it
again costs no attempt, and changes nothing unless it then matches.
"""

from collections.abc import Mapping, Sequence

from queue_runtime.arguments.payloads import read
from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import SUSPENDED, Failure, Row, Wait
from queue_runtime.operations.wait_reason import WaitReason
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, execute, nothing, query, together
from queue_runtime.values import MAX_ID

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


def with_histories(ids: Sequence[int]) -> Operation[tuple[list[Row], set[int]]]:
    """The jobs, and which of them have stored calls."""
    sql = "SELECT DISTINCT job_id FROM {steps} WHERE job_id IN :ids"
    jobs, begun = yield from together(rows.fetch(ids), query(sql, ids=list(ids)))
    return jobs, {id for (id,) in begun}


_IDS_PER_READ = 2_000


def waiting_in_other_code(
    codes: Mapping[str, str], after: int
) -> Operation[tuple[list[tuple[int, tuple[str, ...]]], int | None]]:
    """Some jobs, each with a call that other code suspended it in, and the id to go on after."""
    sql = "SELECT min(job_id) FROM {steps} WHERE job_id > :after"
    ((first,),) = yield from query(sql, after=after)
    if first is None:
        return [], None
    last = min(first + _IDS_PER_READ, MAX_ID)
    calls = yield from query(
        """
        SELECT job_id, name, code FROM {steps}
        WHERE job_id >= :first AND job_id <= :last AND state = 'waiting'
            AND NOT (code IN :codes)
        """,
        first=first,
        last=last,
        codes=list(codes.values()),
    )
    jobs = (yield from rows.fetch({id for id, *_ in calls}, args=False)) if calls else []
    kinds = {job.id: job.kind for job in jobs if job.kind in codes and job.waits in SUSPENDED}
    return [(id, (kinds[id], name, code)) for id, name, code in calls if id in kinds], last


def replay_under_new_code(ids: Sequence[int]) -> Operation[None]:
    """Their open calls lose their code, so that no other worker wakes them for the same deploy."""
    now, locked, _ = yield from rows.lock(ids)
    jobs = [job for job in locked.values() if job.waits in SUSPENDED]
    yield from rows.save((job, transitions.resumed(job, now)) for job in jobs)
    yield from execute(
        "UPDATE {steps} SET code = NULL WHERE job_id IN :ids AND state = 'waiting'",
        ids=[job.id for job in jobs],
    )
