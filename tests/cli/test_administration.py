"""queues, schedules, limits, workers, stats, migrate, doctor and dashboard."""

import asyncio
import json
import re
import signal
import socket
from contextlib import closing
from types import SimpleNamespace
from urllib.parse import urlsplit

import httpx
import pytest

from queue_runtime import Call
from tests.cli import shop
from tests.support.proxy import Proxy
from tests.support.servers import CLIENT_OPTIONS
from tests.support.waiting import eventually


@pytest.fixture
async def app(db):
    runtime = shop.app()
    async with runtime.open(db.url):
        yield runtime


async def test_queues_are_listed_paused_resumed_and_updated(cli, runtime):
    await runtime.enqueue_many([Call("a", queue="mail"), Call("a", queue="mail", delay=60)])
    assert await cli("queues", "pause", "mail") == "Queue mail is paused.\n"
    assert re.search(r"mail +paused +0 +0 +2 .* forever", await cli("queues"))
    assert "is the name right?" in await cli("queues", "pause", "mial")
    assert [q["paused"] for q in await cli.json("queues", "resume", "*")] == [False, False]
    await cli("queues", "update", "mail", "--retention", "7d", "--metadata", '{"team": "a"}')
    mail, _ = await cli.json("queues", "list")
    assert (mail["retention"], mail["metadata"]) == (7 * 86400, {"team": "a"})
    assert (mail["counts"]["available"], mail["counts"]["scheduled"]) == (1, 1)
    assert (await cli.json("queues", "update", "mail", "--keep-forever"))["retention"] is None


async def test_a_schedule_is_put_paused_triggered_and_deleted(cli, runtime):
    await cli("schedules", "put", "ping", "add", '{"a": 1}', "--every", "5m", "-q", "fast")
    await cli("schedules", "put", "night", "add", "--cron", "30 2 * * *", "--tz", "Europe/Berlin")
    await cli("schedules", "pause", "ping")
    listing = await cli("schedules")
    assert re.search(r"night +add +30 2 \* \* \* Europe/Berlin +active", listing)
    assert re.search(r"ping +add +every 5m +paused", listing)
    job = await runtime.jobs.get((await cli.json("schedules", "trigger", "ping"))["id"])
    assert (job.queue, job.args) == ("fast", {"a": 1})
    assert not (await cli.json("schedules", "resume", "ping"))["paused"]
    await cli("schedules", "delete", "ping")
    assert [schedule["name"] for schedule in await cli.json("schedules")] == ["night"]
    assert "ping" in await cli.error("schedules", "trigger", "ping")


async def test_a_limit_is_overridden_and_restored(cli):
    await cli.work()
    assert await cli("limits", "override", "exports", 0) == "Limit exports allows 0 at a time.\n"
    assert re.search(r"exports +concurrency +0 at a time +3 at a time", await cli("limits"))
    assert (await cli.json("limits", "restore", "exports"))["limit"] == 3
    rate = await cli.json("limits", "override", "api", 2.5, "--per", "1m", "--burst", 9)
    assert (rate["rate"], rate["per"], rate["burst"]) == (2.5, 60, 9)
    assert "whole number" in await cli.error("limits", "override", "exports", 1.5)


async def test_tokens_let_throttled_jobs_start(cli, app):
    await app.enqueue_many([shop.fetch.call()] * 4)
    await cli.work()
    assert [key["waiting"] for key in await cli.json("limits", "keys", "api")] == [3]
    assert "WAITING" in await cli("limits", "keys", "api")
    for words, completed in ((("reset", "api"), 2), (("add-tokens", "api", 2), 4)):
        await cli("limits", *words)
        await cli.work()
        assert await app.jobs.count(states=["completed"]) == completed


async def test_one_key_is_held_and_overridden(cli, app):
    await cli.work()
    assert await cli("limits", "hold", "api", "1h") == "Limit api is on hold.\n"
    job = await app.enqueue(shop.fetch.call())
    await cli.work()
    assert "on hold until" in await cli("jobs", "explain", job.id)
    await cli("limits", "resume", "api")
    await cli.work()
    assert (await job.job()).state == "completed"

    said = await cli("limits", "override", "exports", 9, "--key", "acme")
    assert said == "Limit exports allows 9 at a time for key acme.\n"
    assert re.search(r"acme .* 9 at a time", await cli("limits", "keys", "exports"))
    assert (await cli.json("limits", "restore", "exports", "--key", "acme"))["limit"] == 3


