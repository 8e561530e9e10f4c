"""Naming the handler that blocks the event loop."""

import asyncio
import contextlib
import sys
import threading
import traceback
from collections.abc import Iterator

from queue_runtime.client.log import logger
from queue_runtime.worker.execution.runner import Runner

INTERVAL = 0.25
THRESHOLD = 0.5


@contextlib.contextmanager
def watching() -> Iterator[None]:
    """Watch the running event loop from a thread."""
    stop = threading.Event()
    arguments = (asyncio.get_running_loop(), threading.get_ident(), stop)
    threading.Thread(
        target=_watch, args=arguments, name="queue-runtime-watchdog", daemon=True
    ).start()
    try:
        yield
    finally:
        stop.set()


def _watch(loop: asyncio.AbstractEventLoop, thread: int, stop: threading.Event) -> None:
    while not stop.wait(INTERVAL):
        answered = threading.Event()
        try:
            loop.call_soon_threadsafe(answered.set)
        except RuntimeError:
            return  # the loop has been closed
        reported = False
        while not (answered.wait(THRESHOLD) or stop.is_set() or loop.is_closed()):
            reported = reported or _report(thread)


def _report(thread: int) -> bool:
    stack = list(traceback.walk_stack(sys._current_frames().get(thread)))
    for depth, (frame, _) in enumerate(stack):
        if frame.f_code is Runner.run.__code__ and depth:
            row = frame.f_locals["attempt"].rows[0]
            calls = traceback.StackSummary.extract(reversed(stack[:depth]))
            logger.warning(
                "task %r (job %d) is blocking the event loop at %s:%s; await instead, or make the"
                " task a plain `def`, which runs in a thread\n%s",
                row.kind,
                row.id,
                calls[-1].filename,
                calls[-1].lineno,
                "".join(calls.format()).rstrip(),
            )
            return True
    return False
