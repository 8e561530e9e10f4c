"""The runtime: an application's tasks, bound to its database."""

import logging
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, Generic, Self, Unpack

from typing_extensions import TypeVar

from queue_runtime.api.database import DatabaseAdmin
from queue_runtime.api.handle import Handle
from queue_runtime.api.jobs import Jobs
from queue_runtime.api.limits import Limits
from queue_runtime.api.queues import Queues
from queue_runtime.api.schedules import Schedules
from queue_runtime.api.tasks import Tasks
from queue_runtime.api.workers import Workers
from queue_runtime.client.connections import Connections
from queue_runtime.client.engine import Engine
from queue_runtime.client.events import EventStream
from queue_runtime.client.threads import run_now
from queue_runtime.driver import redact
from queue_runtime.errors import InvalidInput
from queue_runtime.model import values
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.outcomes import Draft
from queue_runtime.model.payloads import DEFAULT_MAX_BYTES
from queue_runtime.model.values import Duration
from queue_runtime.operations.lifecycle import enqueue
from queue_runtime.operations.lifecycle.unique import Receipt
from queue_runtime.worker import pool, settings
from queue_runtime.worker.middleware import Middleware
from queue_runtime.worker.pool import Worker
from queue_runtime.worker.settings import Settings, WorkerOptions

Deps = TypeVar("Deps", default=Any)
R = TypeVar("R")

logger = logging.getLogger("queue_runtime")


class Runtime(Tasks, Generic[Deps]):
    """Making one does no I/O. A call on a runtime that is not open connects for that call alone.

    Without a `url`, `QUEUE_RUNTIME_URL` is read on opening. `migrate=False` only checks the
    schema, and `notify=False` only polls. `schema` and `listen_url` are for Postgres.
    `max_payload` is in bytes. `pool_size` and `timeout` are for the application's own calls.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        migrate: bool = True,
        schema: str | None = None,
        notify: bool = True,
        listen_url: str | None = None,
        middleware: Iterable[Middleware] = (),
        max_payload: int = DEFAULT_MAX_BYTES,
        pool_size: int = 10,
        timeout: Duration | None = None,
    ) -> None:
        super().__init__()
        values.check_int(max_payload, "max_payload", 1, 256 * 1024 * 1024)
        values.check_int(pool_size, "pool_size", 1, 10_000)
        limit = None if timeout is None else values.seconds(timeout, "timeout", positive=True)
        self._engine = Engine(self._definitions, middleware, max_payload)
        self._connections = Connections(url, migrate, schema, notify, listen_url, pool_size, limit)
        self.jobs = Jobs(self._connections, self._engine)
        self.queues = Queues(self._connections)
        self.schedules = Schedules(
            self._connections, self._engine, self._declarations, self._handles
        )
        self.limits = Limits(self._connections, self._engine)
        self.workers = Workers(self._connections)
        self.database = DatabaseAdmin(self._connections)

    @property
    def _runtime(self) -> "Runtime[Any]":
        return self

    def __repr__(self) -> str:
        url = self._connections.url
        return f"Runtime({redact(url)!r})" if isinstance(url, str) else "Runtime()"

    async def __aenter__(self) -> Self:
        await self._connections.hold()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self._connections.let_go()

    @asynccontextmanager
    async def open(
        self, url: str | None = None, *, migrate: bool | None = None
    ) -> AsyncIterator[Self]:
        """Hold connections for this block, with `url` and `migrate` if given. Blocks may nest."""
        await self._connections.hold(url, migrate)
        try:
            yield self
        finally:
            await self._connections.let_go()

    @asynccontextmanager
    async def worker(
        self,
        queues: settings.Queues = None,
        *,
        deps: Deps | None = None,
        **options: Unpack[WorkerOptions],
    ) -> AsyncIterator[Worker]:
        """Run jobs during this block. `queues` is names or `{name: concurrency}`.

        By default it serves every queue that a registered task names.
        """
        checked = Settings(self._definitions, self.schedules._plans(), queues, options)
        async with (
            self,
            self._connections.session() as session,
            pool.running(checked, self._engine, deps, session.listener, session.store) as worker,
        ):
            yield worker

    async def work(
        self,
        queues: settings.Queues = None,
        *,
        deps: Deps | None = None,
        until_idle: bool = False,
        **options: Unpack[WorkerOptions],
    ) -> None:
        """The pool as one coroutine, which stops gracefully when it is cancelled.

        With `until_idle` it returns when nothing of its own is due or running.
        """
        async with self.worker(queues, deps=deps, **options) as worker:
            await worker.wait(until_idle=until_idle)

    @asynccontextmanager
    async def events(self, *, buffer: int = 1000) -> AsyncIterator[EventStream]:
        """This process's events. A reader that falls `buffer` behind loses some, and is told so."""
        with self._engine.events.stream(values.check_int(buffer, "buffer", 1)) as stream:
            yield stream

    async def enqueue(self, call: Call[R], tx: object = None) -> Handle[R]:
        """Store a job. With `tx` it commits or vanishes with that transaction."""
        return (await self._enqueue([call], tx))[0]

    async def enqueue_many(self, calls: Iterable[Call[R]], tx: object = None) -> list[Handle[R]]:
        """Store all of the jobs or none, and give a handle for each in order."""
        return await self._enqueue(calls, tx)

    def enqueue_sync(self, call: Call[R], tx: object = None) -> Handle[R]:
        return self.enqueue_many_sync([call], tx)[0]

    def enqueue_many_sync(self, calls: Iterable[Call[R]], tx: object = None) -> list[Handle[R]]:
        drafts = self._drafts(calls)  # here, where middleware sees the caller's context
        storing = self._store(drafts, tx, sync=True)
        return self._connections.block_on(storing) if tx is None else run_now(storing)

    async def _enqueue(self, calls: Iterable[Call[R]], tx: object) -> list[Handle[R]]:
        return await self._store(self._drafts(calls), tx, sync=False)

    def _drafts(self, calls: Iterable[Call[Any]]) -> list[Draft]:
        checked = calls_in(calls)
        drafts: list[Draft] = []
        try:
            drafts.extend(map(self._engine.drafter.draft, checked))
        except InvalidInput as error:
            error.index = len(drafts)
            raise
        return drafts

    async def _store(self, drafts: list[Draft], tx: object, sync: bool) -> list[Handle[Any]]:
        if not drafts:
            return []
        if tx is None:
            async with self._connections.session() as session:
                receipts = await session.group_commit.enqueue(drafts)
        else:
            work = partial(enqueue.enqueue, drafts)
            receipts = await self._connections.write(
                work, tx, enqueue.access_for(drafts), sync=sync
            )
        return self._handles(drafts, receipts)

    def _handles(
        self, drafts: Sequence[Draft], receipts: Sequence[int | Receipt]
    ) -> list[Handle[Any]]:
        handles: list[Handle[Any]] = [
            Handle(self, r) if isinstance(r, int) else Handle(self, *r) for r in receipts
        ]
        if skipped := [index for index, handle in enumerate(handles) if handle.reason]:
            first = handles[skipped[0]]
            logger.info(
                "skipped %s duplicate of %r: job %d holds its key (%s)",
                "a" if len(handles) == 1 else f"{len(skipped)} of {len(handles)} jobs, first a",
                drafts[skipped[0]].row.kind,
                first.id,
                first.reason,
            )
        return handles
