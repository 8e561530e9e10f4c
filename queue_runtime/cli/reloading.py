"""`worker --reload`: replacing the worker's processes whenever a Python file changes."""

import asyncio
import contextlib
import importlib.util
import logging
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import click

from queue_runtime.cli.stopping import Stopping, Urgency
from queue_runtime.cli.supervisor import Supervisor

logger = logging.getLogger("queue_runtime.cli")


class Reloader:
    """Each version of the code gets a supervisor, which it stops as a signal would."""

    def __init__(
        self,
        folders: Sequence[Path],
        stopping: Stopping,
        supervise: Callable[[Stopping], Supervisor],
    ) -> None:
        self._folders = folders
        self._stopping = stopping
        self._supervise = supervise
        self._version, self._outdated = Stopping(), asyncio.Event()
        stopping.before_exiting = lambda: self._version.before_exiting()

    async def run(self) -> None:
        ended = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            watching = group.create_task(self._watch(ended))
            passing_on = group.create_task(self._pass_on_signals())
            await asyncio.sleep(0)  # so that no change is missed while the first version starts
            while not (self._stopping.urgency or watching.done()):
                await self._run_version()
            ended.set()
            passing_on.cancel()
        if failure := watching.result():
            raise click.ClickException(f"cannot watch for changes: {failure}")

    async def _run_version(self) -> None:
        self._version, self._outdated = Stopping(), asyncio.Event()
        try:
            await self._supervise(self._version).run()
        except click.ClickException as error:
            logger.error("%s; waiting for a change", error.message)
        await self._outdated.wait()

    def _end_version(self, urgency: Urgency) -> None:
        self._outdated.set()
        self._version.request(urgency)

    async def _pass_on_signals(self) -> None:
        for urgency in (Urgency.DRAIN, Urgency.NOW):
            await self._stopping.reached(urgency)
            self._end_version(urgency)

    async def _watch(self, ended: asyncio.Event) -> OSError | None:
        import watchfiles

        logging.getLogger("watchfiles").setLevel(logging.WARNING)
        logger.info("watching %s", ", ".join(str(folder.resolve()) for folder in self._folders))
        try:
            async for changes in watchfiles.awatch(
                *self._folders,
                watch_filter=watchfiles.PythonFilter(),
                stop_event=ended,
                ignore_permission_denied=True,
            ):
                paths = sorted(path for _, path in changes)
                for path in paths:
                    _forget_bytecode(path)
                logger.info("%s has changed; reloading", paths[0])
                self._end_version(Urgency.DRAIN)
        except OSError as error:
            self._end_version(Urgency.DRAIN)
            return error
        return None


def _forget_bytecode(path: str) -> None:
    """Python misses an edit that keeps the file's size and comes within the same second."""
    with contextlib.suppress(OSError):
        os.remove(importlib.util.cache_from_source(path))
