"""Getting many trees ready to be pruned at once. A tree goes whole, or not at all."""

from queue_runtime.operations.waits import edges
from queue_runtime.storage.operation import Operation, query

_MOST_JOBS = 5000
"""For one transaction, unless a single tree has more."""


def lock(roots: list[int]) -> Operation[tuple[list[int], list[int]]]:
    """Lock the trees of the first of these locked roots, as many as make a short transaction.

    Gives every job of those that can go, and the roots of those with a job that is in use.
    """
    if not roots:
        return [], []
    while True:
        root_of = yield from _members(roots, whole=len(roots) == 1)
        if len(root_of) <= _MOST_JOBS or len(roots) == 1:
            break
        roots = roots[: max(len(roots) // 4, 1)]
    found = yield from query(
        "SELECT id, finalized_at FROM {jobs} WHERE id IN :ids {skip_locked}", ids=list(root_of)
    )
    finished = {id for id, finalized_at in found if finalized_at is not None}
    finished -= yield from edges.needed(finished)
    # A job may have been retried, and have gathered more children, before it was locked.
    root_of |= yield from _members(roots, whole=True)
    in_use = {root for id, root in root_of.items() if id not in finished}
    return [id for id, root in root_of.items() if root not in in_use], list(in_use)


def _members(roots: list[int], *, whole: bool) -> Operation[dict[int, int]]:
    """Each job's root. Unless `whole`, reading stops when there are too many jobs."""
    found = yield from query(
        f"""
        WITH RECURSIVE members (member, root, has_children) AS (
            SELECT id, id, is_parent FROM {{jobs}} WHERE id IN :roots
            UNION SELECT id, root, is_parent FROM members CROSS JOIN {{jobs}}
            WHERE has_children IS NOT NULL AND parent_id = member
        )
        SELECT member, root FROM members {"" if whole else f"LIMIT {_MOST_JOBS + 1}"}
        """,
        roots=roots,
    )
    return {id: root for id, root in found}
