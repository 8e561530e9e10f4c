"""Fitting the connections of a worker's jobs to a Postgres server.

Each job that uses the ORM opens a connection, and a worker can run more jobs than a server has
room for. So a job waits for another's to close, rather than take the last fifth of what the
server, the role or the database allows. That is left for the site.
"""

import contextlib
import logging
import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakSet

from django.db import OperationalError

from queue_runtime.worker.attempt.attempt import Attempt

logger = logging.getLogger("queue_runtime")

_LOOK_INTERVAL = 0.25
_COUNT_INTERVAL = 1.0
"""While jobs wait, one of them connects this often to see whether the server has room again."""
_PATIENCE = 60.0
"""How long a full server is tried when no job has a connection that could make room."""

_ROOM = """
    SELECT pg_backend_pid(), CAST(floor(least(
        0.8 * CAST(current_setting('max_connections') AS integer)
            - (SELECT sum(numbackends) FROM pg_stat_database),
        (SELECT 0.8 * rolconnlimit - (SELECT count(*) FROM pg_stat_activity WHERE usename = rolname)
            FROM pg_roles WHERE rolname = session_user AND rolconnlimit > 0),
        (SELECT 0.8 * datconnlimit - pg_stat_get_db_numbackends(oid)
            FROM pg_database WHERE datname = current_database() AND datconnlimit > 0)
    )) AS integer)
"""
# psycopg gives no code for a failure to connect.
_IS_FULL = re.compile(
    "too many (clients|connections)|remaining connection slots|no more connections"
)


class Applicant(Protocol):
    """A job that wants a connection. A hook that runs after its job has no `attempt`."""

    attempt: Attempt | None
    is_ending: bool

    def open_aliases(self) -> list[str]:
        """The alias of each connection that it has open."""


class Admission:
    """For one alias of `DATABASES`. One job at least is always let through."""

    def __init__(self, alias: str, close_idle: Callable[[], None]) -> None:
        self._alias = alias
        self._close_idle = close_idle
        self._lock = threading.Lock()
        self._open: WeakSet[Any] = WeakSet()
        self._opening = 0
        self._limit = 1.0
        self._counted_at = self._warned_at = -math.inf
        self._waiting: deque[threading.Event] = deque()
        self._favoured: Applicant | None = None

    def connect(self, job: Applicant, connect: Callable[[], Any]) -> Any:
        """A psycopg connection. The wait for it is not counted against the job's timeout."""
        last_hope = time.monotonic() + _PATIENCE
        with job.attempt.timeout_paused() if job.attempt else contextlib.nullcontext():
            while True:
                is_favoured = self._wait_for_room(job)
                try:
                    if connection := self._try(connect, is_favoured):
                        return connection
                except Exception as error:
                    if self._connected():
                        last_hope = time.monotonic() + _PATIENCE
                    if not _IS_FULL.search(str(error)) or time.monotonic() > last_hope:
                        raise
                    self._set_limit(0)
                    time.sleep(_LOOK_INTERVAL)
                    _give_up_if_stopped(job)
                finally:
                    with self._lock:
                        self._opening -= 1
                    self.wake()

    def wake(self) -> None:
        """A connection may have closed."""
        with self._lock:
            if self._waiting:
                self._waiting[0].set()

    def _wait_for_room(self, job: Applicant) -> bool:
        """Jobs go in the order in which they came. Gives whether this one went past the limit."""
        woken = threading.Event()
        with self._lock:
            self._waiting.append(woken)
        try:
            while True:
                woken.clear()
                with self._lock:
                    is_first = self._waiting[0] is woken
                    has_room = is_first and self._has_room()
                    if has_room or self._favours(job):
                        self._opening += 1
                        return not has_room
                if is_first:
                    self._close_idle()
                    if self._connected() + self._opening < self._limit:
                        continue
                woken.wait(_LOOK_INTERVAL)
                _give_up_if_stopped(job)
        finally:
            with self._lock:
                self._waiting.remove(woken)
            self.wake()

    def _has_room(self) -> bool:
        is_time_to_count = time.monotonic() - self._counted_at > _COUNT_INTERVAL
        under_limit = self._count_open() + self._opening < self._limit
        return under_limit or (is_time_to_count and not self._opening)

    def _favours(self, job: Applicant) -> bool:
        """If each job held one connection and waited for a second, none would ever end.

        So one such job at a time may go past the limit.
        """
        held = job.open_aliases()
        if not held or held.count(self._alias) > 1 or self._opening:
            return False
        if not (self._favoured and self._favoured.open_aliases()):
            self._favoured = job
        return self._favoured is job

    def _try(self, connect: Callable[[], Any], is_favoured: bool) -> Any:
        """None if the new connection turns out to be one too many."""
        is_fresh = time.monotonic() - self._counted_at < _LOOK_INTERVAL
        connection = connect()
        with self._lock:
            self._open.add(connection)
            is_alone = self._count_open() == 1
            needs_count = bool(self._waiting) or not (is_fresh or is_alone)
        if self._limit == math.inf or not needs_count:
            return connection
        try:
            room = _room_beside(connection)
        except BaseException:
            connection.close()
            raise
        with self._lock:
            fits = room >= 0 or is_favoured or self._count_open() == 1
            if not fits:
                connection.close()
        self._set_limit(max(room, 0))
        return connection if fits else None

    def _set_limit(self, room: float) -> None:
        """Only a part of the room is taken at a time, since other workers see the same room."""
        now = time.monotonic()
        with self._lock:
            self._limit, self._counted_at = max(self._count_open() + room / 4, 1), now
            warns = not room and now - self._warned_at > 600
            self._warned_at = now if warns else self._warned_at
        if warns:
            logger.warning(
                "DATABASES[%r] is near its limit of connections, so jobs wait for one; a lower"
                " concurrency would leave them to other workers",
                self._alias,
            )

    def _connected(self) -> int:
        with self._lock:
            return self._count_open()

    def _count_open(self) -> int:
        return sum(not connection.closed for connection in self._open)


def _room_beside(connection: Any) -> float:
    """How many more may be opened. A pooler, which makes up the process id, has its own limit."""
    autocommit, connection.autocommit = connection.autocommit, True
    with connection.cursor() as cursor:
        cursor.execute(_ROOM)
        pid, room = cursor.fetchone()
    connection.autocommit = autocommit
    return float(room) if pid == connection.info.backend_pid else math.inf


def _give_up_if_stopped(job: Applicant) -> None:
    if job.is_ending or (job.attempt and job.attempt.phase.should_stop()):
        raise OperationalError("the job was stopped while it waited for a connection")
