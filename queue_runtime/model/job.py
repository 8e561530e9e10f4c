"""A job as users see it."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

from queue_runtime.arguments.payloads import Codec, decode, read
from queue_runtime.errors import JobCancelled, JobFailed, JobStateError
from queue_runtime.model.row import HISTORY, Failure, Row, State, deadline_of
from queue_runtime.model.scope import group_name
from queue_runtime.values import moment


@dataclass(frozen=True, slots=True)
class AttemptError:
    """What went wrong in one attempt, and in which `step` if it was in one.

    If that step's failure `is_final`, only a retry from the step runs it again.
    """

    attempt: int
    at: datetime
    message: str
    traceback: str | None
    step: str | None = None
    is_final: bool = False


class Progress(NamedTuple):
    """What the handler last gave to `ctx.progress`."""

    done: float
    total: float | None


@dataclass(frozen=True, slots=True)
class Job:
    """A snapshot of one stored call. `args` and `result` are plain JSON values.

    `metadata` is the user's alone; `headers` are for middleware, such as a trace context.
    """

    id: int
    kind: str
    queue: str
    state: State
    attempt: int
    max_attempts: int
    priority: int = field(repr=False)
    args: dict[str, Any] = field(repr=False)
    result: Any = field(repr=False)
    errors: list[AttemptError] = field(repr=False)
    metadata: dict[str, Any] = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    tags: list[str] = field(repr=False)
    group: str | None = field(repr=False)
    parent_id: int | None = field(repr=False)
    progress: Progress | None = field(repr=False)
    paused: bool = field(repr=False)
    cancel_requested: bool = field(repr=False)
    attempted_by: list[str] = field(repr=False)
    created_at: datetime = field(repr=False)
    run_at: datetime = field(repr=False)
    attempted_at: datetime | None = field(repr=False)
    finalized_at: datetime | None = field(repr=False)
    crashes: int = field(default=0, repr=False)
    fair_key: str | None = field(default=None, repr=False)
    weight: float = field(default=1.0, repr=False)
    start_by: datetime | None = field(default=None, repr=False)
    """When it expires, if it has not started by then."""
    is_unique: bool = field(default=False, repr=False)
    deadline: datetime | None = field(default=None, repr=False)
    """When it is discarded, if it is not final by then. A duration shows once it has started."""
    undo_of: int | None = field(default=None, repr=False)
    """The flow whose step it undoes."""
    generation: int = field(default=0, repr=False)
    """How often its handler has raised `Continue`."""
    tick: datetime | None = field(default=None, repr=False)
    """The tick of the schedule that it was enqueued for. Unlike `run_at`, this never changes."""


def job_of(row: Row) -> Job:
    return Job(
        id=row.id,
        kind=row.kind,
        queue=row.queue,
        state=State(row.state),
        attempt=row.attempt,
        max_attempts=row.max_attempts,
        priority=row.priority,
        args=read(row.args, dict, {}),
        result=read(row.result, Any, None),
        errors=[
            AttemptError(f.attempt, moment(f.at), f.message, f.traceback, f.step, f.is_final)
            for f in read(row.errors, list[Failure], ())
        ],
        metadata=read(row.metadata, dict, {}),
        headers=read(row.headers, dict, {}),
        tags=read(row.tags, list, []),
        group=group_name(row),
        parent_id=row.parent_id,
        progress=read(row.progress, Progress, None),
        paused=bool(row.paused),
        cancel_requested=bool(row.cancel_requested),
        attempted_by=(row.attempted_by or "").split()[-HISTORY:],
        created_at=moment(row.created_at),
        run_at=moment(row.due),
        attempted_at=moment(row.attempted_at),
        finalized_at=moment(row.finalized_at),
        start_by=moment(row.start_by),
        deadline=moment(deadline_of(row)),
        undo_of=row.undo_of,
        crashes=row.crashes or 0,
        fair_key=row.fair_key,
        weight=row.weight or 1.0,
        is_unique=row.unique_key is not None,
        generation=row.generation or 0,
        tick=moment(row.tick),
    )


def value_of(row: Row, codec: Codec | None) -> Any:
    """The result of a completed job, typed if its task is known. Any other job raises."""
    if row.state == State.COMPLETED:
        if row.result is None:
            return None
        return codec.decode(row.result) if codec else decode(row.result, f"result of {row.kind!r}")
    job = job_of(row)
    kind = f" ({job.kind})" if job.kind else ""  # the stand-in for a deleted job has none
    message = f"job {job.id}{kind} is {job.state}"
    if job.errors:
        message += f": {job.errors[-1].message}"
    errors = {State.DISCARDED: JobFailed, State.CANCELLED: JobCancelled}
    raise errors.get(job.state, JobStateError)(message, job)
