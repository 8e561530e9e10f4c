"""The ways in which an attempt can end: the state machine's input."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from msgspec import Struct

from queue_runtime.arguments.payloads import encode_metadata, merge_metadata, read
from queue_runtime.model.row import Failure, Row, Wait
from queue_runtime.model.workflows.records import Record


class Peer(Struct, frozen=True, gc=False):
    """A job of the same enqueue, by how far it is from this one among the `members`."""

    offset: int


class NewJob(Struct, omit_defaults=True, gc=False):
    """A job that is checked but not yet stored.

    The row is timed as if it were now the moment 0, unless `due_at` fixes when it is due.
    """

    row: Row
    due_at: int | None = None
    children: "tuple[NewJob, ...]" = ()
    after: tuple[int | Peer, ...] = ()
    takes_signals: bool = False
    """Whether it is unique and may be a flow, for which signals may have been kept."""
    former_keys: tuple[str, ...] = ()
    """The unique keys that it had before its task gained a parameter."""


def members(new_jobs: Sequence[NewJob]) -> Iterator[NewJob]:
    """The new jobs and all of their descendants, each parent before its children."""
    for new_job in new_jobs:
        yield new_job
        if new_job.children:
            yield from members(new_job.children)


class Succeeded(Struct, frozen=True, gc=False):
    """An `entry` commits with it. That is a name, a final value, and how long to keep it."""

    result: str | None = None
    entry: tuple[str, str, int | None] | None = None


class Failed(Struct, frozen=True):
    """`hold` names a gate at which nothing may start during the delay."""

    failure: Failure
    delay: int = 0
    hold: str | None = None


class Snoozed(Struct, frozen=True):
    delay: int
    hold: str | None = None


class Discarded(Struct, frozen=True):
    failure: Failure


class Cancelled(Struct, frozen=True):
    failure: Failure | None = None


class Released(Struct, frozen=True):
    """The worker gave the job back through no fault of the job's."""

    has_begun: bool = True
    """If not, the job can still expire, and the time to its deadline has yet to start."""


class Crashed(Struct, frozen=True):
    """The worker's lease ran out. `alone` says that it held no other job."""

    alone: bool


class Suspended(Struct, frozen=True):
    """The handler waits, and is replayed when any of the things that it waits for has come."""

    records: tuple[Record, ...]
    rounds: Mapping[str, tuple[NewJob, ...]] = {}
    """The children to enqueue, by the name of their gather or run."""
    waits: Wait = Wait.CHILDREN
    until: int | None = None
    resets_attempts: bool = False
    """Whether a sleep or a wait has ended since the job's attempts were last counted afresh."""
    slow_calls: int | None = None


class Continued(Struct, frozen=True):
    """The job goes on with these columns and no history, after `delay` or else at `due_at`."""

    columns: Mapping[str, Any]
    delay: int = 0
    due_at: int | None = None
    records: tuple[Record, ...] = ()
    """Those that the handler had yet to store, which may say what became of a signal."""


class Diverged(Struct, frozen=True):
    """A replay by this `code` did not match the job's history."""

    mismatch: str
    code: str


class Recalled(Struct, frozen=True):
    """An undo job has learnt from a replay which job it is to be."""

    job: NewJob


Outcome: TypeAlias = (
    Recalled
    | Succeeded
    | Failed
    | Snoozed
    | Discarded
    | Cancelled
    | Released
    | Crashed
    | Suspended
    | Diverged
    | Continued
)


class Notes(Struct, frozen=True):
    """Progress and metadata that a handler has reported."""

    progress: str | None = None
    metadata: str | None = None

    def missing_from(self, job: Row) -> "Notes":
        """The part that would replace nothing that the job has."""
        known = read(job.metadata, dict, {})
        fresh = {k: v for k, v in read(self.metadata, dict, {}).items() if k not in known}
        return Notes(
            None if job.progress else self.progress, encode_metadata(fresh) if fresh else None
        )

    def updated(self, new: "Notes") -> "Notes":
        metadata = merge_metadata(self.metadata, new.metadata) if new.metadata else self.metadata
        return Notes(new.progress or self.progress, metadata)


class PendingOutcome(Struct, eq=False, gc=False):
    """An outcome on its way to the database. `row` is the job as it was claimed."""

    row: Row
    outcome: Outcome
    keep: int | None
    notes: Notes | None = None
    duration: float = 0.0
    """The seconds that the handler ran."""
    completed_itself: bool = False
    """Whether the handler may have completed the job in a transaction of its own."""

    def replace_with(self, outcome: Outcome) -> None:
        """For when the database refuses the outcome, or else the notes."""
        self.outcome, self.notes = outcome, None
