import asyncio
import re

import pytest

from queue_runtime import Call, Context, Runtime
from queue_runtime.dashboard.views import COSTLY, Cache
from tests.dashboard.reading import get, links_of, text_of


async def test_every_page_of_an_empty_database_says_so(client):
    for path, words in {
        "/": "No activity in this period",
        "/queues": "No queues yet",
        "/tasks": "No task has run",
        "/jobs": "No jobs match",
        "/failures": "No failures",
        "/schedules": "No schedules",
        "/limits": "No limits",
        "/workers": "No live workers",
    }.items():
        assert words in text_of(await client.get(path))


async def test_the_overview_counts_jobs_and_charts_their_attempts(t, client, send):
    await t.runtime.enqueue_many(send.call(to) for to in ["a@b", "c@d", "e@f", "nobody"])
    await t.advance(30)
    await t.drain(raise_errors=False)
    await t.runtime.enqueue(Call("other", {}, queue="idle"))

    page = await client.get("/")
    assert "Completed 3 stored Cancelled 0 stored Discarded 1 stored" in text_of(page)
    assert "3 completed and 1 failed per minute" in text_of(page)
    assert "waited 30 s on average" in text_of(page)
    assert "No worker serves queue 'idle' (1 job)." in text_of(page)
    assert re.findall(r'class="bar (\w+)"[^>]* height="([\d.]+)%"', page.text) == [
        ("completed", "75.0"),
        ("discarded", "25.0"),
        ("available", "100.0"),
    ]
    day = await client.get("/?minutes=1440")
    assert "0.15 completed and 0.05 failed per minute" in text_of(day)

    idle = await get(client, "/overview", queue="idle", minutes=5)
    assert (idle["counts"]["available"], idle["counts"]["completed"]) == (1, 0)
    assert [minute["started"] for minute in idle["activity"]] == [0] * 5


async def test_queues_show_their_depth_wait_and_pause(t, client, send):
    await send.enqueue("a@b")
    await t.runtime.queues.pause("mail")
    await t.runtime.queues.update("mail", retention=3600, metadata={"team": "ops"})
    await t.advance(120)
    text = text_of(await client.get("/queues"))
    assert 'mail paused keeps discarded jobs 1 h {"team": "ops"} 1 0 0 0 0 0 0 0 2 min' in text
    (mail,) = (await get(client, "/queues"))["queues"]
    assert (mail["paused"], mail["oldest_wait"], mail["counts"]["available"]) == (True, 120, 1)


async def test_next_page_keeps_the_filter_and_misses_no_job(t, client):
    calls = [Call("odd" if n % 2 else "even", {}, metadata={"k": "v"}) for n in range(10)]
    handles = await t.runtime.enqueue_many(calls)
    seen, url = [], '/jobs?kinds=odd&queues=&limit=2&metadata={"k":"v"}'
    while url:
        page = await client.get(url)
        seen += map(int, re.findall(r"#(\d+)", text_of(page)))
        url = next((f"http://test{link}" for link in links_of(page) if "after=" in link), None)
    assert seen == [handle.id for handle in handles[::-2]]


async def test_the_json_list_filters_sorts_and_pages(t, client):
    first = await t.runtime.enqueue(Call("a", {"n": 1}, tags=["x"], priority=1))
    second = await t.runtime.enqueue(Call("b", {}, tags=["x"], delay=60))
    await t.runtime.enqueue(Call("c", {}))
    page = await get(client, "/jobs", tags_all="x", sort="-priority", limit=1)
    assert [(job["id"], job["args"]) for job in page["jobs"]] == [(first.id, {"n": 1})]
    page = await get(client, "/jobs", tags_all="x", sort="-priority", after=page["cursor"])
    assert ([job["id"] for job in page["jobs"]], page["cursor"]) == ([second.id], None)
    page = await get(client, "/jobs", kinds=["a", "b"], run_before="2999-01-01T00:00:00Z")
    assert len(page["jobs"]) == 2


