"""Connecting to the server that a URL names, and turning asyncpg's failures into our errors."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeAlias, cast
from weakref import WeakKeyDictionary

import asyncpg

from queue_runtime.driver import TABLE_PREFIX, Credentials, DatabaseFull
from queue_runtime.errors import ConfigurationError, Contended, DatabaseError, DatabaseUnavailable

from . import tls
from .address import Address, Host

Connection: TypeAlias = "asyncpg.Connection[asyncpg.Record]"

OLDEST_VERSION = 14
STATEMENT_CACHE_SIZE = 1024
COUNT_INTERVAL = 0.25
"""How often a busy pool counts the server's connections."""
_CROWDED, _NEARLY_FULL = 0.75, 0.85
"""Shares of the connections that the server, the role or the database allows."""

# A queue goes from empty to full all the time, so statistics mislead the planner. Every hot
# statement has one right plan, an index scan: these settings leave no other.
_INDEXES_ONLY = """
    SET jit = off; SET enable_seqscan = off; SET enable_bitmapscan = off;
    SET enable_hashjoin = off; SET enable_mergejoin = off;
    SET default_transaction_isolation = 'read committed';
"""
PLANNER_SETTINGS = f"{_INDEXES_ONLY} SET plan_cache_mode = force_generic_plan;"
# Citus cannot route a statement without its arguments. Its hiding of shards from the catalog, of
# which a coordinator has none, makes asyncpg's look-up of array types take seconds.
_CITUS_SETTINGS = f"""
    {_INDEXES_ONLY} SET plan_cache_mode = force_custom_plan;
    SET citus.override_table_visibility = off;
"""
# No timeout covers a link that dies in the middle of a pipeline, which would keep its locks.
_PROBES = (
    "SET tcp_keepalives_idle = 15; SET tcp_keepalives_interval = 5; SET tcp_keepalives_count = 3"
)

# Any role may ask this. The time of the server's start tells it from every other server, even from
# one that was restored from its backup. A standby gives none: a proxy may send reads there.
IDENTITY = """
    CAST(current_database() AS text),
    CASE WHEN pg_is_in_recovery() THEN ''
        ELSE CAST(extract(epoch FROM pg_postmaster_start_time()) AS text) END,
    current_setting('server_encoding'), EXISTS (SELECT FROM pg_extension WHERE extname = 'citus')
"""
_SHARE_IN_USE = """
    greatest(
        (SELECT sum(numbackends) FROM pg_stat_database)
            / CAST(current_setting('max_connections') AS float8),
        (
            SELECT (SELECT count(*) FROM pg_stat_activity WHERE usename = rolname)
                / CAST(rolconnlimit AS float8)
            FROM pg_roles WHERE rolname = session_user AND rolconnlimit > 0
        ), (
            SELECT pg_stat_get_db_numbackends(oid) / CAST(datconnlimit AS float8)
            FROM pg_database WHERE datname = current_database() AND datconnlimit > 0
        )
    )
"""
_DEFAULT_SCHEMA = f"""
    CAST(coalesce((
        SELECT nspname FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
        WHERE pg_class.oid = to_regclass('{TABLE_PREFIX}migrations')
    ), current_schema()) AS text)
"""
_FACTS = f"""
    SELECT {_SHARE_IN_USE}, version() ~ 'linux', {_DEFAULT_SCHEMA},
        CAST(extract(epoch FROM CAST(current_setting('statement_timeout') AS interval)) AS float8),
        {IDENTITY}
"""
LONG_WORK = 3600
"""Only a migration or a copy has a timeout of more seconds than this."""
_MAX_SETTING = 2**31 - 1


FAILURES = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncio.IncompleteReadError,
    OSError,
    OverflowError,
)

_CONTENDED = ("40", "55P03", "23505")  # deadlock or serialization, lock timeout, unique key
_UNAVAILABLE = ("08", "25", "53", "57", "58")  # connection, read-only, resources, shutdown, I/O


class Misconfigured(ConfigurationError, DatabaseError):
    """No connection can be made until a setting changes, here or on the server."""


class Identity(NamedTuple):
    database: str
    started: str
    encoding: str
    is_citus: bool


