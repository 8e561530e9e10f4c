"""Queues. One exists once a job or a worker names it; it has a row once it has a setting."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

from queue_runtime.arguments.payloads import check_merged_size, merge_metadata, read
from queue_runtime.driver import Batch
from queue_runtime.model.row import Standing, Wait
from queue_runtime.operations.maintenance.prune import WITH_FINAL_JOBS
from queue_runtime.operations.maintenance.timers import IS_DELAYED
from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workflows.signals import Signals
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Effects, Topic, queue_topic
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query
from queue_runtime.values import SECOND, moment


@dataclass(frozen=True, slots=True)
class Queue:
    """`retention` is how long discarded jobs stay. `oldest_wait` is in seconds.

    It is that of jobs that are due and wait only for a worker, even if none has moved them on.
    """

    name: str
    paused: bool
    paused_at: datetime | None
    retention: timedelta | None
    metadata: dict[str, Any]
    oldest_wait: float | None


def names() -> Operation[list[str]]:
    found = yield from query(
        f"""
        WITH RECURSIVE {WITH_FINAL_JOBS}
        SELECT name FROM with_final_jobs WHERE name IS NOT NULL UNION SELECT name FROM {{queues}}
        UNION SELECT DISTINCT queue FROM {{jobs}} WHERE state = 'available'
        UNION SELECT DISTINCT queue FROM {{jobs}} WHERE state = 'pending'
        UNION SELECT DISTINCT queue FROM {{jobs}} WHERE state IN ('scheduled', 'retryable')
        UNION SELECT DISTINCT queue FROM {{jobs}} WHERE worker IS NOT NULL
        """
    )
    served = [queue for worker in (yield from workers.live()) for queue in worker.queues]
    return sorted({*served, *(name for (name,) in found)})


def describe(wanted: list[str]) -> Operation[list[Queue]]:
    if not wanted:
        return []
    found = yield from query(
        """
        SELECT wanted, paused_at, retention, metadata, {now} - (
            SELECT min(coalesce(due_at, run_at)) FROM {jobs}
            WHERE state = 'available' AND queue = wanted
        )
        FROM :names AS names LEFT JOIN {queues} ON name = wanted
        """,
        names=Batch((("wanted", str),), [wanted]),
    )
    late = yield from _not_moved_on(wanted)
    return [
        Queue(
            name=name,
            paused=paused_at is not None,
            paused_at=moment(paused_at),
            retention=None if retention is None else timedelta(microseconds=retention),
            metadata=read(metadata, dict, {}),
            oldest_wait=_longest(waited, late.get(name)),
        )
        for name, paused_at, retention, metadata, waited in sorted(map(tuple, found))
    ]


_IS_DUE = "state = 'pending' AND paused IS NULL AND coalesce(due_at, run_at) <= {now}"
_NOT_MOVED_ON = f"""
    SELECT queue, {{now}} - min(since) FROM (
        SELECT queue, min(run_at) AS since FROM {{jobs}}
        WHERE {IS_DELAYED} AND run_at <= {{now}} AND queue IN :names GROUP BY queue
        UNION ALL
        SELECT queue, min(wait_until) FROM {{jobs}}
        WHERE wait_until <= {{now}} AND paused IS NULL AND queue IN :names GROUP BY queue
        UNION ALL
        SELECT queue, min(coalesce(due_at, run_at)) FROM {{jobs}}
        WHERE {_IS_DUE} AND queue IN :names AND (
            waits = 'fair' AND gate IS NULL OR waits IN ('fair', 'limit') AND queue IN :unserved
        ) GROUP BY queue
        UNION ALL
        SELECT queue, min(run_at) FROM {{jobs}} AS job
        WHERE {_IS_DUE} AND queue IN :unserved AND waits = 'dependencies' AND NOT EXISTS (
            SELECT 1 FROM {{edges}} AS edge JOIN {{jobs}} AS other ON other.id = edge.dependency
            WHERE edge.dependant = job.id AND other.finalized_at IS NULL
        ) GROUP BY queue
        UNION ALL
        SELECT queue, min(CASE WHEN waits = 'group' THEN coalesce(due_at, run_at) END) FROM {{jobs}}
        WHERE standing IS NOT NULL AND queue IN :names
        GROUP BY queue, group_key HAVING min(standing) = {Standing.WAITING:d}
    ) AS waiting GROUP BY queue
"""


def _not_moved_on(names: list[str]) -> Operation[dict[str, int | None]]:
    """By queue, the longest wait of a job that is not available only because no worker has acted.

    That is one whose time or signal has come, that lacks its turn of fair share, or whose group's
    head has not been woken. Only a worker can tell whether a limit has room, so in a queue with no
    worker the limited jobs count too.
    """
    served = yield from workers.kinds_by_queue()
    unserved = [name for name in names if name not in served]
    found = yield from query(_NOT_MOVED_ON, names=names, unserved=unserved)
    longest: dict[str, int | None] = {queue: waited for queue, waited in found}
    signalled = yield from query(
        f"""
        SELECT target, {{now}} - due_at FROM {{nudges}}
        WHERE due_at <= {{now}} AND subject = :subject ORDER BY due_at LIMIT {BATCH_SIZE}
        """,
        subject=Signals.subject,
    )
    waits = {int(id): waited for id, waited in reversed(signalled)}
    for job in (yield from rows.fetch(waits, args=False)) if waits else ():
        if job.waits == Wait.SIGNAL and not job.paused:
            longest[job.queue] = max(longest.get(job.queue) or 0, waits[job.id])
    return longest


def _longest(*waits: int | None) -> float | None:
    return max((max(wait, 0) / SECOND for wait in waits if wait is not None), default=None)


def describe_all() -> Operation[list[Queue]]:
    return (yield from describe((yield from names())))


def is_paused(name: str) -> Operation[bool]:
    sql = "SELECT 1 FROM {queues} WHERE name = :name AND paused_at IS NOT NULL"
    return bool((yield from query(sql, name=name)))


def pause(name: str, paused: bool) -> Operation[None]:
    wanted = (yield from names()) if name == "*" else [name]
    if not wanted:
        return
    if paused:
        yield from query(
            """
            INSERT INTO {queues} AS queue (name, paused_at)
            SELECT wanted, {now} FROM :names AS names WHERE true
            ON CONFLICT (name) DO UPDATE
            SET paused_at = coalesce(queue.paused_at, excluded.paused_at)
            """,
            names=Batch((("wanted", str),), [wanted]),
        )
    else:
        yield from query("UPDATE {queues} SET paused_at = NULL WHERE name IN :names", names=wanted)
    yield Effects(topics=(Topic.CONTROL, *map(queue_topic, wanted)))


def update(name: str, changes: dict[str, Any], max_payload: int) -> Operation[Queue]:
    """`changes` may have `retention`, and `metadata` to merge."""
    ((retention, metadata),) = yield from query(
        """
        INSERT INTO {queues} (name) VALUES (:name)
        ON CONFLICT (name) DO UPDATE SET name = excluded.name RETURNING retention, metadata
        """,
        name=name,
    )
    if changes.get("metadata"):
        check_merged_size(metadata, changes["metadata"], max_payload)
    yield from query(
        "UPDATE {queues} SET retention = :retention, metadata = :metadata WHERE name = :name",
        name=name,
        retention=changes.get("retention", retention),
        metadata=merge_metadata(metadata, changes.get("metadata")),
    )
    return (yield from describe([name]))[0]
