"""What each reason to wait provides. A new one subclasses this, and joins `wake_ups.REASONS`."""

from collections.abc import Iterable, Sequence
from enum import Enum
from typing import ClassVar, NamedTuple

from queue_runtime.model.explanation import Explanation
from queue_runtime.model.row import Row
from queue_runtime.storage.effects import Change, Effects, WakeUp
from queue_runtime.storage.operation import Operation, Work, chunks, nothing


class Locks(Enum):
    """What reconciling locks, which decides where and how often it may be done."""

    OWN = "only jobs that the transaction is changing anyway, so the application's may do it too"
    JOBS = "other jobs, without waiting for them, so it may be repeated within a transaction"
    GATES = "gates, which it waits for, so it is done once and in the lock order"


class Repair(NamedTuple):
    """One transaction of a sweep. Unless `patient`, it is dropped rather than wait for a lock."""

    work: Work[object]
    patient: bool = True


class WaitReason:
    """Every method has a default that does nothing."""

    name: ClassVar[str | None] = None
    """What `Row.waits` holds while a job waits for this."""
    subject: ClassVar[str | None] = None
    """What its wake-ups are stored under."""
    locks: ClassVar[Locks] = Locks.JOBS

    def wakes(self, changes: Sequence[Change]) -> Iterable[WakeUp]:
        """The wake-ups that these changes call for. It is pure, and sees every job's changes."""
        return ()

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        """Move on the jobs that need not wait any more, deciding only from what is stored."""
        return nothing(None)

    def explain(self, job: Row) -> Operation[Explanation | None]:
        """What holds up a job that waits for this, or None if it is about to move on."""
        return nothing(None)

    def blockers(self, jobs: list[Row]) -> Operation[list[tuple[int, int]]]:
        """Pairs of one of these waiting jobs and a job that it waits for, to find deadlocks."""
        return nothing([])

    def sweep(self) -> Operation[list[Repair]]:
        """Read what outside damage, such as rows deleted by hand, may have left stuck."""
        return nothing([])

    def forget(self, ids: Sequence[int]) -> Operation[None]:
        """Delete this reason's own rows for jobs that have been deleted."""
        return nothing(None)


def waking(wake_ups: list[WakeUp]) -> list[Repair]:
    """Repairs that only reconcile."""

    def repair(some: Sequence[WakeUp]) -> Repair:
        def work() -> Operation[None]:
            yield Effects(*some)

        return Repair(work)

    return [repair(some) for some in chunks(wake_ups)]
