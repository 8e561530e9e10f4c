"""Reading and writing a job's steps, sleeps, waits and gathers."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter
from typing import NamedTuple

from msgspec import Struct

from queue_runtime.arguments.payloads import json_text, read
from queue_runtime.driver import Access, Batch
from queue_runtime.errors import ClaimLost
from queue_runtime.model.outcomes import Suspended
from queue_runtime.model.row import Row
from queue_runtime.model.workflows.records import UNKNOWN, Record, StepState
from queue_runtime.model.workflows.views import Step, step_of
from queue_runtime.operations.workflows import requests, undo
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Effects
from queue_runtime.storage.operation import Operation, execute, query, transaction

_STORED = {
    "name": str,
    "kind": str,
    "state": str,
    "result": str,
    "error": str,
    "attempts": int,
    "signal": str,
    "started_at": int,
    "due_at": int,
    "sequence": int,
    "code": str,
    "fingerprint": str,
    "required": int,
    "rests_on": str,
    "inside": str,
    "children": int,
    "failures": int,
    "expects": str,
    "request": str,
    "undo": str,
}
"""The first fields of `Record`, in their order."""
_NAMES = ", ".join(_STORED)
_PLAIN = (
    "name",
    "state",
    "result",
    "attempts",
    "sequence",
    "code",
    "fingerprint",
    "required",
    "undo",
)
"""All that a record has if it `is_plain`, besides its kind."""
_REPLACED = (*list(_STORED)[1:], "token", "finished_at")
_KEPT = {
    "undo": "coalesce(excluded.undo, earlier.undo)",
    "result": "coalesce(excluded.result, CASE earlier.kind WHEN 'step' THEN earlier.result END)",
}
"""A step that was given up may end after the write that says so has been prepared."""
_IF_LATER = """
    WHERE coalesce(earlier.sequence, 0) <= coalesce(excluded.sequence, 0) AND (
        earlier.state <> 'completed' OR earlier.kind <> 'step' OR earlier.result = excluded.result
    )
