"""The objects that a driver implements. They run SQL and know nothing of jobs."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Any, ClassVar, NamedTuple, NoReturn, TypeAlias, TypeVar

from queue_runtime.driver.dialect import Columns, Dialect, Placeholder, Query
from queue_runtime.errors import ConfigurationError, DatabaseUnavailable

T = TypeVar("T")

Rows: TypeAlias = Sequence[Sequence[Any]]
Queries: TypeAlias = Generator[Query, Rows, T]
"""Yields each query, is sent its rows, and returns a result."""
Credentials: TypeAlias = Callable[[], Awaitable[Mapping[str, str]]]
"""Asked before each new connection, for settings that replace the URL's, such as `password`."""


class Pipeline(NamedTuple):
    """Queries that are run in order, for one round trip. With `commits`, the transaction ends."""

    queries: Sequence[Query]
    commits: bool = False


Pipelines: TypeAlias = Generator[Pipeline, Sequence[Rows], T]
"""Yields each pipeline, is sent the rows of each of its queries, and returns a result."""


class DatabaseFull(DatabaseUnavailable):
    """The server has no room for another connection. A worker that is starting waits for some."""


class WouldWait(Exception):
    """`write_in_caller` has done nothing, since it would have had to wait."""


class Access(Enum):
    READ = "reads only"
    ONE_WRITE = "writes in one round trip, and needs no atomicity beyond that"
    TRANSACTION = "must be atomic"


def drive(queries: Queries[T], execute: Callable[[str, Sequence[Any]], Rows]) -> T:
    try:
        query = next(queries)
        while True:
            query = queries.send(execute(*query))
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


async def drive_async(
    queries: Queries[T], execute: Callable[[str, Sequence[Any]], Awaitable[Rows]]
) -> T:
    try:
        query = next(queries)
        while True:
            query = queries.send(await execute(*query))
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


@dataclass(frozen=True)
class SyncTransaction:
    """The application's own connection. With `autocommit`, no transaction is open on it."""

    execute: Callable[[str, Sequence[Any]], Rows]
    placeholder: Placeholder
    autocommit: bool
    connection: object = None
    """The library's connection underneath, by which a driver can remember what it has checked."""


@dataclass(frozen=True)
class AsyncTransaction:
    """The same, for a connection whose calls are awaited."""

    execute: Callable[[str, Sequence[Any]], Awaitable[Rows]]
    placeholder: Placeholder
    autocommit: bool
    connection: object = None


Adopted: TypeAlias = SyncTransaction | Callable[[], Awaitable[AsyncTransaction]]


class Database(ABC):
    """Open connections, on one event loop."""

    writes_in_caller: ClassVar[bool] = False
    """Whether `write_in_caller` is worth trying."""

    @abstractmethod
    async def run(self, queries: Queries[T], access: Access) -> T:
        """Run the queries, and commit or else roll back. Failures are `DatabaseError`s.

        A caller that is cancelled or times out must leave no lock held, no connection lost and
        nothing waiting on a server.
        """

    def write_in_caller(self, queries: Queries[T]) -> T:
        """From any thread: run one transaction there and then, or raise `WouldWait`."""
        raise WouldWait

    @abstractmethod
    async def close(self) -> None:
        """Close every connection. A silent server may delay this by a second at most."""

    def is_stale(self) -> bool:
        """Whether the URL now names another database, as when a file has been replaced.

        It is asked before connections that were kept between calls are used again.
        """
        return False


class PipeliningDatabase(Database):
    """One that can send several queries in one round trip. Operations are given to it that way."""

    @abstractmethod
    async def run_pipelines(self, pipelines: Pipelines[T], access: Access) -> T:
        """As `run`. Each pipeline is atomic, and one that follows a commit begins a transaction."""

    async def run(self, queries: Queries[T], access: Access) -> T:
        return await self.run_pipelines(_one_at_a_time(queries), access)


def _one_at_a_time(queries: Queries[T]) -> Pipelines[T]:
    try:
        query = next(queries)
        while True:
            (rows,) = yield Pipeline([query])
            query = queries.send(rows)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]


class Bulk(ABC):
    """How tables are described and filled, when a whole queue is copied.

    A `table`, or `:table`, is a name as `Dialect.table` gives it.
    """

    columns: ClassVar[str]
    """Gives each column of `:table`: its name, its type, its place in the primary key or 0, and
    whether the database numbers it and never uses a number again."""
    identity: ClassVar[str]
    """Gives a row that is the same for `:table` by any URL, and differs for any other table."""

    @abstractmethod
    def insert(
        self, table: str, columns: Columns, values: Sequence[Sequence[Any]]
    ) -> Iterator[Query]:
        """Store rows exactly, with their ids. `values` has a sequence for each column."""

    @abstractmethod
    def clear(self, table: str) -> str:
        """A statement that deletes every row."""

    @abstractmethod
    def last_id(self, table: str, column: str) -> str:
        """A query for the highest number that the column has been given."""

    @abstractmethod
    def set_last_id(self, table: str, column: str) -> str:
        """A statement after which the column is given numbers above `:last`."""

    @abstractmethod
    def stamp(self, table: str) -> str:
        """A query whose answer changes when the table is written to, and may at other times."""

    def filled(self, table: str) -> list[str]:
        """Statements to run once a table has all of its rows."""
        return []

    def close(self, tables: Sequence[str], message: str) -> list[str]:
        """Statements after which any write to these tables fails with this message."""
        return []

    def reopen(self, tables: Sequence[str]) -> list[str]:
        """Statements that undo `close`, and do nothing if it was never run."""
        return []


class Driver(ABC):
    """One database, named by a URL. Making a driver connects to nothing, but refuses a bad URL."""

    dialect: Dialect

    def __init__(
        self,
        url: str,
        *,
        schema: str | None = None,
        listen_url: str | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        self.url = url
        self.schema = schema
        self.listen_url = listen_url
        self.credentials = credentials

    @abstractmethod
    async def open(self, *, size: int, timeout: float | None, create: bool) -> Database:
        """Up to `size` connections, whose calls give up after `timeout` (None: your default).

        Without `create`, a database that does not exist is an error.
        """

    async def open_reserved(self, *, timeout: float) -> Database:
        """A connection for a worker's lease, which no other call may keep it from having."""
        return await self.open(size=1, timeout=timeout, create=False)

    @abstractmethod
    async def listen(self, deliver: Callable[[str | None], None]) -> NoReturn:
        """Deliver each announced message, until cancelled or the connection fails.

        Deliver None once listening, and whenever messages may have been missed.
        """

    @abstractmethod
    def adopt(self, tx: object) -> Adopted:
        """Wrap the application's `tx=`, or raise `InvalidInput`."""

    def url_for_child_processes(self) -> str:
        """A URL by which a child process reaches this same database."""
        return self.url

    def bulk(self) -> Bulk:
        """What `queue-runtime copy` needs."""
        raise ConfigurationError(f"{type(self).__name__} cannot copy a queue")

    def risks(self) -> list[str]:
        """What an operator should know about this installation, a sentence each."""
        return []

    async def slowdowns(self, database: Database) -> list[str]:
        """What is slowing this database down now, a sentence each."""
        return []
