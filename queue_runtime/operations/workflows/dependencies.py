"""Which job runs after which, and the wait for that.

A job waits until its dependencies are final, and is cancelled if one did not complete. It watches
one unfinished dependency at a time, the newest, which it marks as `awaited` under that job's lock.
Only the end of a marked job wakes anything, so most dependencies complete as cheaply as any job.
The search for the next one to watch goes on from the last, which keeps the whole wait linear.

An edge goes with its dependant, and changes only if its dependency turns out to be a duplicate. An
enqueue may lock nothing that a worker waits for, so it only pins its dependencies. Whatever deletes
finished jobs asks `needed` first, which sees either the pin or the committed edge.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from queue_runtime.driver import Batch, Rows, Statement
from queue_runtime.errors import InvalidInput, UnknownDependency
from queue_runtime.model import graphs
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import DEAD, Row, Wait
from queue_runtime.operations.wait_reason import Repair, WaitReason, waking
from queue_runtime.storage import rows
from queue_runtime.storage.effects import (
    SOON,
    Change,
    Effects,
    WakeUp,
    ends,
    queue_topic,
)
from queue_runtime.storage.operation import (
    BATCH_SIZE,
    Operation,
    chunks,
    dialect,
    execute,
    query,
    together,
)
from queue_runtime.values import MAX_ID

_COLUMNS = (("dependant", int), ("dependency", int), ("place", int))
_PER_STATEMENT = 20_000
_DEPENDANT_IS_UNFINISHED = "(SELECT finalized_at IS NULL FROM {jobs} WHERE id = dependant)"
_NEEDED = """
    (
        SELECT 1 FROM {edges} WHERE dependency = job.id AND (
            SELECT finalized_at IS NULL OR (
                state <> 'completed' AND job.parent_id IS NULL
                AND job.state IN ('running', 'completed')
            ) FROM {jobs} WHERE id = dependant
        ) ORDER BY dependant DESC LIMIT 1
    ) IS NOT NULL OR job.parent_id IS NULL AND (
        SELECT state IN ('cancelled', 'discarded') AND parent_id IS NULL
        FROM {jobs} WHERE id = job.waits_for
    )
