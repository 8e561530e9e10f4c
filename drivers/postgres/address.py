"""Postgres URLs as providers and other libraries write them, translated for asyncpg."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from ssl import get_default_verify_paths
from urllib.parse import parse_qsl, quote, urlencode

from queue_runtime.driver import redact
from queue_runtime.errors import ConfigurationError

# These tune libpq or another client, and weaken nothing by their absence.
_IGNORED = re.compile(
    r"keepalives\w*|tcp_user_timeout|fallback_application_name|client_encoding|sslcompression"
    r"|sslsni|load_balance_hosts|connection_limit|pool_timeout|\w*statement_cache_size|supa"
)
_HOST = re.compile(r"(\[[^]]*\]|[^:]*)(:\d{0,5})?")
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}


@dataclass(frozen=True)
class Address:
    dsn: str = field(repr=False)
    shown: str
    connect_timeout: float
    hosts: tuple[str, ...]
    pooled: bool
    schema: str | None

    @classmethod
    def parse(cls, url: str) -> "Address":
        shown = redact(url)
        credentials, authority, rest = _split(url.strip().partition("://")[2])
        path, _, query = rest.partition("?")
        if not all(map(_HOST.fullmatch, authority.split(","))):
            raise ConfigurationError(f"{shown} has no valid host and port")
        options = {k: v for k, v in parse_qsl(query) if not _IGNORED.fullmatch(k)}
        if ssl := options.pop("ssl", None):
            options.setdefault("sslmode", _SSL_MODES.get(ssl.lower(), ssl))
        _translate_security(options)
        try:
            connect_timeout = float(options.pop("connect_timeout", 0)) or 5.0
        except ValueError:
            raise ConfigurationError(f"{shown}: connect_timeout must be seconds") from None
        pooled = options.pop("pgbouncer", "").lower() in ("true", "1")
        schema = options.pop("schema", None)
        hosts = tuple(authority.split(","))
        if len(hosts) > 1:
            options.setdefault("target_session_attrs", "read-write")
        options.setdefault("application_name", "queue-runtime")
        dsn = f"postgresql://{credentials}{authority}{path}?{urlencode(options)}"
        return cls(dsn, shown, connect_timeout, hosts, pooled, schema)

    def dsn_of(self, host: str) -> str:
        """The DSN with only one of its hosts."""
        start = len("postgresql://")
        credentials, _, rest = _split(self.dsn[start:])
        return f"{self.dsn[:start]}{credentials}{host}{rest}"


def _split(text: str) -> tuple[str, str, str]:
    """The credentials with their "@", the hosts, and the rest.

    A password may hold "@", "/", "#" or "?" unescaped: a URL parser would take it for the host,
    and show it in an error.
    """
    before_options = re.split(r"\?\w+=", text, maxsplit=1)[0]
    end = before_options.rfind("@") + 1
    user, colon, password = text[: max(end - 1, 0)].partition(":")
    credentials = f"{quote(user, safe='%')}{colon}{quote(password, safe='%')}@" if end else ""
    authority = re.split(r"[/?]", text[end:], maxsplit=1)[0]
    return credentials, authority, text[end + len(authority) :]


def _translate_security(options: dict[str, str]) -> None:
    """A setting that asyncpg lacks is met by a stronger one or refused, never dropped."""
    if options.get("sslrootcert") == "system":
        options.setdefault("sslmode", "verify-full")
    if options.pop("channel_binding", None) == "require":
        # Checking the server's certificate and name stops the same man in the middle.
        options["sslmode"] = "verify-full"
    if options.get("sslmode") == "verify-full" and options.get("sslrootcert", "system") == "system":
        options.pop("sslrootcert", None)
        if certificates := _trusted_certificates():
            options["sslrootcert"] = certificates
    if options.pop("gssencmode", None) == "require" or options.keys() & {
        "require_auth",
        "sslaccept",
    }:
        raise ConfigurationError(
            "asyncpg cannot enforce gssencmode=require, require_auth or sslaccept;"
            " remove it from the URL, and use sslmode=verify-full"
        )


def _trusted_certificates() -> str | None:
    """The system's certificates, unless the user has chosen some in libpq's ways."""
    if "PGSSLROOTCERT" in os.environ or Path("~/.postgresql/root.crt").expanduser().exists():
        return None
    return get_default_verify_paths().cafile
