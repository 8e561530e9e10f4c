"""Storing new jobs."""

from collections.abc import Iterator, Sequence
from typing import Any

from queue_runtime.driver import Access
from queue_runtime.errors import UnknownDependency
from queue_runtime.model import graphs, policy, transitions
from queue_runtime.model.addresses import Address
from queue_runtime.model.outcomes import NewJob, members
from queue_runtime.model.row import Row, State, Wait
from queue_runtime.model.scope import group_name
from queue_runtime.model.unique import rule_of
from queue_runtime.operations import groups, published, unique
from queue_runtime.operations.jobs.wake_ups import effects_of
from queue_runtime.operations.unique import Receipt
from queue_runtime.operations.workflows import dependencies, kept
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, Effects, queue_topic
from queue_runtime.storage.operation import (
    Operation,
    clock,
    committing,
    dialect,
    together,
    transaction,
)


def access_for(new_jobs: Sequence[NewJob]) -> Access:
    new = [new_job.row for new_job in new_jobs if not new_job.row.by_name]
    if len(new) < len(new_jobs) or not all(map(_is_simple, new_jobs)):
        return Access.TRANSACTION
    alone = len(next(rows.statement_sized(new))) == len(new) and not [r for r in new if r.gate]
    return Access.ONE_WRITE if alone else Access.TRANSACTION


def _is_simple(new_job: NewJob) -> bool:
    """Whether the job can be stored before its id or the time is known."""
    row = new_job.row
    if row.unique_key or row.group_key or new_job.children or new_job.after:
        return False
    start_by = policy.start_by(row, 0) if row.policy else row.start_by
    return start_by is None and new_job.due_at is None and row.fair_key is None


def enqueue(new_jobs: Sequence[NewJob]) -> Operation[Sequence[int | Receipt]]:
    """For each job its new id, or a receipt if it met a unique key."""
    new_jobs = yield from published.completed(new_jobs, are_roots=True)
    if all(map(_is_simple, new_jobs)):
        new = [new_job.row for new_job in new_jobs]
        if {row.state for row in new} == {State.AVAILABLE}:  # so they wait for nothing
            return (yield from rows.insert(new, [*map(queue_topic, {row.queue for row in new})]))
        one_of_each = {(row.queue, row.kind, row.state, row.waits, row.gate): row for row in new}
        effects = effects_of([(NO_JOB, row) for row in one_of_each.values()])
        if effects.wake_ups:
            yield effects
        return (yield from rows.insert(new, () if effects.wake_ups else effects.topics))

    missing, renames, (roots, new) = yield from together(
        dependencies.pin(graphs.existing(new_jobs)),
        published.renames(new_job.row for new_job in new_jobs),
        _born(new_jobs),
    )
    if missing:
        raise UnknownDependency(min(missing))
    former = {id: job.former_keys for id, job in zip(roots, new_jobs, strict=True)}
    receipts = yield from _store(new_jobs, (yield from unique.aimed(new, renames, former)))
    return [receipts.get(id, id) for id in roots]


def enqueue_alone(new_jobs: Sequence[NewJob]) -> Operation[Sequence[int | Receipt]]:
    """`enqueue` as a whole transaction, in which one job takes one round trip."""
    first = new_jobs[0]
    must_read = first.row.by_name or first.former_keys or rule_of(first.row).reach.looks_further
    must_read = must_read or first.row.group_key != group_name(first.row)
    if len(new_jobs) > 1 or must_read or not (yield from transaction()).pipelines:
        return (yield from enqueue(new_jobs))
    if _is_simple(first):
        return (yield from committing(enqueue(new_jobs)))
    knows_last_id = (yield from dialect()).last_id is not None
    if first.children or first.after or first.due_at is not None or not knows_last_id:
        return (yield from enqueue(new_jobs))

    row = transitions.born(first, 0)
    effects = effects_of([(NO_JOB, row)])
    if row.unique_key and effects.wake_ups:  # a duplicate must leave none
        return (yield from enqueue(new_jobs))
    if effects.wake_ups:
        yield effects
    where = published.NOT_RENAMED if row.unique_key else "true"
    insert = rows.insert_under_last_id(row, () if effects.wake_ups else effects.topics, where)
    storing = together(rows.next_ids(1), clock(), insert)
    (ids, now, inserted), renames, _ = yield from committing(
        together(storing, published.renames([row]), _adopt_signals(new_jobs))
    )
    if inserted:
        return ids
    if renames:
        return (yield from enqueue(new_jobs))
    refused = list(_tree(first, now, iter(ids), None, None))
    receipts = yield from unique.insert(refused, were_refused=True)
    if not receipts[ids[0]].reason:
        yield from _adopt_signals(new_jobs)
    return list(receipts.values())


