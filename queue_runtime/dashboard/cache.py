"""Keeps open dashboards from loading a large database."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

T = TypeVar("T")

COSTLY = 0.05
"""Seconds. An answer that came sooner is not kept."""
REST = 20
LONGEST = 30
MAX_ENTRIES = 100


@dataclass
class _Entry:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    value: Any = None
    expires: float = 0


class Cache:
    """A costly answer is shared for `REST` times as long as it took, up to `LONGEST` seconds."""

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    async def get(self, key: str, read: Callable[[], Awaitable[T]]) -> T:
        if len(self._entries) > MAX_ENTRIES:
            self.clear()
        entry = self._entries.setdefault(key, _Entry())
        async with entry.lock:
            if (started := time.monotonic()) >= entry.expires:
                entry.value = await read()
                if (cost := time.monotonic() - started) >= COSTLY:
                    entry.expires = started + cost + min(cost * REST, LONGEST)
            return cast(T, entry.value)

    def clear(self) -> None:
        self._entries = {}
