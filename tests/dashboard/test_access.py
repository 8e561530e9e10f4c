import pytest
from starlette.responses import Response

from queue_runtime import Call, ConfigurationError, Runtime, Unique
from queue_runtime.dashboard import create_app
from tests.dashboard.reading import text_of


@pytest.fixture
def db(sqlite):
    """Access is decided before the database is asked."""
    return sqlite


def routes(method):
    app = create_app(Runtime(), allow_anyone=True)
    paths = [r.path for r in app.routes if method in getattr(r, "methods", ())]
    assert len(paths) > 10
    return [path.replace("{id:int}", "1") for path in paths]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"read_only": True},
        {"token": ""},
        {"authorize": True},
        {"allow_anyone": "false"},
        {"token": "secret", "allow_anyone": True},
    ],
)
def test_it_must_be_told_clearly_who_may_use_it(options):
    with pytest.raises(ConfigurationError):
        create_app(Runtime(), **options)


@pytest.mark.parametrize(
    ("options", "status"), [({"token": "secret"}, 401), ({"authorize": lambda _: None}, 403)]
)
async def test_every_route_is_closed_to_strangers(runtime, connect, options, status):
    client = await connect(runtime, **options)
    for method in ("GET", "POST"):
        for path in routes(method):
            assert (await client.request(method, path)).status_code == status, path


async def test_the_token_signs_a_browser_in_and_leaves_the_address(runtime, connect):
    client = await connect(runtime, site="https://test", token="secret")
    assert (await client.get("/?token=wröng")).status_code == 401
    page = await client.get("/jobs?token=secret&kinds=a")
    assert (page.status_code, page.url) == (200, "https://test/admin/queue/jobs?kinds=a")
    cookie = page.history[0].headers["set-cookie"]
    assert "secret" not in cookie
    assert {"HttpOnly", "Secure", "SameSite=lax", "Path=/admin/queue/"} <= set(cookie.split("; "))

    other = await connect(runtime, site="https://test", token="another")
    other.cookies = client.cookies
    assert (await other.get("/")).status_code == 401


async def test_a_script_sends_the_token_as_a_bearer(runtime, connect):
    client = await connect(runtime, token="secret")
    client.headers = {"Authorization": "Bearer wrong"}
    assert (await client.get("/api/jobs")).status_code == 401
    client.headers = {"Authorization": "Bearer secret"}
    assert (await client.post("/api/queues/pause?name=mail")).status_code == 200
    assert (await runtime.queues.get("mail")).paused


def is_admin(request):
    return request.headers.get("x-user") == "admin"


async def is_admin_async(request):
    return is_admin(request)


@pytest.mark.parametrize("authorize", [is_admin, is_admin_async, lambda r: is_admin_async(r)])
async def test_authorize_decides_whether_it_is_sync_or_async(runtime, connect, authorize):
    client = await connect(runtime, authorize=authorize)
    assert (await client.get("/", headers={"x-user": "guest"})).status_code == 403
    assert (await client.get("/", headers={"x-user": "admin"})).status_code == 200


async def test_a_response_from_authorize_is_sent_instead_of_the_page(runtime, connect):
    client = await connect(runtime, authorize=lambda _: Response("sign in first", 401))
    assert text_of(await client.get("/"), 401) == "sign in first"


@pytest.mark.parametrize(
    ("headers", "allowed"),
    [
        ({"Sec-Fetch-Site": "same-origin"}, True),
        ({"Origin": "http://test"}, True),
        ({"Content-Type": "application/json"}, True),
        ({"Sec-Fetch-Site": "cross-site", "Content-Type": "application/json"}, False),
        ({"Sec-Fetch-Site": "same-site"}, False),
        ({"Origin": "http://test:8000"}, False),
        ({"Origin": "null"}, False),
        ({"Content-Type": "text/plain"}, False),
        ({}, False),
    ],
)
async def test_a_change_from_another_site_is_refused(runtime, connect, headers, allowed):
    client = await connect(runtime, allow_anyone=True)
    client.headers = headers
    response = await client.post("/api/queues/pause?name=mail")
    assert response.status_code == (200 if allowed else 403)
    assert (await runtime.queues.get("mail")).paused is allowed


async def test_a_form_never_leads_out_of_the_dashboard(runtime, connect):
    client = await connect(runtime, prefix="", allow_anyone=True)
    for referer in ["http://test//elsewhere/x", "http://elsewhere/", "http://["]:
        page = await client.post("/queues/pause?name=a", headers={"Referer": referer})
        assert page.url == "http://test/"


async def test_read_only_offers_no_change_and_accepts_none(t, connect, export):
    job = await t.runtime.enqueue(Call("a", {}, unique=Unique(key="k")))
    await t.runtime.schedules.put("ping", Call("a", {}), every=60)
    client = await connect(t.runtime, allow_anyone=True, read_only=True)
    inputs = {"confirm": "?verb=cancel&kinds=a", "job": '?kind=a&flow={"key":"k"}'}
    for path in routes("GET"):
        page = await client.get(path + inputs.get(path.rpartition("/")[2], ""))
        assert page.status_code == 200
        assert 'method="post"' not in page.text, path
    for path in routes("POST"):
        assert "This dashboard is read-only" in text_of(await client.post(path), 403)
    assert (await job.job()).state == "available"


async def test_pages_and_errors_carry_the_content_security_policy(client):
    for path in ["/", "/jobs/404", "/api/jobs"]:
        headers = (await client.get(path)).headers
        assert "default-src 'none'" in headers["content-security-policy"]
        assert "unsafe" not in headers["content-security-policy"]
        assert headers["cache-control"] == "no-store"


async def test_an_oversized_body_is_refused(client):
    assert (await client.post("/api/jobs/retry", content=b" " * 17_000_000)).status_code == 413
