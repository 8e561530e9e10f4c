"""Enqueueing: the part of a runtime that its tasks use."""

import logging
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from typing_extensions import TypeVar

from queue_runtime.api.handle import Handle
from queue_runtime.api.jobs import Jobs
from queue_runtime.client.connections import Connections
from queue_runtime.client.engine import Engine
from queue_runtime.client.threads import run_now
from queue_runtime.errors import InvalidInput
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.outcomes import NewJob
from queue_runtime.operations.lifecycle import enqueue
from queue_runtime.operations.lifecycle.unique import Receipt

R = TypeVar("R")

logger = logging.getLogger("queue_runtime")


class Producer:
    _connections: Connections
    _engine: Engine
    jobs: Jobs

    async def enqueue(self, call: Call[R], tx: object = None) -> Handle[R]:
        """Store a job. With `tx` it commits or vanishes with that transaction."""
        return (await self._enqueue([call], tx))[0]

    async def enqueue_many(self, calls: Iterable[Call[R]], tx: object = None) -> list[Handle[R]]:
        """Store all of the jobs or none, and give a handle for each in order."""
        return await self._enqueue(calls, tx)

    def enqueue_sync(self, call: Call[R], tx: object = None) -> Handle[R]:
        return self.enqueue_many_sync([call], tx)[0]

    def enqueue_many_sync(self, calls: Iterable[Call[R]], tx: object = None) -> list[Handle[R]]:
        new_jobs = self._new_jobs(calls)  # here, where middleware sees the caller's context
        storing = self._store(new_jobs, tx, sync=True)
        return self._connections.block_on(storing) if tx is None else run_now(storing)

    async def _enqueue(self, calls: Iterable[Call[R]], tx: object) -> list[Handle[R]]:
        return await self._store(self._new_jobs(calls), tx, sync=False)

    def _new_jobs(self, calls: Iterable[Call[Any]]) -> list[NewJob]:
        checked = calls_in(calls)
        new_jobs: list[NewJob] = []
        try:
            new_jobs.extend(map(self._engine.builder.build, checked))
        except InvalidInput as error:
            error.index = len(new_jobs)
            raise
        return new_jobs

    async def _store(self, new_jobs: list[NewJob], tx: object, sync: bool) -> list[Handle[Any]]:
        if not new_jobs:
            return []
        if tx is None:
            async with self._connections.session() as session:
                receipts = await session.group_commit.enqueue(new_jobs)
        else:
            work = partial(enqueue.enqueue, new_jobs)
            receipts = await self._connections.write(
                work, tx, enqueue.access_for(new_jobs), sync=sync
            )
        return self._handles(new_jobs, receipts)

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
