"""What holds for every command."""

import json
import re
import subprocess
import sys
from pathlib import Path

import click
import pytest

from queue_runtime import Call
from queue_runtime.cli import main

HOSTILE = "\x1b]0;owned\x07\x1b[2J\x9b31m\r\u202e[bold]x[/nothing]:smile:"
READS = [
    "jobs list",
    "jobs count",
    "jobs failures",
    "jobs show 1",
    "jobs explain 1",
    "jobs tree 1",
    "queues",
    "schedules",
    "limits",
    "limits keys api",
    "workers",
    "stats",
    "doctor",
    "dashboard --port 0",
    "dashboard --port 0 --app tests.cli.shop:app",
]


def commands(group=main, path=()):
    for name, command in group.commands.items():
        yield " ".join((*path, name)), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def flags(command):
    return {flag for p in command.params if isinstance(p, click.Option) for flag in p.opts}


def test_the_manual_has_every_command_and_flag_and_no_other():
    page = (Path(__file__).parents[2] / "docs/cli.md").read_text()
    sections = dict(re.findall(r"(?ms)^## ([^\n]+)\n(.*?)(?=^## |\Z)", page))
    filters = sections["jobs"].partition("| Filter |")[2]
    real = flags(main) | {"--help"}
    for name, command in commands():
        section = sections[name.split()[0]]
        if "[FILTER]" in section:
            section += filters
        assert re.search(rf"(`|queue-runtime ){name}\b", section), name
        documented = set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", section))
        assert flags(command) - {"--url", "--json"} <= documented, name
        real |= flags(command)
    assert set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", page)) <= real


def test_every_command_takes_url_and_json():
    for name, command in commands():
        assert {"--url", "--json"} <= flags(command), name


async def test_url_and_json_work_before_between_and_after_subcommands(offline, db, runtime):
    shared = ["--url", db.url, "--json"]
    for position in range(3):
        words = ["jobs", "list"]
        words[position:position] = shared
        assert json.loads(await offline(*words)) == []


async def test_the_url_option_outranks_the_environment(cli, runtime, tmp_path):
    await cli("enqueue", "add", "--url", f"sqlite:///{tmp_path}/other.db")
    assert await runtime.jobs.count() == 0


async def test_a_missing_or_empty_url_is_an_error(offline):
    assert "give --url, or set QUEUE_RUNTIME_URL" in await offline.error("stats", status=2)
    assert "empty" in await offline.error("stats", "--url", "", status=2)


async def test_a_password_is_never_shown(offline):
    url = "nosuch://ann:hunter2@localhost/db"
    assert "hunter2" not in await offline.error("stats", "--url", url)
    assert "ann:***@" in await offline.error("stats", url, status=2)
    for misplaced in ("host=h password=hunter2 dbname=d", "postgresql://h/d?password=hunter2"):
        assert "password=***" in (error := await offline.error("stats", misplaced, status=2))
        assert "hunter2" not in error


@pytest.mark.no_tables
async def test_commands_that_read_never_create_a_database(cli, db):
    for command in READS:
        assert "queue-runtime migrate" in await cli.error(*command.split()), command
    for flag in ("--status", "--dry-run", "--sql"):
        await cli("migrate", flag)
    if db.name == "sqlite":
        assert not db.path.exists()
    else:
        assert not db.sql("SELECT 1 FROM pg_namespace WHERE nspname = ?", db.schema)


async def test_an_empty_list_is_an_empty_array_or_a_sentence(cli, runtime):
    for command in ("jobs list", "jobs failures", "queues", "schedules", "limits", "workers"):
        assert await cli.json(*command.split()) == []
        assert (await cli(*command.split())).startswith("No ")


async def test_control_characters_in_job_data_never_reach_the_terminal(cli, runtime):
    failing = Call("fail", {"message": HOSTILE}, tags=[HOSTILE], metadata={HOSTILE: 1})
    await runtime.enqueue(failing.using(max_attempts=1, group=HOSTILE))
    await runtime.enqueue(Call(HOSTILE, queue=HOSTILE))
    await runtime.schedules.put(HOSTILE, Call(HOSTILE), cron="0 0 29 2 *")
    printed = [(await cli.work("--log-jobs", *flag)).output for flag in ([], ["--json"])]
    for command in (
        *("jobs list", "jobs failures", "jobs show 1", "jobs show 2", "jobs explain 1"),
        *("jobs tree 2", "queues", "schedules", "stats", "doctor"),
    ):
        for flag in ([], ["--json"]):
            status = int(command == "doctor")
            output = (await cli.run(*command.split(), *flag, status=status)).output
            assert "owned" in output, command
            printed.append(output)
    printed.append(await cli.error("schedules", "pause", f"no{HOSTILE}"))
    assert "".join(printed).replace("\n", "").isprintable()
    assert "[bold]x[/nothing]:smile:" in await cli("queues")
    assert (await cli.json("jobs", "show", 1))["args"] == {"message": HOSTILE}


@pytest.mark.parametrize(
    ("module", "command", "library"),
    [
        ("uvicorn", "dashboard", "jinja2"),
        ("prometheus_client", "worker shop --metrics-port 0", "prometheus-client"),
    ],
)
async def test_a_missing_extra_says_what_to_install(offline, monkeypatch, module, command, library):
    monkeypatch.setitem(sys.modules, module, None)
    assert f'pip install "{library}>=' in await offline.error(*command.split())


def test_starting_up_imports_no_extra_driver_or_table_library():
    source = "import sys, queue_runtime.cli; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", source], text=True).split()
    heavy = {"rich", "starlette", "uvicorn", "prometheus_client", "opentelemetry", "asyncpg"}
    assert not heavy & set(loaded)
