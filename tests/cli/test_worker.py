import contextlib
import json
import os
import re
import signal
import socket

import httpx
import pytest

from queue_runtime import Call
from tests.cli import shop
from tests.support.command_line import command_line
from tests.support.servers import CLIENT_OPTIONS
from tests.support.waiting import eventually, reaches, soon

APP = "tests.cli.shop:app"
TWO = ["--processes", 2]


def on(*cases):
    """Processes are dear, so each database gets some of the cases and not all."""
    return pytest.mark.parametrize(("db", "flags"), cases, indirect=["db"], ids=str)


@pytest.fixture
async def http():
    async with httpx.AsyncClient(**CLIENT_OPTIONS) as client:
        yield lambda port, path: client.get(f"http://127.0.0.1:{port}{path}")


async def test_until_idle_runs_the_named_queues_and_exits(cli, runtime):
    add, send = await runtime.enqueue_many([shop.add.call(2, 3), shop.send.call("ann")])
    log = (await cli.work("-q", "default=7,other", "-c", 2)).stderr
    assert "serving {'default': 7, 'other': 2}" in log
    assert ((await add.job()).result, (await send.job()).state) == (5, "available")


async def test_deps_are_entered_before_jobs_and_left_after(cli, runtime):
    shop.closed.clear()
    job = await runtime.enqueue(shop.stepped.call())
    await cli.work("--deps", "tests.cli.shop:lifespan")
    assert (await job.job()).result == {"region": "north"}
    assert shop.closed


async def test_a_plain_log_has_the_job_and_cannot_be_forged(cli, runtime):
    await runtime.enqueue(shop.send.call("ann\n2030 ERROR forged"))
    log = (await cli.work("--log-jobs")).stderr
    assert "shop: sending to ann\\n2030 ERROR forged [job=1 kind=send attempt=1]\n" in log
    assert re.search(r"completed after [\d.]+ s \[job=1 kind=send attempt=1]", log)


async def test_a_json_log_has_the_job_extras_and_tracebacks(cli, runtime):
    await runtime.enqueue_many([shop.send.call("ann"), shop.fail.call("no")])
    records = list(map(json.loads, (await cli.work("--log-format", "json")).stderr.splitlines()))
    (sent,) = [record for record in records if record["logger"] == "shop"]
    expected = {"job_id": 1, "job_kind": "send", "job_attempt": 1, "shop": "north", "level": "INFO"}
    assert sent.items() >= expected.items()
    (failed,) = [record for record in records if record["level"] == "ERROR"]
    assert failed["job_id"] == 2
    assert failed["exception"].endswith("RuntimeError: no")


DISCREET_APP = """
import logging
from queue_runtime import Runtime

runtime, log, asked = Runtime(), logging.getLogger("shop"), []

def discreet(record):
    if record.name == "shop":
        asked.append(record.msg)
        record.msg = record.msg.replace("4242", "****")
    return "password" not in record.msg

(handler := logging.FileHandler("shop.log")).addFilter(discreet)
{set_up}

@runtime.task(name="pay")
def pay() -> int:
    log.warning("card 4242")
    log.warning("password hunter2")
    return len(asked)
"""


@pytest.mark.parametrize(
    ("set_up", "is_printed"),
    [
        ("logging.getLogger().addHandler(handler)", True),
        ("log.addHandler(handler)", True),
        ("logging.basicConfig(handlers=[handler])", False),
    ],
)
async def test_the_log_hides_what_the_applications_filters_hide(
    sqlite, tmp_path, set_up, is_printed
):
    (tmp_path / "discreet.py").write_text(DISCREET_APP.format(set_up=set_up))
    job = await sqlite.runtime().enqueue(Call("pay"))
    done = command_line(sqlite.url, "worker", "discreet:runtime", "--until-idle", cwd=tmp_path)
    for log in (done.stderr, kept := (tmp_path / "shop.log").read_text()):
        assert "card 4242" not in log
        assert "hunter2" not in log
    assert ("card ****" in done.stderr, "card ****" in kept) == (is_printed, True)
    assert await job.result(0) == 2


async def test_an_app_that_cannot_be_loaded_is_a_one_line_error(offline, tmp_path, monkeypatch):
    (tmp_path / "broken_app.py").write_text("\nimport not_installed")
    (tmp_path / "named_app.py").write_text("import queue_runtime\njobs = queue_runtime.Runtime()")
    monkeypatch.syspath_prepend(tmp_path)
    for reference, cause in {
        "nosuch.app:runtime": "no module named 'nosuch.app'",
        "broken_app:runtime": f"No module named 'not_installed' ({tmp_path}/broken_app.py, line 2)",
        "named_app": "has no 'runtime'; its runtime is named_app:jobs",
        "named_app.py:queue_runtime": "is a module, not a Runtime",
        "named_app:jobs": "no database",
    }.items():
        assert cause in await offline.error("worker", reference)
    assert "not NAME or NAME=N" in await offline.error("worker", APP, "-q", "a=b", status=2)


