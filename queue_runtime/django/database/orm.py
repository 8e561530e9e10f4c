"""Looking after Django's database connections around a job, as Django does around a request.

Django keeps a connection for each thread, but a job's threads come and go. So connections belong
to the job, which lends them to the thread that runs its code. Those that `CONN_MAX_AGE` keeps open
go on to the next job.
"""

import asyncio
import contextlib
import inspect
import logging
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from functools import cached_property, partial
from typing import Any, ParamSpec, TypeAlias, TypeVar

from asgiref.sync import ThreadSensitiveContext
from django.db import Error, connections

from queue_runtime.django.database.admission import Admission
from queue_runtime.sync.threads import start_thread
from queue_runtime.worker.attempt.attempt import Attempt, current_attempt, within
from queue_runtime.worker.context import Context
from queue_runtime.worker.middleware import Middleware

P = ParamSpec("P")
T = TypeVar("T")

Wrappers: TypeAlias = dict[str, Any]
"""Django's connection objects by alias. Each must have had `inc_thread_sharing()`."""
Borrow: TypeAlias = Callable[[object], AbstractContextManager[None]]
"""Lends a test's connections to this thread, for the given job."""
InThread: TypeAlias = Sequence[Callable[[], AbstractContextManager[Any]]]

logger = logging.getLogger("queue_runtime")

_SQLITE_PATIENCE = 600.0
"""All of a worker's jobs may be waiting for SQLite's one write lock, and Django allows 5 s."""

_current: ContextVar["_JobConnections"] = ContextVar("queue_runtime_django_job")
_in_thread: ContextVar[InThread] = ContextVar("queue_runtime_django_in_thread", default=())
_thread = threading.local()


class OrmConnections(Middleware):
    scope = ()

    def __init__(self) -> None:
        self._spares = _Spares()
        self.shared: Borrow | None = None
        """While a harness is open, all jobs use the test's connections."""
        # Django has no signal that comes before a connection is opened.
        connections.create_connection = partial(self._spares.create, connections.create_connection)

    async def around(self, ctx: Context[Any], call_next: Callable[..., Awaitable[Any]]) -> Any:
        return await self._with_connections(call_next, current_attempt.get())

    def around_hook(self, hook: Callable[..., Any]) -> Callable[..., Awaitable[None] | None]:
        """An async `on_error` runs after its job has ended, and may use the ORM too."""

        def wrapped(*args: Any) -> Awaitable[None] | None:
            made = hook(*args)
            return self._with_connections(lambda: made) if inspect.isawaitable(made) else None

        return wrapped

    def in_thread(self) -> AbstractContextManager[None]:
        return job.lend(keep=False) if (job := _current.get(None)) else self.outside_jobs()

    def outside_jobs(self) -> AbstractContextManager[None]:
        """Connections for this thread, for code that is no part of a job."""
        return _JobConnections(self._spares, self.shared).lend(keep=False)

    async def close_spares(self) -> None:
        await start_thread(self._spares.close, "queue-runtime-orm")

    async def _with_connections(
        self, run: Callable[[], Awaitable[T]], attempt: Attempt | None = None
    ) -> T:
        job = _JobConnections(self._spares, self.shared, attempt)
        _current.set(job)
        try:
            async with ThreadSensitiveContext(executor=job):
                return await run()
        finally:
            await job.end()


async def around_handler(
    hooks: InThread, ctx: Context[Any], call_next: Callable[..., Awaitable[Any]]
) -> Any:
    """The innermost `around`. It has the `in_thread` hooks entered for the async ORM's queries.

    A middleware's own queries get none, since it may not yet have set what its hook reads.
    """
    token = _in_thread.set(hooks)
    try:
        return await call_next()
    finally:
        _in_thread.reset(token)


def _with_hooks(call: Callable[[], T], hooks: InThread) -> Callable[[], T]:
    """asgiref runs its last argument in a context of its own, where a hook must set variables."""
    if isinstance(call, partial) and call.args and isinstance(call.args[-1], partial):
        return partial(call.func, *call.args[:-1], partial(within, hooks, call.args[-1]))
    return partial(copy_context().run, within, hooks, call)


class _Spares:
    """Open connections that no job is using. The latest is taken first, so the rest can age."""

    def __init__(self) -> None:
        self._idle: deque[Wrappers] = deque()
        self._admissions: dict[str, Admission] = {}

    def create(self, create: Callable[[str], Any], alias: str) -> Any:
        """Django's connection object. On a job's thread, it waits until the database has room."""
        wrapper = create(alias)
        if not getattr(_thread, "job", None):
            return wrapper
        if wrapper.vendor == "sqlite":
            parameters = wrapper.get_connection_params
            wrapper.get_connection_params = lambda: {"timeout": _SQLITE_PATIENCE, **parameters()}
        elif wrapper.vendor == "postgresql" and not wrapper.settings_dict["OPTIONS"].get("pool"):
            admission = self._admissions.setdefault(alias, Admission(alias, self.close))
            wrapper.get_new_connection = partial(_admitted, admission, wrapper.get_new_connection)
            _adopt(wrapper, _thread.wrappers)
        return wrapper

    def take(self) -> Wrappers:
        try:
            return _still_good(self._idle.pop())
        except IndexError:
            return {}

    def give_back(self, wrappers: Wrappers) -> None:
        with contextlib.suppress(IndexError):
            if oldest := _still_good(self._idle.popleft()):
                self._idle.appendleft(oldest)
        if good := _still_good(wrappers):
            self._idle.append(good)
        for admission in list(self._admissions.values()):
            admission.wake()

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                for wrapper in self._idle.pop().values():
                    with contextlib.suppress(Error):
                        wrapper.close()


