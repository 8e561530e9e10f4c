"""A URL's security settings, and the failures that they can cause."""

import os
import ssl
from collections.abc import Mapping
from pathlib import Path

from queue_runtime.errors import ConfigurationError

_CHOICES = {
    "sslmode": ("disable", "allow", "prefer", "require", "verify-ca", "verify-full"),
    "sslcertmode": ("disable", "allow", "require"),
    "channel_binding": ("disable", "prefer", "require"),
    "gssencmode": ("disable", "prefer", "require"),
}
_SSL_MODES = {"true": "require", "1": "require", "false": "disable", "0": "disable"}
_UNENFORCEABLE = ("require_auth", "requirepeer", "sslaccept", "sslcrldir")
_FILES = ("sslrootcert", "sslcrl", "sslcert", "sslkey")
_FILE_ERRORS = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_CUT_SHORT = (ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError)


def translate(options: dict[str, str]) -> None:
    """A setting that asyncpg lacks is met by a stronger one or refused, never dropped."""
    if mode := options.pop("ssl", None):
        options.setdefault("sslmode", _SSL_MODES.get(mode.lower(), mode))
    if options.pop("requiressl", None) == "1":
        options.setdefault("sslmode", "require")
    if "sslmode" in options:
        options["sslmode"] = options["sslmode"].replace("_", "-")  # asyncpg allows either
    for name, choices in _CHOICES.items():
        if options.get(name, choices[0]) not in choices:
            raise ConfigurationError(f"{name} must be one of {', '.join(choices)}")
    _refuse_unenforceable(options)
    options.pop("gssencmode", None)
    if options.pop("sslcertmode", None) == "disable":
        _send_no_certificate(options)
    if options.get("sslrootcert") == "system":
        options.setdefault("sslmode", "verify-full")
    if options.pop("channel_binding", None) == "require":
        # Checking the server's certificate and name stops the same man in the middle.
        options["sslmode"] = "verify-full"
    if options.get("sslmode") == "verify-full" and options.get("sslrootcert", "system") == "system":
        options.pop("sslrootcert", None)
        if certificates := _trusted_certificates():
            options["sslrootcert"] = certificates


def _refuse_unenforceable(options: Mapping[str, str]) -> None:
    refused = [name for name in _UNENFORCEABLE if name in options]
    refused += [
        f"{n}=require" for n in ("gssencmode", "sslcertmode") if options.get(n) == "require"
    ]
    if refused:
        raise ConfigurationError(
            f"asyncpg cannot enforce {refused[0]}; remove it, and use sslmode=verify-full"
        )


def _send_no_certificate(options: dict[str, str]) -> None:
    if _is_chosen("PGSSLCERT", "postgresql.crt"):
        raise ConfigurationError(
            "asyncpg cannot enforce sslcertmode=disable while PGSSLCERT or"
            " ~/.postgresql/postgresql.crt offers a certificate"
        )
    options.pop("sslcert", None)


def _trusted_certificates() -> str | None:
    if _is_chosen("PGSSLROOTCERT", "root.crt"):
        return None
    return ssl.get_default_verify_paths().cafile


def _is_chosen(variable: str, file: str) -> bool:
    """Whether the user has chosen a certificate in one of libpq's ways outside the URL."""
    return variable in os.environ or Path("~/.postgresql", file).expanduser().exists()


def fault_in(error: BaseException, options: Mapping[str, str]) -> str | None:
    """What is set up wrongly, if that is why a TCP connection failed.

    A handshake that is cut short is not a fault, since a server that is stopping does that too.
    """
    files = {name: options.get(name) or os.environ.get(f"PG{name.upper()}") for name in _FILES}
    if isinstance(error, _FILE_ERRORS):
        for name, file in files.items():
            if file and not (os.path.isfile(file) and os.access(file, os.R_OK)):
                return f"the {name} file {file!r} cannot be read: {error.strerror}"
    if isinstance(error, ssl.SSLCertVerificationError):
        return (
            f"its certificate was not accepted: {error.verify_message}; check host and sslrootcert"
        )
    if isinstance(error, ssl.SSLError) and not isinstance(error, _CUT_SHORT):
        named = [name for name, file in files.items() if file]
        return f"TLS could not be set up: {error}; check {', '.join([*named, 'sslmode'])}"
    if isinstance(error, ConnectionError) and "rejected SSL upgrade" in str(error):
        return "it does not offer TLS, which sslmode demands"
    return None
