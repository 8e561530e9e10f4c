"""From an entry of `DATABASES` to the URL of the same database, and its credentials."""

import contextlib
import os
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from django.db.backends.base.base import BaseDatabaseWrapper

from queue_runtime.errors import ConfigurationError

IN_MEMORY = "sqlite:///:memory:"

# Other options are for Django, psycopg or a custom backend.
_FOR_LIBPQ = re.compile(
    r"host(addr)?|port|dbname|user|pass(word|file)|service(file)?|options|\w*application_name"
    r"|connect_timeout|ssl\w+|require\w+|gss\w+|krbsrvname|channel_binding|target_session_attrs"
)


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
    options = _for_libpq(given)
    if role := given.get("assume_role"):
        options["role"] = role
    # In the query, a host may be a socket's folder or a list, and nothing else needs care.
    parts = {name.lower(): entry[name] for name in ("USER", "PASSWORD", "HOST", "PORT")}
    options |= {name: value for name, value in parts.items() if value}
    query = urlencode(options, quote_via=quote)
    return f"postgresql:///{quote(entry['NAME'] or '', safe='')}{query and '?'}{query}"


def _for_libpq(options: Mapping[str, Any]) -> dict[str, str]:
    known = filter(_FOR_LIBPQ.fullmatch, options)
    return {name: str(options[name]) for name in known if options[name] not in (None, "")}


def has_own_credentials(connection: BaseDatabaseWrapper) -> bool:
    """Whether its backend may connect with other settings than the entry's, as for IAM."""
    return connection.vendor == "postgresql" and (
        _overrides(connection, "get_connection_params")
        or _overrides(connection, "get_new_connection")
    )


def credentials_of(connection: BaseDatabaseWrapper) -> dict[str, str]:
    """What the backend would connect with now. It blocks, and `connection` must not be in use."""
    parameters = connection.get_connection_params()
    credentials = _for_libpq(parameters)
    if _overrides(connection, "get_new_connection"):  # only a connection shows what that adds
        with contextlib.suppress(connection.Database.OperationalError):  # ours will say why
            connection.connection = connection.get_new_connection(parameters)
            with contextlib.closing(connection):
                info = connection.connection.info
                used = {name: getattr(info, name) for name in ("user", "password", "dbname")}
                # Of several hosts, this is only the one that answered.
                if info.host not in credentials.get("host", "").split(","):
                    used |= {"host": info.host, "port": info.port}
                credentials |= _for_libpq(used)
    return credentials


def _overrides(connection: BaseDatabaseWrapper, method: str) -> bool:
    owner = next(cls for cls in type(connection).__mro__ if method in vars(cls))
    return not owner.__module__.startswith("django.")
