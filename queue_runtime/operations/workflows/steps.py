"""Reading and writing a job's steps, sleeps, waits and gathers."""

from collections.abc import Collection, Sequence
from itertools import starmap
from operator import itemgetter
from typing import NamedTuple

from queue_runtime.driver import Access, Batch
from queue_runtime.errors import ClaimLost
from queue_runtime.model.outcomes import Suspended
from queue_runtime.model.row import Row
from queue_runtime.model.workflows.records import Record, StepState
from queue_runtime.model.workflows.views import Step, step_of
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, query

_COLUMNS = (
    ("job", int),
    ("claim", int),
    ("name", str),
    ("kind", str),
    ("state", str),
    ("result", str),
    ("error", str),
    ("attempts", int),
    ("signal", str),
    ("started_at", int),
    ("due_at", int),
    ("took", int),
)
_INSERT = """
    INSERT INTO {steps} (
        job_id, token, name, kind, state, result, error, attempts, signal, started_at, due_at,
        finished_at
    )
    SELECT job, claim, name, kind, state, result, error, attempts, signal,
        coalesce(started_at, moment - took), due_at, moment
    FROM (SELECT {now} AS moment) AS clock CROSS JOIN :records AS new WHERE true
    ON CONFLICT (job_id, name) DO NOTHING
"""
_IS_HELD = "{id = job} AND token = claim AND state = 'running'"
_HELD = f"SELECT id, token FROM :claims AS claims CROSS JOIN {{jobs}} WHERE {_IS_HELD} "
# With the lock in a join instead, Citus would run this in parts, and fail.
_INSERT_IF_HELD = _INSERT.replace(
    "WHERE true", f"WHERE EXISTS (SELECT 1 FROM {{jobs}} WHERE {_IS_HELD} {{skip_locked}})"
)


class StepWrite(NamedTuple):
    """What the holder of one claim stores at once: usually, one completed step."""

    job: int
    token: int
    records: Sequence[Record]
    forgotten: Collection[str] = ()
    """The names whose rows are deleted first, as those of records that have changed are."""

    @property
    def only_adds(self) -> bool:
        return not (self.forgotten or any(record.signal_id for record in self.records))


def load(job_id: int) -> Operation[dict[str, Record]]:
    """By name, in the order in which they were stored."""
    return (yield from load_together([job_id]))[0]


def load_together(ids: Sequence[int]) -> Operation[list[dict[str, Record]]]:
    found = yield from query(
        """
        SELECT name, kind, state, result, error, attempts, signal, started_at, due_at,
            finished_at, position, job_id
        FROM {steps} WHERE job_id IN :ids
        """,
        ids=list(ids),
    )
    by_job: dict[int, dict[str, Record]] = {id: {} for id in ids}
    for *values, job_id in sorted(found, key=itemgetter(-2)):
        record = Record(*values)
        by_job[job_id][record.name] = record
    return [dict(by_job[id]) for id in ids]


def of_job(job_id: int) -> Operation[list[Step]]:
    yield from rows.get(job_id)
    records = (yield from load(job_id)).values()
    return [step_of(record) for record in records if record.state != StepState.RAISED]


def access_for(writes: Sequence[StepWrite]) -> Access:
    return Access.ONE_WRITE if all(write.only_adds for write in writes) else Access.TRANSACTION


def store_together(writes: Sequence[StepWrite]) -> Operation[list[bool]]:
    """Whether each was written. One that was not may be locked: give it to `store` to find out."""
    if access_for(writes) is Access.TRANSACTION:
        return (yield from lock_and_store(writes))
    records = [(write, record) for write in writes for record in write.records]
    added = yield from query(f"{_INSERT_IF_HELD} RETURNING job_id, token", records=_batch(records))
    written = set(map(tuple, added))
    return [(write.job, write.token) in written for write in writes]


def lock_and_store(writes: Sequence[StepWrite]) -> Operation[list[bool]]:
    """The same in a transaction. No insert reads a job, so no node numbers a `position` itself."""
    held = yield from store(writes, wait=False)
    return [(write.job, write.token) in held for write in writes]


def store(writes: Sequence[StepWrite], *, wait: bool) -> Operation[set[tuple[int, int]]]:
    """Gives the ids and tokens that were written for. The rest are lost, or locked unless `wait`.

    Doing it twice is harmless, so a write whose reply was lost can be repeated.
    """
    held = yield from _held(writes, "{for_update}" if wait else "{skip_locked}")
    writes = [write for write in writes if (write.job, write.token) in held]
    yield from _write(writes)
    return held


def store_in_transaction(write: StepWrite) -> Operation[bool]:
    """For the application's transaction, whose step is the last of the records.

    The job is not locked, since that transaction may stay open for long. Of two workers that both
    believe they hold it, the table's key lets one store the step. The other is given False.
    """
    if not (yield from _held([write], "{pin}")):
        raise lost(write.job)
    *earlier, step = write.records
    yield from _write(
        [StepWrite(write.job, write.token, earlier, {*write.forgotten} - {step.name})]
    )
    yield from query(
        "DELETE FROM {steps} WHERE job_id = :id AND name = :name AND state <> 'completed'",
        id=write.job,
        name=step.name,
    )
    return bool((yield from query(f"{_INSERT} RETURNING 1", records=_batch([(write, step)]))))


def lost(job_id: int) -> ClaimLost:
    return ClaimLost(f"job {job_id} is no longer held by this attempt, so it cannot write")


def suspend(suspended: Sequence[tuple[Row, Suspended]]) -> Operation[None]:
    """Store what locked jobs now wait for. The failures that they have got past stay for good."""
    yield from _write(
        [StepWrite(job.id, job.token, how.records, how.outdated) for job, how in suspended]
    )
    if ids := [job.id for job, how in suspended if how.has_caught]:
        yield from query(
            "UPDATE {steps} SET state = 'caught' WHERE job_id IN :ids AND state = 'raised'", ids=ids
        )


def forget(names: Collection[tuple[int, str]]) -> Operation[None]:
    """`names` has pairs of a job's id and a step's name."""
    if names:
        yield from query(
            """
            DELETE FROM {steps} WHERE (job_id, name) IN (SELECT job, step FROM :keys AS old)
            """,
            keys=Batch.of_rows((("job", int), ("step", str)), names),
        )


def _held(writes: Sequence[StepWrite], lock: str) -> Operation[set[tuple[int, int]]]:
    claims = Batch.of_rows((("job", int), ("claim", int)), {(w.job, w.token) for w in writes})
    return {(id, token) for id, token in (yield from query(_HELD + lock, claims=claims))}


def _write(writes: Sequence[StepWrite]) -> Operation[None]:
    records = [(write, record) for write in writes for record in write.records]
    yield from forget([(write.job, name) for write in writes for name in write.forgotten])
    if records:
        yield from query(_INSERT, records=_batch(records))
    if taken := [(record.signal_id, record.name) for _, record in records if record.signal_id]:
        yield from query(
            "UPDATE {signals} SET taken_by = step FROM :taken AS taken WHERE id = signal",
            taken=Batch.of_rows((("signal", int), ("step", str)), taken),
        )


def _batch(records: Sequence[tuple[StepWrite, Record]]) -> Batch:
    def values(write: StepWrite, r: Record) -> tuple[object, ...]:
        stored = (r.kind, r.state, r.result, r.error, r.attempts, r.signal, r.started_at, r.due_at)
        return write.job, write.token, r.name, *stored, r.took

    return Batch.of_rows(_COLUMNS, list(starmap(values, records)))
