"""The Postgres driver."""

from collections.abc import Callable
from typing import NoReturn

from queue_runtime.driver import (
    Access,
    Adopted,
    Credentials,
    Database,
    Driver,
    Queries,
    Query,
)

from . import transactions
from .address import Address
from .database import PostgresDatabase, ReservedDatabase
from .dialect import PostgresBulk, PostgresDialect
from .listening import listen
from .server import Server
from .transactions import SameDatabase

DEFAULT_TIMEOUT = 60.0
OLD_SNAPSHOT = 1000
"""A snapshot that this many transactions have passed keeps enough dead rows to be felt."""

# A snapshot that is old only because another transaction is, is not to blame.
_OLD_SNAPSHOTS = f"""
    SELECT pid, behind, CAST(extract(epoch FROM clock_timestamp() - xact_start) AS bigint)
    FROM pg_stat_activity AS backend, LATERAL (
        SELECT greatest(age(backend.backend_xid), CASE WHEN NOT EXISTS (
            SELECT FROM pg_stat_activity WHERE backend_xid = backend.backend_xmin
        ) THEN age(backend.backend_xmin) END) AS behind
    ) AS oldest
    WHERE datname = current_database() AND pid <> pg_backend_pid()
        AND coalesce(backend_type, '') <> 'autovacuum worker'
        AND (behind > {OLD_SNAPSHOT} OR behind > 0 AND xact_start < now() - interval '1 minute')
    ORDER BY behind DESC, xact_start LIMIT 3
"""


class PostgresDriver(Driver):
    dialect: PostgresDialect

    def __init__(
        self,
        url: str,
        *,
        schema: str | None = None,
        listen_url: str | None = None,
        credentials: Credentials | None = None,
    ) -> None:
        super().__init__(url, schema=schema, listen_url=listen_url, credentials=credentials)
        address = Address.parse(url)
        self._server = self._listen_server = Server(address, credentials)
        if listen_url:
            self._listen_server = Server(Address.parse(listen_url), credentials)
        self.dialect = PostgresDialect(address.schema if schema is None else schema, self._server)
        self._same_database = SameDatabase(self._server, self.dialect)

    async def open(self, *, size: int, timeout: float | None, create: bool) -> Database:
        return PostgresDatabase(self._server, size, timeout or DEFAULT_TIMEOUT)

    async def open_reserved(self, *, timeout: float) -> Database:
        return ReservedDatabase(self._server, 1, timeout)

    async def listen(self, deliver: Callable[[str | None], None]) -> NoReturn:
        await listen(self._listen_server, self.dialect.channel, deliver)

    def adopt(self, tx: object) -> Adopted:
        return self._same_database.checked(transactions.adopt(tx))

    def bulk(self) -> PostgresBulk:
        return PostgresBulk()

    async def slowdowns(self, database: Database) -> list[str]:
        def old_snapshots() -> Queries[list[str]]:
            return [
                f"an old transaction (backend {pid}, {age:,} transactions behind"
                f"{'' if seconds is None else f', open for {seconds:,} s'}) keeps dead rows alive,"
                " which slows claims; end it"
                for pid, age, seconds in (yield Query(_OLD_SNAPSHOTS))
            ]

        return await database.run(old_snapshots(), Access.READ)
