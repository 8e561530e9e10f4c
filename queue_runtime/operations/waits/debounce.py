"""A debounced call that arrives while its duplicate runs waits as that job's successor.

It needs no wake-up: the transaction that stores the running job's outcome hands the key over.
"""

from collections.abc import Collection, Sequence
from functools import partial

from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import Row, State, Wait
from queue_runtime.model.unique import rule_of, successor_key
from queue_runtime.operations.waits.reason import Repair, WaitReason
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, chunks, query


class Debounce(WaitReason):
    name = Wait.DUPLICATE

    def explain(self, job: Row) -> Operation[Explanation | None]:
        _, held = yield from rows.holders([(job.kind, job.unique_key)])
        for running in held.values():
            text = f"waits for job {running.id}, which is running with the same unique key"
            return say(job, Reason.TWIN, text, blocked_by=running.id)
        return None

    def sweep(self) -> Operation[list[Repair]]:
        """Freeing a successor can meet a duplicate that is not yet committed, so it never waits."""
        found = yield from query(
            """
            SELECT id FROM {jobs} AS successor WHERE state = 'pending' AND waits = :waits
            AND NOT EXISTS (
                SELECT 1 FROM {jobs} WHERE kind = successor.kind AND held_key = successor.unique_key
            )
            """,
            waits=self.name,
        )
        stranded = [id for (id,) in found]
        return [Repair(partial(self._free, ids), patient=False) for ids in chunks(stranded)]

    def _free(self, ids: Sequence[int]) -> Operation[None]:
        now, locked, _ = yield from rows.lock(ids)
        waiting = {(j.kind, j.unique_key): j for j in locked.values() if j.waits == self.name}
        _, held = yield from rows.holders(list(waiting))
        stranded = [job for key, job in waiting.items() if key not in held]
        yield from rows.save((job, transitions.succeeding(job, now)) for job in stranded)


def lock_successors(jobs: Collection[Row], *, wait: bool) -> Operation[rows.Locked]:
    """The successors of locked, running jobs, by the id of the job that each one follows."""
    followed = {
        (job.kind, successor_key(job)): job.id
        for job in jobs
        if job.unique_key and job.state == State.RUNNING and rule_of(job).replace
    }
    _, held = yield from rows.holders(list(followed))
    duplicate_of = {row.id: followed[kind, key or ""] for (kind, key), row in held.items()}
    now, locked, busy = yield from rows.lock(duplicate_of, wait=wait)
    waiting = {duplicate_of[id]: row for id, row in locked.items() if not row.is_final}
    return rows.Locked(now, waiting, {duplicate_of[id] for id in busy})
