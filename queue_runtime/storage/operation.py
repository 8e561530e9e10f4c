"""What an operation is, and how it saves round trips.

An operation yields a statement, and is sent its rows. A server is a network away, so each such wait
costs a round trip. Statements that are not waited for are queued, and travel with the next one that
is, or with the commit. They still run one by one and in order, so a statement always sees the work
of those before it, and a read that follows a lock sees what the lock's last holder wrote.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Protocol, TypeAlias, TypeVar, overload

from queue_runtime.driver import Dialect, Rows, Statement
from queue_runtime.model.limits import Gate
from queue_runtime.storage.effects import Effects, WakeUp

T = TypeVar("T")
U = TypeVar("U")
V = TypeVar("V")

BATCH_SIZE = 500
"""Rows per transaction in work that can be split, which keeps locks short."""


class Ask(Enum):
    TRANSACTION = "for the transaction"
    SEND = "that the queued statements be run"
    COMMIT = "the same, and the transaction may end with them; what follows is then another"


@dataclass(slots=True)
class Queued:
    """A statement that the operation does not wait for. It has its `rows` after the next wait.

    If they are not those of the `guess`, the transaction is rolled back and run without guesses.
    """

    statement: Statement
    guess: Collection[tuple[Any, ...]] | None = None
    rows: Rows = ()


@dataclass(slots=True)
class Transaction:
    """What the operations of one transaction know of it."""

    dialect: Dialect
    pipelines: bool = False
    """Whether queued statements share a round trip. If not, each is run at once."""
    may_guess: bool = False
    has_real_clock: bool = True
    is_shared: bool = False
    """Whether the work of other jobs waits for this commit."""
    has_more_stages: bool = False
    gates: dict[str, Gate] = field(default_factory=dict)
    """The limits' gates that it has locked. They are written once, before the commit."""
    gates_as_read: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    gates_read_at: int = 0
    freed: list[WakeUp] | None = None
    """If it is a list, the slots that are freed gather here for the claim of the last stage.

    That claim then picks its jobs without waiting for the gates, and locks all of them at once.
    """

    def take_freed(self) -> list[WakeUp]:
        freed, self.freed = self.freed, None
        return freed or []

    @property
    def excludes_others(self) -> bool:
        """Whether, once it has written, no other transaction can write until it ends."""
        return not self.dialect.locks_rows


Operation: TypeAlias = Generator[Statement | Queued | Effects | Ask, Any, T]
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


def execute(sql: str, **params: Any) -> Operation[None]:
    """A statement whose rows are not needed, and which so costs no round trip."""
    yield Queued(Statement(sql, params))


def expecting(guess: Sequence[tuple[Any, ...]], statement: Statement) -> Operation[Rows]:
    """The rows of a statement that nearly always gives `guess`, with no wait for them."""
    if (yield from transaction()).may_guess:
        yield Queued(statement, guess)
        return guess
    rows: Rows = yield statement
    return rows


def in_advance(operation: Operation[T]) -> Operation[T | None]:
    """A read that may turn out needless. It is only made where that can save a round trip."""
    return (yield from operation) if (yield from transaction()).pipelines else None


@overload
def together(a: Operation[T], b: Operation[U], /) -> Operation[tuple[T, U]]: ...
@overload
def together(a: Operation[T], b: Operation[U], c: Operation[V], /) -> Operation[tuple[T, U, V]]: ...
def together(*operations: Operation[Any]) -> Operation[Any]:
    return all_together(operations)


def all_together(operations: Sequence[Operation[T]]) -> Operation[tuple[T, ...]]:
    """Run operations that need nothing from one another, with their waits shared.

    In each round trip their statements are in the order of the operations.
    """
    results: list[Any] = [None] * len(operations)
    ready: dict[int, Queued | None] = dict.fromkeys(range(len(operations)))
    at_commit: dict[int, Queued | None] = {}
    while ready:
        waiting: dict[int, Queued | None] = {}
        for index, answered in ready.items():
            send = operations[index].send
            try:
                step = send(answered.rows if answered else None)
                while not (isinstance(step, Statement) or step is Ask.SEND or step is Ask.COMMIT):
                    step = send((yield step))
            except StopIteration as done:
                results[index] = done.value
                continue
            if isinstance(step, Statement):
                waiting[index] = queued = Queued(step)
                yield queued
            else:
                (waiting if step is Ask.SEND else at_commit)[index] = None
        if waiting:
            yield Ask.SEND
        elif at_commit:
            yield Ask.COMMIT
            waiting, at_commit = at_commit, {}
        ready = waiting
    return tuple(results)


def committing(operation: Operation[T]) -> Operation[T]:
    """The end of a transaction: the commit travels with the operation's statement."""
    return _waiting_by(Ask.COMMIT, operation)


def without_committing(operation: Operation[T]) -> Operation[T]:
    """An operation that would commit, in a transaction that has more to do."""
    return _waiting_by(Ask.SEND, operation)


def _waiting_by(ask: Ask, operation: Operation[T]) -> Operation[T]:
    reply: Any = None
    while True:
        try:
            step = operation.send(reply)
        except StopIteration as done:
            return done.value  # type: ignore[no-any-return]
        if isinstance(step, Statement):
            yield (queued := Queued(step))
            yield ask
            reply = queued.rows
        else:
            reply = yield ask if step is Ask.SEND or step is Ask.COMMIT else step


def one_by_one(operations: Sequence[Operation[T]]) -> Operation[list[T]]:
    """Run operations one after another, in one transaction."""
    results = []
    for operation in operations[:-1]:
        results.append((yield from without_committing(operation)))
    return [*results, (yield from operations[-1])] if operations else []


def transaction() -> Operation[Transaction]:
    found: Transaction = yield Ask.TRANSACTION
    return found


def dialect() -> Operation[Dialect]:
    return (yield from transaction()).dialect


def clock() -> Operation[int]:
    ((now,),) = yield Statement("SELECT {now}")
    return int(now)


def delete_batch(table: str, key: str, where: str) -> Operation[bool]:
    """Delete a batch of the rows that nobody has locked. Gives whether there may be more."""
    some = f"SELECT {key} FROM {table} WHERE {where} LIMIT {BATCH_SIZE} {{skip_locked}}"
    gone = yield from query(f"DELETE FROM {table} WHERE {key} IN {{{some}}} RETURNING 1")
    return len(gone) == BATCH_SIZE


def contains(column: str, text: str) -> str:
    """SQL for an exact substring test. LIKE ignores case on SQLite, and not on Postgres."""
    return f"replace({column}, {text}, '') <> {column}"


def chunks(items: Sequence[T], size: int = BATCH_SIZE) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))
