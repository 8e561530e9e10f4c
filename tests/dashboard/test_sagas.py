"""Undos and deadlines on a job's page, and in the JSON API."""

import re

import pytest

from queue_runtime import Context
from tests.dashboard.reading import post, press, text_of


@pytest.fixture
def order(t):
    take_back = t.runtime.task(lambda what: None, name="take_back")

    @t.runtime.task(context=True)
    async def order(ctx: Context) -> None:
        await ctx.step("check", str, "fine")
        await ctx.using(undo=take_back.call).step("reserve", str, "stock")
        await ctx.using(undo=take_back.call).step("charge", str, "payment")
        await ctx.step("ship", str, "parcel")
        await ctx.wait("packed")

    return order


def rewinds_of(page):
    return re.findall(
        r'"Forget (\w+) and every later step, and run them again\?([^"]*)"', page.text
    )


async def test_buttons_say_what_they_undo_and_none_is_sure_to_be_refused(t, client, order):
    job = await order.enqueue()
    await t.drain()
    page = await client.get("/jobs/1")
    assert rewinds_of(page) == [
        ("check", " 2 steps will be undone first."),
        ("reserve", " 2 steps will be undone first."),
        ("charge", " 1 step will be undone first."),
        ("ship", ""),
        ("packed", ""),
    ]
    assert "/jobs/1/delete" not in page.text
    assert "Restarting undoes 2 of them" in text_of(await client.get("/jobs/1/edit"))
    await job.cancel()
    await t.drain()
    assert "cancelled since you looked" in text_of(await press(client, page, "Retry from"), 409)
    page = await client.get("/jobs/1")
    assert rewinds_of(page) == [("check", ""), ("reserve", "")]
    assert re.search(r"undo #2\s", re.sub("<[^>]*>", "", page.text))
    assert "keep the steps" not in text_of(await client.get("/jobs/1/edit"))
    await post(client, "/jobs/1/retry", 409, from_step="charge")
    await post(client, "/jobs/1/retry", from_step="reserve")


async def test_a_bulk_change_says_what_becomes_of_undos_and_can_skip_them(t, client, order):
    await t.runtime.enqueue_many([order.call()] * 3)
    await t.drain()
    assert "it has steps to undo" in text_of(await client.get("/jobs/confirm?verb=delete&ids=1"))
    page = await client.get("/jobs/confirm?verb=cancel&ids=1")
    assert "steps that have an undo are undone" in text_of(page)
    done = await press(client, page, "Cancel without undo", undo="false")
    assert "Their undos are skipped" in text_of(done)
    assert await post(client, "/jobs/cancel", ids=[2], undo=False) == {"changed": 1}
    await post(client, "/jobs/cancel", 400, undo=False)
    await press(client, await client.get("/jobs/confirm?verb=cancel&ids=3"), "Cancel 1 job")
    assert [job.undo_of for job in await t.enqueued()] == [3, 3]


async def test_undos_show_on_the_timeline_and_can_be_skipped(t, client):
    refund = t.runtime.task(lambda payment: None, name="refund")

    @t.runtime.task(context=True, deadline=3600)
    async def order(ctx: Context) -> None:
        await ctx.using(undo=refund.call).step("charge", str, "payment")
        await ctx.wait("packed")

    undone, skipped, by_api = await t.runtime.enqueue_many([order.call()] * 3)
    await t.drain()
    page = await client.get(f"/jobs/{skipped.id}")
    assert re.search("charge .*has an undo", text_of(page)) and "Deadline" in text_of(page)
    await press(client, page, "Cancel without undo")
    await client.post(f"/api/jobs/{by_api.id}/cancel", json={"undo": False})
    await client.post(f"/api/jobs/{undone.id}/cancel", json={})
    (undo,) = await t.enqueued()
    await t.drain()
    page = await client.get(f"/jobs/{undone.id}")
    assert f"undo charge refund #{undo.id} completed" in text_of(page)
    assert f"Undoes a step of job {undone.id}" in text_of(await client.get(f"/jobs/{undo.id}"))
    shown = (await client.get(f"/api/jobs/{undone.id}")).json()
    assert shown["steps"][0]["undone_by"] == shown["undos"][0]["id"] == undo.id
    await press(client, page, "Restart")
    assert (await undone.job()).state == "available"
