"""The dashboard under uvicorn, for a real browser."""

import asyncio
import contextlib
import socket

import uvicorn

from tests.support.waiting import eventually


@contextlib.asynccontextmanager
async def serving(app, **options):
    server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1, **options)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            await eventually(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running
