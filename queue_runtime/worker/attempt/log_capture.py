"""Hearing what handlers log with standard `logging`, while the application prints as before.

The root logger drops INFO by default. When we lower its level, the filtering of the application's
handlers is wrapped, so that they take no more than they did. That also tells us what their own
filters made of each record, since those may hide a secret. The application may undo all of this at
any time, as `dictConfig` does, and it is then done again.
"""

import contextlib
import copy
import logging
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from queue_runtime.worker.attempt.attempt import current_attempt

_RECHECK = 1.0
"""Seconds between looks for changes to logging's set-up that nothing announces."""


class UnlockedHandler(logging.Handler):
    """`dictConfig` takes logging's own lock and then each handler's, and ours need the first."""

    def handle(self, record: logging.LogRecord) -> bool:
        self.emit(record)
        return True


class Tripwire(logging.Handler):
    """It handles nothing. `dictConfig` and `fileConfig` close every handler as they begin."""

    is_tripped = False
    on_trip: Callable[[], None] | None = None

    def close(self) -> None:
        self.is_tripped = True
        super().close()
        if self.on_trip:
            self.on_trip()


class _Ours(int):
    """A logger's level or flag that is set here, and so can be told from the application's."""


_MUTED: Any = _Ours(False)
"""As a logger's `disabled`: its records are made and kept, but no other handler takes them."""


class _Filtering(threading.local):
    """What the application's handlers have made of this thread's latest record.

    A filter may count records or add to them, so none is asked about a record twice.
    """

    def __init__(self) -> None:
        self._record: weakref.ref[logging.LogRecord] | None = None
        self._answers: dict[logging.Handler, Any] = {}

    def ask(self, handler: logging.Handler, record: logging.LogRecord) -> Any:
        answer = _filter(handler, record)
        if _has_filters(handler):
            self._answers_for(record)[handler] = True if answer is record else answer
        return answer

    def outcome(self, record: logging.LogRecord) -> logging.LogRecord | None:
        """The record as the filters of all of its handlers leave it, or None if one hides it."""
        answers, line = self._answers_for(record), record
        handlers = filter(_has_filters, _handlers_for(record.name))
        for handler in sorted(handlers, key=lambda handler: handler not in answers):
            try:
                if handler in answers and line is record:
                    answer = answers[handler]
                else:
                    answer = _filter(handler, line := copy.copy(line))
                if not answer and _takes_level(handler, record.levelno):
                    return None
            except Exception:  # to report it would print the record
                return None
            line = answer if isinstance(answer, logging.LogRecord) else line
        return line

    def _answers_for(self, record: logging.LogRecord) -> dict[logging.Handler, Any]:
        if not self._record or self._record() is not record:
            self._record, self._answers = weakref.ref(record), {}
        return self._answers


def _has_filters(handler: logging.Handler) -> bool:
    return bool(handler.filters) or type(handler).filter is not logging.Handler.filter


def _filter(handler: logging.Handler, record: logging.LogRecord) -> Any:
    """From Python 3.12, the answer may be a record to use instead."""
    return type(handler).filter(handler, record)


def _takes_level(handler: logging.Handler, level: int) -> bool:
    """If it refuses even a blank record, its filters only choose where records go."""
    return bool(_filter(handler, logging.LogRecord("root", level, "", 0, "", (), None)))


