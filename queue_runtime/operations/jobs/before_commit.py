"""The end of every transaction: the effects of what it has changed.

The lock order is jobs, then groups' gates, then limits' gates, each sorted. A transaction that
holds a gate never waits for a job: it skips the job, and leaves a wake-up for soon after.
"""

from typing import TypeVar

from queue_runtime.driver import Statement
from queue_runtime.model.row import DEAD, Row, State
from queue_runtime.operations import gates
from queue_runtime.operations.jobs import by_key, end_hooks, logs, wake_ups
from queue_runtime.operations.jobs.wake_ups import REASONS, effects_of
from queue_runtime.operations.wait_reason import Locks
from queue_runtime.operations.workflows import streams, undo
from queue_runtime.storage.effects import Effects, Topic, ends
from queue_runtime.storage.operation import Ask, Operation, Queued, together, transaction

T = TypeVar("T")

_RECONCILERS = (by_key.Keys(), *REASONS)
"""`Keys` enqueues, so it cannot be among the reasons, which an enqueue needs."""

_MAX_ROUNDS = 100
"""One end can lead to another. Past this many, the chain goes on in later transactions."""
_MAX_SHARED_ROUNDS = 4
"""The same, in a commit that other jobs wait for."""


def with_effects(operation: Operation[T], reconcile: bool) -> Operation[tuple[T, list[Row]]]:
    """The operation's result, and every job that it or its effects discarded.

    Without `reconcile` no gate or parent is locked, and wake-ups are left for a worker. That is
    for enqueues, and for the application's transactions, which may stay open for long.
    """
    before_commit = BeforeCommit(reconcile)
    result = yield from before_commit.collecting(operation)
    yield from before_commit.finish()
    return result, before_commit.discarded


class BeforeCommit:
    """Every change to a job passes through here, and so does every discard."""

    def __init__(self, reconcile: bool) -> None:
        self._reconciles_everything = reconcile
        self.effects = Effects()
        self.discarded: list[Row] = []

    def collecting(self, operation: Operation[T]) -> Operation[T]:
        """Run an operation, keeping its effects."""
        reply = None
        try:
            while True:
                step = operation.send(reply)
                if isinstance(step, Effects):
                    self.effects.absorb(step)
                    reply = None
                    continue
                if step is Ask.COMMIT:
                    yield from self._follow_changes()
                    yield from self.finish()
                reply = yield step
        except StopIteration as done:
            result: T = done.value
        yield from self._follow_changes()
        return result

    def finish(self) -> Operation[None]:
        """Reconcile, store the gates and the wake-ups that are left, and announce."""
        current = yield from transaction()
        if current.freed is not None and not current.has_more_stages:
            self.effects.add(current.take_freed())
        if self.effects.wake_ups:
            everything = self._reconciles_everything
            repeatable = (Locks.OWN, Locks.JOBS) if everything else (Locks.OWN,)
            for _ in range(_MAX_SHARED_ROUNDS if current.is_shared else _MAX_ROUNDS):
                if not (yield from self._reconcile(*repeatable)):
                    break
            if everything:
                yield from self._reconcile(Locks.GATES)
        if current.gates and not current.has_more_stages:
            yield from gates.store()
        if self.effects.wake_ups:
            yield from wake_ups.leave(self.effects.take())
            self.effects.topics.add(Topic.WAKE_UP)
        if topics := self.effects.take_topics():
            yield Queued(Statement("", announce=topics))

    def _follow_changes(self) -> Operation[None]:
        if deleted := self.effects.take_deleted():
            yield from logs.forget(deleted)
            yield from streams.forget(deleted)
            for reason in REASONS:
                yield from self.collecting(reason.forget(deleted))
        if changes := self.effects.take_changes():
            self.effects.absorb(effects_of(changes))
            deaths = [(old, new) for old, new in changes if new.state in DEAD and ends(old, new)]
            if dead := [new for _, new in deaths]:
                self.discarded += [job for job in dead if job.state == State.DISCARDED]
                yield from self.collecting(
                    together(undo.begin(deaths), end_hooks.enqueue_for(dead))
                )

    def _reconcile(self, *allowed: Locks) -> Operation[bool]:
        any_due = False
        for reason in _RECONCILERS:
            may = reason.subject and reason.locks in allowed
            if may and (due := self.effects.take(reason.subject)):
                yield from self.collecting(reason.reconcile(due))
                any_due = True
        return any_due
