"""Concurrent enqueues share a commit: whatever arrives during one write goes in the next."""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from queue_runtime.errors import DatabaseUnavailable
from queue_runtime.model.outcomes import NewJob
from queue_runtime.operations.lifecycle import enqueue
from queue_runtime.operations.lifecycle.unique import Receipt
from queue_runtime.storage.store import Store

Receipts = Sequence[int | Receipt]


class _Entry(NamedTuple):
    new_job: NewJob
    answer: asyncio.Future[int | Receipt]


class GroupCommit:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._waiting: list[_Entry] = []
        self._flusher: asyncio.Task[None] | None = None

    async def enqueue(self, new_jobs: Sequence[NewJob]) -> Receipts:
        # A unique job can wait for another transaction, and a bulk one takes long.
        if len(new_jobs) > 1 or new_jobs[0].row.unique_key or new_jobs[0].children:
            return await self._write(new_jobs)
        entry = _Entry(new_jobs[0], asyncio.get_running_loop().create_future())
        self._waiting.append(entry)
        if self._flusher is None:
            self._flusher = asyncio.create_task(self._flush())
        return [await entry.answer]

    async def stop(self) -> None:
        """Only callers that were cancelled can be left."""
        if flusher := self._flusher:
            flusher.cancel()
            await asyncio.wait([flusher])

    async def _write(self, new_jobs: Sequence[NewJob]) -> Receipts:
        work = partial(enqueue.enqueue, new_jobs)
        return await self._store.write(work, enqueue.access_for(new_jobs), reconcile=False)

    async def _flush(self) -> None:
        try:
            while self._waiting:
                batch, self._waiting = self._waiting, []
                await self._answer([entry for entry in batch if not entry.answer.done()])
        finally:
            self._flusher = None

    async def _answer(self, batch: list[_Entry]) -> None:
        try:
            receipts = await self._write([entry.new_job for entry in batch]) if batch else []
        except Exception as error:
            # A refusal stored nothing, so each can try alone. After silence, it may have committed.
            alone = len(batch) > 1 and not isinstance(error, DatabaseUnavailable)
            for entry in (entry for entry in batch if not entry.answer.done()):
                if alone:
                    await self._answer([entry])
                else:
                    entry.answer.set_exception(error)
        else:
            for entry, receipt in zip(batch, receipts, strict=True):
                if not entry.answer.done():
                    entry.answer.set_result(receipt)
