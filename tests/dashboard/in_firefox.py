"""Going Back in Firefox, which restores more of a page than Chromium does. Run `make firefox`."""

import asyncio
import shutil

import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

from queue_runtime import Call
from queue_runtime.dashboard import create_app
from tests.dashboard.browsing import serving
from tests.support.waiting import PATIENCE


@pytest.fixture(scope="module")
def firefox():
    binary = shutil.which("firefox-esr") or shutil.which("firefox")
    driver = shutil.which("geckodriver")
    assert binary and driver, "install Firefox and geckodriver"
    options = webdriver.FirefoxOptions()
    options.binary_location = binary
    options.add_argument("-headless")
    with webdriver.Firefox(options, webdriver.FirefoxService(driver)) as browser:
        browser.implicitly_wait(PATIENCE)
        yield browser


@pytest.mark.parametrize("leave", ["a[href$='/jobs/2']", "form.filters button"])
async def test_after_back_the_same_jobs_are_ticked_and_no_filter_is_left(t, firefox, leave):
    def more():
        t.runtime.enqueue_many_sync([Call("a"), Call("a"), Call("a")])

    def find(selector):
        return firefox.find_element(By.CSS_SELECTOR, selector)

    def until(script):
        WebDriverWait(firefox, PATIENCE).until(lambda _: firefox.execute_script(f"return {script}"))

    def browse(url):
        more()
        firefox.get(f"{url}/jobs")
        for id in (1, 2):
            find(f"[name=ids][value='{id}']").click()
        find("[name=kinds]").send_keys("a")
        find(leave).click()
        until(f"location.href != '{url}/jobs'")
        more()
        firefox.back()
        until("document.querySelector('[name=kinds]').value === ''")
        until("[...document.querySelectorAll(':checked[name=ids]')].map(b => b.value) == '2,1'")
        find("[name=verb][value=cancel]").click()
        find("form[method=post] button").click()
        assert find("[role=status]").text == "Cancelled 2 jobs."

    async with serving(create_app(t.runtime, allow_anyone=True)) as url:
        await asyncio.to_thread(browse, url)
    assert await t.runtime.jobs.ids(states=["cancelled"]) == [1, 2]
