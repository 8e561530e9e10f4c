"""One child process, as its worker sees it."""

import asyncio
import contextlib
import contextvars
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from queue_runtime.errors import ProcessDied
from queue_runtime.event_loop import start_task
from queue_runtime.worker.processes import logs
from queue_runtime.worker.processes.messages import HEADER, Logged, News, framed

_WATCHDOG = str(Path(__file__).with_name("watchdog.py"))
_MAX_STACK = 12_000


class ChildProcess:
    """`ended` is done once the process, and all that it started, is dead."""

    def __init__(self, cwd: str, max_memory: int | None) -> None:
        self.jobs_run = 0
        self._max_memory = max_memory
        self._link, link = socket.socketpair()
        self._lifeline, lifeline = socket.socketpair()
        self._lifeline.setblocking(False)
        try:
            with link, lifeline:
                self._watchdog = _start_watchdog(link.fileno(), lifeline.fileno(), cwd, max_memory)
        except BaseException:
            self._link.close()
            self._lifeline.close()
            raise
        self._loop = asyncio.get_running_loop()
        self._writer: asyncio.Future[asyncio.StreamWriter] = self._loop.create_future()
        self._reply: asyncio.Future[Any] = self._loop.create_future()
        self._on_news: Callable[[News], None] = lambda _: None
        self._context = self._idle_context = contextvars.copy_context()
        self.ended = start_task(self._attend())

    async def ask(self, message: object, on_news: Callable[[News], None] | None = None) -> Any:
        """The process's reply, or a `ProcessDied`. Meanwhile its logs have the caller's context."""
        if self.ended.done():
            return self.ended.result()
        self._reply = self._loop.create_future()
        self._context, self._on_news = contextvars.copy_context(), on_news or self._on_news
        try:
            (await asyncio.shield(self._writer)).write(framed(message))
            return await self._reply
        finally:
            self._context = self._idle_context

    def tell(self, message: object) -> None:
        if not (writer := self._writer.result()).is_closing():
            writer.write(framed(message))

    def dismiss(self, patience: float) -> None:
        """Let it exit in good order, which flushes what it has buffered."""
        with contextlib.suppress(OSError):
            self._link.shutdown(socket.SHUT_WR)
        timer = self._loop.call_later(patience, self.kill)
        self.ended.add_done_callback(lambda _: timer.cancel())

    def kill(self, *, ask_where: bool = False) -> None:
        with contextlib.suppress(OSError):
            if ask_where:
                self._lifeline.send(b"?")
            self._lifeline.shutdown(socket.SHUT_WR)

    async def _attend(self) -> ProcessDied:
        with self._lifeline:
            reader, writer = await asyncio.open_connection(sock=self._link, limit=2**20)
            self._writer.set_result(writer)
            listening = start_task(self._listen(reader))
            try:
                # If the watchdog is itself killed, the process still holds the lifeline open.
                last_words = start_task(self._last_words())
                while not last_words.done() and self._watchdog.poll() is None:
                    await asyncio.wait([last_words], timeout=1)
                if sys.platform != "win32":
                    with contextlib.suppress(OSError):
                        os.killpg(self._watchdog.pid, signal.SIGKILL)
                report = await last_words
                while self._watchdog.poll() is None:
                    await asyncio.sleep(0.001)
                await asyncio.wait([listening], timeout=0.5)  # for what it said before it died
            finally:
                listening.cancel()
                writer.transport.abort()
        death = self._death(report)
        if not self._reply.done():
            self._reply.set_result(death)
        return death

    async def _last_words(self) -> str:
        """The process's stack if it had time to write one, and then the watchdog's line."""
        report = b""
        with contextlib.suppress(OSError):
            while chunk := await self._loop.sock_recv(self._lifeline, 65536):
                report = (report + chunk)[-_MAX_STACK:]
        return report.decode(errors="replace")

    async def _listen(self, reader: asyncio.StreamReader) -> None:
        try:
            while True:
                (size,) = HEADER.unpack(await reader.readexactly(HEADER.size))
                message = pickle.loads(await reader.readexactly(size))
                if type(message) is Logged:
                    self._context.run(logs.handle, message)
                    await asyncio.sleep(0)  # a flood of records must not hold the host's loop
                elif isinstance(message, News):
                    self._on_news(message)
                elif not self._reply.done():
                    self._reply.set_result(message)
        except Exception:  # it is on its way out, or a job has closed or written to the link
            self.dismiss(5)

    def _death(self, report: str) -> ProcessDied:
        stack, _, cause = report.rpartition("\n")
        if cause == "memory":
            how = f"was killed for using more than max_memory ({self._max_memory:,} bytes)"
        elif not cause.lstrip("-").isdigit():
            how = "was killed by SIGKILL, along with the process that watched it"
        elif (code := int(cause)) >= 0:
            how = f"exited with code {code}"
        else:
            names = {number.value: number.name for number in signal.Signals}
            how = f"was killed by {names.get(-code, -code)}"
            if how.endswith("SIGKILL"):
                how += ", as when the system runs out of memory"
        death = ProcessDied(f"the child process {how}")
        if stack := stack.strip():
            death.add_note(stack)
        return death


def _start_watchdog(
    link: int, lifeline: int, cwd: str, max_memory: int | None
) -> "subprocess.Popen[bytes]":
    """This runs a new program, so nothing of the worker's threads or locks is inherited.

    It has a session of its own, so that Ctrl-C at a terminal reaches the worker alone.
    """
    flags = ["-P", "-S", *["-O"] * sys.flags.optimize]
    arguments = map(str, (os.getpid(), link, lifeline, max_memory or 0, *sys.path))
    return subprocess.Popen(
        [sys.executable, *flags, _WATCHDOG, *arguments],
        stdin=subprocess.DEVNULL,
        cwd=cwd,
        pass_fds=(link, lifeline),
        start_new_session=True,
    )
