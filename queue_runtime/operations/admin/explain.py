"""Why a job is not running."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from queue_runtime.model.limits import split_gate
from queue_runtime.model.row import DELAYED, Row, State, Wait, claim_order
from queue_runtime.model.values import moment
from queue_runtime.operations.admin import queues
from queue_runtime.operations.lifecycle import unique, workers
from queue_runtime.operations.lifecycle.workers import WorkerInfo
from queue_runtime.operations.waits import gates, groups, throttle
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, clock, query


class Reason(StrEnum):
    """What `explain` found."""

    READY = "ready"
    RUNNING = "running"
    NOT_DUE = "not_due"
    BACKING_OFF = "backing_off"
    JOB_PAUSED = "job_paused"
    QUEUE_PAUSED = "queue_paused"
    NO_WORKER = "no_worker"
    UNKNOWN_KIND = "unknown_kind"
    NO_LEADER = "no_leader"
    SLOTS_BUSY = "slots_busy"
    CHILDREN = "children"
    TWIN = "twin"
    GROUP = "group"
    LIMIT = "limit"
    COMPLETED = "completed"
    CANCELLED = "cancelled"
    DISCARDED = "discarded"


@dataclass(frozen=True, slots=True)
class Explanation:
    """Its `str()` is a sentence. `blocked_by` is a job's id; `until`, when it should clear."""

    reason: Reason
    message: str
    blocked_by: int | None = None
    limit: str | None = None
    until: datetime | None = None

    def __str__(self) -> str:
        return self.message


def explain(id: int) -> Operation[Explanation]:
    job = yield from rows.get(id)
    now = yield from clock()
    live = yield from workers.live()
    return (
        _not_waiting(job, live)
        or _not_due(job, now)
        or (yield from _held_up(job))
        or (yield from _queue_paused(job))
        or (yield from _behind_limit(job))
        or _not_claimed(job, live)
    )


def _say(job: Row, reason: Reason, text: str, **details: object) -> Explanation:
    return Explanation(reason, f"Job {job.id} {text}.", **details)  # type: ignore[arg-type]


def _time(stamp: int) -> str:
    return f"{moment(stamp):%Y-%m-%d %H:%M:%S} UTC"


def _not_waiting(job: Row, live: list[WorkerInfo]) -> Explanation | None:
    if job.finalized_at is not None:
        verb = "completed" if job.state == State.COMPLETED else f"was {job.state}"
        text = f"{verb} at {_time(job.finalized_at)}"
        if job.error and job.state != State.COMPLETED:
            text += f"; its last error was: {job.error}"
        return _say(job, Reason(job.state), text)
    if job.state != State.RUNNING:
        return None
    text = f"is running on worker {job.worker} (attempt {job.attempt} of {job.max_attempts})"
    if all(worker.id != job.worker for worker in live):
        text += ", which is no longer alive; a leader will rescue it"
    elif job.cancel_requested:
        text += ", and has been asked to stop"
    return _say(job, Reason.RUNNING, text)


def _not_due(job: Row, now: int) -> Explanation | None:
    if job.paused:
        return _say(job, Reason.JOB_PAUSED, "is paused until someone resumes it")
    if job.state not in DELAYED or job.run_at <= now:
        return None
    until = moment(job.run_at)
    if job.state == State.SCHEDULED:
        return _say(job, Reason.NOT_DUE, f"is not due until {_time(job.run_at)}", until=until)
    text = f"is backing off until {_time(job.run_at)}; attempt {job.attempt} failed: {job.error}"
    return _say(job, Reason.BACKING_OFF, text, until=until)


def _held_up(job: Row) -> Operation[Explanation | None]:
    if job.waits == Wait.CHILDREN:
        ((total, done),) = yield from query(
            "SELECT count(*), count(finalized_at) FROM {jobs} WHERE parent_id = :id", id=job.id
        )
        if done < total:
            return _say(job, Reason.CHILDREN, f"waits for {total - done} of its {total} children")
    if job.waits == Wait.TWIN:
        _, held = yield from unique.holders([(job.kind, job.unique_key)])
        for twin in held.values():
            text = f"waits for job {twin.id}, which is running with the same unique key"
            return _say(job, Reason.TWIN, text, blocked_by=twin.id)
    if job.waits == Wait.GROUP:
        lines = yield from groups.lines([(job.queue, job.group_key or "")], 1)
        for (head,) in lines.values():
            if head.id != job.id:
                text = f"waits behind job {head.id} in group {job.group_key!r}"
                return _say(job, Reason.GROUP, text, blocked_by=head.id)
    return None


def _queue_paused(job: Row) -> Operation[Explanation | None]:
    if (yield from queues.is_paused(job.queue)):
        return _say(job, Reason.QUEUE_PAUSED, f"is in queue {job.queue!r}, which is paused")
    return None


def _behind_limit(job: Row) -> Operation[Explanation | None]:
    if job.waits != Wait.LIMIT or not job.gate:
        return None
    found = yield from query(
        f"SELECT {gates.COLUMNS} FROM {{gates}} WHERE name = :name", name=job.gate
    )
    _, stored = yield from gates.with_terms(found)
    gate = stored.get(job.gate)
    if not (gate and gate.terms):
        return None
    ahead = (yield from throttle.next_to_wake([gate])).get(gate.name) if gate.bucket else None
    if ahead and (claim_order(ahead) >= claim_order(job) or gate.room >= gate.price(ahead.cost)):
        ahead = None
    price = gate.price((ahead or job).cost)
    if gate.room >= price:
        return None
    limit, key = split_gate(job.gate)
    text = f"waits for limit {limit!r} ({gate.terms.allowance})" + (f", key {key!r}" if key else "")
    if ahead:
        text += f", behind job {ahead.id}"
    until = gate.filled_at(price)
    if until:
        text += f"; the next job can start at {_time(until)}"
    elif gate.bucket:
        text += "; only add_tokens or a change of the limit will let it start"
    elif gate.terms.allowance.amount:
        text += f"; it clears when one of {gate.used} running jobs ends"
    else:
        text += "; the limit is halted"
    blocked_by = ahead and ahead.id
    return _say(job, Reason.LIMIT, text, blocked_by=blocked_by, limit=limit, until=moment(until))


def _not_claimed(job: Row, live: list[WorkerInfo]) -> Explanation:
    serving = [worker for worker in live if job.queue in worker.queues]
    if not serving:
        return _say(job, Reason.NO_WORKER, f"is due, but no live worker serves queue {job.queue!r}")
    able = [worker for worker in serving if job.kind in worker.kinds]
    if not able:
        text = (
            f"is due, but no live worker on queue {job.queue!r} has the task {job.kind!r};"
            " is the module that defines it imported there?"
        )
        return _say(job, Reason.UNKNOWN_KIND, text)
    if job.state in DELAYED and not any(worker.can_lead for worker in live):
        text = "is due, but only a leader moves delayed jobs on, and every worker has leader=False"
        return _say(job, Reason.NO_LEADER, text)
    if all(worker.running.get(job.queue, 0) >= worker.queues[job.queue] for worker in able):
        slots = sum(worker.queues[job.queue] for worker in able)
        text = f"is due, but every slot on queue {job.queue!r} is busy ({slots} in all)"
        return _say(job, Reason.SLOTS_BUSY, text)
    return _say(job, Reason.READY, "is due, and a worker should start it at any moment")
