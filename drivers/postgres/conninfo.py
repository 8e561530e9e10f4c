"""Reading a URL, or libpq's `host=h dbname=d`, into libpq's keywords, with their defaults."""

import os
import re
from pathlib import Path
from urllib.parse import unquote

from queue_runtime.driver import redact
from queue_runtime.driver.urls import KEYWORD_FORM
from queue_runtime.errors import ConfigurationError

_KEYWORD = re.compile(
    r"host(addr)?|port|dbname|user|pass(word|file)|service|options|(fallback_)?application_name"
    r"|connect_timeout|client_encoding|keepalives\w*|tcp_user_timeout|ssl\w*|require\w+|gss\w+"
    r"|krbsrvname|channel_binding|target_session_attrs|load_balance_hosts|m(in|ax)_protocol_version"
    r"|servicefile|schema|role|pgbouncer"
)
_PAIR = re.compile(r"(?s)(\w+)\s*=\s*(?:'((?:\\.|[^'\\])*)'|(?!')((?:\\.|[^\s\\])*))\s*", re.ASCII)
_HOST = re.compile(r"(?:\[([^]]+)\]|([^:[]*))(?::(\d*))?")
# libpq reads "+" as itself, while SQLAlchemy and `urlencode` write it for a space. These are
# names and secrets, in which a plus is the likelier of the two.
_KEEPS_PLUS = re.compile(r"host|dbname|user|pass(word|file)|service|application_name|ssl\w+")

_VARIABLES = {
    "application_name": "PGAPPNAME",
    "channel_binding": "PGCHANNELBINDING",
    "connect_timeout": "PGCONNECT_TIMEOUT",
    "gssencmode": "PGGSSENCMODE",
    "hostaddr": "PGHOSTADDR",
    "options": "PGOPTIONS",
    "require_auth": "PGREQUIREAUTH",
    "requirepeer": "PGREQUIREPEER",
    "requiressl": "PGREQUIRESSL",
    "sslcertmode": "PGSSLCERTMODE",
    "sslcrldir": "PGSSLCRLDIR",
}
"""libpq reads these too, but asyncpg does not."""
_SYSTEM_FOLDERS = ("/etc/postgresql-common", "/etc/sysconfig/pgsql")


def read(text: str) -> dict[str, str]:
    """As in libpq, the last value of a keyword counts. An empty one asks for the default.

    An empty `schema`, which is ours, is kept to be refused: it would select the shared queue.
    """
    text = text.strip()
    keywords = _read_pairs(text) if KEYWORD_FORM.match(text) else _read_url(text)
    return {name: value for name, value in keywords.items() if value or name == "schema"}


def with_defaults(keywords: dict[str, str]) -> dict[str, str]:
    """As in libpq, the service's entry fills in what is left out, and then the environment.

    asyncpg would drop the settings that it does not know, and ignore a service that is missing.
    """
    given = dict(keywords)
    service = given.pop("service", None) or os.environ.get("PGSERVICE")
    file = given.pop("servicefile", None) or os.environ.get("PGSERVICEFILE")
    found = {name: value for name, key in _VARIABLES.items() if (value := os.environ.get(key))}
    if "PGSSLMODE" in os.environ:
        found.pop("requiressl", None)
    found |= _read_service(service, file) if service else {}
    if "ssl" in given or "requiressl" in given:  # other spellings of sslmode
        found.pop("sslmode", None)
    return found | given


def _read_service(service: str, own_file: str | None) -> dict[str, str]:
    """No error quotes a line, which may hold a password."""
    files = [own_file or os.path.expanduser("~/.pg_service.conf")]
    folders = [named] if (named := os.environ.get("PGSYSCONFDIR")) else _SYSTEM_FOLDERS
    files += [f"{folder}/pg_service.conf" for folder in folders]
    for file in files:
        try:
            lines = [line.strip() for line in Path(file).read_text("utf-8").split("\n")]
        except (OSError, UnicodeError) as error:
            if file != own_file and isinstance(error, FileNotFoundError):
                continue
            cause = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
            raise ConfigurationError(f"the service file {file} cannot be read: {cause}") from None
        starts = [n for n, line in enumerate(lines, 1) if line.startswith(f"[{service}]")]
        if not starts:
            continue
        keywords: dict[str, str] = {}
        for number, line in enumerate(lines[starts[0] :], starts[0] + 1):
            if line.startswith("["):
                break
            if line and not line.startswith("#"):
                name, equals, value = (part.strip() for part in line.partition("="))
                if not (equals and _KEYWORD.fullmatch(name)) or name.startswith("service"):
                    raise ConfigurationError(f"line {number} of {file} is no known keyword=value")
                keywords.setdefault(name, value)
        return {name: value for name, value in keywords.items() if value}
    raise ConfigurationError(f"the service {service!r} is not defined in {' or '.join(files)}")


def _read_pairs(text: str) -> dict[str, str]:
    keywords, position = {}, 0
    while position < len(text):
        pair = _PAIR.match(text, position)
        if not pair or not _KEYWORD.fullmatch(pair[1]):
            # The words themselves are not named, since they may be the rest of a password.
            raise ConfigurationError(
                f"{redact(text)!r} has no known keyword=value at character {position + 1};"
                " put a value that has spaces in single quotes"
            )
        keywords[pair[1]] = re.sub(r"(?s)\\(.)", r"\1", pair[2] or pair[3] or "")
        position = pair.end()
    return keywords


def _read_url(url: str) -> dict[str, str]:
    scheme, _, text = url.partition("://")
    # A password may hold "@", "/", "#" or "?" unescaped: a URL parser would take it for the host,
    # and show it in an error.
    end = re.split(r"\?\w+=", text, maxsplit=1)[0].rfind("@") + 1
    user, _, password = text[: max(end - 1, 0)].partition(":")
    location, _, query = text[end:].partition("?")
    authority, _, dbname = location.partition("/")
    hosts, ports = _split_hosts(authority, url)
    parts = {"user": user, "password": password, "host": hosts, "port": ports, "dbname": dbname}
    keywords = {name: unquote(value) for name, value in parts.items()}
    keywords |= _read_query(query, for_sqlalchemy="+" in scheme)
    if re.search(r"(^|,)(\[.*\](:\d+)?|[^:/,]+:\d+)(,|$)", keywords["host"]):
        # SQLAlchemy and asyncpg allow `?host=name:port`.
        keywords["host"], keywords["port"] = _split_hosts(keywords["host"], url)
    return keywords


def _split_hosts(authority: str, url: str) -> tuple[str, str]:
    """From "a:1,b:2" to "a,b" and "1,2"."""
    hosts, ports = [], []
    for entry in authority.split(","):
        if not (match := _HOST.fullmatch(entry)):
            raise ConfigurationError(f"{redact(url)} has no valid host and port")
        hosts.append(match[1] or match[2])
        ports.append(match[3] or "")
    return ",".join(hosts), ",".join(ports)


def _read_query(query: str, *, for_sqlalchemy: bool) -> dict[str, str]:
    keywords: dict[str, str] = {}
    for pair in query.split("&"):
        name, equals, value = pair.partition("=")
        if not equals:
            continue
        name = "dbname" if name == "database" else unquote(name)
        if for_sqlalchemy or not _KEEPS_PLUS.fullmatch(name):
            value = value.replace("+", " ")
        if for_sqlalchemy and name == "host" and name in keywords:
            keywords[name] += f",{unquote(value)}"
        else:
            keywords[name] = unquote(value)
    return keywords
