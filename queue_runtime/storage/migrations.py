"""The schema's migrations: numbered SQL files in a folder for each dialect.

A migration changes its tables in one short transaction, which also records it. An index on a table
that already has rows takes long to build, so it comes afterwards, and code must work without it.

A statement that rewrites many rows has `{column in batch}` among its conditions. It is first run
for one range of that column at a time, so it must be safe to repeat, and can use no new column.
"""

import re
from dataclasses import dataclass, field, replace
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from queue_runtime.driver import Dialect, Statement
from queue_runtime.driver.dialect import TABLE_PREFIX
from queue_runtime.errors import SchemaError
from queue_runtime.storage.operation import Operation, dialect, query
from queue_runtime.values import check_int

VERSION = 3
"""The latest schema version. The database refuses a worker that has any other."""

UNFINISHED_COPY = 2**31 - 1
"""The version that a database has while it is being copied into. No code of any age opens it."""
CLOSED = 2**31 - 2
"""The version that it has once it has been copied from. That row's name says where to."""

_INDEX = re.compile(rf"CREATE INDEX {TABLE_PREFIX}(\w+)\s+(ON \{{(\w+)\}}.*)", re.DOTALL)
_IN_BATCH = re.compile(r"\{(\w+) in batch\}")


class Index(NamedTuple):
    """The names have no prefix. The `definition` starts at `ON`."""

    name: str
    definition: str
    table: str

    def statements(self, own: Dialect, *, broken: bool) -> list[str]:
        dropping = own.ddl.drop(own.table(self.name)) if broken else []
        return [*dropping, own.ddl.build(TABLE_PREFIX + self.name, self.definition)]


class Rewrite(NamedTuple):
    """A statement for the rows of `table` whose `column` is above `:after`, and at most `:last`."""

    sql: str
    table: str
    column: str


class Migration(NamedTuple):
    """`oldest_code` is the lowest schema version whose producers work after this migration."""

    version: int
    name: str
    oldest_code: int
    sql: str

    def _written(self) -> list[str]:
        """A statement ends at a semicolon, unless the next line is indented."""
        written = re.split(r";\n(?! )", re.sub(r"(?m)^ *--.*\n", "", self.sql))
        return list(filter(None, map(str.strip, written)))

    def statements(self) -> list[str]:
        record = (
            "INSERT INTO {migrations} (version, name, oldest_code)"
            f" VALUES ({self.version}, '{self.name}', {self.oldest_code})"
        )
        return [*(_IN_BATCH.sub("true", sql) for sql in self._written()), record]

    def conversions(self) -> list[str]:
        """The statements that change rows, as opposed to tables."""
        verbs = ("INSERT", "UPDATE", "DELETE")
        return [sql for sql in self.statements()[:-1] if sql.startswith(verbs)]

    def rewrites(self) -> list[Rewrite]:
        return [
            Rewrite(
                _IN_BATCH.sub(r"\1 > :after AND \1 <= :last", sql),
                re.findall(r"\{(\w+)\}", sql)[0],
                match[1],
            )
            for sql in self._written()
            if (match := _IN_BATCH.search(sql))
        ]

    def dropped_indexes(self) -> list[str]:
        return re.findall(r"DROP INDEX IF EXISTS \{(\w+)\}", self.sql)

    def new_tables(self) -> list[str]:
        return re.findall(r"CREATE TABLE \{(\w+)\}", self.sql)

    def older_tables(self) -> list[str]:
        """The tables from earlier migrations that this one changes, in the order of locking."""
        named = re.findall(r"\b(?:ALTER TABLE|ON) \{(\w+)\}", self.sql)
        named.sort(key=lambda table: table != "jobs")  # as in every producer's transaction
        return [t for t in dict.fromkeys(named) if t not in self.new_tables()]

    def slow_indexes(self, own: Dialect) -> dict[str, Index]:
        """Those that are built after the transaction, by their statements."""
        found = filter(None, map(_INDEX.fullmatch, self.statements() if own.ddl.indexes else ()))
        older = self.older_tables()
        return {match[0]: Index(*match.groups()) for match in found if match[3] in older}

    def quick_statements(self, own: Dialect) -> list[str]:
        """The rewrites come before the locks, since they read whole tables."""
        statements, slow = self.statements(), self.slow_indexes(own)
        rewrites = [n for n, sql in enumerate(self._written()) if _IN_BATCH.search(sql)]
        unlocked = max(rewrites, default=-1) + 1
        locking = own.ddl.lock([own.table(name) for name in self.older_tables()])
        statements[unlocked:unlocked] = locking
        return [sql for sql in statements if sql not in slow]


@dataclass(frozen=True, slots=True)
class SchemaStatus:
    """The database's `version` (0: none), this code's `latest`, and the migrations `pending`.

    `unbuilt` names the indexes that applied migrations have yet to build.
    """

    version: int
    latest: int
    pending: list[str]
    unbuilt: list[str] = field(default_factory=list)


@cache
def _shipped(folder: str) -> list[Migration]:
    migrations = []
    package, _, name = folder.rpartition(":")
    for file in (files(package or "queue_runtime_migrations") / name).iterdir():
        if match := re.fullmatch(r"(\d+)_\w+\.sql", file.name):
            sql = file.read_text(encoding="utf-8")
            (oldest_code,) = re.findall(r"(?m)^-- oldest code: (\d+)$", sql)
            migrations.append(Migration(int(match[1]), file.name[:-4], int(oldest_code), sql))
    return sorted(migrations)


