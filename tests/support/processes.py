"""Other processes that use a test's database."""

import asyncio
import os
import sys
import textwrap

from tests.support.fork_server import PYTHON
from tests.support.waiting import soon

_PRELUDE = """
import asyncio, os, sys, time
from queue_runtime import *

def say(*words):
    print(*words, flush=True)
"""


class Processes:
    """`QUEUE_RUNTIME_URL` is set for each, and all are killed when the test ends."""

    def __init__(self, folder, url, python=PYTHON):
        self._folder = folder
        self._url = url
        self._started = []
        self._python = python
        python.prepare()

    async def script(self, source, *args, **env):
        """Run source that has all of `queue_runtime` imported, and `say` to print a line."""
        path = self._folder / f"script_{len(self._started)}.py"
        path.write_text(_PRELUDE + textwrap.dedent(source))
        return await self.python(path, *args, **env)

    async def python(self, *args, cold=False, also_imports=None, **env):
        """A `cold` one has imported nothing when it begins. `also_imports` is a folder."""
        if also_imports:
            folders = [str(also_imports), os.environ.get("PYTHONPATH")]
            env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        process = await asyncio.create_subprocess_exec(
            sys.executable if cold else self._python,
            *map(str, args),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            env={**os.environ, "QUEUE_RUNTIME_URL": self._url, **env},
        )
        self._started.append(process)
        return process

    async def kill_all(self):
        for process in self._started:
            if process.returncode is None:
                process.kill()
            await process.communicate()


async def line_from(process):
    line = await soon(process.stdout.readline())
    assert line, "the process ended without a word"
    return line.decode().strip()


async def output_of(process):
    """All that the process prints, once it has exited cleanly."""
    output, _ = await soon(process.communicate())
    assert process.returncode == 0, f"{process.returncode}: {output.decode()}"
    return output.decode()
