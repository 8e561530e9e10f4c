"""The edges table: which job runs after which. An edge never changes, and goes with its dependant.

An enqueue may lock nothing that a worker waits for, so it only pins its dependencies. Whatever
deletes finished jobs asks `needed` first, which sees either the pin or the committed edge.
"""

from collections.abc import Collection, Mapping, Sequence

from queue_runtime.driver import Batch
from queue_runtime.errors import InvalidInput, UnknownDependency
from queue_runtime.model import graphs
from queue_runtime.model.row import Row
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, chunks, dialect, query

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


def insert(dependencies: Mapping[int, Sequence[int]]) -> Operation[None]:
    edges = [(id, other, n) for id, after in dependencies.items() for n, other in enumerate(after)]
    for some in chunks(edges, _PER_STATEMENT):
        yield from query(
            """
            INSERT INTO {edges} (dependant, dependency, position)
            SELECT dependant, dependency, place FROM :edges AS new
            """,
            edges=Batch.of_rows(_COLUMNS, some),
        )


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


def dependencies(id: int) -> Operation[list[Row]]:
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


def _pinned_or(condition: str, ids: Collection[int]) -> Operation[set[int]]:
    """The locks come first, so that the second statement sees each edge that a pin stood for."""
    if not ids:
        return set()
    pinned: set[int] = set()
    if (yield from dialect()).locks_rows:
        free = yield from query(
            "SELECT id FROM {jobs} WHERE id IN :ids {skip_pinned}", ids=list(ids)
        )
        pinned = set(ids) - {id for (id,) in free}
    found = yield from query(
        f"SELECT id FROM {{jobs}} AS job WHERE id IN :ids AND ({condition})", ids=list(ids)
    )
    return pinned | {id for (id,) in found}


def cancelled_by(ids: Collection[int]) -> Operation[set[int]]:
    """The jobs that were cancelled because these failed, however far downstream."""
    found = yield from query(
        """
        WITH RECURSIVE downstream (job) AS (
            SELECT id FROM {jobs} WHERE waits_for IN :ids AND state = 'cancelled'
            UNION SELECT id FROM downstream CROSS JOIN {jobs}
            WHERE waits_for = job AND state = 'cancelled'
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
                UNION SELECT dependant FROM waiting CROSS JOIN {{edges}}
                WHERE dependency = job AND {_DEPENDANT_IS_UNFINISHED}
            )
            SELECT id, parent_id FROM waiting CROSS JOIN {{jobs}} WHERE {{id = job}}
            """,
            ids=list(frontier),
        )
        seen |= frontier | {id for id, _ in found}
        frontier = {parent for _, parent in found if parent} - seen
    return seen
