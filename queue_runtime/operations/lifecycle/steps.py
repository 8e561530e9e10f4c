"""The stored steps of a job. A gather is a step with no result."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from queue_runtime.model.payloads import read
from queue_runtime.model.values import moment
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, query


@dataclass(frozen=True, slots=True)
class Step:
    """A stored `ctx.step`, with its result as a plain JSON value, or a `ctx.gather`."""

    name: str
    result: Any
    is_gather: bool
    finished_at: datetime


def insert(job_id: int, name: str, result: str | None) -> Operation[None]:
    yield from query(
        """
        INSERT INTO {steps} (job_id, name, result, finished_at)
        VALUES (:job_id, :name, :result, {now}) ON CONFLICT (job_id, name) DO NOTHING
        """,
        job_id=job_id,
        name=name,
        result=result,
    )


def results(job_id: int) -> Operation[dict[str, str | None]]:
    found = yield from query("SELECT name, result FROM {steps} WHERE job_id = :id", id=job_id)
    return {name: result for name, result in found}


def of_job(job_id: int) -> Operation[list[Step]]:
    yield from rows.get(job_id)
    found = yield from query(
        "SELECT name, result, finished_at FROM {steps} WHERE job_id = :id ORDER BY position",
        id=job_id,
    )
    return [Step(name, read(text, Any, None), text is None, moment(at)) for name, text, at in found]
