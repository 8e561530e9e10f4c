"""From an entry of `DATABASES` to the URL of the same database."""

import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from django.db.backends.base.base import BaseDatabaseWrapper

from queue_runtime.errors import ConfigurationError

IN_MEMORY = "sqlite:///:memory:"

# These are for Django or psycopg. All other options are libpq's, which the driver reads too.
_NOT_FOR_LIBPQ = {
    "assume_role",
    "autocommit",
    "connection_factory",
    "context",
    "cursor_factory",
    "isolation_level",
    "pool",
    "prepare_threshold",
    "row_factory",
    "server_side_binding",
}


def url_of(connection: BaseDatabaseWrapper) -> str:
    """It is worked out for each use, since a test runner renames the database as it starts."""
    if connection.vendor == "sqlite":
        return _sqlite(connection.settings_dict)
    if connection.vendor == "postgresql":
        return _postgres(connection.settings_dict)
    raise ConfigurationError(
        f"DATABASES[{connection.alias!r}] uses {connection.settings_dict['ENGINE']}, but the queue"
        " needs SQLite or Postgres; name such a database in QUEUE_RUNTIME['DATABASE']"
    )


def _sqlite(entry: Mapping[str, Any]) -> str:
    name = os.fspath(entry["NAME"] or "")
    if name.startswith("file:"):
        uri = urlsplit(name)
        name = ":memory:" if "mode=memory" in uri.query else unquote(uri.path)
    if name == ":memory:":
        return IN_MEMORY
    if not name or "?" in name:
        raise ConfigurationError(f"the queue needs a SQLite file with no '?' in its path: {name!r}")
    timeout = entry["OPTIONS"].get("timeout")
    return f"sqlite:///{name}{f'?timeout={timeout}' if timeout else ''}"


def _postgres(entry: Mapping[str, Any]) -> str:
    given = entry["OPTIONS"]
    options = {name: value for name, value in given.items() if name not in _NOT_FOR_LIBPQ}
    if role := given.get("assume_role"):
        escaped = re.sub(r"([\\\s])", r"\\\1", role)
        options["options"] = f"{options.get('options', '')} -c role={escaped}".strip()
    # In the query, a host may be a socket's folder or a list, and nothing else needs care.
    parts = {name.lower(): entry[name] for name in ("USER", "PASSWORD", "HOST", "PORT")}
    options |= {name: value for name, value in parts.items() if value}
    query = urlencode({k: v for k, v in options.items() if v is not None}, quote_via=quote)
    return f"postgresql:///{quote(entry['NAME'] or '', safe='')}{query and '?'}{query}"
