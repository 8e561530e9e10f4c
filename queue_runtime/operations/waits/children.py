"""A parent waits for its children, and the children of a dead parent are cancelled."""

from collections.abc import Iterator, Sequence
from functools import partial

from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import DEAD, FINAL, Row, Wait
from queue_runtime.operations.waits import signals, trees
from queue_runtime.operations.waits.reason import Locks, Repair, WaitReason, waking
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, SOON, Change, Effects, WakeUp, ends
from queue_runtime.storage.operation import Operation, chunks, query


class Children(WaitReason):
    name = Wait.CHILDREN
    subject = "parent"

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if old.parent_id and ends(old, new):
                yield WakeUp(self.subject, str(old.parent_id))
            if new.waits == self.name != old.waits and old is not NO_JOB:
                yield WakeUp(self.subject, str(new.id))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        """Siblings that finish at once take turns on their parent's lock, so the last sees all."""
        now, parents, busy = yield from rows.lock({int(wake_up.target) for wake_up in wake_ups})
        yield Effects(*(WakeUp(self.subject, str(id), delay=SOON) for id in busy))
        if waiting := [id for id, parent in parents.items() if parent.waits == self.name]:
            # From the back: the front of the index is full of children that have just finished.
            done = yield from query(
                """
                SELECT id FROM {jobs} AS parent WHERE id IN :ids AND (
                    SELECT id FROM {jobs} WHERE parent_id = parent.id AND finalized_at IS NULL
                    ORDER BY finalized_at DESC, id DESC LIMIT 1
                ) IS NULL
                """,
                ids=waiting,
            )
            ready = {id for (id,) in done}
            if others := [id for id in waiting if parents[id].format and id not in ready]:
                ready |= yield from _with_a_finished_round(others)
            yield from rows.save(
                (parents[id], transitions.unblocked(parents[id], now)) for id in sorted(ready)
            )

    def explain(self, job: Row) -> Operation[Explanation | None]:
        ((total, done),) = yield from query(
            "SELECT count(*), count(finalized_at) FROM {jobs} WHERE parent_id = :id", id=job.id
        )
        if done == total:
            return None
        text = f"waits for {total - done} of its {total} children"
        if job.format and (also := (yield from signals.doings(job))):
            text += f", and {also}"
        return say(job, Reason.CHILDREN, text, until=job.wait_until)

    def blockers(self, jobs: list[Row]) -> Operation[list[tuple[int, int]]]:
        found = yield from query(
            """
            SELECT parent_id, id FROM {jobs}
            WHERE parent_id IN :ids AND finalized_at IS NULL AND waits IS NOT NULL
            """,
            ids=[job.id for job in jobs],
        )
        return [(parent, child) for parent, child in found]

    def sweep(self) -> Operation[list[Repair]]:
        found = yield from query(
            "SELECT id FROM {jobs} WHERE state = 'pending' AND waits = 'children'"
        )
        return waking([WakeUp(self.subject, str(id)) for (id,) in found])


def _with_a_finished_round(parents: list[int]) -> Operation[set[int]]:
    """A handler that waits for several rounds at once goes on as each of them ends."""
    found = yield from query(
        """
        SELECT job_id FROM {steps} AS step
        WHERE job_id IN :ids AND state = 'waiting' AND kind IN ('gather', 'run') AND (
            SELECT id FROM {jobs}
            WHERE parent_id = step.job_id AND finalized_at IS NULL AND round = step.name
            ORDER BY finalized_at DESC, id DESC LIMIT 1
        ) IS NULL
        """,
        ids=parents,
    )
    return {id for (id,) in found}


class Orphans(WaitReason):
    """No job waits for this. It ends the waits of all that is below a dead job."""

    subject = "orphans"
    locks = Locks.OWN

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if new.is_parent:
                doomed = new.cancel_requested and not old.cancel_requested
                if doomed or (new.state in DEAD and ends(old, new)):
                    yield WakeUp(self.subject, str(new.id))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        parents = yield from rows.fetch({int(wake_up.target) for wake_up in wake_ups}, args=False)
        doomed = [job.id for job in parents if job.state in DEAD or job.cancel_requested]
        below = yield from trees.descendants(doomed)
        for some in chunks([child.id for child in below if child.state not in FINAL]):
            now, locked, busy = yield from rows.lock(some)
            yield from rows.save((row, transitions.cancelled(row, now)) for row in locked.values())
            if busy:
                yield Effects(*(WakeUp(self.subject, str(id), delay=SOON) for id in doomed))

    def sweep(self) -> Operation[list[Repair]]:
        """Children whose parent has vanished become roots, or nothing would ever prune them."""
        found = yield from query(
            """
            SELECT parent_id FROM (
                SELECT DISTINCT parent_id FROM {jobs} WHERE parent_id IS NOT NULL
            ) AS named WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE id = named.parent_id)
            """
        )
        vanished = [id for (id,) in found]
        return [Repair(partial(trees.detach_children, list(ids))) for ids in chunks(vanished)]
