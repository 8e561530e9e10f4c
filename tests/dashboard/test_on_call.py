"""Finding a job, seeing what is wrong, and acting on exactly what was meant."""

import asyncio
import re

import pytest
from starlette.responses import RedirectResponse

from queue_runtime import Call, Context, RateLimit, Unique
from tests.dashboard.reading import follow, form_of, get, post, press, text_of
from tests.support.waiting import eventually

on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


async def test_one_box_takes_an_id_an_argument_or_words(t, client):
    arguments = [{"order": 4711}, {"order": 47110}, {"in": {"order": 4711}}, {"to": "Zoë 5%"}]
    arguments.append({"order": "4713", "price": "1.10"})
    await t.runtime.enqueue_many(Call("a", args) for args in arguments)
    await t.runtime.enqueue(Call("send_receipt"))
    for typed, ids in {
        "#2": [2],
        " order=4711 ": [1],
        "in.order = 4711": [3],
        "4711": [3, 2, 1],
        "zoë %": [4],
        '{"order": 47110}': [2],
        "order=4711 #2": [],
        "order=4713 price=1.10": [5],
        'order="4713"': [5],
        'order="4711"': [],
        "RECEIPT": [6],
        "receipt order=4711": [],
    }.items():
        assert [job["id"] for job in (await get(client, "/jobs", q=typed))["jobs"]] == ids, typed
    assert "Search for it as text" in text_of(await client.get('/jobs?q=order="4711"'))


async def test_a_long_search_says_how_far_it_looked_and_goes_on(t, client):
    await t.runtime.enqueue_many(Call("a", {"n": n}) for n in range(6000))
    page = await client.get("/jobs?q=n=0&within=0")
    assert "Looked as far as job" in text_of(page)
    while 'a #1 {"n": 0}' not in text_of(page):
        page = await follow(client, page, "Keep looking")


async def test_failures_of_one_cause_are_one_group_and_the_page_says_what_it_omits(t, client):
    @t.runtime.task(max_attempts=1)
    async def fail(message: str) -> None:
        raise ValueError(message)

    messages = [*(f"order {n} was rejected" for n in range(5)), "no stock", "no address"]
    await t.runtime.enqueue_many(map(fail.call, messages))
    await t.drain(raise_errors=False)
    page = await client.get("/failures?limit=2")
    assert "The 2 largest of 3 groups, with 6 of 7 jobs." in text_of(page)
    await press(client, await follow(client, page, "Retry all"), "Retry 5 jobs")
    assert [job.args["message"] for job in await t.enqueued()] == messages[:5]


async def test_a_stuck_parent_links_to_the_children_that_hold_it(t, client):
    root = await t.runtime.enqueue(Call("root").with_children([Call("leaf", paused=True)]))
    assert re.search(r"Waiting for .* leaf #2 .* paused", text_of(await client.get("/jobs/1")))
    assert (await get(client, f"/jobs/{root.id}"))["held_by"][0]["job"]["id"] == 2


async def test_the_overview_names_what_stops_jobs(t, client, send):
    @t.runtime.task(limits=[RateLimit("dear", 10, per=60)])
    async def costly() -> None: ...

    await t.runtime.limits.override("dear", 1, burst=1)
    await t.runtime.enqueue_many(
        [costly.using(cost=5).call(), Call("unknown"), send.using(delay=5).call("a@b")]
    )
    await t.drain()
    async with t.runtime.worker(poll_interval=0.01) as worker:
        text = text_of(await client.get("/"))
        assert "No worker on queue 'default' has the task 'unknown' (1 job)" in text
        assert "will never have the 5 tokens" in text
        await post(client, "/limits/override", name="dear", limit=0)
        assert "Limit 'dear' is halted" in text_of(await client.get("/"))
        await eventually(lambda: "limit 'dear' is halted" in worker.health().warnings)
    await t.advance(65)
    await post(client, "/limits/reset", name="dear")  # so that no shared answer is kept
    assert "No worker serves queue 'mail' (1 job)" in text_of(await client.get("/"))
    assert (await get(client, "/overview", queue="mail"))["queues"][0]["oldest_wait"] == 60


async def test_a_silent_worker_is_late_and_then_lost_with_its_attempts(
    db, t, client, connect, send
):
    await t.runtime.enqueue_many(send.using(max_attempts=n).call("a@b") for n in (1, 2))
    now = round(t.now.timestamp() * 1e6)
    profile = '{"hostname": "h", "pid": 1, "queues": {"mail": 2}, "kinds": [], "can_lead": true}'
    db.sql(
        "INSERT INTO queue_runtime_workers (id, format, profile, schedules, started_at, seen_at,"
        " expires_at) VALUES ('gone', 3, ?, '', ?, ?, ?)",
        *(profile, now, now, now + 20_000_000),
    )
    db.sql(
        "UPDATE queue_runtime_jobs SET state = 'running', worker = 'gone', attempted_by = 'gone',"
        " lease = 1, token = 1, attempt = 1, attempted_at = 1"
    )
    await t.advance(7)
    assert "Worker gone is late" in text_of(await client.get("/"))
    await t.advance(14)

    async def counted():
        return (await get(client, "/workers"))["lost"][0]["lost_attempts"] == 2

    async with t.runtime.worker(lease=0.5):
        await eventually(counted)
    fresh = await connect(t.runtime, allow_anyone=True)  # the other may still share a slow answer
    text = text_of(await fresh.get("/"))
    assert "Worker gone was lost" in text
    assert "2 failed attempts" in text


