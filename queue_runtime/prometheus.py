"""Prometheus metrics: what this process's workers do, and what waits in the database."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from datetime import timedelta
from typing import Any, TypeAlias

from queue_runtime import Event, EventType, QueueError, Runtime
from queue_runtime.errors import how_to_install
from queue_runtime.event_loop import start_task
from queue_runtime.values import check_int, seconds

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
except ModuleNotFoundError as error:
    raise ImportError(f"metrics need a library: {how_to_install('prometheus')}") from error

__all__ = ["Metrics"]

logger = logging.getLogger("queue_runtime")

_OTHER = "__other__"
_BUCKETS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900, 3600)
_BUFFER = 200_000
"""Events are read at each pass of the loop, so only one pass's worth has to fit."""

_Readings: TypeAlias = dict[tuple[Gauge, tuple[str, ...]], float]


class Metrics:
    """The metrics, registered in `registry`. They move only during `watch`.

    Queues past the first `max_queues`, and pairs of queue and kind past the first `max_kinds`,
    share the label value `__other__`.
    """

    def __init__(
        self, registry: CollectorRegistry = REGISTRY, *, max_queues: int = 100, max_kinds: int = 500
    ) -> None:
        self._max_queues = check_int(max_queues, "max_queues", 0)
        self._max_kinds = check_int(max_kinds, "max_kinds", 0)
        self._queues: set[str] = set()
        self._kinds: set[tuple[str, str]] = set()
        self._leading: set[str | None] = set()
        self._readings: dict[Runtime[Any], _Readings] = {}
        self._down: set[Runtime[Any]] = set()
        common: dict[str, Any] = {"namespace": "queue_runtime", "registry": registry}

        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(name, help, labels, **common)

        def histogram(name: str, help: str, *labels: str) -> Histogram:
            return Histogram(name, help, labels, buckets=_BUCKETS, **common)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            """Of the database, which each process reads for itself."""
            return Gauge(name, help, labels, multiprocess_mode="livemax", **common)

        def own_gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(name, help, labels, multiprocess_mode="livesum", **common)

        self._outcomes = counter("job_outcomes", "How attempts ended.", "queue", "kind", "outcome")
        self._run = histogram("job_run_seconds", "Time in the handler.", "queue", "kind")
        self._wait = histogram("job_wait_seconds", "Time from due to started.", "queue")
        self._rescues = counter("job_rescues", "Jobs taken back from dead workers.", "queue")
        self._stuck = own_gauge(
            "jobs_stuck", "Handlers that were told to stop, and run on.", "queue"
        )
        self._leader = own_gauge("leader", "Whether a worker of this process is the leader.")
        self._elections = counter("leader_elections", "Times that this process became the leader.")
        self._lost = counter("events_lost", "Events that these metrics missed.")
        self._depth = gauge("queue_depth", "Unfinished jobs.", "queue", "state")
        self._oldest = gauge("queue_oldest_wait_seconds", "Longest wait of a due job.", "queue")
        self._paused = gauge("queue_paused", "Whether the queue is paused.", "queue")
        self._workers = gauge("queue_workers", "Live workers that serve the queue.", "queue")
        self._up = gauge("database_up", "Whether the last reading of the queues succeeded.")

    @contextlib.asynccontextmanager
    async def watch(
        self, runtime: Runtime[Any], *, every: float | timedelta | None = 15
    ) -> AsyncIterator[None]:
        """Count the runtime's events, and `refresh` at this interval unless it is None.

        Enter it before the worker, or the worker's election and first jobs are missed. Several
        runtimes may be watched at once, and queues of one name are then counted together.
        """
        interval = None if every is None else seconds(every, "every", positive=True)
        tasks = []
        try:
            async with runtime.events(buffer=_BUFFER) as events:
                tasks.append(start_task(self._count(events)))
                if interval is None:
                    yield
                    return
                await self.refresh(runtime)
                tasks.append(start_task(self._keep_fresh(runtime, interval)))
                try:
                    yield
                finally:
                    tasks[-1].cancel()
        finally:
            if tasks:  # the stream has closed, so counting ends with its last event
                await asyncio.wait(tasks)

    async def refresh(self, runtime: Runtime[Any]) -> None:
        """Read the queues now. If that fails, `database_up` is 0 and the old values stay."""
        try:
            async with runtime:
                counts = await runtime.jobs.counts(final=False)
                queues = await runtime.queues.list()
                workers = await runtime.workers.list()
        except QueueError as error:
            logger.warning("could not read the queues for metrics: %s", error)
            self._down.add(runtime)
            self._up.set(0)
            return
        readings = defaultdict(float, dict.fromkeys(self._readings.get(runtime, ()), 0.0))
        for queue in queues:
            name = self._queue(queue.name)
            for state in ("available", "scheduled", "retryable", "pending", "running"):
                by_state: dict[Any, int] = counts.get(queue.name, {})
                readings[self._depth, (name, state)] += by_state.get(state, 0)
            for gauge, value in (
                (self._oldest, queue.oldest_wait or 0),
                (self._paused, queue.paused),
                (self._workers, sum(queue.name in worker.queues for worker in workers)),
            ):
                readings[gauge, (name,)] = max(readings[gauge, (name,)], value)
        self._readings[runtime] = readings
        for gauge, labels in readings:
            values = [each.get((gauge, labels), 0) for each in self._readings.values()]
            gauge.labels(*labels).set(sum(values) if gauge is self._depth else max(values))
        self._down.discard(runtime)
        self._up.set(not self._down)

    async def _keep_fresh(self, runtime: Runtime[Any], interval: float) -> None:
        while True:
            await asyncio.sleep(interval)
            await self.refresh(runtime)

    async def _count(self, events: AsyncIterator[Event]) -> None:
        async for event in events:
            if event.job:
                self._count_job(event)
            elif event.type is EventType.LEADER_ELECTED:
                self._elections.inc()
                self._leading.add(event.worker)
                self._leader.set(1)
            elif event.type is EventType.LEADER_RESIGNED:
                self._leading.discard(event.worker)
                self._leader.set(bool(self._leading))
            elif event.type is EventType.EVENTS_LOST:
                self._lost.inc(event.lost)

    def _count_job(self, event: Event) -> None:
        job = event.job
        assert job
        queue = self._queue(job.queue)
        if event.type is EventType.JOB_STARTED:
            waited = (job.attempted_at or job.run_at) - job.run_at
            self._wait.labels(queue).observe(max(waited.total_seconds(), 0))
        elif event.type is EventType.JOB_RESCUED:
            self._rescues.labels(queue).inc()
        elif event.type in (EventType.JOB_STUCK, EventType.JOB_UNSTUCK):
            self._stuck.labels(queue).inc(1 if event.type is EventType.JOB_STUCK else -1)
        else:
            kind = job.kind if _admit(self._kinds, (queue, job.kind), self._max_kinds) else _OTHER
            self._outcomes.labels(queue, kind, event.type.removeprefix("job_")).inc()
            if event.duration is not None:
                self._run.labels(queue, kind).observe(event.duration)

    def _queue(self, name: str) -> str:
        return name if _admit(self._queues, name, self._max_queues) else _OTHER


def _admit(known: set[Any], value: object, limit: int) -> bool:
    if len(known) < limit:
        known.add(value)
    return value in known
