import signal

from queue_runtime import Call
from tests.support.waiting import soon

APP = """
import asyncio
from queue_runtime import Runtime

runtime = Runtime()

@runtime.task
async def version() -> int:
    return {0}

@runtime.task
async def slow() -> int:
    print("slow has started", flush=True)
    await asyncio.sleep(1000 if {0} == 1 else 0)
    return {0}
"""


async def test_a_worker_follows_edits_survives_a_mistake_and_loses_no_job(start, sqlite, tmp_path):
    (folder := tmp_path / "code").mkdir()
    (app := folder / "edited.py").write_text(APP.format(1))
    flags = ["--reload-dir", folder, "--grace", "0.1"]
    worker = await start(sqlite, "worker", "edited", *flags, PYTHONPATH=str(folder))
    await worker.says("is serving")
    async with sqlite.runtime() as runtime:
        slow = await runtime.enqueue(Call("slow"))
        await worker.says("slow has started")
        app.write_text(APP.format(2))
        assert await soon(slow.result()) == 2
        assert (await slow.job()).attempt == 1

        app.write_text(APP.format("("))
        await worker.says("SyntaxError.*waiting for a change")
        waiting = await runtime.enqueue(Call("version"))
        app.write_text(APP.format(3))
        assert await soon(waiting.result()) == 3
    worker.process.send_signal(signal.SIGTERM)
    assert await worker.exits() == 0
    assert "Traceback" not in worker.output


async def test_reloading_until_idle_is_refused(offline):
    error = await offline.error("worker", offline.app, "--reload", "--until-idle", status=2)
    assert "leave out --until-idle" in error
