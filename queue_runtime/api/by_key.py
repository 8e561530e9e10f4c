"""A flow that is known by its unique key: what `task.by_key` gives."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, Generic, overload

import msgspec
from typing_extensions import TypeVar

from queue_runtime.api.handle import Handle, HasJobs
from queue_runtime.api.jobs import ASK_TIMEOUT, ReplyType
from queue_runtime.client.session import Session
from queue_runtime.errors import InvalidInput
from queue_runtime.model.addresses import Address
from queue_runtime.model.call import Call, calls_in
from queue_runtime.model.job import Job, job_of
from queue_runtime.model.row import Row
from queue_runtime.model.streams import DEFAULT_STREAM, StreamItem
from queue_runtime.model.unique import DuplicateReason, EnqueueOutcome, blocks
from queue_runtime.model.workflows.views import KeptSignal
from queue_runtime.operations.jobs import by_key
from queue_runtime.operations.workflows.signals import Message
from queue_runtime.sync.forms import block, sync_form
from queue_runtime.values import Duration, micros

R = TypeVar("R", default=Any, covariant=True)
T = TypeVar("T", default=Any)

KEEP = timedelta(days=7)


class KeyHandle(Generic[R]):
    """A `Handle` that finds its job by a unique key.

    Each call acts on the unfinished job with that key, or else on the latest one, and raises
    `JobNotFound` if there is none.
    """

    def __init__(self, runtime: HasJobs, address: Address) -> None:
        self._runtime = runtime
        self._jobs = runtime.jobs
        self._connections = runtime.jobs._connections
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

    @overload
    def stream(
        self, type: type[T], *, name: str = ..., after: str | None = ...
    ) -> AsyncIterator[StreamItem[T]]: ...
    @overload
    def stream(
        self, type: Any = ..., *, name: str = ..., after: str | None = ...
    ) -> AsyncIterator[StreamItem[Any]]: ...
    async def stream(
        self, type: Any = Any, *, name: str = DEFAULT_STREAM, after: str | None = None
    ) -> AsyncIterator[StreamItem[Any]]:
        """As `Handle.stream`, for the job that has the key when reading begins."""
        items: Any = self._jobs.stream(await self._id(), type, name=name, after=after)
        async with contextlib.aclosing(items):
            async for item in items:
                yield item

    @overload
    def stream_sync(
        self, type: type[T], *, name: str = ..., after: str | None = ...
    ) -> Iterator[StreamItem[T]]: ...
    @overload
    def stream_sync(
        self, type: Any = ..., *, name: str = ..., after: str | None = ...
    ) -> Iterator[StreamItem[Any]]: ...
    def stream_sync(
        self, type: Any = Any, *, name: str = DEFAULT_STREAM, after: str | None = None
    ) -> Iterator[StreamItem[Any]]:
        """`stream` for a plain `for`."""
        return self.handle_sync().stream_sync(type, name=name, after=after)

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
        address, duration = self._address, micros(keep, "keep", positive=True)
        message = self._jobs._message(name, value, key)._replace(start=self._stored(start))
        if (tx := self._connections.joined(tx)) is not None:
            sent = await self._connections.write(
                partial(by_key.send, address, message, duration), tx
            )
        else:
            sent = await self._connections.briefly(
                lambda session: session.enqueuer.signal_by_key(address, message, duration)
            )
        if start is None or sent.job is None:
            return job_of(sent.job) if sent.job else None
        reason = None
        if sent.outcome is EnqueueOutcome.DUPLICATE:
            reason = blocks(sent.job, sent.job.finalized_at or 0) or DuplicateReason.STATE
        return Handle(self._runtime, sent.job.id, sent.outcome, reason)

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
    def signal_sync(
        self,
        name: str,
        value: Any = None,
        *,
        key: str | None = None,
        keep: Duration = KEEP,
        start: Call[R] | None = None,
        tx: object = None,
    ) -> Job | Handle[R] | None:
        signal: Any = self.signal
        sending = signal(name, value, key=key, keep=keep, start=start, tx=tx)
        sent: Job | Handle[R] | None = block(sending)
        return sent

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

        async def send(session: Session, message: Message) -> Row:
            sent = await session.enqueuer.signal_by_key(self._address, message, None)
            assert sent.job
            return sent.job

        message = self._jobs._message(name, value, None)._replace(start=self._stored(start))
        return await self._jobs._ask(send, message, type, timeout)

    ask_sync = sync_form(ask)

    async def _id(self, tx: object = None) -> int:
        """A transaction may have a job that nobody else can see yet."""
        if (tx := self._connections.joined(tx)) is not None:
            return (await self._connections.write(partial(by_key.get, self._address), tx)).id
        return (await self._connections.read(by_key.get(self._address))).id

    def _stored(self, start: Call[R] | None) -> str | None:
        if start is None:
            return None
        (new_job,) = self._jobs._registry.builder.build_all(calls_in([start]))
        if self._address.given is None:  # or else the database knows the task's key
            self._address.check_start(new_job.row)
        if new_job.after:
            raise InvalidInput("start= cannot have `after`, since it may be enqueued much later")
        return msgspec.json.encode(new_job).decode()

    def __repr__(self) -> str:
        return f"KeyHandle({self._address})"
