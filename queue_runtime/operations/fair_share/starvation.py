"""Keeping other jobs from shutting out those that wait for their turn of fair share.

Jobs without a key go first, and so do those of a rota whose count is far behind. Where these never
let up, as many turns as there are such jobs are brought forward to now, and again when those have
started.

A job that is woken and claimed in one commit is never seen to wait. So running jobs count too, at a
place that has none of its own running.
"""

from typing import NamedTuple

from queue_runtime.driver import Batch
from queue_runtime.model.fair_share import LAST_TURN, ROUND, rota_of
from queue_runtime.operations import gates
from queue_runtime.operations.fair_share import turns
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query, together

_PLACES_AT_ONCE = 100


class Waiting(NamedTuple):
    """One way for a job with a turn to wait: its jobs, what sets them apart, and their rivals."""

    condition: str
    column: str
    rivals: str


FOR_WORKERS = Waiting(turns.AVAILABLE, "rota", "state = 'available'")
AT_LIMITS = Waiting(turns.PARKED, "gate", f"gate = name AND waits = 'limit' AND {gates.WAITLISTED}")


class Place(NamedTuple):
    """`name` is that of a rota or a gate."""

    name: str
    queue: str
    priority: int


class Running(NamedTuple):
    """The running jobs of a queue that have these in common. `turn` is the first, or else 0."""

    priority: int
    gate: str | None
    rota: str | None
    turn: int
    jobs: int


START = Place("", "", 0)
_WELL_AHEAD = 2 * ROUND


def find(waiting: Waiting, after: Place) -> Operation[tuple[list[list[int]], Place]]:
    """The jobs to bring forward at each of some places, and the place to go on from."""
    places = yield from _places(waiting, after)
    kinds_in = (yield from workers.kinds_by_queue()) if places else {}
    starved = []
    for queue in {place.queue for place in places}:
        kinds = sorted(kinds_in.get(queue, ()))
        here = [(place.name, place.priority) for place in places if place.queue == queue]
        fronts, running = yield from together(_rivals(waiting, queue, here, kinds), _running(queue))
        for name, priority, turn, rivals in fronts:
            place = Place(name, queue, priority)
            if count := rivals or _running_rivals(waiting, place, turn, running):
                starved.append((yield from _first(waiting, place, kinds, count)))
    return list(filter(None, starved)), places[-1] if len(places) == _PLACES_AT_ONCE else START


def _places(waiting: Waiting, after: Place) -> Operation[list[Place]]:
    """Hops through the index from one place where turns wait to the next."""
    condition, column, _ = waiting
    order = f"{column}, queue, priority, turn"

    def front_after(place: str) -> str:
        return f"""(
            SELECT id FROM {{jobs}} WHERE {condition} AND ({order}) > ({place}, {LAST_TURN + 1})
            ORDER BY {order} LIMIT 1
        )"""

    found = yield from query(
        f"""
        WITH RECURSIVE fronts (job, number) AS (
            SELECT {front_after(":name, :queue, :priority")}, 1
            UNION ALL SELECT {front_after(f"previous.{column}, previous.queue, previous.priority")},
                number + 1
            FROM fronts CROSS JOIN {{jobs}} AS previous
            WHERE {{previous.id = job}} AND number < {_PLACES_AT_ONCE}
        )
        SELECT {column}, queue, priority
        FROM fronts CROSS JOIN {{jobs}} WHERE {{id = job}} ORDER BY number
        """,
        **after._asdict(),
    )
    return list(map(Place._make, found))


def _in_turn(waiting: Waiting, name: str, priority: str) -> str:
    return f"""
        FROM {{jobs}} WHERE {waiting.condition} AND {waiting.column} = {name}
            AND queue = :queue AND priority = {priority} AND {turns.IS_SERVED} ORDER BY turn
    """


def _rivals(
    waiting: Waiting, queue: str, places: list[tuple[str, int]], kinds: list[str]
) -> Operation[list[tuple[str, int, int, int]]]:
    """Each place's first turn, unless it was brought forward, and how many wait well ahead."""
    found = yield from query(
        f"""
        SELECT name, its_priority, front.turn, (
            SELECT count(*) FROM (
                SELECT 1 FROM {{jobs}} WHERE {waiting.rivals} AND queue = :queue AND kind IN :kinds
                    AND priority = its_priority AND run_at < front.turn - {_WELL_AHEAD}
                LIMIT {BATCH_SIZE}
            ) AS rivals
        ) FROM :places AS places CROSS JOIN {{jobs}} AS front
        WHERE id IN {{SELECT id {_in_turn(waiting, "name", "its_priority")} LIMIT 1}}
            AND run_at = turn
        """,
        places=Batch.of_rows((("name", str), ("its_priority", int)), places),
        queue=queue,
        kinds=kinds,
    )
    return list(map(tuple, found))


def _running(queue: str) -> Operation[list[Running]]:
    found = yield from query(
        """
        SELECT priority, gate, rota, min(coalesce(turn, 0)), count(*) FROM {jobs}
        WHERE worker IS NOT NULL AND queue || '' = :queue GROUP BY 1, 2, 3
        """,
        queue=queue,
    )
    return list(map(Running._make, found))


def _running_rivals(waiting: Waiting, place: Place, turn: int, running: list[Running]) -> int:
    near = [some for some in running if some.priority == place.priority]
    if waiting is AT_LIMITS:
        near = [some for some in near if some.gate == place.name]
    if any(some.rota == rota_of(place.name) for some in near):
        return 0
    return min(sum(some.jobs for some in near if some.turn < turn - _WELL_AHEAD), BATCH_SIZE)


def _first(waiting: Waiting, place: Place, kinds: list[str], count: int) -> Operation[list[int]]:
    found = yield from query(
        f"SELECT id {_in_turn(waiting, ':name', ':priority')} LIMIT :count",
        kinds=kinds,
        count=count,
        **place._asdict(),
    )
    return [id for (id,) in found]


def bring_forward(ids: list[int]) -> Operation[None]:
    """The jobs keep their order, and their turns, from which later ones are still counted."""
    yield from query(
        """
        UPDATE {jobs} SET run_at = {now} + rank FROM (
            SELECT job, rank FROM :ranks AS ranks CROSS JOIN {jobs}
            WHERE {id = job} AND run_at = turn AND state IN ('available', 'pending') {skip_locked}
        ) AS waiting WHERE {id = job}
        """,
        ranks=Batch((("job", int), ("rank", int)), [ids, range(len(ids))]),
    )
