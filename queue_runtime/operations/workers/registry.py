"""The registry of workers, and what they serve. A worker's row is also the lease on its jobs.

The first worker to sign on also names the installation.
"""

import secrets
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import msgspec
from msgspec import Struct

from queue_runtime.arguments.payloads import json_text
from queue_runtime.driver import Statement
from queue_runtime.model.row import Row
from queue_runtime.storage import rows
from queue_runtime.storage.migrations import VERSION
from queue_runtime.storage.operation import Operation, execute, query
from queue_runtime.values import SECOND, moment

IS_LIVE = "stopped IS NULL AND expires_at > {now}"
"""A condition on the workers table."""


class _Serving(msgspec.Struct):
    """The part of a worker's profile that matters here."""

    queues: dict[str, int]
    kinds: list[str]


_serving = msgspec.json.Decoder(_Serving).decode


def kinds_by_queue() -> Operation[dict[str, set[str]]]:
    kinds: dict[str, set[str]] = {}
    for (profile,) in (yield from query(f"SELECT profile FROM {{workers}} WHERE {IS_LIVE}")):
        worker = _serving(profile)
        for queue in worker.queues:
            kinds.setdefault(queue, set()).update(worker.kinds)
    return kinds


class Profile(Struct, frozen=True):
    """What a worker publishes with each renewal. Readers ignore fields that they do not know."""

    hostname: str
    pid: int
    queues: dict[str, int]
    kinds: list[str]
    can_lead: bool
    stuck: list[int] = msgspec.field(default_factory=list)
    """The jobs whose handlers were told to stop, and have not."""
    limits: list[str] = msgspec.field(default_factory=list)
    """The names of those that it declares."""
    processes: int = 0
    in_process: list[str] = msgspec.field(default_factory=list)
    """The kinds that it runs in its child processes."""
    codes: dict[str, str] = msgspec.field(default_factory=dict)
    """A digest of the code of each task that takes a context."""
    role: str = ""
    """It is the same for workers that have the same queues and tasks."""
    idle_delay: float = 0
    """The seconds that it adds between renewals, since it has nothing to do."""
    is_stopping: bool = False
    past_timeout: list[int] = msgspec.field(default_factory=list)
    """While it is stopping, the jobs whose handlers have run on past their timeout."""


_profile = msgspec.json.Decoder(Profile).decode


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """A worker. `queues` has the concurrency of each, and `running` counts its jobs there.

    One that `is_late` has missed renewals of its lease. `lost_attempts` were rescued from it.
    """

    id: str
    hostname: str
    pid: int
    queues: dict[str, int]
    kinds: list[str]
    running: dict[str, int]
    can_lead: bool
    is_leader: bool
    started_at: datetime
    seen_at: datetime
    processes: int = 0
    """How many child processes it keeps for tasks with `process=True`."""
    is_late: bool = False
    lost_attempts: int = 0


def renew(worker: str, profile: Profile, schedules: Collection[str], lease: int) -> Operation[None]:
    yield from query(
        """
        INSERT INTO {workers} (id, format, profile, schedules, started_at, seen_at, expires_at)
        VALUES (:worker, :version, :profile, :schedules, {now}, {now}, {now} + :lease)
        ON CONFLICT (id) DO UPDATE SET profile = excluded.profile, schedules = excluded.schedules,
            seen_at = excluded.seen_at, expires_at = excluded.expires_at
        """,
        worker=worker,
        version=VERSION,
        profile=json_text(profile),
        schedules="".join(f"\n{name}\n" for name in schedules),
        lease=lease,
    )


def retire(worker: str, profile: Profile, lease: int) -> Operation[None]:
    """What the worker still holds is left to one last lease."""
    yield from query(
        "UPDATE {workers} SET stopped = 1, profile = :profile, expires_at = {now} + :lease"
        " WHERE id = :worker",
        worker=worker,
        profile=json_text(profile),
        lease=lease,
    )


def held_by(worker: str) -> Operation[list[Row]]:
    found = yield from query(
        f"SELECT {rows.WITHOUT_ARGS} FROM {{jobs}} WHERE worker = :worker", worker=worker
    )
    return [Row(*values) for values in found]


def live() -> Operation[list[WorkerInfo]]:
    return described(IS_LIVE)


