"""Walking trees of jobs, waking parents and cancelling orphans."""

from collections.abc import Collection
from itertools import starmap
from typing import NamedTuple

from queue_runtime.model import transitions
from queue_runtime.model.row import DEAD, FINAL, Row, Wait
from queue_runtime.storage import rows
from queue_runtime.storage.effects import SOON, Aftermath, Nudge, Subject
from queue_runtime.storage.operation import Operation, chunks, query


class Descendant(NamedTuple):
    id: int
    parent_id: int
    state: str
    is_parent: int | None


def descendants(ids: Collection[int]) -> Operation[list[Descendant]]:
    """Level by level, so each comes after its parent. Nothing is locked."""
    found: dict[int, Descendant] = {}
    parents = list(ids)
    while parents:
        level = yield from query(
            "SELECT id, parent_id, state, is_parent FROM {jobs} WHERE parent_id IN :ids",
            ids=parents,
        )
        fresh = [child for child in starmap(Descendant, level) if child.id not in found]
        found |= {child.id: child for child in fresh}
        parents = [child.id for child in fresh if child.is_parent]
    return list(found.values())


def ancestors(row: Row) -> Operation[list[Row]]:
    """From the job's parent up to its root, without their arguments."""
    found = [row]
    while found[-1].parent_id and (
        above := (yield from rows.fetch([found[-1].parent_id], args=False))
    ):
        found += above
    return found[1:]


def child_ids(id: int) -> Operation[dict[str | None, list[int]]]:
    """In the order given, by the name of their gather. Those given at enqueue are under None."""
    found = yield from query("SELECT id, round FROM {jobs} WHERE parent_id = :id", id=id)
    rounds: dict[str | None, list[int]] = {}
    for child, round in sorted(map(tuple, found)):
        rounds.setdefault(round, []).append(child)
    return rounds


def wake_parents(nudges: list[Nudge]) -> Operation[None]:
    """Siblings that finish at once take turns on their parent's lock, so the last one sees all."""
    now, parents, busy = yield from rows.lock({int(nudge.target) for nudge in nudges})
    yield Aftermath(*(Nudge(Subject.PARENT, str(id), delay=SOON) for id in busy))
    if waiting := [id for id, parent in parents.items() if parent.waits == Wait.CHILDREN]:
        # From the back: the front of the index is full of children that have just finished.
        done = yield from query(
            """
            SELECT id FROM {jobs} AS parent WHERE id IN :ids AND (
                SELECT id FROM {jobs} WHERE parent_id = parent.id AND finalized_at IS NULL
                ORDER BY finalized_at DESC, id DESC LIMIT 1
            ) IS NULL
            """,
            ids=waiting,
        )
        yield from rows.save(
            (parents[id], transitions.unblocked(parents[id], now)) for (id,) in done
        )


def cancel_orphans(nudges: list[Nudge]) -> Operation[None]:
    """Cancel the unfinished descendants of jobs that are dead or asked to be."""
    parents = yield from rows.fetch({int(nudge.target) for nudge in nudges}, args=False)
    doomed = [parent.id for parent in parents if parent.state in DEAD or parent.cancel_requested]
    orphans = [child.id for child in (yield from descendants(doomed)) if child.state not in FINAL]
    for some in chunks(orphans):
        now, locked, busy = yield from rows.lock(some)
        yield from rows.save((row, transitions.cancelled(row, now)) for row in locked.values())
        if busy:
            yield Aftermath(*(Nudge(Subject.ORPHANS, str(id), delay=SOON) for id in doomed))


def detach_children(parents: list[int]) -> Operation[None]:
    """They go on as roots, each with its own retention."""
    if parents:
        yield from query(
            """
            UPDATE {jobs} SET parent_id = NULL, round = NULL,
                expires_at = finalized_at + CASE state WHEN 'discarded' THEN 0 ELSE keep END
            WHERE parent_id IN :parents
            """,
            parents=parents,
        )


def remove_descendants(root: Row, *, unless: Collection[str]) -> Operation[bool]:
    """Delete all that is below a locked job, or nothing if any is locked or in those states."""
    ids = [child.id for child in (yield from descendants([root.id]))]
    locked = yield from query("SELECT state FROM {jobs} WHERE id IN :ids {skip_locked}", ids=ids)
    if len(locked) < len(ids) or any(state in unless for (state,) in locked):
        return False
    if len((yield from descendants([root.id]))) > len(ids):  # one gathered before we locked it
        return False
    unfinished = yield from query(
        f"SELECT {rows.WITHOUT_ARGS} FROM {{jobs}} WHERE id IN :ids AND finalized_at IS NULL",
        ids=ids,
    )
    yield rows.owed((row, None) for row in starmap(Row, unfinished))
    yield from rows.remove(ids)
    return True
