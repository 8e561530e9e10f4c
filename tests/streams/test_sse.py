"""Server-sent events from a real server, for Starlette and for Django under ASGI and WSGI."""

import asyncio
import json

import httpx
import pytest
from starlette.applications import Starlette
from starlette.routing import Route

from queue_runtime import Constant, Context, Handle
from queue_runtime.sse import starlette_response
from tests.dashboard.browsing import serving
from tests.support.cluster import free_port
from tests.support.processes import line_from
from tests.support.servers import CLIENT_OPTIONS
from tests.support.statements import containing, record_transactions
from tests.support.waiting import eventually, soon

TRICKY = "<script>\r\n\nevent: end\ndata: \u2028x"
DJANGO = """
    import django.conf, django.urls, uvicorn
    from django.core.asgi import get_asgi_application
    from django.core.signals import request_finished
    from django.core.wsgi import get_wsgi_application
    from socketserver import ThreadingMixIn
    from wsgiref.simple_server import WSGIServer, make_server
    from queue_runtime.sse import django_response

    runtime = Runtime()
    django.conf.settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["127.0.0.1"],
        SECRET_KEY="test",
        MIDDLEWARE=["django.middleware.gzip.GZipMiddleware"],
    )

    def events(request, id):
        return django_response(request, Handle(runtime, id), ping=0.05)

    def finished(**_):
        say("finished")

    urlpatterns = [django.urls.path("<int:id>", events)]
    request_finished.connect(finished)
    kind, port = sys.argv[1], int(sys.argv[2])
    if kind == "asgi":
        uvicorn.run(get_asgi_application(), host="127.0.0.1", port=port, log_level="error")
    else:
        class Server(ThreadingMixIn, WSGIServer):
            pass

        make_server("127.0.0.1", port, get_wsgi_application(), Server).serve_forever()
"""


@pytest.fixture
async def starlette(runtime):
    async def events(request):
        return starlette_response(request, Handle(runtime, request.path_params["id"]), ping=0.05)

    async with serving(Starlette(routes=[Route("/{id:int}", events)])) as address:
        yield address


def client_of(address):
    return httpx.AsyncClient(base_url=address, **CLIENT_OPTIONS)


async def events_of(response):
    """Each as its name, id and data. A ping is None."""
    text = ""
    async for chunk in response.aiter_text():
        *blocks, text = (text + chunk).split("\n\n")
        for block in blocks:
            fields = dict(line.split(": ", 1) for line in block.split("\n"))
            yield (
                None
                if "" in fields
                else (fields["event"], fields["id"], json.loads(fields["data"]))
            )


async def check_all_of_it(runtime, client):
    may_fail = asyncio.Event()

    @runtime.task(context=True, backoff=Constant(0))
    async def talk(ctx: Context):
        async def answer():
            await ctx.emit(TRICKY)
            if ctx.job.attempt == 1:
                await may_fail.wait()
                raise ConnectionError

        await ctx.step("answer", answer)

    async def read(id, last_id=""):
        async with client.stream("GET", f"/{id}", headers={"Last-Event-ID": last_id}) as response:
            return [event async for event in events_of(response) if event]

    id, seen = (await talk.enqueue()).id, []
    async with runtime.worker(), client.stream("GET", f"/{id}") as response:
        assert response.headers["Content-Type"].startswith("text/event-stream")
        async for event in events_of(response):
            if event:
                seen.append(event)
            elif seen:  # the quiet connection has been pinged
                may_fail.set()
    first, reset, second, end = seen
    assert first == ("message", f"{id}-1", {"value": TRICKY, "step": "answer"})
    assert reset == ("reset", f"{id}-2", {"value": None, "step": "answer"})
    assert end == ("end", "end", {"state": "completed"})
    assert await read(id) == [second, end]
    assert await read(id, first[1]) == [reset, second, end]
    for useless in ("nonsense", f"{id}-99", f"{id + 1}-1"):
        assert await read(id, useless) == [("stale", "", {}), second, end]
    assert await read(404) == [("end", "end", {"state": None})]
    assert (await client.get(f"/{id}", headers={"Last-Event-ID": "end"})).status_code == 204
    return (await talk.using(paused=True).enqueue()).id


async def test_starlette_streams_resumes_pings_and_ends(runtime, starlette, monkeypatch):
    async with client_of(starlette) as client:
        quiet = await check_all_of_it(runtime, client)
        transactions = record_transactions(monkeypatch)
        async with client.stream("GET", f"/{quiet}"):
            await eventually(lambda: containing(transactions, "stream_items"))

    async def has_stopped_reading():
        transactions.clear()
        await asyncio.sleep(0.3)  # longer than the slowest poll
        return not containing(transactions, "stream_items")

    await eventually(has_stopped_reading)


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
@pytest.mark.parametrize("kind", ["asgi", "wsgi"])
async def test_django_streams_resumes_pings_and_ends(runtime, processes, kind):
    server = await processes.script(DJANGO, kind, port := free_port())

    async def listening():
        try:
            return await client.get("/404")
        except httpx.TransportError:
            return None

    async with client_of(f"http://127.0.0.1:{port}") as client:
        await eventually(listening, patience=60)
        quiet = await check_all_of_it(runtime, client)
        for _ in range(9):  # the requests so far
            await line_from(server)
        async with client.stream("GET", f"/{quiet}") as response:
            await soon(anext(events_of(response)))
    assert await line_from(server) == "finished"
