"""What an operator can change."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from queue_runtime import InvalidInput, Job, Runtime, State
from queue_runtime.dashboard import bulk
from queue_runtime.dashboard.formatting import amount, exactly, plural
from queue_runtime.dashboard.inputs import (
    Broadcast,
    Bucket,
    Correction,
    Hold,
    Message,
    Named,
    Names,
    Nothing,
    Override,
    Rerun,
    Selection,
    Tokens,
)
from queue_runtime.dashboard.responses import Done
from queue_runtime.dashboard.typed import Mistake


class Actions:
    """Names are inputs rather than parts of the path, since they may hold any character."""

    def __init__(self, runtime: Runtime[Any]) -> None:
        self._runtime = runtime
        jobs, queues, schedules = runtime.jobs, runtime.queues, runtime.schedules
        self.by_path: dict[str, Callable[..., Awaitable[Done]]] = {
            "/jobs/{id:int}/retry": self._retry,
            "/jobs/{id:int}/clone": self._clone,
            "/jobs/{id:int}/cancel": partial(_change, jobs.cancel),
            "/jobs/{id:int}/pause": partial(_change, jobs.pause),
            "/jobs/{id:int}/resume": partial(_change, jobs.resume),
            "/jobs/{id:int}/delete": self._delete,
            "/jobs/{id:int}/signal": self._signal,
            "/jobs/signal": self._signal_many,
            "/jobs/retry": self._retry_many,
            "/jobs/cancel": partial(bulk.change, jobs.cancel_many, "Cancelled"),
            "/jobs/delete": partial(bulk.change, jobs.delete_many, "Deleted"),
            "/queues/pause": partial(_by_names, queues.pause, "Paused"),
            "/queues/resume": partial(_by_names, queues.resume, "Resumed"),
            "/schedules/pause": partial(_by_name, schedules.pause, "Paused schedule"),
            "/schedules/resume": partial(_by_name, schedules.resume, "Resumed schedule"),
            "/schedules/delete": partial(_by_name, schedules.delete, "Deleted schedule"),
            "/schedules/trigger": self._trigger,
            "/limits/override": self._override,
            "/limits/add-tokens": self._add_tokens,
            "/limits/hold": self._hold,
            "/limits/resume": self._end_hold,
            "/limits/reset": self._reset,
            "/workers/resign": self._resign,
        }

    async def _retry(self, id: int, given: Rerun) -> Done:
        knows = given.seen in (None, State.COMPLETED)
        job = await self._runtime.jobs.retry(
            id, given.args, from_step=given.from_step, restart=given.restart, if_completed=knows
        )
        return _report(job)

    async def _signal(self, id: int, given: Message) -> Done:
        with _blaming("value"):
            job = await self._runtime.jobs.signal(id, given.name, given.value, key=given.key)
        return Done(f"Sent the signal {given.name} to job {id}.", {"job": job}, f"/jobs/{id}")

    async def _signal_many(self, given: Broadcast) -> Done:
        send = partial(self._runtime.jobs.signal_many, given.name, given.value, key=given.key)
        return await bulk.change(send, "Signalled", given)

    async def _clone(self, id: int, given: Correction) -> Done:
        return _report(await self._runtime.jobs.clone(id, given.args))

    async def _retry_many(self, given: Selection) -> Done:
        jobs, filter, completed = self._runtime.jobs, given.filter, 0
        if State.COMPLETED in (given.states or (State if "ids" in filter else ())):
            completed = len(await jobs.ids(**filter | {"states": [State.COMPLETED]}))
        done = await bulk.change(jobs.retry_many, "Retried", given)
        if not completed:
            return done
        message = f"{done.message} {completed:,} had completed already."
        return Done(message, done.data | {"completed": completed})

    async def _delete(self, id: int, given: Nothing) -> Done:
        return Done(f"Deleted job {id}.", {"job": await self._runtime.jobs.delete(id)}, "/jobs")

    async def _trigger(self, given: Named) -> Done:
        handle = await self._runtime.schedules.trigger(given.name)
        message = (
            f"Nothing was enqueued: job {handle.id} holds the unique key."
            if handle.reason
            else f"Enqueued job {handle.id} for schedule {given.name}."
        )
        return Done(message, {"id": handle.id, "outcome": handle.outcome})

    async def _override(self, given: Override) -> Done:
        """A new rate is for the period that applies now, unless another is given."""
        limits, per = self._runtime.limits, given.per
        if per is None and given.limit is not None:
            per = next(
                (limit.per for limit in await limits.list() if limit.name == given.name), None
            )
        number = given.limit if given.limit is None or given.limit % 1 else int(given.limit)
        with _blaming("per" if per is not None and per <= 0 else "limit"):
            limit = await limits.override(
                given.name, number, per=per, burst=given.burst, key=given.key
            )
        terms = f"{limit.limit} at once"
        if limit.rate is not None and limit.per is not None:
            terms = f"{amount(limit.rate)} per {exactly(limit.per)}"
        verb = "Overrode" if limit.overridden else "Restored"
        return Done(f"{verb} {_which(given.name, given.key)}: {terms}.", {"limit": limit})

    async def _add_tokens(self, given: Tokens) -> Done:
        with _blaming("tokens"):
            await self._runtime.limits.add_tokens(given.name, given.tokens, given.key)
        where = "each key in use" if given.key is None else f"key {given.key}"
        return Done(f"Added {amount(given.tokens)} tokens to {where} of limit {given.name}.", {})

    async def _reset(self, given: Bucket) -> Done:
        await self._runtime.limits.reset(given.name, given.key)
        return Done(f"Refilled limit {given.name}.", {})

    async def _hold(self, given: Hold) -> Done:
        with _blaming("duration"):
            await self._runtime.limits.hold(given.name, given.duration, given.key)
        return Done(f"Holding {_which(given.name, given.key)} for {exactly(given.duration)}.", {})

    async def _end_hold(self, given: Bucket) -> Done:
        await self._runtime.limits.resume(given.name, given.key)
        return Done(f"Ended the hold on {_which(given.name, given.key)}.", {})

    async def _resign(self, given: Nothing) -> Done:
        asked = await self._runtime.workers.request_resign()
        return Done(
            "Asked the leader to resign." if asked else "There is no leader.", {"asked": asked}
        )


def _which(limit: str, key: str | None) -> str:
    return f"limit {limit}" if key is None else f"key {key} of limit {limit}"


@contextmanager
def _blaming(field: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise Mistake(field, str(error)) from None


async def _change(call: Callable[[int], Awaitable[Job]], id: int, given: Nothing) -> Done:
    return _report(await call(id))


def _report(job: Job) -> Done:
    if job.state == State.RUNNING and job.cancel_requested:
        message = f"Job {job.id} was asked to stop."
    else:
        message = f"Job {job.id} is now {'paused' if job.paused else job.state}."
    return Done(message, {"job": job}, f"/jobs/{job.id}")


async def _by_names(call: Callable[[str], Awaitable[object]], verb: str, given: Names) -> Done:
    for name in given.name:
        await call(name)
    which = f"queue {given.name[0]}" if len(given.name) == 1 else plural(len(given.name), "queue")
    return Done(f"{verb} {which}.", {})


async def _by_name(call: Callable[[str], Awaitable[object]], verb: str, given: Named) -> Done:
    await call(given.name)
    return Done(f"{verb} {given.name}.", {})
