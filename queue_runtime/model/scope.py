"""Whose job it is. Jobs of different tenants share neither a batch nor a unique key."""

import re
from collections.abc import Iterable, Sequence

from queue_runtime.arguments.payloads import read
from queue_runtime.model.row import Row

_TRACE_CONTEXT = re.compile(
    r"traceparent|tracestate|baggage|b3|sentry-trace|uber-trace-id|x-amzn-trace-id"
    r"|x-cloud-trace-context|(x-b3|x-datadog|ot-tracer|ot-baggage|uberctx)-.*",
    re.IGNORECASE,
)


def is_trace_context(header: str) -> bool:
    return bool(_TRACE_CONTEXT.fullmatch(header))


def headers_of(row: Row) -> dict[str, str]:
    headers: dict[str, str] = read(row.headers, dict, {})
    return headers


def chosen(row: Row, names: Iterable[str]) -> dict[str, str]:
    headers = headers_of(row)
    return {name: headers[name] for name in names if name in headers}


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
