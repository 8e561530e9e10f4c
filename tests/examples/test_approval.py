"""examples/approval.py under a real uvicorn, killed with a document in each stage."""

import contextlib
from pathlib import Path

import httpx

from tests.support.cluster import free_port
from tests.support.fork_server import WEB
from tests.support.processes import Processes, line_from
from tests.support.servers import CLIENT_OPTIONS
from tests.support.waiting import eventually

# The first server hangs in the stage that a document's text names, and says so.
SERVER = """
    import uvicorn

    sys.path.insert(0, sys.argv[1])
    from examples import approval

    async def hang_in(stage):
        if sys.argv[3] == "first" and stage in current_job().args["text"]:
            say(stage)
            await asyncio.Event().wait()

    async def around(ctx, call_next):
        if ctx.job.kind == approval.parse.name:
            await hang_in("parsing")
        return await call_next()

    def sleep(ctx, name, duration, sleep=Context.sleep):
        return sleep(ctx, name, 4 if "cooling" in ctx.job.args["text"] else 0)

    def wait(ctx, name, type, timeout, wait=Context.wait):
        timeout = 4 if "ignored" in ctx.job.args["text"] else timeout
        return wait(ctx, name, type, timeout=timeout)

    async def send_to_press(*args, send=approval.send_to_press) -> str:
        await hang_in("printing")
        return await send(*args)

    async def book(session, document, cents, book=approval.book):
        await book(session, document, cents)
        await session.flush()
        if cents < 0:
            await hang_in("refunding")

    Context.sleep, Context.wait = sleep, wait
    approval.send_to_press, approval.book = send_to_press, book
    approval.runtime._registry.around.append(around)
    uvicorn.run(approval.app, host="127.0.0.1", port=int(sys.argv[2]), log_level="warning")
"""


async def test_a_document_survives_a_kill_in_each_stage(whole_db_url, tmp_path):
    processes, port, ids = Processes(tmp_path, whole_db_url, WEB), free_port(), {}
    client = httpx.AsyncClient(base_url=f"http://127.0.0.1:{port}", **CLIENT_OPTIONS)

    async def start(which):
        async def listening():
            with contextlib.suppress(httpx.TransportError):
                return (await client.get("/documents/404")).status_code == 404

        server = await processes.script(SERVER, Path(__file__).parents[2], port, which)
        await eventually(listening)
        return server

    async def submit(text, *, approved=True):
        ids[text] = (await client.post("/documents", json={"text": text})).json()["id"]
        if approved:
            assert (await approve(text)).status_code == 202

    def approve(text):
        return client.post(f"/documents/{ids[text]}/review", json={"ok": True, "by": "ada"})

    async def once(text, words):
        async def check():
            status = (await client.get(f"/documents/{ids[text]}")).json()
            return words in status["now"] and status

        return await eventually(check)

    try:
        server = await start("first")
        for text in ("parsing", "printing"):
            await submit(text)
            assert await line_from(server) == text
        for text in ("reviewing", "ignored"):
            await submit(text, approved=False)
            await once(text, "waits for the signal 'review'")
        await submit("cooling")
        await once("cooling", "sleeps in 'cool off'")
        await submit("jam refunding")  # last, since on SQLite it hangs with the write lock
        assert await line_from(server) == "refunding"
        server.kill()
        await server.wait()

        await start("second")
        await approve("reviewing")
        for text in ids:
            await once(text, "completed")
        found = {text: await once(text, "completed") for text in ids}
        assert {text: (s["outcome"], s["ledger"]) for text, s in found.items()} == {
            **{text: (f"edition {id}", [5]) for text, id in ids.items()},
            "ignored": ("expired", []),
            "jam refunding": ("refunded", [10, -10]),
        }
        assert (await approve("ignored")).status_code == 409
    finally:
        await client.aclose()
        await processes.kill_all()
