"""Turns a worker that runs as one coroutine into a context manager."""

import asyncio
from contextlib import asynccontextmanager


@asynccontextmanager
async def background(coroutine):
    async with asyncio.TaskGroup() as group:
        task = group.create_task(coroutine)
        yield
        task.cancel()
