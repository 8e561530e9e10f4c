import asyncio
import contextlib
import json
import os
import re
import signal
from pathlib import Path

import pytest
from click.testing import CliRunner

from queue_runtime.cli import main
from tests.support.fork_server import PYTHON
from tests.support.waiting import soon

ROOT = Path(__file__).parents[2]
APP = "tests.cli.shop:app"


class Cli:
    """Runs commands in this process, with `QUEUE_RUNTIME_URL` set to `url`."""

    app = APP

    def __init__(self, url):
        self._env = {"QUEUE_RUNTIME_URL": url}

    async def run(self, *args, input=None, status=0):
        result = await asyncio.to_thread(
            CliRunner(env=self._env, catch_exceptions=False).invoke,
            main,
            list(map(str, args)),
            input=input,
            color=True,  # or click would strip the escape sequences that tests look for
        )
        assert result.exit_code == status, result.output
        return result

    async def __call__(self, *args, **options):
        return (await self.run(*args, **options)).stdout

    async def json(self, *args, **options):
        return json.loads(await self(*args, "--json", **options))

    async def error(self, *args, status=1, **options):
        """The cause, which is all that a failure prints unless it is one of usage."""
        lines = (await self.run(*args, status=status, **options)).stderr.splitlines()
        assert lines[-1].startswith("Error: ")
        assert len(lines) == 1 or status == 2
        return lines[-1]

    async def work(self, *args):
        return await self.run("worker", APP, "--until-idle", *args)


@pytest.fixture
def cli(db):
    return Cli(db.url)


@pytest.fixture
def offline():
    """The command line with no database."""
    return Cli(None)


class Running:
    """A real `queue-runtime` process, with both of its streams as one."""

    def __init__(self, process):
        self.process = process
        self.output = ""

    async def says(self, pattern, times=1):
        while len(found := re.findall(pattern, self.output)) < times:
            line = await soon(self.process.stdout.readline())
            assert line, f"it ended without {pattern!r}:\n{self.output}"
            self.output += line.decode()
        return found[times - 1]

    async def exits(self):
        """Its status, once its children have gone too: they share its pipe."""
        self.output += (await soon(self.process.stdout.read())).decode()
        return await soon(self.process.wait())


@pytest.fixture
async def start():
    PYTHON.prepare()
    started = []

    async def start(db, *args, **env):
        process = await asyncio.create_subprocess_exec(
            *(PYTHON, "-m", "queue_runtime", "--url", db.url, *map(str, args)),
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            cwd=ROOT,
            env={**os.environ, **env},
            process_group=0,
        )
        started.append(process)
        return Running(process)

    yield start
    for process in started:
        if not process.stdout.at_eof():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        await process.communicate()


@pytest.fixture
async def terminal():
    """Starts a command on a pseudo-terminal. Gives it, and a function for all it has written."""
    PYTHON.prepare()
    ours, theirs = os.openpty()
    os.set_blocking(ours, False)
    written, started = bytearray(), []

    def screen():
        with contextlib.suppress(BlockingIOError):
            written.extend(os.read(ours, 2**20))
        return written.decode(errors="replace")

    async def start(db, *args):
        process = await asyncio.create_subprocess_exec(
            *(PYTHON, "-m", "queue_runtime", "--url", db.url, *map(str, args)),
            stdin=theirs,
            stdout=theirs,
            stderr=theirs,
            env={**os.environ, "TERM": "xterm", "COLUMNS": "120"},
        )
        started.append(process)
        return process, screen

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.wait()
    os.close(ours)
    os.close(theirs)
