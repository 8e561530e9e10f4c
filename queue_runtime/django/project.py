"""The project's one runtime, and the `QUEUE_RUNTIME` setting that it is made from."""

import contextlib
import dataclasses
import inspect
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass, field
from functools import cache, partial
from importlib import import_module
from typing import Any, Unpack

import django
from django.apps import apps
from django.conf import settings
from django.db import DEFAULT_DB_ALIAS
from django.utils.module_loading import import_string

from queue_runtime.api.runtime import Runtime
from queue_runtime.django.database.connections import NOT_THE_TESTS, DjangoConnections
from queue_runtime.django.database.in_tests import SharedConnection
from queue_runtime.django.database.orm import OrmConnections, around_handler, open_transactions
from queue_runtime.errors import ConfigurationError, QueueError
from queue_runtime.model.options import check_known
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.process_pool import ProcessPool
from queue_runtime.operations.unique import Receipt
from queue_runtime.sync import background
from queue_runtime.sync.forms import sync_form, to_loop
from queue_runtime.values import refuse
from queue_runtime.worker.middleware import hooks_of
from queue_runtime.worker.pool import Worker
from queue_runtime.worker.settings import Queues, WorkerOptions

_OF_RUNTIME = [name.upper() for name in inspect.signature(Runtime).parameters if name != "url"]


@dataclass(frozen=True)
class Options:
    alias: str = DEFAULT_DB_ALIAS
    middleware: Iterable[Any] = ()
    for_runtime: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def from_settings(cls) -> "Options":
        """A name may be in capitals, as in Django's settings, or as `Runtime` spells it."""
        written = getattr(settings, "QUEUE_RUNTIME", {})
        if not isinstance(written, Mapping):
            raise refuse("the setting", "a dict", type(written))
        given = {str(name).upper(): value for name, value in written.items()}
        if "URL" in given:
            raise ConfigurationError("it takes no URL; give an alias from DATABASES as 'DATABASE'")
        check_known(given, ["DATABASE", *_OF_RUNTIME])
        alias = given.pop("DATABASE", DEFAULT_DB_ALIAS)
        if alias not in list(settings.DATABASES):
            # The value is not shown, since it may be a URL with its password.
            aliases = ", ".join(map(repr, settings.DATABASES)) or "none"
            raise ConfigurationError(
                f"'DATABASE' must be an alias in DATABASES, which has {aliases}"
            )
        middleware = given.pop("MIDDLEWARE", ())
        if not isinstance(middleware, list | tuple):
            raise refuse("'MIDDLEWARE'", "a list", middleware)
        return cls(alias, middleware, {name.lower(): value for name, value in given.items()})

    def load_middleware(self) -> list[Any]:
        """An entry is a middleware, its class, or the dotted path of either."""
        try:
            found = [import_string(m) if isinstance(m, str) else m for m in self.middleware]
        except ImportError as error:
            raise ConfigurationError(
                f"an entry of 'MIDDLEWARE' cannot be imported: {error}"
            ) from error
        return [one() if isinstance(one, type) else one for one in found]


class DjangoRuntime(Runtime[Any]):
    _connections_class = DjangoConnections
    _connections: DjangoConnections

    def __init__(self, options: Options) -> None:
        self._options = options
        self._orm = OrmConnections()
        self._around_workers: list[Callable[[], AbstractAsyncContextManager[None]]] = []
        self._is_loaded = False
        super().__init__(**{"migrate": False, **options.for_runtime}, middleware=[self._orm])
        self._connections.use(options.alias)
        self._registry.open_transactions = open_transactions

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
        if hooks["in_thread"]:
            hooks["around"].append(partial(around_handler, hooks["in_thread"]))
        for name, more in hooks.items():
            getattr(self._registry, name).extend(more)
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
        if self._connections.clock:  # in a harness, whose transaction no other process could see
            options["process_pool"] = False
        options.setdefault("process_pool", ProcessPool())
        if (pool := options["process_pool"]) and not pool.runtime:
            options["process_pool"] = dataclasses.replace(pool, runtime=with_every_task)
        await to_loop()
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._orm.close_spares)
            for around in self._around_workers:
                await stack.enter_async_context(around())
            yield await stack.enter_async_context(super().worker(queues, deps=deps, **options))

    worker_sync: Any = sync_form(worker)


_made_once = cache(DjangoRuntime._from_settings)


def the_runtime() -> DjangoRuntime:
    """Reading the settings imports the project's package, which may itself ask for the runtime."""
    getattr(settings, "QUEUE_RUNTIME", None)
    return _made_once()


runtime = the_runtime()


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


_one_at_a_time = threading.RLock()  # a live server's requests each have a thread


@contextlib.contextmanager
def sharing() -> Iterator[str]:
    """Put the queue and its handlers on a test's own connection, and give the database's URL.

    Enter and leave it on the test's thread.
    """
    connections = set_up()._connections
    if not connections.is_test_database:
        raise ConfigurationError(f"the harness cannot open: {NOT_THE_TESTS}")
    with _one_at_a_time:
        if connections.shared:
            raise ConfigurationError("a harness is open already; a test needs only one")
        with contextlib.closing(SharedConnection(connections.alias)) as shared:
            connections.share(shared)
            runtime._orm.shared = shared.lent_to
            try:
                yield connections.configured_url()
            finally:
                background.run(background.give_back(connections))
                connections.share(None)
                runtime._orm.shared = None
