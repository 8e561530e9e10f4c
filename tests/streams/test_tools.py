"""A stream on the command line and on the job's page."""

import json
from decimal import Decimal

import pytest

from queue_runtime import Context
from tests.cli.conftest import cli  # noqa: F401
from tests.dashboard.conftest import client, connect  # noqa: F401


@pytest.fixture
async def handle(t):
    @t.runtime.task(context=True)
    async def talk(ctx: Context):
        for value in ("Hel", "lo <b>\x1b[2J", {"price": Decimal("1.50")}, "two\nlines"):
            await ctx.emit(value)
        await ctx.emit("apart", stream="<i>log")

    handle = await talk.enqueue()
    await t.drain()
    return handle


async def test_the_command_joins_text_and_keeps_it_harmless(cli, handle):  # noqa: F811
    printed = await cli("jobs", "stream", handle.id)
    assert printed == 'Hello <b>\\x1b[2J\n{"price": "1.50"}\ntwo\nlines\n'
    assert await cli("jobs", "stream", handle.id, "--name", "<i>log") == "apart\n"
    rest = await cli("jobs", "stream", handle.id, "--json", "--after", f"{handle.id}-3")
    last = {"value": "two\nlines", "cursor": f"{handle.id}-4", "step": None, "reset": False}
    assert json.loads(rest) == last
    assert "does not exist" in await cli.error("jobs", "stream", 404)


async def test_the_page_shows_each_stream_as_text_in_its_live_part(client, handle):  # noqa: F811
    story = (await client.get(f"/jobs/{handle.id}")).text.partition('id="story"')[2]
    assert "Hello &lt;b&gt;" in story
    assert "Stream &lt;i&gt;log" in story
    assert "1.50" in story
    shown = (await client.get(f"/api/jobs/{handle.id}")).json()
    assert [item["value"] for item in shown["streams"]["<i>log"]] == ["apart"]
