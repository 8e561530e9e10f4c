"""The runtime: an application's tasks, bound to its database."""

import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial, wraps
from typing import Any, Generic, Self, Unpack, cast

from typing_extensions import TypeVar

from queue_runtime import values
from queue_runtime.api.database import DatabaseAdmin
from queue_runtime.api.entries import Entries
from queue_runtime.api.jobs import Jobs
from queue_runtime.api.limits import Limits
from queue_runtime.api.producer import Producer
from queue_runtime.api.queues import Queues
from queue_runtime.api.runtime_spec import spec_of
from queue_runtime.api.schedules import Schedules
from queue_runtime.api.selection import Blocks
from queue_runtime.api.tasks import Tasks
from queue_runtime.api.workers import Workers
from queue_runtime.arguments.payloads import DEFAULT_MAX_BYTES
from queue_runtime.client.connections import Connections, Password
from queue_runtime.client.events import EventStream
from queue_runtime.client.registry import Registry
from queue_runtime.driver import redact, url_text
from queue_runtime.sync.forms import sync_form
from queue_runtime.values import Duration
from queue_runtime.worker import extension, pool, settings
from queue_runtime.worker.extension import Extension
from queue_runtime.worker.middleware import Middleware, hooks_of
from queue_runtime.worker.pool import Worker
from queue_runtime.worker.settings import Settings, WorkerOptions
from queue_runtime.worker.shared_resources import SharedResources

Deps = TypeVar("Deps", default=Any)
Block = TypeVar("Block", bound=Callable[..., Any])


