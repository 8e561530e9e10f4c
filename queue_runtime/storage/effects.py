"""What a change to one job means for the others.

No change wakes another job itself. It names what must be looked at again, and the look decides
from what is stored. So a look too many is harmless, and this is the one list of when one is due.
"""

from enum import StrEnum

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from queue_runtime.model.payloads import read
from queue_runtime.model.row import DEAD, DELAYED, Row, Standing, State, Wait
from queue_runtime.model.values import SECOND

SOON = SECOND // 20
"""How long a look waits when it found a row locked."""


class Topic(StrEnum):
    """What notifications announce, besides new work in a queue."""

    ANYTHING = "*"
    CONTROL = "control"
    DUE = "due"
    FINISHED = "finished"
    NUDGE = "nudge"


def queue_topic(queue: str) -> str:
    return f"queue:{queue}"


class Subject(StrEnum):
    """What a nudge points at, in the order in which they are looked at and locked."""

    ORPHANS = "orphans"
    PARENT = "parent"
    GROUP = "group"
    LIMIT = "limit"


class Nudge(Struct, frozen=True, gc=False):
    """A request to look at a job's id, a group or a limit's gate, after `delay`.

    A limit's bare name stands for all of its gates. For one gate it may also name a line that
    has jobs, give back slots, or change the tokens.
    """

    subject: str
    target: str
    queue: str | None = None
    kind: str | None = None
    freed: int = 0
    tokens: float = 0.0
    reset: int = 0
    delay: int = 0


def group_name(queue: str, group: str | None) -> str:
    """No limit's gate starts with a line break, so groups share their table."""
    return f"\n{len(queue)}:{queue}{group}"


def split_group(name: str) -> tuple[str, str]:
    length, _, rest = name[1:].partition(":")
    return rest[: int(length)], rest[int(length) :]


def encode_slots(gates: list[str] | None) -> str | None:
    """The gates at which a running job holds a slot. None means that it was never admitted."""
    return None if gates is None else msgspec.json.encode(gates).decode()


def slots_of(row: Row) -> list[str]:
    return read(row.slots, list[str], []) if row.slots else []


def _in_limit_line(row: Row) -> bool:
    return bool(row.gate) and (row.state == State.AVAILABLE or row.waits == Wait.LIMIT)


def _repeated(nudge: Nudge, times: int) -> Nudge:
    if times == 1:
        return nudge
    return replace(nudge, freed=nudge.freed * times, tokens=nudge.tokens * times)


_NO_JOB = Row(state="")


class Aftermath:
    """The nudges and announcements that a transaction owes before it commits.

    Equal nudges are counted: as looks they are one, but their slots and tokens add up.
    """

    def __init__(self, *nudges: Nudge, topics: tuple[str, ...] = ()) -> None:
        self.nudges: dict[Nudge, int] = {}
        self.topics = set(topics)
        for nudge in nudges:
            self._add(nudge)

    def _add(self, nudge: Nudge, times: int = 1) -> None:
        self.nudges[nudge] = self.nudges.get(nudge, 0) + times

    def absorb(self, other: "Aftermath") -> None:
        self.topics |= other.topics
        for nudge, times in other.nudges.items():
            self._add(nudge, times)

    def take(self, subject: Subject | None = None) -> list[Nudge]:
        """Remove and return the nudges that are due for one subject, or else all of them."""
        taken = [n for n in self.nudges if not subject or (n.subject == subject and not n.delay)]
        return [_repeated(nudge, self.nudges.pop(nudge)) for nudge in taken]

    def record(self, before: Row | None, after: Row | None) -> None:
        """Add what follows from one job's change. None is a job that does not exist."""
        old, new = before or _NO_JOB, after or _NO_JOB
        ended = before is not None and not old.is_final and (after is None or new.is_final)
        if new.state == State.AVAILABLE:
            self.topics.add(queue_topic(new.queue))
        elif new.state in DELAYED:
            self.topics.add(Topic.DUE)
        elif new.state == State.RUNNING and new.cancel_requested:
            self.topics.add(Topic.CONTROL)
        elif ended and old.state != State.RUNNING:
            self.topics.add(Topic.FINISHED)
        if old.parent_id or new.is_parent:
            self._record_tree(old, new, ended)
        if old.group_key or new.group_key:
            self._record_group(old, new)
        if old.gate or old.slots or new.gate:
            self._record_limits(old, new)

    def _nudge(self, subject: Subject, target: object) -> None:
        self._add(Nudge(subject, str(target)))

    def _record_tree(self, old: Row, new: Row, ended: bool) -> None:
        if ended and old.parent_id:
            self._nudge(Subject.PARENT, old.parent_id)
        if new.waits == Wait.CHILDREN and old.waits != Wait.CHILDREN and old is not _NO_JOB:
            self._nudge(Subject.PARENT, new.id)
        doomed = new.cancel_requested and not old.cancel_requested
        if new.is_parent and (doomed or (ended and new.state in DEAD)):
            self._nudge(Subject.ORPHANS, new.id)

    def _record_group(self, old: Row, new: Row) -> None:
        moved = (old.queue, old.group_key) != (new.queue, new.group_key)
        if old.standing is not None and (moved or new.standing is None):
            self._nudge(Subject.GROUP, group_name(old.queue, old.group_key))
        lost_turn = old.standing == Standing.OFFERED and new.standing == Standing.WAITING
        joined = new.standing is not None and (moved or old.standing is None)
        if joined or lost_turn or (new.waits == Wait.GROUP and old.waits != Wait.GROUP):
            self._nudge(Subject.GROUP, group_name(new.queue, new.group_key))

    def _record_limits(self, old: Row, new: Row) -> None:
        left_worker = old.state == State.RUNNING and new.state != State.RUNNING
        if left_worker:
            for gate in slots_of(old):
                self._add(Nudge(Subject.LIMIT, gate, freed=1))
        # A job that was woken and does not use its turn must pass it on. So must one that
        # was started by a worker whose task no longer has the limit.
        stays = _in_limit_line(new) and (old.gate, old.queue) == (new.gate, new.queue)
        if old.gate and ((left_worker and not old.slots) or (_in_limit_line(old) and not stays)):
            self._nudge(Subject.LIMIT, old.gate)
        if new.gate and new.waits == Wait.LIMIT:
            self._add(Nudge(Subject.LIMIT, new.gate, new.queue, new.kind))
