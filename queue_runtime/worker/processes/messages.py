"""What a worker and its child process say to each other, exceptions included.

Messages are pickled, since both ends are this program. Whatever came from the database, such as a
job's arguments, is only ever text inside them.
"""

import contextlib
import multiprocessing  # noqa: F401  (it lets the worker find the classes of its own script)
import pickle
import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from queue_runtime.errors import QueueError
from queue_runtime.model.outcomes import Notes, Outcome
from queue_runtime.model.row import Failure, Row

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


class Protecting(NamedTuple):
    """A step that has an undo has ended, or `begins` once it is answered with `Protected`."""

    begins: bool


class Protected(NamedTuple):
    """A cancel will not kill the process before that step has ended."""


class Stepping(NamedTuple):
    """A step's function `begins`, or has ended."""

    name: str
    begins: bool


News: TypeAlias = Noted | Protecting | Stepping
"""What a process tells of an attempt that goes on."""


class Logged(NamedTuple):
    """`filters` names those of its logger that it has passed. `error` is its packed exception."""

    record: dict[str, Any]
    filters: list[str]
    error: list[bytes] | None


class Done(NamedTuple):
    """`errors` has the packed error of each job that failed, by id."""

    outcomes: list[Outcome]
    errors: dict[int, list[bytes]]
    is_spent: bool
    """Whether the process should be replaced."""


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