"""


def insert_edges(dependencies: Mapping[int, Sequence[int]]) -> Operation[None]:
    edges = [(id, other, n) for id, after in dependencies.items() for n, other in enumerate(after)]
    for some in chunks(edges, _PER_STATEMENT):
        yield from execute(
            """
            INSERT INTO {edges} (dependant, dependency, position)
            SELECT dependant, dependency, place FROM :edges AS new
            """,
            edges=Batch.of_rows(_COLUMNS, some),
        )


def redirect(duplicates: Mapping[int, int]) -> Operation[None]:
    """What runs after these jobs, which are about to end, now runs after those that they repeat."""
    for id in sorted((yield from with_dependants(duplicates))):
        holder = duplicates[id]
        if not (yield from pin([holder])) and holder not in (yield from _waiting_on(id)):
            sql = "UPDATE {edges} SET dependency = :holder WHERE dependency = :id"
            yield from execute(sql, holder=holder, id=id)


def pin(ids: Collection[int]) -> Operation[set[int]]:
    """Keep jobs from being deleted until this transaction ends. Gives those that do not exist."""
    missing = set(ids)
    for some in chunks(sorted(missing), _PER_STATEMENT):
        found = yield from query("SELECT id FROM {jobs} WHERE id IN :ids {pin}", ids=list(some))
        missing.difference_update(id for (id,) in found)
    return missing


def dependencies_of(id: int) -> Operation[list[int]]:
    """In the order given."""
    found = yield from query(
        "SELECT position, dependency FROM {edges} WHERE dependant = :id", id=id
    )
    return [dependency for _, dependency in sorted(map(tuple, found))]


def jobs_before(id: int) -> Operation[list[Row]]:
    """In the order given, with a stand-in for each that has been deleted."""
    ids = yield from dependencies_of(id)
    found: dict[int, Row] = {}
    for some in chunks(sorted(set(ids))):
        found |= {row.id: row for row in (yield from rows.fetch(some))}
    return [found.get(id) or graphs.gone(id) for id in ids]


def needed(ids: Collection[int]) -> Operation[set[int]]:
    """Which of these locked jobs, all finished or finishing, must be kept for another job's sake.

    A job is kept for a dependant that has yet to read it. For the sake of retries, a result is
    also kept for a dependant that failed, and a cancelled dependant for the job that caused that.
    Those two rules leave children out, or two trees could keep each other for ever.
    """
    # A transaction that reads an old snapshot could miss an edge, so it leaves them all.
    return (yield from _pinned_or(f"{_NEEDED} OR NOT ({(yield from dialect()).sees_commits})", ids))


def unread(ids: Collection[int]) -> Operation[set[int]]:
    """Which of these jobs have an unfinished dependant."""
    return _pinned_or(
        f"""
        (
            SELECT 1 FROM {{edges}} WHERE dependency = job.id AND {_DEPENDANT_IS_UNFINISHED}
            ORDER BY dependant DESC LIMIT 1
        ) IS NOT NULL
        """,
        ids,
    )


def with_dependants(ids: Collection[int]) -> Operation[set[int]]:
    """Which of these jobs have any dependant, even one that has finished and may be retried."""
    return _pinned_or("(SELECT 1 FROM {edges} WHERE dependency = job.id LIMIT 1) IS NOT NULL", ids)


def _pinned_or(condition: str, ids: Collection[int]) -> Operation[set[int]]:
    """The locks come first, so that the second statement sees each edge that a pin stood for."""
    if not ids:
        return set()
    found = yield from together(
        _pinned(ids),
        query(f"SELECT id FROM {{jobs}} AS job WHERE id IN :ids AND ({condition})", ids=list(ids)),
    )
    return {id for some in found for (id,) in some}


def _pinned(ids: Collection[int]) -> Operation[Rows]:
    """Locks the others for deleting."""
    found: Rows = yield Statement(
        """
        SELECT wanted FROM :ids AS ids
        WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE {id = wanted} {skip_pinned})
        """,
        {"ids": Batch((("wanted", int),), [list(ids)])},
        only_locks=True,
    )
    return found


def cancelled_by(ids: Collection[int]) -> Operation[set[int]]:
    """The jobs that were cancelled because these failed, however far downstream."""
    found = yield from query(
        """
        WITH RECURSIVE downstream (job) AS (
            SELECT id FROM {jobs} WHERE waits_for IN :ids AND state = 'cancelled'
            UNION SELECT id FROM downstream JOIN {jobs ON waits_for = job}
            WHERE state = 'cancelled'
        )
        SELECT job FROM downstream
        """,
        ids=list(ids),
    )
    return {id for (id,) in found}


def check_gather(parent: int, named: set[int]) -> Operation[None]:
    """Refuse children that name a job which does not exist, or which waits for their parent."""
    found = yield from query("SELECT id FROM {jobs} WHERE id IN :ids", ids=sorted(named))
    if missing := named - {id for (id,) in found}:
        raise UnknownDependency(min(missing))
    if circular := named & (yield from _waiting_on(parent)):
        raise InvalidInput(
            f"a child of job {parent} cannot run after job {min(circular)}, which cannot end before"
            " that child does: they would form a cycle"
        )


def _waiting_on(id: int) -> Operation[set[int]]:
    """The job, and all that cannot end before it does: dependants and parents, and so on."""
    seen: set[int] = set()
    frontier = {id}
    while frontier:
        found = yield from query(
            f"""
            WITH RECURSIVE waiting (job) AS (
                SELECT id FROM {{jobs}} WHERE id IN :ids
                UNION SELECT dependant FROM waiting JOIN {{edges ON dependency = job}}
                WHERE {_DEPENDANT_IS_UNFINISHED}
            )
            SELECT id, parent_id FROM waiting CROSS JOIN {{jobs}} WHERE {{id = job}}
            """,
            ids=list(frontier),
        )
        seen |= frontier | {id for id, _ in found}
        frontier = {parent for _, parent in found if parent} - seen
    return seen


_IS_UNFINISHED = "(SELECT finalized_at IS NULL FROM {jobs} WHERE id = dependency)"

_QUICK_TRIES = 20
"""A dependency is often locked for a moment, by its claim or its outcome."""


class Dependencies(WaitReason):
    name = Wait.DEPENDENCIES
    subject = "dependencies"

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for _, new in changes:
            if new.waits == self.name and new.waits_for is None:
                yield WakeUp(self.subject, str(new.id))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        tries = {int(wake_up.target): wake_up.tries for wake_up in wake_ups}
        for ids in chunks(sorted(tries)):
            (now, locked, busy), surveyed = yield from together(rows.lock(ids), _survey(ids))
            waiting = [job for job in locked.values() if job.waits == self.name]
            missed = (yield from _move_on(waiting, surveyed, now)) if waiting else []
            yield Effects(*(self._again(id, tries[id]) for id in [*busy, *missed]))

    def _again(self, id: int, tries: int) -> WakeUp:
        delay = 0 if tries < _QUICK_TRIES else SOON
        return WakeUp(self.subject, str(id), tries=tries + 1, delay=delay)

    def explain(self, job: Row) -> Operation[Explanation | None]:
        ((total, left, newest),) = yield from query(
            f"""
            SELECT count(*), count(unfinished), max(unfinished) FROM (
                SELECT CASE WHEN {_IS_UNFINISHED} THEN dependency END AS unfinished
                FROM {{edges}} WHERE dependant = :id
            ) AS counted
            """,
            id=job.id,
        )
        if not left:
            return None
        which = f"job {newest}" if left == 1 else f"job {newest} and {left - 1:,} more"
        text = f"waits for {left:,} of its {total:,} dependencies: {which}"
        if total == 1:
            text = f"waits for its dependency, {which}"
        return say(job, Reason.DEPENDENCIES, text, blocked_by=newest)

    def blockers(self, jobs: list[Row]) -> Operation[list[tuple[int, int]]]:
        found = yield from query(
            """
            SELECT dependant, dependency FROM {edges} WHERE dependant IN :ids
            AND (SELECT waits IS NOT NULL FROM {jobs} WHERE id = dependency)
            """,
            ids=[job.id for job in jobs],
        )
        return [(dependant, dependency) for dependant, dependency in found]

    def sweep(self) -> Operation[list[Repair]]:
        unwatched = yield from query(
            """
            SELECT id FROM {jobs} AS job WHERE state = 'pending' AND waits = :waits AND (
                SELECT awaited FROM {jobs} WHERE id = job.waits_for AND finalized_at IS NULL
            ) IS NULL
            """,
            waits=self.name,
        )
        vanished = yield from query(
            """
            SELECT dependant FROM (SELECT DISTINCT dependant FROM {edges}) AS named
            WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE id = named.dependant)
            """
        )
        return [
            *waking([WakeUp(self.subject, str(id)) for (id,) in unwatched]),
            *(Repair(partial(self.forget, ids)) for ids in chunks([id for (id,) in vanished])),
        ]

    def forget(self, ids: Sequence[int]) -> Operation[None]:
        yield from execute("DELETE FROM {edges} WHERE dependant IN :ids", ids=list(ids))


class Watchers(WaitReason):
    """No job waits for this. It wakes those that watch a job which has ended, a batch at a time.

    A wake-up's target is that job's id, and the id of the last watcher that has been woken.
    """

    subject = "watchers"

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if old.awaited and ends(old, new):
                yield WakeUp(self.subject, f"{old.id} 0")

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        cursors = [tuple(map(int, wake_up.target.split())) for wake_up in wake_ups]
        found = yield from query(
            f"""
            SELECT ended, woken, id FROM :cursors AS cursors JOIN {{jobs ON id IN {{
                SELECT id FROM {{jobs}} WHERE waits_for = ended AND state = 'pending' AND id > woken
                ORDER BY waits_for, state, id LIMIT {BATCH_SIZE}
            }}}}
            """,
            cursors=Batch.of_rows((("ended", int), ("woken", int)), cursors),
        )
        yield Effects(*(WakeUp(Dependencies.subject, str(id)) for *_, id in found))
        for cursor, count in Counter((ended, woken) for ended, woken, _ in found).items():
            if count == BATCH_SIZE:
                last = max(id for ended, woken, id in found if (ended, woken) == cursor)
                yield Effects(WakeUp(self.subject, f"{cursor[0]} {last}", delay=0))


class _Survey(NamedTuple):
    """A job's dependencies: one that is unfinished, or else the oldest that did not complete."""

    unfinished: int | None
    failed: int | None


