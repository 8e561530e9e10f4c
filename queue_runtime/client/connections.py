"""Finding a call its connections: an open session, a kept or brief one, or the application's."""

import _thread
import asyncio
import inspect
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias, TypeVar

from queue_runtime.client.events import Events, report_discards
from queue_runtime.client.session import Session, needs_migrating
from queue_runtime.driver import (
    Access,
    AsyncTransaction,
    Credentials,
    WouldWait,
    anchored,
    is_temporary,
    load_driver,
    redact,
    url_text,
)
from queue_runtime.errors import ConfigurationError, DatabaseUnavailable
from queue_runtime.model.outcomes import NewJob
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs.before_commit import with_effects
from queue_runtime.operations.unique import Receipt
from queue_runtime.storage import migrations
from queue_runtime.storage.operation import Operation, Reader, Work
from queue_runtime.storage.store import BoundDriver, rolls_back
from queue_runtime.sync import background, forms
from queue_runtime.sync.calls import BlockingCall
from queue_runtime.sync.threads import in_thread, on_event_loop, threads_are_greenlets

T = TypeVar("T")

Password: TypeAlias = Callable[[], str | Awaitable[str]]


@dataclass(repr=False, eq=False)
class Connections:
    url: str | None
    migrate: bool
    schema: str | None
    notify: bool
    listen_url: str | None
    pool_size: int
    timeout: float | None
    events: Events
    password: Password | None = None
    clock: Callable[[], int] | None = None
    _bound_drivers: dict[object, BoundDriver] = field(default_factory=dict)
    _sessions: dict[asyncio.AbstractEventLoop, Session] = field(default_factory=dict)
    _lending: _thread.RLock = field(default_factory=_thread.RLock)
    _pid: int = field(default_factory=os.getpid)
    _parents_bound: BoundDriver | None = None
    """The database that the runtime was open on when this process was forked."""

    def __post_init__(self) -> None:
        urls = filter(None, (self.url, os.environ.get("QUEUE_RUNTIME_URL")))
        self._anchored = {url: anchored(url) for url in urls}
        """A relative path means what it did when the runtime was made."""

    def _open_sessions(self) -> dict[asyncio.AbstractEventLoop, Session]:
        if self._pid != os.getpid():
            # After a fork these are the parent's. Even closing them here would harm it.
            _INHERITED.append(self._sessions)
            self._parents_bound = self._open_bound(self._sessions)
            self._sessions, self._lending, self._pid = {}, _thread.RLock(), os.getpid()
        return self._sessions

    def _open_bound(self, sessions: dict[asyncio.AbstractEventLoop, Session]) -> BoundDriver | None:
        for loop, session in list(sessions.items()):
            if not loop.is_closed():
                return session.bound
        return self._parents_bound

    def bind(self, url: str | None = None) -> BoundDriver:
        """While the runtime is open, on any loop, that is the database that it was opened on."""
        if url is None:
            if bound := self._open_bound(self._open_sessions()):
                return bound
            url = os.environ.get("QUEUE_RUNTIME_URL") if self.url is None else self.url
        if "" in (url, self.schema):  # an unset variable must not select some other queue
            raise ConfigurationError(f"the {'schema' if url else 'database URL'} is empty")
        if url is None:
            raise ConfigurationError(
                "no database: give Runtime or runtime.open a URL, or set QUEUE_RUNTIME_URL"
            )
        url = url_text(url)
        url = self._anchored.get(url) or anchored(url)
        key = (url, self.clock)
        if key not in self._bound_drivers:
            driver = load_driver(
                url,
                schema=self.schema,
                listen_url=self.listen_url,
                credentials=self._credentials_for(url),
            )
            background.stop_before_forks(type(driver))
            self._bound_drivers.setdefault(
                key, BoundDriver(driver, with_effects, self.notify, self.clock)
            )
        return self._bound_drivers[key]

    def which_queue(self) -> object:
        """Equal for two runtimes that have the same jobs. A temporary database is like no other."""
        driver = self.bind().driver
        return self if is_temporary(driver.url) else (driver.url, driver.dialect.table("jobs"))

    def _credentials_for(self, url: str) -> Credentials | None:
        """A password is not sent to a server that the runtime is opened on in place of its own."""
        is_own = self.url is None or self.url.strip() == url.strip()
        return self._ask_for_password if self.password and is_own else None

    async def _ask_for_password(self) -> Mapping[str, str]:
        assert self.password
        given = await in_thread(self.password, "queue-runtime-password")
        password = await given if inspect.isawaitable(given) else given
        if not isinstance(password, str):
            raise ConfigurationError(
                f"the password function gave a {type(password).__name__}, and not a string"
            )
        return {"password": password}

    async def acquire(self) -> Session:
        """A session for one call, which must then `release` it."""
        await forms.to_loop()
        loop = asyncio.get_running_loop()
        if (session := self._open_sessions().get(loop)) is None:
            if (kept := background.kept_on(loop)) is None:
                session = self._sessions[loop] = self._new_session(self.bind())
            else:
                session = await kept.get(self, self.bind(), self._new_session)
        return await self._join(session)

    async def release(self, session: Session, error: BaseException | None = None) -> None:
        loop = asyncio.get_running_loop()
        if session.users == 1 and self._sessions.get(loop) is session:
            del self._sessions[loop]
        await session.leave(error)

    def _new_session(self, bound: BoundDriver, migrate: bool | None = None) -> Session:
        may_migrate = self.migrate if migrate is None else migrate
        return Session(bound, self.events, self.pool_size, self.timeout, may_migrate)

    async def _join(self, session: Session) -> Session:
        session.join()
        try:
            if not session.opening.done():
                await asyncio.wait([session.opening])
            session.opening.result()
        except BaseException:
            await self.release(session)
            raise
        return session

    def session(self) -> "_Use":
        """For a call that reads or writes several times, or waits. Otherwise see `briefly`."""
        return _Use(self)

    async def briefly(self, use: Callable[[Session], Awaitable[T]]) -> T:
        """One read or write. A blocking call is back on its own thread afterwards."""
        if forms.on_callers_thread():
            return self._block_on(self.briefly(use))
        async with self.session() as session:
            return await use(session)

    async def enqueue(self, new_jobs: Sequence[NewJob]) -> Sequence[int | Receipt]:
        """A blocking call writes on its own thread if it can, which saves two hops and two back."""
        if session := self._session_for_caller():
            with suppress(WouldWait):
                receipts, discarded = session.enqueue_in_caller(new_jobs)
                if discarded:
                    await self.briefly(lambda s: report_discards(s.store, self.events, discarded))
                return receipts
        return await self.briefly(lambda session: session.enqueuer.enqueue(new_jobs))

    def _session_for_caller(self) -> Session | None:
        """A greenlet gets none, since its write would stop all the others."""
        if not forms.on_callers_thread() or threads_are_greenlets() or rolls_back.get():
            return None
        open_now = list(self._open_sessions().items())
        in_blocks = (
            session for loop, session in open_now if session.blocks and not loop.is_closed()
        )
        session: Session | None = next(in_blocks, None) or background.kept_for(self, self.bind())
        usable = session and session.is_open() and session.store.database.writes_in_caller
        return session if usable else None

    def joined(self, tx: object) -> object:
        """The transaction that a call joins. A framework may have one open without `tx=`."""
        return tx

    @asynccontextmanager
    async def reader(self) -> AsyncIterator[Reader]:
        """For a call that reads several times."""
        async with self.session() as session:
            yield session.store

    async def final_row(self, id: int, timeout: float | None) -> Row:
        async with self.session() as session:
            return await session.results.final(id, timeout)

    async def read(self, operation: Operation[T]) -> T:
        return await self.briefly(lambda session: session.store.read(operation))

    async def write(
        self, work: Work[T], tx: object = None, access: Access = Access.TRANSACTION
    ) -> T:
        if tx is None:
            return await self.briefly(lambda session: session.store.write(work, access))
        return await forms.in_caller(self._write_in(tx, work, access))

    async def _write_in(self, tx: object, work: Work[T], access: Access) -> T:
        bound, sync = self.bind(), forms.on_callers_thread()
        adopted = await bound.adopt(tx, sync=sync)
        if not any(session.is_open() for session in list(self._open_sessions().values())):
            await self._check_schema(bound, adopted, sync)
        return await bound.write_in(adopted, work(), access)

    async def _check_schema(self, bound: BoundDriver, tx: AsyncTransaction, sync: bool) -> None:
        """For a closed runtime, which otherwise needs no connection of its own."""
        if not needs_migrating(await bound.run_in(tx, migrations.status()), self.migrate):
            return

        async def migrate_apart() -> None:
            session = Session(
                bound, self.events, 1, 0.2 if bound.has_one_writer else self.timeout, True
            )
            await session.opening
            await session.close()

        try:
            background.run(migrate_apart()) if sync else await migrate_apart()
        except DatabaseUnavailable:
            if not bound.has_one_writer:
                raise
            await bound.run_in(tx, migrations.migrate())  # the caller's transaction has the lock

    async def enter_block(self, url: str | None = None, migrate: bool | None = None) -> Session:
        """Open the runtime until `leave_block`, as opposed to for one call."""
        await forms.to_loop()
        loop = asyncio.get_running_loop()
        session = self._open_sessions().get(loop)
        current = session.bound if session else None
        if self.clock:  # the harness keeps other threads from the real database too
            current = self._open_bound(self._sessions)
        if current and url is not None and self.bind(url) is not current:
            raise ConfigurationError(
                f"the runtime is already open on {redact(current.driver.url)}, so it cannot open"
                f" {redact(url_text(url))}"
            )
        if session is None:
            session = self._sessions[loop] = self._new_session(self.bind(url), migrate)
        await self._join(session)
        with self._lending:
            session.blocks += 1
        return session

    async def leave_block(self) -> None:
        if (session := self._open_sessions().get(asyncio.get_running_loop())) is None:
            return  # it was opened before a fork
        try:
            with self._lending:
                session.blocks -= 1
                lent = [] if session.blocks else [call.ended for call in session.lent]
            if lent:  # the loop may end with this block, and their threads would wait for ever
                await asyncio.wait(lent)
            if not session.blocks:
                await background.give_back(self)
        finally:
            await self.release(session)

    def _block_on(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Another thread's loop serves it if that has the runtime open, else the background one.

        That block cannot end until the coroutine ends, so it must be brief.
        """
        for loop, session in list(self._open_sessions().items()):
            with self._lending:
                if not (session.blocks and loop.is_running() and loop is not on_event_loop()):
                    continue
                call = BlockingCall(loop, coroutine)
                session.lent.add(call)
            try:
                return call.result()
            finally:
                with self._lending:
                    session.lent.remove(call)
        return background.run(coroutine)


class _Use:
    """`async with` around one call. A class costs less than a generator on the enqueue path."""

    def __init__(self, connections: Connections) -> None:
        self._connections = connections

    async def __aenter__(self) -> Session:
        self._session = await self._connections.acquire()
        return self._session

    def __aexit__(
        self, cls: object, error: BaseException | None, traceback: object
    ) -> Coroutine[Any, Any, None]:
        return self._connections.release(self._session, error)


_INHERITED: list[object] = []
