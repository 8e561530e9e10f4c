"""A reference to an enqueued job."""

from typing import TYPE_CHECKING, Any, Generic

from typing_extensions import TypeVar

from queue_runtime.model.job import Job, value_of
from queue_runtime.model.unique import DuplicateReason, EnqueueOutcome
from queue_runtime.model.values import Duration, seconds

if TYPE_CHECKING:
    from queue_runtime.api.runtime import Runtime

R = TypeVar("R", default=Any, covariant=True)


class Handle(Generic[R]):
    """For a duplicate, `id` is the job that holds the key, and `reason` says why it does."""

    __slots__ = ("_runtime", "id", "outcome", "reason")

    def __init__(
        self,
        runtime: "Runtime[Any]",
        id: int,
        outcome: EnqueueOutcome = EnqueueOutcome.INSERTED,
        reason: DuplicateReason | None = None,
    ) -> None:
        self._runtime = runtime
        self.id = id
        self.outcome = outcome
        self.reason = reason

    async def result(self, timeout: Duration | None = None) -> R:
        """Wait for the job's typed result. Giving up never cancels the job.

        Raises `JobFailed`, `JobCancelled`, `JobNotFound` or `TimeoutError`.
        """
        limit = None if timeout is None else seconds(timeout, "timeout")
        async with self._runtime._connections.session() as session:
            row = await session.results.final(self.id, limit)
        value: R = value_of(row, self._runtime._engine.result_codec(row.kind))
        return value

    async def job(self) -> Job:
        return await self._runtime.jobs.get(self.id)

    async def cancel(self, *, tx: object = None) -> Job:
        return await self._runtime.jobs.cancel(self.id, tx=tx)

    def __repr__(self) -> str:
        reason = f", reason={self.reason.value!r}" if self.reason else ""
        return f"Handle(id={self.id}, outcome={self.outcome.value!r}{reason})"
