"""The jobs that dependencies join to one job."""

from dataclasses import dataclass

from queue_runtime.errors import JobNotFound
from queue_runtime.model.row import State
from queue_runtime.storage.operation import Operation, query

_EDGES_PER_JOB = 20
"""Bounds the reading of a dense graph, whose edges grow with the square of its jobs."""


@dataclass(frozen=True, slots=True)
class GraphNode:
    """`after` has those of the job's dependencies that are in the graph, in the order given."""

    id: int
    kind: str
    state: State
    after: list[int]


@dataclass(frozen=True, slots=True)
class JobGraph:
    """`nodes` is by id, oldest first. If `truncated`, further jobs or edges are left out."""

    nodes: dict[int, GraphNode]
    truncated: bool


def around(id: int, limit: int) -> Operation[JobGraph]:
    """The nearest jobs come first, upstream and downstream alike."""
    ids, frontier = {id}, [id]
    edges: set[tuple[int, int, int]] = set()
    most = limit * _EDGES_PER_JOB
    truncated = False
    while frontier and len(edges) < most:
        found = yield from _edges_of(frontier, most + 1)
        edges.update(found)
        fresh = sorted({end for dependant, _, other in found for end in (dependant, other)} - ids)
        frontier = fresh[: limit - len(ids)]
        ids.update(frontier)
        truncated |= len(fresh) > len(frontier) or len(edges) >= most
    jobs = yield from query("SELECT id, kind, state FROM {jobs} WHERE id IN :ids", ids=list(ids))
    nodes = {n: GraphNode(n, kind, State(state), []) for n, kind, state in sorted(map(tuple, jobs))}
    if id not in nodes:
        raise JobNotFound(id)
    for dependant, _, dependency in sorted(edges):
        if dependant in nodes and dependency in nodes:
            nodes[dependant].after.append(dependency)
    return JobGraph(nodes, truncated)


def _edges_of(ids: list[int], limit: int) -> Operation[list[tuple[int, int, int]]]:
    found = yield from query(
        """
        SELECT * FROM (
            SELECT dependant, position, dependency FROM {edges}
            WHERE dependant IN :ids LIMIT :limit
        ) AS upstream UNION ALL SELECT * FROM (
            SELECT dependant, position, dependency FROM {edges}
            WHERE dependency IN :ids LIMIT :limit
        ) AS downstream
        """,
        ids=ids,
        limit=limit,
    )
    return [(dependant, position, dependency) for dependant, position, dependency in found]
