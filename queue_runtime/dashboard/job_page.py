"""What one job's page shows: the job, its history, and the jobs around it."""

import contextlib
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from queue_runtime import Job, JobNotFound, NotFound, Reason, Runtime, State
from queue_runtime.dashboard.inputs import Part

MAX_ANCESTORS = 10
MAX_CHILDREN = 20
MAX_BRANCHES = 50
MAX_UNFINISHED = 10
MAX_UNDOS = 200
MAX_ITEMS = 500
MAX_SIGNALS = 200

_UNFINISHED = [State.AVAILABLE, State.SCHEDULED, State.RETRYABLE, State.PENDING, State.RUNNING]
_BY_INTEREST = ([State.DISCARDED], _UNFINISHED, [State.CANCELLED], [State.COMPLETED])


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


async def read(runtime: Runtime[Any], id: int, signals_before: int | None = None) -> dict[str, Any]:
    jobs = runtime.jobs
    job, explanation = await jobs.get(id), await jobs.explain(id)
    signals = await jobs.signals(id, latest=MAX_SIGNALS + 1, before=signals_before)
    return {
        "job": job,
        "explanation": explanation,
        "obstacle": (await jobs.obstacles("retry", ids=[id])).get(id),
        "held_by": await _unfinished_children(runtime, job)
        if explanation.reason == Reason.CHILDREN
        else [],
        "steps": await jobs.steps(id),
        "running_steps": await jobs.running_steps(id) if job.state == State.RUNNING else {},
        "waits": (await jobs.waits(ids=[id])).get(id, []),
        "undos": await jobs.list(undo_of=id, limit=MAX_UNDOS),
        "signals": signals[-MAX_SIGNALS:],
        "more_signals": len(signals) > MAX_SIGNALS,
        "logs": await jobs.logs(id),
        "streams": await jobs.streams(id, latest=MAX_ITEMS),
        "graph": await jobs.graph(id),
        "ancestors": await _ancestors(runtime, job),
        "tree": await _tree(runtime, job),
    }


async def value(runtime: Runtime[Any], id: int, given: Part) -> dict[str, Any]:
    """One value that the job's page has cut short."""
    job = await runtime.jobs.get(id)
    if given.step is not None:
        title = f"Step {given.step}"
        steps = [step for step in await runtime.jobs.steps(id) if step.name == given.step]
        found = [step.error if step.result is None else step.result for step in steps]
    elif given.signal is not None:
        title = f"Signal {given.signal}"
        signals = await runtime.jobs.signals(id, latest=1, before=given.signal + 1)
        found = [signal.value for signal in signals if signal.id == given.signal]
    else:
        title, found = given.of.capitalize().replace("Args", "Arguments"), [getattr(job, given.of)]
    if not found:
        raise NotFound(f"job {id} has no such step or signal")
    return {"job": Branch.of(job), "title": title, "value": found[0]}


async def _unfinished_children(runtime: Runtime[Any], parent: Job) -> list[dict[str, Any]]:
    """The first few, and why each is unfinished."""
    jobs, found = runtime.jobs, []
    for child in await jobs.list(parent_id=parent.id, states=_UNFINISHED, limit=MAX_UNFINISHED):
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
        branch.more = page.cursor is not None or len(page) > wanted
        shown = await _most_telling(runtime, branch.id, wanted) if branch.more else page
        branch.children = [Branch.of(child) for child in shown]
        room -= len(branch.children)
        unread += sorted(branch.children, key=lambda child: child.state == State.COMPLETED)
    return root


async def _most_telling(runtime: Runtime[Any], parent: int, wanted: int) -> list[Job]:
    """Of too many children, those that explain their parent's state."""
    found: list[Job] = []
    for states in _BY_INTEREST:
        if room := wanted - len(found):
            found += await runtime.jobs.list(parent_id=parent, states=states, limit=room)
    return found
