"""One commit for all the writes that gathered during the last one. There is no timer.

A commit that is shared waits only briefly for a lock, since the application may hold that for
long. If it fails, each of its parts is tried alone.
"""

import asyncio
import contextvars
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

from queue_runtime.driver import Access
from queue_runtime.errors import ConfigurationError, DatabaseUnavailable
from queue_runtime.event_loop import start_task
from queue_runtime.storage.operation import (
    Operation,
    Work,
    all_together,
    one_by_one,
    together,
    without_committing,
)
from queue_runtime.storage.store import Store, rolls_back

Item = TypeVar("Item")
Result = TypeVar("Result")

logger = logging.getLogger("queue_runtime")

OUTAGES = (DatabaseUnavailable, ConfigurationError)
"""These say nothing about what was written. It may even have committed."""


class Write(NamedTuple):
    """One part of a commit. `failed` is called in an outage, or if it fails even when alone."""

    work: Work[Any]
    access: Access
    done: Callable[[Any], None]
    failed: Callable[[Exception], None]
    is_wanted: Callable[[], bool] = lambda: True
    alone: bool = False
    """Whether it must have a transaction of its own, which follows the shared one."""
    is_independent: bool = False
    """Whether it wakes no job, and is large enough to be worth a commit of its own."""
    takes_slots_back: bool = False
    """Whether this claim is to be left the slots that the commit frees. See `Transaction.freed`."""


class WriteSource(ABC):
    """Something that has a write to add to the next commit, once it has called `Writer.wake`."""

    claims = False
    """A claim follows the other writes and their effects, so it sees the jobs that they wake."""

    @abstractmethod
    def take(self) -> Write | None: ...


@dataclass(frozen=True, eq=False)
class BatchedOperation(Generic[Item, Result]):
    """An operation that serves many callers at once, with a result for each one's item."""

    operation: Callable[[Sequence[Item]], Operation[Sequence[Result]]]
    access: Callable[[Sequence[Item]], Access] = lambda _: Access.TRANSACTION


_Writes: TypeAlias = list[tuple[WriteSource, Write]]


