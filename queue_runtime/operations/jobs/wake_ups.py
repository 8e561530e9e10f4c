"""Every reason to wait, the wake-ups that a change calls for, and those left for a worker.

The table of stored wake-ups is called `nudges`.
"""

from collections.abc import Sequence
from typing import Any

from queue_runtime.driver import Batch
from queue_runtime.model.row import DELAYED, Row, State
from queue_runtime.operations import gates
from queue_runtime.operations.fair_share.turns import FairShare
from queue_runtime.operations.groups import Group
from queue_runtime.operations.limits.reason import Limit
from queue_runtime.operations.unique import Debounce
from queue_runtime.operations.wait_reason import WaitReason
from queue_runtime.operations.workflows.dependencies import Dependencies, Watchers
from queue_runtime.operations.workflows.divergence import Divergence
from queue_runtime.operations.workflows.signals import Signals, Sleep
from queue_runtime.operations.workflows.trees import Children, Orphans
from queue_runtime.operations.workflows.undo import Undoing
from queue_runtime.storage.effects import (
    Change,
    Effects,
    Refill,
    Topic,
    WakeUp,
    ends,
    queue_topic,
)
from queue_runtime.storage.operation import BATCH_SIZE, Operation, execute, query, transaction

REASONS: tuple[WaitReason, ...] = (
    Orphans(),
    Watchers(),
    Dependencies(),
    Children(),
    Undoing(),
    Signals(),
    Sleep(),
    Divergence(),
    Debounce(),
    Group(),
    FairShare(),
    Limit(),
)
"""In lock order: first those that lock jobs, then the gates of groups, fair share and limits."""

BY_NAME = {reason.name: reason for reason in REASONS if reason.name}


def effects_of(changes: Sequence[Change]) -> Effects:
    """The wake-ups and announcements that follow from changes to jobs."""
    effects = Effects(topics={topic for change in changes if (topic := _topic(change))})
    for reason in REASONS:
        effects.add(reason.wakes(changes))
    return effects


def _topic(change: Change) -> str | None:
    before, after = change
    if after.state == State.AVAILABLE:
        return queue_topic(after.queue)
    if after.state in DELAYED or after.wait_until is not None or _nears_deadline(after):
        return Topic.DUE
    if after.state == State.RUNNING:
        return Topic.CONTROL if after.cancel_requested else None
    return Topic.FINISHED if before.state != State.RUNNING and ends(before, after) else None


def _nears_deadline(job: Row) -> bool:
    return job.deadline is not None and job.state == State.PENDING


_STORED = {
    "subject": str,
    "target": str,
    "queue": str,
    "kind": str,
    "freed": int,
    "tokens": float,
    "reset": int,
    "cursor": str,
    "tries": int,
}
_NAMES = ", ".join(_STORED)
_REFILLS = (None, Refill.TOP_UP, Refill.START_ANEW)
"""By their number in `reset`."""


def leave(wake_ups: list[WakeUp]) -> Operation[None]:
    return execute(
        f"""
        INSERT INTO {{nudges}} (due_at, {_NAMES}) SELECT {{now}} + delay, {_NAMES} FROM :left AS n
        """,
        left=Batch.of_rows((("delay", int), *_STORED.items()), list(map(_stored, wake_ups))),
    )


def _stored(w: WakeUp) -> tuple[object, ...]:
    (queue, kind), reset = w.waitlist or (None, None), _REFILLS.index(w.refill)
    return (
        w.delay or 0,
        w.subject,
        w.target,
        queue,
        kind,
        w.freed,
        w.tokens,
        reset,
        w.cursor,
        w.tries,
    )


def _restored(values: Sequence[Any]) -> WakeUp:
    """A producer may also ask for a top-up as the `kind` "fill", with no queue."""
    subject, target, queue, kind, freed, tokens, reset, cursor, tries = values
    waitlist = None if queue is None or kind is None else (queue, kind)
    refill = None
    if subject == gates.SUBJECT and not waitlist:
        refill = _REFILLS[reset or kind == "fill"]
    return WakeUp(subject, target, waitlist, freed, tokens, refill, cursor, tries or 0)


def next_due() -> Operation[int | None]:
    """How long until a wake-up is due."""
    found = yield from query("SELECT due_at - {now} FROM {nudges} ORDER BY due_at LIMIT 1")
    return next((wait for (wait,) in found), None)


IS_TIMER = f"(subject = '{gates.SUBJECT}' AND queue IS NULL)"
"""A limit's own timer. Any other wake-up is only ever put off for a moment, because of a lock."""


def ahead_of_set_clock() -> Operation[list[int]]:
    """The wake-ups that a lock has put off, or that a runtime on the real clock has left."""
    found = yield from query(f"SELECT id FROM {{nudges}} WHERE due_at > {{now}} AND NOT {IS_TIMER}")
    return [id for (id,) in found]


def make_due(ids: list[int]) -> Operation[None]:
    return execute("UPDATE {nudges} SET due_at = {now} WHERE id IN :ids", ids=ids)


def consume() -> Operation[int]:
    """Take some of the wake-ups that are due, for this transaction to reconcile."""
    (yield from transaction()).is_shared = True
    found = yield from query(
        f"""
        DELETE FROM {{nudges}} WHERE id IN {{
            SELECT id FROM {{nudges}} WHERE due_at <= {{now}}
            ORDER BY due_at, id LIMIT {BATCH_SIZE} {{skip_locked}}
        }} RETURNING id, {_NAMES}
        """
    )
    yield Effects(*(_restored(values[1:]) for values in sorted(map(tuple, found))))
    return len(found)
