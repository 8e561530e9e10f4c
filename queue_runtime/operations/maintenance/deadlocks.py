"""Trees that wait for each other's groups in a circle.

A parent holds its group while it waits for its children, and they may wait in other groups.
"""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from itertools import starmap

from queue_runtime.model import transitions
from queue_runtime.model.row import Failure, Row, State, Wait
from queue_runtime.operations.waits import groups
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, query


def find() -> Operation[list[int]]:
    """The jobs of one circle, if there is any."""
    found = yield from query(
        f"""
        SELECT {rows.WITHOUT_ARGS} FROM {{jobs}} WHERE state = 'pending'
            AND (waits = 'children' OR (waits = 'group' AND parent_id IS NOT NULL))
        """
    )
    return (yield from _circle(starmap(Row, found)))


def resolve(ids: list[int]) -> Operation[Row | None]:
    """If the circle still stands, discard its newest parent that holds a group, and give that."""
    now, locked, _ = yield from rows.lock(ids)
    circle = [locked[id] for id in (yield from _circle(locked.values()))]
    awaited = {(job.queue, job.group_key) for job in circle if job.waits == Wait.GROUP}
    holders = [j for j in circle if j.waits == Wait.CHILDREN and (j.queue, j.group_key) in awaited]
    if not holders:
        return None
    *others, newest = sorted(holders, key=lambda job: job.id)
    failure = Failure(
        f"deadlock: its tree and those of jobs {[job.id for job in others]} waited for each"
        " other's groups. Retry it"
    )
    discarded = transitions.finished(newest, State.DISCARDED, now, failure)
    yield from rows.save([(newest, discarded)])
    return discarded


def _circle(jobs: Iterable[Row]) -> Operation[list[int]]:
    waiting = list(jobs)
    parents = {job.id: job for job in waiting if job.waits == Wait.CHILDREN}
    held = {(job.queue, job.group_key) for job in parents.values() if job.group_key}
    lines = (yield from groups.lines(held, 1)) if held else {}
    graph: TopologicalSorter[int] = TopologicalSorter()
    for job in waiting:
        if job.parent_id and job.parent_id in parents:
            graph.add(job.parent_id, job.id)
        line = lines.get((job.queue, job.group_key or ""))
        if job.waits == Wait.GROUP and line and line[0].id in parents:
            graph.add(job.id, line[0].id)
    try:
        graph.prepare()
    except CycleError as error:
        return list(error.args[1][1:])
    return []