async def test_added_tokens_go_only_when_dropped_by_name(cli):
    await cli.work()
    await cli("limits", "add-tokens", "api", 50)
    assert [key["added"] for key in await cli.json("limits", "reset", "api")] == [50]
    assert [key["added"] for key in await cli.json("limits", "reset", "api", "--drop-added")] == [0]


async def test_workers_are_listed_and_the_leader_resigns(cli, app):
    async with app.worker({"mail": 4}) as worker, app.events() as events:
        assert re.search(rf"{worker.id} +yes +no +mail 0/4", await cli("workers"))
        assert [info["id"] for info in await cli.json("workers", "list")] == [worker.id]
        assert await cli.json("workers", "resign") == {"asked": True}
        assert (await anext(events)).type == "leader_resigned"


async def test_stats_count_jobs_and_recent_attempts(cli, app):
    await app.enqueue_many([shop.add.call(1, 2), shop.add.call(3, 4), shop.fail.call("no")])
    await cli.work()
    assert re.search(
        r"(?s)2 completed, 1 failed.*DISCARDED.*default +0 +0 +2 +1", await cli("stats")
    )
    (queue,) = (await cli.json("stats"))["queues"]
    assert (queue["counts"]["completed"], queue["counts"]["discarded"]) == (2, 1)


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_watch_prints_readings_until_interrupted(db, runtime, start):
    watch = await start(db, "stats", "--watch", "--interval", "50ms", "--json")
    await watch.says(r'"queues": \[\]')
    await runtime.enqueue(Call("a"))
    await watch.says('"available": 1')
    watch.process.send_signal(signal.SIGINT)
    assert await watch.exits() == 0
    assert json.loads(watch.output.splitlines()[-1])["queues"][0]["name"] == "default"


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_watch_outlasts_an_outage(db, runtime, start):
    async with Proxy(urlsplit(db.dsn).port) as link:
        through = SimpleNamespace(url=db.url_through(link.url))
        watch = await start(through, "stats", "--watch", "--interval", "50ms", "--json")
        await watch.says(r'"queues": \[\]')
        with link.refusing():
            await watch.says("No reading: ")
        await runtime.enqueue(Call("a"))
        await watch.says('"available": 1')


async def test_watch_redraws_a_terminal_in_place(sqlite, terminal):
    async with sqlite.runtime() as runtime:
        _, screen = await terminal(sqlite, "stats", "--watch", "--interval", "50ms")
        await eventually(lambda: "0 workers" in screen())
        await runtime.enqueue(Call("a", queue="later"))
        await eventually(lambda: "later" in screen())
    assert "\x1b[2K" in screen()


@pytest.mark.no_tables
async def test_migrate_applies_what_a_dry_run_names(cli):
    pending = (await cli.json("migrate", "--dry-run"))["pending"]
    assert pending[0] == "001_initial"
    assert "pending" in await cli.error("migrate", "--check")
    assert (await cli.json("migrate"))["applied"] == pending
    assert "Nothing to apply" in await cli("migrate")
    assert "up to date" in await cli("migrate", "--check")


@pytest.mark.no_tables
async def test_the_printed_sql_makes_a_working_database(cli, db):
    script = await cli("migrate", "--sql")
    with closing(db.connect()) as connection:
        getattr(connection, "executescript", connection.execute)(script)
        connection.commit()
    status = await cli.json("migrate", "--status")
    assert status["pending"] == []
    assert await cli.json("migrate", "--sql", "--from", status["version"]) == []
    assert await cli("enqueue", "add", '{"a": 1, "b": 2}') == "Enqueued job 1.\n"


def faults(findings, check):
    return [
        (f["state"], f["detail"]) for f in findings if f["check"] == check and f["state"] != "ok"
    ]