class Server:
    def __init__(self, address: Address, credentials: Credentials | None = None) -> None:
        self.address = address
        self.credentials = credentials
        self.behind_pooler = address.pooled
        self.identity: Identity | None = None
        """It is learned from the first connection, and is out of date after a restart."""
        self.default_schema: str | None = None
        """Where our connections find the tables, or would create them. It is learned likewise."""
        self._share_in_use = 0.0
        self.counted_at = 0.0
        self._timeouts: WeakKeyDictionary[Connection, float] = WeakKeyDictionary()
        self._last_host = address.hosts[0]
        self._has_transaction_timeout = False
        self._watches_clients = False
        self._statement_timeout = 0.0

    @property
    def encoding(self) -> str:
        return self.identity.encoding if self.identity else "UTF8"

    @property
    def is_citus(self) -> bool:
        return bool(self.identity and self.identity.is_citus)

    @property
    def is_crowded(self) -> bool:
        """Whether it has so few connections left that they are better left to the application."""
        return self._share_in_use >= _CROWDED

    def leave_the_last_connections(self) -> None:
        if self._share_in_use >= _NEARLY_FULL:
            raise DatabaseFull(self._message("its last connections are left to the application"))

    @property
    def may_have_filled(self) -> bool:
        return not self.behind_pooler and time.monotonic() - self.counted_at > 2 * COUNT_INTERVAL

    async def connect(self, timeout: float, *, identify: bool = False) -> Connection:
        """A connection whose statements each give up after `timeout`."""
        with self.translating():
            connection = await self._connect(timeout)
            try:
                if not self.behind_pooler and await _is_pooled(connection):
                    self.behind_pooler = True
                    connection.terminate()
                    connection = await self._connect(timeout)
                if connection.get_server_version().major < OLDEST_VERSION:
                    raise Misconfigured(
                        f"{self.address.shown} is older than Postgres {OLDEST_VERSION}"
                    )
                self._has_transaction_timeout = connection.get_server_version().major >= 17
                if self.address.role and not self.behind_pooler:
                    await connection.execute(self.assume_role("SESSION"))
                if identify or self.identity is None:
                    await self._learn_facts(connection)
                if not self.behind_pooler:  # there, settings would leak to other clients
                    planning = _CITUS_SETTINGS if self.is_citus else PLANNER_SETTINGS
                    settings = [planning, _PROBES, *self.timeout_settings(timeout)]
                    await connection.execute("; ".join(settings))
                    self._timeouts[connection] = timeout
            except BaseException:
                connection.terminate()
                raise
        return connection

    async def _learn_facts(self, connection: Connection) -> None:
        if self.behind_pooler:  # another client may have left its search path on this backend
            await connection.execute(
                f"BEGIN; SET LOCAL search_path TO DEFAULT; {self.assume_role('LOCAL')}"
            )
        (facts,) = await connection.fetch(_FACTS)
        if self.behind_pooler:
            await connection.execute("COMMIT")
        in_use, self._watches_clients, schema, self._statement_timeout, *identity = facts
        self._counted(in_use)
        if schema and not re.search(r"""['"{}:\\]""", schema):  # or it could not be rendered
            self.default_schema = schema
        self.identity = Identity(*identity)

    def assume_role(self, scope: str) -> str:
        """SQL that takes on the URL's `role`. A pooler would refuse it as a start-up setting."""
        role = (self.address.role or "").replace('"', '""')
        return f'SET {scope} ROLE "{role}"' if role else ""

    def learn_from(self, other: "Server") -> None:
        """Take over what another schema's connections have found out."""
        self.default_schema = other.default_schema
        self.identity, self.behind_pooler = other.identity, other.behind_pooler

    async def count_connections(self, connection: Connection, timeout: float) -> None:
        self.counted_at = time.monotonic()
        self._counted(await connection.fetchval(f"SELECT {_SHARE_IN_USE}", timeout=timeout))

    def _counted(self, share_in_use: float) -> None:
        """A pooler's clients cost the server nothing."""
        self._share_in_use = 0.0 if self.behind_pooler else share_in_use
        self.counted_at = time.monotonic()

    def has_timeouts(self, connection: Connection, timeout: float) -> bool:
        """Whether the session has these `timeout_settings`. Behind a pooler none has any."""
        return self._timeouts.get(connection) == timeout

    async def set_timeouts(self, connection: Connection, timeout: float) -> None:
        if not self.behind_pooler:
            await connection.execute("; ".join(self.timeout_settings(timeout)), timeout=timeout)
            self._timeouts[connection] = timeout

    def timeout_settings(self, timeout: float, scope: str = "SESSION") -> list[str]:
        """SQL by which the server ends a statement whose caller has gone and could not cancel it.

        The server's own stricter timeouts stay, except for work as long as a migration.
        """
        seconds = timeout + 1
        if self._statement_timeout and timeout <= LONG_WORK:
            seconds = min(seconds, self._statement_timeout)
        settings = [f"statement_timeout = {min(seconds * 1000, _MAX_SETTING):.0f}"]
        if self._watches_clients:  # on some systems the server refuses this setting
            settings.append("client_connection_check_interval = 1000")
        for name in ["lock_timeout", *["transaction_timeout"] * self._has_transaction_timeout]:
            settings.append(f"{name} TO {0 if timeout > LONG_WORK else 'DEFAULT'}")
        return [f"SET {scope} {setting}" for setting in settings]

    async def _connect(self, timeout: float) -> Connection:
        """asyncpg has one timeout for all hosts, and would spend it on the first that is silent."""
        failures: list[tuple[type[DatabaseError], str]] = []
        address = await self._current_address(timeout)
        for host in sorted(address.hosts, key=self._last_host.__ne__):
            try:
                return await self._connect_to(address, host, timeout)
            except (*FAILURES, ValueError) as error:
                last = error
                fault = None if host.is_socket else tls.fault_in(error, address.options)
                cls = Misconfigured if fault else class_on_connecting(error)
                if cls is Misconfigured and isinstance(error, asyncpg.PostgresError):
                    raise cls(self._message(cause_of(error))) from error  # its standbys would agree
                failures.append((cls, fault or cause_of(error)))
        # While any of the hosts may come back, it is worth trying again.
        classes, causes = zip(*failures, strict=True)
        cls = min(classes, key=(DatabaseFull, DatabaseUnavailable, Misconfigured).index)
        raise cls(self._message("; ".join(dict.fromkeys(causes)))) from last

    async def _current_address(self, timeout: float) -> Address:
        if self.credentials is None:
            return self.address
        try:
            async with asyncio.timeout(max(timeout, self.address.connect_timeout)):
                keywords = await self.credentials()
        except ConfigurationError:
            raise
        except Exception as error:  # its words are not repeated, since they may hold a secret
            cause = f"getting the credentials failed with {type(error).__name__}"
            raise DatabaseUnavailable(self._message(cause)) from error
        return self.address.replacing(keywords)

    async def _connect_to(self, address: Address, host: Host, timeout: float) -> Connection:
        connection = await asyncpg.connect(
            address.dsn_for(host),
            host=host.name,
            port=host.port,
            loop=cast(asyncio.AbstractEventLoop, _Dialling(host.ip)) if host.ip else None,
            timeout=address.connect_timeout,
            command_timeout=timeout,
            statement_cache_size=0 if self.behind_pooler else STATEMENT_CACHE_SIZE,
            max_cached_statement_lifetime=0,  # expired statements linger as cyclic garbage
            max_cacheable_statement_size=0,
        )
        # asyncio reads each reply into 256 KB and then shrinks that, which fragments the heap.
        with suppress(AttributeError):  # uvloop and TLS have no such setting
            connection._transport.max_size = 16 * 1024  # type: ignore[attr-defined]
        self._last_host = host  # it is tried first next time
        return connection

    @contextmanager
    def translating(self) -> Iterator[None]:
        try:
            yield
        except FAILURES as error:
            raise self.translate(error) from error

    def translate(self, error: Exception) -> DatabaseError:
        return class_of(error)(self._message(cause_of(error)))

    def _message(self, cause: str) -> str:
        return f"Postgres at {self.address.shown}: {cause}"


