"""SQL for Postgres 14 and later."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from queue_runtime.driver import (
    Batch,
    Bind,
    Bulk,
    Columns,
    Ddl,
    Dialect,
    Placeholder,
    Query,
    schema_name,
)

from .server import Server

TYPES: dict[type, str] = {int: "bigint", float: "double precision", str: "text"}
_CLOCK = "CAST(extract(epoch FROM clock_timestamp()) * 1000000 AS bigint)"
# As a subquery it is read once per statement, and can bound an index scan.
_NOW = f"(SELECT {_CLOCK})"
# Citus sends a write to its node whole only if the clock is stable, and is not in a subquery.
_CITUS_NOW = _CLOCK.replace("clock_timestamp", "statement_timestamp")
_IDS = "(SELECT CAST(pg_get_serial_sequence('{jobs}', 'id') AS regclass))"


# Autovacuum has no user. It is left out because it gives way to whoever waits for it.
_LOCKS = """
    pg_locks AS held JOIN pg_stat_activity AS backend USING (pid)
    WHERE relation = to_regclass(:table) AND datid = database AND datname = current_database()
        AND pid <> pg_backend_pid() AND usesysid IS NOT NULL
"""
# The query's text is left out, since it can hold the application's data.
_BACKEND = """
    'backend ' || backend.pid || ' (' || concat_ws(', ',
        'user ' || backend.usename, 'application ' || nullif(backend.application_name, ''),
        backend.state, 'since ' || to_char(backend.xact_start AT TIME ZONE 'UTC', 'HH24:MI:SS UTC')
    ) || ')'
