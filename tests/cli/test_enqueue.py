from datetime import UTC, datetime, timedelta

import pytest

from tests.cli import shop
from tests.support.waiting import eventually, soon

LINES = '{"to": "Zoë"}\n{"to": "a\u2028b"}\n'


async def test_a_job_is_enqueued_with_its_arguments_and_options(cli, runtime):
    options = "-q mail --priority -2 --delay 2h --max-attempts 3 --group g --tag a --tag b --paused"
    receipt = await cli.json("enqueue", "x", '{"n": 1}', *options.split(), "--metadata", '{"k":1}')
    job = await runtime.jobs.get(receipt["id"])
    assert receipt["outcome"] == "inserted"
    assert (job.kind, job.args, job.queue, job.priority) == ("x", {"n": 1}, "mail", -2)
    assert (job.max_attempts, job.group, job.tags, job.metadata) == (3, "g", ["a", "b"], {"k": 1})
    assert job.paused
    assert job.run_at - job.created_at == timedelta(hours=2)


async def test_a_fair_key_is_given_shown_and_filtered_by(cli):
    await cli("enqueue", "x")
    await cli("enqueue", "x", "--fair-key", "acme", "--weight", "2.5")
    (job,) = await cli.json("jobs", "list", "--fair-key", "acme")
    assert (job["id"], job["fair_key"], job["weight"]) == (2, "acme", 2.5)
    assert "acme" in await cli("jobs", "show", 2)
    assert "a weight but no fair key" in await cli.error("enqueue", "x", "--weight", "2")


async def test_a_time_needs_its_zone(cli, runtime):
    assert "no time zone" in await cli.error("enqueue", "x", "--run-at", "2100-01-01", status=2)
    await cli("enqueue", "x", "--run-at", "2100-01-01T01:00+01:00")
    assert (await runtime.jobs.list())[0].run_at == datetime(2100, 1, 1, tzinfo=UTC)


@pytest.mark.parametrize("flag", ["--unique", "--unique-key=k"])
async def test_a_duplicate_is_reported(cli, flag):
    assert await cli("enqueue", "x", flag) == "Enqueued job 1.\n"
    assert "duplicate of job 1" in await cli("enqueue", "x", flag)
    summary = await cli("enqueue", "x", flag, "-f", "-", input="{}\n{}")
    assert summary == "Enqueued 0 jobs, and skipped 2 duplicates.\n"


async def test_with_the_app_its_options_and_validation_apply(cli, runtime):
    app = ("--app", cli.app)
    assert "Expected `str`" in await cli.error("enqueue", "send", '{"to": 1}', *app)
    assert "did you mean 'send'?" in await cli.error("enqueue", "sned", *app)
    await cli("enqueue", "send", '{"to": "ann"}', *app)
    assert [(job.queue, job.priority) for job in await runtime.jobs.list()] == [("mail", 3)]


async def test_wait_prints_the_result_or_fails_with_the_cause(cli, db):
    runtime = shop.app()
    async with runtime.open(db.url), runtime.worker():
        assert await cli("enqueue", "add", '{"a": 2, "b": 3}', "--wait") == "5\n"
        failing = ("fail", '{"message": "no"}', "--app", cli.app, "--wait")
        assert "RuntimeError: no" in await cli.error("enqueue", *failing)
        result = await cli.run("enqueue", "typo", "--wait", "--timeout", "10ms", status=1)
    assert "no live worker has a task named 'typo'" in result.stderr
    assert "gave up waiting" in result.stderr


async def test_files_work_as_people_save_them(cli, runtime, tmp_path):
    saved = [
        LINES.encode(),
        LINES.encode("utf-8-sig"),
        LINES.encode("utf-16"),
        LINES.replace("\n", "\r\n").encode(),
        LINES.replace("\n", "\r").encode(),
        LINES.replace("\n", " \n\n \t\n").encode(),
        LINES.replace("\n{", "\n\ufeff{").rstrip("\n").encode(),
    ]
    for data in saved:
        (tmp_path / "jobs.jsonl").write_bytes(data)
        receipts = await cli.json("enqueue", "send", "--file", tmp_path / "jobs.jsonl")
        jobs = [await runtime.jobs.get(receipt["id"]) for receipt in receipts]
        assert [job.args["to"] for job in jobs] == ["Zoë", "a\u2028b"]


async def test_a_bad_line_is_named_and_nothing_is_enqueued(cli, runtime):
    for line, cause in {
        b'{"to": "a",}': "not valid JSON at column",
        b'["a"]': "must be a JSON object",
        b'{"to": NaN}': "JSON has no nan",
        b'{"to": "a", "to": "b"}': "'to' is given twice",
        b'{"to": "Zo\xeb"}': "not UTF-8",
        b'{"to": 5}': "Expected `str`",
        b'{"a":' * 100_000: "nested too deeply",
    }.items():
        data = b'\xef\xbb\xbf{"to": "a"}\r\n\r\n%s\r\n{"to": "b"}' % line
        error = await cli.error("enqueue", "send", "--app", cli.app, "-f", "-", input=data)
        assert error.startswith("Error: line 3: ")
        assert cause in error
    assert await runtime.jobs.count() == 0


async def test_a_terminal_gets_a_progress_bar(sqlite, tmp_path, terminal):
    (tmp_path / "jobs.jsonl").write_text(LINES)
    process, screen = await terminal(sqlite, "enqueue", "send", "-f", tmp_path / "jobs.jsonl")
    await eventually(lambda: "Enqueued 2 jobs." in screen())
    assert "Reading 2 lines" in screen()
    assert await soon(process.wait()) == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("x {", "not valid JSON"),
        ("x [1]", "must be a JSON object"),
        ("x --delay soon", "not a duration"),
        ("x {} -f -", "--file cannot go with ARGS"),
        ("x --timeout 1", "--timeout needs --wait"),
        ("x -f nosuch.jsonl", "No such file"),
    ],
)
async def test_bad_usage_names_its_cause(offline, words, cause):
    assert cause in await offline.error("enqueue", *words.split(), status=2)
