"""A task whose jobs run for as long as a test wants."""

import asyncio

from queue_runtime import current_job
from tests.support.waiting import eventually


class Blocker:
    """Its jobs wait for `release`. `started`, `cancelled` and `cleaned_up` have their ids."""

    def __init__(self, runtime, **options):
        self.started, self.cancelled, self.cleaned_up = [], [], []
        self._released = asyncio.Event()
        self.release = self._released.set
        self.task = runtime.task(self._block, **{"name": "block", **options})

    async def _block(self) -> str:
        id = current_job().id
        self.started.append(id)
        try:
            await self._released.wait()
        except asyncio.CancelledError:
            self.cancelled.append(id)
            raise
        finally:
            await asyncio.sleep(0)
            self.cleaned_up.append(id)
        return "released"

    async def start(self, **options):
        """Enqueue a job, and give its handle once it is running."""
        handle = await self.task.using(**options).enqueue()
        await eventually(lambda: handle.id in self.started)
        return handle
