"""Jobs that wait for each other in a circle.

Only groups can close one: a job that has its group's turn keeps it while it waits for others.
"""

from collections.abc import Collection
from graphlib import CycleError, TopologicalSorter

from queue_runtime.model import transitions
from queue_runtime.model.row import Failure, Row, State, Wait
from queue_runtime.operations.waits.registry import BY_NAME
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, chunks, query


def find() -> Operation[list[int]]:
    """The jobs of one circle, if there is any."""
    found = yield from query(
        """
        SELECT id FROM {jobs}
        WHERE state = 'pending' AND standing IS NOT NULL AND waits NOT IN ('group', 'limit')
        """
    )
    pairs: list[tuple[int, int]] = []
    seen: set[int] = set()
    frontier = {id for (id,) in found}
    while frontier:
        seen |= frontier
        further: list[tuple[int, int]] = []
        for ids in chunks(list(frontier)):
            further += yield from _blockers((yield from rows.fetch(ids, args=False)))
        pairs += further
        frontier = {blocker for _, blocker in further} - seen
    return _circle(pairs)


def resolve(ids: list[int]) -> Operation[bool]:
    """If the circle still stands, discard its newest job that holds a group."""
    now, locked, _ = yield from rows.lock(ids)
    pairs = yield from _blockers(locked.values())
    circle = set(_circle(pairs))
    holders = {first for id, first in pairs if id in circle and locked[id].waits == Wait.GROUP}
    if not holders:
        return False
    *others, newest = sorted(holders)
    failure = Failure(
        f"deadlock: its tree and those of jobs {others} waited for each other's groups. Retry it"
    )
    job = locked[newest]
    yield from rows.save([(job, transitions.finished(job, State.DISCARDED, now, failure))])
    return True


def _blockers(jobs: Collection[Row]) -> Operation[list[tuple[int, int]]]:
    pairs = []
    for name, reason in BY_NAME.items():
        if waiting := [job for job in jobs if job.waits == name]:
            pairs += yield from reason.blockers(waiting)
    return pairs


def _circle(pairs: list[tuple[int, int]]) -> list[int]:
    graph: TopologicalSorter[int] = TopologicalSorter()
    for waiter, blocker in pairs:
        graph.add(waiter, blocker)
    try:
        graph.prepare()
    except CycleError as error:
        return list(error.args[1][1:])
    return []
