"""What one job's page shows: the job, its history, and the jobs around it."""

import contextlib
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from queue_runtime import Job, JobNotFound, Reason, Runtime, State

MAX_ANCESTORS = 10
MAX_CHILDREN = 20
MAX_BRANCHES = 50
MAX_HOLDERS = 10

_UNFINISHED = [State.AVAILABLE, State.SCHEDULED, State.RETRYABLE, State.PENDING, State.RUNNING]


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


async def read(runtime: Runtime[Any], id: int) -> dict[str, Any]:
    jobs = runtime.jobs
    job, explanation = await jobs.get(id), await jobs.explain(id)
    return {
        "job": job,
        "explanation": explanation,
        "obstacle": (await jobs.obstacles("retry", ids=[id])).get(id),
        "held_by": await _holders(runtime, job) if explanation.reason == Reason.CHILDREN else [],
        "steps": await jobs.steps(id),
        "signals": await jobs.signals(id),
        "logs": await jobs.logs(id),
        "graph": await jobs.graph(id),
        "ancestors": await _ancestors(runtime, job),
        "tree": await _tree(runtime, job),
    }


async def _holders(runtime: Runtime[Any], parent: Job) -> list[dict[str, Any]]:
    """The first of its unfinished children, and why each is."""
    jobs, found = runtime.jobs, []
    for child in await jobs.list(parent_id=parent.id, states=_UNFINISHED, limit=MAX_HOLDERS):
        with contextlib.suppress(JobNotFound):
            found.append({"job": Branch.of(child), "explanation": await jobs.explain(child.id)})
    return found


async def _ancestors(runtime: Runtime[Any], job: Job) -> list[Branch]:
    found: list[Branch] = []
    while job.parent_id and len(found) < MAX_ANCESTORS:
        try:
            job = await runtime.jobs.get(job.parent_id)
        except JobNotFound:
            break
        found.insert(0, Branch.of(job))
    return found


async def _tree(runtime: Runtime[Any], job: Job) -> Branch:
    """The top of the tree, level by level: `jobs.tree` would read all of a huge one."""
    root = Branch.of(job)
    unread, room = deque([root]), MAX_BRANCHES
    while unread:
        branch, wanted = unread.popleft(), min(room, MAX_CHILDREN)
        page = await runtime.jobs.list(parent_id=branch.id, limit=max(wanted, 1))
        branch.children = [Branch.of(child) for child in page[:wanted]]
        branch.more = page.cursor is not None or len(page) > wanted
        room -= len(branch.children)
        unread += branch.children
    return root
