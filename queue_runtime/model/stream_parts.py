"""The parts of a stream, and which of them a new run of the handler keeps, repeats or replaces.

A part is what one reset can drop: the items of a step, or those that were emitted from one place
outside steps while the job's history stood still. A place is the last call that the emitting task
was given, so it does not depend on how fast the handler's other branches are.
"""

from collections.abc import Collection, Sequence
from zlib import crc32

from msgspec import Struct

from queue_runtime.model.workflows.records import Record, StepState


class Part(Struct, gc=False):
    """One row of the parts table. Empty text stands for no label, or for the handler's start."""

    job_id: int
    stream: str
    label: str
    """The `step` of its items."""
    place: str
    """The name of its step, or else of the call that it follows."""
    latest: str | None
    """The last call in the job's history when it was emitted. A step's part has None."""
    number: int
    """That of its first item."""
    items: int = 0
    """How many it has, or 0 once it is dropped. A step's are not counted past the first."""
    suspended: int = 0
    """Whether the job has suspended since, so that each branch had emitted all that it could."""


class Moment(Struct, frozen=True, order=True, gc=False):
    """A call's place in history."""

    sequence: int = 0
    position: int = 0
    name: str = ""


def moment_of(record: Record) -> Moment:
    return Moment(record.sequence or 0, 0 if record.sequence else record.position, record.name)


def step_label(name: str, generation: int) -> str:
    """Names repeat after a `Continue`, and a reset must not match an earlier generation's items."""
    return f"{name}@{generation}" if generation else name


def outside_label(number: int) -> str:
    return f"(part {number})"


def digest(value: str) -> int:
    return crc32(value.encode())


class Past:
    """What a job's stored calls say of the parts that its earlier runs have left."""

    def __init__(self, records: Collection[Record]) -> None:
        self._records = {record.name: record for record in records}
        history = [r for r in records if r.is_history and not r.is_hidden]
        self._given = {"", *(record.name for record in history)}
        self._waits = any(record.state == StepState.WAITING for record in records)
        self.end = max(map(moment_of, history), default=Moment())

    def is_void(self, part: Part) -> bool:
        """Whether it rests on a call that was never stored, or has been forgotten."""
        if part.latest is None:
            return part.place not in self._records
        return not {part.place, part.latest} <= self._given

    def is_unfinished(self, part: Part) -> bool:
        """Whether its run ended before it came to another stored call."""
        return part.latest == self.end.name and not (part.suspended and self._waits)

    def nested_steps(self, part: Part) -> list[str]:
        """A step's own name and those of the steps around it, but for the outermost."""
        names: list[str] = []
        record = self._records.get(part.place)
        while record and record.inside and record.name not in names:
            names.append(record.name)
            record = self._records.get(record.inside)
        return names


class Finished:
    """The parts from one place that an earlier run went on from. They stay as they are.

    A count tells the repeats, so a value may differ harmlessly, as a time does.
    """

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.digests: set[int] | None = None
        self._left = sum(part.items for part in parts)
        self._moments = {part.latest for part in parts}
        self._were_all_there = all(part.suspended for part in parts)

    def is_in_doubt(self, latest: str | None, *, is_shared: bool) -> bool:
        """Whether only its value can tell an emit from a repeat that has yet to come.

        `latest` is None while history remains to be given. Several branches emit from a place that
        `is_shared`, and after a failure they may do so in another order.
        """
        is_later = latest is not None and latest not in self._moments
        return self._left > 0 and (is_later or (is_shared and not self._were_all_there))

    def take(self) -> bool:
        """Whether there was a repeat still to come."""
        self._left -= 1
        return self._left >= 0


class Unfinished:
    """The parts from one place that a failed run left. They stay only if this run repeats them."""

    def __init__(self, parts: Sequence[Part], digests: Sequence[int]) -> None:
        self.parts = parts
        self.repeated: list[str] = []
        self._digests = digests

    def take(self, value: str) -> bool:
        """Whether the value is their next."""
        count = len(self.repeated)
        if is_next := count < len(self._digests) and self._digests[count] == digest(value):
            self.repeated.append(value)
        return is_next

    @property
    def is_repeated(self) -> bool:
        return len(self.repeated) == sum(part.items for part in self.parts)
