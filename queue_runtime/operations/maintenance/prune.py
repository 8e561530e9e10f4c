"""Deleting what has been kept long enough, a short batch at a time.

A tree goes with its root, but for the members that are to be kept longer, which go on as roots.
"""

from msgspec.structs import replace

from queue_runtime.model.row import Row
from queue_runtime.operations import entries
from queue_runtime.operations.jobs import end_hooks
from queue_runtime.operations.limits import control as limits
from queue_runtime.operations.schedules import stored as schedules
from queue_runtime.operations.workers import activity, crashes
from queue_runtime.operations.workflows import dependencies, kept, requests, trees
from queue_runtime.storage import rows
from queue_runtime.storage.operation import BATCH_SIZE, Operation, delete_batch, execute, query
from queue_runtime.values import SECOND

WITH_FINAL_JOBS = """with_final_jobs (name) AS (
    SELECT min(queue) FROM {jobs} WHERE finalized_at IS NOT NULL
    UNION ALL SELECT (SELECT min(queue) FROM {jobs} WHERE finalized_at IS NOT NULL AND queue > name)
    FROM with_final_jobs WHERE name IS NOT NULL
)"""
"""A recursive table that hops through the index from one queue to the next."""

_GATE_LINGERS = 10 * SECOND
_SOONEST_RECHECK = SECOND
_LATEST_RECHECK = 3600 * SECOND


def expired() -> Operation[tuple[int, list[int]]]:
    """Some jobs that have expired, after the latest of their expiry times."""
    found = yield from query(
        f"""
        WITH RECURSIVE {WITH_FINAL_JOBS}, cutoffs AS (
            SELECT name AS in_queue, 'completed' AS ending, {{now}} AS cutoff FROM with_final_jobs
            UNION ALL SELECT name, 'cancelled', {{now}} FROM with_final_jobs
            UNION ALL SELECT name, 'discarded', {{now}} - retention FROM {{queues}}
            WHERE retention IS NOT NULL
        )
        SELECT id, expires_at FROM cutoffs CROSS JOIN {{jobs}} WHERE id IN {{
            SELECT id FROM {{jobs}}
            WHERE finalized_at IS NOT NULL AND queue = in_queue AND state = ending
                AND expires_at <= cutoff AND coalesce(held_until, 0) <= {{now}}
            ORDER BY expires_at LIMIT {BATCH_SIZE}
        }} LIMIT {BATCH_SIZE}
        """
    )
    return max((at for _, at in found), default=0), [id for id, _ in found]


def prune(expired_by: int, ids: list[int]) -> Operation[int]:
    """Gives how many jobs were deleted, or put off because they are still needed.

    A job that was retried since it was found has a later expiry or none, and is spared.
    """
    found = yield from query(
        "SELECT id, is_parent FROM {jobs} WHERE id IN :ids AND expires_at <= :by {skip_locked}",
        ids=ids,
        by=expired_by,
    )
    single = {id for id, is_parent in found if not is_parent}
    needed = yield from dependencies.needed(single)
    members, in_use = yield from _lock_expired_trees([id for id, is_parent in found if is_parent])
    doomed = [*(single - needed), *members]
    followers = yield from _kept_only_for(doomed)
    now, spared, _ = yield from rows.lock([*(needed - set(followers)), *in_use])
    yield from rows.save((job, _put_off(job, now)) for job in spared.values())
    doomed += followers
    yield from rows.remove(doomed)
    yield from _look_again_at_followers(doomed)
    return len(doomed) + len(spared)


_OWN_EXPIRY = (
    "CASE WHEN held_until > finalized_at + keep THEN held_until ELSE finalized_at + keep END"
)
_FOLLOWS = "state = 'cancelled' AND expires_at IS NOT NULL"
"""A child has no expiry, since it goes with its tree."""


def _kept_only_for(doomed: list[int]) -> Operation[list[int]]:
    """Locks the expired jobs that were cancelled because of these, and so on down their chains."""
    if not doomed:
        return []
    expired = f"{_FOLLOWS} AND is_parent IS NULL AND {_OWN_EXPIRY} <= {{now}}"
    chain = yield from query(
        f"""
        WITH RECURSIVE chain (job) AS (
            SELECT id FROM {{jobs}} WHERE waits_for IN :ids AND {expired}
            UNION ALL SELECT id FROM chain JOIN {{jobs ON waits_for = job}} WHERE {expired}
        )
        SELECT job FROM chain LIMIT {_MOST_JOBS}
        """,
        ids=doomed,
    )
    if not (ids := [id for (id,) in chain]):
        return []
    found = yield from query(
        f"SELECT id, waits_for FROM {{jobs}} WHERE id IN :ids AND {expired} {{skip_locked}}",
        ids=ids,
    )
    causes = {id: cause for id, cause in found}
    unread, going = (yield from dependencies.unread(causes)), set(doomed)
    for id in ids:
        if causes.get(id) in going and id not in unread:
            going.add(id)
    return sorted(going.difference(doomed))


