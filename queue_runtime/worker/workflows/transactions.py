"""The application's transactions that a step may write in, so that its record can join them.

A step is watched on Django's connections, its providers' values, its own arguments and the others
that `wrappers` finds. Each is asked before and after the step what it has written and not
committed. One that has no transaction open is not sent any statement.
"""

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from queue_runtime.driver import Access, AsyncTransaction
from queue_runtime.errors import InvalidInput
from queue_runtime.storage.operation import Operation
from queue_runtime.sync.calls import waiting_call
from queue_runtime.sync.forms import block, call_back, in_caller
from queue_runtime.worker.attempt.attempt import Attempt

T = TypeVar("T")

_CLASSES = {
    "sqlite3": "sqlite3.Connection",
    "aiosqlite": "aiosqlite.Connection",
    "asyncpg": "asyncpg.Connection asyncpg.pool.PoolConnectionProxy",
    "psycopg": "psycopg.Connection psycopg2.extensions.connection",
    "async psycopg": "psycopg.AsyncConnection",
    "connection": "sqlalchemy.engine.Connection",
    "async connection": "sqlalchemy.ext.asyncio.AsyncConnection",
    "session": "sqlalchemy.orm.Session",
    "async session": "sqlalchemy.ext.asyncio.AsyncSession",
    "scoped": "sqlalchemy.orm.scoped_session sqlalchemy.ext.asyncio.async_scoped_session",
    "django": "django.db.backends.base.base.BaseDatabaseWrapper",
}
_COMMON = frozenset({int, str, type(None), list, dict})
_IN_TRANSACTION, _IN_ERROR = 2, 3  # libpq's statuses
_WRITTEN = """
    SELECT CASE WHEN txid_current_if_assigned() IS NOT NULL THEN (
        SELECT CAST(txid_current_if_assigned() AS text) || ' ' || count(*) || ' ' || sum(
            pg_stat_get_xact_tuples_inserted(relation) + pg_stat_get_xact_tuples_updated(relation)
            + pg_stat_get_xact_tuples_deleted(relation)
        ) FROM pg_locks WHERE pid = pg_backend_pid() AND locktype = 'relation'
            AND mode IN ('RowExclusiveLock', 'AccessExclusiveLock')
    ) END
"""


@dataclass
class Transaction:
    """One of the application's, on the queue's database. `source` is its connection or session."""

    attempt: Attempt
    source: object
    adopted: AsyncTransaction

    @classmethod
    async def of(cls, attempt: Attempt, source: object) -> "Transaction":
        """Raises `InvalidInput` if it is on another database."""
        bound = attempt.services.store.bound
        if _is_async(source):
            return cls(attempt, source, await bound.adopt(source, sync=False))
        adopted = await in_caller(bound.adopt(source, sync=waiting_call() is not None))
        return cls(attempt, source, adopted)

    async def write(self, operation: Operation[T]) -> T:
        writing = self.attempt.services.store.bound.write_in(
            self.adopted, operation, Access.TRANSACTION
        )
        return await (writing if _is_async(self.source) else in_caller(writing))


class Watch:
    """What some connections had left uncommitted when a step began."""

    def __init__(self, attempt: Attempt, sources: list[Any]) -> None:
        self._attempt = attempt
        self.sources = sources
        self._before: dict[int, object] = {}
        self._unflushed: dict[int, set[int]] = {}
        self._written: list[object] | None = None

    @classmethod
    async def on(cls, attempt: Attempt, values: Iterable[object]) -> "Watch | None":
        """None if there is nothing to watch, as for most steps."""
        sources = {id(value): value for value in values if is_connection(value)}
        if (ambient := attempt.services.registry.open_transactions) and waiting_call():
            sources |= {id(source): source for source in await call_back(ambient)}
        return cls(attempt, list(sources.values())) if sources else None

    async def begin(self) -> None:
        for source in self.sources:
            self._unflushed[id(source)] = _unflushed(source)
            for connection in _connections(source):
                self._before[id(connection)] = await _uncommitted(connection)

    @property
    def is_blocking(self) -> bool:
        return not any(map(_is_async, self.sources))

    def around(self, fn: Callable[[], T]) -> T:
        """Begin, call and look on the connections' own thread, with nothing else in between."""
        block(self.begin())
        result = fn()
        if not inspect.isawaitable(result):
            self._written = block(self.written_in())
        return result

    @classmethod
    async def holds_lock(cls, attempt: Attempt, watch: "Watch | None" = None) -> bool:
        """Whether the handler has SQLite's write lock."""
        if not attempt.services.store.bound.has_one_writer:
            return False
        watch = watch or await cls.on(attempt, attempt.provided)
        return bool(watch and await watch.lock_holder())

    async def has_writes(self) -> bool:
        """For a step that has failed, perhaps because its writes cannot be sent."""
        try:
            return bool(await self.written_in()) or any(map(_has_failed, self.sources))
        except Exception:
            return True

    async def lock_holder(self) -> Transaction | None:
        """The transaction that has SQLite's write lock."""
        if self._attempt.services.store.bound.has_one_writer:
            for source in self.sources:
                for connection in _connections(source):
                    if await _uncommitted(connection):
                        with contextlib.suppress(InvalidInput):
                            return await Transaction.of(self._attempt, source)
        return None

    async def written_in(self) -> list[object]:
        """Those in which the step has left writes. An ORM's pending ones are sent first."""
        if self._written is not None:
            return self._written
        written: dict[int, object] = {}
        for source in self.sources:
            if _unflushed(source) - self._unflushed[id(source)]:
                await (source.flush() if _is_async(source) else call_back(source.flush))
            for connection in _connections(source):
                now = await _uncommitted(connection)
                if now and now != self._before.get(id(connection)):
                    written.setdefault(id(connection), source)
        return list(written.values())


