"""What a transaction must do before it commits, besides its own writes.

No change wakes another job itself. It records a wake-up, which names a group, a limit or a job.
Reconciling a wake-up decides from what is stored, so a repeated one is harmless.
"""

from collections.abc import Collection, Iterable
from enum import Enum, StrEnum
from typing import TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.model.row import Row
from queue_runtime.values import SECOND

SOON = SECOND // 20
"""How long a wake-up is put off when reconciling it found a row locked."""

NO_JOB = Row(state="")
"""Stands in a change for the job before it was inserted, or after it was deleted."""

Change: TypeAlias = tuple[Row, Row]
"""One job, before and after."""


def ends(before: Row, after: Row) -> bool:
    """Whether an unfinished job has finished, or is gone."""
    return before is not NO_JOB and not before.is_final and (after is NO_JOB or after.is_final)


class Topic(StrEnum):
    """What notifications announce, besides new work in a queue."""

    REPLY = "reply"
    ANYTHING = "*"
    CONTROL = "control"
    DUE = "due"
    FINISHED = "finished"
    STREAM = "stream"
    WAKE_UP = "nudge"


def queue_topic(queue: str) -> str:
    return f"queue:{queue}"


class Refill(Enum):
    """What an operator has asked of a bucket."""

    TOP_UP = "fill it to its burst"
    START_ANEW = "the same, and drop the tokens that were added"


class WakeUp(Struct, frozen=True, gc=False):
    """A request to reconcile `target`. The `subject` names a reason to wait."""

    subject: str
    target: str
    waitlist: tuple[str, str] | None = None
    """At a limit's gate: the queue and kind of a job that has parked there, or has `freed` it."""
    freed: int = 0
    """The slots to give back."""
    tokens: float = 0.0
    """The tokens to add."""
    refill: Refill | None = None
    cursor: str | None = None
    """Where to go on from, in work that takes several transactions."""
    tries: int = 0
    """How often reconciling it has found a job locked."""
    delay: int | None = None
    """With a delay, even of 0, it is for a later transaction."""
    ended: int | None = None
    """In a group: the job whose end is the cause, if it had no limit or fair key. Not stored."""


class Effects:
    """Wake-ups, announcements, and the changes and deletions that lead to more of them.

    Equal wake-ups are counted: they are reconciled once, but their slots and tokens add up.
    """

    def __init__(
        self,
        *wake_ups: WakeUp,
        topics: Collection[str] = (),
        changes: Iterable[Change] = (),
        deleted: Collection[int] = (),
    ) -> None:
        self.wake_ups: dict[WakeUp, int] = {}
        self._subjects: set[str] = set()
        """Those of all the wake-ups that it has had, so that `take` need not look for others."""
        self.topics = set(topics)
        self.changes = list(changes)
        self.deleted = list(deleted)
        self.add(wake_ups)

    def add(self, wake_ups: Iterable[WakeUp]) -> None:
        for wake_up in wake_ups:
            self.wake_ups[wake_up] = self.wake_ups.get(wake_up, 0) + 1
            self._subjects.add(wake_up.subject)

    def absorb(self, other: "Effects") -> None:
        self._subjects |= other._subjects
        self.topics |= other.topics
        self.changes += other.changes
        self.deleted += other.deleted
        for wake_up, times in other.wake_ups.items():
            self.wake_ups[wake_up] = self.wake_ups.get(wake_up, 0) + times

    def take(self, subject: str | None = None) -> list[WakeUp]:
        """Remove and return the wake-ups that are due for one subject, or else all of them."""
        if subject and subject not in self._subjects:
            return []
        taken = [
            w for w in self.wake_ups if not subject or (w.subject == subject and w.delay is None)
        ]
        return [_repeated(wake_up, self.wake_ups.pop(wake_up)) for wake_up in taken]

    def take_topics(self) -> set[str]:
        topics, self.topics = self.topics, set()
        return topics

    def take_changes(self) -> list[Change]:
        changes, self.changes = self.changes, []
        return changes

    def take_deleted(self) -> list[int]:
        deleted, self.deleted = self.deleted, []
        return deleted


def _repeated(wake_up: WakeUp, times: int) -> WakeUp:
    if times == 1:
        return wake_up
    return replace(wake_up, freed=wake_up.freed * times, tokens=wake_up.tokens * times)
