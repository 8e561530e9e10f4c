"""What is stored for each named call of a handler, and when one that waits can go on."""

from collections.abc import Mapping
from enum import IntEnum, StrEnum
from typing import NamedTuple

from msgspec import Struct, json
from msgspec.structs import replace


class StepKind(StrEnum):
    """The method of `Context` or `Request` that made a step."""

    STEP = "step"
    GATHER = "gather"
    RUN = "run"
    SLEEP = "sleep"
    WAIT = "wait"
    REPLY = "reply"
    REJECT = "reject"
    PATCH = "patch"
    TIMEOUT = "timeout"
    """No call, and never listed: one of the handler's own timeouts has fired."""
    CHOICE = "choice"
    """No call, and never listed: the handler came to a call that a timeout may have led it to."""


class StepState(StrEnum):
    """How far a step has come."""

    WAITING = "waiting"
    """For its time, a signal or children. A `ctx.step` waits for its next try."""
    ABANDONED = "abandoned"
    """The handler gave up on it, as when it lost a race or a timeout fired."""
    COMPLETED = "completed"
    TIMED_OUT = "timed_out"
    FAILED = "failed"
    """Its own retries are spent."""
    CAUGHT = "caught"
    """It raised, and the handler went on to another call."""
    BEGUN = "begun"
    """No history, and never listed: it marks a step that has an undo, before its effect."""


class Required(IntEnum):
    """Whether a replay by the same code is sure to make a call before any new step."""

    NO = 0
    YES = 1
    UNLESS_CANCELLED = 2
    """Another branch's result may lead the handler to cancel this one before it gets there."""


ROUNDS = (StepKind.GATHER, StepKind.RUN)
_HIDDEN = (StepKind.TIMEOUT, StepKind.CHOICE)
REPLIES = (StepKind.REPLY, StepKind.REJECT)
OPEN = (StepState.WAITING, StepState.ABANDONED, StepState.BEGUN)
_STEP, _COMPLETED = StepKind.STEP, StepState.COMPLETED  # an enum's members are slow to look up

UNKNOWN = "null"
"""The undo of a call that has begun, until there is a result to make it from."""


class Record(Struct, gc=False):
    """One row of the steps table. Times are microseconds, and `result` and `error` are JSON."""

    name: str
    kind: str = StepKind.STEP
    state: str = StepState.COMPLETED
    result: str | None = None
    error: str | None = None
    attempts: int | None = None
    signal: str | None = None
    started_at: int | None = None
    due_at: int | None = None
    sequence: int | None = None
    """Its place in the job's history, as of its last change. A stored record may have none."""
    code: str | None = None
    """A digest of the application's code at that time."""
    fingerprint: str | None = None
    """A digest of the function or the child's task, and of its plain arguments."""
    required: int | None = None
    """See `Required`."""
    rests_on: str | None = None
    """The call that a timeout was around, or the last step that joined a transaction."""
    inside: str | None = None
    """The step whose function made this call."""
    children: int | None = None
    """How many a round has enqueued."""
    failures: int | None = None
    """How many of those had not completed when the handler went on."""
    expects: str | None = None
    """The JSON Schema of a wait's type."""
    request: str | None = None
    """The request that a wait has taken, or that this replies to."""
    undo: str | None = None
    """The job that would undo it. See `undo`."""
    finished_at: int = 0
    position: int = 0
    """Its rank in the order of first storing, or 0 if no earlier run stored it."""
    undone_by: int | None = None
    """The id of that job, once it has been enqueued."""
    took: int = 0
    """Not stored: it dates the start of a step that never read the database's clock."""
    signal_id: int | None = None
    """Not stored: the signal to mark as taken, or as unread again if the wait is abandoned."""

    @property
    def is_result(self) -> bool:
        """Whether it has a value or an error to give."""
        return self.state not in OPEN

    @property
    def is_hidden(self) -> bool:
        """Whether it is no call's own, but tells of what the handler did around one."""
        return self.kind in _HIDDEN

    @property
    def call(self) -> str:
        """The name of the call that it is about."""
        if self.kind == StepKind.CHOICE:
            return json.decode(self.result or '""', type=str)
        return (self.kind == StepKind.TIMEOUT and self.rests_on) or self.name

    @property
    def has_effect(self) -> bool:
        return self.kind == StepKind.STEP or self.kind in ROUNDS

    @property
    def is_plain(self) -> bool:
        """Whether it is the result or the mark of a step that has never failed or waited."""
        has_more = self.error or self.started_at or self.due_at or self.rests_on or self.inside
        has_begun = self.state == _COMPLETED or (self.state == StepState.BEGUN and self.undo)
        return bool(has_begun and self.kind == _STEP and not has_more)

    @property
    def is_history(self) -> bool:
        """Whether replays give it in its place."""
        has_ended = self.is_result or (self.state == StepState.ABANDONED and bool(self.sequence))
        return has_ended and self.has_a_place

    @property
    def has_a_place(self) -> bool:
        """A step inside another has none among the handler's calls. Nor has a patch's answer."""
        return not self.inside and self.kind != StepKind.PATCH

    @property
    def is_left_to_undo(self) -> bool:
        return self.undo is not None and self.state == StepState.ABANDONED

    @property
    def is_cut_short(self) -> bool:
        """Whether it is a step that may have had an effect, but has no result to undo it by."""
        return self.kind == StepKind.STEP and self.undo == UNKNOWN and self.result is None

    @property
    def unmarks(self) -> bool:
        """Whether it only says that a step which was marked as begun has had no effect."""
        return self.state == StepState.BEGUN and self.undo is None

    @property
    def ends_a_wait(self) -> bool:
        return self.kind in (StepKind.SLEEP, StepKind.WAIT) and self.is_result

    @property
    def is_reply(self) -> bool:
        return self.kind in REPLIES and self.is_result

    def as_made_by(self, call: "Record") -> "Record":
        """A stored record, with what a deploy may have changed about its call."""
        now = call.fingerprint, call.inside, self.undo or call.undo
        if now == (self.fingerprint, self.inside, self.undo):
            return self
        return replace(self, fingerprint=now[0], inside=now[1], undo=now[2])

    def abandoned(self) -> "Record":
        """A step keeps any result, since it has had its effect."""
        result = self.result if self.kind == StepKind.STEP else None
        return replace(self, state=StepState.ABANDONED, result=result)


