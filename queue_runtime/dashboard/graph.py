"""Laying out a job's dependency graph, from top to bottom.

The picture stays small however many jobs there are. Far from the job, a run of stages that are
alike is folded into one, and in a crowded stage the jobs that are alike share a box. States are
never mixed, so one failure among a thousand stands out.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from graphlib import TopologicalSorter
from statistics import fmean
from typing import TypeAlias

from queue_runtime import GraphNode, JobGraph, State

BOX_WIDTH, BOX_HEIGHT = 156, 46
_PITCH, _ROW_PITCH, _MARGIN = BOX_WIDTH + 14, BOX_HEIGHT + 36, 16
_BOXES_IN_ROW = 5
_STAGES_EACH_WAY = 3
_FAR_CHANGES = 8

_Likeness: TypeAlias = Callable[[GraphNode], object]
_LIKENESSES: tuple[_Likeness, ...] = (
    lambda job: job.id,
    lambda job: (job.kind, job.state),
    lambda job: job.state,
)
"""From the finest to the coarsest."""


@dataclass(eq=False)
class Box:
    """Jobs in one state. `x` and `y` are its top left corner."""

    jobs: list[GraphNode]
    row: int
    stages: int
    x: float = 0

    @property
    def y(self) -> int:
        return _MARGIN + self.row * _ROW_PITCH

    @property
    def state(self) -> State:
        return self.jobs[0].state

    @property
    def kinds(self) -> list[str]:
        return sorted({job.kind for job in self.jobs})


@dataclass(frozen=True)
class Drawing:
    """`arrows` are SVG paths, each with the state of the box that it leaves."""

    boxes: list[Box]
    arrows: list[tuple[str, State]]
    width: int
    height: int


def draw(graph: JobGraph, focus: int) -> Drawing:
    rows = _rows(graph, focus)
    box_of = {job.id: box for row in rows for box in row for job in box.jobs}
    links = dict.fromkeys(
        (box_of[id], box_of[job.id]) for job in graph.nodes.values() for id in job.after
    )
    downward = [(source, target) for source, target in links if source.row < target.row]
    width = max(map(len, rows)) * _PITCH + _MARGIN
    for row in rows:
        _place(row, downward, width)
    boxes = [box for row in rows for box in row]
    arrows = [(_path(source, target, boxes), source.state) for source, target in downward]
    return Drawing(boxes, arrows, width, boxes[-1].y + BOX_HEIGHT + _MARGIN)


def _stages(graph: JobGraph) -> dict[int, int]:
    """Each job comes below all of its dependencies, and one with none just above a dependant."""
    after = {id: job.after for id, job in graph.nodes.items()}
    stages: dict[int, int] = {}
    first_needed: dict[int, int] = {}
    for id in TopologicalSorter(after).static_order():
        stages[id] = stage = 1 + max((stages[other] for other in after[id]), default=0)
        for source in (other for other in after[id] if not after[other]):
            first_needed[source] = min(first_needed.get(source, stage), stage)
    return stages | {id: stage - 1 for id, stage in first_needed.items()}


def _rows(graph: JobGraph, focus: int) -> list[list[Box]]:
    stages = _stages(graph)
    starts = _row_starts(graph, stages, stages[focus])
    folded: dict[int, list[GraphNode]] = defaultdict(list)
    for job in graph.nodes.values():
        folded[bisect_right(starts, stages[job.id])].append(job)
    rows = []
    for row, (_, members) in enumerate(sorted(folded.items())):
        is_folded = len({stages[job.id] for job in members}) > 1
        sets = _alike(members, focus, _LIKENESSES[1:] if is_folded else _LIKENESSES)
        rows.append([Box(jobs, row, len({stages[job.id] for job in jobs})) for jobs in sets])
    return rows


def _row_starts(graph: JobGraph, stages: dict[int, int], focus: int) -> list[int]:
    """The stages that begin a row: those near the job, and some where the states change.

    An arrow within a row is not drawn, so the changes around failures come first.
    """
    states: dict[int, set[State]] = defaultdict(set)
    for job in graph.nodes.values():
        states[stages[job.id]].add(job.state)

    def is_at_failure(stage: int) -> bool:
        return State.DISCARDED in states[stage] | states[stage - 1]

    near = range(focus - _STAGES_EACH_WAY, focus + _STAGES_EACH_WAY + 2)
    far = [stage for stage in sorted(states)[1:] if stage not in near]
    changes = [stage for stage in far if is_at_failure(stage) or states[stage] != states[stage - 1]]
    changes.sort(key=lambda stage: (not is_at_failure(stage), abs(stage - focus)))
    return sorted([*near, *changes[:_FAR_CHANGES]])


def _alike(
    jobs: list[GraphNode], focus: int, likenesses: Iterable[_Likeness]
) -> list[list[GraphNode]]:
    for likeness in likenesses:
        sets: dict[object, list[GraphNode]] = defaultdict(list)
        for job in jobs:
            sets[None if job.id == focus else likeness(job)].append(job)
        if len(sets) <= _BOXES_IN_ROW:
            break
    return list(sets.values())


def _place(row: list[Box], links: list[tuple[Box, Box]], width: int) -> None:
    """Boxes go below what they depend on, so that few arrows cross."""
    row.sort(key=lambda box: fmean([above.x for above, to in links if to is box] or [width]))
    left = (width - len(row) * _PITCH + _PITCH - BOX_WIDTH) / 2
    for index, box in enumerate(row):
        box.x = left + index * _PITCH


def _path(source: Box, target: Box, boxes: list[Box]) -> str:
    """An arrow that passes a row goes through the gap that is nearest to its way."""
    x, y, end = source.x + BOX_WIDTH / 2, source.y + BOX_HEIGHT, target.x + BOX_WIDTH / 2
    path = f"M{x:g} {y}"
    for row in range(source.row + 1, target.row + 1):
        top = _MARGIN + row * _ROW_PITCH
        next_x = end if row == target.row else _gap([b for b in boxes if b.row == row], end)
        middle = (y + top) / 2
        path += f"C{x:g} {middle:g} {next_x:g} {middle:g} {next_x:g} {top}"
        if row < target.row:
            x, y = next_x, top + BOX_HEIGHT
            path += f"V{y}"
    return path


def _gap(row: list[Box], wanted: float) -> float:
    if not any(box.x - 4 < wanted < box.x + BOX_WIDTH + 4 for box in row):
        return wanted
    half = (_PITCH - BOX_WIDTH) / 2
    gaps = [side for box in row for side in (box.x - half, box.x + BOX_WIDTH + half)]
    return min(gaps, key=lambda gap: abs(gap - wanted))
