"""Walking, detaching and deleting trees of jobs."""

from collections.abc import Collection, Sequence
from itertools import starmap
from typing import NamedTuple

from queue_runtime.model.row import Row
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, Effects
from queue_runtime.storage.operation import Operation, query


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
                expires_at = finalized_at + CASE state WHEN 'discarded' THEN 0 ELSE keep END
            WHERE {column} IN :ids
            """,
            ids=ids,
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
    yield Effects(changes=((row, NO_JOB) for row in starmap(Row, unfinished)))
    yield from rows.remove(ids)
    return True
