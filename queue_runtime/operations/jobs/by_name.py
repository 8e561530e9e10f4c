"""Making up for what a job's producer did not know of its task.

Jobs that were sent by name before any worker had the task get its options when the first worker
starts. Of those that turn out to be duplicates, the one that an enqueue would have kept goes on,
and the others are cancelled.

What is still in doubt when a job is claimed is confirmed before its handler is called: a key that
was predicted without the task, a key or a group that lacks its tenant, a duplicate under another of
the task's names, and the options of a job that was not there to be seen when the worker started.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from queue_runtime.driver import Batch
from queue_runtime.model import policy, transitions
from queue_runtime.model.definition import Definition
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.published import Published
from queue_runtime.model.row import Row, Standing, State
from queue_runtime.model.scope import chosen, group_name, in_tenants_group
from queue_runtime.model.unique import (
    confirmed,
    is_unconfirmed,
    key_with,
    reaching,
    rule_of,
    unscoped,
)
from queue_runtime.operations import unique
from queue_runtime.operations.jobs import enqueue
from queue_runtime.operations.workflows import dependencies
from queue_runtime.storage import rows
from queue_runtime.storage.operation import BATCH_SIZE, Operation, clock, query

_UNSTARTED = "by_name IS NOT NULL AND attempted_at IS NULL AND finalized_at IS NULL"


def waiting(tasks: Mapping[str, Published]) -> Operation[list[str]]:
    """The kinds that have such jobs."""
    if not (kinds := [kind for kind, task in tasks.items() if task.changes_jobs]):
        return []
    found = yield from query(
        f"SELECT DISTINCT kind FROM {{jobs}} WHERE {_UNSTARTED} AND kind IN :kinds", kinds=kinds
    )
    return [kind for (kind,) in found]


def complete(kind: str, task: Published) -> Operation[int]:
    """Gives how many jobs it took, which is at most a batch."""
    is_debounced = rule_of(task.row).replace  # so the latest call wins
    found = yield from query(
        f"""
        SELECT {rows.COLUMNS} FROM {{jobs}} WHERE {_UNSTARTED} AND kind = :kind
        ORDER BY id {"DESC" if is_debounced else ""} LIMIT {BATCH_SIZE} {{skip_locked}}
        """,
        kind=kind,
    )
    before, now = [Row(*values) for values in found], (yield from clock())
    after = [_completed(job, task) for job in before]
    rivals = yield from unique.rivals(after)
    yield from dependencies.redirect(rivals)

    def placed(job: Row) -> Row:
        if job.id in rivals:
            return transitions.duplicating(job, rivals[job.id], now)
        return transitions.rescheduled(job if job.held_key else transitions.keyed(job), now)

    yield from rows.save(zip(before, map(placed, after), strict=True))
    return len(before)


def _completed(job: Row, task: Published) -> Row:
    """A key that it gains is not yet held. One that the call gave it stays as it is."""
    is_tied = job.parent_id or job.is_parent or job.unique_key
    new = task.applied(job, may_be_unique=not is_tied)
    kind = job.kind if job.unique_key else new.kind
    start_by = job.start_by or policy.start_by(new, new.due)
    return replace(new, kind=kind, held_key=job.held_key, start_by=start_by)


class Claim(NamedTuple):
    """A job as it was claimed, with its worker's task and scope."""

    job: Row
    task: Definition
    scope: tuple[str, ...]

    @property
    def lacks_options(self) -> bool:
        is_marked = bool(self.job.by_name) and self.job.token == 1
        return is_marked and Published.of(self.task, self.scope).changes_jobs

    @property
    def lacks_tenant(self) -> bool:
        """Its producer's middleware had no `scope` yet."""
        is_unscoped = (key := self.job.unique_key) is not None and key == unscoped(key)
        return self.job.token == 1 and is_unscoped and bool(chosen(self.job, self.scope))

    @property
    def lacks_tenants_group(self) -> bool:
        is_unscoped = bool(self.job.group_key) and self.job.group_key == group_name(self.job)
        return is_unscoped and bool(chosen(self.job, self.scope))

    @property
    def is_in_doubt(self) -> bool:
        lacks = self.lacks_options or self.lacks_tenant or self.lacks_tenants_group
        return lacks or is_unconfirmed(self.job)

    def corrected(self, locked: Row) -> Row:
        """It stays in the queue from which it was claimed. A new key is not yet held."""
        job = locked
        if self.lacks_options:
            new = _completed(replace(job, args=self.job.args), Published.of(self.task, self.scope))
            taken = ("max_attempts", "keep", "policy", "deadline", "unique_key", "unique_rule")
            job = replace(job, by_name=None, **{name: getattr(new, name) for name in taken})
        if is_unconfirmed(job):
            with contextlib.suppress(Exception):  # arguments that do not decode fail the job later
                job = transitions.rekeyed(job, key_with(job, self.task.key_values(self.job.args)))
        if self.lacks_tenant:
            new = reaching(job, replace(rule_of(job).reach, scope=self.scope))
            job = replace(job, unique_rule=new.unique_rule)
            job = transitions.rekeyed(job, new.unique_key or "")
        if self.lacks_tenants_group:  # it keeps its place, and waits there to be the head
            job = replace(in_tenants_group(job, self.scope), standing=Standing.WAITING)
        return confirmed(job)


