"""What belongs to a whole child process, and so must not pass from one job to the next."""

import contextlib
import os
import signal
import sys
import traceback
from typing import Any

assert sys.platform != "win32"

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StopSignals:
    """A deploy may signal every process. The worker drains then, and its jobs get their grace.

    The signals are caught and not ignored, since a program that a job starts would inherit that.
    """

    def __init__(self) -> None:
        self.were_sent = False
        os.register_at_fork(after_in_child=self._stop_catching)

    def catch(self) -> None:
        self.were_sent = False
        for number in _STOP_SIGNALS:
            signal.signal(number, self._caught)
            signal.siginterrupt(number, False)

    def _caught(self, *_: object) -> None:
        self.were_sent = True

    def _stop_catching(self) -> None:
        """Or `multiprocessing` could not terminate a job's forks."""
        for number in _STOP_SIGNALS:
            if signal.getsignal(number) == self._caught:
                signal.signal(number, signal.SIG_DFL)


class Surroundings:
    """The working directory, the umask and the environment, as they were before the first job.

    A variable that a module sets as it is imported stays, since it is not imported again.
    """

    def __init__(self) -> None:
        self._directory = os.getcwd()
        self._umask = os.umask(0o077)
        os.umask(self._umask)
        self._variables = dict(os.environb)
        self._variables_changed = False
        sys.addaudithook(self._notice)

    def _notice(self, event: str, args: tuple[Any, ...]) -> None:
        if event not in ("os.putenv", "os.unsetenv"):
            return
        self._variables_changed = True
        frames = traceback.walk_stack(sys._getframe())
        if any(frame.f_globals.get("__name__") == "importlib._bootstrap" for frame, _ in frames):
            name, *value = map(os.fsencode, args)
            self._variables.pop(name, None)
            self._variables.update((name, each) for each in value)

    def restore(self) -> bool:
        """Gives False if it cannot, because the directory has gone."""
        signal.setitimer(signal.ITIMER_REAL, 0)
        os.umask(self._umask)
        if self._variables_changed:
            for name in os.environb.keys() - self._variables.keys():
                del os.environb[name]
            os.environb.update(self._variables.items() - os.environb.items())
            self._variables_changed = False
        with contextlib.suppress(OSError):
            os.chdir(self._directory)
            return True
        return False
