"""Telling the log and the listeners of jobs that changed with no handler here to see it."""

import contextlib

from msgspec.structs import replace

from queue_runtime.client.events import Events, EventType
from queue_runtime.client.log import logger
from queue_runtime.errors import DatabaseError
from queue_runtime.model.row import Row
from queue_runtime.storage import rows
from queue_runtime.storage.operation import chunks
from queue_runtime.storage.store import Store

_JOBS_PER_READ = 20
"""Arguments can be large, so only a few jobs' are in memory at once."""


async def report_discards(
    store: Store, events: Events, jobs: list[Row], worker: str | None = None
) -> None:
    for job in jobs:
        logger.error("job %d (%r) was discarded: %r", job.id, job.kind, job.error)
    await emit_with_arguments(store, events, EventType.JOB_DISCARDED, jobs, worker)


async def emit_with_arguments(
    store: Store, events: Events, type: EventType, jobs: list[Row], worker: str | None
) -> None:
    """Operations leave arguments unread. In an outage the events go out without them."""
    for some in chunks(jobs if events.listeners else [], _JOBS_PER_READ):
        args: dict[int, str] = {}
        with contextlib.suppress(DatabaseError):
            args = {row.id: row.args for row in await store.read(rows.fetch([j.id for j in some]))}
        for job in some:
            events.emit(type, replace(job, args=args.get(job.id, "")), worker=worker)