class JoinedSteps:
    """The steps of one run whose records are in the application's transactions."""

    last: str | None = None
    are_in_several_branches = False
    marked: Sequence[str] = ()
    """Those that had been marked as begun."""
    uncommitted: Sequence[str] = ()
    """Those that had yet to commit when the handler last waited."""

    def __init__(self) -> None:
        self.names: dict[str, tuple[object, object]] = {}
        """With the connection or session of each, and its branch."""

    def add(self, name: str, source: object, *, is_marked: bool) -> None:
        branch = _branch()
        if self.last and self.names[self.last][1] is not branch:
            self.are_in_several_branches = True
        self.last, self.names[name] = name, (source, branch)
        if is_marked:
            self.marked = [*self.marked, name]

    def of_branch(self, branch: object) -> dict[str, object]:
        return {name: source for name, (source, task) in self.names.items() if task is branch}

    async def find_uncommitted(self) -> None:
        """Only the caller's own branch is asked, since others may be using their connections."""
        own = self.of_branch(_branch())
        sources = {id(source): source for source in own.values()}
        open_ = {key for key, source in sources.items() if await _is_uncommitted(source)}
        self.uncommitted = [name for name, source in own.items() if id(source) in open_]


class TransactionLocks:
    """Steps in one open transaction run one at a time, so that their writes are told apart."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()

    async def take(self, sources: Iterable[object], held: contextlib.ExitStack) -> None:
        """Until `held` is closed."""
        keys = sorted({id(part) for source in sources for part in await open_parts(source)})
        for key in keys:
            await (lock := self._locks.setdefault(key, asyncio.Lock())).acquire()
            held.callback(lock.release)


async def open_parts(source: Any) -> list[object]:
    """SQLAlchemy begins a transaction before its connection does, or before it has one."""
    session = _session(source)
    parts = [session] if session is not None and session.in_transaction() else []
    has_begun = _kind(source) in ("connection", "async connection") and source.in_transaction()
    connections = list(_connections(source))
    return parts + [c for c in connections if has_begun or await _is_in_transaction(c, _kind(c))]


def identities(source: object) -> set[int]:
    """Two that have one in common are ways to the same transaction."""
    return set(map(id, filter(None, (source, _session(source), *_connections(source)))))


async def has_write_lock(attempt: Attempt, sources: Iterable[object]) -> bool:
    """SQLite's. Other tasks may be using them, so only the connections underneath are asked."""
    for connection in {id(c): c for source in sources for c in _connections(source)}.values():
        if _kind(connection) in ("sqlite3", "aiosqlite"):
            with contextlib.suppress(Exception):  # it is closed, another thread's, or elsewhere
                if await _written_on_sqlite(connection):
                    await Transaction.of(attempt, connection)
                    return True
    return False


def _branch() -> object:
    """Each call of a thread has a task of its own."""
    return None if waiting_call() else asyncio.current_task()


def is_connection(value: object) -> bool:
    return type(value) not in _COMMON and _kind(value) is not None


async def _is_uncommitted(source: object) -> bool:
    for connection in _connections(source):
        if await _uncommitted(connection):
            return True
    return False


def _kind(value: object) -> str | None:
    cls: type = type(value)
    return _kind_of_class(cls)


