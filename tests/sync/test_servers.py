"""Blocking calls under the servers that synchronous applications run on."""

import asyncio
import socket
import sys

import httpx
import pytest

from tests.support.processes import output_of
from tests.support.servers import CLIENT_OPTIONS
from tests.support.waiting import soon

APPLICATION = """
import os
from queue_runtime import Call, Runtime

runtime = Runtime()
runtime.enqueue_sync(Call("on import"))

def application(environ, start_response):
    handle = runtime.enqueue_sync(Call("view"))
    start_response("200 OK", [])
    return [f"{handle.id} {os.getpid()}".encode()]
"""


@pytest.mark.skipif(sys.platform == "win32", reason="gunicorn does not run there")
@pytest.mark.parametrize(
    "flags", ["-w 2 --preload", "--threads 4", "-k gevent", "-k gevent -w 2 --preload"]
)
async def test_under_gunicorn(runtime, tmp_path, db, flags):
    (tmp_path / "web.py").write_text(APPLICATION)
    with socket.create_server(("127.0.0.1", 0)) as listening:
        server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "gunicorn", "web", *flags.split()),
            *("--bind", f"fd://{listening.fileno()}", "--env", f"QUEUE_RUNTIME_URL={db.url}"),
            "--no-control-socket",  # so that any thread at the fork is ours, and not gunicorn's
            "--keep-alive=600",  # its gevent worker gives a first request only this long too
            pass_fds=[listening.fileno()],
            cwd=tmp_path,
            env={"HOME": str(tmp_path)},
            stderr=asyncio.subprocess.PIPE,
        )
        url = f"http://127.0.0.1:{listening.getsockname()[1]}"
    responses = []
    try:
        async with httpx.AsyncClient(**CLIENT_OPTIONS) as client:
            # gunicorn loses a signal that reaches a process before it is ready, so all must answer.
            while len({response.text.split()[1] for response in responses}) < 1 + ("-w 2" in flags):
                responses += await asyncio.gather(*(client.get(url) for _ in range(20)))
    finally:
        server.terminate()
        _, log = await soon(server.communicate())
    assert (server.returncode, b"Traceback" in log) == (0, False), log.decode()
    jobs = await runtime.jobs.list(kinds=["view"], limit=100_000)
    assert sorted(int(response.text.split()[0]) for response in responses) == [
        job.id for job in jobs
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="it counts threads in /proc")
async def test_a_hundred_greenlets_share_one_thread_and_let_each_other_run(runtime, processes):
    process = await processes.python(
        "-c",
        """if True:
        from gevent import monkey; monkey.patch_all()
        import gevent, os
        from queue_runtime import Call, Runtime

        runtime, order = Runtime(), []

        def view():
            order.append("start")
            runtime.enqueue_sync(Call("kind"))
            order.append("end")

        gevent.joinall([gevent.spawn(view) for _ in range(100)], raise_error=True)
        print(order.index("end"), len(os.listdir("/proc/self/task")))
        """,
        cold=True,
    )
    started_before_any_ended, threads = map(int, (await output_of(process)).split())
    assert started_before_any_ended > 1
    assert threads <= 4  # gevent's resolver may add some
    assert await runtime.jobs.count() == 100
