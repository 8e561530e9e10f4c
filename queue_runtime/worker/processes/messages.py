"""What a worker and its child say to each other.

Messages are pickled, since both ends are this program. Whatever came from the database, such as a
job's arguments, is only ever text inside them.
"""

import pickle
import struct
from typing import Any, NamedTuple

from queue_runtime.model.outcomes import Notes, Outcome
from queue_runtime.model.row import Row

HEADER = struct.Struct("!Q")


def framed(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return HEADER.pack(len(body)) + body


class Orders(NamedTuple):
    """The first message. `blueprint` and `make_deps` stay pickled until imports are possible."""

    argv: list[str]
    main: dict[str, str]
    blueprint: bytes
    make_deps: bytes
    log_levels: dict[str, int]
    max_memory: int | None
    now: int | None


class Ready(NamedTuple):
    """The child has imported the tasks, and waits for a job."""


class Refused(NamedTuple):
    """The child could not start."""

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
