"""A deploy never costs an attempt, whichever processes it signals, and however long a job takes."""

import asyncio
import contextlib
import signal
import textwrap
import threading

import psutil
import pytest

from queue_runtime import Call, Constant
from tests.support.processes import output_of
from tests.support.waiting import eventually, reaches

APP = """
    import os, pathlib, signal, subprocess, time
    from queue_runtime import Runtime

    runtime = Runtime()

    def work(folder: str, name: str) -> str:
        if name == "default":
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        started = pathlib.Path(folder, name)
        if name.startswith("subprocess"):
            subprocess.run(["sh", "-c", 'touch "$0"; exec sleep 60', started], check=True)
        started.touch()
        while not pathlib.Path(folder, "go").exists():
            time.sleep(0.01)
        return "done"

    runtime.task(work, name="thread")
    runtime.task(work, name="process", process=True)
"""


async def serve(processes, folder, names, *options):
    """The command line's worker, once the jobs with these names are running."""
    (folder / "deployed_app.py").write_text(textwrap.dedent(APP))
    command = ["-m", "queue_runtime", "worker", "deployed_app:runtime", *options]
    worker = await processes.python(*command, also_imports=folder)
    await eventually(lambda: all((folder / name).exists() for name in names))
    return worker


async def enqueue(runtime, kind, folder, name):
    call = Call(kind, {"folder": str(folder), "name": name})
    return await runtime.enqueue(call.using(max_attempts=1))


async def test_a_signal_to_every_process_drains_and_fails_no_job(runtime, processes, tmp_path):
    kinds = {
        "plain": "process",
        "default": "process",
        "subprocess 1": "process",
        "subprocess 2": "thread",
    }
    plain, *ended = [await enqueue(runtime, kind, tmp_path, name) for name, kind in kinds.items()]
    worker = await serve(processes, tmp_path, kinds, "--grace", "60", "--pool-size", "3")
    main = psutil.Process(worker.pid)
    for process in (main, *main.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    for handle in ended:
        await reaches(handle, "available", attempt=0, errors=[])
    (tmp_path / "go").touch()
    await output_of(worker)
    await reaches(plain, "completed", attempt=1, result="done")


@pytest.mark.parametrize(
    ("db", "is_killed"), [("sqlite", False), ("postgres", True)], indirect=["db"]
)
async def test_a_thread_that_outlasts_its_process_uses_no_attempt(
    db, runtime, processes, tmp_path, is_killed
):
    handle = await enqueue(runtime, "thread", tmp_path, "slow")
    options = "--lease", "2", "--pool-size", "1", "--grace", "60" if is_killed else "0"
    worker = await serve(processes, tmp_path, ["slow"], *options)
    worker.send_signal(signal.SIGTERM)
    if is_killed:  # by a platform that is less patient than the grace
        announced = "SELECT 1 FROM queue_runtime_workers WHERE profile LIKE ?"
        await eventually(lambda: db.sql(announced, '%"is_stopping":true%'))
        worker.kill()
    await worker.wait()
    async with runtime.worker(lease=2, poll_interval=0.02):
        await reaches(handle, "available", attempt=0, errors=[], crashes=0)


async def test_what_a_stopped_worker_left_is_released_unless_it_had_timed_out(t):
    may_end = threading.Event()
    slow = t.runtime.task(lambda: may_end.wait(60), name="slow", max_attempts=1)

    @t.runtime.task(timeout=0.01, backoff=Constant(3600))
    async def deaf() -> None:
        while not may_end.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(0.01)

    calls = [slow.call(), slow.using(timeout=0.01).call(), deaf.call()]
    cut_short, hung, ignoring = await t.runtime.enqueue_many(calls)
    try:
        async with t.runtime.worker(grace=0, lease=1) as worker:
            await eventually(lambda: sum("timed out" in w for w in worker.health().warnings) == 2)
        await reaches(ignoring, "retryable", attempt=1)
        await reaches(cut_short, "running")
        await t.advance(60)
        async with t.runtime.events() as events, t.runtime.worker(["other"], lease=0.5):
            await reaches(cut_short, "available", attempt=0, errors=[], crashes=0)
            (error,) = (await reaches(hung, "discarded", attempt=1)).errors
    finally:
        may_end.set()
    assert error.message.startswith("TimeoutError")
    seen = {(event.type, event.job.id) async for event in events if event.job}
    assert ("job_released", cut_short.id) in seen and ("job_rescued", cut_short.id) not in seen