@on(("sqlite", []), ("postgres", TWO))
async def test_the_first_signal_drains(db, runtime, start, tmp_path, flags):
    job = await runtime.enqueue(shop.wait_for.call(str(tmp_path / "go")))
    worker = await start(db, "worker", APP, "--grace", "60", *flags)
    await worker.says("is serving", times=2 if flags else 1)
    await worker.says("waiting")
    os.killpg(worker.process.pid, signal.SIGINT)  # as Ctrl-C does: to the children as well
    await worker.says("draining", times=2 if flags else 1)
    late = await runtime.enqueue(shop.add.call(1, 2))
    (tmp_path / "go").touch()
    assert await worker.exits() == 0
    assert ((await job.job()).state, (await late.job()).state) == ("completed", "available")
    assert await runtime.workers.list() == []


@on(("postgres", []), ("sqlite", TWO))
async def test_the_second_signal_stops_now_and_releases_jobs(db, runtime, start, flags):
    job = await runtime.enqueue(shop.wait_for.call("never"))
    worker = await start(db, "worker", APP, "--grace", "1h", *flags)
    await worker.says("is serving", times=2 if flags else 1)
    await worker.says("waiting")
    worker.process.terminate()
    await worker.says("draining")
    worker.process.terminate()
    assert await worker.exits() == 0
    assert (await job.job()).state == "available"


async def test_a_blocked_loop_fails_the_probe_and_cannot_outlast_signals(sqlite, start, http):
    worker = await start(sqlite, "worker", APP, "--health-port", 0, "--lease", 2)
    port = await worker.says(r"/readyz are on port (\d+)")

    async def answers(path, status):
        return (await http(port, path)).status_code == status

    await eventually(lambda: answers("/readyz", 200))
    assert await answers("/livez", 200)
    assert await answers("/other", 404)
    await sqlite.runtime().enqueue(shop.block_loop.call())
    await eventually(lambda: answers("/livez", 503))

    def signalled_to_death():
        # One that comes while another is pending may go to a thread that cannot act on it.
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker.process.pid, signal.SIGTERM)
        return worker.process.returncode is not None

    await eventually(signalled_to_death)
    assert await worker.exits() == 1
    assert "would not stop" in worker.output


async def test_a_process_that_a_handler_forks_can_be_terminated(sqlite, start):
    job = await sqlite.runtime().enqueue(shop.fork_and_terminate.call())
    worker = await start(sqlite, "worker", APP, "--until-idle")
    assert await worker.exits() == 0
    assert (await job.job()).result == -signal.SIGTERM


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_processes_share_the_work_and_exit_when_idle(db, runtime, start, tmp_path):
    jobs = await runtime.enqueue_many([shop.wait_for.call(str(tmp_path / "go"))] * 2)
    worker = await start(db, "worker", APP, "--processes", 2, "-c", 1, "--until-idle")
    await worker.says("waiting", times=2)
    (tmp_path / "go").touch()
    assert await worker.exits() == 0
    assert len({(await job.job()).result for job in jobs} - {worker.process.pid, None}) == 2


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_a_dead_process_is_replaced_and_an_orphan_stops(db, runtime, start, http):
    worker = await start(db, "worker", APP, "--processes", 1, "--health-port", 0)
    port = await worker.says(r"/readyz are on port (\d+)")

    async def ready():
        return (await http(port, "/readyz")).json()["ready"]

    await eventually(ready)
    os.kill(int(await worker.says(r"(\d+) queue_runtime: worker \S+ is serving")), signal.SIGKILL)
    await worker.says("worker process 0 died of SIGKILL; starting another")
    await reaches(await runtime.enqueue(shop.add.call(1, 2)), "completed")
    await eventually(ready)
    worker.process.kill()
    await worker.exits()
    assert "has stopped" in worker.output


async def test_processes_that_cannot_start_are_one_error_and_not_a_loop(sqlite, start):
    worker = await start(sqlite, "worker", "nosuch:runtime", "--processes", 2)
    assert await worker.exits() == 1
    assert re.fullmatch(r"Error: no module named 'nosuch'.*\n", worker.output)


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_metrics_are_served_with_no_change_to_the_app(db, runtime, start, http):
    await runtime.enqueue(Call("other", queue="far"))
    job = await runtime.enqueue(shop.add.call(1, 2))
    worker = await start(db, "worker", APP, "--metrics-port", 0)
    port = await worker.says(r"metrics are on port (\d+)")
    await soon(job.result())

    async def scraped():
        text = (await http(port, "/metrics")).text
        return 'outcomes_total{kind="add",outcome="completed",queue="default"} 1' in text and text

    assert 'queue_depth{queue="far",state="available"} 1' in await eventually(scraped)


def two_free_ports():
    """Neighbours, below the range from which other tests are given theirs."""
    for port in range(20_000, 21_000):
        with contextlib.suppress(OSError), socket.socket() as first, socket.socket() as second:
            first.bind(("127.0.0.1", port))
            second.bind(("127.0.0.1", port + 1))
            return port, port + 1
    pytest.fail("no two neighbouring ports are free")


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_each_process_serves_metrics_on_its_own_port(db, runtime, start, http):
    ports = two_free_ports()
    worker = await start(db, "worker", APP, *TWO, "--metrics-port", ports[0])
    for port in ports:
        await worker.says(f"metrics are on port {port}")
        assert (await http(port, "/metrics")).status_code == 200
