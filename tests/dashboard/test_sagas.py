"""Undos and deadlines on a job's page, and in the JSON API."""

from queue_runtime import Context
from tests.dashboard.reading import press, text_of


async def test_undos_show_on_the_timeline_and_can_be_skipped(t, client):
    refund = t.runtime.task(lambda payment: None, name="refund")

    @t.runtime.task(context=True, deadline=3600)
    async def order(ctx: Context) -> None:
        await ctx.using(undo=refund.call).step("charge", str, "payment")
        await ctx.wait("packed")

    undone, skipped, by_api = await t.runtime.enqueue_many([order.call()] * 3)
    await t.drain()
    page = await client.get(f"/jobs/{skipped.id}")
    assert "charge has an undo" in text_of(page) and "Deadline" in text_of(page)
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