"""
_IS_HELD = "{id = job} AND token = claim AND state = 'running'"
_HELD = f"SELECT id, token FROM :claims AS claims CROSS JOIN {{jobs}} WHERE {_IS_HELD} "
# With the lock in a join instead, Citus would run the statement in parts, and fail.
_IF_HELD = f"EXISTS (SELECT 1 FROM {{jobs}} WHERE {_IS_HELD} {{skip_locked}})"


class _Upsert:
    """A record's later form replaces its earlier one, so writes may repeat or overtake each other.

    Only a step's result stays, since another attempt's transaction may have committed it.
    """

    def __init__(self, sent: Collection[str], **computed: str) -> None:
        self._columns = (
            ("job", int),
            ("claim", int),
            *((c, _STORED[c]) for c in sent),
            ("took", int),
        )
        self._values = attrgetter(*sent, "took")
        selected = {column: column for column in sent} | computed
        self.sql = f"""
            INSERT INTO {{steps}} AS earlier (job_id, token, {", ".join(selected)}, finished_at)
            SELECT job, claim, {", ".join(selected.values())}, moment
            FROM (SELECT {{now}} AS moment) AS clock CROSS JOIN :records AS new WHERE true
            ON CONFLICT (job_id, name) DO UPDATE SET
                {", ".join(f"{c} = {_KEPT.get(c, f'excluded.{c}')}" for c in _REPLACED)}
        """
        if_held = self.sql.replace("WHERE true", f"WHERE {_IF_HELD}")
        self._if_held = f"{if_held} {_IF_LATER} RETURNING job_id, token"

    def batch(self, records: Iterable[tuple["StepWrite", Record]]) -> Batch:
        values = self._values
        return Batch.of_rows(self._columns, [(w.job, w.token, *values(r)) for w, r in records])

    def if_held(
        self, writes: Sequence["StepWrite"], records: Iterable[tuple["StepWrite", Record]]
    ) -> Operation[list[bool]]:
        written = set(map(tuple, (yield from query(self._if_held, records=self.batch(records)))))
        return [(write.job, write.token) in written for write in writes]


_ANY_RECORD = _Upsert(_STORED, started_at="coalesce(started_at, moment - took)")
_PLAIN_RECORD = _Upsert(_PLAIN, kind="'step'", started_at="moment - took")


class StepWrite(Struct, gc=False):
    """What the holder of one claim stores at once: usually, one completed step."""

    job: int
    token: int
    records: Sequence[Record]
    resets_attempts: bool = False
    """Whether the job is to count this attempt as its first."""

    @property
    def is_one_statement(self) -> bool:
        does_more = any(
            r.signal_id or r.is_reply or r.is_left_to_undo or r.unmarks for r in self.records
        )
        return len(self.records) == 1 and not (self.resets_attempts or does_more)


def load(job_id: int) -> Operation[dict[str, Record]]:
    """By name, in the order of their last change."""
    return (yield from load_together([job_id]))[0]


def load_together(ids: Sequence[int]) -> Operation[list[dict[str, Record]]]:
    sql = f"""
        SELECT job_id, {_NAMES}, finished_at, position, undone_by
        FROM {{steps}} WHERE job_id IN :ids
    """
    found = [(job, Record(*values)) for job, *values in (yield from query(sql, ids=list(ids)))]
    by_job: dict[int, dict[str, Record]] = {id: {} for id in ids}
    for job, record in sorted(found, key=lambda pair: (pair[1].sequence or 0, pair[1].position)):
        by_job[job][record.name] = record
    return [dict(by_job[id]) for id in ids]


def of_job(job_id: int) -> Operation[list[Step]]:
    yield from rows.get(job_id)
    records = (yield from load(job_id)).values()
    calls = (r for r in records if not r.is_hidden and r.state != StepState.BEGUN)
    return list(map(step_of, calls))


class RunningStep(NamedTuple):
    """A step has no record until it ends, so its worker lists the slow ones on its own row."""

    job: int
    token: int
    name: str
    started_at: int


def store_running(worker: str, steps: Sequence[RunningStep]) -> Operation[None]:
    text = json_text(steps)
    yield from query("UPDATE {workers} SET steps = :text WHERE id = :id", text=text, id=worker)


def running(job: Row) -> Operation[dict[str, int]]:
    """When each of the steps that a job is running began."""
    if job.worker is None:
        return {}
    found = yield from query("SELECT steps FROM {workers} WHERE id = :id", id=job.worker)
    listed = [step for (text,) in found for step in read(text, list[RunningStep], ())]
    if not (own := [step for step in listed if (step.job, step.token) == (job.id, job.token)]):
        return {}
    stored = yield from load(job.id)
    return {
        step.name: step.started_at
        for step in own
        if not ((record := stored.get(step.name)) and record.is_result)
    }


def access_for(writes: Sequence[StepWrite]) -> Access:
    are_simple = all(write.is_one_statement for write in writes)
    return access_for_plain(writes) if are_simple else Access.TRANSACTION


def access_for_plain(writes: Sequence[StepWrite]) -> Access:
    """One statement tries a job's lock anew for each record, so of two it could store just one."""
    are_apart = len({write.job for write in writes}) == len(writes)
    return Access.ONE_WRITE if are_apart else Access.TRANSACTION


def store_together(writes: Sequence[StepWrite]) -> Operation[list[bool]]:
    """Whether each was written. One that was not may be locked: give it to `store` to find out."""
    if access_for(writes) is Access.TRANSACTION:
        held = yield from store(writes, wait=False)
        return [(write.job, write.token) in held for write in writes]
    return (yield from _ANY_RECORD.if_held(writes, _latest(writes)))


def store_plain(writes: Sequence[StepWrite]) -> Operation[list[bool]]:
    """`store_together` with fewer columns, for writes that are each one plain record."""
    if access_for_plain(writes) is Access.TRANSACTION:
        return store_together(writes)
    return _PLAIN_RECORD.if_held(writes, [(write, write.records[0]) for write in writes])


def store(writes: Sequence[StepWrite], *, wait: bool) -> Operation[set[tuple[int, int]]]:
    """Gives the ids and tokens that were written for. The rest are lost, or locked unless `wait`.

    Doing it twice is harmless, so a write whose reply was lost can be repeated.
    """
    held = yield from _held(writes, "{for_update}" if wait else "{skip_locked}")
    writes = [write for write in writes if (write.job, write.token) in held]
    yield from insert(writes)
    return held


