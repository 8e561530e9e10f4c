"""Sending signals to jobs, and listing them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from queue_runtime.driver import Batch
from queue_runtime.errors import JobNotFound, JobStateError
from queue_runtime.model.flows.views import Signal
from queue_runtime.model.job import job_of
from queue_runtime.model.payloads import check_size, encode, read
from queue_runtime.model.row import Row
from queue_runtime.model.values import check_key, check_name, moment
from queue_runtime.operations.waits.signals import wake_up
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Effects
from queue_runtime.storage.operation import Operation, query

MAX_UNREAD = 1_000
"""Of all names together, for one job."""
_COLUMNS = (("job", int), ("signal", str), ("payload", str), ("once", str))


class Message(NamedTuple):
    name: str
    value: str
    key: str | None


def message(name: object, value: object, key: object, max_payload: int) -> Message:
    checked = check_name(name, "a signal's name")
    what = f"the value of signal {checked!r}"
    if isinstance(key, int) and not isinstance(key, bool):  # as the ids of events often are
        key = str(key)
    text = check_size(encode(value, what), max_payload, what)
    return Message(checked, text, None if key is None else check_key(key, "a signal's key"))


def send(id: int, message: Message) -> Operation[Row]:
    """The job is not locked, so the sender's open transaction holds nothing up."""
    sent = yield from _insert([(id, message)])
    if not (found := (yield from rows.fetch([id]))):
        raise JobNotFound(id)
    job = found[0]
    if sent or (message.key and (yield from _has_key(id, message.key))):
        return job
    if job.is_final:
        problem = f"is {job.state}, so it will never read the signal {message.name!r}"
    else:
        problem = (
            f"has {MAX_UNREAD:,} unread signals, which is the limit, so {message.name!r} was not"
            " sent. Send it again once the job has read some"
        )
    raise JobStateError(f"job {id} {problem}", job_of(job))


def send_together(sends: Sequence[tuple[int, Message]]) -> Operation[list[Row | None]]:
    """For each, the job if it was sent. The others, and a job's second, are left for `send`."""
    first = {id: index for index, (id, _) in reversed(list(enumerate(sends)))}
    sent = yield from _insert([sends[index] for index in sorted(first.values())])
    jobs = {first[job.id]: job for job in (yield from rows.fetch(sent))}
    return [jobs.get(index) for index in range(len(sends))]


def broadcast(message: Message, jobs: list[Row], now: int) -> Operation[list[int]]:
    """A bulk action. It skips the jobs that `send` would refuse or ignore."""
    return (yield from _insert([(job.id, message) for job in jobs])) if jobs else []


def _insert(sends: Sequence[tuple[int, Message]]) -> Operation[list[int]]:
    found = yield from query(
        f"""
        INSERT INTO {{signals}} (job_id, name, value, key, sent_at)
        SELECT job, signal, payload, once, {{now}} FROM :sends AS sends CROSS JOIN {{jobs}}
        WHERE {{in_sequence}} AND {{id = job}} AND finalized_at IS NULL AND (
            SELECT count(*) FROM {{signals}} WHERE job_id = job AND taken_by IS NULL
        ) < {MAX_UNREAD}
        ON CONFLICT (job_id, key) DO NOTHING RETURNING job_id
        """,
        sends=Batch.of_rows(_COLUMNS, [(id, *message) for id, message in sends]),
    )
    yield Effects(*(wake_up(id) for (id,) in found))
    return [id for (id,) in found]


def _has_key(id: int, key: str) -> Operation[bool]:
    sql = "SELECT 1 FROM {signals} WHERE job_id = :id AND key = :key"
    return bool((yield from query(sql, id=id, key=key)))


def of_job(id: int) -> Operation[list[Signal]]:
    yield from rows.get(id)
    found = yield from query(
        """
        SELECT id, name, value, key, sent_at, taken_by, error FROM {signals} WHERE job_id = :id
        """,
        id=id,
    )
    return [
        Signal(name, read(value, Any, None), key, moment(sent_at), taken_by, error)
        for _, name, value, key, sent_at, taken_by, error in sorted(map(tuple, found))
    ]
