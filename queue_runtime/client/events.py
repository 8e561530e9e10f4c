"""What happens in this process, told to the log and to those who want to watch."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any, Self

from msgspec.structs import replace

from queue_runtime.errors import DatabaseError
from queue_runtime.model.job import Job, job_of
from queue_runtime.model.row import Row
from queue_runtime.storage import rows
from queue_runtime.storage.operation import chunks
from queue_runtime.storage.store import Store
from queue_runtime.sync.calls import BlockingCall
from queue_runtime.sync.threads import on_event_loop


class _Harmless(logging.LoggerAdapter[logging.Logger]):
    """The application's filters and handlers run inside a log call, and must not end a job."""

    def log(self, level: int, msg: object, *args: object, **kwargs: Any) -> None:
        with contextlib.suppress(Exception, SystemExit):
            self.logger.log(level, msg, *args, stacklevel=2, **kwargs)


logger = _Harmless(logging.getLogger("queue_runtime"))


class EventType(StrEnum):
    """A job's event is sent once its change is stored."""

    JOB_STARTED = "job_started"
    JOB_COMPLETED = "job_completed"
    JOB_FAILED = "job_failed"
    JOB_DISCARDED = "job_discarded"
    JOB_CANCELLED = "job_cancelled"
    JOB_SNOOZED = "job_snoozed"
    JOB_RELEASED = "job_released"
    JOB_SUSPENDED = "job_suspended"
    JOB_CONTINUED = "job_continued"
    JOB_RESCUED = "job_rescued"
    JOB_STUCK = "job_stuck"
    JOB_UNSTUCK = "job_unstuck"
    QUEUE_PAUSED = "queue_paused"
    QUEUE_RESUMED = "queue_resumed"
    LEADER_ELECTED = "leader_elected"
    LEADER_RESIGNED = "leader_resigned"
    EVENTS_LOST = "events_lost"


@dataclass(frozen=True, slots=True)
class Event:
    """`duration` is the seconds that the handler ran. `lost` counts the events a reader missed."""

    type: EventType
    job: Job | None = None
    queue: str | None = None
    worker: str | None = None
    duration: float | None = None
    lost: int = 0


class EventStream:
    """An endless iterator, async or not. When its buffer is full, the oldest events make way."""

    def __init__(self, size: int) -> None:
        self._buffer: deque[Event] = deque(maxlen=size)
        self._lost = 0
        self._loop = asyncio.get_running_loop()
        self._arrived = asyncio.Event()
        self._closed = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Event:
        while not self._buffer:
            if self._closed:
                raise StopAsyncIteration
            self._arrived.clear()
            await self._arrived.wait()
        if self._lost:
            lost, self._lost = self._lost, 0
            return Event(EventType.EVENTS_LOST, lost=lost)
        return self._buffer.popleft()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Event:
        try:
            return BlockingCall(self._loop, self.__anext__()).result()
        except StopAsyncIteration:
            raise StopIteration from None

    def _put(self, event: Event) -> None:
        if on_event_loop() is not self._loop:
            with contextlib.suppress(RuntimeError):  # the reader's loop has closed
                self._loop.call_soon_threadsafe(self._put, event)
            return
        self._lost += len(self._buffer) == self._buffer.maxlen
        self._buffer.append(event)
        self._arrived.set()


class Events:
    """Callers test `listeners` first, so that events cost nothing while nobody listens."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Event], None]] = []

    @contextlib.contextmanager
    def stream(self, size: int) -> Iterator[EventStream]:
        stream = EventStream(size)
        self.listeners.append(stream._put)
        try:
            yield stream
        finally:
            self.listeners.remove(stream._put)
            stream._closed = True
            stream._arrived.set()

    def emit(self, type: EventType, row: Row | None = None, **details: Any) -> None:
        if not self.listeners:
            return
        event = Event(type, job_of(row), row.queue, **details) if row else Event(type, **details)
        for listener in self.listeners:
            listener(event)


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
    for some in chunks(jobs if events.listeners else [], rows.JOBS_PER_READ):
        args: dict[int, str] = {}
        with contextlib.suppress(DatabaseError):
            args = {row.id: row.args for row in await store.read(rows.fetch([j.id for j in some]))}
        for job in some:
            events.emit(type, replace(job, args=args.get(job.id, "")), worker=worker)
