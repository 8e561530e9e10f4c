"""The life of a child process: import the application, then run one attempt after another."""

import asyncio
import faulthandler
import os
import pickle
import signal
import socket
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack
from typing import Any

import psutil

from queue_runtime.arguments.functions import entered
from queue_runtime.client.connections import Connections
from queue_runtime.client.registry import Registry
from queue_runtime.errors import DatabaseUnavailable, QueueError
from queue_runtime.model.outcomes import Notes, Outcome
from queue_runtime.model.row import Row
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage.writer import Writer
from queue_runtime.worker.attempt.attempt import Attempt, Services
from queue_runtime.worker.attempt.executor import Executor
from queue_runtime.worker.attempt.outcomes import describe
from queue_runtime.worker.context import Context
from queue_runtime.worker.processes import importing, main_thread, messages, surroundings
from queue_runtime.worker.processes.logs import LogForwarder
from queue_runtime.worker.processes.messages import (
    Done,
    Noted,
    Orders,
    Protected,
    Protecting,
    Ready,
    Refused,
    Run,
    Stepping,
    Stored,
)

assert sys.platform != "win32"

PROGRESS_INTERVAL = 0.02


class Link:
    """Any thread may send, and nothing waits in a buffer for a loop that a job may be blocking."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.set_inheritable(False)
        self.socket.setblocking(True)
        self._sending = threading.RLock()

    def send(self, message: object) -> None:
        frame = messages.framed(message)
        with self._sending:
            self.socket.sendall(frame)

    def receive(self) -> Any:
        """None when the worker has no more to say."""
        try:
            (size,) = messages.HEADER.unpack(self._read(messages.HEADER.size))
            return pickle.loads(self._read(size))
        except (EOFError, ConnectionError):
            return None

    def _read(self, size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := self.socket.recv(size - len(data), socket.MSG_WAITALL)):
                raise EOFError
            data += more
        return data


class RelayedAttempt(Attempt):
    """Its notes go to the worker as they are made, so that they survive the process's death."""

    link: Link
    asked: deque[asyncio.Future[None]]
    """For each `Protecting` that the worker has yet to answer."""
    _notes: Notes | None = None
    _sent_at = 0.0

    @property
    def notes(self) -> Notes | None:
        return self._notes

    @notes.setter
    def notes(self, notes: Notes | None) -> None:
        only_progress = self._notes and notes and self._notes.metadata == notes.metadata
        self._notes = notes
        if not only_progress or time.monotonic() > self._sent_at + PROGRESS_INTERVAL:
            self.relay()

    async def protect_step(self) -> None:
        self.asked.append(answer := asyncio.get_running_loop().create_future())
        self.link.send(Protecting(begins=True))
        await asyncio.shield(answer)

    def protected_step_ended(self) -> None:
        self.link.send(Protecting(begins=False))

    def note_step(self, name: str, *, begins: bool) -> None:
        """At once, since the function may block this process's loop for as long as it runs."""
        if not self.phase.is_over:
            self.link.send(Stepping(name, begins))

    def relay(self, *, at_once: bool = False) -> None:
        if (at_once or self.unstored_notes) and not self.phase.is_over:
            self._sent_at, self.stored_notes = time.monotonic(), self._notes
            self.link.send(Noted(self._notes, at_once))


