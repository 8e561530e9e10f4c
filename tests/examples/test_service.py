"""examples/service.py under a real uvicorn."""

import contextlib
import signal
from pathlib import Path

import httpx

from queue_runtime import Runtime
from tests.support.cluster import free_port
from tests.support.fork_server import WEB
from tests.support.processes import Processes, line_from
from tests.support.servers import CLIENT_OPTIONS
from tests.support.waiting import eventually, soon

ORDER = {"id": 1, "email": "ada@example.com"}

# `uvicorn examples.service:app`, but it says whether the lifespan changed a signal's handler, and
# the mail for order 2 never ends.
SERVER = """
    import contextlib, signal, uvicorn

    sys.path.insert(0, sys.argv[1])
    from examples import service
    from examples.service import app, lifespan, send_mail

    service.send_mail = lambda id: asyncio.Event().wait() if id == 2 else send_mail(id)

    def handlers():
        return [signal.getsignal(number) for number in signal.valid_signals()]

    @contextlib.asynccontextmanager
    async def watched(app):
        before = handlers()
        async with lifespan(app):
            say("untouched" if handlers() == before else "changed")
            yield
        say("untouched" if handlers() == before else "changed")

    app.router.lifespan_context = watched
    uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
"""


@contextlib.asynccontextmanager
async def service(folder, url):
    processes, port = Processes(folder, url, WEB), free_port()
    client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", **CLIENT_OPTIONS)

    async def listening():
        with contextlib.suppress(httpx.ConnectError):
            return (await client.get("/orders/404")).status_code == 404

    try:
        root = Path(__file__).parents[2]
        server = await processes.script(SERVER, root, port)
        assert await line_from(server) == "untouched"
        await eventually(listening)
        yield server, client
    finally:
        await client.aclose()
        await processes.kill_all()


async def test_receipts_commit_with_their_orders_and_sigterm_releases_the_running_one(
    whole_db_url, tmp_path
):
    url = whole_db_url
    async with service(tmp_path, url) as (server, client), Runtime(url) as runtime:

        async def status_once(id, words):
            async def check():
                status = (await client.get(f"/orders/{id}")).json()
                return words in status["receipt_job"] and status

            return await eventually(check)

        export = (await client.post("/exports?pages=2")).json()
        updates = (await client.get(f"/exports/{export}")).text.split("\n\n")
        assert updates[-2] == 'data: {"state": "completed", "share": 1.0, "ended": true}'
        await runtime.jobs.delete(export)

        answers = [await client.post("/orders", json=ORDER | {"id": id}) for id in (1, 1, 2)]
        assert [answer.status_code for answer in answers] == [201, 409, 201]
        await status_once(1, "completed")  # this answer may have read the order a moment earlier
        assert (await status_once(1, "completed"))["receipt_sent"]
        assert not (await status_once(2, "is running"))["receipt_sent"]

        server.send_signal(signal.SIGTERM)
        assert await line_from(server) == "untouched"
        assert await soon(server.wait()) in (0, -signal.SIGTERM)  # uvicorn raises it again
        jobs = [(job.state, job.attempt, job.errors) for job in await runtime.jobs.list()]
        assert jobs == [("completed", 1, []), ("available", 0, [])]
        assert await runtime.workers.list() == []
