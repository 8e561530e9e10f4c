"""The dashboard in real Chromium."""

import asyncio
import os
import shutil
import subprocess

import pytest
from playwright.async_api import async_playwright, expect

from queue_runtime import Call, Constant, Context, RateLimit, Runtime
from queue_runtime.dashboard import create_app
from tests.dashboard.browsing import serving
from tests.support.cluster import free_port
from tests.support.marks import long_on_postgres
from tests.support.proxy import Proxy
from tests.support.waiting import PATIENCE, eventually

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
NGINX = """
    daemon off; master_process off; pid nginx.pid; events {{}}
    http {{
        access_log off;
        client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
        uwsgi_temp_path .; scgi_temp_path .;
        server {{
            listen 127.0.0.1:{port} ssl;
            ssl_certificate cert.pem; ssl_certificate_key key.pem;
            location /ops/queue/ {{
                proxy_pass {upstream}/;
                proxy_set_header Host $http_host;
                proxy_set_header X-Forwarded-Proto $scheme;
            }}
        }}
    }}
"""
expect.set_options(timeout=PATIENCE * 1000)
on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


@pytest.fixture(scope="module")
async def browser(missing):
    names = [os.environ.get("QUEUE_RUNTIME_TEST_CHROMIUM", "chromium"), "chromium-browser"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        missing("Chromium was not found: install it, or set QUEUE_RUNTIME_TEST_CHROMIUM")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield browser
        await browser.close()


@pytest.fixture
async def page(browser):
    """Its timers can be wound on. A script's error fails the test."""
    page = await browser.new_page(ignore_https_errors=True, timezone_id="Europe/Oslo")
    problems = []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Security Policy" in line.text and problems.append(line))
    await page.clock.install()
    yield page
    await page.close()
    assert problems == []


async def refreshed(page):
    async with page.expect_response(lambda response: "x-refresh" in response.request.headers):
        await page.clock.run_for(2000)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


@long_on_postgres
async def test_an_operator_finds_failures_and_acts_on_just_those(t, send, page):
    markup = "<img src=x onerror=alert(1)>"
    jobs = await t.runtime.enqueue_many(send.call(to) for to in ["x", "x", markup])
    await t.drain(raise_errors=False)
    notice = page.get_by_role("status")

    async with serving(create_app(t.runtime, token="secret")) as url:
        await page.goto(f"{url}/?token=secret")
        assert page.url == f"{url}/"
        await page.get_by_role("link", name="Failures").click()
        await expect(page.locator(".failure").last).to_contain_text(markup)

        await page.get_by_role("link", name="Delete all").first.click()
        await expect(page.locator("h1")).to_have_text("Delete 2 jobs?")
        late = await send.enqueue("x")
        await t.drain(raise_errors=False)
        await button(page, "Delete 2 jobs").click()
        await expect(notice).to_have_text("Deleted 2 jobs.")
        assert await t.runtime.jobs.ids() == [jobs[2].id, late.id]

        await page.goto(f"{url}/jobs/{jobs[2].id}/edit")
        await page.get_by_label("Arguments").fill('{"to": "a@b"}')
        await button(page, "Save and retry").click()
        await expect(notice).to_have_text(f"Job {jobs[2].id} is now available.")

        await page.goto(f"{url}/jobs/{late.id}")
        await button(page, "Clone").dblclick()
        await expect(notice).to_contain_text("is now available")
        assert await t.runtime.jobs.count() == 3

        await page.goto(f"{url}/jobs")
        await page.get_by_label("Search").fill("to=a@b ")
        await page.keyboard.press("Enter")
        await expect(page.locator("tbody tr")).to_have_count(1)
        await t.drain(raise_errors=False)
        await refreshed(page)
        await expect(page.locator("tbody .badge")).to_have_text("completed")


@long_on_postgres
async def test_ticks_and_filters_mean_what_is_shown_while_the_list_grows(t, page):
    async def more():
        return await t.runtime.enqueue_many([Call("a"), Call("b"), Call("c")])

    first, second, _ = await more()
    async with serving(create_app(t.runtime, allow_anyone=True)) as url:
        await page.goto(f"{url}/jobs")
        await page.locator("tbody tr").first.hover()
        await more()
        await refreshed(page)
        await expect(page.locator("#condition")).to_contain_text("the pointer is on it")
        await expect(page.locator("tbody tr")).to_have_count(3)

        await page.get_by_label(f"Select job {first.id}").check()
        await page.get_by_label("Kind").fill("never applied")
        await page.get_by_role("link", name=f"b #{second.id}").click()
        await page.wait_for_url(f"**/jobs/{second.id}")
        await more()
        await page.go_back()
        await expect(page.locator("input:checked")).to_have_value(str(first.id))
        await expect(page.get_by_label("Kind")).to_have_value("")

        for job in (first, second):
            await page.get_by_label(f"Select job {job.id}").check()
        await more()
        await refreshed(page)
        await button(page, "Cancel").click()
        await page.get_by_role("link", name="Go back").click()
        await expect(page.locator("input:checked")).to_have_count(2)
        await button(page, "Cancel").click()
        await button(page, "Cancel 2 jobs").click()
        await expect(page.get_by_role("status")).to_have_text("Cancelled 2 jobs.")
        await expect(page.locator("input:checked")).to_have_count(0)
        assert await t.runtime.jobs.ids(states=["cancelled"]) == [first.id, second.id]


async def tab_to(page, words):
    """By keyboard alone, to the link, button or box with these words."""
    focused = (
        "e => e.activeElement.ariaLabel ?? (e.activeElement.name || e.activeElement.innerText)"
    )
    for _ in range(60):
        await page.keyboard.press("Tab")
        if await page.evaluate(f"() => ({focused})(document)") == words:
            return
    raise AssertionError(f"the keyboard never reached {words!r}")


async def enter(page, words, typed=""):
    await tab_to(page, words)
    await page.keyboard.type(typed)
    async with page.expect_navigation():
        await page.keyboard.press("Enter")


@long_on_postgres
async def test_by_keyboard_a_flow_is_answered_and_a_mistyped_key_is_mended(t, expense, page):
    @t.runtime.task(limits=[RateLimit("credits", 0, by="user")])
    async def render(user: str) -> None: ...

    job = await expense.enqueue()
    await t.drain()
    notice, alert = page.get_by_role("status"), page.get_by_role("alert")
    async with serving(create_app(t.runtime, allow_anyone=True)) as url:
        await page.goto(f"{url}/jobs?states=pending")
        await enter(page, "signal approval 1")
        await enter(page, f"expense #{job.id}")
        await tab_to(page, "text")
        await page.keyboard.type('{"approved": 1}')
        await enter(page, "Send the answer")
        await expect(alert).to_contain_text('"approved" must be true or false')
        await expect(page.locator("textarea")).to_have_value('{"approved": 1}')

        await page.locator("textarea").fill('{"approved": true}')
        await t.runtime.jobs.answer(job.id, "manager", {"approved": False})
        await t.drain()
        await refreshed(page)
        await enter(page, "Send the answer")
        await expect(alert).to_contain_text("already has an answer to 'manager'")
        await expect(page.get_by_role("heading", name="Answer finance")).to_be_visible()
        assert len(await t.runtime.jobs.signals(job.id)) == 1

        await enter(page, "Limits")
        await enter(page, "A key of credits", "adda")
        await enter(page, "Tokens", "100")
        await expect(page.locator("h1")).to_contain_text('has no key "adda" in use')
        await button(page, "Add 100 tokens to it").dblclick()
        await expect(notice).to_contain_text("Added 100 tokens to key adda")
        await tab_to(page, "Add tokens")
        await enter(page, "Tokens", "100")
        await expect(notice).to_contain_text("Took back 100 tokens")
    assert sum(key.tokens for key in await t.runtime.limits.keys("credits")) == 0


@long_on_postgres
async def test_on_a_phone_a_failing_task_leads_to_its_jobs_and_steps(t, page):
    step = "reserve the stock in the northern warehouse"

    @t.runtime.task(context=True, backoff=Constant(0))
    async def ship(ctx: Context, order: str) -> None:
        await ctx.step(step, lambda: 1 / (ctx.job.attempt - 1))

    await t.runtime.enqueue_many(ship.call(str(order)) for order in range(4710, 4716))
    await t.drain(raise_errors=False)
    await page.set_viewport_size({"width": 360, "height": 700})
    async with serving(create_app(t.runtime, allow_anyone=True)) as url:
        await page.goto(url)
        await page.get_by_role("link", name="See the task").click()
        await page.get_by_role("link", name="50%").click()
        await expect(page.locator("tbody tr")).to_have_count(6)
        await page.get_by_label("Search").fill("ship order=4713")
        await page.keyboard.press("Enter")
        await expect(page.locator("tbody code")).to_have_text('{"order": "4713"}')
        await expect(page.locator("tbody code")).to_be_visible()
        await page.get_by_role("link", name="ship #4").click()
        await expect(page.locator(".timeline")).to_contain_text(f"{step} failed")
        is_whole = "lines => lines.every(line => line.scrollWidth <= line.clientWidth)"
        assert await page.locator(".timeline .line").evaluate_all(is_whole)


@on_sqlite
async def test_pages_fit_a_phone_and_say_when_they_are_paused_or_stale(t, send, export, page):
    job = await send.using(queue="long" * 30).enqueue("wide" * 100)
    await t.runtime.schedules.put("ping", send.call("a@b"), cron="0 9 * * *", tz="Asia/Tokyo")
    await t.drain(raise_errors=False)
    await page.set_viewport_size({"width": 360, "height": 700})
    pages = f"queues tasks tasks?kind=send jobs jobs/{job.id} failures limits workers  schedules"
    live = page.locator("#live")
    async with t.runtime.worker(), serving(create_app(t.runtime, allow_anyone=True)) as url:
        for path in pages.split(" "):
            assert (await page.goto(f"{url}/{path}")).ok
            assert await page.evaluate("() => document.documentElement.scrollWidth") == 360, path
        await expect(page.get_by_text("09:00 JST")).to_be_visible()
        await expect(page.get_by_text("here")).to_be_visible()
        await expect(live).to_have_text("Live")
        await page.locator("tbody code").first.select_text()
        await expect(live).to_have_text("Paused")
        await expect(page.locator("#condition")).to_contain_text("text is selected")
    await page.clock.run_for(2000)
    await expect(live).to_have_text("Stale")
    await live.click()
    await expect(live).to_have_text("Paused")


@pytest.mark.direct
async def test_an_outage_is_named_and_pages_recover_by_themselves(postgres, page):
    with postgres.connect() as connection:
        port = connection.info.port
    condition = page.locator("#condition")

    async with Proxy(port) as proxy:
        runtime = Runtime(postgres.url_through(proxy.url))
        async with serving(create_app(runtime, allow_anyone=True)) as url:
            await page.goto(url)
            proxy.silence()
            await page.clock.run_for(2000)
            await expect(condition).to_contain_text("does not answer")
            await expect(condition).to_contain_text("The data is")
            proxy.resume()
            await page.clock.run_for(2000)
            await expect(condition).to_be_hidden()
            with proxy.refusing():
                await page.goto(f"{url}/jobs")
                await expect(page.locator("h1")).to_have_text("The database cannot be read")
            await page.clock.run_for(2000)
            await expect(page.locator("h1")).to_have_text("Jobs")


@on_sqlite
async def test_it_works_by_keyboard_behind_nginx_with_https_and_a_prefix(
    t, page, tmp_path, missing
):
    if not (nginx := shutil.which("nginx") or shutil.which("/usr/sbin/nginx")):
        missing("nginx was not found: install it")
    job, port = await t.runtime.enqueue(Call("a")), free_port()
    certify = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=t -keyout key.pem -out cert.pem"
    subprocess.run(certify.split(), cwd=tmp_path, check=True, capture_output=True)

    async with serving(create_app(t.runtime, token="secret"), root_path="/ops/queue") as upstream:
        (tmp_path / "nginx.conf").write_text(NGINX.format(port=port, upstream=upstream))
        server = await asyncio.create_subprocess_exec(
            nginx, "-p", tmp_path, "-c", "nginx.conf", "-e", "stderr"
        )
        try:
            await eventually((tmp_path / "nginx.pid").exists)
            address = f"https://127.0.0.1:{port}/ops/queue/jobs"
            await page.goto(f"{address}?kinds=a")
            await page.get_by_label("Token").fill("guess")
            await page.keyboard.press("Enter")
            await expect(page.get_by_role("alert")).to_contain_text("not this dashboard's token")
            await page.get_by_label("Token").fill("secret")
            await page.keyboard.press("Enter")
            await expect(page.locator("h1")).to_have_text("Jobs")
            (cookie,) = await page.context.cookies()
            assert page.url == f"{address}?kinds=a"
            assert (cookie["secure"], cookie["path"]) == (True, "/ops/queue/")
            await enter(page, f"a #{job.id}")
            await page.wait_for_url(f"{address}/{job.id}")
            await enter(page, "Pause")
            await expect(page.get_by_role("status")).to_have_text(f"Job {job.id} is now paused.")
        finally:
            server.terminate()
            await server.wait()


async def test_served_alone_it_opens_the_runtime_at_startup(sqlite):
    async with serving(create_app(sqlite.runtime(), allow_anyone=True)):
        assert sqlite.sql("SELECT count(*) FROM queue_runtime_jobs") == [(0,)]