def between(own: Dialect, after: int, to: int) -> list[Migration]:
    return [m for m in _shipped(own.migrations) if after < m.version <= to]


def target(own: Dialect, to: int | None = None) -> int:
    """The version that was asked for, or else the latest."""
    latest = _shipped(own.migrations)[-1].version
    return latest if to is None else check_int(to, "the version to migrate to", 1, latest)


def versions() -> Operation[tuple[int, int]]:
    """The schema's version, and that of the oldest code that may use it.

    Raises if the database has moved beyond what this code can use.
    """
    own = yield from dialect()
    if not (yield from query(own.table_exists, name=f"{TABLE_PREFIX}migrations")):
        return 0, 0
    yield from own.check_schema()
    ((version, oldest_code),) = yield from query(
        "SELECT coalesce(max(version), 0), coalesce(max(oldest_code), 0) FROM {migrations}"
    )
    if version == UNFINISHED_COPY:
        raise SchemaError(
            "the database holds a copy of a queue that has not finished; wait for it, or run"
            " `queue-runtime copy` again"
        )
    if version == CLOSED:
        ((copy,),) = yield from query(f"SELECT name FROM {{migrations}} WHERE version = {CLOSED}")
        raise SchemaError(
            f"this queue was closed when it was copied to {copy}; use that URL. To use this one"
            " after all, stop the other and run `queue-runtime reopen`"
        )
    if oldest_code > target(own):
        raise SchemaError(
            f"the database's schema (version {version}) needs newer code than this, which knows"
            f" version {target(own)}; upgrade queue-runtime"
        )
    return version, oldest_code


def status() -> Operation[SchemaStatus]:
    """What opening needs to know, which leaves the indexes out."""
    version, _ = yield from versions()
    return status_at((yield from dialect()), version)


def full_status() -> Operation[SchemaStatus]:
    found = yield from status()
    return replace(found, unbuilt=[TABLE_PREFIX + index.name for index in (yield from unbuilt())])


def status_at(own: Dialect, version: int) -> SchemaStatus:
    return SchemaStatus(version, target(own), [m.name for m in between(own, version, target(own))])


def unbuilt() -> Operation[dict[Index, bool]]:
    """The indexes that are still to be built, and whether a build of each has begun."""
    own = yield from dialect()
    version, _ = yield from versions()
    if version > target(own) or not own.ddl.indexes:
        return {}  # newer code may have dropped some on purpose
    wanted: list[Index] = []
    for migration in between(own, 0, version):
        wanted = [index for index in wanted if index.name not in migration.dropped_indexes()]
        wanted += migration.slow_indexes(own).values()
    complete = {}
    for table in {index.table for index in wanted}:
        for name, valid in (yield from query(own.ddl.indexes, table=own.table(table))):
            complete[name.removeprefix(TABLE_PREFIX)] = valid
    return {index: index.name in complete for index in wanted if not complete.get(index.name)}


def script(own: Dialect, after: int, to: int) -> list[str]:
    """What takes the schema from version `after` to `to`, in the caller's transaction."""
    statements = [sql for migration in between(own, after, to) for sql in migration.statements()]
    return [*own.before_migrating(), *statements] if statements else []


def online_script(own: Dialect, after: int, to: int) -> list[str]:
    """The same in several transactions, none of which keeps others waiting for long."""
    if not after:
        return [own.ddl.begin, *script(own, after, to), "COMMIT"]
    statements = []
    for migration in between(own, after, to):
        changes = [*own.before_migrating(), *migration.quick_statements(own)]
        statements += [own.ddl.begin, *changes, "COMMIT"]
        for index in migration.slow_indexes(own).values():
            statements += index.statements(own, broken=True)
    return statements


def migrate(to: int | None = None) -> Operation[SchemaStatus]:
    """Everything in one transaction, indexes too. Gives the status from before."""
    own = yield from dialect()
    before = yield from _lock_out_others()
    if 0 < before.version < target(own, to):
        yield from refuse_live_workers()
    for migration in between(own, before.version, target(own, to)):
        for sql in migration.statements():
            yield Statement(sql)
    return before


def change_tables(migration: Migration) -> Operation[None]:
    """One migration without its slow indexes, unless another process has just applied it."""
    if (yield from _lock_out_others()).version < migration.version:
        yield from refuse_live_workers()
        for sql in migration.quick_statements((yield from dialect())):
            yield Statement(sql)


def live_workers() -> Operation[list[str]]:
    """A worker that has stopped may still be finishing jobs, until its last lease ends."""
    found = yield from query(
        """
        SELECT id FROM {workers} AS holder WHERE expires_at > {now}
        AND (stopped IS NULL OR EXISTS (SELECT 1 FROM {jobs} WHERE worker = holder.id)) ORDER BY id
        """
    )
    return [id for (id,) in found]


def refuse_live_workers() -> Operation[None]:
    """Unless the schema is the latest, in which case the workers are too."""
    live = yield from live_workers()
    if live and (version := (yield from versions())[0]) < VERSION:
        raise SchemaError(
            f"the schema is at version {version}, and cannot be migrated while workers of an older"
            f" queue-runtime are alive: {', '.join(live)}. Stop them, or wait until the lease of a"
            " killed one has ended. Producers can go on enqueueing"
        )


def _lock_out_others() -> Operation[SchemaStatus]:
    for sql in (yield from dialect()).before_migrating():
        yield Statement(sql)
    return (yield from status())
