"""Why a job is not running."""

from dataclasses import replace

from queue_runtime.model import crashes
from queue_runtime.model.explanation import Explanation, Reason, say, time_text
from queue_runtime.model.generations import REMEDY
from queue_runtime.model.row import DELAYED, Row, State, deadline_of
from queue_runtime.operations.admin import queues
from queue_runtime.operations.fair_share import turns
from queue_runtime.operations.jobs import wake_ups
from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workers.registry import WorkerInfo
from queue_runtime.operations.workflows import signals, steps, undo
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, clock

_IN_TURN = (Reason.READY, Reason.SLOTS_BUSY, Reason.LIMIT)


def explain(id: int) -> Operation[Explanation]:
    job = yield from rows.get(id)
    now = yield from clock()
    live = yield from workers.live()
    found = (
        _ended(job)
        or (yield from _running(job))
        or _paused(job)
        or _not_due(job, now)
        or (yield from _waiting(job))
        or (yield from _queue_paused(job))
        or (yield from _not_claimed(job, live))
    )
    if not job.is_final:
        found = replace(found, message=f"{found}{(yield from signals.expectations(job))}")
    if job.tick is not None:
        found = replace(found, message=f"{found} It is for the tick of {time_text(job.tick)}.")
    if job.generation:
        found = replace(found, message=f"{found} It is in generation {job.generation:,}.")
    if job.slow_calls and not job.is_final:
        slow = f"Its {job.slow_calls:,} stored calls make each replay slow. {REMEDY}."
        found = replace(found, message=f"{found} {slow}")
    if job.turn is not None and found.reason in _IN_TURN:
        found = replace(found, message=f"{found} {(yield from turns.place_in_turn(job))}")
    more = yield from undo.progress(job)
    if not job.is_final and (at := deadline_of(job)):
        more += f" Its deadline is {time_text(at)}."
    found = replace(found, message=found.message + more)
    if job.start_by is None or job.is_final or job.state == State.RUNNING:
        return found
    expiry = f"It expires at {time_text(job.start_by)} unless it has started."
    return replace(found, message=f"{found.message} {expiry}")


def _ended(job: Row) -> Explanation | None:
    if job.finalized_at is not None:
        verb = "completed" if job.state == State.COMPLETED else f"was {job.state}"
        text = f"{verb} at {time_text(job.finalized_at)}"
        if job.error and job.state != State.COMPLETED:
            text += f"; its last error was: {job.error}"
        return say(job, Reason(job.state), text)
    return None


def _running(job: Row) -> Operation[Explanation | None]:
    if job.state != State.RUNNING:
        return None
    text = f"is running on worker {job.worker} (attempt {job.attempt} of {job.max_attempts})"
    profile = (yield from workers.profiles()).get(job.worker or "")
    if profile is None:
        text += ", which is no longer alive; a leader will rescue it"
    elif job.id in profile.stuck:
        text += (
            ", but is stuck: its handler was told to stop and has not. It keeps its slot until it"
            " returns or the worker is restarted"
        )
    elif job.cancel_requested:
        text += ", and has been asked to stop"
    elif job.kind in profile.in_process:
        text += ", in a child process"
    if names := (yield from steps.running(job)):
        text += f"; it is in step {' and '.join(map(repr, list(names)[:5]))}"
    return say(job, Reason.RUNNING, text)


def _paused(job: Row) -> Explanation | None:
    if job.paused:
        return say(job, Reason.JOB_PAUSED, "is paused until someone resumes it")
    return None


def _not_due(job: Row, now: int) -> Explanation | None:
    if job.state not in DELAYED or job.run_at <= now:
        return None
    until = job.run_at
    if job.state == State.SCHEDULED:
        return say(job, Reason.NOT_DUE, f"is not due until {time_text(job.run_at)}", until=until)
    text = (
        f"is backing off until {time_text(job.run_at)}; attempt {job.attempt} failed: {job.error}"
    )
    return say(job, Reason.BACKING_OFF, text, until=until)


def _waiting(job: Row) -> Operation[Explanation | None]:
    if job.waits is None:
        return None
    if reason := wake_ups.BY_NAME.get(job.waits):
        return (yield from reason.explain(job))
    text = f"waits for {job.waits!r}, which only a newer version of queue-runtime understands"
    return say(job, Reason.UPGRADE, text)


def _queue_paused(job: Row) -> Operation[Explanation | None]:
    if (yield from queues.is_paused(job.queue)):
        return say(job, Reason.QUEUE_PAUSED, f"is in queue {job.queue!r}, which is paused")
    return None


def _not_claimed(job: Row, live: list[WorkerInfo]) -> Operation[Explanation]:
    serving = [worker for worker in live if job.queue in worker.queues]
    if not serving:
        return say(job, Reason.NO_WORKER, f"is due, but no live worker serves queue {job.queue!r}")
    able = [worker for worker in serving if job.kind in worker.kinds]
    if not able:
        text = (
            f"is due, but no live worker on queue {job.queue!r} has the task {job.kind!r};"
            " is the module that defines it imported there?"
        )
        return say(job, Reason.UNKNOWN_KIND, text)
    if job.state in DELAYED and not any(worker.can_lead for worker in live):
        text = "is due, but only a leader moves delayed jobs on, and every worker has leader=False"
        return say(job, Reason.NO_LEADER, text)
    if crashes.is_suspect(job):
        apart = "from every other job" if crashes.is_solitary(job) else "from the other suspects"
        text = f"was running in {job.crashes} crashes in a row, so it waits to run apart {apart}"
        return say(job, Reason.SUSPECT, text)
    with_room = [w.id for w in able if w.running.get(job.queue, 0) < w.queues[job.queue]]
    if not with_room:
        slots = sum(worker.queues[job.queue] for worker in able)
        text = f"is due, but every slot on queue {job.queue!r} is busy ({slots} in all)"
        return say(job, Reason.SLOTS_BUSY, text)
    if processes := (yield from workers.busy_processes(job.kind, with_room)):
        text = f"is due, but every child process that could run it is busy ({processes} in all)"
        return say(job, Reason.SLOTS_BUSY, text)
    return say(job, Reason.READY, "is due, and a worker should start it at any moment")
