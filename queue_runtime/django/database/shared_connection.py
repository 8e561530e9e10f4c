"""A test's connection, which the harness shares between the queue and the handlers.

Only that connection can see the test's uncommitted rows. Its users take turns, since a savepoint
that one of them rolls back would undo whatever another had written meanwhile.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from django.db import Error, connections

from queue_runtime.client.blocking import this_thread
from queue_runtime.django.database.lending import lent
from queue_runtime.driver import Access, Queries, Rows, drive
from queue_runtime.errors import DatabaseError

T = TypeVar("T")


class SharedConnection:
    """Make it on the test's thread. Handlers get the test's other databases too."""

    def __init__(self, alias: str) -> None:
        self._wrappers = {wrapper.alias: wrapper for wrapper in connections.all()}
        self.wrapper: Any = self._wrappers[alias]
        self.wrapper.cursor().close()  # this fails if the test may not use the database
        self.listeners: list[Callable[[], object]] = []
        """Each is called when a handler's turn ends, since it may have enqueued something."""
        self._turns = threading.Condition()
        self._taken = False
        self._reserved_for: object = None
        self._depth = 0
        self._marks: list[_Mark] = []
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
                return drive(queries, self._execute)
        except Error as error:
            raise DatabaseError(f"the test's database: {error}") from error
        finally:
            self._give_up()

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
    def turn(self, job: object) -> Iterator[None]:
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
            finally:
                self._give_up()
            for listener in list(self.listeners):
                listener()

    def _take(self, job: object) -> None:
        """`job` is None for the queue."""
        with self._turns:
            self._turns.wait_for(
                lambda: not self._taken and (job is None or self._reserved_for in (None, job))
            )
            self._taken = True

    def _give_up(self) -> None:
        with self._turns:
            self._taken = False
            self._turns.notify_all()


class _Mark:
    """Where a handler's turn began, inside the test's transaction."""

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
