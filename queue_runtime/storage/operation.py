"""What an operation is."""

from collections.abc import Callable, Generator, Iterator, Sequence
from enum import Enum
from typing import Any, Protocol, TypeAlias, TypeVar

from queue_runtime.driver import Dialect, Rows, Statement
from queue_runtime.storage.effects import Effects

T = TypeVar("T")

BATCH_SIZE = 500
"""Rows per transaction in work that can be split, which keeps locks short."""


class Ask(Enum):
    DIALECT = "the dialect"


Operation: TypeAlias = Generator[Statement | Effects | Ask, Any, T]
"""Yields statements, and is sent their rows. `Effects` are dealt with before the commit."""

Work: TypeAlias = Callable[[], Operation[T]]
"""Makes the operation, anew for each try."""


class Reader(Protocol):
    """Whatever runs operations that change nothing."""

    async def read(self, operation: Operation[T]) -> T: ...


def nothing(result: T) -> Operation[T]:
    """An operation that needs no statement."""
    yield from ()
    return result


def query(sql: str, **params: Any) -> Operation[Rows]:
    rows: Rows = yield Statement(sql, params)
    return rows


def dialect() -> Operation[Dialect]:
    found: Dialect = yield Ask.DIALECT
    return found


def clock() -> Operation[int]:
    ((now,),) = yield Statement("SELECT {now}")
    return int(now)


def contains(column: str, text: str) -> str:
    """SQL for an exact substring test. LIKE ignores case on SQLite, and not on Postgres."""
    return f"replace({column}, {text}, '') <> {column}"


def chunks(items: Sequence[T], size: int = BATCH_SIZE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
