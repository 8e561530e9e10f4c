"""Laying out a job's steps, waits, signals, undos and failed attempts along its life."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import accumulate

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

    @property
    def type(self) -> str:
        return type(self.subject).__name__


@dataclass(frozen=True)
class Timeline:
    entries: list[Entry]
    is_cut: bool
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
    stored = [_of_step(step, job, now) for step in steps if step.name not in running]
    others = [
        *(
            Entry(RunningStep(name), State.RUNNING, at, max(at, now))
            for name, at in running.items()
        ),
        *(
            Entry(s, State.RETRYABLE if s.error else State.AVAILABLE, s.sent_at, s.sent_at)
            for s in signals
        ),
        *(Entry(error, State.DISCARDED, error.at, error.at) for error in job.errors),
        *(_of_undo(Undo(undo, undone.get(undo.id)), now) for undo in undos),
    ]
    # Steps keep the order of their storing, since a retry forgets one and those stored after it.
    places = [*accumulate((entry.start for entry in stored), max), *(e.start for e in others)]
    placed = sorted(zip(places, stored + others, strict=True), key=lambda pair: pair[0])
    shown = [entry for _, entry in placed[-MAX_ENTRIES:]]
    is_cut = len(shown) < len(placed)
    start = min(entry.start for entry in shown) if is_cut else job.created_at
    end = max([job.finalized_at or now, *(entry.deadline or entry.end for entry in shown)])
    return Timeline(shown, is_cut, start, max(end - start, timedelta.resolution))


def rewinds(job: Job, steps: Sequence[Step]) -> dict[str, int]:
    """The steps that a retry can start from, each with how many steps it would undo first."""
    undos = 0 if job.finalized_at else sum(map(_is_undoable, steps))
    found = {}
    for step in steps:
        found[step.name] = undos
        if is_undone(job, step):
            break
        if undos:
            undos -= _is_undoable(step)
    return found


def is_undone(job: Job, step: Step) -> bool:
    """Whether a retry must forget the step, since what it did has been taken back."""
    is_dead = job.state in (State.CANCELLED, State.DISCARDED)
    return is_dead and bool(step.undone_by) and step.state != StepState.ABANDONED


def _is_undoable(step: Step) -> bool:
    return step.has_undo and not step.undone_by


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
