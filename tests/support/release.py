"""The released code, installed from this repository's history into an environment of its own."""

import asyncio
import fcntl
import json
import os
import subprocess
import sys
import textwrap
import venv
import zlib
from functools import cache
from pathlib import Path
from typing import NamedTuple

COMMITS = {1: "a3150fd", 2: "cb4d660"}
"""Each release, by the version of its schema."""
LATEST = max(COMMITS)
PROJECT = Path(__file__).parents[2]

# Each line of its input is the body of a coroutine. What that returns or raises is the reply.
_SERVANT = """
import asyncio, contextlib, json, sys, traceback
from queue_runtime import *

async def main():
    global stack
    async with contextlib.AsyncExitStack() as stack:
        while line := await asyncio.to_thread(sys.stdin.readline):
            try:
                exec(json.loads(line), globals())
                reply = {"value": await request()}
            except Exception:
                reply = {"error": traceback.format_exc()}
            print(json.dumps(reply), flush=True)

runtime = Runtime()

@runtime.task
async def echo(value: object = None) -> object:
    return value

asyncio.run(main())
"""


class NoHistory(Exception):
    pass


class Release(NamedTuple):
    """`folder` has the release's own `tests`, and no source that could hide what is installed."""

    python: Path
    folder: Path


@cache
def install(version=LATEST):
    """It is kept for later runs, and borrows its dependencies from this environment."""
    commit = COMMITS[version]
    folder = PROJECT / ".venv-released" / f"{commit}-{zlib.crc32(sys.executable.encode()):08x}"
    folder.mkdir(parents=True, exist_ok=True)
    release = Release(folder / "bin" / "python", folder)
    with folder.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "tests").exists():
            _build(release, commit)
    return release


def _build(release, commit):
    archive = subprocess.run(["git", "archive", commit], cwd=PROJECT, capture_output=True)
    if archive.returncode:
        raise NoHistory(f"the release {commit} is not in this checkout: git fetch --unshallow")
    venv.create(release.folder, clear=True, symlinks=True)
    (source := release.folder / "source").mkdir()
    subprocess.run(["tar", "-x", "-C", source], input=archive.stdout, check=True)
    pip = [sys.executable, "-m", "pip", "--python", release.python]
    subprocess.run([*pip, "install", "--quiet", "--no-deps", source], check=True)
    (packages,) = release.folder.glob("lib/*/site-packages")
    borrowed = [path for path in sys.path if path.endswith("-packages")]
    (packages / "dependencies.pth").write_text("\n".join(borrowed))
    (source / "tests").rename(release.folder / "tests")


class ReleasedError(Exception):
    """Its text is the traceback from the other process."""


class ReleasedProcess:
    """`async with ReleasedProcess(url) as old:` is a process of the release, which runs any code.

    That code has all of `queue_runtime`, a `runtime` with the task `echo`, and an exit `stack`.
    """

    def __init__(self, url, version=LATEST):
        self._url = url
        self._version = version

    async def __aenter__(self):
        release = install(self._version)
        self.process = await asyncio.create_subprocess_exec(
            *(release.python, "-c", _SERVANT),
            cwd=release.folder,
            env={**os.environ, "QUEUE_RUNTIME_URL": self._url},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            limit=2**26,
        )
        return self

    async def __aexit__(self, *exc_info):
        if self.process.returncode is None:
            self.process.kill()
        await self.process.communicate()

    async def run(self, source):
        body = textwrap.indent(textwrap.dedent(source), "    ")
        self.process.stdin.write(json.dumps(f"async def request():\n{body}").encode() + b"\n")
        reply = json.loads(await self.process.stdout.readline())
        if "error" in reply:
            raise ReleasedError(reply["error"])
        return reply["value"]

    async def start_worker(self, **options):
        """Gives its id."""
        options = {"poll_interval": 0.05, **options}
        start = f"stack.enter_async_context(runtime.worker(**{options!r}))"
        return await self.run(f"return (await {start}).id")

    async def stop_worker(self):
        await self.run("await stack.aclose()")
