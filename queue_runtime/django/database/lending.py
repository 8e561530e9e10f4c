"""Making Django use given database connections on this thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, TypeAlias

from django.db import connections

Wrappers: TypeAlias = dict[str, Any]
"""Django's connection objects by alias. Each must have had `inc_thread_sharing()`."""

_thread = threading.local()


def is_lent() -> bool:
    return getattr(_thread, "is_lent", False)


@contextlib.contextmanager
def lent(wrappers: Wrappers) -> Iterator[None]:
    """Afterwards the thread has no connections, so it leaves none open when it ends."""
    for alias, wrapper in wrappers.items():
        connections[alias] = wrapper
    _thread.is_lent = True
    try:
        yield
    finally:
        _thread.is_lent = False
        for wrapper in connections.all(initialized_only=True):
            del connections[wrapper.alias]
