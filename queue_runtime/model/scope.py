"""Whose job it is. Jobs of different tenants share no batch, unique key or group."""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from queue_runtime.arguments import keys
from queue_runtime.arguments.payloads import read
from queue_runtime.model.row import Row
from queue_runtime.values import refuse

_TRACE_CONTEXT = re.compile(
    r"traceparent|tracestate|baggage|b3|sentry-trace|uber-trace-id|x-amzn-trace-id"
    r"|x-cloud-trace-context|(x-b3|x-datadog|ot-tracer|ot-baggage|uberctx)-.*",
    re.IGNORECASE,
)
TENANT_MARK = "\nin:"
"""In the key of a tenant's group, it follows the name and is followed by the tenant's digest."""
_TENANT = re.compile(rf"{TENANT_MARK}[0-9a-f]{{32}}\Z")


def is_trace_context(header: str) -> bool:
    return bool(_TRACE_CONTEXT.fullmatch(header))


def check_scope(scope: object, what: str) -> None:
    is_listed = isinstance(scope, tuple | list) and all(isinstance(name, str) for name in scope)
    if not (scope is None or is_listed):
        raise refuse(what, 'a tuple of headers, as ("tenant",)', scope)


def headers_of(row: Row) -> dict[str, str]:
    headers: dict[str, str] = read(row.headers, dict, {})
    return headers


def chosen(row: Row, names: Iterable[str]) -> dict[str, str]:
    headers = headers_of(row)
    return {name: headers[name] for name in names if name in headers}


def tenant_of(row: Row, names: Iterable[str]) -> str | None:
    """A digest of the headers that say whose job it is, if it has any. It is stored format."""
    owner = chosen(row, names)
    return keys.digest(keys.canonical(owner))[:32] if owner else None


def in_tenants_group(row: Row, names: Iterable[str]) -> Row:
    """For a job whose `group_key` is still the name that its call gave."""
    if row.group_key and (tenant := tenant_of(row, names)):
        return replace(row, group_key=f"{row.group_key}{TENANT_MARK}{tenant}")
    return row


def group_name(row: Row) -> str | None:
    return row.group_key and _TENANT.sub("", row.group_key)


def may_share_a_group(one: Row, other: Row) -> bool:
    """Names decide, since either job may have yet to move to its tenant's group."""
    return bool(one.group_key) and (one.queue, group_name(one)) == (other.queue, group_name(other))


def may_share_a_tenant(one: Row, other: Row) -> bool:
    """For code that does not know the scope: whether they have a header in common."""
    common = headers_of(one).items() & headers_of(other).items()
    return not all(is_trace_context(name) for name, _ in common)


def differing(one: Row, other: Row, ignored: Iterable[str]) -> list[str]:
    """The names of the headers in which two jobs differ. Trace context never counts."""
    names = {name for name, _ in headers_of(one).items() ^ headers_of(other).items()}
    return sorted(name for name in names.difference(ignored) if not is_trace_context(name))


class Scope:
    """What a runtime's middleware says in its `scope`. None stands for one that says nothing."""

    def __init__(self, declared: Sequence[tuple[str, ...] | None] = ()) -> None:
        self._declared = declared

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(sorted({name for names in self._declared for name in names or ()}))

    def owner(self, row: Row) -> object:
        """Equal for jobs that may share a batch. Unless all is declared, any header counts."""
        if not (row.headers and self._declared):
            return frozenset()
        if None in self._declared:
            return frozenset(h for h in headers_of(row).items() if not is_trace_context(h[0]))
        return frozenset(chosen(row, self.names).items())
