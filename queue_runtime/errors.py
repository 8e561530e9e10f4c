"""Every error that the library raises, and what to say when an optional library is missing."""

from importlib.metadata import requires
from typing import Any


class QueueError(Exception):
    """The base of all of the library's errors."""


class InvalidInput(QueueError, ValueError, TypeError):
    """An argument, option or payload was refused. Nothing was stored."""

    index: int | None = None
    """From `enqueue_many`, the position of the call that was refused."""


class ConfigurationError(QueueError, ValueError):
    """The runtime is set up wrongly: its URL, its tasks or its database's version."""


class DatabaseMissing(ConfigurationError):
    """The database does not exist, and this call may not create it."""


class SchemaError(QueueError):
    """The database's schema is missing, behind this code, or too far ahead of it."""


class DatabaseError(QueueError):
    """The database refused a statement. Nothing was stored."""


class DatabaseUnavailable(DatabaseError):
    """The database did not answer. A write that was under way may have committed."""


class Contended(DatabaseError):
    """A transaction lost a race with another one and rolled back. It can be run again."""


class NotFound(QueueError, LookupError):
    """There is no such queue, schedule or limit."""


class JobNotFound(NotFound):
    """There is no such job: it never existed, or it was deleted or pruned."""

    def __init__(self, id: int) -> None:
        super().__init__(id)
        self.id = id

    def __str__(self) -> str:
        return f"job {self.id} does not exist; it may have been deleted, or pruned after its `keep`"


class KeyNotFound(JobNotFound):
    """No stored job has this unique key."""

    def __init__(self, flow: str, kept: int = 0) -> None:
        super().__init__(0)
        self.args = flow, kept

    def __str__(self) -> str:
        flow, kept = self.args
        text = f"there is no job of {flow}; it may not have begun, or be pruned after its `keep`"
        return f"{text}. Signals that are kept for it: {kept:,}" if kept else text


class UnknownDependency(JobNotFound, InvalidInput):
    """`after` names a job that does not exist. Nothing was stored."""

    def __str__(self) -> str:
        return f"`after` was refused: {super().__str__()}"


class StaleCursor(NotFound):
    """The items after this cursor were pruned, or the cursor is from another job."""


class _JobError(QueueError):
    def __init__(self, message: str, job: Any = None) -> None:
        super().__init__(message)
        self.job = job


class JobFailed(_JobError):
    """The job was discarded. `job` is the job, with its errors."""


class JobCancelled(_JobError):
    """The job was cancelled. `job` is the job."""


class JobStateError(_JobError):
    """The job's state rules the change out, as when deleting a running job. `job` is the job."""


class UniqueConflict(QueueError):
    """A manual retry needs a unique key that the job `holder_id` now holds."""

    def __init__(self, message: str, holder_id: int = 0) -> None:
        super().__init__(message)
        self.holder_id = holder_id


class SignalTimeout(QueueError, TimeoutError):
    """A `ctx.wait` reached its timeout. Every replay raises this again."""


class NoReply(QueueError, TimeoutError):
    """An `ask` reached its timeout."""


class StepFailed(QueueError):
    """A step's own retries are spent. `error` describes the last failure, its `__cause__`."""

    def __init__(self, step: str, attempts: int, error: str) -> None:
        super().__init__(step, attempts, error)
        self.step, self.attempts, self.error = step, attempts, error

    def __str__(self) -> str:
        return f"step {self.step!r} failed for good on try {self.attempts}: {self.error}"


class ProcessDied(QueueError):
    """The child process that ran a handler ended before the handler did."""


class ClaimLost(QueueError):
    """This worker no longer holds the job, so its write was refused."""


def how_to_install(extra: str) -> str:
    """The command names the extra's own libraries, so it works however we were installed."""
    declared = (line.partition(";") for line in requires("queue-runtime") or ())
    libraries = [library.strip() for library, _, marker in declared if f'"{extra}"' in marker]
    return "pip install " + " ".join(f'"{library}"' for library in libraries)
