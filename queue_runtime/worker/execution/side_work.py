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
        """The work's result. If the caller is cancelled, the work goes on."""
        await self.keep(work)
        return work.result()

    def keep(self, work: asyncio.Future[Any]) -> asyncio.Future[None]:
        """Gives a future that is done when the work is, which costs less than a shield."""
        ended: asyncio.Future[None] = work.get_loop().create_future()

        def end(work: asyncio.Future[Any]) -> None:
            self.held.discard(work)
            if not work.cancelled():
                work.exception()  # or asyncio would log one that nobody is left to hear of
            if not ended.done():
                ended.set_result(None)

        self.held.add(work)
        work.add_done_callback(end)
        return ended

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