class _Capture(UnlockedHandler):
    """One serves all of the workers in this process."""

    def __init__(self) -> None:
        super().__init__()
        self._changing = threading.RLock()
        self._levels: list[int] = []
        """One for each worker that keeps logs."""
        self._wanted_level = logging.NOTSET
        """The root's level as the application set it."""
        self._tripwire = Tripwire()
        self._disabled: set[logging.Logger] = set()
        self._recheck_at = 0.0
        self._filtering = _Filtering()

    @contextlib.contextmanager
    def at(self, level: int) -> Iterator[None]:
        with self._changing:
            if not self._levels:
                self._tripwire = Tripwire()
            self._levels.append(level)
            self._apply()
        try:
            yield
        finally:
            with self._changing:
                self._levels.remove(level)
                self._apply()

    def check(self) -> None:
        """Called before each attempt, so it is quick when nothing has changed."""
        root = logging.root
        is_undone = self._tripwire.is_tripped or root.handlers[-1:] != [self]
        is_too_high = root.level > min(self._levels, default=root.level)
        if is_undone or is_too_high or time.monotonic() > self._recheck_at:
            self._apply()

    def filtered(self, record: logging.LogRecord) -> logging.LogRecord | None:
        """For a handler that comes after the application's: what their filters have left."""
        return self._filtering.outcome(record)

    def emit(self, record: logging.LogRecord) -> None:
        attempt = current_attempt.get()
        is_ours = record.name.partition(".")[0] == "queue_runtime"
        if attempt and attempt.services.keep_log and not is_ours:
            try:
                if line := self.filtered(record):
                    attempt.services.keep_log(attempt, line)
            except Exception:
                self.handleError(record)
        # With no handler, Python prints warnings. This one must not put an end to that.
        fallback = logging.lastResort
        if fallback and record.levelno >= fallback.level and self._is_for_the_fallback(record):
            fallback.handle(record)

    def _is_for_the_fallback(self, record: logging.LogRecord) -> bool:
        is_alone = all(handler is self for handler in _handlers_for(record.name))
        return is_alone and self._is_wanted(record)

    def _filter_for(self, handler: logging.Handler, record: logging.LogRecord) -> Any:
        answer = self._filtering.ask(handler, record)
        return answer if self._is_wanted(record) else False

    def _is_wanted(self, record: logging.LogRecord) -> bool:
        """Whether the record would have been made without us."""
        if logging.getLogger(record.name).disabled is _MUTED:
            return False
        if type(logging.root.level) is not _Ours or record.levelno >= self._wanted_level:
            return True
        return any(logger.level and logger.parent for logger in _lineage(record.name))

    def _apply_soon(self) -> None:
        """For the jobs that are running. The thread waits for the lock that `dictConfig` has."""
        if self._levels:
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                threading.Thread(target=self._apply, name="queue-runtime-logs", daemon=True).start()

    def _apply(self) -> None:
        with self._changing:
            old, self._tripwire = self._tripwire, Tripwire()
            self._tripwire.on_trip = self._apply_soon
            is_on, root = bool(self._levels), logging.root
            for logger in (everyone := loggers()):
                for handler in logger.handlers:
                    if is_on and handler is not self:
                        vars(handler)["filter"] = partial(self._filter_for, handler)
                    else:
                        vars(handler).pop("filter", None)
                (logger.addHandler if is_on and _is_last(logger) else logger.removeHandler)(self)
                if self in logger.handlers[:-1]:  # a new list, as a thread may be reading the old
                    logger.handlers = sorted(logger.handlers, key=lambda handler: handler is self)
                if not is_on and logger.disabled is _MUTED:
                    logger.disabled = True
                elif is_on and old.is_tripped and logger.disabled and logger not in self._disabled:
                    logger.disabled = _MUTED  # by default, both disable every logger that exists
            self._disabled = {logger for logger in everyone if logger.disabled}
            if type(root.level) is not _Ours:
                self._wanted_level = root.level
            lowest = min([self._wanted_level, *self._levels])
            root.setLevel(self._wanted_level if lowest == self._wanted_level else _Ours(lowest))
            self._recheck_at = time.monotonic() + _RECHECK


CAPTURE = _Capture()


def loggers() -> list[logging.Logger]:
    named = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(each for each in named if isinstance(each, logging.Logger))]


def _lineage(name: str) -> Iterator[logging.Logger]:
    logger: logging.Logger | None = logging.getLogger(name)
    while logger:
        yield logger
        logger = logger.parent


def _handlers_for(name: str) -> Iterator[logging.Handler]:
    for logger in _lineage(name):
        yield from logger.handlers
        if _is_last(logger):
            return


def _is_last(logger: logging.Logger) -> bool:
    """Whether a record goes no further up. Each reaches exactly one such logger."""
    return not (logger.parent and logger.propagate)
