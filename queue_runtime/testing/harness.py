"""The real engine on a temporary database, with a clock that the test sets."""

import contextlib
import tempfile
from collections.abc import AsyncIterator, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import Any, Unpack

from queue_runtime.api.handle import Handle
from queue_runtime.api.runtime import Runtime
from queue_runtime.api.task import Task
from queue_runtime.errors import InvalidInput
from queue_runtime.model.control_flow import Discard, Retry
from queue_runtime.model.job import Job
from queue_runtime.model.options import HasId
from queue_runtime.model.row import FINAL, State
from queue_runtime.operations.admin import saved_flows
from queue_runtime.operations.admin.filters import Filter
from queue_runtime.storage.effects import Topic
from queue_runtime.sync.forms import Entered, sync_form
from queue_runtime.values import Duration, check_id, micros, moment, timestamp
from queue_runtime.worker.deploys import ReplayReport
from queue_runtime.worker.settings import Queues, WorkerOptions


class Harness:
    """No job runs and no time passes until the test says so."""

    def __init__(self, runtime: Runtime[Any], now: datetime, deps: object) -> None:
        self.runtime = runtime
        self._now = timestamp(now, "now")
        self._deps = deps

    @property
    def now(self) -> datetime:
        """The time as the queue sees it. Python's own clocks are left alone."""
        return moment(self._now)

    async def enqueued(
        self, task: Task[..., Any] | str | None = None, **filter: Unpack[Filter]
    ) -> list[Job]:
        """The unfinished jobs of a task or kind, or of all of them, oldest first."""
        filter.setdefault("states", [state for state in State if state not in FINAL])
        if task is not None:
            filter["kinds"] = [task if isinstance(task, str) else task.name]
        page = await self.runtime.jobs.list(limit=1000, **filter)
        jobs = list(page)
        while page.cursor:
            page = await self.runtime.jobs.list(limit=1000, after=page.cursor, **filter)
            jobs += page
        return jobs

    enqueued_sync = sync_form(enqueued)

    async def advance(self, duration: Duration) -> None:
        """Jump ahead. To a schedule that is downtime, so its `missed` rule applies."""
        self._now += micros(duration, "a duration")
        async with self.runtime._connections.session() as session:
            session.store.notifier.publish([Topic.ANYTHING])

    advance_sync = sync_form(advance)

    async def drain(
        self,
        queues: Queues = None,
        *,
        raise_errors: bool = True,
        deps: object = None,
        **options: Unpack[WorkerOptions],
    ) -> None:
        """Run all that is due, in every queue, and then raise the first error of a handler.

        A handler's own `Retry` or `Discard` is not an error.
        """
        runtime = self.runtime
        errors: list[BaseException] = []

        def collect(job: Job, error: BaseException) -> None:
            if not isinstance(error, Retry | Discard):
                errors.append(error)

        deps = self._deps if deps is None else deps
        runtime._registry.on_error.insert(0, collect)  # before any hook that may be slow
        try:
            async with runtime.worker(queues, deps=deps, **options) as worker:
                await worker.wait(until_idle=True)
                while queues is None and (others := await self._unserved(worker.health().running)):
                    for queue in others:
                        worker.scale(queue, options.get("concurrency", 100))
                    await worker.wait(until_idle=True)
        finally:
            runtime._registry.on_error.remove(collect)
        if errors and raise_errors:
            raise errors[0]

    drain_sync = sync_form(drain)

    async def save_flow(self, job: HasId) -> str:
        """A flow with its stored calls and its children, as JSON to keep with the tests."""
        return await self.runtime._connections.read(saved_flows.save(check_id(job.id)))

    save_flow_sync = sync_form(save_flow)

    async def load_flow(self, saved: str) -> Handle[Any]:
        """Put a saved flow into this database under a new id, to go on under today's code."""
        work = partial(saved_flows.load, saved_flows.parse(saved))
        return Handle(self.runtime, await self.runtime._connections.write(work))

    load_flow_sync = sync_form(load_flow)

    async def check_replay(self, saved: str) -> ReplayReport:
        """`jobs.check_replay` for a saved flow. The database is left without it."""
        jobs, flow = self.runtime.jobs, await self.load_flow(saved)
        try:
            for report in await jobs.check_replay(deps=self._deps, ids=[flow.id]):
                return report
            raise InvalidInput("what was saved is not an unfinished flow, so nothing was checked")
        finally:
            await jobs.delete(flow.id)

    check_replay_sync = sync_form(check_replay)

    async def _unserved(self, served: dict[str, int]) -> set[str]:
        return (await self.runtime.jobs.counts(final=False)).keys() - served.keys()


@contextlib.asynccontextmanager
async def harness(
    runtime: Runtime[Any],
    url: str | None = None,
    *,
    now: datetime | None = None,
    deps: object = None,
) -> AsyncIterator[Harness]:
    """Open `runtime` on a temporary SQLite file, or on `url`, with its clock stopped at `now`."""
    test = Harness(runtime, now or datetime.now(UTC), deps)
    connections, overrides = runtime._connections, dict(runtime.dependency_overrides)
    with tempfile.TemporaryDirectory(prefix="queue-runtime-") as folder:
        connections.clock = lambda: test._now
        try:
            async with runtime.open(
                url or f"sqlite:///{folder}/jobs.db?synchronous=normal", migrate=True
            ):
                await runtime.schedules.list()  # stores them, so that their time starts now
                yield test
        finally:
            connections.clock = None
            runtime.dependency_overrides.clear()
            runtime.dependency_overrides.update(overrides)


class SyncHarness:
    """A `Harness` for tests that cannot await: its methods block."""

    def __init__(self, harness: Harness) -> None:
        self._harness = harness
        self.runtime = harness.runtime
        self.enqueued = harness.enqueued_sync
        self.advance = harness.advance_sync
        self.drain = harness.drain_sync
        self.save_flow = harness.save_flow_sync
        self.load_flow = harness.load_flow_sync
        self.check_replay = harness.check_replay_sync

    @property
    def now(self) -> datetime:
        return self._harness.now


@contextlib.contextmanager
def harness_sync(
    runtime: Runtime[Any],
    url: str | None = None,
    *,
    now: datetime | None = None,
    deps: object = None,
) -> Iterator[SyncHarness]:
    """`harness`, for a plain `with`."""
    with Entered(harness(runtime, url, now=now, deps=deps)) as test:
        yield SyncHarness(test)
