"""Reporting handlers that were told to stop, and have not."""

import asyncio
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Mapping

from queue_runtime.client.events import Events, EventType
from queue_runtime.client.log import logger
from queue_runtime.worker.execution.attempt import Attempt
from queue_runtime.worker.execution.phase import Stop

AFTER = 1.0
"""A handler has this many seconds to stop before it counts as stuck."""


class Stuck:
    def __init__(self, worker: str, events: Events) -> None:
        self.attempts: set[Attempt] = set()
        self.on_change: Callable[[], None] = lambda: None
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
            asyncio.get_running_loop().call_later(AFTER, self._check, attempt)

    def ended(self, attempt: Attempt) -> None:
        if attempt in self.attempts:
            self.attempts.remove(attempt)
            logger.info("job %d is no longer stuck", attempt.claimed[0].id)
            self._changed(EventType.JOB_UNSTUCK, attempt)

    def _check(self, attempt: Attempt) -> None:
        if not attempt.phase.is_over:
            self.attempts.add(attempt)
            logger.warning("%s%s", _describe(attempt), _stacks(attempt))
            self._changed(EventType.JOB_STUCK, attempt)

    def _changed(self, event: EventType, attempt: Attempt) -> None:
        self._events.emit(event, attempt.claimed[0], worker=self._worker)
        self.on_change()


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
