"""The jobs that `on_discard` asks for.

A worker stores the hooks of its tasks before it claims anything. So any process can enqueue one
in the transaction of a discard, whether or not it has the task, or the job's producer had.
"""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec.structs import replace

from queue_runtime.driver import Batch
from queue_runtime.model import fair_share, transitions
from queue_runtime.model.job import job_of
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.policy import Hook
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs import enqueue
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, chunks, query

_JOBS_PER_READ = 20
"""Arguments can be large, so only a few jobs' are in memory at once."""

_hook = msgspec.json.Decoder(Hook).decode


def declare(worker: str, hooks: Mapping[str, Hook]) -> Operation[None]:
    """`hooks` is by the kind of the jobs that are discarded."""
    stored = sorted((kind, msgspec.json.encode(hook).decode()) for kind, hook in hooks.items())
    yield from query(
        """
        INSERT INTO {discard_hooks} (kind, hook, worker)
        SELECT kind, hook, :worker FROM :hooks AS declared WHERE true
        ON CONFLICT (kind) DO UPDATE SET hook = excluded.hook, worker = excluded.worker
        """,
        hooks=Batch.of_rows((("kind", str), ("hook", str)), stored),
        worker=worker,
    )


def missing(hooks: Mapping[str, Hook]) -> Operation[dict[str, Hook]]:
    """Those that were forgotten, as while their worker was cut off from the database."""
    found = yield from query("SELECT kind FROM {discard_hooks}")
    return {kind: hooks[kind] for kind in hooks.keys() - {kind for (kind,) in found}}


def enqueue_for(discarded: Sequence[Row]) -> Operation[None]:
    found = yield from query(
        "SELECT kind, hook FROM {discard_hooks} WHERE kind IN :kinds",
        kinds=list({job.kind for job in discarded}),
    )
    hooks = {kind: _hook(text) for kind, text in found}
    for ids in chunks(sorted(job.id for job in discarded if job.kind in hooks), _JOBS_PER_READ):
        jobs = yield from rows.fetch(ids)
        yield from enqueue.enqueue([_job_for(job, hooks[job.kind]) for job in jobs])


def _job_for(discarded: Row, hook: Hook) -> NewJob:
    """It carries the discarded job whole, since that may be retried or pruned before it runs."""
    try:
        args = msgspec.json.encode({hook.parameter: job_of(discarded)})
    except RecursionError:  # arguments that only just decode; the discard must not fail for that
        args = msgspec.json.encode({hook.parameter: job_of(replace(discarded, args=""))})
    queue = discarded.queue if hook.follows_queue else hook.row.queue
    row = replace(hook.row, args=args.decode(), queue=queue, headers=discarded.headers)
    if discarded.fair_key is not None:
        row = transitions.route(fair_share.keyed(row, discarded.fair_key, discarded.weight), 0)
    return NewJob(row)


def forget_removed() -> Operation[None]:
    """A hook has left the code when some worker has its task, and no worker has the hook.

    Workers that have died still count, since their jobs may be about to be discarded.
    """
    found = yield from query("SELECT kind, hook, worker FROM {discard_hooks}")
    if not found:
        return
    known = yield from workers.kinds_known()
    for kind, text, worker in found:
        if kind in known and _hook(text).row.kind not in known:
            # A worker that has signed on since then has put its own id there.
            yield from query(
                "DELETE FROM {discard_hooks} WHERE kind = :kind AND worker = :worker",
                kind=kind,
                worker=worker,
            )