async def test_a_job_shows_its_arguments_errors_and_explanation(t, client, send):
    job = await send.using(tags=["vip"], metadata={"order": 77}).enqueue("nobody")
    assert "no live worker serves queue 'mail'" in text_of(await client.get(f"/jobs/{job.id}"))
    await t.drain(raise_errors=False)
    text = text_of(await client.get(f"/jobs/{job.id}"))
    for words in ['"to": "nobody"', "Traceback", "bad address nobody", "Tags vip", '"order": 77']:
        assert words in text
    assert (await get(client, f"/jobs/{job.id}"))["explanation"]["reason"] == "discarded"


async def test_a_running_job_shows_its_progress_steps_and_worker(t, client):
    reported, finish = asyncio.Event(), asyncio.Event()

    @t.runtime.task(context=True)
    async def slow(ctx: Context) -> None:
        await ctx.step("count rows", lambda: 4242)
        await ctx.progress(3, 8)
        reported.set()
        await finish.wait()

    job = await slow.enqueue()
    async with t.runtime.worker(concurrency=4):
        await reported.wait()
        text = text_of(await client.get(f"/jobs/{job.id}"))
        assert "Progress 3 of 8" in text
        assert re.search("step count rows .*4242", text)
        assert "3 of 8" in text_of(await client.get("/jobs"))
        assert "default 1 of 4 slots Tasks slow" in text_of(await client.get("/workers"))
        assert (await get(client, "/workers"))["workers"][0]["running"] == {"default": 1}
        assert (await client.post(f"/api/jobs/{job.id}/delete")).status_code == 409
        finish.set()


async def test_a_job_shows_what_is_above_and_below_it(t, client):
    middle = Call("middle", {}).with_children([Call("leaf", {})])
    root = await t.runtime.enqueue(Call("root", {}).with_children([middle]))
    (branch,) = (await get(client, f"/jobs/{root.id}"))["tree"]["children"]
    text = text_of(await client.get(f"/jobs/{branch['id']}"))
    assert re.search(r"Tree root #\d+ pending middle #\d+ pending leaf #\d+ available", text)


async def test_a_huge_tree_is_cut_and_links_to_the_rest(t, client):
    branches = [Call("branch", {}).with_children([Call("leaf", {})] * 5) for _ in range(30)]
    root = await t.runtime.enqueue(Call("root", {}).with_children(branches))
    page = await client.get(f"/jobs/{root.id}")
    assert len(re.findall(r"(?:branch|leaf) #", text_of(page).partition(" Tree ")[2])) == 50
    assert f"/admin/queue/jobs?parent_id={root.id}&sort=id" in links_of(page)


async def test_huge_arguments_are_cut_on_pages_and_whole_in_json(t, client):
    job = await t.runtime.enqueue(Call("big", {"text": "x" * 500_000}))
    for path in ["/jobs", f"/jobs/{job.id}", f"/jobs/{job.id}/edit"]:
        page = await client.get(path)
        assert page.status_code == 200
        assert len(page.text) < 30_000
    assert len((await get(client, f"/jobs/{job.id}"))["job"]["args"]["text"]) == 500_000


async def test_failures_are_grouped_by_error_largest_first(t, client, send):
    await t.runtime.enqueue_many(send.call(to) for to in ["x", "y", "y", "a@b"])
    await send.using(max_attempts=2).enqueue("z")
    await t.drain(raise_errors=False)
    groups = (await get(client, "/failures"))["failures"]
    assert [(group["count"], group["error"]) for group in groups] == [
        (2, "ValueError: bad address y"),
        (1, "ValueError: bad address x"),
    ]
    retrying = text_of(await client.get("/failures?states=retryable"))
    assert "bad address z" in retrying
    assert "bad address y" not in retrying