async def test_a_wal_that_cannot_be_emptied_is_a_warning(sqlite):
    async with sqlite.runtime() as runtime:
        assert [finding.check for finding in await runtime.database.check()] == ["workers"]
        await runtime.enqueue_many([Call("a", {"text": "x" * 2**19})] * 70)
        assert "the WAL has grown" in str(await runtime.database.check())


async def test_a_repeated_form_acts_once(t, client, send):
    await t.runtime.schedules.put("ping", send.call("a@b"), every=630)
    page = await client.get("/schedules")
    assert "every 10 min 30 s never" in text_of(page)
    form = form_of(page, "Run now")
    await asyncio.gather(client.post(**form), client.post(**form))
    assert await t.runtime.jobs.count() == 1
    assert "every 10 min 30 s now" in text_of(await client.get("/schedules"))


async def test_a_completed_job_runs_again_only_when_that_was_said(t, client, send):
    job = await send.enqueue("a@b")
    await job.cancel()
    stale = await client.get(f"/jobs/{job.id}")
    await t.runtime.jobs.retry(job.id)
    await t.drain()
    assert "Nothing was changed" in text_of(await press(client, stale, "Retry"), 409)
    page = await client.get("/jobs/confirm?verb=retry&kinds=send")
    assert "No job to retry" in text_of(page) and not await t.enqueued()
    page = await follow(client, page, "Run completed jobs again too")
    assert "1 had completed already" in text_of(await press(client, page, "Retry 1 job"))


async def test_the_editor_says_what_an_edit_will_do(db, t, connect):
    runs = []

    @t.runtime.task(context=True, unique=Unique(), max_attempts=1)
    async def flow(ctx: Context, n: int) -> None:
        await ctx.step("first", runs.append, n)
        raise ValueError

    job = await flow.enqueue(1)
    await t.drain(raise_errors=False)
    client = await connect(db.runtime(), allow_anyone=True)
    text = text_of(await client.get(f"/jobs/{job.id}/edit"))
    for words in ("cannot be checked here", "its key follows its arguments", "Save and restart"):
        assert words in text
    assert (await post(client, "/jobs/1/retry", args={"n": 1}))["job"]["is_unique"]
    await t.drain(raise_errors=False)
    assert (await post(client, "/jobs/1/retry", args={"n": 2}, restart=True))["job"]["is_unique"]
    await t.drain(raise_errors=False)
    assert runs == [1, 2]


async def test_a_limit_keeps_its_unit_and_reads_what_people_type(t, client, export):
    await t.runtime.limits.override("api", 10, per=120)
    for typed, rate in {"5": 5, ".5": 0.5, "1,000 ": 1000}.items():
        await press(client, await client.get("/limits"), "Override", limit=typed)
        limit = (await t.runtime.limits.list())[0]
        assert (limit.rate, limit.per) == (rate, 120)
    page = await press(client, await client.get("/limits"), "Override", limit="many")
    assert "Limit must be a number" in text_of(page, 400) and 'value="many"' in page.text
    await press(client, await client.get("/limits"), "Add tokens", tokens="7")
    await post(client, "/limits/override", name="exports", key="acme", limit=9)
    await post(client, "/limits/hold", name="exports", key="acme", duration=60)
    page = await client.get("/limits")
    assert "7 added" in text_of(page) and re.search("acme overridden 9 .* held", text_of(page))
    assert "held" not in text_of(await press(client, page, "End the hold"))


@on_sqlite
async def test_stray_spaces_tracking_names_and_jobs_that_are_gone_are_no_dead_ends(t, client):
    @t.runtime.task(keep=0)
    async def brief() -> None: ...

    job = await brief.using(delay=60).enqueue()
    assert "brief #1" in text_of(await client.get("/jobs?kinds=brief+&utm_source=mail&fbclid=1"))
    form = form_of(await client.get(f"/jobs/{job.id}"), "Run now")
    redirect = await client.post(**form, follow_redirects=False)
    await t.drain()
    page = await client.get(redirect.next_request.url)
    assert "its task does not keep finished jobs" in text_of(page)


@on_sqlite
async def test_a_reader_gets_no_buttons_and_a_lapsed_sign_in_posts_nothing(t, connect):
    await t.runtime.enqueue(Call("a"))
    reader = await connect(t.runtime, authorize=lambda request: request.method == "GET")
    assert "<form" not in (await reader.get("/jobs/1")).text
    lapsed = await connect(t.runtime, authorize=lambda request: RedirectResponse("/login"))
    assert (await lapsed.post("/jobs/1/cancel", follow_redirects=False)).status_code == 303
