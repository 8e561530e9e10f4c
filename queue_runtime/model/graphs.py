"""The rules of `after`: which jobs it names, and what their ends mean for the dependant."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from msgspec.structs import replace

from queue_runtime.arguments.payloads import read
from queue_runtime.errors import InvalidInput
from queue_runtime.model import transitions
from queue_runtime.model.call import Call
from queue_runtime.model.options import After
from queue_runtime.model.outcomes import NewJob, Peer, members
from queue_runtime.model.row import Failure, Row, State, policy_of

_DELETED = Failure("it has been deleted")


def link(calls: Sequence[Call[Any]], new_jobs: Sequence[NewJob], after: dict[int, After]) -> None:
    """Fill in each new job's `after`. What was given for it is under the `id()` of the new job."""
    everyone = list(members(new_jobs))
    place_of = {id(new_job): place for place, new_job in enumerate(everyone)}
    places: dict[int, list[int]] = {}
    for call, new_job in _pairs(calls, new_jobs):
        places.setdefault(id(call), []).append(place_of[id(new_job)])

    def peer(call: Call[Any], dependant: NewJob) -> Peer:
        found = places.get(id(call), ())
        if len(found) != 1:
            raise _not_found(dependant.row.kind, call.kind, len(found))
        return Peer(found[0] - place_of[id(dependant)])

    for index, root in enumerate(new_jobs):
        try:
            for job in members([root]):
                given: Sequence[Any] = after.get(id(job), ())
                job.after = tuple(d if isinstance(d, int) else peer(d, job) for d in given)
        except InvalidInput as error:
            error.index = index
            raise
    if any(new_job.row.unique_key for new_job in new_jobs):
        _refuse_cycles(everyone, place_of)


def _pairs(
    calls: Sequence[Call[Any]], new_jobs: Sequence[NewJob]
) -> Iterator[tuple[Call[Any], NewJob]]:
    for call, new_job in zip(calls, new_jobs, strict=False):  # middleware may add children
        yield call, new_job
        if new_job.children:
            yield from _pairs(call.children, new_job.children)


def _not_found(dependant: str, dependency: str, times: int) -> InvalidInput:
    start = f"{dependant!r} is to run after a call of {dependency!r}"
    if times:
        return InvalidInput(f"{start} that is given {times} times; make a call for each job")
    return InvalidInput(
        f"{start} that is not enqueued with it. Pass that same Call to the same enqueue_many or"
        " gather (using and with_children make copies), or give `after` the handle of its job"
    )


def _refuse_cycles(everyone: list[NewJob], place_of: dict[int, int]) -> None:
    """A call can only name calls that were made before it, but a unique key makes two calls one."""
    graph: TopologicalSorter[int] = TopologicalSorter()
    holders: dict[tuple[str, str], int] = {}
    for place, job in enumerate(everyone):
        key = job.row.unique_key
        holder = holders.setdefault((job.row.kind, key), place) if key else place
        if holder != place:
            graph.add(place, holder)
        else:
            graph.add(place, *(place + d.offset for d in job.after if isinstance(d, Peer)))
            graph.add(place, *(place_of[id(child)] for child in job.children))
    try:
        graph.prepare()
    except CycleError as error:
        kinds = " -> ".join(repr(everyone[place].row.kind) for place in error.args[1][:10])
        raise InvalidInput(
            f"these calls form a cycle, since two of them have the same unique key: {kinds}"
        ) from None


def existing(new_jobs: Sequence[NewJob]) -> set[int]:
    """The ids of the dependencies that are not enqueued along with their dependants."""
    return {id for job in members(new_jobs) for id in job.after if isinstance(id, int)}


def redirect(clones: dict[int, NewJob]) -> None:
    """Clones, by the ids of their originals and in the order of `members`, run after each other."""
    places = {id: place for place, id in enumerate(clones)}
    for id, clone in clones.items():
        clone.after = tuple(
            Peer(places[d] - places[id]) if isinstance(d, int) and d in places else d
            for d in clone.after
        )


def connect(new_jobs: Sequence[NewJob], born: Sequence[Row]) -> dict[int, list[int]]:
    """The ids of each dependant's dependencies. `born` has a row for each of the `members`.

    Where it is sure that a dependency will be inserted, its dependant is born watching it.
    """
    after: dict[int, list[int]] = {}
    for place, job in enumerate(members(new_jobs)):
        if not job.after:
            continue
        row = born[place]
        after[row.id] = [d if isinstance(d, int) else born[place + d.offset].id for d in job.after]
        offsets = [d.offset for d in job.after if isinstance(d, Peer)]
        if offsets and not (newest := born[place + max(offsets)]).unique_key:
            row.waits_for, newest.awaited = newest.id, 1
    return after


def needs_success(job: Row) -> bool:
    """A job that has run before, and is retried, has had its answer."""
    return policy_of(job).after_failure != "run" and job.attempted_at is None


def past_dependencies(job: Row, now: int) -> Row:
    job = replace(job, waits=None, waits_for=None)
    return transitions.awaiting_children(job, now) if job.is_parent else transitions.route(job, now)


def let_down(job: Row, dependency: Row, now: int) -> Row:
    """A dependency did not complete. All that is downstream is given the first cause."""
    cancelled = transitions.finished(job, State.CANCELLED, now, Failure(_cause(dependency)))
    return replace(cancelled, waits_for=dependency.id)


def _cause(dependency: Row) -> str:
    if dependency.waits_for and dependency.error:
        return dependency.error
    if not dependency.kind:
        return f"it depends on job {dependency.id}, which was deleted"
    text = f"it depends on job {dependency.id}, which was {dependency.state}"
    history = read(dependency.errors, list[Failure], ())
    ended_by_it = history and history[-1].at == dependency.finalized_at
    return f"{text}: {dependency.error}" if ended_by_it else text


def gone(id: int) -> Row:
    """What stands in for a dependency or a child that has been deleted."""
    return transitions.finished(Row(id=id), State.CANCELLED, 0, _DELETED)
