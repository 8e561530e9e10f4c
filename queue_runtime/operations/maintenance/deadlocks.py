"""Jobs that wait for each other in a circle.

A group can close one, since a job that has the turn keeps it while it waits for others. So can
two handlers that gather at the same moment, if each one's child runs after the other handler's job.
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
        WHERE state = 'pending' AND standing IS NOT NULL AND waits NOT IN ('group', 'fair', 'limit')
        UNION SELECT id FROM {jobs}
        WHERE state = 'pending' AND waits = 'dependencies' AND parent_id IS NOT NULL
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
    """If the circle still stands, discard its newest job that holds a group, or else dependant."""
    now, locked, _ = yield from rows.lock(ids)
    pairs = yield from _blockers(locked.values())
    circle = set(_circle(pairs))
    holders = {first for id, first in pairs if id in circle and locked[id].waits == Wait.GROUP}
    dependants = {id for id in circle if locked[id].waits == Wait.DEPENDENCIES}
    if not (holders or dependants):
        return False
    *others, newest = sorted(holders or dependants)
    if dependants:
        cause = f"it and jobs {sorted(circle - {newest})[:20]} waited for each other"
    else:
        cause = f"its tree and those of jobs {others} waited for each other's groups"
    failure = Failure(f"deadlock: {cause}. Retry it" if holders else f"deadlock: {cause}")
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
