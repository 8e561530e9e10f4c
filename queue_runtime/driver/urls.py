"""From a URL to its driver."""

import os
import re
import sys
from functools import cache
from importlib.metadata import EntryPoints, entry_points
from typing import Any
from urllib.parse import quote, urlencode

from queue_runtime.driver.protocol import Credentials, Driver
from queue_runtime.errors import ConfigurationError, InvalidInput

KEYWORD_FORM = re.compile(r"\s*\w+\s*=")
"""Matches the start of libpq's other way to name a database: `host=h dbname=d`."""

_EXAMPLES = "sqlite:///jobs.db or postgresql://user@host/db"
_SQLITE = r"sqlite(?:\+\w+)?:///"
_RELATIVE_FILE = re.compile(rf"(?i)\s*({_SQLITE})(?![/?]|:memory:|\s*$)")
_AFTER_USER = re.compile(r"(?s)^(?:[^/@]*://)?[^:/]*:(?!//)(.*)@")
_IN_QUERY = re.compile(r"(?is)password\s*=\s*(.*?)(?=&\w+=|$)")
# Whoever forgot the quotes has a password that goes on until the next well-known keyword.
_AS_KEYWORD = re.compile(
    r"(?is)password\s*=\s*((?:'(?:\\.|[^'\\])*'?)?(?:\\.|.)*?)"
    r"(?=\s(?:host|hostaddr|port|dbname|user|schema|ssl[a-z]+)\s*=|$)"
)


def redact(url: str) -> str:
    """The URL without its passwords, even one whose special characters are not escaped."""
    patterns = (_AFTER_USER, _AS_KEYWORD if KEYWORD_FORM.match(url) else _IN_QUERY)
    shown, end = "", 0
    for start, stop in sorted(m.span(1) for pattern in patterns for m in pattern.finditer(url)):
        if start > end:  # the two kinds can overlap
            shown += f"{url[end:start]}***"
        end = max(end, stop)
    return shown + url[end:]


def url_text(value: object) -> str:
    """A string as it is, or a SQLAlchemy `URL` written out with its real password."""
    if isinstance(value, str):
        return value
    sqlalchemy = sys.modules.get("sqlalchemy.engine")
    if sqlalchemy and isinstance(value, sqlalchemy.URL):
        return _written_out(value)
    raise InvalidInput(
        f"a database URL must be a string or a SQLAlchemy URL, not a {type(value).__name__}"
    )


def _written_out(url: Any) -> str:
    """What SQLAlchemy's own rendering escapes depends on its version, and is not what we read."""
    query = url.normalized_query
    if url.get_backend_name() == "sqlite":
        location = f"/{url.database or ''}"
    else:
        password = "" if url.password is None else f":{quote(str(url.password), safe='')}"
        user = quote(url.username or "", safe="") + password
        host = f"[{url.host}]" if ":" in (url.host or "") else quote(url.host or "", safe=",")
        port = f":{url.port}" if url.port else ""
        location = f"{user}{user and '@'}{host}{port}/{quote(url.database or '', safe='')}"
    options = urlencode({name: ",".join(values) for name, values in query.items()}, quote_via=quote)
    return f"{url.drivername}://{location}{options and '?'}{options}"


def anchored(url: str) -> str:
    """A SQLite URL with its path made absolute, so that it means the same after a `chdir`."""
    match = _RELATIVE_FILE.match(url)
    return f"{match[1]}{os.path.join(os.getcwd(), url[match.end() :])}" if match else url


def is_temporary(url: str) -> bool:
    """Whether the database ends with the runtime that opens it."""
    return bool(re.fullmatch(rf"(?is){_SQLITE}:memory:(\?.*)?", url.strip()))


@cache
def _installed() -> EntryPoints:
    return entry_points(group="queue_runtime.drivers")


def load_driver(
    url: str,
    *,
    schema: str | None = None,
    listen_url: str | None = None,
    credentials: Credentials | None = None,
) -> Driver:
    """The entry point for the URL's scheme, or else for the part of it before a "+"."""
    url = url.strip()
    if match := re.match(r"([A-Za-z][\w+.-]*)://", url):
        scheme = match[1].lower()
    elif KEYWORD_FORM.match(url):
        scheme = "postgresql"
    else:
        raise ConfigurationError(f"{redact(url)!r} is not a database URL such as {_EXAMPLES}")
    if listen_url is not None:
        listen_url = url_text(listen_url)
    for name in (scheme, scheme.partition("+")[0]):
        if name in _installed().names:
            driver: Driver = _installed()[name].load()(
                url, schema=schema, listen_url=listen_url, credentials=credentials
            )
            return driver
    raise ConfigurationError(f"no driver for the URL scheme {scheme!r}; use {_EXAMPLES}")
