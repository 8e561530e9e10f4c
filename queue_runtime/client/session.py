"""A runtime's open connections on one event loop. Concurrent enqueues there share a commit."""

import asyncio
import contextlib
import contextvars
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyio

from queue_runtime.client.events import Events, report_discards
from queue_runtime.client.loops import Listener
from queue_runtime.client.replies import Replies
from queue_runtime.client.results import Results, Watchers
from queue_runtime.client.streams import StreamReaders
from queue_runtime.errors import DatabaseError, SchemaError
from queue_runtime.event_loop import start_task
from queue_runtime.model.addresses import Address
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs import by_key, enqueue
from queue_runtime.operations.unique import Receipt
from queue_runtime.operations.workflows import signals
from queue_runtime.storage import migrations, migrator
from queue_runtime.storage.migrations import SchemaStatus
from queue_runtime.storage.notifier import Notifier
from queue_runtime.storage.store import BoundDriver, Store
from queue_runtime.storage.writer import BatchedOperation, Writer
from queue_runtime.sync.calls import BlockingCall

_JOBS: BatchedOperation[NewJob, int | Receipt] = BatchedOperation(
    enqueue.enqueue_alone, enqueue.access_for
)
_UNIQUE_JOBS: BatchedOperation[NewJob, int | Receipt] = BatchedOperation(
    enqueue.enqueue_alone, enqueue.access_for
)
"""Apart, so that the others keep their shortcut, and are not held up if a key must wait."""
_SIGNALS = BatchedOperation(signals.send_together)
_SIGNALS_BY_KEY = BatchedOperation(by_key.send_together)


class Enqueuer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._writer = Writer(store, store, reconcile=False)
        # Waking the job would cost the sender a second round trip, so a worker does that.
        self._signal_writer = Writer(store, store, reconcile=not store.pipelines)

    async def enqueue(self, new_jobs: Sequence[NewJob]) -> Sequence[int | Receipt]:
        first = new_jobs[0]
        if len(new_jobs) > 1 or first.children:  # it could take long
            work = partial(enqueue.enqueue, new_jobs)
            return await self._store.write(work, enqueue.access_for(new_jobs), reconcile=False)
        may_be_unique = first.row.unique_key or first.row.by_name
        return [await self._writer.submit(_UNIQUE_JOBS if may_be_unique else _JOBS, first)]

    async def signal(self, id: int, message: signals.Message) -> Row:
        sent = await self._signal_writer.submit(_SIGNALS, (id, message))
        return sent or await self._store.write(partial(signals.send, id, message))

    async def signal_by_key(
        self, address: Address, message: signals.Message, keep: int | None
    ) -> by_key.Sent:
        has_aliases = bool(address.kinds[1:] or address.shorter)  # which may have had the same key
        if address.given is None and not (address.is_in_doubt or (message.key and has_aliases)):
            item = (address.kind, address.key), message
            if job := await self._signal_writer.submit(_SIGNALS_BY_KEY, item):
                return by_key.Sent(job)
        work = partial(by_key.send, address, message, keep)
        return await self._store.write(work, reconcile=not self._store.pipelines)

    async def close(self) -> None:
        await self._signal_writer.close()
        await self._writer.close()


def needs_migrating(status: SchemaStatus, allowed: bool) -> bool:
    if status.pending and not allowed:
        found = f"schema version {status.version}" if status.version else "no queue-runtime tables"
        raise SchemaError(
            f"the database has {found}, and this code needs version {status.latest};"
            " run `queue-runtime migrate`"
        )
    return bool(status.pending)


class Session:
    """`users` counts the blocks and calls that are using it. The last one to leave closes it."""

    store: Store
    listener: Listener
    results: Results
    watchers: Watchers
    stream_readers: StreamReaders
    replies: Replies
    enqueuer: Enqueuer
    entry_reader: Writer
    entry_writer: Writer

    def __init__(
        self,
        bound: BoundDriver,
        events: Events,
        pool_size: int,
        timeout: float | None,
        migrate: bool,
    ) -> None:
        self.bound = bound
        self._events = events
        self.users = 0
        self.blocks = 0
        """The users that are `async with` blocks."""
        self.lent: set[BlockingCall[Any]] = set()
        """Calls that other threads are running on this loop."""
        self._has_failed = False
        self._indexing: asyncio.Task[None] | None = None
        self.opening = start_task(
            self._open(pool_size, timeout, migrate), context=contextvars.Context()
        )

    def join(self) -> None:
        self.users += 1

    async def leave(self, error: BaseException | None = None) -> None:
        """`error` is what ended this use, if anything did."""
        self._has_failed |= isinstance(error, DatabaseError | SchemaError)
        self.users -= 1
        if not self.users:
            with anyio.CancelScope(shield=True):
                await asyncio.shield(self.close())

    def serves(self, bound: BoundDriver) -> bool:
        """Whether it is as good as a new one. After a failure, even the tables may be gone."""
        if bound is not self.bound or self._has_failed:
            return False
        return not self.opening.done() or (self.is_open() and not self.store.database.is_stale())

    def enqueue_in_caller(
        self, new_jobs: Sequence[NewJob]
    ) -> tuple[Sequence[int | Receipt], list[Row]]:
        """From any thread: store the jobs there, or raise `WouldWait`. Gives the discards too."""
        notifier, announced = self.store.notifier, set[str]()
        operation = self.bound.with_effects(enqueue.enqueue(new_jobs), False)
        try:
            done = self.store.database.write_in_caller(
                self.bound.queries(operation, announced, notifier.id)
            )
        except DatabaseError:
            self._has_failed = True
            raise
        if notifier.is_heard(announced):
            with contextlib.suppress(RuntimeError):  # the loop has closed
                self.opening.get_loop().call_soon_threadsafe(notifier.publish, announced)
        return done

    def is_open(self) -> bool:
        return self.opening.done() and not (self.opening.cancelled() or self.opening.exception())

    async def _open(self, pool_size: int, timeout: float | None, may_migrate: bool) -> None:
        database = await self.bound.driver.open(size=pool_size, timeout=timeout, create=may_migrate)
        self.store = Store(self.bound, database, Notifier())
        self.store.on_discards = partial(report_discards, self.store, self._events)
        try:
            if needs_migrating(await self.store.read(migrations.status()), may_migrate):
                await migrator.on_opening(self.store, timeout)
        except BaseException:
            await self.store.aclose()
            raise
        self.listener = Listener(self.store)
        self.results = Results(self.store, self.listener)
        self.watchers = Watchers(self.store)
        self.stream_readers = StreamReaders(self.store, self.listener)
        self.replies = Replies(self.store, self.listener)
        self.enqueuer = Enqueuer(self.store)
        self.entry_reader = Writer(self.store, self.store, reconcile=False)
        self.entry_writer = Writer(self.store, self.store, reconcile=False)
        if may_migrate:
            self._indexing = start_task(migrator.finish_in_background(self.store))

    async def close(self) -> None:
        self.opening.cancel()
        await asyncio.wait([self.opening])
        if self.is_open():
            try:
                if self._indexing:
                    self._indexing.cancel()
                    await asyncio.wait([self._indexing])
                await self.enqueuer.close()
                await self.entry_reader.close()
                await self.entry_writer.close()
                for waiting in (self.results, self.watchers, self.stream_readers, self.replies):
                    await waiting.loop.stop()
                await self.listener.loop.stop()
            finally:
                await self.store.aclose()
