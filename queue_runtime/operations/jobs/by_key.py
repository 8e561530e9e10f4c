"""Finding and signalling a flow by its unique key, and starting it for a signal.

A sender locks no job, so the job may end just as the signal arrives. A signal that can start a job
therefore belongs to the key as well. Reconciling the key takes the job's lock, and either marks the
job so that its end is reconciled too, or finds that it has ended and starts the next.
"""

from collections.abc import Sequence
from itertools import product, starmap
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from queue_runtime.driver import Batch
from queue_runtime.errors import InvalidInput, JobNotFound, JobStateError, KeyNotFound
from queue_runtime.model.addresses import Address
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import Row, Wait
from queue_runtime.model.unique import DuplicateReason, EnqueueOutcome
from queue_runtime.model.workflows.views import KeptSignal
from queue_runtime.operations import published
from queue_runtime.operations.jobs import enqueue
from queue_runtime.operations.unique import Receipt
from queue_runtime.operations.wait_reason import WaitReason
from queue_runtime.operations.workflows import kept, signals
from queue_runtime.operations.workflows.kept import KEYS, WAITING_AT
from queue_runtime.operations.workflows.signals import Message
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, SOON, Effects, WakeUp
from queue_runtime.storage.operation import (
    Operation,
    committing,
    contains,
    execute,
    query,
    together,
    transaction,
)
from queue_runtime.storage.rows import Key

_HOLDS = "kind = of_kind AND held_key = of_key"
_FOLLOWS = "kind = of_kind AND held_key = 'next:' || of_key"
_HELD_IT = "kind = of_kind AND unique_key = of_key AND held_key IS NULL"
_WITH_SIGNAL_KEY = f"""
    SELECT job_id FROM {{signals}} WHERE key = once AND job_id IN {{
        SELECT id FROM {{jobs}} WHERE {_HOLDS} UNION ALL SELECT id FROM {{jobs}} WHERE {_FOLLOWS}
        UNION ALL SELECT id FROM {{jobs}} WHERE {_HELD_IT}
    }} LIMIT 1
"""


_CANDIDATES = kept.for_one(
    f"""
    SELECT {rows.COLUMNS} FROM {{jobs}} WHERE id IN {{
        SELECT id FROM {{jobs}} WHERE {_HOLDS} UNION ALL SELECT id FROM {{jobs}} WHERE {_FOLLOWS}
        UNION ALL SELECT id FROM {{jobs}} WHERE {_HELD_IT} AND finalized_at IS NULL
        UNION ALL SELECT id FROM (
            SELECT id FROM {{jobs}} WHERE {_HELD_IT} AND finalized_at > 0
            ORDER BY finalized_at DESC, id DESC LIMIT 1
        ) AS latest
    }}
    """
)


def _completed(address: Address) -> Operation[Address]:
    """One that was made without its task, with what a worker has published of that."""
    if address.given is None:
        return address
    task = (yield from published.find([address.kind])).get(address.kind)
    return address.as_published(task) if task else address


def find(address: Address) -> Operation[Row | None]:
    """The unfinished job, or else the one that ended last. A debounced job's successor counts."""
    found: list[Row] = []
    for key, kind in product(address.keys, address.kinds):
        found += starmap(Row, (yield from query(_CANDIDATES, of_kind=kind, of_key=key)))
    if job := max(found, key=_precedence, default=None):
        address.check_owner(job)
    return job


def _precedence(job: Row) -> tuple[int, ...]:
    if job.finalized_at is not None:
        return 0, job.finalized_at, job.id
    return 1, job.waits == Wait.DUPLICATE, job.held_key is not None, job.id


def get(address: Address) -> Operation[Row]:
    address = yield from _completed(address)
    if job := (yield from find(address)):
        return job
    raise KeyNotFound(str(address), len((yield from kept_for(address))))


def kept_for(address: Address) -> Operation[list[KeptSignal]]:
    address, found = (yield from _completed(address)), []
    for key in address.keys:
        found += yield from kept.find(address._replace(key=key), signals.MAX_UNREAD)
    return found


def _already_sent(address: Address, key: str | None) -> Operation[Row | None]:
    """Any stored job of this flow that was sent a signal with that key."""
    for unique_key, kind in product(address.keys, address.kinds) if key else ():
        sql = kept.for_one(_WITH_SIGNAL_KEY)
        for (id,) in (yield from query(sql, of_kind=kind, of_key=unique_key, once=key)):
            return next(iter((yield from rows.fetch([id]))), None)
    return None


# Sending


class Sent(NamedTuple):
    """`job` is None if the signal is kept. The `outcome` says whether the signal started it."""

    job: Row | None
    outcome: EnqueueOutcome = EnqueueOutcome.DUPLICATE


