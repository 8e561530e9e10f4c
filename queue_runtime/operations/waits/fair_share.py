"""A job with a fair key waits to be given its turn, which an enqueue cannot do without a lock."""

from collections.abc import Iterator, Sequence

from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import Row, State, Wait
from queue_runtime.operations.waits import gates, served, turns
from queue_runtime.operations.waits.reason import Locks, Repair, WaitReason, waking
from queue_runtime.storage.effects import SOON, Change, Effects, WakeUp
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query

_MOST_COUNTED = 10_000


class FairShare(WaitReason):
    """A wake-up names a queue, so any of them finds a new key, however many came before it.

    Its `kind` is the key to go on from. With `reset` it comes from a transaction that holds a
    limit's gate, and so is only passed on to a later one.
    """

    name = Wait.FAIR_SHARE
    subject = "fair"
    locks = Locks.GATES

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        # A job that was waiting with a turn may have been refused by a limit just now.
        joined = {
            (new.queue, old.turn is not None and old.state != State.RUNNING)
            for old, new in changes
            if new.waits == self.name
        }
        return (WakeUp(self.subject, queue, reset=int(later)) for queue, later in joined)

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        firsts: dict[str, str] = {}
        for wake_up in wake_ups:
            if wake_up.reset:
                yield Effects(WakeUp(self.subject, wake_up.target))
            else:
                firsts[wake_up.target] = max(firsts.get(wake_up.target, ""), wake_up.kind or "")
        if firsts:
            # No limit's gate starts with a line break, and a group's goes on with a digit.
            yield from gates.lock_groups([f"\nfair:{queue}" for queue in firsts])
        for queue, first in firsts.items():
            yield from self._next_batch(queue, first)

    def _next_batch(self, queue: str, first: str) -> Operation[None]:
        """Go round the keys, a batch to a transaction, until no job of the queue needs a turn."""
        keys = yield from turns.keys_in_need(queue, first)
        given = (yield from turns.give(queue, keys[:BATCH_SIZE])) if keys else 0
        if len(keys) > BATCH_SIZE:
            yield Effects(WakeUp(self.subject, queue, kind=keys[-1]))
        elif first or given >= BATCH_SIZE:
            yield Effects(WakeUp(self.subject, queue))
        elif keys and (yield from turns.keys_in_need(queue, "")):
            yield Effects(WakeUp(self.subject, queue, delay=0 if given else SOON))

    def explain(self, job: Row) -> Operation[Explanation | None]:
        """Only a worker gives turns, so with none the better answer is that there is none."""
        if not (yield from served.kinds_by_queue()):
            return None
        return say(job, Reason.FAIR_SHARE, f"is about to be given its turn, as {_share(job)}")

    def sweep(self) -> Operation[list[Repair]]:
        found = yield from query(f"SELECT DISTINCT queue FROM {{jobs}} WHERE {turns.NEEDS_TURN}")
        return waking([WakeUp(self.subject, queue) for (queue,) in found])


def place_in_turn(job: Row) -> Operation[str]:
    """A sentence to add to the explanation of a job that has its turn and has not started."""
    ((ahead,),) = yield from query(
        f"""
        SELECT count(*) FROM (
            SELECT 1 FROM {{jobs}} WHERE {turns.HAS_TURN} AND fair_key = :key AND queue = :queue
                AND priority = :priority AND rota = :rota AND turn < :turn LIMIT {_MOST_COUNTED}
        ) AS ahead
        """,
        key=job.fair_key,
        queue=job.queue,
        priority=job.priority,
        rota=job.rota,
        turn=job.turn,
    )
    count = f"{ahead:,}{' or more' * (ahead == _MOST_COUNTED)}"
    place = f"behind {count} of that key's jobs" if ahead else "and is that key's next job"
    return f"It takes turns as {_share(job)}, {place}."


def _share(job: Row) -> str:
    return f"fair key {job.fair_key!r} with weight {job.weight or 1:g}"