class _Dialling:
    """The running loop, except that it connects to `ip` whatever the host's name.

    asyncpg has no `hostaddr`, and needs the name for the certificate and the password file.
    """

    def __init__(self, ip: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._ip = ip

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loop, name)

    def create_connection(
        self, factory: Callable[[], Any], host: str, port: int, ssl: Any = None
    ) -> Any:
        name = host if ssl else None
        return self._loop.create_connection(factory, self._ip, port, ssl=ssl, server_hostname=name)


async def _is_pooled(connection: Connection) -> bool:
    """A pooler makes up the process id that it gives to its client."""
    # With no arguments this is a simple query, which prepares nothing on a shared connection.
    status = await connection.execute(
        f"SELECT 1 WHERE pg_backend_pid() <> {connection.get_server_pid()}"
    )
    return status == "SELECT 1"


def class_of(error: Exception) -> type[DatabaseError]:
    state = getattr(error, "sqlstate", None) or "08"
    if state.startswith(_CONTENDED):
        return Contended
    # An internal error that ends the session is an outage too: a full disk can be one.
    died = state == "XX000" and getattr(error, "severity_en", None) in ("FATAL", "PANIC")
    return DatabaseUnavailable if died or state.startswith(_UNAVAILABLE) else DatabaseError


def class_on_connecting(error: Exception) -> type[DatabaseError]:
    # PgBouncer gives all of its errors one code, so only the words tell.
    if isinstance(error, asyncpg.TooManyConnectionsError) or "no more connections" in str(error):
        return DatabaseFull
    if isinstance(error, ValueError) or class_of(error) is DatabaseError:
        return Misconfigured
    return DatabaseUnavailable


def cause_of(error: Exception) -> str:
    return str(error).partition("\n")[0] or "no answer in time"
