"""A reference to an enqueued job."""

from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, Protocol, overload

from typing_extensions import TypeVar

from queue_runtime.api.jobs import Jobs
from queue_runtime.api.signals import ASK_TIMEOUT, ReplyType
from queue_runtime.model.job import Job
from queue_runtime.model.streams import DEFAULT_STREAM, StreamItem
from queue_runtime.model.unique import DuplicateReason, EnqueueOutcome
from queue_runtime.sync.forms import iterate, sync_form
from queue_runtime.values import Duration

R = TypeVar("R", default=Any, covariant=True)
T = TypeVar("T", default=Any)


class HasJobs(Protocol):
    """A runtime, as a handle needs it."""

    jobs: Jobs


class HasStreams:
    """The typed ways to read a stream, which a `Handle` and a `KeyHandle` share."""

    __slots__ = ()

    @overload
    def stream(
        self, type: type[T], *, name: str = ..., after: str | None = ...
    ) -> AsyncIterator[StreamItem[T]]: ...
    @overload
    def stream(
        self, type: Any = ..., *, name: str = ..., after: str | None = ...
    ) -> AsyncIterator[StreamItem[Any]]: ...
    def stream(
        self, type: Any = Any, *, name: str = DEFAULT_STREAM, after: str | None = None
    ) -> AsyncIterator[StreamItem[Any]]:
        """Give the job's items from the cursor `after`, and then new ones until it is final.

        It works in any process. Raises `StaleCursor` if the next items are no longer kept.
        """
        return self._stream(type, name, after)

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
        return iterate(self._stream(type, name, after))

    def _stream(self, type: Any, name: str, after: str | None) -> AsyncIterator[StreamItem[Any]]:
        raise NotImplementedError


class Handle(HasStreams, Generic[R]):
    """A reference to one job.

    After a duplicate enqueue, `id` is the job that holds the key, and `reason` says why.
    """

    __slots__ = ("_jobs", "_kind", "id", "outcome", "reason")

    def __init__(
        self,
        runtime: HasJobs,
        id: int,
        outcome: EnqueueOutcome = EnqueueOutcome.INSERTED,
        reason: DuplicateReason | None = None,
        *,
        kind: str | None = None,
    ) -> None:
        self._kind = kind
        self._jobs = runtime.jobs
        self.id = id
        self.outcome = outcome
        self.reason = reason

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job's typed result. Giving up never cancels the job.

        Raises `JobFailed`, `JobCancelled`, `JobNotFound` or `TimeoutError`.
        """
        value: R = await self._jobs._result(self.id, timeout, self._kind)
        return value

    result_sync = sync_form(result)

    async def job(self) -> Job:
        return await self._jobs.get(self.id)

    job_sync = sync_form(job)

    def watch(self) -> AsyncIterator[Job]:
        """The job now, and again as its state, progress or metadata changes, until it is final.

        It works in any process. Changes that come close together may arrive as one.
        """
        return self._jobs.watch(self.id)

    watch_sync = sync_form(watch)

    def _stream(self, type: Any, name: str, after: str | None) -> AsyncIterator[StreamItem[Any]]:
        return self._jobs.stream(self.id, type, name=name, after=after)

    async def cancel(self, *, undo: bool = True, tx: object = None) -> Job:
        return await self._jobs.cancel(self.id, undo=undo, tx=tx)

    cancel_sync = sync_form(cancel)

    async def signal(
        self, name: str, value: Any = None, *, key: str | None = None, tx: object = None
    ) -> Job:
        return await self._jobs.signal(self.id, name, value, key=key, tx=tx)

    signal_sync = sync_form(signal)

    async def ask(
        self,
        name: str,
        value: Any = None,
        type: ReplyType[T] = None,
        timeout: Duration | None = ASK_TIMEOUT,
    ) -> T:
        """The job's reply to a signal that it reads as a `Request`. See `runtime.jobs.ask`."""
        return await self._jobs.ask(self.id, name, value, type, timeout)

    ask_sync = sync_form(ask)

    def __repr__(self) -> str:
        reason = f", reason={self.reason.value!r}" if self.reason else ""
        return f"Handle(id={self.id}, outcome={self.outcome.value!r}{reason})"
