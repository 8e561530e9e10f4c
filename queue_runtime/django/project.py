"""The project's one runtime."""

import dataclasses
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from importlib import import_module
from typing import Any, Unpack

import django
from django.apps import apps
from django.conf import settings

from queue_runtime.api.runtime import Runtime
from queue_runtime.client.twins import twin
from queue_runtime.django.database.connections import DjangoConnections
from queue_runtime.django.database.orm import OrmConnections
from queue_runtime.django.options import Options
from queue_runtime.errors import ConfigurationError, QueueError
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.process_pool import ProcessPool
from queue_runtime.operations.lifecycle.unique import Receipt
from queue_runtime.worker.middleware import hooks_of
from queue_runtime.worker.pool import Worker
from queue_runtime.worker.settings import Queues, WorkerOptions


class DjangoRuntime(Runtime[Any]):
    _connections_class = DjangoConnections
    _connections: DjangoConnections

    def __init__(self, options: Options) -> None:
        self._options = options
        self._orm = OrmConnections()
        self._more_queues: set[str] = set()
        """Those that Django's own tasks may be sent to."""
        self._is_loaded = False
        super().__init__(**{"migrate": False, **options.for_runtime}, middleware=[self._orm])
        self._connections.use(options.alias)

    @classmethod
    def _from_settings(cls) -> "DjangoRuntime":
        """With wrong settings it still takes tasks, so that `manage.py check` gets to run."""
        try:
            return cls(Options.from_settings())
        except QueueError as error:
            broken = cls(Options())
            broken._refuse_calls(error)
            return broken

    def _finish_loading(self) -> None:
        """This waits until the apps are loaded, since a middleware may import models or tasks."""
        if self._is_loaded:  # a test that overrides INSTALLED_APPS loads them again
            return None
        self._is_loaded = True
        try:
            hooks = hooks_of(self._options.load_middleware())
        except QueueError as error:
            return self._refuse_calls(error)
        hooks["on_error"] = list(map(self._orm.around_hook, hooks["on_error"]))
        for name, more in hooks.items():
            getattr(self._engine, name).extend(more)
        return None

    def _refuse_calls(self, error: QueueError) -> None:
        self._connections.mistake = f"QUEUE_RUNTIME: {error}"

    async def _store(self, new_jobs: list[NewJob], tx: object) -> Sequence[int | Receipt]:
        return await super()._store(new_jobs, self._connections.or_djangos(tx))

    @asynccontextmanager
    async def worker(
        self, queues: Queues = None, *, deps: Any = None, **options: Unpack[WorkerOptions]
    ) -> AsyncIterator[Worker]:
        """By default it also serves the `QUEUES` of the `TASKS` setting."""
        set_up()
        if queues is None:
            named = {task.options.row.queue for task in self._definitions.values()}
            queues = sorted(named | self._more_queues)
        if self._connections.clock:  # in a harness, whose transaction no other process could see
            options["process_pool"] = False
        options.setdefault("process_pool", ProcessPool())
        if (pool := options["process_pool"]) and not pool.runtime:
            options["process_pool"] = dataclasses.replace(pool, runtime=with_every_task)
        try:
            async with super().worker(queues, deps=deps, **options) as worker:
                yield worker
        finally:
            await self._orm.close_spares()

    worker_sync: Any = twin(worker)


runtime = DjangoRuntime._from_settings()


def set_up() -> DjangoRuntime:
    """The runtime with its apps' tasks, in a process that `manage.py` may not have started."""
    if not apps.ready:
        django.setup()
    if not runtime._is_loaded:
        raise ConfigurationError('add "queue_runtime.django" to INSTALLED_APPS')
    return runtime


def with_every_task() -> DjangoRuntime:
    """A web process also has the tasks in modules that its views import, so a worker needs them."""
    set_up()
    if urls := getattr(settings, "ROOT_URLCONF", None):
        import_module(urls)
    return runtime
