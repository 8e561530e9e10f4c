"""A form that is sent twice, as by a double click, acts once."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

REMEMBERED = 10
"""Seconds. After that, the same form sent again is meant."""


class Once(Generic[T]):
    def __init__(self) -> None:
        self._latest: dict[str, tuple[Hashable, float, asyncio.Future[T]]] = {}

    async def run(self, page: str | None, form: Hashable, act: Callable[[], Awaitable[T]]) -> T:
        """`page` is new each time a page is drawn. A repeat gets the same answer."""
        if page is None:
            return await act()
        now = time.monotonic()
        self._latest = {key: sent for key, sent in self._latest.items() if sent[1] > now}
        if page not in self._latest or self._latest[page][0] != form:
            self._latest[page] = (form, now + REMEMBERED, asyncio.ensure_future(act()))
        # A browser drops its first request when it sends the second.
        return await asyncio.shield(self._latest[page][2])