def enqueue_children(rounds: Sequence[tuple[Row, str, Sequence[NewJob]]]) -> Operation[None]:
    """Each round has its parent, its name and its children.

    The handlers have checked their dependencies. One that is gone since counts as failed.
    """
    given = [child for _, _, children in rounds for child in children]
    new_jobs = yield from published.completed(given, are_roots=False)
    if new_jobs:
        origins = [(parent, name) for parent, name, children in rounds for _ in children]
        _, (_, new) = yield from together(
            dependencies.pin(graphs.existing(new_jobs)), _born(new_jobs, origins)
        )
        yield from _store(new_jobs, new)


def _store(new_jobs: Sequence[NewJob], new: list[Row]) -> Operation[dict[int, Receipt]]:
    after = graphs.connect(new_jobs, new)
    plain = [row for row in new if not row.unique_key]
    yield from rows.insert(plain)
    yield Effects(changes=((NO_JOB, row) for row in plain))
    keyed = [row for row in new if row.unique_key]
    receipts = yield from unique.insert(keyed)
    yield from _adopt_signals(new_jobs)
    if after:
        yield from _store_edges(after, keyed, receipts)
    return receipts


def _adopt_signals(new_jobs: Sequence[NewJob]) -> Operation[None]:
    flows = [new for new in new_jobs if new.takes_signals]
    yield from kept.lengthen([_address(new) for new in flows if new.former_keys])
    yield from kept.adopt({(new.row.kind, new.row.unique_key) for new in flows})


def _address(new_job: NewJob) -> Address:
    address = Address((new_job.row.kind,), new_job.row.unique_key or "")
    return address._replace(shorter=address.scoped(*new_job.former_keys))


def _store_edges(
    after: dict[int, list[int]], keyed: list[Row], receipts: dict[int, Receipt]
) -> Operation[None]:
    """A duplicate has no edges of its own, and its dependants run after the holder of its key."""
    named = {id for ids in after.values() for id in ids}
    while gone := (
        yield from dependencies.pin({r.id for id, r in receipts.items() if id in named})
    ):
        receipts |= yield from unique.insert([row for row in keyed if receipts[row.id].id in gone])
    moved = {id: receipt.id for id, receipt in receipts.items() if receipt.id != id}
    yield from dependencies.insert_edges(
        {job: [moved.get(id, id) for id in ids] for job, ids in after.items() if job not in moved}
    )


def _born(
    new_jobs: Sequence[NewJob], origins: Sequence[tuple[Row, str]] = ()
) -> Operation[tuple[list[int], list[Row]]]:
    """The ids of the new jobs, and the rows of their trees. A child has a parent and a round."""
    given = [new_job.row for new_job in members(new_jobs)]
    fresh, now, shared = yield from together(
        rows.next_ids(len(given)), clock(), groups.not_yet_apart(given)
    )
    ids, roots, new = iter(fresh), [], []
    for index, new_job in enumerate(new_jobs):
        parent, round = origins[index] if origins else (None, None)
        tree = list(_tree(new_job, now, ids, parent, None))
        tree[0].round = round
        roots.append(tree[0].id)
        new += tree
    for row in new if shared else ():
        if groups.group_of(row) in shared:
            row.group_key = group_name(row)
    return roots, new


def _tree(
    new_job: NewJob, now: int, ids: Iterator[int], parent: Row | None, place: int | None
) -> Iterator[Row]:
    # A whole tree shares one place, parents first, so two trees cannot wait for each other's
    # groups however their ids interleave.
    id = next(ids)
    place = place or id
    columns: dict[str, Any] = {"id": id, "place": place if new_job.row.group_key else None}
    if parent:
        columns.update(parent_id=parent.id, paused=parent.paused or new_job.row.paused)
    if new_job.children:
        columns.update(is_parent=1, waits=Wait.DEPENDENCIES if new_job.after else Wait.CHILDREN)
    row = transitions.born(new_job, now, **columns)
    yield row
    for child in new_job.children:
        yield from _tree(child, now, ids, row, place)