def _look_again_at_followers(gone: list[int]) -> Operation[None]:
    """Those that are left may have been put off for an hour, for the sake of a job that is gone."""
    if gone:
        yield from execute(
            f"""
            UPDATE {{jobs}} SET expires_at = {_OWN_EXPIRY} WHERE id IN {{
                SELECT id FROM {{jobs}} WHERE waits_for IN :ids AND {_FOLLOWS} {{skip_locked}}
            }}
            """,
            ids=gone,
        )


def _put_off(job: Row, now: int) -> Row:
    """The longer it has been kept past its time, the less often it is looked at."""
    overdue = now - (job.finalized_at or 0) - (job.keep or 0)
    return replace(job, expires_at=now + min(max(overdue // 2, _SOONEST_RECHECK), _LATEST_RECHECK))


def tidy() -> Operation[bool]:
    """Everything but jobs. Gives whether there may be more."""
    yield from end_hooks.forget_removed()
    yield from crashes.forget_old()
    yield from activity.forget_old()
    more = [
        (yield from schedules.forget_removed()),
        (yield from limits.forget_ended_holds()),
        (yield from entries.forget_expired()),
        (yield from kept.forget_expired()),
        (yield from requests.forget_expired()),
        (yield from delete_batch("{gates}", "name", f"idle_at <= {{now}} - {_GATE_LINGERS}")),
    ]
    return any(more)


_MOST_JOBS = 5000
"""For one transaction, unless a single tree has more."""


def _lock_expired_trees(roots: list[int]) -> Operation[tuple[list[int], list[int]]]:
    """Lock the trees of the first of these locked roots, as many as make a short transaction.

    Gives the jobs that can go, and the roots of the trees with a job that is in use.
    """
    if not roots:
        return [], []
    while True:
        root_of = yield from _members(roots, whole=len(roots) == 1)
        if len(root_of) <= _MOST_JOBS or len(roots) == 1:
            break
        roots = roots[: max(len(roots) // 4, 1)]
    found = yield from query(
        f"SELECT id, {trees.IS_BUSY} FROM {{jobs}} WHERE id IN :ids {{skip_locked}}",
        ids=list(root_of),
    )
    finished = {id for id, is_busy in found if not is_busy}
    finished -= yield from dependencies.needed(finished)
    # A job may have been retried, and have gathered more children, before it was locked.
    root_of |= yield from _members(roots, whole=True)
    in_use = {root for id, root in root_of.items() if id not in finished}
    going = {id for id, root in root_of.items() if root not in in_use}
    outliving = yield from _outliving(going.difference(roots))
    below = {child.id for child in (yield from trees.descendants(outliving))}
    staying = outliving | below
    # A retry needs the jobs that it ran after, and restores those that its failure cancelled.
    tied = yield from _tied(staying, going - staying)
    in_use |= {root_of[id] for id in tied}
    yield from trees.detach([id for id in outliving - below if root_of[id] not in in_use])
    return [id for id in going - staying if root_of[id] not in in_use], list(in_use)


def _outliving(members: set[int]) -> Operation[set[int]]:
    """Dead letters, and the jobs whose task has a `keep` of its own that has not run out."""
    found = yield from query(
        """
        SELECT id FROM {jobs} WHERE id IN :ids AND (
            state = 'discarded' OR keep IS NULL OR keep <> :usual AND finalized_at + keep > {now}
        )
        """,
        ids=list(members),
        usual=Row().keep,
    )
    return {id for (id,) in found}


def _tied(ids: set[int], others: set[int]) -> Operation[set[int]]:
    """Which of these jobs run after one of the others, or before one."""
    if not ids:
        return set()
    found = yield from query(
        """
        SELECT dependant, dependency FROM {edges} WHERE dependant IN :ids
        UNION ALL SELECT dependency, dependant FROM {edges} WHERE dependency IN :ids
        """,
        ids=list(ids),
    )
    return {id for id, other in found if other in others}


def _members(roots: list[int], *, whole: bool) -> Operation[dict[int, int]]:
    """Each job's root. Unless `whole`, reading stops when there are too many jobs."""
    found = yield from query(
        f"""
        WITH RECURSIVE members (member, root, has_children) AS (
            SELECT id, id, is_parent FROM {{jobs}} WHERE id IN :roots
            UNION SELECT id, root, is_parent FROM members JOIN {{jobs ON parent_id = member}}
            WHERE has_children IS NOT NULL
        )
        SELECT member, root FROM members {"" if whole else f"LIMIT {_MOST_JOBS + 1}"}
        """,
        roots=roots,
    )
    return {id: root for id, root in found}
