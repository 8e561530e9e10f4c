"""Calling the `on_error` hooks, which can delay an outcome but never prevent it."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from queue_runtime.client.log import logger
from queue_runtime.model.job import job_of
from queue_runtime.model.row import Row

PATIENCE = 1.0
"""An outcome waits this long for the hooks. After that they go on beside it."""
TIMEOUT = 30.0
"""A call of a hook is cancelled after this long."""


class ErrorHooks:
    def __init__(self, hooks: Sequence[Callable[..., Any]]) -> None:
        self.under_way: set[asyncio.Task[None]] = set()
        self._hooks = hooks
        self._closed = False

    async def report(self, errors: Sequence[tuple[Row, BaseException]]) -> None:
        if not (errors and self._hooks):
            return
        task = asyncio.create_task(self._call_all(errors))
        self.under_way.add(task)
        task.add_done_callback(self.under_way.discard)
        with contextlib.suppress(asyncio.CancelledError):  # a handler can cancel its own task
            await asyncio.wait([task], timeout=PATIENCE)

    def close(self) -> None:
        self._closed = True
        for task in self.under_way:
            task.cancel()

    async def _call_all(self, errors: Sequence[tuple[Row, BaseException]]) -> None:
        for row, error in errors:
            for hook in list(self._hooks):
                if not self._closed:
                    await self._call(hook, row, error)

    async def _call(self, hook: Callable[..., Any], row: Row, error: BaseException) -> None:
        try:
            if inspect.isawaitable(reporting := hook(job_of(row), error)):
                async with asyncio.timeout(TIMEOUT):
                    await reporting
        except (KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException:
            logger.exception("%r failed, or did not end in time, for job %d", hook, row.id)
