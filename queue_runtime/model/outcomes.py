"""The ways in which an attempt can end: the state machine's input."""

from collections.abc import Iterator, Sequence
from typing import TypeAlias

from msgspec import Struct

from queue_runtime.model.payloads import merge_metadata
from queue_runtime.model.row import Failure, Row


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


def members(new_jobs: Sequence[NewJob]) -> Iterator[NewJob]:
    """The new jobs and all of their descendants, each parent before its children."""
    for new_job in new_jobs:
        yield new_job
        if new_job.children:
            yield from members(new_job.children)


class Succeeded(Struct, frozen=True, gc=False):
    result: str | None = None


class Failed(Struct, frozen=True):
    failure: Failure
    delay: int = 0


class Snoozed(Struct, frozen=True):
    delay: int


class Discarded(Struct, frozen=True):
    failure: Failure


class Cancelled(Struct, frozen=True):
    failure: Failure | None = None


class Released(Struct, frozen=True):
    """The worker gave the job back through no fault of the job's."""


class Crashed(Struct, frozen=True):
    """The worker's lease ran out. `alone` says that it held no other job."""

    alone: bool


class Suspended(Struct, frozen=True):
    """The handler gathers these children, and is replayed when they are final."""

    round: str
    children: tuple[NewJob, ...]


Outcome: TypeAlias = (
    Succeeded | Failed | Snoozed | Discarded | Cancelled | Released | Crashed | Suspended
)


class Notes(Struct, frozen=True):
    """Progress and metadata that a handler has reported."""

    progress: str | None = None
    metadata: str | None = None

    def updated(self, new: "Notes") -> "Notes":
        metadata = merge_metadata(self.metadata, new.metadata) if new.metadata else self.metadata
        return Notes(new.progress or self.progress, metadata)


class Settlement(Struct, gc=False):
    """An outcome on its way to the database. `row` is the job as it was claimed."""

    row: Row
    outcome: Outcome
    keep: int | None
    notes: Notes | None = None
