"""The common outcome, stored with no row read: a success that only ends its job.

This is `transitions.settled` in SQL, and the model check holds the two together. A job that these
statements pass over is left for `settle`.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache

from queue_runtime.driver import Access, Batch, Statement
from queue_runtime.model.outcomes import Settlement, Succeeded
from queue_runtime.model.row import Row, State
from queue_runtime.model.unique import rule_of
from queue_runtime.operations.waits import edges
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, Effects
from queue_runtime.storage.operation import Operation

_HELD = """
    FROM :done AS done CROSS JOIN {jobs}
    WHERE {id = job} AND token = claim AND state = 'running' AND cancel_requested IS NULL
        AND awaited IS NULL
"""
_COMPLETE = f"""
    UPDATE {{jobs}} SET state = 'completed', result = value, keep = retention,
        finalized_at = moment, expires_at = moment + CASE WHEN parent_id IS NULL THEN retention END,
        progress = coalesce(reported, progress), held_key = NULL,
        worker = NULL, lease = NULL, slots = NULL, standing = NULL, paused = NULL, start_by = NULL
    FROM (SELECT {{now}} AS moment) AS clock, (
        SELECT job, value, retention, reported {_HELD} {{skip_locked}}
    ) AS held
    WHERE {{id = job}} RETURNING id, token
"""
_DELETE = f"DELETE FROM {{jobs}} WHERE id IN {{SELECT id {_HELD}}} RETURNING id, token"
_CLAIMS = (("job", int), ("claim", int))
_DONE = (*_CLAIMS, ("value", str), ("retention", int), ("reported", str))


def is_plain(settlement: Settlement) -> bool:
    row, notes = settlement.row, settlement.notes
    return (
        type(settlement.outcome) is Succeeded
        and row.awaited is None
        and (notes is None or notes.metadata is None)
        and (row.unique_key is None or _frees_its_key(row.unique_rule))
        and (settlement.keep != 0 or not (row.parent_id or row.is_parent))
    )


@lru_cache(256)
def _frees_its_key(unique_rule: str | None) -> bool:
    rule = rule_of(Row(unique_rule=unique_rule))
    return not rule.replace and State.COMPLETED not in rule.states


def access_for(plain: Sequence[Settlement]) -> Access:
    alone = all(s.keep != 0 and s.row.is_plain for s in plain)
    return Access.ONE_WRITE if alone else Access.TRANSACTION


def complete(
    plain: Sequence[Settlement], announce: Collection[str]
) -> Operation[set[tuple[int, int]]]:
    """Gives the ids and tokens of the jobs that have completed."""
    completed = yield from _delete([s.row for s in plain if s.keep == 0])
    done = [
        (s.row.id, s.row.token, s.outcome.result, s.keep, s.notes and s.notes.progress)  # type: ignore[union-attr]
        for s in plain
        if s.keep != 0
    ]
    if done:
        found = yield Statement(_COMPLETE, {"done": Batch.of_rows(_DONE, done)}, announce)
        completed.update(map(tuple, found))
    elif completed:
        yield Effects(topics=announce)
    tied = [s.row for s in plain if not s.row.is_plain and (s.row.id, s.row.token) in completed]
    yield Effects(changes=((row, NO_JOB) for row in tied))  # to other jobs, it is as good as gone
    return completed


def _delete(unkept: list[Row]) -> Operation[set[tuple[int, int]]]:
    needed = yield from edges.needed([row.id for row in unkept])  # which locks the others
    if not (claims := [(row.id, row.token) for row in unkept if row.id not in needed]):
        return set()
    found = yield Statement(_DELETE, {"done": Batch.of_rows(_CLAIMS, claims)})
    yield from rows.forget([id for id, _ in found])
    return set(map(tuple, found))
