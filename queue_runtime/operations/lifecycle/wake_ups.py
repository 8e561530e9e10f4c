"""Paying what a transaction owes before it commits: looks, or nudges that ask a worker to look.

The lock order is jobs, then groups' gates, then limits' gates, each sorted. A transaction that
holds a gate never waits for a job: it skips the job, and looks again soon.
"""

from collections.abc import Callable
from typing import TypeVar

from msgspec.structs import astuple

from queue_runtime.driver import Batch, Statement
from queue_runtime.operations.admin import limits
from queue_runtime.operations.waits import groups, throttle, trees
from queue_runtime.storage.effects import Aftermath, Nudge, Subject, Topic
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query

T = TypeVar("T")

_LOOKS: dict[Subject, Callable[[list[Nudge]], Operation[None]]] = {
    Subject.PARENT: trees.wake_parents,
    Subject.GROUP: groups.look,
    Subject.LIMIT: throttle.look,
}
_COLUMNS = (
    ("subject", str),
    ("target", str),
    ("queue", str),
    ("kind", str),
    ("freed", int),
    ("tokens", float),
    ("reset", int),
    ("delay", int),
)


def concluded(operation: Operation[T], *, look: bool) -> Operation[T]:
    """The operation and its aftermath. Without `look` no gate or parent is locked.

    That is for enqueues, and for the application's transactions, which may stay open for long.
    """
    owed = Aftermath()
    result = yield from _collecting(operation, owed)
    if owed.nudges:
        while nudges := owed.take(Subject.ORPHANS):
            yield from _collecting(trees.cancel_orphans(nudges), owed)
        for subject, look_at in _LOOKS.items():
            if look and (nudges := owed.take(subject)):
                yield from _collecting(look_at(nudges), owed)
        if nudges := owed.take():
            yield from _leave(nudges)
            owed.topics.add(Topic.NUDGE)
    if owed.topics:
        yield Statement("", announce=owed.topics)
    return result


def _collecting(operation: Operation[T], owed: Aftermath) -> Operation[T]:
    reply = None
    try:
        while True:
            step = operation.send(reply)
            if isinstance(step, Aftermath):
                owed.absorb(step)
                reply = None
            else:
                reply = yield step
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


def _leave(nudges: list[Nudge]) -> Operation[None]:
    yield from query(
        """
        INSERT INTO {nudges} (due_at, subject, target, queue, kind, freed, tokens, reset)
        SELECT {now} + delay, subject, target, queue, kind, freed, tokens, reset FROM :nudges AS n
        """,
        nudges=Batch.of_rows(_COLUMNS, [astuple(nudge) for nudge in nudges]),
    )


def next_due() -> Operation[int | None]:
    """How long until a nudge is due."""
    ((wait,),) = yield from query("SELECT min(due_at) - {now} FROM {nudges}")
    return wait  # type: ignore[no-any-return]


def consume() -> Operation[int]:
    """Take some of the nudges that are due, and so owe their looks."""
    found = yield from query(
        f"""
        DELETE FROM {{nudges}} WHERE id IN {{
            SELECT id FROM {{nudges}} WHERE due_at <= {{now}}
            ORDER BY due_at, id LIMIT {BATCH_SIZE} {{skip_locked}}
        }} RETURNING id, subject, target, queue, kind, freed, tokens, reset
        """
    )
    due = [Nudge(*values[1:]) for values in sorted(map(tuple, found))]
    whole_limits = {n for n in due if n.subject == Subject.LIMIT and "\n" not in n.target}
    yield Aftermath(*(nudge for nudge in due if nudge not in whole_limits))
    for nudge in whole_limits:
        yield from limits.look_again(nudge.target)
    return len(found)
