"""The queue in Django's tests, where connections of its own would see too little or too much.

Only the test's connection can see the test's uncommitted rows, so the harness shares it between
the queue and the handlers. They use it one at a time, since a savepoint that one of them rolls back
would undo whatever another had written meanwhile.
"""

import asyncio
import contextlib
import copy
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NoReturn, TypeVar

from django.db import Error, connections

from queue_runtime.django.database.addresses import IN_MEMORY
from queue_runtime.django.database.orm import lent
from queue_runtime.driver import (
    Access,
    Adopted,
    Database,
    Driver,
    Placeholder,
    Queries,
    Rows,
    SyncTransaction,
    drive,
)
from queue_runtime.errors import ConfigurationError, DatabaseError
from queue_runtime.sync.calls import this_thread

T = TypeVar("T")

_STORES_STEP = re.compile(r"INSERT INTO \S*queue_runtime_steps")


class SharedConnection:
    """Make it on the test's thread. Handlers get the test's other databases too."""

    def __init__(self, alias: str) -> None:
        self._wrappers = {wrapper.alias: wrapper for wrapper in connections.all()}
        self.wrapper: Any = self._wrappers[alias]
        self.wrapper.cursor().close()  # this fails if the test may not use the database
        self.listeners: list[Callable[[], object]] = []
        """Each is called when a handler gives the connection back, since it may have enqueued."""
        self._given_up = threading.Condition()
        self._taken = False
        self._reserved_for: object = None
        self._depth = 0
        self._marks: list[_Mark] = []
        self._exposed: list[_Exposed] = []
        for wrapper in self._wrappers.values():
            wrapper.inc_thread_sharing()

    def close(self) -> None:
        for wrapper in self._wrappers.values():
            wrapper.dec_thread_sharing()

    def run(self, queries: Queries[T], access: Access) -> T:
        """One of the queue's own operations. Django neither counts nor logs its statements."""
        self._take(None)
        try:
            self.wrapper.ensure_connection()
            block = contextlib.nullcontext() if access is Access.READ else self._atomic()
            with self.wrapper.wrap_database_errors, block:
                if access is Access.READ or self._reserved_for is None:
                    return drive(queries, self._execute)
                return self._run_exposed(queries)
        except Error as error:
            raise DatabaseError(f"the test's database: {error}") from error
        finally:
            self._give_up()

    def _run_exposed(self, queries: Queries[T]) -> T:
        """A handler's `atomic()` is open. In a worker, its rollback would undo no stored step."""
        exposed = _Exposed()

        def execute(sql: str, args: Sequence[Any]) -> Rows:
            exposed.append((sql, args))
            return self._execute(sql, args)

        result = drive(queries, execute)
        if self.wrapper.in_atomic_block and any(_STORES_STEP.search(sql) for sql, _ in exposed):
            self.wrapper.on_commit(exposed)
            self._exposed.append(exposed)
        return result

    def _store_steps_again(self) -> None:
        exposed, self._exposed = self._exposed, []
        for statements in exposed:
            for sql, args in () if statements.has_committed else statements:
                self._execute(sql, args)

    def _execute(self, sql: str, args: Sequence[Any] = ()) -> Rows:
        with contextlib.closing(self.wrapper.create_cursor()) as cursor:
            cursor.execute(sql, args)
            return cursor.fetchall() if cursor.description else []

    @contextlib.contextmanager
    def _atomic(self) -> Iterator[None]:
        alone = self.wrapper.autocommit and not self.wrapper.in_atomic_block
        self._execute("BEGIN" if alone else "SAVEPOINT queue_runtime")
        try:
            yield
        except BaseException:
            self._execute("ROLLBACK" if alone else "ROLLBACK TO queue_runtime")
            raise
        finally:
            if not alone:
                self._execute("RELEASE queue_runtime")
        if alone:
            self._execute("COMMIT")

    @contextlib.contextmanager
    def lent_to(self, job: object) -> Iterator[None]:
        """This thread has the connection, except while it waits for the queue."""
        with lent(self._wrappers):
            self._begin(job)
            this_thread.while_waiting = partial(self._paused, job)
            try:
                yield
            finally:
                del this_thread.while_waiting
                self._end()

    @contextlib.contextmanager
    def _paused(self, job: object) -> Iterator[None]:
        if self._open_blocks() == self._depth:
            self._end()
            try:
                yield
            finally:
                self._begin(job)
        else:
            # The handler is inside its own atomic(), which no other job may enter.
            before = self._reserved_for, self._depth, self._marks
            self._reserved_for = job
            self._give_up()
            try:
                yield
            finally:
                self._take(job)
                self._reserved_for, self._depth, self._marks = before

    def _open_blocks(self) -> int:
        return sum(len(wrapper.atomic_blocks) for wrapper in self._wrappers.values())

    def _begin(self, job: object) -> None:
        self._take(job)
        try:
            self._depth = self._open_blocks()
            self._marks = [_Mark(w) for w in self._wrappers.values() if w.in_atomic_block]
        except BaseException:
            self._give_up()
            raise

    def _end(self) -> None:
        try:
            for mark in self._marks:
                mark.run_commit_hooks()
        finally:
            try:
                for mark in self._marks:
                    mark.leave_usable()
                self._store_steps_again()
            finally:
                self._give_up()
            for listener in list(self.listeners):
                listener()

    def _take(self, job: object) -> None:
        """`job` is None for the queue."""
        with self._given_up:
            self._given_up.wait_for(
                lambda: not self._taken and (job is None or self._reserved_for in (None, job))
            )
            self._taken = True

    def _give_up(self) -> None:
        with self._given_up:
            self._taken = False
            self._given_up.notify_all()