def _also_on_this_thread(block: Block) -> Block:
    """A blocking form is entered on the background loop, but selects its runtime for its caller."""

    @wraps(block)
    @contextmanager
    def selecting(runtime: "Runtime[Any]", /, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with block(runtime, *args, **kwargs) as value, runtime._blocks.inside():
            yield value

    return cast(Block, selecting)


class Runtime(Tasks, Producer, Generic[Deps]):
    """Making one does no I/O. An async call on a closed runtime connects for that call alone.

    Without a `url`, `QUEUE_RUNTIME_URL` is read on opening. `migrate=False` only checks the
    schema, and `notify=False` only polls. `listen_url` is for Postgres, and so is `password`:
    a function, plain or async, that is asked for each new connection.
    `max_payload` is in bytes. `pool_size` and `timeout` are for the application's own calls.
    With a level as `job_logs`, what handlers log is kept with their jobs.
    """

    _connections_class = Connections

    def __init__(
        self,
        url: str | None = None,
        *,
        migrate: bool = True,
        schema: str | None = None,
        notify: bool = True,
        listen_url: str | None = None,
        password: Password | None = None,
        middleware: Iterable[Middleware] = (),
        max_payload: int = DEFAULT_MAX_BYTES,
        pool_size: int = 10,
        timeout: Duration | None = None,
        job_logs: int | str | None = None,
    ) -> None:
        super().__init__()
        self._blocks = Blocks()
        values.check_int(max_payload, "max_payload", 1, 256 * 1024 * 1024)
        values.check_int(pool_size, "pool_size", 1, 10_000)
        limit = None if timeout is None else values.seconds(timeout, "timeout", positive=True)
        self._registry = Registry(
            self._definitions, max_payload, _level(job_logs), **hooks_of(middleware)
        )
        if password is not None and not callable(password):  # the value is not shown
            raise values.refuse(
                "password", "a function; a fixed one goes in the URL", type(password)
            )
        url = None if url is None else url_text(url)
        self._connections = self._connections_class(
            url,
            migrate,
            schema,
            notify,
            listen_url,
            pool_size,
            limit,
            self._registry.events,
            password,
        )
        self.jobs = Jobs(self._connections, self._registry)
        self.queues = Queues(self._connections, max_payload)
        self.schedules = Schedules(
            self._connections, self._registry, self._declarations, self._handles
        )
        self.limits = Limits(self._connections, self._registry)
        self.workers = Workers(self._connections)
        self.entries = Entries(self._connections, max_payload)
        self._more_queues: set[str] = set()
        """Served by default, though no task names them."""
        self.database = DatabaseAdmin(self._connections)

    @property
    def _runtime(self) -> Producer:
        return self

    def _runtimes(self) -> dict[Producer, Blocks]:
        return {self: self._blocks}

    @property
    def dependency_overrides(self) -> dict[Callable[..., Any], Callable[..., Any]]:
        """For tests: maps a provider in a `Depends` to the function to call in its place."""
        return self._registry.overrides

    def extend(self, extension: Extension) -> None:
        """Have the extension take part in starting and stopping this runtime's workers."""
        if not isinstance(extension, Extension):
            raise values.refuse("an extension", "an instance of an Extension subclass", extension)
        self._registry.extensions.append(extension)

    def __repr__(self) -> str:
        url = self._connections.url
        return f"Runtime({redact(url)!r})" if url else "Runtime()"

    async def __aenter__(self) -> Self:
        await self._connections.enter_block()
        self._blocks.enter()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        self._blocks.leave()
        await self._connections.leave_block()

    @asynccontextmanager
    async def open(
        self, url: str | None = None, *, migrate: bool | None = None
    ) -> AsyncIterator[Self]:
        """Open the runtime for this block, with `url` and `migrate` if given. Blocks may nest."""
        await self._connections.enter_block(url, migrate)
        try:
            with self._blocks.inside():
                yield self
        finally:
            await self._connections.leave_block()

    open_sync = _also_on_this_thread(sync_form(open))

    @asynccontextmanager
    async def worker(
        self,
        queues: settings.Queues = None,
        *,
        deps: Deps | None = None,
        **options: Unpack[WorkerOptions],
    ) -> AsyncIterator[Worker]:
        """Run jobs during this block. `queues` is names or `{name: concurrency}`.

        By default it serves every queue that a registered task names.
        """
        async with self._worker(queues, deps, options, SharedResources()) as worker:
            yield worker

    worker_sync = _also_on_this_thread(sync_form(worker))

    @asynccontextmanager
    async def _worker(
        self,
        queues: settings.Queues,
        deps: object,
        options: WorkerOptions,
        resources: SharedResources,
        shard: str | None = None,
    ) -> AsyncIterator[Worker]:
        extensions = list(self._registry.extensions)
        self._more_queues |= await extension.load(extensions)
        if queues is None:
            named = {task.options.row.queue for task in self._definitions.values()}
            queues = sorted(named | self._more_queues)
        checked = Settings(
            self._definitions, self.schedules._plans(), queues, options, shard, self._registry.scope
        )
        spec = partial(spec_of, self)
        async with (
            self,
            self._connections.session() as session,
            extension.entered(one.around_process(is_child=False) for one in extensions),
            pool.running(checked, self._registry, deps, session, resources, spec) as worker,
            extension.entered(one.around_worker() for one in extensions),
        ):
            yield worker

    async def work(
        self,
        queues: settings.Queues = None,
        *,
        deps: Deps | None = None,
        until_idle: bool = False,
        **options: Unpack[WorkerOptions],
    ) -> None:
        """Run a worker as one coroutine, which stops gracefully when it is cancelled.

        With `until_idle` it returns when none of its jobs is due or running.
        """
        async with self.worker(queues, deps=deps, **options) as worker:
            await worker.wait(until_idle=until_idle)

    work_sync = sync_form(work)

    @asynccontextmanager
    async def events(self, *, buffer: int = 1000) -> AsyncIterator[EventStream]:
        """This process's events. A reader that falls `buffer` behind loses some, and is told so."""
        with self._registry.events.stream(values.check_int(buffer, "buffer", 1)) as stream:
            yield stream

    events_sync = sync_form(events)


def _level(given: object) -> int | None:
    if isinstance(given, str):
        given = logging.getLevelNamesMapping().get(given.strip().upper(), given)
    if given is None or (type(given) is int and given >= 0):
        return given
    raise values.refuse("job_logs", "a level such as logging.INFO, or None", given)
