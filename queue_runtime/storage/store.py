"""Running operations: on connections of our own, or in the application's transaction."""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeAlias, TypeVar

import anyio

from queue_runtime.driver import (
    Access,
    AsyncTransaction,
    Database,
    Driver,
    Pipeline,
    Pipelines,
    PipeliningDatabase,
    Placeholder,
    Queries,
    Query,
    Rows,
    Statement,
    SyncTransaction,
    drive_async,
)
from queue_runtime.errors import Contended, InvalidInput, QueueError
from queue_runtime.model.row import Row
from queue_runtime.storage.notifier import Notifier, message_of
from queue_runtime.storage.operation import (
    Ask,
    Operation,
    Queued,
    Transaction,
    Work,
    execute,
    one_by_one,
    query,
    transaction,
    without_committing,
)

T = TypeVar("T")


class WithEffects(Protocol):
    """Adds an operation's effects to it, and gives its result with the jobs that it discarded."""

    def __call__(
        self, operation: Operation[T], reconcile: bool
    ) -> Operation[tuple[T, list[Row]]]: ...


OnDiscards: TypeAlias = Callable[[list[Row]], Awaitable[None]]

_TRIES = 6

rolls_back: ContextVar[bool] = ContextVar("queue_runtime_rolls_back", default=False)
"""In a dry run, each write is made, gives its result, and is rolled back."""


class _RolledBack(QueueError):
    """Its argument is the operation's result."""


def _rolled_back(operation: Operation[T]) -> Operation[T]:
    result = yield from without_committing(operation)
    raise _RolledBack(result)


class _WrongGuess(QueueError):
    """A statement did not give the rows that its operation went on with."""


@dataclass(frozen=True)
class BoundDriver:
    """A database as a runtime uses it. A `clock` replaces the database's own, in tests."""

    driver: Driver
    with_effects: WithEffects
    notify: bool
    clock: Callable[[], int] | None = None

    @property
    def has_one_writer(self) -> bool:
        """Whether a transaction that has written, even the caller's, keeps all others waiting."""
        return not self.driver.dialect.locks_rows

    def queries(
        self,
        operation: Operation[T],
        announced: set[str],
        sender: str = "",
        placeholder: Placeholder | None = None,
    ) -> Queries[T]:
        """The operation in the driver's dialect. What it announces is added to `announced`."""
        transaction = Transaction(self.driver.dialect, has_real_clock=not self.clock)
        reply: Any = None
        while True:
            try:
                step = operation.send(reply)
            except StopIteration as done:
                return done.value  # type: ignore[no-any-return]
            if not isinstance(step, Statement | Queued):
                reply = transaction if step is Ask.TRANSACTION else None
                continue
            statement = step.statement if isinstance(step, Queued) else step
            query, notice = self._rendered(statement, sender, placeholder)
            reply = (yield query) if query else []
            if reply or not query:
                announced.update(statement.announce)
                if notice:
                    yield notice
            if isinstance(step, Queued):
                step.rows = reply

    def pipelines(
        self,
        operation: Operation[T],
        announced: set[str],
        sender: str = "",
        *,
        setting: str | None = None,
        may_guess: bool = False,
    ) -> Pipelines[T]:
        """The same, with a round trip only where it waits. Each transaction has the `setting`."""
        transaction = Transaction(
            self.driver.dialect, pipelines=True, may_guess=may_guess, has_real_clock=not self.clock
        )
        opening = [Query(setting)] if setting else []
        queries, answers = list(opening), dict[int, Queued]()
        reply: Any = None
        has_begun = is_done = False
        while not is_done:
            try:
                step = operation.send(reply)
            except StopIteration as done:
                result: T = done.value
                step, is_done = Ask.COMMIT, True
            reply = transaction if step is Ask.TRANSACTION else None
            queued = Queued(step) if isinstance(step, Statement) else step
            if isinstance(queued, Queued):
                query, notice = self._rendered(queued.statement, sender, None)
                if query:
                    answers[len(queries)] = queued
                else:
                    announced.update(queued.statement.announce)
                queries += filter(None, (query, notice))
            if not (isinstance(step, Statement) or step is Ask.SEND or step is Ask.COMMIT):
                continue
            commits = step is Ask.COMMIT
            if len(queries) > (0 if has_begun else len(opening)):
                has_begun = not commits or any(q.guess is not None for q in answers.values())
                _answer(answers, (yield Pipeline(queries, commits=not has_begun)), announced)
                queries, answers = [] if has_begun else list(opening), {}
            if commits and has_begun:
                yield Pipeline([], commits=True)
                queries, has_begun = list(opening), False
            transaction.may_guess &= not commits  # what has committed cannot be run again
            if isinstance(queued, Queued):
                reply = queued.rows
        return result

    def _rendered(
        self, statement: Statement, sender: str, placeholder: Placeholder | None
    ) -> tuple[Query | None, Query | None]:
        """The statement if this database needs it, and its announcement if that is apart."""
        dialect, (sql, params, topics, only_locks) = self.driver.dialect, statement
        if self.clock:
            params = {**params, "now": self.clock()}
        notice = {"message": message_of(sender, topics)} if topics and self.notify else None
        if notice and sql and (both := dialect.announcing(sql)):
            sql, params, notice = both, {**params, **notice}, None
        is_needed = sql and (dialect.locks_rows or not only_locks)
        return (
            dialect.render(sql, params, placeholder) if is_needed else None,
            dialect.render(dialect.announce, notice, placeholder) if notice else None,
        )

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
        if rolls_back.get():
            return await self._try_in(tx, operation)
        wrap = tx.autocommit and (access is not Access.ONE_WRITE or self.has_one_writer)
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

    async def _try_in(self, tx: AsyncTransaction, operation: Operation[T]) -> T:
        await tx.execute("BEGIN" if tx.autocommit else "SAVEPOINT dry_run", ())
        try:
            return (await self.run_in(tx, self.with_effects(operation, False)))[0]
        finally:
            for sql in (
                ["ROLLBACK"] if tx.autocommit else ["ROLLBACK TO dry_run", "RELEASE dry_run"]
            ):
                await tx.execute(sql, ())


