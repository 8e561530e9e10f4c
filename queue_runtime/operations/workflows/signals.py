"""Signals and timers: sending and listing signals, and waking the jobs that are suspended for one.

Waking only makes a job run again. What each wait then gives is decided by the replay, which alone
holds the claim, so a signal and a timeout cannot both win.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from queue_runtime.arguments.payloads import check_size, encode, read
from queue_runtime.driver import Batch
from queue_runtime.errors import InvalidInput, JobNotFound, JobStateError
from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say, time_text
from queue_runtime.model.job import job_of
from queue_runtime.model.row import Row, Wait
from queue_runtime.model.workflows import stored_errors
from queue_runtime.model.workflows.records import StepKind, StepState, Unread, WaitStatus
from queue_runtime.model.workflows.signal_types import misfit
from queue_runtime.model.workflows.views import Signal
from queue_runtime.operations.wait_reason import Repair, WaitReason, waking
from queue_runtime.storage import rows
from queue_runtime.storage.effects import SOON, Change, Effects, WakeUp, ends
from queue_runtime.storage.operation import (
    BATCH_SIZE,
    Operation,
    committing,
    execute,
    query,
    together,
)
from queue_runtime.values import check_key, check_name, moment

KEY_SUBJECT = "key"
"""What the wake-ups of `by_key.Keys` are stored under."""

_EXPLAINED = 5
_AWAITED = """
    SELECT DISTINCT unread.job_id FROM {signals} AS unread WHERE taken_by IS NULL AND EXISTS (
        SELECT 1 FROM {steps}
        WHERE job_id = unread.job_id AND state = 'waiting' AND signal = unread.name
            AND name = coalesce(unread.for_wait, name)
    )
"""
_ASTRAY = """
    SELECT DISTINCT job_id, flow_kind, flow_key FROM {signals} AS unread
    WHERE taken_by IS NULL AND CASE WHEN kept_until IS NULL THEN NOT EXISTS (
        SELECT 1 FROM {jobs} WHERE id = unread.job_id AND (finalized_at IS NULL OR flow_key IS NULL)
    ) ELSE EXISTS (SELECT 1 FROM {jobs} WHERE kind = flow_kind AND held_key = flow_key) END
"""


class Sleep(WaitReason):
    """It needs no wake-up: the leader finds `wait_until` as it finds delayed jobs."""

    name = Wait.SLEEP

    def explain(self, job: Row) -> Operation[Explanation | None]:
        return _explain(job, Reason.SLEEPING)


class Signals(WaitReason):
    name = Wait.SIGNAL
    subject = "signal"

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        """A signal may have come while the job was running."""
        for old, new in changes:
            if _listens(new) and old.state and old.waits != new.waits:
                yield wake_up(new.id)
            if old.awaited and old.unique_key and ends(old, new):
                yield key_wake_up(old.kind, old.unique_key)

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        """The sender and the suspension each take the job's lock, so the later sees both."""
        ids = {int(wake_up.target) for wake_up in wake_ups}
        (now, jobs, busy), awaited = yield from together(
            rows.lock(ids), query(f"{_AWAITED} AND job_id IN :ids", ids=list(ids))
        )
        yield Effects(*(wake_up(id, SOON) for id in busy))
        if gone := ids - jobs.keys() - busy:  # while their sender's transaction was open
            yield from self.forget(list(gone))
        listening = [jobs[id] for (id,) in awaited if id in jobs and _listens(jobs[id])]
        yield from rows.save((job, transitions.resumed(job, now)) for job in listening)

    def explain(self, job: Row) -> Operation[Explanation | None]:
        return _explain(job, Reason.SIGNAL)

    def sweep(self) -> Operation[list[Repair]]:
        awaited = yield from query(_AWAITED)
        astray = yield from query(_ASTRAY)
        return waking(
            [wake_up(id) for (id,) in awaited]
            + [key_wake_up(kind, key) if key else wake_up(id) for id, kind, key in astray]
        )

    def forget(self, ids: Sequence[int]) -> Operation[None]:
        """One that is to start another job stays until it has."""
        yield from execute(
            """
            DELETE FROM {signals}
            WHERE job_id IN :ids AND (flow_key IS NULL OR taken_by IS NOT NULL)
            """,
            ids=list(ids),
        )


def wake_up(job_id: int, delay: int | None = None) -> WakeUp:
    return WakeUp(Signals.subject, str(job_id), delay=delay)


def key_wake_up(kind: str, unique_key: str | None, delay: int | None = None) -> WakeUp:
    return WakeUp(KEY_SUBJECT, encode((kind, unique_key), "a key"), delay=delay)