"""


class PostgresDdl(Ddl):
    """Nothing here needs a session, so a migration can pass through a pooler."""

    indexes = """
        SELECT CAST(relname AS text), indisvalid
        FROM pg_index JOIN pg_class ON pg_class.oid = indexrelid
        WHERE indrelid = to_regclass(:table)
    """
    users = f"SELECT DISTINCT virtualtransaction, {_BACKEND} FROM {_LOCKS} AND granted"
    builders = f"""
        SELECT 'backend ' || pid || coalesce((
            SELECT ' is ' || phase || CASE WHEN current_locker_pid <> 0 THEN coalesce((
                SELECT ': the transaction of ' || {_BACKEND}
                FROM pg_stat_activity AS backend WHERE backend.pid = current_locker_pid
            ), '') ELSE coalesce(' (' || 100 * blocks_done / nullif(blocks_total, 0) || '%)', '')
            END FROM pg_stat_progress_create_index WHERE pid = held.pid
        ), ' is at work on the table')
        FROM {_LOCKS} AND mode = 'ShareUpdateExclusiveLock'
    """

    def lock(self, tables: Sequence[str]) -> list[str]:
        """All who come for a table queue behind a request for its exclusive lock, so that is brief.

        The weaker lock comes first. It holds nobody up, and so can wait out the second after
        which Postgres cancels an autovacuum.
        """
        if not tables:
            return []
        return [
            "SET LOCAL lock_timeout = 3000",
            f"LOCK TABLE {', '.join(tables)} IN SHARE UPDATE EXCLUSIVE MODE",
            "SET LOCAL lock_timeout = 300",
            f"LOCK TABLE {tables[0]} IN ACCESS EXCLUSIVE MODE",
            "SET LOCAL lock_timeout = 50",
        ]

    def build(self, name: str, definition: str) -> str:
        return f"CREATE INDEX CONCURRENTLY IF NOT EXISTS {name} {definition}"

    def drop(self, index: str) -> list[str]:
        return [f"DROP INDEX CONCURRENTLY IF EXISTS {index}"]


class PostgresDialect(Dialect):
    migrations = "postgres"
    placeholder = Placeholder.DOLLAR
    locks_rows = True
    length = "octet_length"

    next_ids = f"SELECT nextval({_IDS}) FROM generate_series(1, :count)"
    impatient = "SET LOCAL lock_timeout = 20"
    brief_waits = "SET LOCAL lock_timeout = 150"
    sees_commits = "current_setting('transaction_isolation') = 'read committed'"
    ddl = PostgresDdl()

    def __init__(self, schema: str | None, server: Server) -> None:
        super().__init__()
        self._server = server
        self._schema = schema_name(schema)
        # Channels are shared by the whole database, and their names end at 63 bytes.
        self._number = zlib.crc32((schema or "public").encode())
        self.channel = f"queue_runtime_{self._number:08x}"
        self.announce = f"SELECT CAST(pg_notify('{self.channel}', :message) AS text)"

    @property
    def schema(self) -> str | None:
        """Named even if it is the default, since `tx=` may have another search path."""
        return self._schema or self._server.default_schema

    def table(self, name: str) -> str:
        return f'"{self.schema}".{super().table(name)}' if self.schema else super().table(name)

    @property
    def table_exists(self) -> str:  # type: ignore[override]
        """Not to_regclass, whose cache can miss a table made while we waited for the lock."""
        schemas = f"'{self.schema}'" if self.schema else "ANY(current_schemas(false))"
        return f"""
            SELECT 1 FROM pg_class JOIN pg_namespace ON pg_namespace.oid = relnamespace
            WHERE relname = CAST(:name AS name) AND nspname = {schemas}
        """

    def before_migrating(self) -> list[str]:
        statements = [
            f"SELECT CAST(pg_advisory_xact_lock({0x71727420 << 32 | self._number}) AS text)"
        ]
        if self._schema:
            # CREATE SCHEMA IF NOT EXISTS needs a right on the database even if the schema exists.
            statements.append(
                "DO $$ BEGIN IF NOT EXISTS"
                f" (SELECT FROM pg_namespace WHERE nspname = '{self._schema}')"
                f' THEN CREATE SCHEMA "{self._schema}"; END IF; END $$'
            )
        return statements

    @property
    def now(self) -> str:  # type: ignore[override]
        return _CITUS_NOW if self._server.is_citus else _NOW

    @property
    def last_id(self) -> str | None:  # type: ignore[override]
        """Citus may run the insert's query on a node, whose session has taken no id."""
        return None if self._server.is_citus else f"currval({_IDS})"

    @property
    def in_sequence(self) -> str:  # type: ignore[override]
        """A volatile call keeps the insert on Citus's coordinator."""
        return "random() >= 0" if self._server.is_citus else "true"

    def announcing(self, sql: str) -> str | None:
        """Citus would send all of it to the schema's node, where nobody listens."""
        if self._server.is_citus:
            return None
        announced = f"({self.announce} FROM done LIMIT 1) IS NOT NULL"
        return f"WITH done AS ({sql}) SELECT * FROM done WHERE {announced}"

    def first_rows(self, table: str, where: str, column: str, count: int, order: str) -> str:
        """Postgres cannot merge the ranges of an IN list, but it merges a UNION, and lazily."""
        if count == 1:
            return super().first_rows(table, where, column, count, order)
        ranges = " UNION ALL ".join(
            f"(SELECT xmin AS version, {order} FROM {table} WHERE {where} AND {column} = :value{i}"
            f" ORDER BY {order} LIMIT :limit + 1000)"
            for i in range(count)
        )
        return f"""
            SELECT locked.* FROM ({ranges} ORDER BY {order}) AS candidate, LATERAL (
                SELECT id, {self.length}(args) AS size FROM {table}
                WHERE id = candidate.id AND xmin = candidate.version {{skip_locked}}
            ) AS locked LIMIT :limit
        """

    def ascii_lower(self, sql: str) -> str:
        return f'lower({sql} COLLATE "C")'

    def last_text(self, column: str, key: str) -> str:
        """A cast to json would fail the whole statement on one damaged row."""
        last = f"""split_part({column}, '{{"{key}":', -1)"""
        # An E string means the same whatever standard_conforming_strings says.
        return rf"""substring({last} from E'^"(?:[^"\\\\]|\\\\.)*"')"""

    def typed(self, sql: str, cls: type) -> str:
        return f"CAST({sql} AS {TYPES[cls]})"

    def in_list(self, cls: type, bind: Bind) -> str:
        return f"= ANY(CAST({bind(lambda values: [cls(v) for v in values])} AS {TYPES[cls]}[]))"

    def in_subquery(self, sql: str) -> str:
        return f"= ANY(ARRAY({sql}))"

    def lookup(self, key: str, value: str) -> str:
        """With a plain `=`, a table that was all dead rows when analyzed is walked whole."""
        return f"{key} = ANY(ARRAY[{value}])"

    def join_each(self, table: str, condition: str) -> str:
        """The OFFSET keeps the planner from turning it into a join that it could reorder."""
        found = f"SELECT * FROM {self.table(table)} WHERE {condition} OFFSET 0"
        return f"CROSS JOIN LATERAL ({found}) AS each_of_{table}"

    def unpack(self, columns: Columns, bind: Bind) -> tuple[str, list[str]]:
        arrays = ", ".join(
            f"CAST({bind(_array(index))} AS {TYPES[cls]}[])"
            for index, (_, cls) in enumerate(columns)
        )
        names = [name for name, _ in columns]
        return f"unnest({arrays}) AS batch ({', '.join(names)})", names


