"""Passing the records of standard `logging` to the attempt that made them."""

import logging
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from queue_runtime.worker.execution.attempt import current_attempt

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
            for logger in filter(_is_last, loggers()):
                logger.addHandler(_HANDLER)
                _installed.callback(logger.removeHandler, _HANDLER)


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
    for logger in _lineage(name):
        if any(handler is not _HANDLER for handler in logger.handlers):
            return True
        if _is_last(logger):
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