def described(which: str) -> Operation[list[WorkerInfo]]:
    found = yield from query(
        f"""
        SELECT id, profile, started_at, seen_at, {{now}}, expires_at, coalesce(lost_attempts, 0),
            id IN (SELECT worker FROM {{leader}} WHERE expires_at > {{now}})
        FROM {{workers}} WHERE {which} ORDER BY started_at, id
        """
    )
    running = yield from query(
        "SELECT worker, queue, count(*) FROM {jobs} WHERE worker IS NOT NULL GROUP BY worker, queue"
    )
    return [
        WorkerInfo(
            id=id,
            hostname=profile.hostname,
            pid=profile.pid,
            queues=profile.queues,
            kinds=profile.kinds,
            can_lead=profile.can_lead,
            running={queue: count for worker, queue, count in running if worker == id},
            is_leader=bool(leads),
            started_at=moment(started_at),
            seen_at=moment(seen_at),
            processes=profile.processes,
            is_late=_is_late(profile, now - seen_at, expires_at - seen_at),
            lost_attempts=lost_attempts,
        )
        for id, text, started_at, seen_at, now, expires_at, lost_attempts, leads in found
        for profile in [_profile(text)]
    ]


def _is_late(profile: Profile, silence: int, lease: int) -> bool:
    """A lease is renewed each quarter of its length, and at least every 2.5 s. Two are missed."""
    return min((6 + profile.idle_delay) * SECOND, lease * 3 / 5) < silence < lease


def profiles() -> Operation[dict[str, Profile]]:
    """Those of the live workers, by id."""
    found = yield from query(f"SELECT id, profile FROM {{workers}} WHERE {IS_LIVE}")
    return {id: _profile(text) for id, text in found}


def asked_to_stop(among: Collection[str]) -> Operation[dict[str, Profile]]:
    """Those that have signed off, or had begun to stop."""
    found = yield from query(
        "SELECT id, profile, stopped FROM {workers} WHERE id IN :ids", ids=list(among)
    )
    listed = [(id, _profile(text), stopped) for id, text, stopped in found]
    return {id: profile for id, profile, stopped in listed if stopped or profile.is_stopping}


def busy_processes(kind: str, among: Collection[str]) -> Operation[int]:
    """The child processes of these workers, if a job of this kind needs one and none is idle."""
    found = yield from query(
        "SELECT worker, kind, count(*) FROM {jobs} WHERE worker IS NOT NULL GROUP BY worker, kind"
    )
    total = 0
    for id, profile in (yield from profiles()).items():
        if id in among:
            busy = sum(n for worker, of, n in found if worker == id and of in profile.in_process)
            if kind not in profile.in_process or busy < profile.processes:
                return 0
            total += profile.processes
    return total


def kinds_known() -> Operation[set[str]]:
    """The tasks of all workers that are still listed, live or not."""
    found = yield from query("SELECT profile FROM {workers}")
    return {kind for (text,) in found for kind in _profile(text).kinds}


def place_among_peers(worker: str, role: str) -> Operation[tuple[int, int]]:
    """How many live peers come before this worker, and how many there are with it."""
    ((before, others),) = yield from query(
        f"""
        SELECT count(CASE WHEN id < :worker THEN 1 END), count(*) FROM {{workers}}
        WHERE {IS_LIVE} AND id <> :worker AND profile LIKE :role
        """,
        worker=worker,
        role=f'%"role":"{role}"%',
    )
    return before, others + 1


def peers_topic(queue: str) -> str:
    return f"all:{queue}"


def call_peers(queue: str) -> Operation[None]:
    """Ask every worker of the queue to claim, whether it is on duty or not."""
    yield Statement("", announce=[peers_topic(queue)])


def installation() -> Operation[str | None]:
    """A random name, by which this queue's idempotency keys differ from those of any other."""
    return next((name for (name,) in (yield from query("SELECT name FROM {installation}"))), None)


def name_installation() -> Operation[str]:
    """A copy of the queue keeps the name."""
    yield from execute(
        "INSERT INTO {installation} (id, name) VALUES (1, :name) ON CONFLICT (id) DO NOTHING",
        name=secrets.token_hex(16),
    )
    return (yield from installation()) or ""
