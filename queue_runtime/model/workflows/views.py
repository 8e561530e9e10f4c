"""Steps and signals as users see them."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from queue_runtime.arguments.payloads import read
from queue_runtime.model.workflows import stored_errors
from queue_runtime.model.workflows.records import Record, StepKind, StepState
from queue_runtime.model.workflows.signal_types import sketch
from queue_runtime.values import moment


@dataclass(frozen=True, slots=True)
class Step:
    """A stored step, sleep, wait, run or gather. `result` is a plain JSON value.

    While it waits, `finished_at` is when it was stored, and `due_at` is its deadline.
    `schema` is the JSON Schema of a wait's type, and `expects` says the same for people.
    """

    name: str
    result: Any
    is_gather: bool
    finished_at: datetime
    kind: StepKind = StepKind.STEP
    state: StepState = StepState.COMPLETED
    started_at: datetime | None = field(default=None, repr=False)
    due_at: datetime | None = field(default=None, repr=False)
    signal: str | None = field(default=None, repr=False)
    attempts: int | None = field(default=None, repr=False)
    error: str | None = field(default=None, repr=False)
    schema: dict[str, Any] | None = field(default=None, repr=False, hash=False)
    expects: str | None = field(default=None, repr=False)
    has_undo: bool = field(default=False, repr=False)
    undone_by: int | None = field(default=None, repr=False)
    """The id of its undo job, once that has been enqueued."""


@dataclass(frozen=True, slots=True)
class Signal:
    """`taken_by` names the wait that read it, and `error` says why that wait set it aside.

    An answer is `for_wait` alone.
    """

    name: str
    value: Any
    key: str | None
    sent_at: datetime
    taken_by: str | None
    error: str | None
    for_wait: str | None = None
    is_request: bool = False
    """Whether `ask` sent it."""
    may_start: bool = False
    """Whether it goes to a new job, if this one ends without reading it."""
    id: int = field(default=0, repr=False, compare=False)


@dataclass(frozen=True, slots=True)
class KeptSignal:
    """A signal for a flow that has no job yet. `flow` is the unique key, in words."""

    kind: str
    flow: str
    name: str
    value: Any
    key: str | None
    sent_at: datetime
    kept_until: datetime


def step_of(record: Record) -> Step:
    schema = read(record.expects, dict, None)
    return Step(
        name=record.name,
        result=read(record.result, Any, None),
        is_gather=record.kind == StepKind.GATHER,
        finished_at=moment(record.finished_at),
        kind=StepKind(record.kind),
        state=StepState(record.state),
        started_at=moment(record.started_at),
        due_at=moment(record.due_at),
        signal=record.signal,
        attempts=record.attempts,
        error=record.error and stored_errors.describe(record.error),
        has_undo=record.undo is not None,
        undone_by=record.undone_by,
        schema=schema,
        expects=schema and sketch(schema),
    )
