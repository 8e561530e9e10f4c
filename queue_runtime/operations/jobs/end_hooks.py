"""The jobs that `on_discard`, `on_cancel` and a call's `on_incomplete` ask for.

A worker stores the hooks of its tasks before it claims anything. So any process can enqueue one
in the transaction that ends a job, whether or not it has the task, or the job's producer had.
"""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import msgspec
from msgspec.structs import replace

from queue_runtime.arguments.payloads import json_text
from queue_runtime.driver import Batch
from queue_runtime.model import fair_share, transitions
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.policy import Hook
from queue_runtime.model.row import Row, State, policy_of
from queue_runtime.operations.jobs import enqueue
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, chunks, execute, query

_hook = msgspec.json.Decoder(Hook).decode


Hooks: TypeAlias = Mapping[tuple[str, str], Hook]
"""By the state in which a job ends, and its kind."""

_TABLES: dict[str, str] = {State.DISCARDED: "{discard_hooks}", State.CANCELLED: "{cancel_hooks}"}
_ALL = " UNION ALL ".join(
    f"SELECT '{state}' AS ending, kind, hook, worker FROM {table}"
    for state, table in _TABLES.items()
)


def declare(worker: str, hooks: Hooks) -> Operation[None]:
    for state, table in _TABLES.items():
        own = {kind: hook for (ending, kind), hook in hooks.items() if ending == state}
        if stored := sorted((k, json_text(hook)) for k, hook in own.items()):
            yield from execute(
                f"""
                INSERT INTO {table} (kind, hook, worker)
                SELECT kind, hook, :worker FROM :hooks AS declared WHERE true
                ON CONFLICT (kind) DO UPDATE SET hook = excluded.hook, worker = excluded.worker
                """,
                hooks=Batch.of_rows((("kind", str), ("hook", str)), stored),
                worker=worker,
            )


def missing(hooks: Hooks) -> Operation[Hooks]:
    """Those that were forgotten, as while their worker was cut off from the database."""
    found = {(ending, kind) for ending, kind, *_ in (yield from query(_ALL))}
    return {key: hook for key, hook in hooks.items() if key not in found}


def enqueue_for(dead: Sequence[Row]) -> Operation[None]:
    found = yield from query(
        f"SELECT ending, kind, hook FROM ({_ALL}) AS hooks WHERE kind IN :kinds",
        kinds=list({job.kind for job in dead}),
    )
    declared = {(ending, kind): _hook(text) for ending, kind, text in found}
    yield from _enqueue({job.id: _hooks(job, declared.get((job.state, job.kind))) for job in dead})


def enqueue_before_deleting(jobs: Sequence[Row]) -> Operation[None]:
    return _enqueue({job.id: _hooks(job) for job in jobs if not job.is_final})


def _hooks(job: Row, of_task: Hook | None = None) -> list[Hook]:
    """A call may name the hook that its task has anyway, which then runs once."""
    hooks, own = [of_task] if of_task else [], policy_of(job).on_incomplete
    if own and not (of_task and of_task.row.kind == own):
        hooks.append(Hook(Row(kind=own), "job", follows_queue=True))
    return hooks


def _enqueue(hooks: Mapping[int, Sequence[Hook]]) -> Operation[None]:
    """They are given by the id of the job that has ended."""
    for ids in chunks(sorted(id for id in hooks if hooks[id]), rows.JOBS_PER_READ):
        found = yield from rows.fetch(ids)
        # A job that recalls a flow only borrows that flow's kind.
        if jobs := [job for job in found if not policy_of(job).recalls]:
            yield from enqueue.enqueue([_job_for(j, hook) for j in jobs for hook in hooks[j.id]])


def _job_for(dead: Row, hook: Hook) -> NewJob:
    """It carries the job whole, since that may be retried or pruned before it runs."""
    try:
        args = msgspec.json.encode({hook.parameter: job_of(dead)})
    except RecursionError:  # arguments that only just decode; its end must not fail for that
        args = msgspec.json.encode({hook.parameter: job_of(replace(dead, args=""))})
    queue = dead.queue if hook.follows_queue else hook.row.queue
    row = replace(hook.row, args=args.decode(), queue=queue, headers=dead.headers)
    if dead.fair_key is not None:
        row = transitions.route(fair_share.keyed(row, dead.fair_key, dead.weight), 0)
    return NewJob(row)


def forget_removed() -> Operation[None]:
    """A hook has left the code when some worker has its task, and no worker has the hook.

    Workers that have died still count, since their jobs may be about to be discarded.
    """
    found = yield from query(_ALL)
    if not found:
        return
    known = yield from workers.kinds_known()
    for ending, kind, text, worker in found:
        if kind in known and _hook(text).row.kind not in known:
            # A worker that has signed on since then has put its own id there.
            yield from query(
                f"DELETE FROM {_TABLES[ending]} WHERE kind = :kind AND worker = :worker",
                kind=kind,
                worker=worker,
            )
