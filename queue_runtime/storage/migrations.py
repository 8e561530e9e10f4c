"""The schema's migrations: numbered SQL files in a folder for each dialect.

A migration changes its tables in one short transaction, which also records it. An index on a table
that already has rows takes long to build, so it comes afterwards, and code must work without it.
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

FORMAT = 2
"""The latest schema version, which is also the newest `Row.format` that this code understands."""

UNFINISHED_COPY = 2**31 - 1
"""The version that a database has while it is being copied into. No code of any age opens it."""

_INDEX = re.compile(rf"CREATE INDEX {TABLE_PREFIX}(\w+)\s+(ON \{{(\w+)\}}.*)", re.DOTALL)


class Index(NamedTuple):
    """The names have no prefix. The `definition` starts at `ON`."""

    name: str
    definition: str
    table: str

    def statements(self, own: Dialect, *, broken: bool) -> list[str]:
        dropping = own.ddl.drop(own.table(self.name)) if broken else []
        return [*dropping, own.ddl.build(TABLE_PREFIX + self.name, self.definition)]


class Migration(NamedTuple):
    """`oldest_code` is the lowest schema version whose code still works after this migration."""

    version: int
    name: str
    oldest_code: int
    sql: str

    def statements(self) -> list[str]:
        """A statement ends at a semicolon, unless the next line is indented."""
        record = (
            "INSERT INTO {migrations} (version, name, oldest_code)"
            f" VALUES ({self.version}, '{self.name}', {self.oldest_code})"
        )
        written = re.split(r";\n(?! )", re.sub(r"(?m)^ *--.*\n", "", self.sql))
        return [*filter(None, map(str.strip, written)), record]

    def new_tables(self) -> list[str]:
        return re.findall(r"CREATE TABLE \{(\w+)\}", self.sql)

    def older_tables(self) -> list[str]:
        """The tables from earlier migrations that this one changes, in its order."""
        named = re.findall(r"\b(?:ALTER TABLE|ON) \{(\w+)\}", self.sql)
        return [t for t in dict.fromkeys(named) if t not in self.new_tables()]

    def slow_indexes(self, own: Dialect) -> dict[str, Index]:
        """Those that are built after the transaction, by their statements."""
        found = filter(None, map(_INDEX.fullmatch, self.statements() if own.ddl.indexes else ()))
        older = self.older_tables()
        return {match[0]: Index(*match.groups()) for match in found if match[3] in older}

    def quick_statements(self, own: Dialect) -> list[str]:
        slow = self.slow_indexes(own)
        locking = own.ddl.lock([own.table(name) for name in self.older_tables()])
        return [*locking, *(sql for sql in self.statements() if sql not in slow)]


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
    ((version, oldest_code),) = yield from query(
        "SELECT coalesce(max(version), 0), coalesce(max(oldest_code), 0) FROM {migrations}"
    )
    if version == UNFINISHED_COPY:
        raise SchemaError(
            "the database holds a copy of a queue that has not finished; wait for it, or run"
            " `queue-runtime copy` again"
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
    wanted = [index for m in between(own, 0, version) for index in m.slow_indexes(own).values()]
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
    before = yield from _take_turn()
    for migration in between(own, before.version, target(own, to)):
        for sql in migration.statements():
            yield Statement(sql)
    return before


def change_tables(migration: Migration) -> Operation[None]:
    """One migration without its slow indexes, unless another process has just applied it."""
    if (yield from _take_turn()).version < migration.version:
        for sql in migration.quick_statements((yield from dialect())):
            yield Statement(sql)


def _take_turn() -> Operation[SchemaStatus]:
    for sql in (yield from dialect()).before_migrating():
        yield Statement(sql)
    return (yield from status())
