"""Starting an attempt that was claimed before its tokens came.

Much can happen while it waits for them, so it is looked at once more. It is given back if it has
been cancelled, if a limit has been put on hold or halted, or if a stall of this worker has left it
to start together with the attempts that were to follow it.
"""

import asyncio
import time

from queue_runtime.driver import Access
from queue_runtime.errors import DatabaseError
from queue_runtime.model.limits import Gate
from queue_runtime.model.outcomes import Released
from queue_runtime.operations.limits import admission
from queue_runtime.storage.writer import BatchedOperation
from queue_runtime.values import SECOND
from queue_runtime.worker.attempt.attempt import Attempt

JITTER = 0.01
"""Seconds by which timers and replies may bring starts closer together than their tokens."""

_RECHECK = BatchedOperation(admission.recheck, lambda _: Access.READ)


class EarlyStarts:
    def __init__(self) -> None:
        self._full_at: dict[str, float] = {}
        """By gate: when it would be full again, going by the times at which jobs really began."""

    async def wait(self, attempt: Attempt) -> bool:
        """Whether the attempt may now start. If not, its jobs have outcomes."""
        with attempt.timeout_paused():
            await asyncio.sleep((attempt.not_before or 0) - time.monotonic())
            passed = await _recheck(attempt)
        if passed is not None and self._take(passed):
            return True
        attempt.leave_out({row.id: Released(has_begun=False) for row in attempt.rows})
        return False

    def _take(self, passed: list[tuple[Gate, float]]) -> bool:
        """Spend each cost at its gate, or else none of them."""
        now, full_at, later = time.monotonic(), self._full_at, dict[str, float]()
        while full_at and full_at[oldest := next(iter(full_at))] <= now:
            del full_at[oldest]
        for gate, cost in passed:
            if (bucket := gate.bucket) and bucket.per and bucket.fills_quickly:
                each = bucket.per / SECOND / bucket.amount
                since = later.get(gate.name) or max(full_at.get(gate.name, now), now)
                later[gate.name] = since + cost * each
                if later[gate.name] > now + bucket.burst * each + JITTER:
                    return False
        for name in later:
            full_at.pop(name, None)  # so that the oldest stay in front
        full_at.update(later)
        return True


async def _recheck(attempt: Attempt) -> list[tuple[Gate, float]] | None:
    wanted = [(row, attempt.definition.gates(row)) for row in attempt.rows]
    try:
        return await attempt.services.reads.submit(_RECHECK, wanted)
    except DatabaseError:
        return None
