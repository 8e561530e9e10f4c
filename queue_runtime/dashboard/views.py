"""What each page shows. The JSON API gives the same values."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any, TypeAlias

from queue_runtime import Job, JobNotFound, Runtime, State
from queue_runtime.dashboard.cache import Cache
from queue_runtime.dashboard.inputs import Listing, Nothing, Selection, Window

View: TypeAlias = dict[str, Any]

MAX_ANCESTORS = 10
MAX_CHILDREN = 20
MAX_BRANCHES = 50
MAX_KEYS = 20


@dataclass
class Branch:
    """A job in a tree. `more` says that it has children which are left out."""

    id: int
    kind: str
    state: State
    children: "list[Branch]" = field(default_factory=list)
    more: bool = False

    @classmethod
    def of(cls, job: Job) -> "Branch":
        return cls(job.id, job.kind, job.state)


class Views:
    """A view's name is also its template's."""

    def __init__(self, runtime: Runtime[Any], cache: Cache) -> None:
        self._runtime = runtime
        self._cache = cache
        self.by_path: dict[str, Callable[..., Awaitable[View]]] = {
            "/queues": self.queues,
            "/jobs": self.jobs,
            "/jobs/{id:int}": self.job,
            "/failures": self.failures,
            "/schedules": self.schedules,
            "/limits": self.limits,
            "/workers": self.workers,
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
        }

    async def queues(self, given: Nothing) -> View:
        return {"queues": await self._queues()}

    async def jobs(self, given: Listing) -> View:
        page = await self._runtime.jobs.list(
            sort=given.sort, after=given.after, limit=given.limit, **given.filter
        )
        return {"jobs": list(page), "cursor": page.cursor, "filter": given.filter}

    async def job(self, id: int, given: Nothing) -> View:
        jobs = self._runtime.jobs
        job = await jobs.get(id)
        return {
            "job": job,
            "explanation": await jobs.explain(id),
            "steps": await jobs.steps(id),
            "ancestors": await self._ancestors(job),
            "tree": await self._tree(job),
        }

    async def edit(self, id: int, given: Nothing) -> View:
        return {"job": await self._runtime.jobs.get(id)}

    async def failures(self, given: Selection) -> View:
        filter = given.filter
        filter.setdefault("states", [State.DISCARDED])
        read = partial(self._runtime.jobs.failures, **filter)
        return {"failures": await self._cache.get(f"failures {filter}", read), "filter": filter}

    async def schedules(self, given: Nothing) -> View:
        return {"schedules": await self._runtime.schedules.list()}

    async def limits(self, given: Nothing) -> View:
        return {"limits": await self._cache.get("limits", self._limits)}

    async def workers(self, given: Nothing) -> View:
        return {"workers": await self._runtime.workers.list()}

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

    async def _limits(self) -> list[View]:
        limits = self._runtime.limits
        return [
            {**asdict(limit), "keys": await limits.keys(limit.name, limit=MAX_KEYS)}
            for limit in await limits.list()
        ]

    async def _ancestors(self, job: Job) -> list[Branch]:
        found: list[Branch] = []
        while job.parent_id and len(found) < MAX_ANCESTORS:
            try:
                job = await self._runtime.jobs.get(job.parent_id)
            except JobNotFound:
                break
            found.insert(0, Branch.of(job))
        return found

    async def _tree(self, job: Job) -> Branch:
        """The top of the tree, level by level: `jobs.tree` would read all of a huge one."""
        root = Branch.of(job)
        unread, room = deque([root]), MAX_BRANCHES
        while unread:
            branch, wanted = unread.popleft(), min(room, MAX_CHILDREN)
            page = await self._runtime.jobs.list(parent_id=branch.id, limit=max(wanted, 1))
            branch.children = [Branch.of(child) for child in page[:wanted]]
            branch.more = page.cursor is not None or len(page) > wanted
            room -= len(branch.children)
            unread += branch.children
        return root
