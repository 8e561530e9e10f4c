"""Serving several runtimes from one process, such as one for each tenant's schema."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from functools import partial
from typing import Any, Unpack

import anyio

from queue_runtime import values
from queue_runtime.api.runtime import Runtime
from queue_runtime.client.loops import Loop
from queue_runtime.errors import ConfigurationError, DatabaseError
from queue_runtime.event_loop import start_task
from queue_runtime.sync.forms import sync_form, to_loop
from queue_runtime.values import Duration
from queue_runtime.worker import settings
from queue_runtime.worker.pool import Health, Worker
from queue_runtime.worker.settings import WorkerOptions
from queue_runtime.worker.shared_resources import SharedResources

_HEAD_START = 0.1
"""Runtimes start one after another, but one that is slow keeps the next waiting only this long."""
_LONGEST_RETRY = 10.0


class Shards:
    """Runtimes by name. Their workers share this process's connections, slots and threads."""

    def __init__(self, runtimes: Mapping[Any, Runtime[Any]]) -> None:
        if not isinstance(runtimes, Mapping) or not runtimes:
            raise values.refuse("the shards", "a mapping of names to runtimes", runtimes)
        self.runtimes: dict[str, Runtime[Any]] = {}
        for key, runtime in runtimes.items():
            name = values.check_name(str(key), "a shard's name")
            if not isinstance(runtime, Runtime):
                raise values.refuse(f"shard {name!r}", "a Runtime", runtime)
            if "/" in name or not name.strip("."):
                raise values.refuse("a shard's name", "fit to be one part of a URL's path", name)
            if name in self.runtimes:
                raise ConfigurationError(f"two shards are named {name!r}")
            self.runtimes[name] = runtime

    @asynccontextmanager
    async def worker(
        self,
        queues: settings.Queues = None,
        *,
        deps: object = None,
        **options: Unpack[WorkerOptions],
    ) -> AsyncIterator["ShardsWorker"]:
        """As `Runtime.worker`, but a queue's concurrency is for all of the runtimes together.

        One whose database is down is tried until it starts. If none can start, this raises.
        """
        self._check_distinct()
        if options.get("process_pool") is not False:
            self._refuse_processes()
        resources = SharedResources(len(self.runtimes))
        if not (queues is None or isinstance(queues, str | Mapping)):
            queues = list(queues)
        worker = ShardsWorker(
            {
                name: partial(runtime._worker, queues, deps, options, resources, name)
                for name, runtime in self.runtimes.items()
            }
        )
        try:
            await worker._start()
            yield worker
        finally:
            await worker.stop()

    worker_sync = sync_form(worker)

    def _refuse_processes(self) -> None:
        for name, runtime in self.runtimes.items():
            for kind in (kind for kind, task in runtime._definitions.items() if task.in_process):
                raise ConfigurationError(
                    f"task {kind!r} of shard {name!r} has process=True, and shards cannot share"
                    " child processes; serve that runtime with a worker of its own"
                )

    def _check_distinct(self) -> None:
        names: dict[object, str] = {}
        for name, runtime in self.runtimes.items():
            if (first := names.setdefault(runtime._connections.which_queue(), name)) != name:
                raise ConfigurationError(
                    f"shards {first!r} and {name!r} are one queue, at {runtime.database.url};"
                    " give each its own URL or Postgres schema"
                )


_Open = Callable[[], AbstractAsyncContextManager[Worker]]


class _Shard:
    """One runtime's worker, from the first try at starting it until it has stopped."""

    def __init__(self, name: str, open: _Open) -> None:
        self.name = name
        self.worker: Worker | None = None
        self.error: Exception | None = None
        self.tried = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        self._open = open
        self._starting = Loop(f"starting shard {name!r}", self._serve, _LONGEST_RETRY)

    async def run(self) -> None:
        while not self.worker:
            try:
                await self._serve()
            except Exception as error:
                self.error = error
                self.tried.set()
                await asyncio.sleep(self._starting.failed(error))

    async def _serve(self) -> None:
        async with self._open() as self.worker:
            self.error = None
            self._starting.recovered()
            self.tried.set()
            await self.worker.wait()

    async def stop(self, grace: Duration | None) -> None:
        if self.worker:
            await self.worker.stop(grace)
        elif self.task:
            self.task.cancel()
            self.tried.set()
        if self.task:
            with anyio.CancelScope(shield=True):
                await asyncio.wait([self.task])

    async def wait_until_idle(self) -> None:
        await self.tried.wait()
        if self.worker:
            await self.worker.wait(until_idle=True)

    def health(self) -> Health:
        if self.worker:
            return self.worker.health()
        return Health(False, False, False, {}, [f"not started: {self.error or 'it is slow'}"], [])


class ShardsWorker:
    """The live workers of some `Shards`, from `async with shards.worker() as worker`."""

    def __init__(self, openers: Mapping[str, _Open]) -> None:
        self._shards = [_Shard(name, open) for name, open in openers.items()]
        self._loop = asyncio.get_running_loop()
        self._stopping = asyncio.Event()

    def health(self) -> Health:
        """While any runtime can work, the faults of the others are only warnings."""
        each = {shard.name: shard.health() for shard in self._shards}
        faults = [f"{name}: {text}" for name, one in each.items() for text in one.faults]
        warnings = [f"{name}: {text}" for name, one in each.items() for text in one.warnings]
        running: Counter[str] = Counter()
        for one in each.values():
            running.update(one.running)
        if ok := any(one.ok for one in each.values()):
            faults, warnings = [], faults + warnings
        leads = any(one.is_leader for one in each.values())
        return Health(ok, self._stopping.is_set(), leads, dict(running), faults, warnings)

    async def wait(self, *, until_idle: bool = False) -> None:
        """Return when `stop` is called or, with `until_idle`, when nothing is due or running.

        If a runtime could not start, its error is raised once the others are idle.
        """
        await to_loop(self._loop)
        if not until_idle:
            await self._stopping.wait()
            return
        while not self._stopping.is_set():  # a job may enqueue on a runtime that was idle
            started = self._attempts_started()
            await asyncio.gather(*(shard.wait_until_idle() for shard in self._shards))
            if started == self._attempts_started():
                break
        for shard in self._shards:
            if shard.error and not self._stopping.is_set():
                raise DatabaseError(f"shard {shard.name!r} did not start: {shard.error}")

    wait_sync = sync_form(wait)

    async def stop(self, grace: Duration | None = None) -> None:
        """As `Worker.stop`, for all of them at once."""
        await to_loop(self._loop)
        self._stopping.set()
        with anyio.CancelScope(shield=True):
            await asyncio.gather(*(shard.stop(grace) for shard in self._shards))

    stop_sync = sync_form(stop)

    def _attempts_started(self) -> int:
        return sum(shard.worker._slots.attempts_started for shard in self._shards if shard.worker)

    async def _start(self) -> None:
        """Returns once each has had its head start, and any one is serving."""
        for shard in self._shards:
            shard.task = start_task(shard.run(), name=f"queue-runtime {shard.name}")
            with suppress(TimeoutError):
                async with asyncio.timeout(_HEAD_START):
                    await shard.tried.wait()
        while not any(shard.worker for shard in self._shards):
            errors = [shard.error for shard in self._shards if shard.error]
            if len(errors) == len(self._shards):
                raise errors[0]
            await asyncio.sleep(_HEAD_START)
