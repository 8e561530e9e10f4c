"""Storing new jobs and signals on our own connections. Concurrent calls share a commit."""

from collections.abc import Sequence
from functools import partial

from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import Row
from queue_runtime.operations.admin import signals
from queue_runtime.operations.lifecycle import enqueue
from queue_runtime.operations.lifecycle.unique import Receipt
from queue_runtime.storage.store import Store
from queue_runtime.storage.writer import Joint, Writer

_JOBS: Joint[NewJob, int | Receipt] = Joint(enqueue.enqueue, enqueue.access_for)
_UNIQUE_JOBS: Joint[NewJob, int | Receipt] = Joint(enqueue.enqueue, enqueue.access_for)
"""Apart, so that the others keep their shortcut, and are not held up if a key must wait."""
_SIGNALS = Joint(signals.send_together)


class Enqueuer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = Writer(store, store, reconcile=False)
        self._waking_writer = Writer(store, store)

    async def enqueue(self, new_jobs: Sequence[NewJob]) -> Sequence[int | Receipt]:
        first = new_jobs[0]
        if len(new_jobs) > 1 or first.children:  # it could take long
            work = partial(enqueue.enqueue, new_jobs)
            return await self._store.write(work, enqueue.access_for(new_jobs), reconcile=False)
        return [await self._writer.submit(_UNIQUE_JOBS if first.row.unique_key else _JOBS, first)]

    async def signal(self, id: int, message: signals.Message) -> Row:
        sent = await self._waking_writer.submit(_SIGNALS, (id, message))
        return sent or await self._store.write(partial(signals.send, id, message))

    async def close(self) -> None:
        await self._waking_writer.close()
        await self._writer.close()
