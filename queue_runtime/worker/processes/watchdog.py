"""The program that a worker starts for each child. It starts the child, and watches over it.

A child that is stuck in C code cannot notice that its worker has died or that it has grown too
large, and a worker that was killed cannot clean up. So a third, tiny process does both. It is run
as a script, so that it loads nothing of this library or the application.

Its lifeline is a socket to the worker. When that closes or the child ends, the watchdog kills the
child and all that it started, writes there how the child ended, and exits.
"""

import contextlib
import ctypes
import os
import select
import signal
import sys
import time

assert sys.platform != "win32"

_PR_SET_CHILD_SUBREAPER = 36
_CHILD = """
import sys
sys.path[:] = sys.argv[3:]
from queue_runtime.worker.processes.inside import main
main(int(sys.argv[1]), int(sys.argv[2]))
"""
_WEIGH_EVERY = 0.02
_LOOK_EVERY = 0.5
"""How often to look for new descendants, and at whether the worker lives."""


class Watchdog:
    def __init__(self, worker: int, child: int, lifeline: int, max_memory: int) -> None:
        import psutil  # only now is it on the path

        self._gone = (psutil.Error, ProcessLookupError)
        self._self = psutil.Process()
        self._worker = worker
        self._child = child
        self._lifeline = lifeline
        self._max_memory = max_memory
        self._exit_code: int | None = None
        self._family = self._self.children(recursive=True)
        self._looked_at = time.monotonic()

    def run(self) -> None:
        try:
            too_large = self._watch()
            self._kill_all()
            ending = "memory" if too_large else self._exit_code
            os.write(self._lifeline, f"\n{ending}".encode())
        finally:
            os.killpg(0, signal.SIGKILL)  # where orphans are not adopted, this finds most of them

    def _watch(self) -> bool:
        """Returns when the child has ended or must, with whether memory is the reason."""
        signalled, waker = os.pipe()
        os.set_blocking(waker, False)
        signal.set_wakeup_fd(waker)
        for number in (signal.SIGCHLD, signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        pause = _WEIGH_EVERY if self._max_memory else _LOOK_EVERY
        # A fork of the worker can keep the lifeline open after the worker's death.
        while self._reap() is None and os.getppid() == self._worker:
            ready, _, _ = select.select([self._lifeline, signalled], [], [], pause)
            if signalled in ready:
                os.read(signalled, 4096)
            if self._lifeline in ready:
                if os.read(self._lifeline, 1):  # the worker wants to know where the child hangs
                    os.kill(self._child, signal.SIGUSR2)
                    time.sleep(0.05)
                break
            if self._max_memory and self._weigh() > self._max_memory:
                return True
        return False

    def _weigh(self) -> int:
        if time.monotonic() > self._looked_at + _LOOK_EVERY:
            self._family, self._looked_at = self._self.children(recursive=True), time.monotonic()
        total = 0
        for process in self._family:
            with contextlib.suppress(*self._gone):
                total += process.memory_info().rss
        return total

    def _reap(self) -> int | None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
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


def main() -> None:
    worker, link, lifeline, max_memory = map(int, sys.argv[1:5])
    sys.path[:] = sys.argv[5:]
    if sys.platform == "linux":  # adopt orphans, so that even a daemon stays within reach
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    flags = ["-u", *["-O"] * sys.flags.optimize]
    command = [sys.executable, *flags, "-c", _CHILD, str(link), str(lifeline), *sys.path]
    child = os.posix_spawn(sys.executable, command, os.environ)
    os.close(link)
    Watchdog(worker, child, lifeline, max_memory).run()


if __name__ == "__main__":
    main()
