"""Trees of jobs: walking and deleting them, waiting for children, and cancelling orphans."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import NamedTuple

from msgspec.structs import replace

from queue_runtime.arguments.payloads import json_text, read
from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import DEAD, FINAL, Row, Wait
from queue_runtime.operations.wait_reason import Locks, Repair, WaitReason, waking
from queue_runtime.operations.workflows import signals
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, SOON, Change, Effects, WakeUp, ends
from queue_runtime.storage.operation import Operation, chunks, query

IS_BUSY = "(finalized_at IS NULL OR awaits_undo IS NOT NULL)"
"""A job that is unfinished, or is being undone."""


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


def with_ancestors(ids: set[int], below: list[Descendant]) -> set[int]:
    """`below` is as `descendants` gives it."""
    for child in reversed(below):
        if child.id in ids:
            ids.add(child.parent_id)
    return ids


def dead_below(parents: set[int]) -> Operation[set[int]]:
    """What a retry restores: nothing below a completed child, or one that was given up."""
    dead: set[int] = set()
    below = yield from descendants(parents)
    left = yield from given_up({child.parent_id for child in below})
    for child in below:
        is_needed = child.parent_id in parents or child.parent_id in dead
        if is_needed and child.state in DEAD and child.id not in left:
            dead.add(child.id)
    return dead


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


def given_ids(id: int) -> Operation[list[int]]:
    """Those of a job's children from `with_children`, in the order given, deleted or not."""
    stored = (yield from child_ids(id)).get(None, [])
    # Read second, so that a child which is deleted meanwhile is in one list or in both.
    parents = yield from rows.fetch([id], args=False)
    return sorted({*stored, *(child for parent in parents for child in _deleted_of(parent))})


def _deleted_of(parent: Row) -> list[int]:
    ids: list[int] = read(parent.deleted_children, list[int], [])
    return ids


def note_deleted(jobs: Collection[Row]) -> Operation[None]:
    """Tell their parents. A gather needs no telling, since its record counts its children."""
    deleted: dict[int, list[int]] = {}
    for job in jobs:
        if job.parent_id and job.round is None:
            deleted.setdefault(job.parent_id, []).append(job.id)
    if not deleted:
        return

    def told(parent: Row) -> Row:
        ids = _deleted_of(parent) + deleted[parent.id]
        return replace(parent, deleted_children=json_text(ids))

    _, parents, _ = yield from rows.lock(deleted, wait=True)
    yield from rows.save((parent, told(parent)) for parent in parents.values())


def finished_rounds(id: int) -> Operation[dict[str, list[int]]]:
    """The children, in the order given, of each round that has no unfinished one."""
    found = yield from query(
        "SELECT id, round, finalized_at FROM {jobs} WHERE parent_id = :id AND round IS NOT NULL",
        id=id,
    )
    unfinished = {round for _, round, finalized_at in found if finalized_at is None}
    rounds: dict[str, list[int]] = {}
    for child, round, _ in sorted(map(tuple, found)):
        if round not in unfinished:
            rounds.setdefault(round, []).append(child)
    return rounds


class Tally(NamedTuple):
    """Sums over a job's gathered children up to an id. Retrying or deleting one changes them."""

    through: int = 0
    children: int = 0
    final: int = 0
    tokens: int = 0

    def including(self, more: Sequence[Row]) -> "Tally":
        return Tally(
            max([self.through, *(row.id for row in more)]),
            self.children + len(more),
            self.final + sum(row.is_final for row in more),
            self.tokens + sum(row.token for row in more),
        )


def gathered_since(id: int, known: Tally) -> Operation[tuple[bool, list[int]]]:
    """Whether the children in a tally are as they were, and the ids of those gathered after."""
    found = yield from query(
        """
        SELECT 0, count(*), count(finalized_at),
            CAST(coalesce(sum(token), 0) AS bigint)
        FROM {jobs} WHERE parent_id = :id AND id + 0 <= :through AND round IS NOT NULL
        UNION ALL SELECT id, 0, 0, 0
        FROM {jobs} WHERE parent_id = :id AND id + 0 > :through AND round IS NOT NULL
        """,
        id=id,
        through=known.through,
    )
    (_, *sums), *later = sorted(map(tuple, found))
    return Tally(known.through, *sums) == known, [child for child, *_ in later]


def detach_children(parents: list[int]) -> Operation[None]:
    return _detach("parent_id", parents)


def detach(children: list[int]) -> Operation[None]:
    return _detach("id", children)


