import contextlib
from dataclasses import dataclass

import httpx
import pytest
from fastapi import FastAPI

from queue_runtime import ConcurrencyLimit, Context, RateLimit
from queue_runtime.dashboard import create_app


@pytest.fixture
async def connect():
    """Gives a client of a dashboard that is mounted in FastAPI. It posts as a browser does."""
    async with contextlib.AsyncExitStack() as stack:

        async def connect(runtime, prefix="/admin/queue", site="http://test", **options):
            host = FastAPI()
            host.mount(prefix, create_app(runtime, **options))
            client = httpx.AsyncClient(
                transport=httpx.ASGITransport(host),
                base_url=site + prefix,
                headers={"Sec-Fetch-Site": "same-origin"},
                follow_redirects=True,
            )
            return await stack.enter_async_context(client)

        yield connect


@pytest.fixture
async def client(t, connect):
    return await connect(t.runtime, allow_anyone=True)


@pytest.fixture
def send(t):
    """A task that fails, for good, unless its address has an @."""

    @t.runtime.task(queue="mail", max_attempts=1)
    async def send(to: str) -> str:
        if "@" not in to:
            raise ValueError(f"bad address {to}")
        return f"sent to {to}"

    return send


@pytest.fixture
def export(t):
    limits = [ConcurrencyLimit("exports", 2, by="tenant"), RateLimit("api", 1, per=60, burst=1)]

    @t.runtime.task(limits=limits)
    async def export(tenant: str) -> None:
        pass

    return export


@dataclass
class Decision:
    approved: bool
    note: str = ""


@pytest.fixture
def expense(t):
    """Two waits for one signal."""

    @t.runtime.task(context=True)
    async def expense(ctx: Context) -> list[str]:
        manager = await ctx.wait("manager", Decision, signal="approval")
        finance = await ctx.wait("finance", Decision, signal="approval", timeout=3600)
        return [manager.note, finance.note]

    return expense