def key_of(wake_up: WakeUp) -> rows.Key:
    key: rows.Key = read(wake_up.target, tuple[str, str], ("", ""))
    return key


def _listens(job: Row) -> bool:
    """One branch of a handler can wait for a signal while another waits for children."""
    return job.waits == Wait.SIGNAL or (job.waits == Wait.CHILDREN and bool(job.attempted_at))


def wake_due() -> Operation[int]:
    """Move on some of the jobs whose sleep or timeout has come, and give how many."""
    due = yield from query(
        f"""
        SELECT {rows.WITHOUT_ARGS}, {{now}} FROM {{jobs}} WHERE wait_until <= {{now}}
        ORDER BY wait_until LIMIT {BATCH_SIZE} {{skip_locked}}
        """
    )
    jobs = [(Row(*values[:-1]), values[-1]) for values in due]
    yield from rows.save((job, transitions.resumed(job, now)) for job, now in jobs)
    return len(jobs)


class Ask(NamedTuple):
    """The signals and the rounds of children that a running job waits for."""

    job: int
    waits: Mapping[str, str]
    """The signal of each wait, by its name."""
    rounds: Collection[str]


def wait_statuses(asks: Sequence[Ask]) -> Operation[list[WaitStatus]]:
    """One statement reads the time and the signals, so no timeout passes over a stored signal."""
    wanted = [
        (n, ask.job, *wait)
        for n, ask in enumerate(asks)
        for wait in ask.waits.items() or [("", "")]
    ]
    found = yield from query(
        """
        SELECT {now}, asker, wait, id, sent_at, value, request
        FROM :names AS names LEFT JOIN {signals} ON id = (
            SELECT id FROM {signals} WHERE job_id = job AND name = wanted AND taken_by IS NULL
                AND wait = coalesce(for_wait, wait)
            ORDER BY id LIMIT 1
        )
        """,
        names=Batch.of_rows((("asker", int), ("job", int), ("wait", str), ("wanted", str)), wanted),
    )
    unread: list[dict[str, Unread]] = [{} for _ in asks]
    for _, asker, name, id, sent_at, value, request in found:
        if id:
            unread[asker][name] = Unread(id, sent_at, value, request)
    answers = []
    for ask, signals in zip(asks, unread, strict=True):
        rounds = yield from _ends_of_rounds(ask.job, ask.rounds)
        answers.append(WaitStatus(found[0][0], signals, rounds))
    return answers


def _ends_of_rounds(job_id: int, rounds: Collection[str]) -> Operation[dict[str, int | None]]:
    if not rounds:
        return {}
    found = yield from query(
        """
        SELECT round, CASE WHEN count(*) = count(finalized_at) THEN max(finalized_at) END
        FROM {jobs} WHERE parent_id = :job AND round IN :rounds GROUP BY round
        """,
        job=job_id,
        rounds=list(rounds),
    )
    return {round: ended for round, ended in found}


def set_aside(claimed: Row, signal_id: int, wait: str, error: str) -> Operation[bool]:
    """Gives False if the claim is lost."""
    found = yield from query(
        """
        UPDATE {signals} SET taken_by = :wait, error = :error WHERE id = :id AND EXISTS (
            SELECT 1 FROM {jobs} WHERE id = :job AND token = :token AND state = 'running'
            {for_update}
        ) RETURNING id
        """,
        id=signal_id,
        wait=wait,
        error=error,
        job=claimed.id,
        token=claimed.token,
    )
    return bool(found)


def with_unread(ids: Collection[int]) -> Operation[list[int]]:
    sql = "SELECT DISTINCT job_id FROM {signals} WHERE job_id IN :ids AND taken_by IS NULL"
    return [id for (id,) in (yield from query(sql, ids=list(ids)))] if ids else []


def set_aside_unread(ids: Collection[int]) -> Operation[None]:
    """For jobs whose arguments change. The signals keep their keys, so no repeat gets through."""
    if ids:
        yield from query(
            """
            UPDATE {signals} SET taken_by = '', error = 'it was sent before the arguments changed'
            WHERE job_id IN :ids AND taken_by IS NULL
            """,
            ids=list(ids),
        )


def _explain(job: Row, reason: Reason) -> Operation[Explanation | None]:
    text = yield from doings(job)
    return say(job, reason, text, until=job.wait_until) if text else None


