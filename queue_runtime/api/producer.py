"""Enqueueing: the part of a runtime that its tasks use."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

from typing_extensions import TypeVar

from queue_runtime.api.by_key import KeyHandle
from queue_runtime.api.handle import Handle
from queue_runtime.api.jobs import Jobs
from queue_runtime.client.connections import Connections
from queue_runtime.client.registry import Registry
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.outcomes import NewJob
from queue_runtime.operations.jobs import enqueue
from queue_runtime.operations.unique import Receipt
from queue_runtime.sync.forms import block

R = TypeVar("R")

logger = logging.getLogger("queue_runtime")


class Producer:
    _connections: Connections
    _registry: Registry
    jobs: Jobs

    async def enqueue(self, call: Call[R], tx: object = None) -> Handle[R]:
        """Store a job. With `tx` it commits or vanishes with that transaction."""
        return (await self._enqueue([call], tx))[0]

    async def enqueue_many(self, calls: Iterable[Call[R]], tx: object = None) -> list[Handle[R]]:
        """Store all of the jobs or none, and give a handle for each in order."""
        return await self._enqueue(calls, tx)

    def enqueue_sync(self, call: Call[R], tx: object = None) -> Handle[R]:
        return block(self.enqueue(call, tx))

    def enqueue_many_sync(self, calls: Iterable[Call[R]], tx: object = None) -> list[Handle[R]]:
        return block(self.enqueue_many(calls, tx))

    def by_key(self, kind: str, /, **key: Any) -> KeyHandle[Any]:
        """`task.by_key`, for a process that may not have the task."""
        return self._by_key(Call(kind), key)

    def _by_key(self, call: Call[R], key: Mapping[str, Any]) -> KeyHandle[R]:
        address = self._registry.builder.address(call, key)
        return KeyHandle(self, self._connections, self._registry, address)

    async def _enqueue(self, calls: Iterable[Call[R]], tx: object) -> list[Handle[R]]:
        new_jobs = self._registry.builder.build_all(calls_in(calls))
        return self._handles(new_jobs, await self._store(new_jobs, tx))

    async def _store(self, new_jobs: list[NewJob], tx: object) -> Sequence[int | Receipt]:
        if not new_jobs:
            return []
        if tx is None:
            return await self._connections.enqueue(new_jobs)
        work = partial(enqueue.enqueue, new_jobs)
        return await self._connections.write(work, tx, enqueue.access_for(new_jobs))

    def _handles(
        self, new_jobs: Sequence[NewJob], receipts: Sequence[int | Receipt]
    ) -> list[Handle[Any]]:
        handles: list[Handle[Any]] = [
            Handle(self, r) if isinstance(r, int) else Handle(self, *r) for r in receipts
        ]
        if skipped := [index for index, handle in enumerate(handles) if handle.reason]:
            first = handles[skipped[0]]
            logger.info(
                "skipped %s duplicate of %r: job %d holds its key (%s)",
                "a" if len(handles) == 1 else f"{len(skipped)} of {len(handles)} jobs, first a",
                new_jobs[skipped[0]].row.kind,
                first.id,
                first.reason,
            )
        return handles
