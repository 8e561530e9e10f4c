"""The project behind real servers."""

import asyncio

import pytest

from tests.django.sites import DJANGO, PROJECT, Site, entry_for
from tests.support.proxy import Proxy
from tests.support.servers import serving

SERVERS = {
    "wsgi": "gunicorn --preload --threads=4 -b fd://{fd} django.core.wsgi:get_wsgi_application()",
    "asgi": "uvicorn --fd={fd} --factory django.core.asgi:get_asgi_application",
}
SIGN_IN = """
    from django.contrib.auth.models import User
    from django.test import Client

    manage("migrate", verbosity=0)
    (client := Client()).force_login(User.objects.create_superuser("ada"))
    print(client.session.session_key, end="")
"""


@pytest.fixture(params=SERVERS)
def browser(request, site):
    """A superuser's."""
    session = site.script(SIGN_IN)
    with serving(SERVERS[request.param], python=DJANGO, env=site.env, cwd=PROJECT) as client:
        client.cookies["sessionid"] = session
        yield client


def test_views_enqueue_and_the_dashboard_changes_jobs(browser):
    kept, _, awaited = (
        browser.get(url).json()["job"] for url in ("/order", "/order?regret", "/order-async")
    )
    jobs = browser.get("/admin/queue/api/jobs").json()["jobs"]
    assert sorted(job["id"] for job in jobs) == [kept, awaited]

    origin = {"Origin": str(browser.base_url).rstrip("/")}
    page = browser.post(f"/admin/queue/jobs/{kept}/cancel", headers=origin, follow_redirects=True)
    assert f">{kept}</a> is" in page.text
    assert browser.get(f"/admin/queue/api/jobs/{kept}").json()["job"]["state"] == "cancelled"
    style = browser.get("/admin/queue/static/dashboard.css")
    assert style.headers["content-type"].startswith("text/css") and len(style.text) > 1000
    browser.cookies.clear()
    assert browser.get("/admin/queue/").headers["location"].startswith("/admin/login/")


@pytest.mark.direct
async def test_an_outage_is_named_to_nobody_in_particular_and_ends(postgres):
    with postgres.whole() as url:
        direct = Site(entry_for(url))
        session = await asyncio.to_thread(direct.script, SIGN_IN)
        async with Proxy(int(direct.entry["PORT"])) as proxy:
            port = proxy.address.partition(":")[2]
            site = Site(direct.entry | {"HOST": "127.0.0.1", "PORT": port, "ATOMIC_REQUESTS": True})
            with serving(SERVERS["wsgi"], python=DJANGO, env=site.env, cwd=PROJECT) as client:
                client.cookies["sessionid"] = session

                def get(page):
                    return asyncio.to_thread(client.get, f"/admin/queue/{page}")

                with proxy.refusing():
                    down = await get("jobs")
                    assert down.status_code == 503 and "data-recovers" in down.text
                    assert port not in down.text
                    assert (await get("static/live.js")).status_code == 200
                assert "No jobs match" in (await get("jobs")).text
