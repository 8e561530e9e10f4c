"""Storing new jobs."""

from collections.abc import Iterator, Sequence
from typing import Any

from queue_runtime.driver import Access
from queue_runtime.model import transitions
from queue_runtime.model.new_jobs import members
from queue_runtime.model.outcomes import Draft
from queue_runtime.model.row import Row, Wait
from queue_runtime.operations.lifecycle import unique
from queue_runtime.operations.lifecycle.unique import Receipt
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, clock


def access_for(drafts: Sequence[Draft]) -> Access:
    if not all(map(_is_simple, drafts)):
        return Access.TRANSACTION
    new = [draft.row for draft in drafts]
    alone = len(next(rows.statement_sized(new))) == len(new) and not any(r.gate for r in new)
    return Access.ONE_WRITE if alone else Access.TRANSACTION


def _is_simple(draft: Draft) -> bool:
    """Whether the draft can be stored before its id or the time is known."""
    row = draft.row
    return draft.due_at is None and not (row.unique_key or row.group_key or draft.children)


def enqueue(drafts: Sequence[Draft]) -> Operation[Sequence[int | Receipt]]:
    """For each draft its new id, or a receipt if it met a unique key."""
    if all(map(_is_simple, drafts)):
        new = [draft.row for draft in drafts]
        one_of_each = {(row.queue, row.kind, row.state, row.waits, row.gate): row for row in new}
        aftermath = rows.owed((None, row) for row in one_of_each.values())
        if aftermath.nudges:
            yield aftermath
        return (yield from rows.insert(new, () if aftermath.nudges else aftermath.topics))

    roots, new = yield from _born(drafts)
    yield from _insert([row for row in new if not row.unique_key])
    receipts = yield from unique.insert([row for row in new if row.unique_key])
    return [receipts.get(id, id) for id in roots]


def enqueue_children(parent: Row, round: str, drafts: Sequence[Draft]) -> Operation[None]:
    if drafts:
        _, new = yield from _born(drafts, parent, round)
        yield from _insert(new)


def _insert(new: list[Row]) -> Operation[None]:
    yield from rows.insert(new)
    yield rows.owed((None, row) for row in new)


def _born(
    drafts: Sequence[Draft], parent: Row | None = None, round: str | None = None
) -> Operation[tuple[list[int], list[Row]]]:
    """The ids of the drafts, and the rows of their whole trees."""
    ids = iter((yield from rows.next_ids(sum(1 for _ in members(drafts)))))
    now = yield from clock()
    roots, new = [], []
    for draft in drafts:
        tree = list(_tree(draft, now, ids, parent, None))
        tree[0].round = round
        roots.append(tree[0].id)
        new += tree
    return roots, new


def _tree(
    draft: Draft, now: int, ids: Iterator[int], parent: Row | None, place: int | None
) -> Iterator[Row]:
    # A whole tree shares one place, parents first, so two trees cannot wait for each other's
    # groups however their ids interleave.
    id = next(ids)
    place = place or id
    columns: dict[str, Any] = {"id": id, "place": place if draft.row.group_key else None}
    if parent:
        columns.update(parent_id=parent.id, paused=parent.paused or draft.row.paused)
    if draft.children:
        columns.update(is_parent=1, waits=Wait.CHILDREN)
    row = transitions.born(draft, now, **columns)
    yield row
    for child in draft.children:
        yield from _tree(child, now, ids, row, place)