async def test_doctor_passes_a_healthy_installation(cli, app):
    async with app.worker():
        findings = await cli.json("doctor")
    healthy = {finding["check"] for finding in findings if finding["state"] == "ok"}
    assert healthy >= {"schema", "notifications", "workers", "jobs", "pauses"}
    if app.database.url.startswith("sqlite"):
        risks = await app.database.warnings()
        assert faults(findings, "database") == [("warning", risk) for risk in risks]


async def test_doctor_names_queues_and_kinds_that_nobody_serves(cli, app):
    await app.enqueue_many([Call("typo"), Call("a", queue="far"), Call("b", queue="far")])
    async with app.worker(leader=False):
        findings = await cli.json("doctor", status=1)
    assert faults(findings, "jobs") == [
        ("problem", "no worker on queue 'default' has the task 'typo' (1 job)"),
        ("problem", "no worker serves queue 'far' (2 jobs)"),
    ]
    assert "no worker may lead" in faults(findings, "workers")[0][1]


async def test_doctor_fails_on_warnings_only_if_strict(cli, app):
    await app.queues.pause("mail")
    await app.limits.override("exports", 0)
    assert faults(await cli.json("doctor"), "pauses") == [
        ("warning", "queue 'mail' is paused"),
        ("warning", "limit 'exports' is halted"),
    ]
    await cli.error("doctor", "--strict")


async def test_doctor_notices_that_notifications_do_not_arrive(offline, postgres, monkeypatch):
    async def deaf(*_):
        await asyncio.Event().wait()

    monkeypatch.setattr("queue_runtime_drivers.postgres.listen", deaf)
    await offline("migrate", "--url", postgres.url)
    findings = await offline.json("doctor", "--url", postgres.url)
    assert "did not arrive" in faults(findings, "notifications")[0][1]


async def test_doctor_names_an_old_transaction(offline, postgres):
    await offline("migrate", "--url", postgres.url)
    with closing(postgres.connect()) as old:
        (pid, _) = old.execute("SELECT pg_backend_pid(), txid_current()").fetchone()
        with closing(postgres.connect()) as busy:
            busy.autocommit = True
            busy.execute(
                "DO $$ BEGIN FOR i IN 1..1100 LOOP PERFORM txid_current(); COMMIT; END LOOP; END $$"
            )
        findings = await offline.json("doctor", "--url", postgres.url)
    assert any(f"backend {pid}," in detail for _, detail in faults(findings, "database"))


@pytest.mark.parametrize("db", ["postgres"], indirect=True)
async def test_the_dashboard_is_on_loopback_behind_the_token_that_it_prints(db, runtime, start):
    dashboard = await start(db, "dashboard", "--port", 0)
    address, token = await dashboard.says(r"(http://127\.0\.0\.1:\d+)/\?token=(\S{20,})")
    async with httpx.AsyncClient(base_url=address, **CLIENT_OPTIONS) as client:
        assert (await client.get("/")).status_code in (401, 403)
        assert (await client.get(f"/?token={token}", follow_redirects=True)).status_code == 200
    dashboard.process.send_signal(signal.SIGINT)
    assert await dashboard.exits() == 0
    assert dashboard.output.count(token) == 1


async def test_the_dashboard_takes_a_token_and_can_be_read_only(sqlite, start):
    job = await sqlite.runtime().enqueue(Call("a"))
    dashboard = await start(
        sqlite, "dashboard", "--port", 0, "--read-only", QUEUE_RUNTIME_DASHBOARD_TOKEN="a&b"
    )
    address = await dashboard.says(r"(http://\S+)/\?token=YOUR_TOKEN")
    headers = {"Authorization": "Bearer a&b"}
    async with httpx.AsyncClient(headers=headers, **CLIENT_OPTIONS) as client:
        assert (await client.get(f"{address}/api/jobs/{job.id}")).status_code == 200
        assert (await client.post(f"{address}/api/jobs/{job.id}/cancel")).status_code == 403
    assert (await job.job()).state == "available"
    assert not re.search("a&b|a%26b", dashboard.output)


async def test_a_port_that_is_taken_is_a_one_line_error(offline):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "already in use" in await offline.error("dashboard", "--port", port)
        assert "already in use" in await offline.error("worker", offline.app, "--health-port", port)