def _array(index: int) -> Callable[[Batch], list[Any]]:
    return lambda batch: list(batch.varying[index])


class PostgresBulk(Bulk):
    columns = """
        SELECT CAST(attname AS text), format_type(atttypid, NULL), coalesce((
            SELECT array_position(conkey, attnum) FROM pg_constraint
            WHERE conrelid = attrelid AND contype = 'p'
        ), 0), attidentity <> ''
        FROM pg_attribute WHERE attrelid = to_regclass(:table) AND attnum > 0 AND NOT attisdropped
        ORDER BY attnum
    """
    identity = """
        SELECT pg_postmaster_start_time(), current_database(), CAST(to_regclass(:table) AS oid)
    """

    def insert(
        self, table: str, columns: Columns, values: Sequence[Sequence[Any]]
    ) -> Iterator[Query]:
        arrays: list[list[Any]] = []
        selected = []
        for (_, cls), column in zip(columns, values, strict=True):
            if column.count(None) == len(column):
                selected.append("NULL")
            else:
                arrays.append(list(column))
                selected.append(f"unnest(CAST(${len(arrays)} AS {TYPES[cls]}[]))")
        names = ", ".join(name for name, _ in columns)
        yield Query(
            f"INSERT INTO {table} ({names}) OVERRIDING SYSTEM VALUE SELECT {', '.join(selected)}",
            arrays,
        )

    def clear(self, table: str) -> str:
        return f"TRUNCATE {table}"

    def last_id(self, table: str, column: str) -> str:
        return f"SELECT pg_sequence_last_value({_sequence(table, column)})"

    def set_last_id(self, table: str, column: str) -> str:
        return f"SELECT setval({_sequence(table, column)}, :last)"

    def stamp(self, table: str) -> str:
        """Each version of a row has the number of the transaction that wrote it."""
        return f"SELECT count(*), sum(CAST(CAST(xmin AS text) AS bigint)) FROM {table}"

    def filled(self, table: str) -> list[str]:
        return [f"ANALYZE {table}"]

    def close(self, tables: Sequence[str], message: str) -> list[str]:
        """Citus allows no triggers in a distributed schema, so there a constraint stands in."""
        refuse = f"""
            CREATE FUNCTION {{refuse_closed}}() RETURNS trigger LANGUAGE plpgsql
            AS $$ BEGIN RAISE USING MESSAGE = '{message}'; END $$
        """
        closing = """
            DO $$ BEGIN
                CREATE TRIGGER queue_runtime_closed BEFORE INSERT OR UPDATE OR DELETE ON @table
                    FOR EACH STATEMENT EXECUTE FUNCTION {refuse_closed}();
            EXCEPTION WHEN feature_not_supported OR internal_error THEN
                ALTER TABLE @table ADD CONSTRAINT queue_runtime_closed CHECK (false) NOT VALID;
            END $$
        """
        return [refuse, *(closing.replace("@table", table) for table in tables)]

    def reopen(self, tables: Sequence[str]) -> list[str]:
        dropping = "ALTER TABLE {} DROP CONSTRAINT IF EXISTS queue_runtime_closed"
        return [*map(dropping.format, tables), "DROP FUNCTION IF EXISTS {refuse_closed} CASCADE"]


def _sequence(table: str, column: str) -> str:
    return f"CAST(pg_get_serial_sequence('{table}', '{column}') AS regclass)"