@lru_cache(1024)
def _kind_of_class(cls: type) -> str | None:
    """Nothing is imported, since no instance exists before its module does."""
    for kind, names in _CLASSES.items():
        for module, _, name in (full.rpartition(".") for full in names.split()):
            if (base := getattr(sys.modules.get(module), name, None)) and issubclass(cls, base):
                return kind
    return None


def _is_async(source: Any) -> bool:
    kind = _kind(source) or ""
    return kind.startswith(("async", "aio")) or type(source).__name__ == "async_scoped_session"


def _session(source: Any) -> Any:
    kind = _kind(source)
    if kind == "scoped":
        return _session(source()) if source.registry.has() else None
    return source.sync_session if kind == "async session" else source if kind == "session" else None


def _unflushed(source: Any) -> set[int]:
    if (session := _session(source)) is None:
        return set()
    return set(map(id, [*session.new, *session.dirty, *session.deleted]))


def _connections(source: Any) -> Iterator[Any]:
    """The database library's own, underneath a framework's."""
    match _kind(source):
        case "session" | "async session" | "scoped":
            transaction = (session := _session(source)) and session.get_transaction()
            # The public `session.connection()` would open one.
            for connection in {c for c, *_ in getattr(transaction, "_connections", {}).values()}:
                yield from _connections(connection)
        case "async connection":
            yield from _connections(source.sync_connection)
        case "connection":
            if not (source.closed or source.invalidated):
                yield from _connections(source.connection.driver_connection)
        case "django":
            yield from _connections(source.connection)
        case "asyncpg":  # a pool's proxy and its connection are one transaction
            yield getattr(source, "_con", None) or source
        case str():
            yield source


async def _uncommitted(connection: Any) -> object:
    """None if it has written nothing. Otherwise a mark, which changes with each write."""
    kind = _kind(connection)
    if kind == "psycopg":
        return await call_back(lambda: _written_by_psycopg(connection))
    if not await _is_in_transaction(connection, kind):
        return None
    if kind == "asyncpg":
        return await connection.fetchval(_WRITTEN)
    if kind == "async psycopg":
        async with connection.cursor() as cursor:
            await cursor.execute(_WRITTEN)
            return cursor.pgresult.get_value(0, 0) if await cursor.fetchall() else None
    return await _written_on_sqlite(connection)


async def _written_on_sqlite(connection: Any) -> object:
    sqlite3 = sys.modules["sqlite3"]
    with contextlib.closing(sqlite3.connect(":memory:", check_same_thread=False)) as nowhere:
        try:
            await _first_page(connection, nowhere)
        except _Status as status:
            is_writing = status.args[0] in (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)
            return status.args[1] + 1 if is_writing else None
    return None


async def _is_in_transaction(connection: Any, kind: str | None) -> bool:
    with contextlib.suppress(Exception):  # it is closed, or back in its pool
        if kind == "asyncpg":
            return bool(connection.is_in_transaction() and not connection.is_closed())
        if kind == "aiosqlite":
            # Asked from here, a new SQLite would keep the GIL until the connection's statement had
            # ended, and that may be waiting for the lock of another thread.
            return bool(await connection._execute(lambda: connection.in_transaction))
        if kind == "sqlite3":
            return bool(connection.in_transaction)
        return bool(connection.info.transaction_status == _IN_TRANSACTION)
    return False


def _has_failed(source: object) -> bool:
    statuses = [getattr(c, "info", None) for c in _connections(source)]
    return any(getattr(info, "transaction_status", None) == _IN_ERROR for info in statuses)


def _written_by_psycopg(connection: Any) -> object:
    if connection.closed or connection.info.transaction_status != _IN_TRANSACTION:
        return None
    with connection.cursor() as cursor:
        cursor.execute(_WRITTEN)
        row = cursor.fetchone()
    if isinstance(row, dict):  # the application's row factory
        row = tuple(row.values())
    return row[0] if isinstance(row, tuple | list) else cursor.pgresult.get_value(0, 0)


class _Status(Exception):
    """That of a backup's first page, and the count of the connection's changes."""


async def _first_page(connection: Any, target: object) -> None:
    """Python cannot ask if a connection has the write lock, but a backup from one is refused."""

    def stop(status: int, remaining: int, total: int) -> None:
        raise _Status(status, connection.total_changes)

    if _kind(connection) == "aiosqlite":
        await connection.backup(target, pages=1, progress=stop)
    else:
        await call_back(lambda: connection.backup(target, pages=1, progress=stop))
