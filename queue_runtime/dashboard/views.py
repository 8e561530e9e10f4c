"""What each page shows. The JSON API gives the same values."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, TypeAlias, TypeVar, cast

from queue_runtime import Finding, Reason, Runtime, State
from queue_runtime.dashboard import bulk, job_page, limits, timeline
from queue_runtime.dashboard.inputs import (
    Flow,
    Groups,
    History,
    KeySearch,
    Listing,
    Nothing,
    Part,
    Proposal,
    Several,
    TaskSearch,
    Window,
)
from queue_runtime.dashboard.typed import blaming

View: TypeAlias = dict[str, Any]

MAX_GROUPS = 2**31 - 1

NO_JOBS: View = {
    "jobs": [],
    "waits": {},
    "wait_counts": [],
    "cursor": None,
    "looked_to": None,
    "filter": {},
    "terms": {},
    "sort": "-id",
}
"""The list, while its filter has a mistake."""


T = TypeVar("T")

COSTLY = 0.05
"""Seconds. An answer that came sooner is not kept."""
KEPT_TIMES = 20
KEPT_AT_MOST = 30
MAX_ENTRIES = 100


@dataclass
class _Entry:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    value: Any = None
    expires: float = 0


class Cache:
    """Keeps open dashboards from loading a large database.

    A costly answer is shared for `KEPT_TIMES` as long as it took, up to `KEPT_AT_MOST` seconds.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    async def get(self, key: str, read: Callable[[], Awaitable[T]]) -> T:
        if len(self._entries) > MAX_ENTRIES:
            self.clear()
        entry = self._entries.setdefault(key, _Entry())
        async with entry.lock:
            if (started := time.monotonic()) >= entry.expires:
                entry.value = await read()
                if (cost := time.monotonic() - started) >= COSTLY:
                    entry.expires = started + cost + min(cost * KEPT_TIMES, KEPT_AT_MOST)
            return cast(T, entry.value)

    def clear(self) -> None:
        self._entries = {}


