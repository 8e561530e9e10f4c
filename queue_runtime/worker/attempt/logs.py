"""Storing the lines that handlers log. An attempt's last lines commit with it."""

import asyncio
import logging
import threading
from collections import deque
from functools import partial

from queue_runtime.client.events import logger
from queue_runtime.driver import Access
from queue_runtime.errors import Contended
from queue_runtime.operations.jobs import logs
from queue_runtime.operations.jobs.logs import Line
from queue_runtime.storage.writer import OUTAGES, Write, Writer, WriteSource
from queue_runtime.values import MAX_NAME_LENGTH, SECOND, storable
from queue_runtime.worker.attempt.attempt import Attempt

INTERVAL = 0.25
MAX_UNSTORED = 20_000
"""In an outage, the oldest lines are dropped beyond this many."""

_FORMATTER = logging.Formatter()


class JobLogs(WriteSource):
    def __init__(self, level: int, writer: Writer) -> None:
        self._level = level
        self._writer = writer
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._running: dict[Attempt, deque[Line]] = {}
        self._unstored: list[Line] = []

    def keep(self, attempt: Attempt, record: logging.LogRecord) -> None:
        """Any thread may call this."""
        if record.levelno < self._level or attempt.phase.is_over:
            return
        said = (
            round(record.created * SECOND),
            storable(record.levelname, MAX_NAME_LENGTH),
            storable(record.name, MAX_NAME_LENGTH),
            storable(_FORMATTER.format(record), logs.MAX_MESSAGE),
        )
        with self._lock:
            if not self._running:
                self._loop.call_soon_threadsafe(self._store_soon)
            attempt.lines_logged += 1
            most = min(logs.MAX_LINES * len(attempt.rows), MAX_UNSTORED)
            self._running.setdefault(attempt, deque(maxlen=most)).extend(
                Line(row.id, row.token, attempt.lines_logged, row.attempt, *said)
                for row in attempt.rows
            )

    def ended(self, attempt: Attempt) -> None:
        if attempt.lines_logged:
            self._writer.wake(self)

    def take(self) -> Write | None:
        with self._lock:
            running, self._running = self._running, {}
        lines = self._unstored + [line for some in running.values() for line in some]
        self._unstored = []
        if not lines:
            return None
        work = partial(logs.store, lines)
        return Write(work, Access.TRANSACTION, lambda _: None, partial(self._failed, lines))

    def _failed(self, lines: list[Line], error: Exception) -> None:
        if isinstance(error, (*OUTAGES, Contended)):
            self._unstored = lines[-MAX_UNSTORED:]
            self._store_soon()
        else:
            logger.warning("%d lines of job logs were not stored: %s", len(lines), error)

    def _store_soon(self) -> None:
        self._loop.call_later(INTERVAL, self._writer.wake, self)