def _detach(column: str, ids: list[int]) -> Operation[None]:
    """They go on as roots, each with its own retention."""
    if ids:
        yield from query(
            f"""
            UPDATE {{jobs}} SET parent_id = NULL, round = NULL,
                expires_at = finalized_at + CASE
                    WHEN awaits_undo IS NOT NULL THEN NULL WHEN state = 'discarded' THEN 0 ELSE keep
                END
            WHERE {column} IN :ids
            """,
            ids=ids,
        )


def lock_descendants(
    root: Row, *, unless: Collection[str]
) -> Operation[tuple[list[int], list[Row]] | None]:
    """The ids of all below a locked job, and the rows of those that are unfinished.

    None if any is locked by another, or is in one of those states.
    """
    ids = [child.id for child in (yield from descendants([root.id]))]
    locked = yield from query("SELECT state FROM {jobs} WHERE id IN :ids {skip_locked}", ids=ids)
    if len(locked) < len(ids) or any(state in unless for (state,) in locked):
        return None
    if len((yield from descendants([root.id]))) > len(ids):  # one gathered before we locked it
        return None
    unfinished = yield from query(
        f"SELECT {rows.WITHOUT_ARGS} FROM {{jobs}} WHERE id IN :ids AND {IS_BUSY}",
        ids=ids,
    )
    return ids, list(starmap(Row, unfinished))


class Children(WaitReason):
    name = Wait.CHILDREN
    subject = "parent"

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if old.parent_id and ends(old, new):
                yield WakeUp(self.subject, str(old.parent_id))
            if new.waits == self.name != old.waits and old is not NO_JOB:
                yield WakeUp(self.subject, str(new.id))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        """Siblings that finish at once take turns on their parent's lock, so the last sees all."""
        now, parents, busy = yield from rows.lock({int(wake_up.target) for wake_up in wake_ups})
        yield Effects(*(WakeUp(self.subject, str(id), delay=SOON) for id in busy))
        # The undos of a job that has ended wait for all that is below it.
        ended = [p for p in parents.values() if p.is_final and (p.awaits_undo or p.parent_id)]
        yield Effects(*(WakeUp(Wait.UNDO, str(parent.id)) for parent in ended))
        if waiting := [id for id, parent in parents.items() if parent.waits == self.name]:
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
            ready = {id for (id,) in done}
            if others := [id for id in waiting if parents[id].attempted_at and id not in ready]:
                ready |= yield from _with_a_finished_round(others)
            yield from rows.save(
                (parents[id], transitions.unblocked(parents[id], now)) for id in sorted(ready)
            )

    def explain(self, job: Row) -> Operation[Explanation | None]:
        ((total, done),) = yield from query(
            "SELECT count(*), count(finalized_at) FROM {jobs} WHERE parent_id = :id", id=job.id
        )
        if done == total:
            return None
        text = f"waits for {total - done} of its {total} children"
        if job.attempted_at and (also := (yield from signals.doings(job))):
            text += f", and {also}"
        return say(job, Reason.CHILDREN, text, until=job.wait_until)

    def blockers(self, jobs: list[Row]) -> Operation[list[tuple[int, int]]]:
        """A handler that a timer, a signal or another round could move on is not blocked."""
        ids = [job.id for job in jobs if job.wait_until is None]
        found = yield from query(
            """
            SELECT parent_id, id, round FROM {jobs}
            WHERE parent_id IN :ids AND finalized_at IS NULL AND waits IS NOT NULL
            """,
            ids=ids,
        )
        blocked = {(parent, round) for parent, _, round in found}
        calls = yield from _open_calls({parent for parent, _ in blocked})
        free = {
            job for job, name, state in calls if state == "waiting" and (job, name) not in blocked
        }
        left = {(job, name) for job, name, state in calls if state == "abandoned"}
        return [
            (parent, child)
            for parent, child, round in found
            if round is None or not (parent in free or (parent, round) in left)
        ]

    def sweep(self) -> Operation[list[Repair]]:
        found = yield from query(
            "SELECT id FROM {jobs} WHERE state = 'pending' AND waits = 'children'"
        )
        return waking([WakeUp(self.subject, str(id)) for (id,) in found])


def _open_calls(ids: Collection[int]) -> Operation[list[tuple[int, str, str]]]:
    """The job, name and state of each call that these jobs wait in or have given up."""
    if not ids:
        return []
    found = yield from query(
        """
        SELECT job_id, name, state FROM {steps}
        WHERE job_id IN :ids AND state IN ('waiting', 'abandoned')
        """,
        ids=list(ids),
    )
    return [(job, name, state) for job, name, state in found]


