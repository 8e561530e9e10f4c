"""What a worker and its child process say to each other, log records and exceptions included.

Messages are pickled, since both ends are this program. Whatever came from the database, such as a
job's arguments, is only ever text inside them.
"""

import contextlib
import logging
import multiprocessing  # noqa: F401  (it lets the worker find the classes of its own script)
import os
import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from queue_runtime.errors import QueueError
from queue_runtime.model.outcomes import Notes, Outcome
from queue_runtime.model.row import Failure, Row
from queue_runtime.worker.attempt.logs import loggers

HEADER = struct.Struct("!Q")


def framed(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class Orders(NamedTuple):
    """The first message. `spec` and `make_deps` stay pickled until imports are possible."""

    argv: list[str]
    main: dict[str, str]
    spec: bytes
    make_deps: bytes
    log_levels: dict[str, int]
    max_memory: int | None
    now: int | None


class Ready(NamedTuple):
    """The process has imported the tasks, and waits for a job."""


class Refused(NamedTuple):
    """The process could not start."""

    reason: str
    is_outage: bool


class Run(NamedTuple):
    """`now` is the time on a test's clock."""

    rows: list[Row]
    now: int | None


class Noted(NamedTuple):
    """With `at_once`, the handler waits for a `Stored`."""

    notes: Notes | None
    at_once: bool = False


class Stored(NamedTuple):
    error: Exception | None


class Logged(NamedTuple):
    record: dict[str, Any]


class Done(NamedTuple):
    """`errors` has the packed error of each job that failed, by id."""

    outcomes: list[Outcome]
    errors: dict[int, list[bytes]]
    is_bloated: bool


class RemoteTraceback(Exception):
    """The cause of such an error. Its text is the traceback in the process."""


class _Bare:
    """Unpickles as an error's class and message, without a call of its own `__init__`."""

    def __init__(self, error: BaseException) -> None:
        self._parts = type(error), str(error)

    def __reduce__(self) -> tuple[Callable[..., BaseException], tuple[object, ...]]:
        return _bare, self._parts


def _bare(cls: type[BaseException], message: str) -> BaseException:
    return cls.__new__(cls, message)


def pack_error(error: BaseException) -> list[bytes]:
    """The forms of the error that can be pickled, the fullest first."""
    forms = []
    with contextlib.suppress(Exception):
        pickled = pickle.dumps(error)
        if str(pickle.loads(pickled)) == str(error):
            forms.append(pickled)
    with contextlib.suppress(Exception):
        forms.append(pickle.dumps(_Bare(error)))
    return forms


def unpack_error(forms: list[bytes], failure: Failure) -> BaseException:
    error: BaseException = QueueError(failure.message)
    for form in forms:
        with contextlib.suppress(Exception):
            error = pickle.loads(form)
            break
    with contextlib.suppress(Exception):
        error.__cause__ = RemoteTraceback(f"\n{failure.traceback}")
    return error


_FORMATTER = logging.Formatter()


def log_levels() -> dict[str, int]:
    return {logger.name: logger.level for logger in loggers() if logger.level}


class LogForwarder(logging.Handler):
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


def handle_log(logged: Logged) -> None:
    with contextlib.suppress(Exception, SystemExit):  # the application's filters and handlers
        record = logging.makeLogRecord(logged.record)
        if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
            logger.handle(record)