def _move_on(jobs: list[Row], surveyed: Mapping[int, _Survey], now: int) -> Operation[list[int]]:
    """Let each locked job watch another dependency, start or be cancelled. Gives those missed."""
    watched = {job.id: id for job in jobs if (id := surveyed[job.id].unfinished)}
    failed = {j.id: id for j in jobs if (id := surveyed[j.id].failed) and graphs.needs_success(j)}
    # Under its lock a dependency can neither end nor be retried before this transaction commits.
    _, others, busy = yield from rows.lock({*watched.values(), *failed.values()})
    marked = {id: job for id in watched.values() if (job := others.get(id)) and not job.is_final}
    yield from rows.save((job, replace(job, awaited=1)) for job in marked.values())
    # A claim may have skipped one of them while it was locked.
    yield Effects(topics={queue_topic(j.queue) for j in others.values() if j.state == "available"})

    changes: list[Change] = []
    missed = []
    for job in jobs:
        job = replace(job, awaited=1) if job.id in marked else job
        cause = others.get(failed.get(job.id, 0))
        if watched.get(job.id) in marked:
            changes.append((job, replace(job, waits_for=watched[job.id])))
        elif job.id in watched or failed.get(job.id) in busy or (cause and cause.state not in DEAD):
            missed.append(job.id)
        elif job.id in failed:
            changes.append((job, graphs.let_down(job, cause or graphs.gone(failed[job.id]), now)))
        else:
            changes.append((job, graphs.past_dependencies(job, now)))
    yield from rows.save(changes)
    yield from _let_down_chains({j.id: j for _, j in changes if j.awaited and j.is_final}, now)
    return missed


