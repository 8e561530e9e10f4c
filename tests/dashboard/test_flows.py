"""A flow's page: its timeline, its signals and its graph."""

import asyncio
import re

import pytest

from queue_runtime import Call, Context, Continue, Discard, Request, Unique
from tests.dashboard.reading import follow, get, links_of, post, press, text_of
from tests.support.waiting import eventually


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

    assert "not valid JSON" in text_of(await press(client, page, "Send the", text="{"), 400)
    await job.signal("score", "high")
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


async def test_rows_say_what_they_wait_for_and_the_list_filters_by_it(t, client, expense, export):
    @t.runtime.task(context=True)
    async def nap(ctx: Context) -> None:
        await ctx.sleep("night", 3600)

    calls = [expense.call(), expense.call(), nap.call(), export.call("a"), export.call("a")]
    await t.runtime.enqueue_many([*calls, Call("next", after=calls[2])])
    await t.drain()
    page = await client.get("/jobs?states=pending")
    for words in ("signal approval 2", "signal approval in manager", "limit api", "for job 3"):
        assert words in text_of(page)
    assert "asleep night , wakes in 1 h" in text_of(page)
    for query, ids in ({"waiting_for": "approval"}, [2, 1]), ({"waits": "sleeping"}, [3]):
        assert [job["id"] for job in (await get(client, "/jobs", **query))["jobs"]] == ids
    for link in [link for link in links_of(page) if "wait" in link]:
        assert "No jobs match" not in text_of(await client.get(f"http://test{link}"))


async def test_a_form_answers_the_wait_that_was_on_the_screen_or_nothing(t, client, expense):
    job = await expense.enqueue()
    await t.drain()
    mine, theirs = await client.get("/jobs/1"), await client.get("/jobs/1")
    assert 'It expects {"approved": true or false, "note"?: text}' in text_of(mine)
    refused = await press(client, mine, "Send the", text='{"approved": "yes"}')
    assert '"approved" must be true or false' in text_of(refused, 400)
    assert '>{"approved": "yes"}</textarea>' in refused.text.replace("&#34;", '"')
    await press(client, mine, "Send the", text='{"approved": true, "note": "mine"}')

    late = '{"approved": true, "note": "theirs"}'
    for _ in range(2):
        text = text_of(await press(client, theirs, "Send the", text=late), 409)
        assert "already has an answer to 'manager'" in text and f"was not sent {late}" in text
        await t.drain()
    last = await client.get("/jobs/1")
    await post(client, "/jobs/1/answer", wait="finance", value={"approved": False})
    await t.drain()
    assert await job.result() == ["mine", ""]
    assert "is completed" in text_of(await press(client, last, "Send the", text=late), 409)
    await t.runtime.jobs.delete(job.id)
    assert late in text_of(await press(client, last, "Send the", text=late), 404)


async def test_diverged_flows_are_grouped_by_cause_and_tried_again(t, client):
    version = []

    @t.runtime.task(context=True)
    async def flow(ctx: Context, n: int) -> None:
        if not version:
            await ctx.step("first", lambda: n)
        elif n:
            await ctx.sleep("first", 1)
        else:
            await ctx.wait("first")
        await ctx.sleep("rest", 60)

    await t.runtime.enqueue_many(map(flow.call, range(3)))
    await t.drain()
    version.append(2)
    await t.advance(60)
    await t.drain()
    groups = (await get(client, "/failures", waits="diverged"))["failures"]
    assert [group["count"] for group in groups] == [2, 1]
    assert text_of(await client.get("/jobs")).count("diverged") == 3
    page = await follow(client, await client.get("/"), "See the causes")
    version.clear()
    await press(client, await follow(client, page, "Retry all"), "Retry 2 jobs")
    await press(client, await client.get("/jobs/1"), "Try again")
    await t.drain()
    assert await t.runtime.jobs.count(states=["completed"]) == 3


async def test_the_timeline_has_the_running_step_the_failed_one_and_whole_values(t, client):
    fail = asyncio.Event()

    async def upload():
        await fail.wait()
        raise ConnectionError("reset")

    @t.runtime.task(context=True, max_attempts=1)
    async def flow(ctx: Context) -> None:
        await ctx.step("read", lambda: "x" * 30_000 + "end")
        await ctx.step("upload", upload)

    job = await flow.enqueue()
    async with t.runtime.worker():
        await eventually(lambda: t.runtime.jobs.running_steps(job.id))
        text = text_of(await client.get("/jobs/1"))
        assert "step upload running" in text and "it is in step 'upload'" in text
        fail.set()
    page = await client.get("/jobs/1")
    assert "step upload failed and ended attempt 1" in text_of(page)
    assert "x" * 30_000 + "end" in text_of(await follow(client, page, "Show all"))


