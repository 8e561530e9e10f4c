"""Storing the progress and metadata of running jobs. A job that is locked is not waited for."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

from queue_runtime.driver import Access, Batch
from queue_runtime.model import transitions
from queue_runtime.model.outcomes import Notes
from queue_runtime.operations.lifecycle.settle import holds
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, query

Report: TypeAlias = Mapping[int, tuple[int, Notes]]
"""A claim's token and all of its notes so far, by job id."""

_COLUMNS = (("job", int), ("claim", int), ("reported", str))


def access_for(reports: Sequence[Report]) -> Access:
    merges = any(notes.metadata for report in reports for _, notes in report.values())
    return Access.TRANSACTION if merges else Access.ONE_WRITE


def store(reports: Sequence[Report]) -> Operation[list[set[int]]]:
    """Each report is given the ids of all the jobs that were written."""
    latest = {id: noted for report in reports for id, noted in report.items()}
    write = _set_progress if access_for(reports) is Access.ONE_WRITE else _merge
    return [(yield from write(latest))] * len(reports)


def _set_progress(report: Report) -> Operation[set[int]]:
    reported = [(id, token, notes.progress) for id, (token, notes) in report.items()]
    found = yield from query(
        """
        UPDATE {jobs} SET progress = coalesce(reported, progress) FROM (
            SELECT job, reported FROM :reported AS reports CROSS JOIN {jobs}
            WHERE {id = job} AND token = claim AND state = 'running' {skip_locked}
        ) AS held WHERE {id = job} RETURNING id
        """,
        reported=Batch.of_rows(_COLUMNS, reported),
    )
    return {id for (id,) in found}


def _merge(report: Report) -> Operation[set[int]]:
    _, locked, _ = yield from rows.lock(report)
    held = [row for id, row in locked.items() if holds(row, report[id][0])]
    yield from rows.save((row, transitions.noted(row, report[row.id][1])) for row in held)
    return {row.id for row in held}
