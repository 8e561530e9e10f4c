"""The dashboard under uvicorn, in real Chromium."""

import asyncio
import contextlib
import os
import shutil
import socket

import pytest
import uvicorn
from playwright.async_api import async_playwright, expect

from queue_runtime.dashboard import create_app
from tests.support.waiting import PATIENCE, eventually

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
expect.set_options(timeout=PATIENCE * 1000)


@contextlib.asynccontextmanager
async def serving(app):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        running = asyncio.create_task(server.serve([listener]))
        try:
            await eventually(lambda: server.started)
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await running


@pytest.fixture
async def page(missing):
    names = [os.environ.get("QUEUE_RUNTIME_TEST_CHROMIUM", "chromium"), "chromium-browser"]
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        missing("Chromium was not found: install it, or set QUEUE_RUNTIME_TEST_CHROMIUM")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=path, args=FLAGS)
        yield await browser.new_page()
        await browser.close()


async def test_an_operator_finds_failures_and_mends_them(t, send, page):
    markup = "<img src=x onerror=alert(1)>"
    jobs = await t.runtime.enqueue_many(send.call(to) for to in ["x", "x", markup])
    await t.drain(raise_errors=False)
    problems, questions, answers = [], [], [False, True, True]

    async def answer(dialog):
        questions.append(dialog.message)
        await (dialog.accept() if answers.pop(0) else dialog.dismiss())

    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(error))
    page.on("dialog", answer)
    notice = page.get_by_role("status")

    async with serving(create_app(t.runtime, token="secret")) as url:
        await page.goto(f"{url}/?token=secret")
        assert page.url == f"{url}/"
        await page.get_by_role("link", name="Failures").click()
        await expect(page.locator(".failure").last).to_contain_text(markup)

        await page.get_by_role("button", name="Delete all").first.click()
        await page.get_by_role("button", name="Retry all").first.click()
        await expect(notice).to_have_text("Retried 2 jobs.")

        await page.get_by_role("link", name="Edit latest").click()
        await page.get_by_label("Arguments").fill('{"to": "a@b"}')
        await page.get_by_role("button", name="Save and retry").click()
        await expect(notice).to_have_text(f"Job {jobs[2].id} is now available.")

        await page.get_by_role("link", name="Jobs", exact=True).click()
        await page.get_by_label("Kind").fill("send")
        await page.get_by_role("button", name="Filter").click()
        await page.wait_for_url("**/jobs?kinds=send*")
        await page.get_by_label("Select all").check()
        await page.get_by_label(f"Select job {jobs[2].id}").uncheck()
        await page.locator("#selected").get_by_role("button", name="Cancel").click()
        await expect(notice).to_have_text("Cancelled 2 jobs.")
        assert "kinds=send" in page.url

        await t.drain()
        await expect(page.locator("tbody .badge").first).to_have_text("completed")
        assert questions == ["Delete 2 jobs?", "Retry 2 jobs?", "Cancel the selected jobs?"]
        assert problems == []


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_pages_fit_a_phone_and_say_when_they_are_stale(t, send, export, page):
    job = await send.using(queue="long" * 30).enqueue("wide" * 100)
    await t.runtime.schedules.put("ping", send.call("a@b"), every=60)
    await t.drain(raise_errors=False)
    await page.set_viewport_size({"width": 360, "height": 700})
    async with t.runtime.worker(), serving(create_app(t.runtime, allow_anyone=True)) as url:
        for path in f"queues jobs jobs/{job.id} failures schedules limits workers ".split(" "):
            assert (await page.goto(f"{url}/{path}")).ok
            assert await page.evaluate("() => document.documentElement.scrollWidth") == 360, path
        await expect(page.locator("#live")).to_have_text("Live")
    await expect(page.locator("#live")).to_have_text("Stale")
    await page.locator("#live").click()
    await expect(page.locator("#live")).to_have_text("Paused")


async def test_served_alone_it_opens_the_runtime_at_startup(sqlite):
    async with serving(create_app(sqlite.runtime(), allow_anyone=True)):
        assert sqlite.sql("SELECT count(*) FROM queue_runtime_jobs") == [(0,)]