def timeout(call: str, depth: int) -> Record:
    """One that fired around that call, with `depth` others between the two."""
    return Record("", StepKind.TIMEOUT, StepState.TIMED_OUT, str(depth), rests_on=call)


def choice(call: str, timed_code: str | None, required: Required, rests_on: str | None) -> Record:
    """Its fingerprint is that of the functions which made the call."""
    made = Record("", StepKind.CHOICE, result=json.encode(call).decode(), fingerprint=timed_code)
    return replace(made, required=int(required), rests_on=rests_on)


class Unread(NamedTuple):
    id: int
    sent_at: int
    value: str
    request: str | None


class WaitStatus(NamedTuple):
    """What a job's open steps could go on with, as of `now`."""

    now: int
    signals: Mapping[str, Unread]
    """By the name of a wait, the oldest unread signal that it may take."""
    rounds: Mapping[str, int | None]
    """When the children of each round had all finished, or None if they have not."""


def started(record: Record, delay: int | None, now: int) -> Record:
    """A deadline is fixed once, so that a replay never restarts it."""
    due_at = now + delay if record.due_at is None and delay is not None else record.due_at
    return replace(record, started_at=record.started_at or now - record.took, due_at=due_at)


def ready(record: Record, status: WaitStatus) -> tuple[int, Record] | None:
    """When a waiting step became able to go on, and what it then is. None if it cannot yet.

    A signal beats the timeout if it was sent first, however late a worker comes to look.
    """
    due_at = record.due_at
    if record.kind in ROUNDS:
        ended = status.rounds.get(record.name, 0)
        return None if ended is None else (ended, replace(record, state=StepState.COMPLETED))
    if unread := status.signals.get(record.name):
        was_there = unread.sent_at <= (record.started_at or 0)
        if was_there or due_at is None or unread.sent_at < due_at:
            taken = replace(
                record, result=unread.value, signal_id=unread.id, request=unread.request
            )
            return unread.sent_at, replace(taken, state=StepState.COMPLETED)
    if due_at is None or due_at > status.now:
        return None
    if record.kind == StepKind.STEP:
        return due_at, record
    state = StepState.TIMED_OUT if record.kind == StepKind.WAIT else StepState.COMPLETED
    return due_at, replace(record, state=state)
