"""What an operator can change."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from queue_runtime import Job, Runtime, State
from queue_runtime.dashboard.formatting import plural
from queue_runtime.dashboard.inputs import (
    Bucket,
    Correction,
    Named,
    Nothing,
    Override,
    Selection,
    Tokens,
)


class Done(NamedTuple):
    """A script gets `data`. A browser is told `message`, at `path` or where it came from."""

    message: str
    data: dict[str, Any]
    path: str | None = None


class Actions:
    """Names are inputs rather than parts of the path, since they may hold any character."""

    def __init__(self, runtime: Runtime[Any]) -> None:
        self._runtime = runtime
        jobs, queues, schedules = runtime.jobs, runtime.queues, runtime.schedules
        self.by_path: dict[str, Callable[..., Awaitable[Done]]] = {
            "/jobs/{id:int}/retry": partial(_rerun, jobs.retry),
            "/jobs/{id:int}/clone": partial(_rerun, jobs.clone),
            "/jobs/{id:int}/cancel": partial(_change, jobs.cancel),
            "/jobs/{id:int}/pause": partial(_change, jobs.pause),
            "/jobs/{id:int}/resume": partial(_change, jobs.resume),
            "/jobs/{id:int}/delete": self._delete,
            "/jobs/retry": partial(_in_bulk, jobs.retry_many, "Retried"),
            "/jobs/cancel": partial(_in_bulk, jobs.cancel_many, "Cancelled"),
            "/jobs/delete": partial(_in_bulk, jobs.delete_many, "Deleted"),
            "/queues/pause": partial(_by_name, queues.pause, "Paused queue"),
            "/queues/resume": partial(_by_name, queues.resume, "Resumed queue"),
            "/schedules/pause": partial(_by_name, schedules.pause, "Paused schedule"),
            "/schedules/resume": partial(_by_name, schedules.resume, "Resumed schedule"),
            "/schedules/delete": partial(_by_name, schedules.delete, "Deleted schedule"),
            "/schedules/trigger": self._trigger,
            "/limits/override": self._override,
            "/limits/add-tokens": self._add_tokens,
            "/limits/reset": self._reset,
            "/workers/resign": self._resign,
        }

    async def _delete(self, id: int, given: Nothing) -> Done:
        return Done(f"Deleted job {id}.", {"job": await self._runtime.jobs.delete(id)}, "/jobs")

    async def _trigger(self, given: Named) -> Done:
        handle = await self._runtime.schedules.trigger(given.name)
        message = f"Job {handle.id} holds the unique key." if handle.reason else "Enqueued the job."
        return Done(message, {"id": handle.id, "outcome": handle.outcome}, f"/jobs/{handle.id}")

    async def _override(self, given: Override) -> Done:
        limit = await self._runtime.limits.override(
            given.name, given.limit, per=given.per, burst=given.burst
        )
        verb = "Overrode" if limit.overridden else "Restored"
        return Done(f"{verb} limit {limit.name}.", {"limit": limit})

    async def _add_tokens(self, given: Tokens) -> Done:
        await self._runtime.limits.add_tokens(given.name, given.tokens, given.key)
        return Done(f"Added tokens to limit {given.name}.", {})

    async def _reset(self, given: Bucket) -> Done:
        await self._runtime.limits.reset(given.name, given.key)
        return Done(f"Refilled limit {given.name}.", {})

    async def _resign(self, given: Nothing) -> Done:
        asked = await self._runtime.workers.request_resign()
        return Done(
            "Asked the leader to resign." if asked else "There is no leader.", {"asked": asked}
        )


async def _rerun(call: Callable[..., Awaitable[Job]], id: int, given: Correction) -> Done:
    return _report(await call(id, given.args))


async def _change(call: Callable[[int], Awaitable[Job]], id: int, given: Nothing) -> Done:
    return _report(await call(id))


def _report(job: Job) -> Done:
    if job.state == State.RUNNING and job.cancel_requested:
        message = f"Job {job.id} was asked to stop."
    else:
        message = f"Job {job.id} is now {'paused' if job.paused else job.state}."
    return Done(message, {"job": job}, f"/jobs/{job.id}")


async def _in_bulk(call: Callable[..., Awaitable[int]], verb: str, given: Selection) -> Done:
    changed = await call(**given.filter)
    return Done(f"{verb} {plural(changed, 'job')}.", {"changed": changed})


async def _by_name(call: Callable[[str], Awaitable[object]], verb: str, given: Named) -> Done:
    await call(given.name)
    return Done(f"{verb} {given.name}.", {})
