"""What a handler has under way outside its own task. Its attempt lasts until that is done."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class SideWork:
    def __init__(self) -> None:
        self.held: set[asyncio.Future[Any]] = set()
        """What cancelling cannot or must not end: threads, and the storing of a step."""
        self._steps: dict[asyncio.Future[None], asyncio.Task[Any]] = {}

    @property
    def under_way(self) -> set[asyncio.Future[Any]]:
        return self.held.union(self._steps)

    async def hold(self, work: asyncio.Future[Any]) -> Any:
        self.held.add(work)
        work.add_done_callback(self.held.discard)
        return await asyncio.shield(work)

    @contextmanager
    def step_in(self, task: asyncio.Task[Any]) -> Iterator[None]:
        ended: asyncio.Future[None] = task.get_loop().create_future()
        self._steps[ended] = task
        try:
            yield
        finally:
            del self._steps[ended]
            ended.set_result(None)

    def cancel_steps(self) -> None:
        for task in self._steps.values():
            if not task.cancelling():
                task.cancel()
