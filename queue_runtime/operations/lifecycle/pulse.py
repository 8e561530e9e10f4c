"""A worker's poll: one query for all that notifications may have missed."""

from typing import NamedTuple

from queue_runtime.operations.lifecycle import suspects
from queue_runtime.operations.lifecycle.present import PRESENT, Served
from queue_runtime.operations.waits import upgrade
from queue_runtime.storage.operation import Operation, query


class Pulse(NamedTuple):
    """All that a notification could have told a worker."""

    claims: dict[int, tuple[int, bool]]
    """The token and the cancel request of each job that it holds."""
    ready: set[str]
    paused: set[str]
    wake_ups_due: bool
    vacancy: bool
    resigning: str | None
    oldest_code: int
    releasable: bool
    """Whether work is held for older workers, all of which have gone."""
    suspects: bool


def read(worker: str, served: Served) -> Operation[Pulse]:
    found = yield from query(
        f"""
        WITH {PRESENT}
        SELECT 'claim', '', id, token, coalesce(cancel_requested, 0) FROM {{jobs}}
        WHERE worker = :worker
        UNION ALL SELECT 'paused', name, 0, 0, 0 FROM {{queues}} WHERE paused_at IS NOT NULL
        UNION ALL SELECT 'vacancy', '', 0, 0, 0 FROM {{leader}} WHERE expires_at <= {{now}}
        UNION ALL SELECT 'resigning', worker, 0, 0, 0 FROM {{leader}} WHERE resign = 1
        UNION ALL SELECT 'wake_ups_due', '', 0, 0, 0
        WHERE (SELECT min(due_at) FROM {{nudges}}) <= {{now}}
        UNION ALL SELECT 'oldest_code', '', max(oldest_code), 0, 0 FROM {{migrations}}
        UNION ALL SELECT 'releasable', '', 0, 0, 0 WHERE {upgrade.RELEASABLE}
        UNION ALL SELECT 'suspects', '', 0, 0, 0
        WHERE (SELECT min(crashes) FROM {{jobs}} WHERE {suspects.WAITING}) IS NOT NULL
        UNION ALL SELECT 'ready', at_queue, 0, 0, 0 FROM present WHERE at_kind IN :kinds
        """,
        worker=worker,
        **served.params,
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
        bool(names("wake_ups_due")),
        bool(names("vacancy")),
        resigning,
        next(version or 0 for tag, _, version, *_ in found if tag == "oldest_code"),
        bool(names("releasable")),
        bool(names("suspects")),
    )
