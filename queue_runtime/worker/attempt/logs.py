"""Keeping what handlers log with standard `logging`. An attempt's last lines commit with it."""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from queue_runtime.client.events import logger
from queue_runtime.driver import Access
from queue_runtime.errors import Contended
from queue_runtime.operations.jobs import logs
from queue_runtime.operations.jobs.logs import Line
from queue_runtime.storage.writer import OUTAGES, Write, Writer, WriteSource
from queue_runtime.values import MAX_NAME_LENGTH, SECOND, storable
from queue_runtime.worker.attempt.attempt import Attempt, current_attempt

_lock = threading.Lock()
_levels: list[int] = []
"""One for each worker of this process that keeps logs."""
_installed = ExitStack()


@contextmanager
def capturing(level: int) -> Iterator[None]:
    _set_levels(add=[level], remove=[])
    try:
        yield
    finally:
        _set_levels(add=[], remove=[level])


def _set_levels(add: list[int], remove: list[int]) -> None:
    with _lock:
        _installed.close()
        _levels.extend(add)
        for level in remove:
            _levels.remove(level)
        if _levels:
            _installed.enter_context(_letting_through(min(_levels)))
            for last in filter(_is_last, loggers()):
                last.addHandler(_HANDLER)
                _installed.callback(last.removeHandler, _HANDLER)


@contextmanager
def _letting_through(level: int) -> Iterator[None]:
    """The root logger drops INFO by default. The application's handlers go on not seeing it."""
    before = logging.root.level
    if before <= level:
        yield
        return

    def as_before(record: logging.LogRecord) -> bool:
        has_own_level = any(one.level and one.parent for one in _lineage(record.name))
        return record.levelno >= before or has_own_level

    handlers = [handler for logger in loggers() for handler in logger.handlers]
    for handler in handlers:
        handler.addFilter(as_before)
    logging.root.setLevel(level)
    try:
        yield
    finally:
        if logging.root.level == level:
            logging.root.setLevel(before)
        for handler in handlers:
            handler.removeFilter(as_before)


def loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def _lineage(name: str) -> Iterator[logging.Logger]:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        yield logger
        logger = logger.parent


def _is_last(logger: logging.Logger) -> bool:
    """Whether a record goes no further up. Each reaches exactly one such logger."""
    return not (logger.parent and logger.propagate)


def _has_other_handlers(name: str) -> bool:
    for ancestor in _lineage(name):
        if any(handler is not _HANDLER for handler in ancestor.handlers):
            return True
        if _is_last(ancestor):
            break
    return False


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        attempt = current_attempt.get()
        is_ours = record.name.partition(".")[0] == "queue_runtime"
        if attempt and attempt.services.keep_log and not is_ours:
            try:
                attempt.services.keep_log(attempt, record)
            except Exception:
                self.handleError(record)
        # With no handler, Python prints warnings. This one must not put an end to that.
        fallback = logging.lastResort
        if fallback and record.levelno >= fallback.level and not _has_other_handlers(record.name):
            fallback.handle(record)


_HANDLER = _Handler()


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
