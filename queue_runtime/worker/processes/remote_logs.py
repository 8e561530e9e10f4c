"""A child's log records go to the worker, whose handlers treat them as its own."""

import contextlib
import logging
import os
from collections.abc import Callable
from typing import Any

import msgspec

from queue_runtime.worker.execution.log_capture import loggers
from queue_runtime.worker.processes.messages import Logged

_FORMATTER = logging.Formatter()


def levels() -> dict[str, int]:
    return {logger.name: logger.level for logger in loggers() if logger.level}


class Forwarder(logging.Handler):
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

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if os.getpid() == self._pid:
                self._send(Logged(_fields(record)))
            elif logging.lastResort:  # a job has forked, and two writers would garble the link
                logging.lastResort.handle(record)
        except Exception:
            self.handleError(record)


def _fields(record: logging.LogRecord) -> dict[str, Any]:
    fields = {**vars(record), "msg": record.getMessage(), "args": None, "exc_info": None}
    if record.exc_info:
        fields["exc_text"] = _FORMATTER.formatException(record.exc_info)
    return {name: _plain(value) for name, value in fields.items()}


def _plain(value: object) -> object:
    if type(value) in (str, int, float, bool, type(None)):
        return value
    try:
        return msgspec.to_builtins(value, enc_hook=str)
    except Exception:
        return repr(value)


def handle(logged: Logged) -> None:
    with contextlib.suppress(Exception, SystemExit):  # the application's filters and handlers
        record = logging.makeLogRecord(logged.record)
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