def with_open_calls(ids: Collection[int]) -> Operation[set[int]]:
    return {job for job, *_ in (yield from _open_calls(ids))}


def given_up(parents: Collection[int]) -> Operation[set[int]]:
    """The children of the rounds that these jobs' handlers have gone on without."""
    left = {(j, name) for j, name, state in (yield from _open_calls(parents)) if state != "waiting"}
    if not left:
        return set()
    found = yield from query(
        "SELECT id, parent_id, round FROM {jobs} WHERE parent_id IN :ids",
        ids=list({job for job, _ in left}),
    )
    return {id for id, parent, round in found if (parent, round) in left}


def _with_a_finished_round(parents: list[int]) -> Operation[set[int]]:
    """A handler that waits for several rounds at once goes on as each of them ends.

    The search of a round usually ends at the first child that it reads. But to search for each of
    many rounds would read the children again and again, so those are counted instead.
    """
    found = yield from query(
        """
        SELECT job_id FROM (
            SELECT job_id, count(*) AS rounds, min(name) AS only_one FROM {steps}
            WHERE job_id IN :ids AND state = 'waiting' AND kind IN ('gather', 'run') GROUP BY job_id
        ) AS waiting WHERE CASE WHEN rounds = 1 THEN (
            SELECT id FROM {jobs}
            WHERE parent_id = waiting.job_id AND finalized_at IS NULL AND round = only_one
            ORDER BY finalized_at DESC, id DESC LIMIT 1
        ) IS NULL ELSE rounds > (
            SELECT count(DISTINCT round) FROM {jobs}
            WHERE parent_id = waiting.job_id AND finalized_at IS NULL AND (
                SELECT state FROM {steps} WHERE job_id = waiting.job_id AND name = round
            ) = 'waiting'
        ) END
        """,
        ids=parents,
    )
    return {id for (id,) in found}


def _with_descendants(ids: set[int], below: list[Descendant]) -> set[int]:
    for child in below:
        if child.parent_id in ids:
            ids.add(child.id)
    return ids


def _undoable(parents: set[int], unfinished: list[int]) -> Operation[dict[int, bool]]:
    """The children of calls that have an undo, and whether each has started. If so it may end."""
    if not (parents and unfinished):
        return {}
    found = yield from query(
        """
        SELECT id, child.token FROM {steps} AS step CROSS JOIN {jobs} AS child
        WHERE job_id IN :ids AND step.kind = 'run' AND undo IS NOT NULL
            AND parent_id = job_id AND finalized_at IS NULL AND round = name
        """,
        ids=list(parents),
    )
    return {id: token > 0 for id, token in found}


class Orphans(WaitReason):
    """No job waits for this. It ends the waits of all that is below a dead job."""

    subject = "orphans"
    locks = Locks.OWN

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if new.is_parent:
                asked = (new.cancel_requested, new.skips_undo)
                doomed = new.cancel_requested and asked != (old.cancel_requested, old.skips_undo)
                if doomed or (new.state in DEAD and ends(old, new)):
                    yield WakeUp(self.subject, str(new.id))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        parents = yield from rows.fetch({int(wake_up.target) for wake_up in wake_ups}, args=False)
        doomed = [job.id for job in parents if job.state in DEAD or job.cancel_requested]
        below = yield from descendants(doomed)
        unfinished = [child.id for child in below if child.state not in FINAL]
        skipping = _with_descendants({job.id for job in parents if job.skips_undo}, below)
        undoable = yield from _undoable({job.parent_id for job in below} - skipping, unfinished)
        spared = _with_descendants(
            {id for id, has_started in undoable.items() if has_started}, below
        )
        for some in chunks([id for id in unfinished if id not in spared]):
            now, locked, busy = yield from rows.lock(some)
            jobs = [job for job in locked.values() if not (job.token and job.id in undoable)]
            yield from rows.save(
                (job, transitions.cancelled(job, now, job.id not in skipping)) for job in jobs
            )
            if busy:
                yield Effects(*(WakeUp(self.subject, str(id), delay=SOON) for id in doomed))

    def sweep(self) -> Operation[list[Repair]]:
        """Children whose parent has vanished become roots, or nothing would ever prune them."""
        found = yield from query(
            """
            SELECT parent_id FROM (
                SELECT DISTINCT parent_id FROM {jobs} WHERE parent_id IS NOT NULL
            ) AS named WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE id = named.parent_id)
            """
        )
        vanished = [id for (id,) in found]
        return [Repair(partial(detach_children, list(ids))) for ids in chunks(vanished)]