async def test_schedules_show_their_timetable(t, client, send):
    await t.runtime.schedules.put("night", send.call("a@b"), cron="30 2 * * *", tz="Europe/Oslo")
    await t.runtime.schedules.put("often", send.call("a@b"), every=300)
    text = text_of(await client.get("/schedules"))
    assert "30 2 * * * Europe/Oslo" in text
    assert "every 5 min never in 5 min" in text
    assert [s["every"] for s in (await get(client, "/schedules"))["schedules"]] == [None, "PT300S"]


async def test_limits_show_the_jobs_that_wait_for_them(t, client, export):
    jobs = await t.runtime.enqueue_many([export.call("north")] * 3)
    await t.drain()
    text = text_of(await client.get("/limits"))
    assert "api 1 per 1 min, burst 1" in text
    assert "all jobs 0 2" in text
    assert "exports 2 at once" in text
    assert (await get(client, "/limits"))["limits"][0]["keys"][0]["waiting"] == 2
    assert "See the limit" in text_of(await client.get(f"/jobs/{jobs[-1].id}"))


async def test_job_data_stays_text_and_every_link_works_under_the_prefix(t, client):
    odd = "<b>\"'&/../?#ü"

    @t.runtime.task(name=odd, queue=odd, max_attempts=1, context=True)
    async def fail(ctx: Context, text: str) -> None:
        await ctx.step(odd, lambda: text)
        raise ValueError(text)

    await fail.using(tags=[odd], group=odd, metadata={odd: odd}).enqueue(f"</textarea>{odd}\x1b")
    await t.runtime.schedules.put(odd, fail.call(odd), every=60)
    await t.drain(raise_errors=False)

    async def visit(link):
        assert link.startswith("/admin/queue/")
        page = await client.get(f"http://test{link}")
        assert page.status_code == 200, link
        if page.headers["content-type"].startswith("text/html"):
            assert "<b>" not in page.text
            assert "\x1b" not in text_of(page)
        return page

    links = set()
    for path in ["", "queues", "tasks", "jobs", "jobs/1", "jobs/1/edit", "failures", "schedules"]:
        page = await visit(f"/admin/queue/{path}")
        assert odd in text_of(page)
        links.update(links_of(page, "href|src"))
    for link in links:
        await visit(link)


async def test_bad_input_is_refused_with_its_cause(client):
    for path, status, cause in [
        ("/jobs?states=lost", 400, "lost"),
        ("/jobs?kind=a", 400, "unknown field `kind`"),
        ("/jobs?ids=seven", 400, "ids"),
        ("/jobs?limit=5000", 400, "1000"),
        ("/jobs?after=nonsense", 400, "cursor"),
        ("/jobs?sort=size", 400, "size"),
        ("/jobs?kinds=%00", 400, "NUL"),
        ("/jobs?metadata=[1]", 400, "JSON object"),
        ("/jobs?run_after=2030-01-01T00:00:00", 400, "time zone"),
        ("/jobs/" + "9" * 30, 400, "id"),
        ("/jobs/404", 404, "job 404 does not exist"),
        ("/nowhere", 404, "Not Found"),
    ]:
        assert cause.lower() in text_of(await client.get(path), status).lower()
        response = await client.get(f"/api{path}")
        assert response.status_code == status
        assert cause in response.json()["error"]


@pytest.mark.parametrize("path", ["/", "/api/jobs"])
async def test_a_database_that_cannot_be_used_is_a_503(db, connect, path):
    async with db.runtime():
        db.sql("DELETE FROM queue_runtime_migrations")
    client = await connect(Runtime(db.url, migrate=False), allow_anyone=True)
    assert "migrate" in text_of(await client.get(path), 503)


async def test_viewers_share_a_costly_answer_until_something_is_changed():
    cache, reads = Cache(), []

    async def costly():
        await asyncio.sleep(COSTLY * 4)
        reads.append(1)
        return len(reads)

    assert await asyncio.gather(*(cache.get("key", costly) for _ in range(3))) == [1, 1, 1]
    cache.clear()
    assert await cache.get("key", costly) == 2
