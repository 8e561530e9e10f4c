"""Whether a step has outlived the transaction that another branch lent it.

`asyncio.gather` passes one branch's error on and leaves the others running, so the handler may roll
back under a step. That looks just like a step which has committed, and it must not be stored.
"""

import asyncio
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from queue_runtime.worker.workflows.branches import awaiters_of, has_failed_gather
from queue_runtime.worker.workflows.calls import Calls
from queue_runtime.worker.workflows.frames import blocks_of, is_inside, open_blocks
from queue_runtime.worker.workflows.transactions import identities, open_parts
from queue_runtime.worker.workflows.wrappers import connections_of


class TransactionEnded(RuntimeError):
    """The error of such a step. Another try could not mend it."""


class _Block(NamedTuple):
    """A `with` block that holds connections."""

    task: asyncio.Task[object]
    manager: object
    connections: set[int]


class Loan:
    """It is made when a step is called in a task of its own."""

    _has_ended = False

    def __init__(self, calls: Calls, task: asyncio.Task[object]) -> None:
        self._calls, self._task, self._failures = calls, task, len(calls.failures)
        lenders = {calls.attempt.handler_task, *awaiters_of(task)} - {task}
        self._blocks = [
            _Block(lender, managers[0], held)
            for lender in filter(None, lenders)
            for managers in blocks_of(lender)
            if (held := _identities(connections_of(managers)))
        ]
        self._open: list[object] = []

    async def begin(self, sources: Sequence[object]) -> None:
        """The step is about to use these. Its own branch's, and its providers', outlast it."""
        lasting = [*await open_blocks(self._task), *self._calls.attempt.provided]
        own, used = _identities(connections_of(lasting)), _identities(sources)
        self._blocks = [block for block in self._blocks if block.connections & used]
        self._open = [s for s in sources if not identities(s) & own and await open_parts(s)]

    @property
    def is_left_behind(self) -> bool:
        return self._calls.has_failed or has_failed_gather(self._task)

    async def has_ended(self) -> bool:
        self._has_ended = self._has_ended or await self._is_taken_back()
        return self._has_ended

    async def _is_taken_back(self) -> bool:
        calls, is_left_behind = self._calls, self.is_left_behind
        if not all(is_inside(block.task, block.manager) for block in self._blocks):
            has_met_an_error = len(calls.failures) > self._failures or calls.look().are_unwinding
            return is_left_behind or has_met_an_error
        return is_left_behind and not all([await open_parts(source) for source in self._open])


def _identities(sources: Iterable[object]) -> set[int]:
    return {key for source in sources for key in identities(source)}
