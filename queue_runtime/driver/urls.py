"""From a URL to its driver."""

import re
from functools import cache
from importlib.metadata import EntryPoints, entry_points

from queue_runtime.driver.protocol import Driver
from queue_runtime.errors import ConfigurationError

_EXAMPLES = "sqlite:///jobs.db or postgresql://user@host/db"
_PASSWORDS = (
    re.compile(r"(?is)password\s*=\s*(.*?)(?=&\w+=|$)"),
    re.compile(r"(?s)^(?:[^/@]*://)?[^:/]*:(?!//)(.*)@"),
)


def redact(url: str) -> str:
    """The URL without its passwords, even one whose special characters are not escaped."""
    shown, end = "", 0
    for start, stop in sorted(m.span(1) for pattern in _PASSWORDS for m in pattern.finditer(url)):
        if start > end:  # the two kinds can overlap
            shown += f"{url[end:start]}***"
        end = max(end, stop)
    return shown + url[end:]


@cache
def _installed() -> EntryPoints:
    return entry_points(group="queue_runtime.drivers")


def load_driver(url: str, *, schema: str | None = None, listen_url: str | None = None) -> Driver:
    """The entry point for the URL's scheme, or else for the part of it before a "+"."""
    url = url.strip()
    match = re.match(r"([A-Za-z][\w+.-]*)://", url)
    if not match:
        raise ConfigurationError(f"{redact(url)!r} is not a database URL such as {_EXAMPLES}")
    scheme = match[1].lower()
    for name in (scheme, scheme.partition("+")[0]):
        if name in _installed().names:
            driver: Driver = _installed()[name].load()(url, schema=schema, listen_url=listen_url)
            return driver
    raise ConfigurationError(f"no driver for the URL scheme {scheme!r}; use {_EXAMPLES}")