class Server:
    def __init__(
        self, link: Link, orders: Orders, forwarder: LogForwarder, signals: surroundings.StopSignals
    ) -> None:
        self.main_thread = main_thread.MainThread()
        self._forwarder = forwarder
        self._signals = signals
        self._link = link
        self._orders = orders
        self._now = orders.now
        self._executor = Executor()
        self._attempt: RelayedAttempt | None = None
        self._process = psutil.Process()
        self._storing = asyncio.Lock()
        self._stored: asyncio.Future[Stored] | None = None
        self._dismissed = asyncio.Event()

    async def serve(
        self, registry: Registry, connections: Connections, url: str, make_deps: Any
    ) -> None:
        if self._now is not None:
            connections.clock = lambda: self._now or 0
        async with AsyncExitStack() as stack:
            session = await connections.enter_block(url, migrate=False)
            stack.push_async_callback(connections.leave_block)
            writer, reads = (Writer(session.store, session.store) for _ in range(2))
            stack.push_async_callback(reads.close)
            stack.push_async_callback(writer.close)
            installation = await session.store.read(workers.installation())
            self._services = Services(
                registry=registry,
                store=session.store,
                writer=writer,
                reads=reads,
                deps=await entered(make_deps, stack),
                installation=installation or "",
                make_context=Context,
                notes_changed=self._relay_soon,
                store_notes=self._store_notes,
                is_stopping=lambda: self._signals.were_sent,
                start_thread=self.main_thread.start,
            )
            self._forwarder.remember()
            self._signals.catch()
            self._surroundings = surroundings.Surroundings()
            self._bloated_at = self._bloat_threshold()
            self._loop = asyncio.get_running_loop()
            self._loop.add_reader(self._link.socket, self._hear)
            self._link.socket.setblocking(True)  # uvloop has just changed that
            self._link.send(Ready())
            await self._dismissed.wait()

    def _bloat_threshold(self) -> float | None:
        """Halfway to the limit, so that what earlier jobs have leaked seldom fails a later one."""
        if (limit := self._orders.max_memory) is None:
            return None
        return (self._process.memory_info().rss + limit) / 2

    def _hear(self) -> None:
        match message := self._link.receive():
            case Run(rows, now):
                self._now = now
                self._start(rows)
            case Stored() if self._stored:
                self._stored.set_result(message)
            case Protected() if self._attempt:
                self._attempt.asked.popleft().set_result(None)
            case None:
                self._loop.remove_reader(self._link.socket)
                self._dismissed.set()

    def _start(self, rows: list[Row]) -> None:
        definition = self._services.registry.definitions[rows[0].kind]
        self._attempt = attempt = RelayedAttempt(rows, definition, self._services)
        attempt.link, attempt.asked = self._link, deque()
        self._executor.start([attempt], self._ended)

    def _ended(self, attempt: Attempt, outcomes: Sequence[Outcome], duration: float) -> None:
        if notes := attempt.unstored_notes:
            self._link.send(Noted(notes))
        self._attempt = None
        # The `on_error` hooks run in the worker, which also hears of what this process cannot tell.
        errors = {row.id: messages.pack_error(error) for row, error in attempt.errors}
        is_bloated = bool(self._bloated_at and self._process.memory_info().rss > self._bloated_at)
        self._forwarder.restore()
        self._signals.catch()
        is_restored = self._surroundings.restore()
        self._link.send(Done(list(outcomes), errors, is_bloated or not is_restored))

    def _relay_soon(self) -> None:
        if self._attempt:
            self._loop.call_later(PROGRESS_INTERVAL, self._attempt.relay)

    async def _store_notes(self, attempt: Attempt) -> None:
        """The worker alone writes notes, so that an older one cannot land last."""
        assert isinstance(attempt, RelayedAttempt)
        async with self._storing:
            if self._stored:  # its caller was cancelled
                await asyncio.wait([self._stored])
            if attempt.phase.is_over:
                return
            self._stored = self._loop.create_future()
            attempt.relay(at_once=True)
            if error := (await asyncio.shield(self._stored)).error:
                raise error


def main(link_descriptor: int, lifeline: int) -> None:
    signals = surroundings.StopSignals()
    signals.catch()
    link = Link(link_descriptor)
    os.set_inheritable(lifeline, False)
    faulthandler.enable(lifeline)
    faulthandler.register(signal.SIGUSR2, lifeline)
    if (orders := link.receive()) is None:
        return
    sys.argv = orders.argv
    importing.adopt_main(orders.main)
    forwarder = LogForwarder(link.send)
    forwarder.take_over(orders.log_levels)
    try:
        registry, connections, url = importing.loads(orders.spec).build()
        make_deps = importing.loads(orders.make_deps)
        forwarder.take_over(orders.log_levels)
        with ExitStack() as stack:
            for extension in registry.extensions:
                stack.enter_context(extension.around_process(is_child=True))
            server = Server(link, orders, forwarder, signals)
            server.main_thread.run(server.serve(registry, connections, url, make_deps))
    except Exception as error:
        reason = str(error) if isinstance(error, QueueError) else describe(error)
        link.send(Refused(reason, isinstance(error, DatabaseUnavailable)))