def store_in_transaction(write: StepWrite) -> Operation[bool]:
    """For the application's transaction, whose step is the last of the records.

    The job is not locked, since that transaction may stay open for long. Of two workers that both
    believe they hold it, the table's key lets one store the step. The other is given False.
    """
    if not (yield from _held([write], "{pin}")):
        raise lost(write.job)
    *earlier, step = write.records
    yield from insert([StepWrite(write.job, write.token, earlier)])
    sql = f"{_ANY_RECORD.sql} WHERE earlier.state <> 'completed' RETURNING 1"
    is_first = bool((yield from query(sql, records=_ANY_RECORD.batch([(write, step)]))))
    if step.is_left_to_undo:
        yield from undo.enqueue_left_behind([(write.job, step.name)])
    elif step.undo and not (yield from transaction()).excludes_others:
        yield Effects(undo.wake_up(write.job))  # in case the job ends before this commits
    return is_first


def lost(job_id: int) -> ClaimLost:
    return ClaimLost(f"job {job_id} is no longer held by this attempt, so it cannot write")


def suspend(suspended: Sequence[tuple[Row, Suspended]]) -> Operation[None]:
    """Store what locked jobs now wait for."""
    return insert([StepWrite(job.id, job.token, how.records) for job, how in suspended])


def forget(names: Collection[tuple[int, str]]) -> Operation[None]:
    """`names` has pairs of a job's id and a step's name."""
    if names:
        yield from query(
            """
            DELETE FROM {steps} WHERE (job_id, name) IN (SELECT job, step FROM :keys AS old)
            """,
            keys=Batch.of_rows((("job", int), ("step", str)), names),
        )


def accept_changes(job_id: int) -> Operation[None]:
    """Have replays take a job's records as they would those of other code."""
    yield from query("UPDATE {steps} SET code = NULL WHERE job_id = :id", id=job_id)


def _held(writes: Sequence[StepWrite], lock: str) -> Operation[set[tuple[int, int]]]:
    claims = Batch.of_rows((("job", int), ("claim", int)), {(w.job, w.token) for w in writes})
    return {(id, token) for id, token in (yield from query(_HELD + lock, claims=claims))}


def insert(writes: Sequence[StepWrite]) -> Operation[None]:
    yield from _unmark([(w.job, r.name) for w in writes for r in w.records if r.unmarks])
    if records := _latest(writes):
        yield from execute(_ANY_RECORD.sql + _IF_LATER, records=_ANY_RECORD.batch(records))
    yield from undo.enqueue_left_behind({(w.job, r.name) for w, r in records if r.is_left_to_undo})
    if taken := [(r.signal_id, r.name if r.is_result else None) for _, r in records if r.signal_id]:
        yield from execute(
            "UPDATE {signals} SET taken_by = step, error = NULL FROM :taken AS t WHERE id = signal",
            taken=Batch.of_rows((("signal", int), ("step", str)), taken),
        )
    if replies := [record for _, record in records if record.is_reply]:
        yield from requests.store_replies(replies)
    if ids := [write.job for write in writes if write.resets_attempts]:
        yield from execute("UPDATE {jobs} SET attempt = 1 WHERE id IN :ids", ids=ids)


def _unmark(steps: Collection[tuple[int, str]]) -> Operation[None]:
    for job, name in steps:
        marked = "job_id = :job AND name = :name AND undo = :unknown AND undone_by IS NULL"
        where = {"job": job, "name": name, "unknown": UNKNOWN}
        yield from execute(f"DELETE FROM {{steps}} WHERE {marked} AND state = 'begun'", **where)
        yield from execute(f"UPDATE {{steps}} SET undo = NULL WHERE {marked}", **where)


def _latest(writes: Sequence[StepWrite]) -> list[tuple[StepWrite, Record]]:
    """One statement may not change a row twice."""
    latest: dict[tuple[int, int, str], tuple[StepWrite, Record]] = {}
    for write in writes:
        for record in (record for record in write.records if not record.unmarks):
            key = write.job, write.token, record.name
            if key not in latest or (latest[key][1].sequence or 0) <= (record.sequence or 0):
                latest[key] = write, record
    return list(latest.values())