def doings(job: Row) -> Operation[str]:
    """What a suspended job waits for besides children, as the rest of a sentence."""
    found = yield from query(
        """
        SELECT position, kind, name, signal, due_at, attempts, error FROM {steps}
        WHERE job_id = :id AND state = 'waiting' AND kind NOT IN ('gather', 'run')
        """,
        id=job.id,
    )
    waits = [values[1:] for values in sorted(map(tuple, found))]
    text = ", and ".join(_doing(*values) for values in waits[:_EXPLAINED])
    if more := len(waits[_EXPLAINED:]):
        text += f", and has {more:,} more waits"
    misfits = yield from query(
        """
        SELECT id, name, error FROM {signals}
        WHERE job_id = :id AND error IS NOT NULL AND taken_by IN :waits
        """,
        id=job.id,
        waits=[name for _, name, *_ in waits],
    )
    for _, name, error in sorted(map(tuple, misfits))[-1:]:
        text += f"; a signal {name!r} was set aside because {error}"
    return text


def expectations(job: Row) -> Operation[str]:
    """What the senders of an unfinished job's unread signals expect of it, as sentences."""
    ((requests, starters),) = yield from query(
        "SELECT count(request), count(flow_key) FROM {signals}"
        " WHERE job_id = :id AND taken_by IS NULL",
        id=job.id,
    )
    said = [
        (requests, "Requests that it has yet to read"),
        (starters, "Unread signals that go to a new job if it ends"),
    ]
    return "".join(f" {what}: {count:,}." for count, what in said if count)


def _doing(
    kind: str, name: str, signal: str, due_at: int | None, attempts: int, error: str | None
) -> str:
    until = "with no timeout" if due_at is None else f"until {time_text(due_at)}"
    if kind == StepKind.SLEEP:
        return f"sleeps in {name!r} {until}"
    if kind == StepKind.STEP:
        failure = stored_errors.describe(error or "").partition("\n")[0]
        return f"is backing off in step {name!r} {until}, after try {attempts} failed: {failure}"
    return f"waits{'' if signal == name else f' in {name!r}'} for the signal {signal!r} {until}"


MAX_UNREAD = 1_000
"""Of one name, for one job."""
MAX_UNREAD_IN_ALL = 10_000
"""Beyond this, a job is sent only the signals that it is waiting for."""
MESSAGE = (("signal", str), ("payload", str), ("once", str), ("asked", str), ("starts", str))
"""The columns of a `Message` in a batch."""


class Message(NamedTuple):
    name: str
    value: str
    key: str | None
    request: str | None = None
    """What its asker knows it by."""
    start: str | None = None
    """The job to enqueue if it goes unread, as a stored `NewJob`."""


def message(name: object, value: object, key: object, max_payload: int) -> Message:
    checked = check_name(name, "a signal's name")
    what = f"the value of signal {checked!r}"
    if isinstance(key, int) and not isinstance(key, bool):  # as the ids of events often are
        key = str(key)
    text = check_size(encode(value, what), max_payload, what)
    return Message(checked, text, None if key is None else check_key(key, "a signal's key"))


def send(id: int, message: Message) -> Operation[Row]:
    """The job is not locked, so the sender's open transaction holds nothing up."""
    sent, found = yield from together(_insert([(id, message)]), rows.fetch([id]))
    yield Effects(*map(wake_up, sent))
    if not found:
        raise JobNotFound(id)
    job = found[0]
    if sent or (message.key and (yield from _has_key(id, message.key))):
        return job
    raise refusal(job, message)


def refusal(job: Row, message: Message) -> JobStateError:
    if job.is_final:
        problem = f"is {job.state}, so it will never read the signal {message.name!r}"
    else:
        problem = (
            f"has {MAX_UNREAD:,} unread signals called {message.name!r}, or {MAX_UNREAD_IN_ALL:,}"
            " in all, which is the limit. Send this one again once the job has read some"
        )
    return JobStateError(f"job {job.id} {problem}", job_of(job))


OPEN_WAITS = """
    FROM {steps} AS wait WHERE state = 'waiting' AND signal IS NOT NULL AND NOT EXISTS (
        SELECT 1 FROM {signals} WHERE job_id = wait.job_id AND name = wait.signal
            AND taken_by IS NULL AND wait.name = coalesce(for_wait, wait.name)
    )
"""
"""The waits for which no signal has come."""


def answer(id: int, wait: str, value: str) -> Operation[Row]:
    """Under the job's lock, so that of two answers the second sees the first."""
    now, _, _ = yield from rows.lock([id], wait=True)
    job = yield from rows.get(id)
    found = yield from query(
        f"SELECT signal, due_at, expects {OPEN_WAITS} AND job_id = :id AND name = :wait",
        id=id,
        wait=wait,
    )
    if job.is_final or not found or (found[0][1] is not None and found[0][1] <= now):
        problem = (
            f"is {job.state}" if job.is_final else (yield from _why_closed(id, wait, bool(found)))
        )
        raise JobStateError(f"job {id} {problem}, so this answer was not sent", job_of(job))
    ((signal, _, expects),) = found
    if expects and (mistake := misfit(read(value, Any, None), read(expects, dict, {}))):
        raise InvalidInput(f"that does not fit wait {wait!r} of job {id}: {mistake}")
    yield from query(
        """
        INSERT INTO {signals} (job_id, name, value, sent_at, for_wait)
        VALUES (:id, :signal, :value, {now}, :wait)
        """,
        id=id,
        signal=signal,
        value=value,
        wait=wait,
    )
    yield Effects(wake_up(id))
    return job


