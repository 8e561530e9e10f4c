"""A job's streams: what is stored, and what a reader is given.

Only the holder of a job's claim writes to its streams, so it numbers the items itself.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple

from msgspec import Struct
from typing_extensions import TypeVar

from queue_runtime.errors import InvalidInput, StaleCursor
from queue_runtime.values import SECOND, refuse

T = TypeVar("T", default=Any, covariant=True)

DEFAULT_STREAM = "default"
DEFAULT_MAX_BYTES = 64 * 1024 * 1024
MAX_STREAMS = 1000
ROW_BYTES = 50
"""What an item counts for besides its value, so that tiny ones are bounded too."""
SHORTEST_KEEP = 60 * SECOND
"""In place of `keep=0`, so that a job's readers get its last items."""


@dataclass(frozen=True, slots=True)
class StreamItem(Generic[T]):
    """`cursor` is what to resume after. `step` names the step that emitted it.

    Outside steps it is None until the handler's first call, and then a label such as "(part 7)".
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
    """One row of the streams table: where a stream begins and ends."""

    job_id: int
    name: str
    last: int = 0
    pruned: int = 0
    """The items up to this number have been deleted."""
    size: int = 0
    """At least that of its items, since deleting some does not lower it."""


def cursor_of(job_id: int, number: int) -> str:
    return f"{job_id}-{number}"


def item_of(item: Item, decode: Callable[[str], Any]) -> StreamItem[Any]:
    cursor = cursor_of(item.job_id, item.number)
    try:
        value = None if item.value is None else decode(item.value)
    except InvalidInput as error:
        raise InvalidInput(f"item {cursor!r} of stream {item.stream!r}: {error}") from None
    return StreamItem(value, cursor, item.step, reset=item.value is None)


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
