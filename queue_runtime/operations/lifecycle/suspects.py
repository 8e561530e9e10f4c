"""Reading the jobs that are suspected of killing workers. An ordinary claim passes them over."""

from collections.abc import Collection

from queue_runtime.model.crashes import SUSPECT
from queue_runtime.model.row import Row
from queue_runtime.operations.lifecycle import workers
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, query

WAITING = f"state = 'available' AND crashes >= {SUSPECT}"
UNSUSPECTED = f"coalesce(crashes, 0) < {SUSPECT}"


def first(queues: Collection[str], kinds: Collection[str]) -> Operation[Row | None]:
    """The next to be tried. The least suspect come first, since they hold up the least."""
    found = yield from query(
        f"""
        SELECT {rows.WITHOUT_ARGS} FROM {{jobs}}
        WHERE {WAITING} AND queue || '' IN :queues AND kind IN :kinds
            AND queue NOT IN (SELECT name FROM {{queues}} WHERE paused_at IS NOT NULL)
        ORDER BY crashes, id LIMIT 1
        """,  # `|| ''` keeps the planner off the claim's index, which holds the whole backlog
        queues=list(queues),
        kinds=list(kinds),
    )
    return Row(*found[0]) if found else None


def least_busy(suspect: Row) -> Operation[str | None]:
    """The one worker that should empty itself for a suspect, so that the others go on working."""
    found = yield from query("SELECT id FROM {workers} WHERE format > 1")
    hold_trials = {id for (id,) in found}
    able = [
        (sum(worker.running.values()), worker.id)
        for worker in (yield from workers.live())
        if worker.id in hold_trials
        and suspect.queue in worker.queues
        and suspect.kind in worker.kinds
    ]
    return min(able)[1] if able else None