class Views:
    """A view's name is also its template's."""

    def __init__(self, runtime: Runtime[Any], cache: Cache) -> None:
        self._runtime = runtime
        self._cache = cache
        self.by_path: dict[str, Callable[..., Awaitable[View]]] = {
            "/queues": self.queues,
            "/tasks": self.tasks,
            "/jobs": self.jobs,
            "/jobs/confirm": self.confirm,
            "/jobs/{id:int}": self.job,
            "/jobs/{id:int}/value": self.value,
            "/flows/kept": self.kept,
            "/failures": self.failures,
            "/schedules": self.schedules,
            "/limits": self.limits,
            "/workers": self.workers,
            "/checks": self.checks,
        }

    async def overview(self, given: Window) -> View:
        activity = await self._runtime.database.activity(given.minutes, queue=given.queue)
        queues = await self._queues()
        chosen = [queue for queue in queues if given.queue in (None, queue["name"])]
        return {
            "queue": given.queue,
            "counts": {state: sum(queue["counts"][state] for queue in chosen) for state in State},
            "activity": activity,
            "queues": chosen,
            "findings": [
                finding
                for finding in await self._cache.get("checks", self._runtime.database.check)
                if None in (given.queue, finding.queue) or finding.queue == given.queue
            ],
        }

    async def checks(self, given: Nothing) -> View:
        return {"findings": await self._cache.get("checks", self._runtime.database.check)}

    async def queues(self, given: Nothing) -> View:
        return {"queues": await self._queues()}

    async def tasks(self, given: TaskSearch) -> View:
        """Those with a finding come first, and then the busiest."""
        read = partial(self._runtime.database.task_activity, given.minutes)
        findings = await self._about_tasks(None if given.kind is None else [given.kind])
        troubled = {finding.kind for finding in findings}
        found = [
            task
            for task in await self._cache.get(f"tasks {given.minutes}", read)
            if given.kind in (None, task.kind) and given.q.casefold() in task.kind.casefold()
        ]
        found.sort(key=lambda task: (task.kind not in troubled, -task.now.started))
        kinds = [task.kind for task in found[: given.limit]]
        shown = await self._cache.get(
            f"history {given.minutes} {sorted(kinds)}", partial(read, kinds=kinds, history=True)
        )
        return {
            # The order of rows would change at each update if it followed the counts.
            "tasks": sorted(shown, key=lambda task: task.kind not in troubled),
            "total": len(found),
            "findings": findings,
            "kind": given.kind,
            "minutes": given.minutes,
        }

    async def _about_tasks(self, kinds: list[str] | None) -> list[Finding]:
        findings = await self._cache.get("checks", self._runtime.database.check)
        return [f for f in findings if f.check == "tasks" and (kinds is None or f.kind in kinds)]

    async def jobs(self, given: Listing) -> View:
        """A search can stop and go on only in the order of ids, so the box keeps to that."""
        filter, sort = given.filter, given.sort
        if "query" in filter and sort != "id":
            sort = "-id"
        if given.q:
            with blaming("q"):  # so that a mistake is shown at the box
                await self._runtime.jobs.count(ids=[], query=given.q)
        is_slow = filter.keys() & {"args", "search", "query", "error", "message"}
        within = given.within if is_slow and sort in ("id", "-id") else None
        asks_what_waits = given.states == [State.PENDING] or filter.keys() & {
            "waits",
            "waiting_for",
        }
        page = await self._runtime.jobs.list(
            sort=sort, after=given.after, limit=given.limit, within=within, **filter
        )
        return {
            "jobs": list(page),
            "waits": await self._runtime.jobs.waits(ids=[job.id for job in page]),
            "wait_counts": await self._wait_counts() if asks_what_waits else [],
            "cursor": page.cursor,
            "looked_to": page.looked_to,
            "filter": filter,
            "terms": given.terms,
            "sort": sort,
        }

    async def _wait_counts(self) -> list[View]:
        counts = await self._cache.get("waits", self._runtime.jobs.count_waits)
        return [{"reason": w.reason, "name": w.name, "jobs": n} for w, n in counts.items()]

    async def confirm(self, given: Proposal) -> View:
        return await bulk.confirmation(self._runtime, given) | {"terms": given.terms}

    async def job(self, id: int, given: History) -> View:
        return await job_page.read(self._runtime, id, given.signals_before)

    async def value(self, id: int, given: Part) -> View:
        return await job_page.value(self._runtime, id, given)

    async def flow(self, given: Flow) -> View:
        """For the JSON API alone."""
        job = await self._runtime.by_key(given.kind, **given.flow).job()
        return await job_page.read(self._runtime, job.id)

    async def kept(self, given: Several) -> View:
        return {"signals": await self._runtime.jobs.kept_signals(limit=given.limit)}

    async def edit(self, id: int, given: Nothing) -> View:
        job, steps = await self._runtime.jobs.get(id), await self._runtime.jobs.steps(id)
        return {
            "job": job,
            "is_checked": job.kind in self._runtime.kinds,
            "steps": len(steps),
            "undoable": max(timeline.rewinds(job, steps).values(), default=0),
            "is_undone": any(timeline.is_undone(job, step) for step in steps),
        }

    async def failures(self, given: Groups) -> View:
        filter = given.filter
        filter.setdefault("states", [State.PENDING if given.waits else State.DISCARDED])
        read = partial(
            self._runtime.jobs.failures, limit=MAX_GROUPS, messages=given.messages, **filter
        )
        count_diverged = partial(self._runtime.jobs.count, waits=[Reason.DIVERGED])
        groups = await self._cache.get(f"failures {given.messages} {filter}", read)
        return {
            "findings": await self._about_tasks(given.kinds),
            "diverged": await self._cache.get("diverged", count_diverged),
            "failures": groups[: given.limit],
            "total": {"groups": len(groups), "jobs": sum(group.count for group in groups)},
            "filter": filter,
            "terms": given.terms | {"states": filter["states"]},
        }

    async def schedules(self, given: Nothing) -> View:
        return {"schedules": await self._runtime.schedules.list()}

    async def limits(self, given: KeySearch) -> View:
        read = partial(limits.read, self._runtime, given)
        found = await self._cache.get(f"limits {given}", read)
        return {"limits": found, "name": given.name, "key": given.key}

    async def workers(self, given: Nothing) -> View:
        workers = self._runtime.workers
        return {"workers": await workers.list(), "lost": await workers.lost()}

    async def _queues(self) -> list[View]:
        queues, counts = await asyncio.gather(
            self._cache.get("queues", self._runtime.queues.list),
            self._cache.get("counts", self._runtime.jobs.counts),
        )
        workers = await self._runtime.workers.list()
        return [
            {
                **asdict(queue),
                "counts": counts.get(queue.name) or dict.fromkeys(State, 0),
                "slots": sum(worker.queues.get(queue.name, 0) for worker in workers),
            }
            for queue in queues
        ]
