import signal
from pathlib import Path

import httpx
import pytest

from tests.support.processes import line_from, output_of
from tests.support.servers import CLIENT_OPTIONS
from tests.support.waiting import eventually

DEMO = Path(__file__).parents[2] / "examples" / "demo.py"


@pytest.fixture
def db(sqlite):
    return sqlite


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The demo's working and temporary folder."""
    folder = tmp_path / "demo"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


async def test_the_demo_shows_success_retry_and_cancellation(processes, folder, db, capfd):
    output = await output_of(await processes.python(DEMO))
    for line in [
        "result: 5",
        "fetch_rates, attempt 2: failed  ConnectionError",
        "fetch_rates, attempt 3: completed",
        "parse_date, attempt 2: discarded",
        "waits for the signal 'approval'",
        "result: 3 words, approved by the editor",
        "reindex, attempt 1: cancelled",
    ]:
        assert line in output
    assert capfd.readouterr().err == ""
    assert list(folder.iterdir()) == []
    assert not db.path.exists(), "QUEUE_RUNTIME_URL must not be used"


async def test_the_demo_serves_a_live_dashboard_until_ctrl_c(processes, folder, capfd):
    demo = await processes.python(DEMO, "--dashboard")
    url = httpx.URL((await line_from(demo)).split()[-1])
    assert url.host == "127.0.0.1"
    async with httpx.AsyncClient(follow_redirects=True, **CLIENT_OPTIONS) as client:
        assert "Throughput" in (await client.get(url)).text

        async def is_busy():
            counts = (await client.get(url.join("/api/overview"))).json()["counts"]
            return all(counts[state] for state in ("completed", "discarded", "running", "pending"))

        await eventually(is_busy)
    demo.send_signal(signal.SIGINT)
    await output_of(demo)
    assert capfd.readouterr().err == ""
    assert list(folder.iterdir()) == []
