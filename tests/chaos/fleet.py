"""The worker and producer processes of a run."""

import asyncio
import contextlib
import json
import sys
import tempfile
from pathlib import Path

PROJECT = Path(__file__).parents[2]


class Fleet:
    """Each process leaves its ledger and its log in `folder`. `settings` go to all of them."""

    def __init__(self, folder, **settings):
        self.folder = folder
        self.started = []
        self._settings = {"folder": str(folder), "mix": None, "quota": None, **settings}
        self._acknowledged = {}
        self._readers = []

    @property
    def acknowledged(self):
        return sum(self._acknowledged.values())

    async def start(self, module, url, *, host=None, release=None, **settings):
        """With a `release`, it is that release's own module, on its own code."""
        with tempfile.NamedTemporaryFile(dir=self.folder, delete=False) as log:
            process = await asyncio.create_subprocess_exec(
                *(host.prefix if host else ()),
                release.python if release else sys.executable,
                *("-m", module, json.dumps({**self._settings, "url": url, **settings})),
                cwd=release.folder if release else PROJECT,
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                stderr=log,
            )
        Path(log.name).rename(self.folder / f"{process.pid}.log")
        self.started.append(process)
        self._readers.append(asyncio.create_task(self._count(process)))
        return process

    async def _count(self, process):
        async for line in process.stdout:
            self._acknowledged[process.pid] = int(line)

    async def stop(self, processes):
        """Ask them to stop. Gives those that did not end cleanly."""
        for process in processes:
            process.stdin.close()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*(p.wait() for p in processes)), 30)
        return [process for process in processes if process.returncode != 0]

    async def aclose(self):
        for process in self.started:
            if process.returncode is None:
                process.kill()
            process.stdin.close()
            await process.wait()
        await asyncio.gather(*self._readers)
