"""Where a URL leads, with its options translated for asyncpg."""

import ipaddress
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import urlencode

from queue_runtime.driver import redact
from queue_runtime.errors import ConfigurationError

from . import conninfo, tls

DEFAULT_PORT = 5432

# These tune libpq or another client, and weaken nothing by their absence.
_IGNORED = re.compile(
    r"keepalives\w*|tcp_user_timeout|fallback_application_name|client_encoding|sslcompression"
    r"|sslsni|sslkeylogfile|gssdelegation|m(in|ax)_protocol_version|load_balance_hosts"
    r"|connection_limit|pool_timeout|\w*statement_cache_size|supa"
)


class Host(NamedTuple):
    """None leaves a part to the environment. With an `ip`, the name is not looked up."""

    name: str | None
    port: int | None
    ip: str | None = None

    @property
    def is_socket(self) -> bool:
        return self.name is not None and self.name.startswith("/")


@dataclass(frozen=True)
class Address:
    options: dict[str, str] = field(repr=False)
    shown: str
    connect_timeout: float
    hosts: tuple[Host, ...]
    pooled: bool
    schema: str | None
    role: str | None
    keywords: dict[str, str] = field(repr=False)
    """All of it as libpq would have it."""

    @classmethod
    def parse(cls, url: str) -> "Address":
        return cls._of(conninfo.read(url), redact(url))

    def replacing(self, keywords: Mapping[str, str]) -> "Address":
        return self._of({**self.keywords, **keywords}, self.shown)

    @classmethod
    def _of(cls, keywords: dict[str, str], shown: str) -> "Address":
        try:
            complete = conninfo.with_defaults(keywords)
            options = {k: v for k, v in complete.items() if not _IGNORED.fullmatch(k)}
            hosts = _hosts(*(options.pop(name, "") for name in ("host", "port", "hostaddr")))
            connect_timeout = _seconds(options.pop("connect_timeout", "0"))
            tls.translate(options)
        except ConfigurationError as error:
            raise ConfigurationError(f"{shown}: {error}") from None
        pooled = options.pop("pgbouncer", "").lower() in ("true", "1")
        schema, role = options.pop("schema", None), options.pop("role", None)
        if len(hosts) > 1:
            options.setdefault("target_session_attrs", "read-write")
        options.setdefault("application_name", "queue-runtime")
        return cls(options, shown, connect_timeout, hosts, pooled, schema, role, keywords)

    def dsn_for(self, host: Host) -> str:
        """Everything but the host itself. As in libpq, a Unix socket has no TLS."""
        options = {**self.options, "sslmode": "disable"} if host.is_socket else self.options
        return f"postgresql://?{urlencode(options)}"


def _hosts(host: str, port: str, hostaddr: str) -> tuple[Host, ...]:
    """Each of the three is a list with commas. One port serves all hosts."""
    count = (hostaddr or host).count(",") + 1
    names = host.split(",") if host else [""] * count
    ips = hostaddr.split(",") if hostaddr else [""] * count
    ports = port.split(",") if "," in port else [port] * count
    if not len(names) == len(ips) == len(ports):
        raise ConfigurationError("host, hostaddr and port must list the same number of servers")
    default_port = DEFAULT_PORT if port.strip(",") else None
    return tuple(
        _host(name, _port(number) if number else default_port, ip)
        for name, number, ip in zip(names, ports, ips, strict=True)
    )


def _host(name: str, port: int | None, ip: str) -> Host:
    if not ip:
        return Host(name or None, port)
    try:
        ipaddress.ip_address(ip)
    except ValueError:
        raise ConfigurationError("hostaddr must be an IP address; give a name as host") from None
    return Host(name, port, ip) if name and not name.startswith("/") else Host(ip, port)


def _port(text: str) -> int:
    if not re.fullmatch(r"\s*[0-9]{1,5}\s*", text) or not 0 < int(text) < 2**16:
        raise ConfigurationError("a port must be a number from 1 to 65535")
    return int(text)


def _seconds(text: str) -> float:
    """libpq takes zero or less as no limit, but a worker must not wait for ever."""
    try:
        seconds = float(text)
    except ValueError:
        raise ConfigurationError("connect_timeout must be seconds") from None
    return seconds if 0 < seconds < math.inf else 5.0
