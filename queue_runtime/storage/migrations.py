"""The schema's migrations: numbered SQL files in a folder for each dialect."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from queue_runtime.driver import Dialect, Statement
from queue_runtime.driver.dialect import TABLE_PREFIX
from queue_runtime.errors import SchemaError
from queue_runtime.storage.operation import Operation, dialect, query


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


@dataclass(frozen=True, slots=True)
class SchemaStatus:
    """The database's `version` (0: none), this code's `latest`, and the migrations `pending`."""

    version: int
    latest: int
    pending: list[str]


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


def status() -> Operation[SchemaStatus]:
    """Raises if the database has been migrated beyond what this code can use."""
    own = yield from dialect()
    version = oldest_code = 0
    if (yield from query(own.table_exists, name=f"{TABLE_PREFIX}migrations")):
        ((version, oldest_code),) = yield from query(
            "SELECT coalesce(max(version), 0), coalesce(max(oldest_code), 0) FROM {migrations}"
        )
    latest = _shipped(own.migrations)[-1].version
    if oldest_code > latest:
        raise SchemaError(
            f"the database's schema (version {version}) needs newer code than this, which knows"
            f" version {latest}; upgrade queue-runtime"
        )
    return status_at(own, version)


def status_at(own: Dialect, version: int) -> SchemaStatus:
    shipped = _shipped(own.migrations)
    pending = [migration.name for migration in shipped if migration.version > version]
    return SchemaStatus(version, shipped[-1].version, pending)


def statements(own: Dialect, after: int) -> list[str]:
    """What takes the schema from version `after` to the latest."""
    return [sql for m in _shipped(own.migrations) if m.version > after for sql in m.statements()]


def migrate() -> Operation[SchemaStatus]:
    """Gives the status from before, so `pending` is what this call applied."""
    own = yield from dialect()
    for sql in own.before_migrating():
        yield Statement(sql)
    before = yield from status()
    for sql in statements(own, before.version):
        yield Statement(sql)
    return before
