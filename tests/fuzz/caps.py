"""What every input is held to: it costs little, and gives a value or an error that we worded."""

import contextlib
import signal
import sys
import traceback
from pathlib import Path

import psutil

import queue_runtime

CPU_SECONDS = 2
"""Most inputs take a millisecond. This is processor time, so a busy machine uses none of it up."""
MEMORY = 512 * 2**20


class OverTheCap(BaseException):
    """No parser's `except` catches it."""


@contextlib.contextmanager
def capped(cpu_seconds=CPU_SECONDS):
    """A signal also stops a regular expression, as long as that runs on the main thread."""

    def stop(*_):
        raise OverTheCap

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
    try:
        with _memory_capped() if sys.platform == "linux" else contextlib.nullcontext():
            yield
    except (OverTheCap, MemoryError) as error:
        raise AssertionError("the input took too much time or memory") from error
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


@contextlib.contextmanager
def _memory_capped():
    process = psutil.Process()
    before = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + MEMORY, before[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_DATA, before)


@contextlib.contextmanager
def value_or(*refusals, cpu_seconds=CPU_SECONDS):
    """Python raises `ValueError` too, so that one counts only from a `raise` of our own."""
    try:
        with capped(cpu_seconds):
            yield
    except refusals as error:
        last = traceback.extract_tb(error.__traceback__)[-1]
        is_ours = Path(queue_runtime.__file__).parent in Path(last.filename).parents
        if isinstance(error, ValueError) and not isinstance(error, queue_runtime.QueueError):
            assert is_ours and last.line.startswith("raise "), "the error is not our own"
        assert str(error)