class _Exposed(list[tuple[str, Sequence[Any]]]):
    """Statements that a rollback may undo. Django calls this if it does not."""

    has_committed = False

    def __call__(self) -> None:
        self.has_committed = True


class _Mark:
    """Where the test's transaction was when a handler borrowed the connection."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper = wrapper
        self._savepoint = wrapper.savepoint()
        self._hooks_of_test = len(wrapper.run_on_commit)

    def run_commit_hooks(self) -> None:
        """In a worker the handler's work would have committed by now."""
        wrapper = self._wrapper
        while len(wrapper.run_on_commit) > self._hooks_of_test and not wrapper.needs_rollback:
            _, hook, robust = wrapper.run_on_commit.pop(self._hooks_of_test)
            with contextlib.suppress(Exception) if robust else contextlib.nullcontext():
                hook()

    def leave_usable(self) -> None:
        """A failed query breaks the test's transaction, where the outcome has yet to go."""
        wrapper = self._wrapper
        del wrapper.run_on_commit[self._hooks_of_test :]
        try:
            wrapper.savepoint_commit(self._savepoint)
        except Error:
            wrapper.needs_rollback = False
            wrapper.savepoint_rollback(self._savepoint)


def transaction_of(connection: Any) -> SyncTransaction:
    """Django's connection, which is known to lead to the queue's database."""

    def execute(sql: str, args: Sequence[Any]) -> Rows:
        with connection.cursor() as cursor:
            cursor.execute(sql, args)
            return cursor.fetchall() if cursor.description else []

    alone = connection.get_autocommit() and not connection.in_atomic_block
    return SyncTransaction(execute, Placeholder.FORMAT, alone, connection.connection)


class BorrowingDriver(Driver):
    """It works only through Django's connection. `reason` says why it opens none of its own."""

    def __init__(self, real: Driver, alias: str, reason: str = "") -> None:
        super().__init__(real.url, schema=real.schema)
        self.dialect = real.dialect
        self._real, self._alias, self._reason = real, alias, reason

    async def open(self, *, size: int, timeout: float | None, create: bool) -> Database:
        raise ConfigurationError(f"this call needs a connection of its own, but {self._reason}")

    async def listen(self, deliver: Callable[[str | None], None]) -> NoReturn:
        raise NotImplementedError("it is never open")

    def adopt(self, tx: object) -> Adopted:
        if self.url == IN_MEMORY and getattr(tx, "alias", None) == self._alias:
            return transaction_of(tx)  # the real driver tells databases apart by their files
        return self._real.adopt(tx)


class SharingDriver(BorrowingDriver):
    """Each connection that it opens is the test's."""

    def __init__(self, real: Driver, shared: SharedConnection) -> None:
        super().__init__(real, shared.wrapper.alias)
        self._shared = shared
        self.dialect = copy.copy(real.dialect)
        vars(self.dialect)["placeholder"] = Placeholder.FORMAT

    async def open(self, *, size: int, timeout: float | None, create: bool) -> Database:
        return _SharedDatabase(self._shared)

    async def listen(self, deliver: Callable[[str | None], None]) -> NoReturn:
        """Nothing commits in a test, so the database itself announces nothing."""
        listener = partial(asyncio.get_running_loop().call_soon_threadsafe, deliver, None)
        self._shared.listeners.append(listener)
        try:
            deliver(None)
            while True:
                await asyncio.Event().wait()
        finally:
            self._shared.listeners.remove(listener)


class _SharedDatabase(Database):
    def __init__(self, shared: SharedConnection) -> None:
        self._shared = shared
        self._thread = ThreadPoolExecutor(1, "queue-runtime-test")

    async def run(self, queries: Queries[T], access: Access) -> T:
        return await asyncio.wrap_future(self._thread.submit(self._shared.run, queries, access))

    async def close(self) -> None:
        """It waits for what is under way, which must not reach into the next test."""
        ended = self._thread.submit(lambda: None)
        self._thread.shutdown(wait=False)
        await asyncio.wrap_future(ended)
