"""From asyncpg's failures to the library's errors."""

import asyncio

import asyncpg

from queue_runtime.driver.protocol import DatabaseFull
from queue_runtime.errors import ConfigurationError, Contended, DatabaseError, DatabaseUnavailable

FAILURES = (
    asyncpg.PostgresError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncio.IncompleteReadError,
    OSError,
    OverflowError,
)

_CONTENDED = ("40", "55P03", "23505")  # deadlock or serialization, lock timeout, unique key
_UNAVAILABLE = ("08", "25", "53", "57", "58")  # connection, read-only, resources, shutdown, I/O


class Misconfigured(ConfigurationError, DatabaseError):
    """No connection can be made until a setting changes, here or on the server."""


def class_of(error: Exception) -> type[DatabaseError]:
    state = getattr(error, "sqlstate", None) or "08"
    if state.startswith(_CONTENDED):
        return Contended
    # An internal error that ends the session is an outage too: a full disk can be one.
    died = state == "XX000" and getattr(error, "severity_en", None) in ("FATAL", "PANIC")
    return DatabaseUnavailable if died or state.startswith(_UNAVAILABLE) else DatabaseError


def class_on_connecting(error: Exception) -> type[DatabaseError]:
    # PgBouncer gives all of its errors one code, so only the words tell.
    if isinstance(error, asyncpg.TooManyConnectionsError) or "no more connections" in str(error):
        return DatabaseFull
    if isinstance(error, ValueError) or class_of(error) is DatabaseError:
        return Misconfigured
    return DatabaseUnavailable


def cause_of(error: Exception) -> str:
    return str(error).partition("\n")[0] or "no answer in time"
