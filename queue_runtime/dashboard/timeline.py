"""Laying out a job's steps, waits, signals, undos and failed attempts along its life."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from queue_runtime import AttemptError, Job, Signal, State, Step, StepState

MAX_ENTRIES = 200

_TONES = {
    StepState.WAITING: State.PENDING,
    StepState.COMPLETED: State.COMPLETED,
    StepState.ABANDONED: State.CANCELLED,
    StepState.TIMED_OUT: State.RETRYABLE,
}


@dataclass(frozen=True)
class RunningStep:
    name: str


@dataclass(frozen=True)
class Undo:
    """`step` is None once a retry has forgotten the step."""

    job: Job
    step: str | None


@dataclass(frozen=True)
class Entry:
    """`tone` is the state whose colour it has. A step that still waits may have a `deadline`."""

    subject: Step | RunningStep | Undo | Signal | AttemptError
    tone: State
    start: datetime
    end: datetime
    deadline: datetime | None = None
    number: int = 0
    """A signal's, from 1."""

    @property
    def type(self) -> str:
        return type(self.subject).__name__


@dataclass(frozen=True)
class Timeline:
    entries: list[Entry]
    left_out: int
    start: datetime
    length: timedelta

    def place(self, moment: datetime) -> float:
        """In per cent of the whole."""
        return round(min(max((moment - self.start) / self.length, 0), 1) * 100, 2)


def draw(
    job: Job,
    steps: Sequence[Step],
    running: Mapping[str, datetime],
    signals: Sequence[Signal],
    undos: Sequence[Job],
    now: datetime,
) -> Timeline:
    undone = {step.undone_by: step.name for step in steps}
    entries = [
        *(_of_step(step, job, now) for step in steps if step.name not in running),
        *(
            Entry(RunningStep(name), State.RUNNING, at, max(at, now))
            for name, at in running.items()
        ),
        *(
            Entry(
                s, State.RETRYABLE if s.error else State.AVAILABLE, s.sent_at, s.sent_at, number=n
            )
            for n, s in enumerate(signals, 1)
        ),
        *(Entry(error, State.DISCARDED, error.at, error.at) for error in job.errors),
        *(_of_undo(Undo(undo, undone.get(undo.id)), now) for undo in undos),
    ]
    entries.sort(key=lambda entry: entry.start)
    shown = entries[-MAX_ENTRIES:]
    start = shown[0].start if len(shown) < len(entries) else job.created_at
    end = max([job.finalized_at or now, *(entry.deadline or entry.end for entry in shown)])
    return Timeline(shown, len(entries) - len(shown), start, max(end - start, timedelta.resolution))


def _of_step(step: Step, job: Job, now: datetime) -> Entry:
    start = step.started_at or step.finished_at
    if step.state != StepState.WAITING:
        return Entry(step, _TONES.get(step.state, State.DISCARDED), start, step.finished_at)
    if job.finalized_at:
        return Entry(step, State.CANCELLED, start, job.finalized_at)
    return Entry(step, _TONES[step.state], start, now, step.due_at)


def _of_undo(undo: Undo, now: datetime) -> Entry:
    end = undo.job.finalized_at or now
    return Entry(undo, undo.job.state, undo.job.attempted_at or end, end)
