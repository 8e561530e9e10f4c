"""The harness for Django's `TestCase` and for pytest-django."""

from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from datetime import datetime
from typing import Any

from asgiref.sync import sync_to_async

from queue_runtime import testing
from queue_runtime.django.project import runtime, sharing

__all__ = ["harness"]


class harness:
    """The real engine inside the test's own transaction, with its clock stopped at `now`.

    Enter it with `with`, and its methods block. With `async with`, they are awaited.
    """

    def __init__(self, *, now: datetime | None = None, deps: object = None) -> None:
        self._options: dict[str, Any] = {"now": now, "deps": deps}

    def __enter__(self) -> testing.SyncHarness:
        self._block = self._blocking()
        return self._block.__enter__()

    def __exit__(self, *exc_info: Any) -> bool | None:
        return self._block.__exit__(*exc_info)

    async def __aenter__(self) -> testing.Harness:
        self._async_block = self._awaited()
        return await self._async_block.__aenter__()

    async def __aexit__(self, *exc_info: Any) -> bool | None:
        return await self._async_block.__aexit__(*exc_info)

    @contextmanager
    def _blocking(self) -> Iterator[testing.SyncHarness]:
        with sharing() as url, testing.harness_sync(runtime, url, **self._options) as test:
            yield test

    @asynccontextmanager
    async def _awaited(self) -> AsyncIterator[testing.Harness]:
        on_tests_thread = ExitStack()
        try:
            url = await sync_to_async(on_tests_thread.enter_context)(sharing())
            async with testing.harness(runtime, url, **self._options) as test:
                yield test
        finally:
            await sync_to_async(on_tests_thread.close)()