def _admitted(admission: Admission, connect: Callable[[Any], Any], parameters: Any) -> Any:
    job = getattr(_thread, "job", None)
    return admission.connect(job, partial(connect, parameters)) if job else connect(parameters)


def _still_good(wrappers: Wrappers) -> Wrappers:
    """What Django does as a request starts or ends. A pooled connection goes back to its pool."""
    for wrapper in wrappers.values():
        wrapper.queries_log.clear()
        try:
            wrapper.close_if_unusable_or_obsolete()
        except Error as error:  # the job's own outcome stands
            logger.warning("could not close Django's connection %r: %s", wrapper.alias, error)
    return {a: w for a, w in wrappers.items() if w.connection and not w.in_atomic_block}


class _JobConnections(Executor):
    """One job's connections. As an executor it runs the job's `sync_to_async` calls.

    Those are the async ORM's queries, which have a thread for the job, so that a slow one holds up
    no other job. They keep their connections to the job's end, as `aiterator` needs.
    """

    def __init__(
        self, spares: _Spares, shared: Borrow | None, attempt: Attempt | None = None
    ) -> None:
        self.attempt = attempt
        self.is_ending = False
        self._on_loan: dict[int, Wrappers] = {}
        self._spares = spares
        self._shared = shared
        self._kept: Wrappers | None = None
        self._ended = False
        self._changing = threading.Lock()

    @cached_property
    def _thread(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(1, "queue-runtime-orm")

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        call: Callable[[], T] = partial(fn, *args, **kwargs)
        if hooks := _in_thread.get():
            call = _with_hooks(call, hooks)

        def run() -> T:
            with self.lend(keep=True):
                return call()

        return self._thread.submit(run)

    def open_aliases(self) -> list[str]:
        all_held = [*self._on_loan.values(), self._kept or {}]
        return [alias for held in all_held for alias, w in list(held.items()) if w.connection]

    def lend(self, *, keep: bool) -> AbstractContextManager[None]:
        """Give this thread the job's connections."""
        if is_lent():
            return contextlib.nullcontext()
        return self._shared(self) if self._shared else self._lend(keep)

    @contextlib.contextmanager
    def _lend(self, keep: bool) -> Iterator[None]:
        # A step borrows what the job has kept. If each job of a full pool waited for a second
        # connection, none would ever get one.
        with self._changing:
            kept, self._kept = self._kept, None
        wrappers = self._spares.take() if kept is None else kept
        _thread.job, _thread.wrappers, self._on_loan[id(wrappers)] = self, wrappers, wrappers
        try:
            with lent(wrappers):
                try:
                    yield
                finally:
                    for wrapper in connections.all(initialized_only=True):
                        _adopt(wrapper, wrappers)
        finally:
            del _thread.job, _thread.wrappers, self._on_loan[id(wrappers)]
            if not ((keep or kept is not None) and self._keep(wrappers)):
                self._spares.give_back(wrappers)

    def _keep(self, wrappers: Wrappers) -> bool:
        with self._changing:
            if self._ended or self._kept is not None:
                return False
            self._kept = wrappers
            return True

    async def end(self) -> None:
        """Like a thread handler, a query that outlives a timeout holds the job's slot."""
        self.is_ending = "_thread" in vars(self)
        if self.is_ending:
            ending = self._thread.submit(self._give_back)
            self._thread.shutdown(wait=False)
            await asyncio.shield(asyncio.wrap_future(ending))

    def _give_back(self) -> None:
        with self._changing:
            kept, self._kept, self._ended = self._kept, None, True
        if kept:
            self._spares.give_back(kept)


def _adopt(wrapper: Any, wrappers: Wrappers) -> None:
    """Take in a connection that Django has made on this thread."""
    if wrappers.get(wrapper.alias) is not wrapper:
        wrapper.inc_thread_sharing()
        wrappers[wrapper.alias] = wrapper


def is_lent() -> bool:
    return getattr(_thread, "is_lent", False)


@contextlib.contextmanager
def lent(wrappers: Wrappers) -> Iterator[None]:
    """Make Django use these on this thread. Afterwards it has none, so it leaves none open."""
    for alias, wrapper in wrappers.items():
        connections[alias] = wrapper
    _thread.is_lent = True
    try:
        yield
    finally:
        _thread.is_lent = False
        for wrapper in connections.all(initialized_only=True):
            del connections[wrapper.alias]


def open_transactions() -> list[object]:
    """This thread's connections that are inside `atomic()`. A `TestCase`'s own does not count."""
    return [
        wrapper
        for wrapper in connections.all(initialized_only=True)
        if any(not getattr(block, "_from_testcase", False) for block in wrapper.atomic_blocks)
        or (wrapper.connection is not None and not (wrapper.autocommit or wrapper.in_atomic_block))
    ]