def confirm(claims: Sequence[Claim]) -> Operation[list[bool]]:
    """Whether each may run as it was claimed. If not, it is to be released."""
    now, locked, _ = yield from rows.lock([claim.job.id for claim in claims], wait=True)
    _, successors, _ = yield from unique.lock_successors(locked.values(), wait=True)
    ours = {
        job.id: claim
        for claim in claims
        if (job := locked.get(claim.job.id))
        and (job.state, job.token) == (State.RUNNING, claim.job.token)
        and job.id not in successors
    }
    after = {id: claim.corrected(locked[id]) for id, claim in ours.items()}
    doubtful = [
        j for j in after.values() if j.unique_key and (ours[j.id].task.kinds[1:] or not j.held_key)
    ]
    rivals = yield from _rivals(doubtful, ours)
    changes, newer_calls = [], []
    yield from dependencies.redirect({id: rival.id for id, rival in rivals.items()})
    for id, job in after.items():
        if rival := rivals.get(id):
            changes.append((locked[id], transitions.duplicating(job, rival.id, now)))
            if _replaces(job, rival):
                newer_calls.append(_sent_again(ours[id], job))
        else:
            changes.append((locked[id], transitions.keyed(job)))
    yield from rows.save(changes)
    if newer_calls:
        yield from enqueue.enqueue(newer_calls)
    unchanged = {job.id for before, job in changes if job == confirmed(before)}
    return [claim.job.id in unchanged for claim in claims]


def _rivals(jobs: list[Row], claims: Mapping[int, Claim]) -> Operation[dict[int, Row]]:
    """By id, the job that would have kept each out, had its enqueue known all."""
    if not jobs:
        return {}
    ids = yield from _completed_meanwhile(jobs, claims)
    ids |= yield from unique.rivals([transitions.unkeyed(j) for j in jobs if j.id not in ids])
    found = {row.id: row for row in (yield from rows.fetch(set(ids.values()), args=False))}
    return {
        job.id: rival
        for job in jobs
        if (rival := found.get(ids.get(job.id, 0)))
        # Of two that each hold the key under one name, the later gives way when it is claimed.
        and not (job.held_key and is_unconfirmed(rival) and rival.id > job.id)
    }


def _completed_meanwhile(jobs: list[Row], claims: Mapping[int, Claim]) -> Operation[dict[int, int]]:
    """Duplicates that have come and gone while these jobs waited for their first start."""
    places = [
        (job.id, kind, job.unique_key, job.created_at)
        for job in jobs
        if job.token == 1 and not rule_of(job).replace
        for kind in claims[job.id].task.kinds
        if not (kind == job.kind and job.held_key)
    ]
    if not places:
        return {}
    columns = (("job", int), ("of_kind", str), ("of_key", str), ("since", int))
    found = yield from query(
        """
        SELECT job, id FROM :places AS wanted CROSS JOIN {jobs}
        WHERE kind = of_kind AND unique_key = of_key AND held_key IS NULL
            AND finalized_at > since AND state = 'completed'
        """,
        places=Batch.of_rows(columns, places),
    )
    return {job: rival for job, rival in found}


def _replaces(job: Row, rival: Row) -> bool:
    """Whether it is the later of two debounced calls."""
    are_debounced = rule_of(job).replace and rule_of(rival).replace
    return are_debounced and not rival.is_final and (job.due, job.id) > (rival.due, rival.id)


def _sent_again(claim: Claim, job: Row) -> NewJob:
    row = replace(transitions.keyed(transitions.cloned(job)), args=claim.job.args)
    return NewJob(transitions.route(row, 0))
