"""The registry of workers. A worker's row is also the lease on all of the jobs that it holds."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import msgspec
from msgspec import Struct

from queue_runtime.driver import Batch
from queue_runtime.model.row import Row
from queue_runtime.model.values import moment
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, query

IS_LIVE = "stopped IS NULL AND expires_at > {now}"


class Profile(Struct, frozen=True):
    hostname: str
    pid: int
    queues: dict[str, int]
    kinds: list[str]
    can_lead: bool


@dataclass(frozen=True, slots=True)
class WorkerInfo:
    """A live worker. `queues` has the concurrency of each, and `running` counts its jobs there."""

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


class Pulse(NamedTuple):
    """All that a notification could have told a worker."""

    claims: dict[int, tuple[int, bool]]
    """The token and the cancel request of each job that it holds."""
    ready: set[str]
    paused: set[str]
    nudged: bool
    vacancy: bool
    resigning: str | None


def renew(worker: str, profile: Profile, schedules: Collection[str], lease: int) -> Operation[None]:
    yield from query(
        """
        INSERT INTO {workers} (id, profile, schedules, started_at, seen_at, expires_at)
        VALUES (:worker, :profile, :schedules, {now}, {now}, {now} + :lease)
        ON CONFLICT (id) DO UPDATE SET profile = excluded.profile, schedules = excluded.schedules,
            seen_at = excluded.seen_at, expires_at = excluded.expires_at
        """,
        worker=worker,
        profile=msgspec.json.encode(profile).decode(),
        schedules="".join(f"\n{name}\n" for name in schedules),
        lease=lease,
    )


def retire(worker: str, lease: int) -> Operation[None]:
    """What the worker still holds is left to one last lease."""
    yield from query(
        "UPDATE {workers} SET stopped = 1, expires_at = {now} + :lease WHERE id = :worker",
        worker=worker,
        lease=lease,
    )


def pulse(worker: str, lines: Collection[tuple[str, str]]) -> Operation[Pulse]:
    """`lines` are the queues and kinds that the worker has free slots for."""
    found = yield from query(
        """
        SELECT 'claim', '', id, token, coalesce(cancel_requested, 0) FROM {jobs}
        WHERE worker = :worker
        UNION ALL SELECT 'paused', name, 0, 0, 0 FROM {queues} WHERE paused_at IS NOT NULL
        UNION ALL SELECT 'vacancy', '', 0, 0, 0 FROM {leader} WHERE expires_at <= {now}
        UNION ALL SELECT 'resigning', worker, 0, 0, 0 FROM {leader} WHERE resign = 1
        UNION ALL SELECT 'nudged', '', 0, 0, 0 WHERE (SELECT min(due_at) FROM {nudges}) <= {now}
        UNION ALL SELECT 'ready', line_queue, 0, 0, 0 FROM :lines AS line WHERE (
            SELECT id FROM {jobs}
            WHERE state = 'available' AND queue = line_queue AND kind = line_kind
            ORDER BY priority DESC, run_at DESC, id DESC LIMIT 1
        ) IS NOT NULL
        """,
        worker=worker,
        lines=line_batch(lines),
    )
    claims = {id: (token, bool(cancel)) for tag, _, id, token, cancel in found if tag == "claim"}

    def names(wanted: str) -> set[str]:
        return {name for tag, name, *_ in found if tag == wanted}

    paused = names("paused")
    resigning = min(names("resigning"), default=None)
    return Pulse(
        claims,
        names("ready") - paused,
        paused,
        bool(names("nudged")),
        bool(names("vacancy")),
        resigning,
    )


def line_batch(lines: Collection[tuple[str, str]]) -> Batch:
    return Batch.of_rows((("line_queue", str), ("line_kind", str)), lines or [("", "")])


def held_by(worker: str) -> Operation[list[Row]]:
    found = yield from query(
        f"SELECT {rows.WITHOUT_ARGS} FROM {{jobs}} WHERE worker = :worker", worker=worker
    )
    return [Row(*values) for values in found]


def live() -> Operation[list[WorkerInfo]]:
    found = yield from query(
        f"""
        SELECT id, profile, started_at, seen_at,
            id IN (SELECT worker FROM {{leader}} WHERE expires_at > {{now}})
        FROM {{workers}} WHERE {IS_LIVE} ORDER BY started_at, id
        """
    )
    running = yield from query(
        "SELECT worker, queue, count(*) FROM {jobs} WHERE worker IS NOT NULL GROUP BY worker, queue"
    )
    return [
        WorkerInfo(
            id=id,
            **msgspec.structs.asdict(msgspec.json.decode(profile, type=Profile)),
            running={queue: count for worker, queue, count in running if worker == id},
            is_leader=bool(leads),
            started_at=moment(started_at),
            seen_at=moment(seen_at),
        )
        for id, profile, started_at, seen_at, leads in found
    ]


def forget_expired() -> Operation[None]:
    yield from query(
        """
        DELETE FROM {workers}
        WHERE id IN {SELECT id FROM {workers} WHERE expires_at <= {now} {skip_locked}}
        """
    )