def send(address: Address, message: Message, keep: int | None) -> Operation[Sent]:
    """With no job and no `start`, the signal is kept for so long, or refused if that is None."""
    is_checked, address = address.given is None, (yield from _completed(address))
    if message.start and not is_checked:
        (new_job,) = yield from published.completed([_decoded(message.start)], are_roots=True)
        address.check_start(new_job.row)
    outcome = EnqueueOutcome.DUPLICATE
    while True:
        job, earlier = yield from together(find(address), _already_sent(address, message.key))
        if earlier:
            return Sent(earlier)
        if job and not job.is_final:
            id = job.id
        elif message.start:
            id, outcome, reason = yield from _start(_decoded(message.start))
            if reason not in (None, DuplicateReason.UNFINISHED):
                raise _blocked(address, (yield from rows.get(id)), reason)
            if outcome is EnqueueOutcome.INSERTED and (yield from _is_repeat(id, address, message)):
                continue
        elif job:
            raise signals.refusal(job, message)
        elif keep is None:
            raise KeyNotFound(str(address))
        else:
            address.check_owner(None)
            yield from kept.keep(address, message, keep)
            return Sent(None)
        try:
            job = yield from signals.send(id, message)
        except (JobNotFound, JobStateError) as error:
            if isinstance(error, JobStateError) and not error.job.finalized_at:
                raise
            continue  # it has ended since it was found
        if message.start:
            yield Effects(signals.key_wake_up(job.kind, job.unique_key, delay=0))
        return Sent(job, outcome)


_decoded = msgspec.json.Decoder(NewJob).decode


def _start(new_job: NewJob) -> Operation[Receipt]:
    (receipt,) = yield from enqueue.enqueue([new_job])
    assert isinstance(receipt, Receipt)
    return receipt


def _is_repeat(started: int, address: Address, message: Message) -> Operation[bool]:
    """A job may have come, read the same signal and gone since we looked. Ours is then undone."""
    earlier = yield from _already_sent(address, message.key)
    if earlier is None or earlier.id == started:
        return False
    yield Effects(changes=[((yield from rows.get(started)), NO_JOB)])
    yield from rows.remove([started])
    return True


def _blocked(address: Address, holder: Row, reason: DuplicateReason) -> JobStateError:
    return JobStateError(
        f"{address} cannot be started for a signal: job {holder.id} is {holder.state}, and still"
        f" holds the key ({reason})",
        job_of(holder),
    )


_TO_HOLDERS = f"""(
    SELECT id AS job, {", ".join(name for name, _ in signals.MESSAGE)}
    FROM :sends AS wanted CROSS JOIN {{jobs}}
    WHERE {_HOLDS} AND NOT {contains("unique_rule", "'replace'")}
        AND (once IS NULL OR ({_WITH_SIGNAL_KEY}) IS NULL)
)"""
_HOLDERS = f"SELECT {rows.COLUMNS} FROM :keys AS wanted CROSS JOIN {{jobs}} WHERE {_HOLDS}"


def send_together(sends: Sequence[tuple[Key, Message]]) -> Operation[list[Row | None]]:
    """The common case in one round trip: for each, the key's unfinished holder if it was sent.

    The others, and a flow's second, are left for `send`.
    """
    first = {key: index for index, (key, _) in reversed(list(enumerate(sends)))}
    chosen = [sends[index] for index in sorted(first.values())]
    is_remote = (yield from transaction()).pipelines  # then no id is known before the commit
    yield Effects(*(signals.key_wake_up(*key) for key, m in chosen if is_remote or m.start))
    batch = Batch.of_rows((*KEYS, *signals.MESSAGE), [(*key, *message) for key, message in chosen])
    both = together(
        query(_HOLDERS, keys=Batch.of_rows(KEYS, first)), signals.insert(batch, _TO_HOLDERS)
    )
    found, sent = yield from committing(both) if is_remote else both
    jobs = [job for job in starmap(Row, found) if job.id in sent]
    if newer := sent - {job.id for job in jobs}:  # it took the key between the two statements
        jobs += yield from rows.fetch(newer)
    if not is_remote:
        yield Effects(*map(signals.wake_up, sent))
    by_index = {first.get((job.kind, job.unique_key)): job for job in jobs}
    return [by_index.get(index) for index in range(len(sends))]


# Reconciling


class Keys(WaitReason):
    """No job waits for this. It brings the signals that belong to a key to the key's job."""

    subject = signals.KEY_SUBJECT

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        keys = sorted({signals.key_of(wake_up) for wake_up in wake_ups})
        found, (_, holders) = yield from together(
            query(
                f"""
                SELECT DISTINCT of_kind, of_key, job_id
                FROM :keys AS wanted CROSS JOIN {{signals}} WHERE {WAITING_AT}
                """,
                keys=Batch.of_rows(KEYS, keys),
            ),
            rows.holders(keys),
        )
        yield Effects(*(signals.wake_up(job.id) for job in holders.values() if not job.is_final))
        _, locked, busy = yield from rows.lock({id for *_, id in found if id})
        alive = {id: job for id, job in locked.items() if not job.is_final}
        yield from rows.save((job, replace(job, awaited=1)) for job in alive.values())
        yield Effects(
            *(signals.key_wake_up(kind, key, SOON) for kind, key, id in found if id in busy)
        )
        astray: dict[Key, list[int]] = {}
        for kind, key, id in sorted(map(tuple, found)):
            if id not in alive and id not in busy:
                astray.setdefault((kind, key), []).append(id)
        for (kind, key), ids in astray.items():
            yield from _deliver(Address((kind,), key or ""), ids)


