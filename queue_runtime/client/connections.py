"""Finding a call its connections: an open session, a brief one, or the application's own."""

import asyncio
import os
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

import anyio

from queue_runtime.client.events import Events
from queue_runtime.client.session import Session, needs_migrating
from queue_runtime.client.threads import on_event_loop
from queue_runtime.driver import Access, AsyncTransaction, load_driver, redact
from queue_runtime.errors import ConfigurationError, DatabaseUnavailable
from queue_runtime.model.values import refuse
from queue_runtime.operations.lifecycle.conclude import concluded
from queue_runtime.storage import migrations
from queue_runtime.storage.operation import Operation, Work
from queue_runtime.storage.store import Backend

T = TypeVar("T")


@dataclass(repr=False)
class Connections:
    url: str | None
    migrate: bool
    schema: str | None
    notify: bool
    listen_url: str | None
    pool_size: int
    timeout: float | None
    events: Events
    clock: Callable[[], int] | None = None
    _backends: dict[object, Backend] = field(default_factory=dict)
    _sessions: dict[asyncio.AbstractEventLoop, Session] = field(default_factory=dict)
    _lending: threading.Lock = field(default_factory=threading.Lock)
    _pid: int = field(default_factory=os.getpid)

    def _open_sessions(self) -> dict[asyncio.AbstractEventLoop, Session]:
        if self._pid != os.getpid():
            # After a fork these are the parent's. Even closing them here would harm it.
            _INHERITED.append(self._sessions)
            self._pid, self._sessions, self._lending = os.getpid(), {}, threading.Lock()
        return self._sessions

    def backend(self, url: str | None = None) -> Backend:
        """While the runtime is open, on any loop, that is the database that it was opened on."""
        if url is None:
            for loop, session in list(self._open_sessions().items()):
                if not loop.is_closed():
                    return session.backend
            url = self.url or os.environ.get("QUEUE_RUNTIME_URL")
        if not url:
            raise ConfigurationError(
                "no database: give Runtime or runtime.open a URL, or set QUEUE_RUNTIME_URL"
            )
        if not isinstance(url, str):
            raise refuse("a database URL", "a string", type(url))
        key = (url, self.clock)
        if key not in self._backends:
            driver = load_driver(url, schema=self.schema, listen_url=self.listen_url)
            self._backends[key] = Backend(driver, concluded, self.notify, self.clock)
        return self._backends[key]

    async def acquire(self, url: str | None = None, migrate: bool | None = None) -> Session:
        loop = asyncio.get_running_loop()
        session = self._open_sessions().get(loop)
        if session is None:
            may_migrate = self.migrate if migrate is None else migrate
            session = Session(
                self.backend(url), self.events, self.pool_size, self.timeout, may_migrate
            )
            self._sessions[loop] = session
        elif url is not None and self.backend(url) is not session.backend:
            raise ConfigurationError(
                f"the runtime is already open on {redact(session.backend.driver.url)}, so it cannot"
                f" open {redact(url)}"
            )
        session.users += 1
        try:
            if not session.opening.done():
                await asyncio.wait([session.opening])
            session.opening.result()
        except BaseException:
            await self.release()
            raise
        return session

    async def release(self) -> None:
        loop = asyncio.get_running_loop()
        if (session := self._open_sessions().get(loop)) is None:
            return  # it was opened before a fork
        session.users -= 1
        if not session.users:
            del self._sessions[loop]
            with anyio.CancelScope(shield=True):
                await asyncio.shield(session.close())

    def session(self) -> "_Use":
        return _Use(self)

    async def read(self, operation: Operation[T]) -> T:
        async with self.session() as session:
            return await session.store.read(operation)

    async def write(
        self,
        work: Work[T],
        tx: object = None,
        access: Access = Access.TRANSACTION,
        *,
        sync: bool = False,
    ) -> T:
        """With `sync` and a `tx`, this never suspends."""
        if tx is None:
            async with self.session() as session:
                return await session.store.write(work, access)
        backend = self.backend()
        adopted = await backend.adopt(tx, sync=sync)
        if not any(session.opening.done() for session in list(self._sessions.values())):
            await self._check_schema(backend, adopted, sync)
        return await backend.write_in(adopted, work(), access)

    async def _check_schema(self, backend: Backend, tx: AsyncTransaction, sync: bool) -> None:
        """For a closed runtime, which otherwise needs no connection of its own."""
        if not needs_migrating(await backend.run_in(tx, migrations.status()), self.migrate):
            return
        whole_database_locks = not backend.driver.dialect.locks_rows

        async def migrate_apart() -> None:
            session = Session(
                backend, self.events, 1, 0.2 if whole_database_locks else self.timeout, True
            )
            await session.opening
            await session.close()

        try:
            _in_new_loop(migrate_apart()) if sync else await migrate_apart()
        except DatabaseUnavailable:
            if not whole_database_locks:
                raise
            await backend.run_in(tx, migrations.migrate())  # the caller's transaction has the lock

    async def hold(self, url: str | None = None, migrate: bool | None = None) -> Session:
        """Open the runtime until `let_go`, as opposed to for one call."""
        session = await self.acquire(url, migrate)
        with self._lending:
            session.holders += 1
        return session

    async def let_go(self) -> None:
        try:
            if session := self._open_sessions().get(asyncio.get_running_loop()):
                with self._lending:
                    session.holders -= 1
                    lent = [] if session.holders else list(session.lent)
                if lent:  # the loop may end with this block, and their threads would wait for ever
                    await asyncio.wait(map(asyncio.wrap_future, lent))
        finally:
            await self.release()

    def block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Run a call for synchronous code, on a loop that holds the runtime open or a new one."""
        sessions = list(self._open_sessions().items())
        with self._lending:
            for loop, session in sessions:
                if session.holders and loop.is_running() and loop is not on_event_loop():
                    future = asyncio.run_coroutine_threadsafe(coroutine, loop)
                    session.lent.add(future)
                    break
            else:
                future = None
        if future is None:
            return _in_new_loop(coroutine)
        try:
            return future.result()
        finally:
            with self._lending:
                session.lent.remove(future)


class _Use:
    """`async with` around one call. A class costs less than a generator on the enqueue path."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    def __aenter__(self) -> Coroutine[Any, Any, Session]:
        return self._connections.acquire()

    def __aexit__(self, *exc_info: object) -> Coroutine[Any, Any, None]:
        return self._connections.release()


_INHERITED: list[object] = []


def _in_new_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    if on_event_loop() is None:
        # A loop factory keeps the runner from replacing this thread's default loop.
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
            return runner.run(coroutine)
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: _in_new_loop(coroutine)).result()
