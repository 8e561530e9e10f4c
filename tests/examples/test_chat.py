"""examples/chat in real Chromium, with its server and its workers in processes of their own."""

import contextlib
from pathlib import Path

import httpx
import pytest
from playwright.async_api import expect

from examples.chat.scripted import CLOSING
from tests.dashboard.test_browser import browser, page  # noqa: F401
from tests.support.cluster import free_port
from tests.support.waiting import eventually

ROOT = str(Path(__file__).parents[2])


@pytest.mark.long
async def test_an_answer_ends_up_whole_and_once_through_a_kill_and_a_reload(
    runtime,
    processes,
    page,  # noqa: F811
):
    def worker(pause):
        command = ["-m", "queue_runtime", "worker", "examples.chat.web:runtime", "--lease", "3"]
        return processes.python(*command, PYTHONPATH=ROOT, CHAT_PAUSE=pause, CHAT_MODEL="")

    async def listening():
        with contextlib.suppress(httpx.TransportError):
            async with httpx.AsyncClient(trust_env=False) as client:
                return (await client.get(address)).is_success

    async def say(text):
        await page.get_by_label("Message").fill(text)
        await page.get_by_role("button", name="Send").click()

    address = f"http://127.0.0.1:{(port := free_port())}"
    serve = f"-m uvicorn examples.chat.web:app --host 127.0.0.1 --port {port} --log-level warning"
    await processes.python(*serve.split(), PYTHONPATH=ROOT, CHAT_MODEL="")
    slow = await worker("0.5")
    await eventually(listening, patience=90)
    await page.goto(address)
    answers = page.locator(".answer")

    await say("<b>Hello</b>")
    await expect(answers).to_contain_text("You said: <b>Hello</b>")
    await page.get_by_role("button", name="Stop").click()
    await expect(page.locator(".note")).to_have_text("The answer stopped.")
    stopped = await answers.inner_text()
    assert CLOSING not in stopped

    await say("Please refund order 7")
    await expect(page.locator(".request")).to_contain_text('refund with {"order":7}')
    await eventually(lambda: runtime.jobs.count(waiting_for="approval", states=["pending"]))
    await page.get_by_role("button", name="Approve").click()
    await expect(answers.nth(1)).to_contain_text("Order 7")
    slow.kill()
    await page.reload()
    await expect(answers.nth(1)).to_contain_text("Order 7")
    assert CLOSING not in await answers.nth(1).inner_text()

    await worker("0")
    whole = [stopped, f"Order 7 has been refunded.\n{CLOSING}"]
    for _ in ("as it came", "after another reload"):
        await expect(answers).to_have_text(whole)
        await expect(page.get_by_role("button", name="Stop")).to_be_disabled()
        await expect(page.locator(".said")).to_have_text(["<b>Hello</b>", "Please refund order 7"])
        await page.reload()