class Writer:
    """What cannot share a commit waits on the connections of `fallback`, holding up no other.

    One that is given only reads gathers them in the same way.
    """

    def __init__(self, store: Store, fallback: Store, *, reconcile: bool = True) -> None:
        self.fault: str | None = None
        """An error outside the database, after which some source may never write again."""
        self._store = store
        self._fallback = fallback
        self._reconcile = reconcile
        self._context = contextvars.copy_context()
        self._due: dict[WriteSource, None] = {}
        self._callers: dict[BatchedOperation[Any, Any], _Callers] = {}
        self._under_way: _Writes = []
        self._task: asyncio.Task[None] | None = None
        self._closed = False

    def wake(self, source: WriteSource) -> None:
        self._due[source] = None
        if self._task is None and not self._closed:
            self._start()

    async def submit(self, batched: BatchedOperation[Item, Result], item: Item) -> Result:
        """The item's result, once it has committed."""
        if self._closed:
            raise DatabaseUnavailable("the runtime was closed during this call")
        if rolls_back.get() and batched.access([item]) is not Access.READ:
            return await self._alone(batched, item)
        callers = self._callers.get(batched) or self._callers.setdefault(batched, _Callers(batched))
        answer: asyncio.Future[Result] = asyncio.get_running_loop().create_future()
        callers.waiting.append((item, answer))
        self.wake(callers)
        try:
            return await answer
        except asyncio.CancelledError:
            self._give_up_if_unwanted()
            raise
        except _TryAlone:
            pass
        return await self._alone(batched, item)

    async def _alone(self, batched: BatchedOperation[Item, Result], item: Item) -> Result:
        work, access = partial(batched.operation, [item]), batched.access([item])
        return (await self._fallback.write(work, access, reconcile=self._reconcile))[0]

    async def close(self) -> None:
        self._closed = True
        pending = self._under_way + self._take()
        if task := self._task:
            task.cancel()
            await asyncio.wait([task])
        for source, write in pending:
            if isinstance(source, _Callers):
                write.failed(DatabaseUnavailable("the runtime was closed during this call"))

    def _start(self) -> None:
        # Handlers are started from this task, so it must not have the context of its waker.
        self._task = start_task(self._run(), context=self._context.copy())

    def _give_up_if_unwanted(self) -> None:
        """Or it would go on waiting on the server, and use up a connection there."""
        if self._task and self._under_way and not any(w.is_wanted() for _, w in self._under_way):
            self._under_way = []
            self._task.cancel()
            self._start()

    def _take(self) -> _Writes:
        due, self._due = sorted(self._due, key=lambda source: source.claims), {}
        return [(source, write) for source in due if (write := self._guarded(source.take))]

    def _guarded(self, callback: Callable[..., Result], *args: Any) -> Result | None:
        """One source's bug must not leave the others unanswered."""
        try:
            return callback(*args)
        except Exception as error:
            self.fault = repr(error)
            logger.exception("a write was lost to an unexpected error")
            return None

    async def _run(self) -> None:
        try:
            while self._due:
                self._under_way = self._take()
                await self._write(self._under_way)
                self._under_way = []
                await asyncio.sleep(0)  # those who were answered may have more already
        finally:
            if self._task is asyncio.current_task():
                self._task = None

    async def _write(self, writes: _Writes) -> None:
        shared, apart = writes, []
        if all(write.access is Access.READ for _, write in writes):
            shared, apart = [], writes
        elif not self._store.bound.has_one_writer:
            # Single statements wake no job for a claim, and the server runs them side by side.
            if all(s.claims or w.is_independent or w.access is Access.ONE_WRITE for s, w in writes):
                shared, apart = [], writes
            else:
                shared = [(source, write) for source, write in writes if not write.alone]
                apart = [(source, write) for source, write in writes if write.alone]
        if shared:
            await self._commit(shared)
        if len(apart) == 1:
            await self._commit(apart)
        elif apart:
            await asyncio.gather(*(self._commit([write]) for write in apart))

    async def _commit(self, writes: _Writes) -> None:
        stages: list[list[Work[Any]]] = [[writes[0][1].work]]
        access = writes[0][1].access
        if len(writes) > 1:
            first = [write for source, write in writes if not source.claims]
            claims = [write for source, write in writes if source.claims]
            # If one of the first committed and then failed, the others would be written twice.
            stages = [[lambda: without_committing(_all_of(first))]] if first else []
            stages += [[partial(_all_of, claims)]] if claims else []
            access = Access.TRANSACTION
        keep_freed = {w.takes_slots_back for source, w in writes if source.claims} == {True}
        try:
            results = await self._store.write_together(
                stages, access, reconcile=self._reconcile, keep_freed=keep_freed
            )
        except Exception as error:
            for source, write in writes:
                if len(writes) == 1 or isinstance(error, OUTAGES):
                    self._guarded(write.failed, error)
                else:
                    await self._commit([(source, write)])
        else:
            if len(writes) > 1:
                results = [result for stage in results for result in stage]
            for (_, write), result in zip(writes, results, strict=True):
                self._guarded(write.done, result)


def _all_of(writes: Sequence[Write]) -> Operation[list[Any]]:
    """Single statements share a round trip. The others read and then write, so they cannot."""
    single = [write.work() for write in writes if write.access is Access.ONE_WRITE]
    others = [write.work() for write in writes if write.access is not Access.ONE_WRITE]
    of_single, of_others = yield from together(all_together(single), one_by_one(others))
    results = {True: iter(of_single), False: iter(of_others)}
    return [next(results[write.access is Access.ONE_WRITE]) for write in writes]


class _TryAlone(Exception):
    """The commit stored nothing, perhaps because of another caller's item."""


class _Callers(WriteSource):
    def __init__(self, batched: BatchedOperation[Any, Any]) -> None:
        self.waiting: list[tuple[Any, asyncio.Future[Any]]] = []
        self._batched = batched

    def take(self) -> Write | None:
        items = [item for item, answer in self.waiting if not answer.done()]
        answers = [answer for _, answer in self.waiting if not answer.done()]
        self.waiting = []
        if not items:
            return None

        def done(results: Sequence[Any]) -> None:
            for answer, result in zip(answers, results, strict=True):
                if not answer.done():
                    answer.set_result(result)

        def failed(error: Exception) -> None:
            for answer in answers:
                if not answer.done():
                    answer.set_exception(error if isinstance(error, OUTAGES) else _TryAlone())

        def is_wanted() -> bool:
            return not all(answer.done() for answer in answers)

        work = partial(self._batched.operation, items)
        return Write(work, self._batched.access(items), done, failed, is_wanted)
