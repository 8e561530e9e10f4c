"""A flow's page: its timeline, its signals and its graph."""

import re

from queue_runtime import Call, Context
from tests.dashboard.reading import get, post, press, text_of


async def test_a_flow_is_followed_signalled_and_retried_from_a_step(t, client):
    runs = []

    @t.runtime.task(context=True)
    async def review(ctx: Context) -> int:
        await ctx.step("parse", runs.append, 1)
        await ctx.sleep("rest", 3600)
        return await ctx.wait("score", int, timeout=7200)

    job, other = await review.enqueue(), await review.enqueue()
    await t.drain()
    await t.advance(3600)
    await t.drain()
    page = await client.get(f"/jobs/{job.id}")
    assert re.search(
        "step parse .*sleep rest 1 h .*wait score waiting times out in 2 h", text_of(page)
    )
    assert re.findall(r'<rect x="([\d.]+)%" width="([\d.]+)%"', page.text)[1] == ("0.0", "33.33")

    assert "not valid JSON" in text_of(await press(client, page, "Send the", value="{"), 400)
    await press(client, page, "Send the signal", value="high")
    await t.drain()
    assert 'signal score set aside "high"' in text_of(await client.get(f"/jobs/{job.id}"))
    await post(client, f"/jobs/{job.id}/signal", name="score", value=7)
    assert await post(client, "/jobs/signal", name="score", value=8, ids=[other.id]) == {
        "changed": 1
    }
    await t.drain()
    assert (await job.result(), await other.result(), len(runs)) == (7, 8, 2)

    await press(client, await client.get(f"/jobs/{job.id}"), "Retry from here")
    await t.drain()
    assert len(runs) == 3
    assert [step["name"] for step in (await get(client, "/jobs/1"))["steps"]] == ["parse", "rest"]


async def test_a_graph_of_a_thousand_jobs_is_a_few_boxes_and_a_failure_stands_out(t, client):
    source = Call("split")
    parts = [Call("part", {"n": n}, after=source) for n in range(998)]
    handles = await t.runtime.enqueue_many([source, *parts, Call("merge", after=parts)])
    await handles[500].cancel()
    page = await client.get(f"/jobs/{handles[0].id}")
    picture = page.text[page.text.index('class="card graph"') :].partition("<details")[0]
    assert picture.count("<a ") == 4
    assert re.search(r"997 . part pending .*part cancelled #501", text_of(page))
    graph = await t.runtime.jobs.graph(handles[-1].id, limit=3)
    assert graph.truncated and graph.nodes[handles[-1].id].after == [2, 3]
