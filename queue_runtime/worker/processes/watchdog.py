"""The program that a worker starts for each child process, which starts that and watches it.

A process that is stuck in C code cannot notice that its worker has died or that it has grown too
large, and a worker that was killed cannot clean up. So a third, tiny process does both. It is run
as a script, so that it loads nothing of this library or the application.

Its lifeline is a socket to the worker. When that closes or the child process ends, the watchdog
kills the process and all that it started, writes there how it ended, and exits.
"""

import contextlib
import ctypes
import os
import selectors
import signal
import sys
import time
from collections.abc import Callable
from typing import Any

assert sys.platform != "win32"

_PR_SET_CHILD_SUBREAPER = 36
# What imports make is kept for good, so the collector need not look at it, then or at the exit.
_CHILD = """
import gc, sys
gc.disable()
sys.path[:] = sys.argv[3:]
from queue_runtime.worker.processes.inside import main
gc.freeze()
gc.enable()
main(int(sys.argv[1]), int(sys.argv[2]))
"""
_WEIGH_EVERY = 0.02
_LOOK_EVERY = 0.5
"""How often to look for new descendants, and at whether the worker lives."""


class Watchdog:
    def __init__(self, worker: int, watched: int, lifeline: int, max_memory: int) -> None:
        import psutil  # only now is it on the path

        self._gone = (psutil.Error, ProcessLookupError)
        self._self = psutil.Process()
        self._worker = worker
        self._watched = watched
        self._lifeline = lifeline
        self._max_memory = max_memory
        self._exit_code: int | None = None
        self._family = self._self.children(recursive=True)
        self._looked_at = time.monotonic()
        self._shares_due = 0.0

    def run(self) -> None:
        try:
            too_large = self._watch()
            self._kill_all()
            cause = "memory" if too_large else self._exit_code
            os.write(self._lifeline, f"\n{cause}".encode())
        finally:
            os.killpg(0, signal.SIGKILL)  # where orphans are not adopted, this finds most of them

    def _watch(self) -> bool:
        """Returns when the process has ended or must, with whether memory is the reason."""
        signalled, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        selector = selectors.DefaultSelector()  # `select` takes no descriptor above 1,023
        for descriptor in (self._lifeline, signalled):
            selector.register(descriptor, selectors.EVENT_READ)
        pause = _WEIGH_EVERY if self._max_memory else _LOOK_EVERY
        # A fork of the worker can keep the lifeline open after the worker's death.
        while self._reap() is None and os.getppid() == self._worker:
            ready = [key.fd for key, _ in selector.select(pause)]
            if signalled in ready:
                os.read(signalled, 4096)
            if self._lifeline in ready:
                if os.read(self._lifeline, 1):  # the worker wants to know where the process hangs
                    os.kill(self._watched, signal.SIGUSR2)
                    time.sleep(0.05)
                break
            if self._max_memory and self._is_too_large():
                return True
        return False

    def _is_too_large(self) -> bool:
        if time.monotonic() > self._looked_at + _LOOK_EVERY:
            self._family, self._looked_at = self._self.children(recursive=True), time.monotonic()
        sizes = self._sizes(lambda process: process.memory_info().rss)
        if max(sizes, default=0) > self._max_memory:
            return True
        if sum(sizes) <= self._max_memory or (started := time.monotonic()) < self._shares_due:
            return False
        # Forks share pages, which that sum has once for each. Their shares are slow to read, and
        # add up to too much if a process starts or ends meanwhile, so they are read again.
        is_too_large = all(sum(self._sizes(_share_of)) > self._max_memory for _ in range(3))
        self._shares_due = started + 10 * (time.monotonic() - started)
        return is_too_large

    def _sizes(self, size_of: Callable[[Any], int]) -> list[int]:
        sizes = []
        for process in self._family:
            with contextlib.suppress(*self._gone):
                sizes.append(size_of(process))
        return sizes

    def _reap(self) -> int | None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._watched:
                    self._exit_code = os.waitstatus_to_exitcode(ended[1])
        return self._exit_code

    def _kill_all(self) -> None:
        """A descendant may fork meanwhile, or be another user's and out of reach."""
        while True:
            killed = False
            for process in self._self.children(recursive=True):
                with contextlib.suppress(*self._gone):
                    if process.status() != "zombie":
                        process.kill()
                        killed = True
            if self._reap() is not None and not killed:
                return
            time.sleep(0.002)


def _share_of(process: Any) -> int:
    """Its own pages and, where the system can tell, its part of those that it shares."""
    memory = process.memory_full_info()
    return int(getattr(memory, "pss", memory.uss))


def main() -> None:
    worker, link, lifeline, max_memory = map(int, sys.argv[1:5])
    sys.path[:] = sys.argv[5:]
    if sys.platform == "linux":  # adopt orphans, so that even a daemon stays within reach
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    flags = ["-u", *["-O"] * sys.flags.optimize]
    command = [sys.executable, *flags, "-c", _CHILD, str(link), str(lifeline), *sys.path]
    watched = os.posix_spawn(sys.executable, command, os.environ)
    os.close(link)
    Watchdog(worker, watched, lifeline, max_memory).run()


if __name__ == "__main__":
    main()
