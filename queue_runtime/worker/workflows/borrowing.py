"""Stopping a step that has outlived the transaction which another branch lent it.

`asyncio.gather` passes one branch's error on and leaves the others running, so the handler may roll
back under a step. Such a step looks just like one that has committed, and must not be stored. Nor
may it write again, which would begin a transaction that nobody ends.
"""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from queue_runtime.event_loop import start_task
from queue_runtime.worker.workflows.branches import awaiters_of, gathers_around
from queue_runtime.worker.workflows.calls import Calls
from queue_runtime.worker.workflows.frames import blocks_of, is_inside, open_blocks
from queue_runtime.worker.workflows.timeouts import GLANCE, POLL
from queue_runtime.worker.workflows.transactions import identities, open_parts
from queue_runtime.worker.workflows.wrappers import connections_of

T = TypeVar("T")


class TransactionEnded(RuntimeError):
    """The error of such a step. Another try could not mend it."""


class _Block(NamedTuple):
    """A `with` block that holds connections."""

    task: asyncio.Task[Any]
    manager: object
    connections: set[int]


class Lenders:
    """The blocks around each branch of one run."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._blocks: WeakKeyDictionary[asyncio.Task[Any], list[_Block]] = WeakKeyDictionary()

    def loan_to(self, task: asyncio.Task[Any], step: str) -> "Loan":
        """A branch that is left behind keeps the blocks of its earlier step: they may be gone."""
        calls = self._calls
        if task not in self._blocks or not _is_left_behind(calls, task):
            lenders = {calls.attempt.handler_task, *awaiters_of(task)} - {task}
            self._blocks[task] = [
                _Block(lender, managers[0], held)
                for lender in filter(None, lenders)
                for managers in blocks_of(lender)
                if (held := _identities(connections_of(managers)))
            ]
        return Loan(calls, task, step, self._blocks[task])


def _is_left_behind(calls: Calls, task: asyncio.Task[Any]) -> bool:
    return calls.has_failed or any(gather.done() for gather in gathers_around(task))


class Loan:
    """It is made when a step is called in a task of its own."""

    _has_ended = False

    def __init__(
        self, calls: Calls, task: asyncio.Task[Any], step: str, blocks: list[_Block]
    ) -> None:
        self._calls, self._task, self._step = calls, task, step
        self._failures = len(calls.failures)
        self._blocks = blocks
        self._open: list[object] = []

    async def begin(self, sources: Sequence[object]) -> None:
        """The step is about to use these. Its own branch's, and its providers', outlast it."""
        lasting = [*await open_blocks(self._task), *self._calls.attempt.provided]
        own, used = _identities(connections_of(lasting)), _identities(sources)
        self._blocks = [block for block in self._blocks if block.connections & used]
        self._open = [s for s in sources if not identities(s) & own and await open_parts(s)]

    @property
    def is_left_behind(self) -> bool:
        return _is_left_behind(self._calls, self._task)

    async def has_ended(self) -> bool:
        self._has_ended = self._has_ended or await self._is_taken_back()
        return self._has_ended

    async def check(self) -> None:
        if await self.has_ended():
            raise self._error()

    async def guard(self, work: Awaitable[T]) -> T:
        """Await the step's function, and cancel it if the loan ends."""
        if not (self._blocks or self._open):
            return await work
        try:
            async with asyncio.timeout(None) as scope:
                watching = start_task(self._end_with(scope))
                try:
                    return await work
                finally:
                    watching.cancel()
        except TimeoutError:
            if scope.expired():
                raise self._error() from None
            raise

    async def _end_with(self, scope: asyncio.Timeout) -> None:
        """Nothing tells when a block is left, so after each failure it looks often for a while."""
        gathers, pause = gathers_around(self._task), POLL
        while not await self.has_ended():
            signs = [self._calls.next_failure(), *(one for one in gathers if not one.done())]
            came, _ = await asyncio.wait(signs, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            pause = 0 if came else min(2 * pause or GLANCE, POLL)
        scope.reschedule(0)

    async def _is_taken_back(self) -> bool:
        calls = self._calls
        if not all(is_inside(block.task, block.manager) for block in self._blocks):
            has_met_a_failure = len(calls.failures) > self._failures
            return self.is_left_behind or has_met_a_failure or calls.look().are_unwinding
        if not (self._open and self.is_left_behind):
            return False
        return not all([await open_parts(source) for source in self._open])

    def _error(self) -> TransactionEnded:
        return TransactionEnded(
            f"an error in another branch ended the transaction of step {self._step!r}"
        )


def _identities(sources: Iterable[object]) -> set[int]:
    return {key for source in sources for key in identities(source)}
