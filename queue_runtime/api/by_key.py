"""A flow that is known by its unique key: what `task.by_key` gives."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, overload

from typing_extensions import TypeVar

from queue_runtime.api.handle import Handle, HasJobs, HasStreams
from queue_runtime.api.signals import ASK_TIMEOUT, ReplyType, Sender
from queue_runtime.client.connections import Connections
from queue_runtime.client.registry import Registry
from queue_runtime.model.addresses import Address
from queue_runtime.model.call import Call
from queue_runtime.model.job import Job, job_of
from queue_runtime.model.streams import StreamItem
from queue_runtime.model.unique import DuplicateReason, EnqueueOutcome, blocks
from queue_runtime.model.workflows.views import KeptSignal
from queue_runtime.operations.jobs import by_key
from queue_runtime.sync.forms import sync_form
from queue_runtime.values import Duration, micros

R = TypeVar("R", default=Any, covariant=True)
T = TypeVar("T", default=Any)

KEEP = timedelta(days=7)


class KeyHandle(HasStreams, Generic[R]):
    """A `Handle` that finds its job by a unique key.

    Each call acts on the unfinished job with that key, or else on the latest one, and raises
    `JobNotFound` if there is none.
    """

    def __init__(
        self, runtime: HasJobs, connections: Connections, registry: Registry, address: Address
    ) -> None:
        self._runtime = runtime
        self._jobs = runtime.jobs
        self._connections = connections
        self._sender = Sender(connections, registry)
        self._address = address

    async def job(self) -> Job:
        return job_of(await self._connections.read(by_key.get(self._address)))

    job_sync = sync_form(job)

    async def handle(self) -> Handle[R]:
        """A handle to the job that has the key now. It does not move on to a later job."""
        return Handle(self._runtime, await self._id())

    handle_sync = sync_form(handle)

    async def result(self, timeout: Duration | None = None) -> R:
        return await (await self.handle()).result(timeout)

    result_sync = sync_form(result)

    async def watch(self) -> AsyncIterator[Job]:
        changes: Any = self._jobs.watch(await self._id())
        async with contextlib.aclosing(changes):
            async for job in changes:
                yield job

    watch_sync = sync_form(watch)

    async def _stream(
        self, type: Any, name: str, after: str | None
    ) -> AsyncIterator[StreamItem[Any]]:
        """That of the job which has the key when reading begins."""
        items: Any = self._jobs.stream(await self._id(), type, name=name, after=after)
        async with contextlib.aclosing(items):
            async for item in items:
                yield item

    async def cancel(self, *, undo: bool = True, tx: object = None) -> Job:
        return await self._jobs.cancel(await self._id(tx), undo=undo, tx=tx)

    cancel_sync = sync_form(cancel)

    async def kept_signals(self) -> Sequence[KeptSignal]:
        """The signals that are waiting for this flow's first job."""
        return await self._connections.read(by_key.kept_for(self._address))

    kept_signals_sync = sync_form(kept_signals)

    @overload
    async def signal(
        self,
        name: str,
        value: Any = ...,
        *,
        key: str | None = ...,
        keep: Duration = ...,
        tx: object = ...,
    ) -> Job | None: ...
    @overload
    async def signal(
        self,
        name: str,
        value: Any = ...,
        *,
        start: Call[R],
        key: str | None = ...,
        tx: object = ...,
    ) -> Handle[R]: ...
    async def signal(
        self,
        name: str,
        value: Any = None,
        *,
        key: str | None = None,
        keep: Duration = KEEP,
        start: Call[R] | None = None,
        tx: object = None,
    ) -> Job | Handle[R] | None:
        """Gives the job, or None if there is none yet and the signal is kept for the first.

        With only a finished job it raises `JobStateError`. With `start`, that call is enqueued
        instead, and also if the job ends without reading the signal. It then gives a handle.
        A `key` that any stored job of this flow was sent is ignored.
        """
        duration = micros(keep, "keep", positive=True)
        message = self._sender.starting(
            self._sender.message(name, value, key), self._address, start
        )
        sent = await self._sender.to_flow(self._address, message, duration, tx)
        if start is None or sent.job is None:
            return job_of(sent.job) if sent.job else None
        reason = None
        if sent.outcome is EnqueueOutcome.DUPLICATE:
            reason = blocks(sent.job, sent.job.finalized_at or 0) or DuplicateReason.STATE
        return Handle(self._runtime, sent.job.id, sent.outcome, reason)

    if TYPE_CHECKING:  # `sync_form` would give a type checker only the first overload

        @overload
        def signal_sync(
            self,
            name: str,
            value: Any = ...,
            *,
            key: str | None = ...,
            keep: Duration = ...,
            tx: object = ...,
        ) -> Job | None: ...
        @overload
        def signal_sync(
            self,
            name: str,
            value: Any = ...,
            *,
            start: Call[R],
            key: str | None = ...,
            tx: object = ...,
        ) -> Handle[R]: ...
        def signal_sync(self, *args: Any, **kwargs: Any) -> Any: ...

    else:
        signal_sync = sync_form(signal)

    async def ask(
        self,
        name: str,
        value: Any = None,
        type: ReplyType[T] = None,
        timeout: Duration | None = ASK_TIMEOUT,
        *,
        start: Call[R] | None = None,
    ) -> T:
        """As `Handle.ask`, with `start` as for `signal`. A request is never kept."""
        message = self._sender.starting(self._sender.message(name, value), self._address, start)
        return await self._sender.ask(self._address, message, type, timeout)

    ask_sync = sync_form(ask)

    async def _id(self, tx: object = None) -> int:
        """A transaction may have a job that nobody else can see yet."""
        if (tx := self._connections.joined(tx)) is not None:
            return (await self._connections.write(partial(by_key.get, self._address), tx)).id
        return (await self._connections.read(by_key.get(self._address))).id

    def __repr__(self) -> str:
        return f"KeyHandle({self._address})"