async def test_where_a_retry_cannot_help_the_page_offers_the_step(t, client):
    cards = ["declined", "fine"]

    def charge():
        assert cards.pop(0) == "fine"

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        try:
            await ctx.step("charge", charge)
        finally:
            await ctx.step("log", lambda: None)

    job = await flow.enqueue()
    await t.drain(raise_errors=False)
    page = await client.get("/jobs/1")
    assert ">Retry<" not in page.text
    await press(client, page, "Retry from charge")
    await t.drain()
    assert (await job.job()).state == "completed"


@pytest.mark.parametrize("focus", [1, 12, 15, 30])
async def test_in_a_long_chain_the_failed_job_keeps_its_arrows(t, client, focus):
    @t.runtime.task
    async def link(n: int) -> None:
        if n == 15:
            raise Discard("broken")

    calls = []
    for n in range(1, 31):
        calls.append(link.using(after=calls[-1:]).call(n))
    await t.runtime.enqueue_many(calls)
    await t.drain()
    page = (await client.get(f"/jobs/{focus}")).text
    boxes = re.findall(r'<a class="(\w+)" href="[^"]*"[^>]*>\s*<title>', page)
    arrows = re.findall(r'class="arrow (\w+)"', page)
    assert "discarded" in boxes and len(boxes) <= 12 and sorted(arrows) == sorted(boxes[:-1])


async def test_a_tree_shows_the_failed_child_among_many(t, client, send):
    children = [send.call("nobody" if n == 40 else "a@b") for n in range(45)]
    await t.runtime.enqueue(Call("root").with_children(children))
    await t.drain(raise_errors=False)
    assert "Tree root #1 available send #42 discarded" in text_of(await client.get("/jobs/1"))


async def test_a_page_reads_only_the_latest_signals_and_the_rest_are_paged(t, client):
    job, other = await t.runtime.enqueue_many([Call("endless"), Call("other")])
    await other.signal("tick", "not its own")
    for n in range(203):
        await job.signal("tick", f"{'x' * 200} number {n}.")
    shown = await get(client, "/jobs/1")
    assert len(shown["signals"]) == 200 and shown["more_signals"]
    rest = await get(client, "/jobs/1", signals_before=shown["signals"][0]["id"])
    assert not rest["more_signals"]
    everything = [signal.value for signal in await t.runtime.jobs.signals(job.id)]
    assert [signal["value"] for signal in rest["signals"] + shown["signals"]] == everything
    page = await client.get("/jobs/1")
    assert "the last 200 entries" in text_of(page)
    assert "number 3." in text_of(await follow(client, page, "Show all"))
    assert (await client.get("/jobs/1/value?signal=1")).status_code == 404


async def test_a_chain_is_drawn_narrow_enough_for_a_phone(t, client):
    first = Call("first")
    await t.runtime.enqueue_many([first, Call("second", after=first)])
    assert (
        int(re.search(r'<svg width="(\d+)" viewBox', (await client.get("/jobs/1")).text)[1]) < 320
    )


async def test_a_flow_is_signalled_found_and_asked_by_its_key(t, client):
    @t.runtime.task(context=True, unique=Unique(by=["user"]))
    async def cart(ctx: Context, user: int, item: str = "") -> None:
        if not item:
            raise Continue(cart.call(user, await ctx.wait("add", str)))
        await (await ctx.wait("item", Request[None])).reply(item)

    flow = {"kind": "cart", "flow": {"user": 7}, "name": "add"}
    assert await post(client, "/flows/signal", **flow, value="<b>tea") == {"id": None}
    assert 'cart user=7 add "<b>tea"' in text_of(await client.get("/flows/kept"))
    assert await post(client, "/flows/signal", **flow, value="milk", start={"user": 7}) == {"id": 1}
    await t.drain()
    assert re.search("goes to a new job.*Generation 1", text_of(await client.get("/jobs/1")))
    found = await client.get("/api/flows/job", params={"kind": "cart", "flow": '{"user": 7}'})
    assert found.json()["job"]["generation"] == 1
    late = await client.post("/api/jobs/1/ask", json={"name": "item", "timeout": 0})
    assert late.status_code == 504
    async with t.runtime.worker():
        assert await post(client, "/jobs/1/ask", name="item") == {"reply": "<b>tea"}
    text = text_of(await client.get("/jobs/1"))
    assert "request item" in text and "reply item" in text


async def test_a_schedule_is_backfilled_from_its_page(t, client):
    await t.runtime.schedules.put("daily", Call("report"), cron="@daily")
    page, days = await client.get("/schedules"), {"name": "daily", "end": "2026-01-03"}
    assert "must be a date" in text_of(
        await press(client, page, "Backfill", start="x", **days), 400
    )
    assert "Enqueued 2 jobs" in text_of(
        await press(client, page, "Backfill", start="2026-01-02", **days)
    )
    assert "Tick" in text_of(await client.get("/jobs/1"))
