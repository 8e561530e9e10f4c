"""`worker --processes`: starting worker processes, and replacing those that die.

Each child has a socket to the supervisor, on which both send lines of JSON. Down go its orders
and then requests to stop; up come its health, or the reason why it could not start.
"""

import asyncio
import contextlib
import dataclasses
import json
import logging
import signal
import socket
import subprocess
import sys
import time
from typing import Any

import click

from queue_runtime import Health
from queue_runtime.cli.probe import Pulses
from queue_runtime.cli.serving import Orders
from queue_runtime.cli.stopping import Stopping, Urgency
from queue_runtime.cli.terminal import json_of

logger = logging.getLogger("queue_runtime.cli")

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 10.0


class Supervisor:
    def __init__(self, orders: Orders, processes: int, pulses: Pulses, stopping: Stopping) -> None:
        self._orders = orders
        self._processes = processes
        self._stopping = stopping
        self._pulses = pulses
        self._children: dict[int, asyncio.subprocess.Process] = {}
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
        while not self._stopping.urgency:
            started = time.monotonic()
            code = await self._run_child(index)
            if code == 0 and (self._orders.until_idle or self._stopping.urgency):
                break
            ending = f"exited with status {code}" if code >= 0 else f"died of {_signal_name(-code)}"
            cause = self._excuses.pop(index, None) or f"worker process {index} {ending}"
            if index not in self._have_served or self._stopping.urgency:
                if -code not in (signal.SIGINT, signal.SIGTERM) or not self._stopping.urgency:
                    self._failure = self._failure or cause
                self._stopping.request(Urgency.DRAIN)
                break
            if time.monotonic() - started > _LONGEST_DELAY:
                delay = _FIRST_DELAY
            logger.error("%s; starting another in %g s", cause, delay)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.reached(Urgency.DRAIN), delay)
            delay = min(2 * delay, _LONGEST_DELAY)
        self._pulses.forget(index)

    async def _run_child(self, index: int) -> int:
        ours, theirs = socket.socketpair()
        with theirs:
            self._children[index] = child = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "queue_runtime.cli.child", str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                **_passing_on(theirs),
            )
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**24)
        telling = asyncio.create_task(self._tell(index, writer))
        hearing = asyncio.create_task(self._hear(index, reader))
        try:
            code = await child.wait()
            await asyncio.wait([hearing], timeout=0.5)  # what it forked may hold the socket open
            return code
        finally:
            telling.cancel()
            hearing.cancel()
            writer.close()
            self._pulses.record(index, None)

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
                    self._pulses.record(index, Health(**message))

    def _kill_all(self) -> None:
        for child in list(self._children.values()):
            with contextlib.suppress(ProcessLookupError):
                child.kill()


def _passing_on(link: socket.socket) -> dict[str, Any]:
    """What makes a new process inherit the socket, under the same number."""
    if sys.platform == "win32":
        link.set_inheritable(True)
        inherited = {"handle_list": [link.fileno()]}
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList=inherited)}
    return {"pass_fds": [link.fileno()]}


def _signal_name(number: int) -> str:
    return next((known.name for known in signal.Signals if known == number), f"signal {number}")