def _let_down_chains(cancelled: dict[int, Row], now: int) -> Operation[None]:
    """Cancel at once what depends on these jobs alone, and so on. Wake-ups reach all the rest."""
    if not cancelled:
        return
    found = yield from query(
        f"""
        WITH RECURSIVE chain (job) AS (
            SELECT job FROM :ids AS ids
            UNION ALL SELECT id FROM chain JOIN {{jobs ON waits_for = job}}
            WHERE state = 'pending' AND (
                SELECT 1 FROM {{edges}}
                WHERE dependant = id AND coalesce(dependency, 0) <> waits_for LIMIT 1
            ) IS NULL
        )
        SELECT job FROM chain LIMIT {BATCH_SIZE} OFFSET :count
        """,
        ids=Batch((("job", int),), [list(cancelled)]),
        count=len(cancelled),
    )
    _, locked, _ = yield from rows.lock([id for (id,) in found])
    changes: list[Change] = []
    for job in (locked[id] for (id,) in found if id in locked):
        cause = cancelled.get(job.waits_for or 0)
        if cause and job.waits == Wait.DEPENDENCIES and graphs.needs_success(job):
            cancelled[job.id] = graphs.let_down(job, cause, now)
            changes.append((job, cancelled[job.id]))
    yield from rows.save(changes)


def _survey(ids: Sequence[int]) -> Operation[dict[int, _Survey]]:
    """The search for the newest unfinished dependency goes down from the one that a job watches.

    If that finds none, all are read once more, since one that was passed may have been retried.
    """

    def unfinished(highest: str) -> str:
        return f"""(
            SELECT dependency FROM {{edges}}
            WHERE dependant = waiting.id AND dependency <= {highest} AND {_IS_UNFINISHED}
            ORDER BY dependant DESC, dependency DESC LIMIT 1
        )"""

    found = yield from query(
        f"""
        SELECT job, unfinished, CASE WHEN unfinished IS NULL THEN (
            SELECT min(dependency + 0) FROM {{edges}} WHERE dependant = job
                AND coalesce((SELECT state FROM {{jobs}} WHERE id = dependency), '') <> 'completed'
        ) END FROM (
            SELECT id AS job,
                coalesce({unfinished("waiting.waits_for")}, {unfinished(str(MAX_ID))}) AS unfinished
            FROM {{jobs}} AS waiting WHERE id IN :ids AND waits = 'dependencies'
            LIMIT {BATCH_SIZE} OFFSET 0
        ) AS surveyed
        """,  # without the LIMIT, `unfinished` would be worked out for each use
        ids=list(ids),
    )
    return {id: _Survey(*rest) for id, *rest in found}