def _why_closed(id: int, wait: str, is_overdue: bool) -> Operation[str]:
    sql = "SELECT state FROM {steps} WHERE job_id = :id AND name = :wait AND signal IS NOT NULL"
    states = [state for (state,) in (yield from query(sql, id=id, wait=wait))]
    if is_overdue or StepState.TIMED_OUT in states:
        return f"has timed out in {wait!r}"
    if StepState.COMPLETED in states or StepState.WAITING in states:
        return f"already has an answer to {wait!r}"
    return f"is not waiting in {wait!r}"


def send_together(sends: Sequence[tuple[int, Message]]) -> Operation[list[Row | None]]:
    """For each, the job if it was sent. The others, and a job's second, are left for `send`."""
    first = {id: index for index, (id, _) in reversed(list(enumerate(sends)))}
    yield Effects(*map(wake_up, first))
    sent, found = yield from committing(
        together(_insert([sends[index] for index in sorted(first.values())]), rows.fetch(first))
    )
    jobs = {first[job.id]: job for job in found if job.id in sent}
    return [jobs.get(index) for index in range(len(sends))]


def broadcast(message: Message, jobs: list[Row], now: int) -> Operation[list[int]]:
    """A bulk action. It skips the jobs that `send` would refuse or ignore."""
    sent = (yield from _insert([(job.id, message) for job in jobs])) if jobs else set()
    yield Effects(*map(wake_up, sent))
    return sorted(sent)


def _insert(sends: Sequence[tuple[int, Message]]) -> Operation[set[int]]:
    batch = Batch.of_rows((("job", int), *MESSAGE), [(id, *message) for id, message in sends])
    return insert(batch)


def insert(batch: Batch, source: str = ":sends") -> Operation[set[int]]:
    """`source` has a `job` and a message for each of the batch. Gives the jobs that took theirs."""
    found = yield from query(
        f"""
        INSERT INTO {{signals}} (
            job_id, name, value, key, sent_at, request, start, flow_kind, flow_key
        ) SELECT job, signal, payload, once, {{now}}, asked, starts,
            CASE WHEN starts IS NOT NULL THEN kind END,
            CASE WHEN starts IS NOT NULL THEN unique_key END
        FROM {source} AS sends CROSS JOIN {{jobs}}
        WHERE {{in_sequence}} AND {{id = job}} AND finalized_at IS NULL AND (
            SELECT count(*) FROM {{signals}}
            WHERE job_id = job AND name = sends.signal AND taken_by IS NULL
        ) < {MAX_UNREAD} AND (
            (
                SELECT count(*) FROM {{signals}} WHERE job_id = job AND taken_by IS NULL
            ) < {MAX_UNREAD_IN_ALL} OR (
                SELECT count(*) FROM {{steps}} AS step
                WHERE job_id = job AND step.state = 'waiting' AND step.signal = sends.signal
            ) > 0
        )
        ON CONFLICT (job_id, key) DO NOTHING RETURNING job_id
        """,
        sends=batch,
    )
    return {id for (id,) in found}


def _has_key(id: int, key: str) -> Operation[bool]:
    sql = "SELECT 1 FROM {signals} WHERE job_id = :id AND key = :key"
    return bool((yield from query(sql, id=id, key=key)))


def of_job(id: int, latest: int, before: int) -> Operation[list[Signal]]:
    """The ids are chosen first, so that no other signal's value is read."""
    yield from rows.get(id)
    found = yield from query(
        """
        SELECT name, value, key, sent_at, taken_by, error, for_wait, request, flow_key, id
        FROM {signals} WHERE id IN (
            SELECT id FROM {signals} WHERE job_id = :id AND id + 0 < :before
            ORDER BY id + 0 DESC LIMIT :latest
        ) ORDER BY id + 0
        """,
        id=id,
        latest=latest,
        before=before,
    )
    return [
        Signal(
            name,
            read(value, Any, None),
            key,
            moment(sent_at),
            taken_by or None,
            error,
            for_wait,
            bool(request),
            bool(flow_key) and taken_by is None,
            own,
        )
        for name, value, key, sent_at, taken_by, error, for_wait, request, flow_key, own in found
    ]
