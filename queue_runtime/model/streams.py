"""A job's streams: what is stored, which emits a replay repeats, and what a reader is given.

Only the holder of a job's claim writes to its streams, so it numbers the items itself.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple
from zlib import crc32

from msgspec import Struct
from typing_extensions import TypeVar

from queue_runtime.errors import StaleCursor
from queue_runtime.values import refuse

T = TypeVar("T", default=Any, covariant=True)

DEFAULT_STREAM = "default"
DEFAULT_MAX_BYTES = 64 * 1024 * 1024
MAX_STREAMS = 1000
ROW_BYTES = 50
"""What an item counts for besides its value, so that tiny ones are bounded too."""


@dataclass(frozen=True, slots=True)
class StreamItem(Generic[T]):
    """`cursor` is what to resume after. `step` names the step that emitted it, if one did.

    With `reset` it has no value, and says to drop the earlier items that have the same `step`.
    """

    value: T
    cursor: str
    step: str | None = None
    reset: bool = False


class Item(NamedTuple):
    """One row of the items table."""

    job_id: int
    stream: str
    number: int
    step: str | None
    value: str | None
    size: int = 0
    digest: int | None = None
    """Of a value that was emitted outside any step."""
    drops_from: int | None = None
    """A reset has this in place of a value: the number of its step's first item."""


class Head(Struct, gc=False):
    """One row of the streams table: all that a replay needs to know of a stream."""

    job_id: int
    name: str
    last: int = 0
    pruned: int = 0
    """The items up to this number have been deleted."""
    size: int = 0
    """At least that of its items, since deleting some does not lower it."""
    turn: int | None = None
    """The place in the job's history at which the handler last emitted outside any step."""
    turn_count: int = 0
    """How many items it emitted there."""
    turn_from: int = 0
    """The number of the first of those."""
    has_earlier: int = 0
    """Whether it had emitted outside any step before those."""


class StepStart(NamedTuple):
    """The first item that any try of a step put in a stream."""

    job_id: int
    stream: str
    step: str
    number: int


def step_label(name: str, generation: int) -> str:
    """Names repeat after a `Continue`, and a reset must not match an earlier generation's items."""
    return f"{name}@{generation}" if generation else name


def digest(value: str) -> int:
    return crc32(value.encode())


class Repeats:
    """Tells which of one run's emits outside steps an earlier run has stored in one stream.

    An emit's place is the turn of the last outcome that the handler was given. Where the earlier
    run went on to a stored call, a count decides, so a value may differ harmlessly, as a time does.
    Where it failed instead, this run is a new try, and only the same values are repeats.
    """

    def __init__(self, head: Head, history_ends: int, unfinished: Sequence[int] | None) -> None:
        """`unfinished` has the digests of what a failed run emitted after its last stored call."""
        self._head = head
        self._history_ends = history_ends
        self._unfinished = None if unfinished is None else Counter(unfinished)
        self._turn = -1
        self._count = 0
        self._matched: list[str] = []

    def is_repeat(self, turn: int, value: str) -> bool:
        head = self._head
        self._turn, self._count = turn, self._count + 1 if turn == self._turn else 1
        if head.turn is None or turn > min(head.turn, self._history_ends):
            return False
        if turn < head.turn:
            return True
        if self._unfinished is None:
            return self._count <= head.turn_count
        if not self._unfinished[key := digest(value)]:
            return False
        self._unfinished[key] -= 1
        self._matched.append(value)
        return True

    def start_over(self) -> list[str] | None:
        """Before a new item: if it shows the failed try to be void, what to emit after a reset.

        A reset drops all that was emitted outside steps, so earlier items rule one out.
        """
        differs = self._unfinished and self._unfinished.total() and self._turn == self._head.turn
        matched, self._matched, self._unfinished = self._matched, [], None
        return matched if differs and not self._head.has_earlier else None

    def record(self, number: int) -> None:
        """The emit that was last asked about has become this item."""
        head = self._head
        if head.turn != self._turn or not head.turn_count:
            head.has_earlier, head.turn_from = int(bool(head.turn_from)), number
        head.turn, head.turn_count = self._turn, self._count


def leave_forgotten_turn(head: Head, history_ends: int) -> bool:
    """The turns of forgotten calls are given to new ones. Gives whether the head has changed."""
    if head.turn is None or head.turn <= history_ends:
        return False
    head.turn, head.turn_count = history_ends + 1, 0
    return True


def cursor_of(job_id: int, number: int) -> str:
    return f"{job_id}-{number}"


def number_in(cursor: object, job_id: int) -> int | None:
    """None for no cursor, which a request's header may spell as empty text."""
    if cursor is None or cursor == "":
        return None
    if not (isinstance(cursor, str) and (match := re.fullmatch(r"(\d{1,18})-(\d{1,18})", cursor))):
        raise refuse("after", "the cursor of an item", cursor)
    if int(match[1]) != job_id:
        raise StaleCursor(f"the cursor {cursor!r} is from job {match[1]}, and not job {job_id}")
    return int(match[2])


class Page(NamedTuple):
    """The items of a stream up to `until`, and its state at the same instant."""

    items: Sequence[Item]
    until: int
    last: int
    pruned: int
    is_final: bool


class Position:
    """How far one reader has come. `after` is None until it is known where the stream begins."""

    def __init__(self, job_id: int, stream: str, after: int | None) -> None:
        self.job_id = job_id
        self.stream = stream
        self.after = after
        self._began_after = after or 0
        self._last_then: int | None = None

    def advance(self, page: Page) -> list[Item]:
        """The items to give. A reset is only for a reader that may have what it drops."""
        if self.after is not None and not page.pruned <= self.after <= page.last:
            problem = "are no longer kept" if self.after < page.pruned else "were never stored"
            raise StaleCursor(
                f"the items at {cursor_of(self.job_id, self.after)!r} in stream {self.stream!r} of"
                f" job {self.job_id} {problem}; read it again with no cursor"
            )
        if self._last_then is None:
            self._last_then = page.last
        seen, self.after = self.after or 0, page.until
        return [
            item
            for item in page.items
            if item.drops_from is None
            or item.drops_from <= (seen if item.number > self._last_then else self._began_after)
        ]
