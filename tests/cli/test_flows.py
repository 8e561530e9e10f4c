import json

import pytest

from queue_runtime import Context, Continue, Request, Unique
from queue_runtime.testing import harness


@pytest.fixture
async def t(db):
    async with harness(db.runtime(), db.url) as t:
        yield t


@pytest.fixture
def ran():
    return []


@pytest.fixture
def flow(t, ran):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> int:
        await ctx.step("first", ran.append, "first")
        await ctx.step("second", ran.append, "second")
        return await ctx.wait("review", int, timeout=3600)

    return flow


async def test_a_value_is_json_or_else_text(cli, t, flow):
    handle = await flow.enqueue()
    typed = {'{"ok": true}': {"ok": True}, "7": 7, '"7"': "7", "Ada L": "Ada L", "NaN": "NaN"}
    for text in typed:
        assert "Sent 'go' to job 1" in await cli("jobs", "signal", handle.id, "go", text)
    await cli("jobs", "signal", handle.id, "go")
    assert [s.value for s in await t.runtime.jobs.signals(handle.id)] == [*typed.values(), None]
    assert "not valid JSON" in await cli.error("jobs", "signal", 1, "go", "{ok: true}", status=2)


async def test_a_signal_with_a_key_is_sent_once_and_a_final_job_refuses_others(cli, t, flow):
    handle = await flow.enqueue()
    await t.drain()
    await cli("jobs", "signal", 1, "review", 7, "--key", "a")
    await t.drain()
    assert await handle.result() == 7
    await cli("jobs", "signal", 1, "review", 8, "--key", "a")
    assert "will never read" in await cli.error("jobs", "signal", 1, "review", 8)
    assert "99" in await cli.error("jobs", "signal", 99, "review")


async def test_signal_many_needs_a_filter(cli, t, flow):
    tagged, other = await flow.using(tags=["a"]).enqueue(), await flow.enqueue()
    assert "give a filter" in await cli.error("jobs", "signal-many", "review", 7, status=2)
    assert await cli("jobs", "signal-many", "review", 7, "--tag", "a") == "Signalled 1 job.\n"
    await t.drain()
    assert (await tagged.result(), (await other.job()).state) == (7, "pending")


async def test_show_says_what_a_job_waits_for_and_what_became_of_its_signals(cli, t, flow):
    handle = await flow.enqueue()
    await handle.signal("review", "seven")
    await handle.signal("other", 1)
    await t.drain()
    shown = await cli("jobs", "show", 1)
    for text in ("waits for the signal 'review' until", "Wait review, waiting until", "Step first"):
        assert text in shown
    assert '"seven", set aside by review' in shown and "1, unread" in shown
    assert [s["name"] for s in (await cli.json("jobs", "show", 1))["signals"]] == [
        "review",
        "other",
    ]


async def test_retry_from_a_step_or_from_the_start(cli, t, flow, ran):
    await flow.enqueue()
    await t.drain()
    await cli("jobs", "retry", 1, "--from-step", "second")
    await t.drain()
    await cli("jobs", "retry", 1, "--restart")
    await t.drain()
    assert ran == ["first", "second", "second", "first", "second"]
    assert "no step 'third'" in await cli.error("jobs", "retry", 1, "--from-step", "third")
    assert "one job" in await cli.error("jobs", "retry", "--kind", "flow", "--restart", status=2)
    both = ("--restart", "--from-step", "first")
    assert "not both" in await cli.error("jobs", "retry", 1, *both)


async def test_a_flow_is_found_signalled_and_asked_by_its_key(cli, t):
    @t.runtime.task(context=True, unique=Unique(by=["order"]))
    async def fulfil(ctx: Context, order: int, parcel: str = "") -> None:
        if not parcel:
            raise Continue(fulfil.call(order, await ctx.wait("packed", str)))
        for n in range(3):
            await (await ctx.wait(f"status {n}", Request, signal="status")).reply([parcel, n])

    key = "fulfil", '{"order": 7}'
    assert "is kept" in await cli("flows", "signal", *key, "packed", "box", "--keep", "1h")
    assert "order=7" in await cli("flows", "kept")
    assert "kept for it: 1" in await cli.error("flows", "find", *key)
    await fulfil.enqueue(7)
    await t.drain()
    assert "generation 1" in await cli("flows", "find", *key)
    assert "did not reply" in await cli.error("jobs", "ask", 1, "status", "--timeout", "0")
    await t.advance(600)  # past the real time, by which the command line dates its wake-ups
    async with t.runtime.worker():
        assert json.loads(await cli("flows", "ask", *key, "status")) == ["box", 0]
        assert json.loads(await cli("jobs", "ask", 1, "status")) == ["box", 1]
    shown = await cli("jobs", "show", 1)
    assert all(text in shown for text in ("generation    1", "Request status", "Reply status 0"))


async def test_a_schedule_is_backfilled(cli, t, flow):
    await t.runtime.schedules.put("daily", flow.call(), cron="@daily")
    days = "2026-01-01", "2026-01-03T00:00Z"
    assert await cli("schedules", "backfill", "daily", *days) == "Enqueued 3 jobs.\n"
    assert "tick of 2026-01-02" in await cli("jobs", "explain", 2)
