"""Finding the job that kills its workers, among those that merely die with it.

`Row.crashes` counts the workers that have died under a job since it last survived an attempt. One
crash says nothing, since hosts do fail. After two the job is a suspect, and is run in isolation: a
worker starts one suspect at a time. After three, the worker runs nothing else beside it.
"""

from queue_runtime.model.row import Failure, Row

SUSPECT = 2
SOLITARY = 3
_MOST_CRASHES_COUNTED = 7
_EXCUSES = 10
"""A culprit that no worker ever runs alone must not be excused for ever."""

_EXPIRED = Failure("the lease expired: its worker died or lost the database")
_EXCUSED = Failure(f"{_EXPIRED.message}, again; other jobs ran beside it, so no attempt is used")
_BLAMED = Failure(
    "the lease expired: the job killed its worker, or blocked its event loop. It has happened"
    " before, and no other job was running there. With process=True it would fail alone"
)


def is_suspect(row: Row) -> bool:
    return (row.crashes or 0) >= SUSPECT


def is_solitary(row: Row) -> bool:
    return (row.crashes or 0) >= SOLITARY


def is_excused(row: Row, alone: bool) -> bool:
    """Whether one more crash uses no attempt, because it may well be another job's doing."""
    return not alone and 0 < (row.crashes or 0) < _EXCUSES


def failure_of(row: Row, alone: bool) -> Failure:
    if row.crashes and alone:
        return _BLAMED
    return _EXCUSED if is_excused(row, alone) else _EXPIRED


def isolation_seconds(row: Row, lease: float) -> float:
    """For how long a suspect holds others back, so that long jobs are not run one after another.

    It grows with each crash, until it covers the time that a slow culprit needs.
    """
    return lease * 4.0 ** (min(row.crashes or 0, _MOST_CRASHES_COUNTED) - SOLITARY)