def _answer(queued: dict[int, Queued], results: Sequence[Rows], announced: set[str]) -> None:
    for index, one in queued.items():
        one.rows = results[index]
        if one.rows:
            announced.update(one.statement.announce)
        if one.guess is not None and set(one.guess) != set(map(tuple, one.rows)):
            raise _WrongGuess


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

    @property
    def pipelines(self) -> bool:
        """Whether the database is a server, whose round trips are worth saving."""
        return isinstance(self.database, PipeliningDatabase)

    async def read(self, operation: Operation[T]) -> T:
        if isinstance(self.database, PipeliningDatabase):
            pipelines = self.bound.pipelines(operation, set())
            return await self.database.run_pipelines(pipelines, Access.READ)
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
            return await self._write(work, access, False, self.bound.driver.dialect.impatient)
        for failures in range(1, _TRIES):
            with contextlib.suppress(Contended):
                return await self._write(work, access, reconcile)
            await asyncio.sleep(random.uniform(0, 0.01 * failures))
        return await self._write(work, access, reconcile)

    async def write_together(
        self,
        stages: Sequence[Sequence[Work[Any]]],
        access: Access,
        *,
        reconcile: bool = True,
        keep_freed: bool = False,
    ) -> list[Any]:
        """One commit, and each work's result. A stage's effects come before the next stage.

        It raises `Contended` rather than wait long for a lock. See also `Transaction.freed`.
        """
        brief = self.bound.driver.dialect.brief_waits if access is Access.TRANSACTION else None
        work = partial(self._in_stages, stages, reconcile, keep_freed)
        return await self._commit(work, access, brief)

    def _in_stages(
        self, stages: Sequence[Sequence[Work[Any]]], reconcile: bool, keep_freed: bool
    ) -> Operation[tuple[list[Any], list[Row]]]:
        shared = yield from transaction()
        shared.is_shared, shared.freed = True, [] if keep_freed else None
        results, discarded = [], []
        for number, stage in enumerate(stages, 1):
            operation = one_by_one([work() for work in stage])
            shared.has_more_stages = number < len(stages)
            if shared.has_more_stages:
                operation = without_committing(operation)
            done, dead = yield from self.bound.with_effects(operation, reconcile)
            results += done
            discarded += dead
        return results, discarded

    async def _write(
        self, work: Work[T], access: Access, reconcile: bool, setting: str | None = None
    ) -> T:
        return await self._commit(
            lambda: self.bound.with_effects(work(), reconcile), access, setting
        )

    async def _commit(
        self, work: Work[tuple[T, list[Row]]], access: Access, setting: str | None
    ) -> T:
        if access is not Access.READ and rolls_back.get():
            try:
                await self._run(lambda: _rolled_back(work()), Access.TRANSACTION, setting)
            except _RolledBack as done:
                result: T = done.args[0][0]
                return result
        return await self._run(work, access, setting)

    async def _run(self, work: Work[tuple[T, list[Row]]], access: Access, setting: str | None) -> T:
        bound, database, sender = self.bound, self.database, self.notifier.id
        announced: set[str] = set()
        if isinstance(database, PipeliningDatabase):
            run = partial(bound.pipelines, announced=announced, sender=sender, setting=setting)
            try:
                guessing = run(work(), may_guess=access is Access.TRANSACTION)
                result, discarded = await database.run_pipelines(guessing, access)
            except _WrongGuess:
                announced.clear()
                result, discarded = await database.run_pipelines(run(work()), access)
        else:
            queries = bound.queries(
                _after(setting, work()) if setting else work(), announced, sender
            )
            result, discarded = await database.run(queries, access)
        self.notifier.publish(announced)
        if discarded and self.on_discards:
            await self.on_discards(discarded)
        return result


def _after(setting: str, operation: Operation[T]) -> Operation[T]:
    yield from execute(setting)
    return (yield from operation)
