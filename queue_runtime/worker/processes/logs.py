"""Carrying a child process's log records to the handlers of its worker."""

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

import msgspec

from queue_runtime.model.row import Failure
from queue_runtime.worker.attempt.log_capture import Tripwire, UnlockedHandler, loggers
from queue_runtime.worker.processes.messages import Logged, pack_error, unpack_error

_FORMATTER = logging.Formatter()


def levels() -> dict[str, int]:
    return {logger.name: int(logger.level) for logger in loggers() if logger.level}


class LogForwarder(UnlockedHandler):
    """In a child process, it sends every record to the worker."""

    def __init__(self, send: Callable[[Logged], None]) -> None:
        super().__init__()
        self._send = send
        self._pid = os.getpid()

    def take_over(self, levels: dict[str, int]) -> None:
        """Handlers that the application's import has set up would write each record again."""
        for logger in loggers():
            logger.handlers, logger.propagate = [], True
            logger.setLevel(logging.NOTSET)
        for name, level in levels.items():
            logging.getLogger(name).setLevel(level)
        logging.root.addHandler(self)

    def remember(self) -> None:
        """Logging is now set up as each job should find it."""
        logging.root.addHandler(self)
        self._set_up = {
            logger: (list(logger.handlers), logger.propagate, logger.disabled, logger.level)
            for logger in loggers()
        }
        self._root_level = logging.root.level
        self._tripwire = Tripwire()

    def restore(self) -> None:
        """A job may have set logging up anew."""
        root = logging.root
        if self._tripwire.is_tripped or self not in root.handlers or root.level != self._root_level:
            for logger in loggers():
                before = self._set_up.get(logger, ([], True, False, logging.NOTSET))
                logger.handlers, logger.propagate, logger.disabled, logger.level = before
            root.setLevel(root.level)  # which makes each logger work out its own again
            self.remember()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() == self._pid:
                self._send(_packed(record))
            elif logging.lastResort:  # a job has forked, and two writers would garble the link
                logging.lastResort.handle(record)
        except Exception:
            self.handleError(record)


def _packed(record: logging.LogRecord) -> Logged:
    fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
    error = None
    if record.exc_info:
        fields["exc_text"] = record.exc_text or _FORMATTER.formatException(record.exc_info)
        error = None if record.exc_info[1] is None else pack_error(record.exc_info[1])
    filters = [_name_of(each) for each in logging.getLogger(record.name).filters]
    return Logged({name: _plain(value) for name, value in fields.items()}, filters, error)


def _plain(value: object) -> object:
    if type(value) in (str, int, float, bool, type(None)):
        return value
    try:
        return msgspec.to_builtins(value, enc_hook=str)
    except Exception:
        return repr(value)


def _name_of(filter: object) -> str:
    """Without its module, since the worker's script has another name in a child process."""
    return getattr(filter, "__qualname__", type(filter).__qualname__)


def handle(logged: Logged) -> None:
    """In the worker. Of its logger's filters, only those that the process lacks are left to run."""
    with contextlib.suppress(Exception, SystemExit):  # the application's filters and handlers
        record = logging.makeLogRecord(logged.record)
        if not (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            return
        if logged.error is not None:
            text = record.exc_text or ""
            error = unpack_error(logged.error, Failure(text.rpartition("\n")[2], text))
            record.exc_info = type(error), error, None
        left = logging.Filterer()
        for each in logger.filters:
            if _name_of(each) in logged.filters:
                logged.filters.remove(_name_of(each))
            else:
                left.addFilter(each)
        passed: Any = left.filter(record)
        if passed:
            logger.callHandlers(passed if isinstance(passed, logging.LogRecord) else record)
