"""What handlers have logged. A job keeps its latest lines, over all of its attempts."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from typing import NamedTuple

from queue_runtime.driver import Batch
from queue_runtime.operations.wait_reason import Repair
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, chunks, execute, query
from queue_runtime.values import moment

MAX_LINES = 1000
MAX_MESSAGE = 4000


@dataclass(frozen=True, slots=True)
class LogLine:
    """One record. `level` is a name such as "INFO", and `message` ends with any traceback."""

    attempt: int
    at: datetime
    level: str
    logger: str
    message: str


class Line(NamedTuple):
    """The claim's `token` and the line's `number` give the order, and make a repeat harmless."""

    job_id: int
    token: int
    number: int
    attempt: int
    logged_at: int
    level: str
    logger: str
    message: str


_COLUMNS = tuple(Line.__annotations__.items())
_NAMES = ", ".join(Line._fields)


def store(lines: Sequence[Line]) -> Operation[None]:
    for some in chunks(lines):
        yield from query(
            f"""
            INSERT INTO {{logs}} ({_NAMES}) SELECT {_NAMES} FROM :lines AS lines
            WHERE EXISTS (SELECT 1 FROM {{jobs}} WHERE id = lines.job_id) ON CONFLICT DO NOTHING
            """,
            lines=Batch.of_rows(_COLUMNS, some),
        )
    if may_overflow := {line.job_id for line in lines if line.token > 1 or line.number > MAX_LINES}:
        yield from _trim(sorted(may_overflow))


def _trim(ids: list[int]) -> Operation[None]:
    full = yield from query(
        f"SELECT job_id FROM {{logs}} WHERE job_id IN :ids GROUP BY job_id"
        f" HAVING count(*) > {MAX_LINES}",
        ids=ids,
    )
    for (id,) in full:
        yield from query(
            f"""
            DELETE FROM {{logs}} WHERE job_id = :id AND (token, number) <= (
                SELECT token, number FROM {{logs}} WHERE job_id = :id
                ORDER BY token DESC, number DESC LIMIT 1 OFFSET {MAX_LINES}
            )
            """,
            id=id,
        )


def of_job(id: int) -> Operation[list[LogLine]]:
    found = yield from query(
        "SELECT attempt, logged_at, level, logger, message FROM {logs}"
        " WHERE job_id = :id ORDER BY token, number",
        id=id,
    )
    if not found:
        yield from rows.get(id)
    return [LogLine(attempt, moment(at), *rest) for attempt, at, *rest in found]


def forget(ids: Sequence[int]) -> Operation[None]:
    yield from execute("DELETE FROM {logs} WHERE job_id IN :ids", ids=list(ids))


def sweep() -> Operation[list[Repair]]:
    """Remove the lines of jobs that were deleted by hand."""
    found = yield from query(
        """
        SELECT job_id FROM (SELECT DISTINCT job_id FROM {logs}) AS logged
        WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE id = logged.job_id)
        """
    )
    return [Repair(partial(forget, ids)) for ids in chunks([id for (id,) in found])]