def adopt(address: Address) -> Operation[None]:
    """For a job's first run, if its enqueue could not see what was being kept for it."""
    yield from kept.lengthen([address])
    yield from _deliver(address, [0])


class _Stray(NamedTuple):
    """A signal that is kept, or that a job has ended without reading."""

    id: int
    job: int
    key: str | None
    start: str | None


def _deliver(address: Address, ended: list[int]) -> Operation[None]:
    """Each signal starts one more job at most, so a flow that never reads it does not loop."""
    job = yield from find(address)
    if job is None and ended == [0]:
        return
    found = yield from query(
        kept.for_one(
            f"""
            SELECT id, job_id, coalesce(key, kept_key), start FROM {{signals}}
            WHERE {WAITING_AT} AND job_id + 0 IN :ended
                AND (kept_until IS NULL OR kept_until > {{now}}) ORDER BY id {{skip_locked}}
            """
        ),
        of_kind=address.kind,
        of_key=address.key,
        ended=ended,
    )
    strays = yield from _without_repeats(address, list(starmap(_Stray, found)))
    if strays is None:
        yield Effects(signals.key_wake_up(address.kind, address.key, SOON))
        return
    target = yield from _next_job(address, job, strays)
    if target is not None and strays:
        yield from _move(strays, target)
        yield Effects(signals.key_wake_up(address.kind, address.key, delay=0))
        return
    if job:  # it was the first job of the flow, and has ended since these were kept
        yield from _move([stray for stray in strays if not stray.job], job.id)
    if unread := [stray for stray in strays if stray.job]:
        yield from execute(
            "UPDATE {signals} SET flow_kind = NULL, flow_key = NULL, start = NULL WHERE id IN :ids",
            ids=[stray.id for stray in unread],
        )
        yield Effects(*(signals.wake_up(stray.job) for stray in unread))  # its job may be gone


def _next_job(address: Address, job: Row | None, strays: list[_Stray]) -> Operation[int | None]:
    """The unfinished job, or a new one. None if none may start, or it may be another tenant's."""
    unfinished = job if job and not job.is_final else None
    if not (starter := next((stray for stray in strays if stray.start), None)):
        return unfinished.id if unfinished else None
    new_job = _decoded(starter.start or "")
    try:
        if unfinished:
            address._replace(caller=new_job.row).check_owner(unfinished)
            return unfinished.id
        id, _, reason = yield from _start(new_job)
    except InvalidInput:
        return None
    yield from execute("UPDATE {signals} SET start = NULL WHERE id = :id", id=starter.id)
    return id if reason in (None, DuplicateReason.UNFINISHED) else None


def _without_repeats(address: Address, strays: list[_Stray]) -> Operation[list[_Stray] | None]:
    """Senders whose transactions overlapped may have given one key to two jobs of the flow.

    Gives None if the other job is locked, since whoever has it may be dropping that copy instead.
    """
    wanted, seen = [], set()
    for stray in strays:
        is_repeat = bool(stray.key) and (
            stray.key in seen or (yield from _has_twin(address, stray))
        )
        if is_repeat is None:
            return None
        if is_repeat:
            yield from execute("DELETE FROM {signals} WHERE id = :id", id=stray.id)
        else:
            wanted.append(stray)
            seen.add(stray.key)
    return wanted


_TWIN = kept.for_one(_WITH_SIGNAL_KEY).replace("WHERE key", "WHERE id <> :id AND key")


def _has_twin(address: Address, stray: _Stray) -> Operation[bool | None]:
    """A twin counts only if it is seen under its job's lock. None if that cannot be had."""
    where = {"of_kind": address.kind, "of_key": address.key, "once": stray.key, "id": stray.id}
    locked: set[int] = set()
    while (found := (yield from query(_TWIN, **where))) and (job := found[0][0]) not in locked:
        if (yield from rows.lock([job])).busy:
            return None
        locked.add(job)
    return bool(found)


def _move(strays: list[_Stray], job_id: int) -> Operation[None]:
    if strays:
        yield from execute(
            f"UPDATE {{signals}} SET job_id = :job, {kept.ADOPTED} WHERE id IN :ids",
            job=job_id,
            ids=[stray.id for stray in strays],
        )
        yield Effects(signals.wake_up(job_id))
