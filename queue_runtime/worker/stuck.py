"""Naming the handlers that block the event loop, or that were told to stop and have not."""

import asyncio
import contextlib
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping

from queue_runtime.client.events import Events, EventType, logger
from queue_runtime.worker.attempt.attempt import Attempt, Stop
from queue_runtime.worker.attempt.executor import Executor

STUCK_AFTER = 1.0
"""A handler has this many seconds to stop before it counts as stuck."""


class Stuck:
    def __init__(self, worker: str, events: Events, on_change: Callable[[], None]) -> None:
        self.attempts: set[Attempt] = set()
        self._on_change = on_change
        self._worker = worker
        self._events = events

    @property
    def job_ids(self) -> list[int]:
        return sorted(row.id for attempt in self.attempts for row in attempt.claimed)

    @property
    def warnings(self) -> list[str]:
        return sorted(map(_describe, self.attempts))

    def faults(self, slots: Mapping[str, int]) -> list[str]:
        counts = Counter(attempt.claimed[0].queue for attempt in self.attempts)
        return [
            f"every slot of queue {queue!r} is held by a stuck handler; restart the worker"
            for queue, concurrency in slots.items()
            if counts[queue] >= concurrency
        ]

    def told_to_stop(self, attempt: Attempt) -> None:
        if attempt.phase.stopped is not Stop.SHUTDOWN:  # which reports what it leaves behind
            asyncio.get_running_loop().call_later(STUCK_AFTER, self._check, attempt)

    def ended(self, attempt: Attempt) -> None:
        if attempt in self.attempts:
            self.attempts.remove(attempt)
            logger.info("job %d is no longer stuck", attempt.claimed[0].id)
            self._changed(EventType.JOB_UNSTUCK, attempt)

    def _check(self, attempt: Attempt) -> None:
        if attempt.has_protected_steps and not attempt.phase.is_over:  # it is meant to go on
            self.told_to_stop(attempt)
        elif not (attempt.phase.is_over or attempt in self.attempts):
            self.attempts.add(attempt)
            logger.warning("%s%s", _describe(attempt), _stacks(attempt))
            self._changed(EventType.JOB_STUCK, attempt)

    def _changed(self, event: EventType, attempt: Attempt) -> None:
        self._events.emit(event, attempt.claimed[0], worker=self._worker)
        self._on_change()


def _describe(attempt: Attempt) -> str:
    row, reason = attempt.claimed[0], attempt.phase.stopped
    assert reason
    return (
        f"job {row.id} ({row.kind!r}) is stuck: {reason.value}, but its handler has not stopped,"
        " and keeps its slot"
    )


def _stacks(attempt: Attempt) -> str:
    frames = sys._current_frames()
    return "".join(
        f"\nIts thread is at:\n{''.join(traceback.format_stack(frame, limit=8)).rstrip()}"
        for thread in threading.enumerate()
        if thread.name == attempt.thread_name and (frame := frames.get(thread.ident or 0))
    )


_LOOK_INTERVAL = 0.25
_BLOCKED_AFTER = 0.5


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
    while not stop.wait(_LOOK_INTERVAL):
        answered = threading.Event()
        try:
            loop.call_soon_threadsafe(answered.set)
        except RuntimeError:
            return  # the loop has been closed
        reported = False
        while not (answered.wait(_BLOCKED_AFTER) or stop.is_set() or loop.is_closed()):
            reported = reported or _report(thread)


def _report(thread: int) -> bool:
    stack = list(traceback.walk_stack(sys._current_frames().get(thread)))
    for depth, (frame, _) in enumerate(stack):
        if frame.f_code is Executor.run.__code__ and depth:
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
