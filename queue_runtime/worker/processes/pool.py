"""A worker's child processes: keeping them alive, and lending them to attempts."""

import asyncio
import contextvars
import os
import pickle
import sys
from collections.abc import Callable, Coroutine, Iterable
from functools import partial
from typing import Any

from queue_runtime.client.loops import Loop
from queue_runtime.errors import ConfigurationError, DatabaseUnavailable
from queue_runtime.event_loop import start_task
from queue_runtime.model.process_pool import ProcessPool
from queue_runtime.worker.processes import importing, logs
from queue_runtime.worker.processes.importing import portable
from queue_runtime.worker.processes.messages import Orders, Ready, Refused
from queue_runtime.worker.processes.process import ChildProcess
from queue_runtime.worker.settings import Settings


class IdleProcesses:
    """A claim takes some before it starts, and gives back those that it found no job for."""

    def __init__(self, kinds: Iterable[str] = ()) -> None:
        self.kinds = frozenset(kinds)
        """The kinds that need a process."""
        self.count = 0
        self._waiting: set[Callable[[], None]] = set()

    def take(self, most: int) -> int:
        taken = max(min(self.count, most), 0)
        self.count -= taken
        return taken

    def add(self, count: int) -> None:
        """It is negative for a process that died while idle."""
        self.count += count
        while self.count > 0 and self._waiting:
            self._waiting.pop()()

    def when_free(self, poke: Callable[[], None]) -> None:
        self._waiting.add(poke)
        self.add(0)


EXIT_PATIENCE = 5.0
"""A process that is being replaced has this long to exit."""
STOP_PATIENCE = 0.5


class Processes:
    """With no task that needs one, it starts nothing.

    `idle` counts the idle processes, less the attempts that are claimed and have none yet.
    """

    def __init__(self, settings: Settings, clock: Callable[[], int] | None) -> None:
        self.idle = IdleProcesses(settings.in_process)
        self.loops: list[Loop] = []
        self.now: Callable[[], int | None] = clock or (lambda: None)
        self._options = settings.process_pool
        self._size = settings.pool_size
        self._is_needed = settings.processes > 0
        self.is_used = self._is_needed or settings.may_need_process
        """If jobs only may need a process, the first that does starts the pool."""
        self._filling: asyncio.Task[None] | None = None
        self._fill: Callable[[], Coroutine[Any, Any, None]]
        self._alive: set[ChildProcess] = set()
        self._idle: list[ChildProcess] = []
        self._arrived = asyncio.Event()
        self._keepers: list[asyncio.Task[None]] = []
        self._cwd: str
        self._spec: bytes
        self._make_deps: bytes

    async def start(self, spec: Callable[[ProcessPool], object], deps: object) -> None:
        """Returns when every process has imported the tasks, and raises if one could not."""
        self._fill = partial(self._start_processes, spec, deps)
        if self._is_needed:
            await self._fill()

    async def _start_processes(self, spec: Callable[[ProcessPool], object], deps: object) -> None:
        if sys.platform == "win32":
            raise ConfigurationError("tasks with process=True need Linux or macOS")
        if importing.is_child_process():
            raise ConfigurationError(f"a child process started a worker; {importing.UNGUARDED}")
        self._cwd = os.getcwd()
        self._spec = pickle.dumps(spec(self._options))
        self._make_deps = portable(self._options.deps, deps)
        first = await asyncio.gather(
            *(self._new_process() for _ in range(self._size)), return_exceptions=True
        )
        for process in first:
            if not isinstance(process, BaseException):
                self._keep(process)
        if errors := [error for error in first if isinstance(error, BaseException)]:
            raise errors[0]

    async def aclose(self) -> None:
        if self._filling:
            self._keepers.append(self._filling)
        for keeper in self._keepers:
            keeper.cancel()
        for process in self._alive:
            process.dismiss(STOP_PATIENCE if process in self._idle else 0)
        if pending := [*self._keepers, *(process.ended for process in self._alive)]:
            await asyncio.wait(pending, timeout=2 * STOP_PATIENCE)

    async def borrow(self) -> ChildProcess:
        """There is one at hand, unless it has died since the claim or the job is a suspect."""
        if not self._keepers:
            if self._filling is None or self._filling.done():
                self._filling = start_task(self._fill(), context=contextvars.Context())
            await asyncio.shield(self._filling)
        while not self._idle:
            self._arrived.clear()
            await self._arrived.wait()
        return self._idle.pop()

    def give_back(self, process: ChildProcess, is_spent: bool) -> None:
        process.jobs_run += 1
        if is_spent or process.jobs_run == self._options.max_jobs:
            process.dismiss(EXIT_PATIENCE)
        else:
            self._offer(process)

    def _offer(self, process: ChildProcess) -> None:
        if not process.ended.done():
            self._idle.append(process)
            self._arrived.set()
            self.idle.add(1)

    def _keep(self, first: ChildProcess) -> None:
        """Fill one place in the pool, with this process and then with its successors."""
        process: ChildProcess | None = first

        async def step() -> float:
            nonlocal process
            process = process or await self._new_process()
            loop.recovered()
            self._offer(process)
            await asyncio.shield(process.ended)
            process = None
            return 0

        loop = Loop(f"starting child process {len(self.loops) + 1}", step, max_backoff=10)
        self.loops.append(loop)
        self._keepers.append(start_task(loop.run()))

    async def _new_process(self) -> ChildProcess:
        process = ChildProcess(self._cwd, self._options.max_memory)
        self._alive.add(process)
        process.ended.add_done_callback(partial(self._forget, process))
        reply = await process.ask(
            Orders(
                argv=sys.argv,
                main=importing.describe_main(),
                spec=self._spec,
                make_deps=self._make_deps,
                log_levels=logs.levels(),
                max_memory=self._options.max_memory,
                now=self.now(),
            )
        )
        if type(reply) is Ready:
            return process
        process.kill()
        reason, is_outage = reply if type(reply) is Refused else (reply, False)
        error = DatabaseUnavailable if is_outage else ConfigurationError
        raise error(f"a child process could not start: {reason}")

    def _forget(self, process: ChildProcess, _: object) -> None:
        self._alive.remove(process)
        if process in self._idle:
            self._idle.remove(process)
            self.idle.add(-1)
