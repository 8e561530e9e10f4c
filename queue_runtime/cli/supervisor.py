"""`worker --processes` and `--reload`: starting worker processes, and replacing them.

Each process has a socket to the supervisor, on which both send lines of JSON. Down go its orders
and then requests to stop; up come its health, or the reason why it could not start.
"""

import asyncio
import contextlib
import dataclasses
import importlib.util
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from queue_runtime import Health
from queue_runtime.cli.probe import Heartbeats
from queue_runtime.cli.serving import Orders
from queue_runtime.cli.stopping import Stopping, Urgency
from queue_runtime.cli.terminal import json_of

logger = logging.getLogger("queue_runtime.cli")

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 10.0


class Supervisor:
    def __init__(
        self, orders: Orders, processes: int, heartbeats: Heartbeats, stopping: Stopping
    ) -> None:
        self._orders = orders
        self._processes = processes
        self._stopping = stopping
        self._heartbeats = heartbeats
        self._running: dict[int, asyncio.subprocess.Process] = {}
        self._have_served: set[int] = set()
        self._excuses: dict[int, str] = {}
        self._failure: str | None = None
        stopping.before_exiting = self._kill_all

    async def run(self) -> None:
        await asyncio.gather(*map(self._keep_running, range(self._processes)))
        if self._failure:
            raise click.ClickException(self._failure)

    async def _keep_running(self, index: int) -> None:
        delay = _FIRST_DELAY
        self._heartbeats.expect(index)
        while not self._stopping.urgency:
            started = time.monotonic()
            code = await self._run_process(index)
            if code == 0 and (self._orders.until_idle or self._stopping.urgency):
                break
            how = f"exited with status {code}" if code >= 0 else f"died of {_signal_name(-code)}"
            cause = self._excuses.pop(index, None) or f"worker process {index} {how}"
            if index not in self._have_served or self._stopping.urgency:
                if -code not in (signal.SIGINT, signal.SIGTERM) or not self._stopping.urgency:
                    self._failure = self._failure or cause
                self._stopping.request(Urgency.DRAIN)
                break
            if time.monotonic() - started > _LONGEST_DELAY:
                delay = _FIRST_DELAY
            logger.error("%s; starting another in %g s", cause, delay)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._stopping.reached(Urgency.DRAIN)
            delay = min(2 * delay, _LONGEST_DELAY)
        self._heartbeats.forget(index)

    async def _run_process(self, index: int) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            self._running[index] = process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "queue_runtime.cli.supervised", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                **_passing_on(theirs),
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        telling = asyncio.create_task(self._tell(index, writer))
        hearing = asyncio.create_task(self._hear(index, reader))
        try:
            code = await process.wait()
            await asyncio.wait([hearing], timeout=0.5)  # what it forked may hold the socket open
            return code
        finally:
            telling.cancel()
            hearing.cancel()
            writer.close()
            self._heartbeats.record(index, None)

    async def _tell(self, index: int, writer: asyncio.StreamWriter) -> None:
        """The orders have the URL, which on a command line would show its password to `ps`."""
        port = self._orders.metrics_port
        orders = dataclasses.replace(self._orders, metrics_port=port and port + index)
        writer.write(f"{json_of(orders)}\n".encode())
        for urgency in (Urgency.DRAIN, Urgency.NOW):
            await self._stopping.reached(urgency)
            writer.write(b"%d\n" % urgency)

    async def _hear(self, index: int, reader: asyncio.StreamReader) -> None:
        with contextlib.suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                message = json.loads(await reader.readuntil())
                if isinstance(message, str):
                    self._excuses[index] = message
                else:
                    self._have_served.add(index)
                    self._heartbeats.record(index, Health(**message))

    def _kill_all(self) -> None:
        for process in list(self._running.values()):
            with contextlib.suppress(ProcessLookupError):
                process.kill()


def _passing_on(link: socket.socket) -> dict[str, Any]:
    """What makes a new process inherit the socket, under the same number."""
    if sys.platform == "win32":
        link.set_inheritable(True)
        inherited = {"handle_list": [link.fileno()]}
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList=inherited)}
    return {"pass_fds": [link.fileno()]}


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")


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
