"""Running operations: on connections of our own, or in the application's transaction."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio

from queue_runtime.driver import (
    Access,
    AsyncTransaction,
    Database,
    Driver,
    Placeholder,
    Queries,
    Rows,
    Statement,
    SyncTransaction,
    drive_async,
)
from queue_runtime.errors import Contended, InvalidInput
from queue_runtime.model.row import Row
from queue_runtime.storage.notifier import Notifier, message_of
from queue_runtime.storage.operation import Operation, Work, dialect, query

T = TypeVar("T")


class WithEffects(Protocol):
    """Adds an operation's effects to it, and gives its result with the jobs that it discarded."""

    def __call__(
        self, operation: Operation[T], reconcile: bool
    ) -> Operation[tuple[T, list[Row]]]: ...


OnDiscards: TypeAlias = Callable[[list[Row]], Awaitable[None]]

_TRIES = 6


@dataclass(frozen=True)
class BoundDriver:
    """A database as a runtime uses it. A `clock` replaces the database's own, in tests."""

    driver: Driver
    with_effects: WithEffects
    notify: bool
    clock: Callable[[], int] | None = None

    def queries(
        self,
        operation: Operation[T],
        announced: set[str],
        sender: str = "",
        placeholder: Placeholder | None = None,
    ) -> Queries[T]:
        """The operation in the driver's dialect. What it announces is added to `announced`."""
        dialect = self.driver.dialect
        reply: Any = None
        while True:
            try:
                step = operation.send(reply)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            if not isinstance(step, Statement):
                reply = dialect
                continue
            sql, params, topics, only_locks = step
            if self.clock:
                params = {**params, "now": self.clock()}
            announced.update(topics)
            notice = {"message": message_of(sender, topics)} if topics and self.notify else None
            if notice and sql and (both := dialect.announcing(sql)):
                sql, params, notice = both, {**params, **notice}, None
            reply = []
            if sql and (dialect.locks_rows or not only_locks):
                reply = yield dialect.render(sql, params, placeholder)
            if notice:
                yield dialect.render(dialect.announce, notice, placeholder)

    async def adopt(self, tx: object, *, sync: bool) -> AsyncTransaction:
        """The application's `tx=`. With `sync`, it is one whose calls never suspend."""
        adopted = self.driver.adopt(tx)
        if isinstance(adopted, SyncTransaction):
            blocking = adopted.execute

            async def execute(sql: str, args: Sequence[Any]) -> Rows:
                return blocking(sql, args)

            return AsyncTransaction(execute, adopted.placeholder, adopted.autocommit)
        if sync:
            raise InvalidInput(
                f"tx= is an async {type(tx).__name__}, which synchronous code cannot use;"
                " await the async form of this call"
            )
        return await adopted()

    async def run_in(self, tx: AsyncTransaction, operation: Operation[T]) -> T:
        return await drive_async(self.queries(operation, set(), "", tx.placeholder), tx.execute)

    async def write_in(self, tx: AsyncTransaction, operation: Operation[T], access: Access) -> T:
        """On a connection with no transaction open, the operation is made one of its own."""
        wrap = tx.autocommit and not (access is Access.ONE_WRITE and self.driver.dialect.locks_rows)
        if wrap:
            await tx.execute("BEGIN", ())
        try:
            if join := self.driver.dialect.join_transaction:
                await self.run_in(tx, query(join))
            result, _ = await self.run_in(tx, self.with_effects(operation, False))
        except BaseException:
            if wrap:
                with contextlib.suppress(Exception):
                    await tx.execute("ROLLBACK", ())
            raise
        if wrap:
            await tx.execute("COMMIT", ())
        return result


class Store:
    """Some connections of our own. `on_discards` hears of each discard once it has committed."""

    def __init__(self, bound: BoundDriver, database: Database, notifier: Notifier) -> None:
        self.bound = bound
        self.database = database
        self.notifier = notifier
        self.on_discards: OnDiscards | None = None

    async def another(self, size: int, timeout: float) -> "Store":
        """Separate connections, which nothing that uses these can hold up."""
        database = await self.bound.driver.open(size=size, timeout=timeout, create=False)
        return Store(self.bound, database, self.notifier)

    async def reserved(self, timeout: float) -> "Store":
        """One connection that is there even when the server has no more."""
        database = await self.bound.driver.open_reserved(timeout=timeout)
        return Store(self.bound, database, self.notifier)

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.database.close()

    async def read(self, operation: Operation[T]) -> T:
        return await self.database.run(self.bound.queries(operation, set()), Access.READ)

    async def write(
        self,
        work: Work[T],
        access: Access = Access.TRANSACTION,
        *,
        reconcile: bool = True,
        patient: bool = True,
    ) -> T:
        """A transaction that loses a race is run again.

        Unless `patient`, it raises `Contended` instead, and also rather than wait for a lock.
        """
        if not patient:
            return await self._write(_impatiently(work()), access, False)
        for failures in range(1, _TRIES):
            with contextlib.suppress(Contended):
                return await self._write(work(), access, reconcile)
            await asyncio.sleep(random.uniform(0, 0.01 * failures))
        return await self._write(work(), access, reconcile)

    async def write_together(
        self, stages: Sequence[Sequence[Work[Any]]], access: Access, *, reconcile: bool = True
    ) -> list[Any]:
        """One commit, and each work's result. A stage's effects come before the next stage.

        It raises `Contended` rather than wait long for a lock.
        """
        return await self._commit(self._in_stages(stages, access, reconcile), access)

    def _in_stages(
        self, stages: Sequence[Sequence[Work[Any]]], access: Access, reconcile: bool
    ) -> Operation[tuple[list[Any], list[Row]]]:
        if access is Access.TRANSACTION and (brief := self.bound.driver.dialect.brief_waits):
            yield Statement(brief)
        results, discarded = [], []
        for stage in stages:
            done, dead = yield from self.bound.with_effects(_each(stage), reconcile)
            results += done
            discarded += dead
        return results, discarded

    async def _write(self, operation: Operation[T], access: Access, reconcile: bool) -> T:
        return await self._commit(self.bound.with_effects(operation, reconcile), access)

    async def _commit(self, operation: Operation[tuple[T, list[Row]]], access: Access) -> T:
        announced: set[str] = set()
        queries = self.bound.queries(operation, announced, self.notifier.id)
        result, discarded = await self.database.run(queries, access)
        self.notifier.publish(announced)
        if discarded and self.on_discards:
            await self.on_discards(discarded)
        return result


def _each(works: Sequence[Work[Any]]) -> Operation[list[Any]]:
    results = []
    for work in works:
        results.append((yield from work()))
    return results


def _impatiently(operation: Operation[T]) -> Operation[T]:
    if impatient := (yield from dialect()).impatient:
        yield Statement(impatient)
    return (yield from operation)
