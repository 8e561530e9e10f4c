"""What an operator can change."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec

from queue_runtime import Call, Job, JobStateError, Runtime, State, Step
from queue_runtime.dashboard import bulk
from queue_runtime.dashboard.inputs import (
    Answer,
    Backfill,
    Cancelling,
    Correction,
    Enquiry,
    FlowMessage,
    Message,
    Named,
    Names,
    Nothing,
    Rerun,
)
from queue_runtime.dashboard.limits import LimitActions
from queue_runtime.dashboard.responses import Done
from queue_runtime.dashboard.typed import blaming, date_or_time, json_or_text, with_digits
from queue_runtime.values import counted


class Actions:
    """Names are inputs rather than parts of the path, since they may hold any character."""

    def __init__(self, runtime: Runtime[Any]) -> None:
        self._runtime = runtime
        jobs, limits = runtime.jobs, LimitActions(runtime)
        self.by_path: dict[str, Callable[..., Awaitable[Done]]] = {
            "/jobs/{id:int}/retry": self._retry,
            "/jobs/{id:int}/clone": self._clone,
            "/jobs/{id:int}/cancel": self._cancel,
            "/jobs/{id:int}/pause": partial(self._change, jobs.pause),
            "/jobs/{id:int}/resume": partial(self._change, jobs.resume),
            "/jobs/{id:int}/delete": self._delete,
            "/jobs/{id:int}/signal": self._signal,
            "/jobs/{id:int}/answer": self._answer,
            "/jobs/{id:int}/ask": self._ask,
            "/flows/signal": self._signal_flow,
            "/jobs/signal": partial(bulk.signal, runtime),
            "/jobs/retry": partial(bulk.retry, runtime),
            "/jobs/cancel": partial(bulk.cancel, runtime),
            "/jobs/delete": partial(bulk.delete, runtime),
            "/queues/pause": partial(self._pause_queues, True),
            "/queues/resume": partial(self._pause_queues, False),
            "/schedules/pause": partial(self._pause_schedule, True),
            "/schedules/resume": partial(self._pause_schedule, False),
            "/schedules/delete": self._delete_schedule,
            "/schedules/trigger": self._trigger,
            "/schedules/backfill": self._backfill,
            "/limits/override": limits.override,
            "/limits/add-tokens": limits.add_tokens,
            "/limits/remove-tokens": limits.remove_tokens,
            "/limits/hold": limits.hold,
            "/limits/resume": limits.resume,
            "/limits/reset": limits.reset,
            "/workers/resign": self._resign,
        }

    async def _retry(self, id: int, given: Rerun) -> Done:
        if given.seen not in (None, State.CANCELLED):
            job = await self._runtime.jobs.get(id)
            if job.state == State.CANCELLED:
                raise JobStateError(f"job {id} has been cancelled since you looked", job)
        knows = given.seen in (None, State.COMPLETED)
        retry = partial(
            self._runtime.jobs.retry,
            args=given.args,
            from_step=given.from_step,
            restart=given.restart,
            keep_steps=given.keep_steps,
            if_completed=knows,
        )
        if given.from_step or given.restart:
            return _report(await retry(id))
        return await self._change(retry, id, given)

    async def _cancel(self, id: int, given: Cancelling) -> Done:
        return await self._change(partial(self._runtime.jobs.cancel, undo=given.undo), id, given)

    async def _change(self, call: Callable[[int], Awaitable[Job]], id: int, given: Nothing) -> Done:
        before, job = await self._runtime.jobs.get(id), await call(id)
        if job == before:
            message = f"Nothing was changed: job {id} is {_condition(job)}."
            return Done(message, {"job": job}, f"/jobs/{id}")
        return _report(job)

    async def _signal(self, id: int, given: Message) -> Done:
        with blaming("value"):
            job = await self._runtime.jobs.signal(id, given.name, given.value, key=given.key)
        return Done(f"Sent the signal {given.name} to job {id}.", {"job": job}, f"/jobs/{id}")

    async def _answer(self, id: int, given: Answer) -> Done:
        jobs = self._runtime.jobs
        shown = next((step for step in await jobs.steps(id) if step.name == given.wait), None)
        if shown and given.since not in (None, shown.started_at):
            raise JobStateError(f"job {id} has begun {given.wait!r} anew since you looked")
        with blaming("value" if given.text is None else "text"):
            value = given.value if given.text is None else _answer_in(given.text, shown)
            job = await jobs.answer(id, given.wait, value)
        return Done(f"Answered {given.wait} of job {id}.", {"job": job}, f"/jobs/{id}")

    async def _ask(self, id: int, given: Enquiry) -> Done:
        reply = await self._runtime.jobs.ask(id, given.name, given.value, timeout=given.timeout)
        return Done(f"Job {id} has replied to {given.name}.", {"reply": reply}, f"/jobs/{id}")

    async def _signal_flow(self, given: FlowMessage) -> Done:
        flow = self._runtime.by_key(given.kind, **given.flow)
        start: dict[str, Any] = (
            {} if given.start is None else {"start": Call(given.kind, given.start)}
        )
        if (sent := await flow.signal(given.name, given.value, key=given.key, **start)) is None:
            return Done(f"The signal {given.name} is kept.", {"id": None}, "/flows/kept")
        message = f"Sent the signal {given.name} to job {sent.id}."
        return Done(message, {"id": sent.id}, f"/jobs/{sent.id}")

    async def _clone(self, id: int, given: Correction) -> Done:
        return _report(await self._runtime.jobs.clone(id, given.args))

    async def _delete(self, id: int, given: Nothing) -> Done:
        return Done(f"Deleted job {id}.", {"job": await self._runtime.jobs.delete(id)}, "/jobs")

    async def _pause_queues(self, pause: bool, given: Names) -> Done:
        queues = self._runtime.queues
        as_wanted = [
            name != "*" and (await queues.get(name)).paused == pause for name in given.name
        ]
        for name in given.name:
            await (queues.pause if pause else queues.resume)(name)
        which = (
            f"queue {given.name[0]}" if len(given.name) == 1 else counted(len(given.name), "queue")
        )
        return _paused(which, pause, has_changed=not all(as_wanted))

    async def _pause_schedule(self, pause: bool, given: Named) -> Done:
        schedules = self._runtime.schedules
        was_paused = any(s.paused for s in await schedules.list() if s.name == given.name)
        await (schedules.pause if pause else schedules.resume)(given.name)
        return _paused(f"schedule {given.name}", pause, has_changed=was_paused != pause)

    async def _delete_schedule(self, given: Named) -> Done:
        await self._runtime.schedules.delete(given.name)
        return Done(f"Deleted schedule {given.name}.", {})

    async def _trigger(self, given: Named) -> Done:
        handle = await self._runtime.schedules.trigger(given.name)
        message = (
            f"Nothing was enqueued: job {handle.id} holds the unique key."
            if handle.reason
            else f"Enqueued job {handle.id} for schedule {given.name}."
        )
        return Done(message, {"id": handle.id, "outcome": handle.outcome})

    async def _backfill(self, given: Backfill) -> Done:
        start, end = date_or_time(given.start, "start"), date_or_time(given.end, "end")
        handles = await self._runtime.schedules.backfill(
            given.name, start, end, ignore_unique=given.ignore_unique
        )
        ids = [handle.id for handle in handles if not handle.reason]
        return Done(f"Enqueued {counted(len(ids), 'job')} for schedule {given.name}.", {"ids": ids})

    async def _resign(self, given: Nothing) -> Done:
        asked = await self._runtime.workers.request_resign()
        return Done(
            "Asked the leader to resign." if asked else "There is no leader.", {"asked": asked}
        )


def _answer_in(text: str, wait: Step | None) -> Any:
    """Where only text fits, 42 is text too."""
    takes_text = wait and wait.schema and wait.schema.get("type") == "string"
    if takes_text and not text.startswith('"'):
        return text
    try:
        return with_digits(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return json_or_text(text, "text")


def _condition(job: Job) -> str:
    if job.state == State.RUNNING:
        return "running, and has been asked to stop" if job.cancel_requested else "running"
    return "paused" if job.paused else job.state


def _report(job: Job) -> Done:
    if job.state == State.RUNNING and job.cancel_requested:
        message = f"Job {job.id} was asked to stop, and is still running."
    elif job.state == State.RUNNING and job.paused:
        message = f"Job {job.id} is still running, and is paused once this attempt ends."
    else:
        message = f"Job {job.id} is now {_condition(job)}."
    return Done(message, {"job": job}, f"/jobs/{job.id}")


def _paused(which: str, pause: bool, *, has_changed: bool) -> Done:
    if has_changed:
        return Done(f"{'Paused' if pause else 'Resumed'} {which}.", {})
    return Done(
        f"Nothing was changed: {which} had {'already' if pause else 'not'} been paused.", {}
    )
