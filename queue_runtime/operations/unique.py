"""Taking unique keys. The unique index decides every race; the rest only explains or makes way.

A debounced call that arrives while its duplicate runs waits as that job's successor. It needs no
wake-up: the transaction that stores the running job's outcome hands the key over.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from queue_runtime.errors import InvalidInput
from queue_runtime.model import scope, transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.policy import has_dependencies
from queue_runtime.model.row import Row, State, Wait
from queue_runtime.model.unique import (
    DuplicateReason,
    EnqueueOutcome,
    blocks,
    lacks_key,
    rule_of,
    successor_key,
    unscoped,
)
from queue_runtime.operations import published
from queue_runtime.operations.wait_reason import Repair, WaitReason
from queue_runtime.operations.workflows import dependencies, signals, trees
from queue_runtime.operations.workflows.signals import Signals
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, Change, Effects
from queue_runtime.storage.operation import Operation, chunks, query
from queue_runtime.storage.rows import Key


class Debounce(WaitReason):
    name = Wait.DUPLICATE

    def explain(self, job: Row) -> Operation[Explanation | None]:
        _, held = yield from rows.holders([(job.kind, job.unique_key)])
        for running in held.values():
            text = f"waits for job {running.id}, which is running with the same unique key"
            return say(job, Reason.TWIN, text, blocked_by=running.id)
        return None

    def sweep(self) -> Operation[list[Repair]]:
        """Freeing a successor can meet a duplicate that is not yet committed, so it never waits."""
        found = yield from query(
            """
            SELECT id FROM {jobs} AS successor WHERE state = 'pending' AND waits = :waits
            AND NOT EXISTS (
                SELECT 1 FROM {jobs} WHERE kind = successor.kind AND held_key = successor.unique_key
            )
            """,
            waits=self.name,
        )
        stranded = [id for (id,) in found]
        return [Repair(partial(self._free, ids), patient=False) for ids in chunks(stranded)]

    def _free(self, ids: Sequence[int]) -> Operation[None]:
        now, locked, _ = yield from rows.lock(ids)
        waiting = {(j.kind, j.unique_key): j for j in locked.values() if j.waits == self.name}
        _, held = yield from rows.holders(list(waiting))
        stranded = [job for key, job in waiting.items() if key not in held]
        yield from rows.save((job, transitions.succeeding(job, now)) for job in stranded)


def lock_successors(jobs: Collection[Row], *, wait: bool) -> Operation[rows.Locked]:
    """The successors of locked, running jobs, by the id of the job that each one follows."""
    followed = {
        (job.kind, successor_key(job)): job.id
        for job in jobs
        if job.unique_key and job.state == State.RUNNING and rule_of(job).replace
    }
    _, held = yield from rows.holders(list(followed))
    duplicate_of = {row.id: followed[kind, key or ""] for (kind, key), row in held.items()}
    now, locked, busy = yield from rows.lock(duplicate_of, wait=wait)
    waiting = {duplicate_of[id]: row for id, row in locked.items() if not row.is_final}
    return rows.Locked(now, waiting, {duplicate_of[id] for id in busy})


class Receipt(NamedTuple):
    id: int
    outcome: EnqueueOutcome
    reason: DuplicateReason | None = None


def _key(row: Row) -> Key:
    return row.kind, row.unique_key


def aimed(
    new: list[Row], renames: Mapping[str, str], former_keys: Mapping[int, Sequence[str]]
) -> Operation[list[Row]]:
    """Before anything is stored: aim each job at a holder that the index alone would not find.

    Such a holder was stored under another name of its task, before that gained a parameter, or
    before its middleware had a scope.
    """
    places = {}
    for row in (row for row in new if row.unique_key):
        reach, former = rule_of(row).reach, former_keys.get(row.id, ())
        if reach.looks_further or former or row.kind in renames:
            places[row.id] = _places(row, [*reach.aliases, renames.get(row.kind, row.kind)], former)
    if not (reaching := [row for row in new if row.id in places]):
        return new
    now, held = yield from rows.holders({key for keys in places.values() for key in keys})
    moved: dict[int, Row] = {}
    first: dict[Key, Row] = {}
    for row in reaching:
        if holder := _first_blocking(row, [held.get(key) for key in places[row.id]], now):
            key = holder.unique_key
            moved[row.id] = replace(row, kind=holder.kind, unique_key=key, held_key=key)
        _refuse_another_owner(holder or first.setdefault(_key(row), row), row)
    return [moved.get(row.id, row) for row in new]


def _places(row: Row, aliases: Collection[str], former_keys: Sequence[str] = ()) -> list[Key]:
    """Where a duplicate could be, starting with the job's own kind and key."""
    own = unscoped(row.unique_key or "")
    tenant = (row.unique_key or "").removesuffix(own)
    keys = dict.fromkeys(prefix + key for key in (own, *former_keys) for prefix in (tenant, ""))
    return [(kind, key) for key in keys for kind in dict.fromkeys([row.kind, *aliases])]


def _first_blocking(
    row: Row, holders: list[Row | None], now: int, ignore: DuplicateReason | None = None
) -> Row | None:
    names = rule_of(row).reach.scope
    for holder in holders:
        is_other = holder is not None and holder.id != row.id and blocks(holder, now, ignore)
        if holder and rule_of(holder).by is not None and _differ_in_arguments(holder, row):
            continue  # its key is of the arguments that it chose, and not a former one
        if holder and is_other and scope.chosen(holder, names) == scope.chosen(row, names):
            return holder
    return None


def _differ_in_arguments(one: Row, other: Row) -> bool:
    return unscoped(one.unique_key or "") != unscoped(other.unique_key or "")


def _refuse_another_owner(holder: Row, row: Row) -> None:
    if holder.headers == row.headers or (allowed := rule_of(row).reach.may_differ) is None:
        return
    if names := scope.differing(holder, row, allowed):
        raise InvalidInput(
            f"{row.kind!r} has the unique key of a job whose header {names[0]!r} differs, and that"
            " may be another tenant's job, so nothing was enqueued. Give each middleware a scope:"
            f" scope = ({names[0]!r},) if that header says whose job it is, and otherwise ()"
        )


def insert(new: Sequence[Row], *, were_refused: bool = False) -> Operation[dict[int, Receipt]]:
    """Enqueue unique jobs as if one by one. The receipts are keyed by the rows' own ids.

    `were_refused` says that an insert has just found their keys taken.
    """
    first: dict[Key, Row] = {}
    last_debounced: dict[Key, Row] = {}
    for row in new:
        if first.setdefault(_key(row), row) is not row and rule_of(row).replace:
            earlier = last_debounced.get(_key(row), row)
            paused = bool(earlier.paused or row.paused)  # a pause outlasts a replacement
            last_debounced[_key(row)] = transitions.paused(row, row.created_at, paused)
    receipts = yield from _decide(first.values(), were_refused)
    receipts |= yield from _decide(last_debounced.values())
    for row in new:
        if row.id in receipts:
            continue
        if rule_of(row).replace:
            receipts[row.id] = receipts[last_debounced[_key(row)].id]
        else:
            id, _, reason = receipts[first[_key(row)].id]
            reason = reason or DuplicateReason.UNFINISHED
            receipts[row.id] = Receipt(id, EnqueueOutcome.DUPLICATE, reason)
    return receipts


def _decide(new: Collection[Row], were_refused: bool = False) -> Operation[dict[int, Receipt]]:
    receipts: dict[int, Receipt] = {}
    undecided = sorted(new, key=_key)  # so that two batches cannot wait for each other
    while undecided:
        inserted = set() if were_refused else set((yield from rows.insert(undecided)))
        were_refused = False
        yield Effects(changes=((NO_JOB, row) for row in undecided if row.id in inserted))
        receipts |= {id: Receipt(id, EnqueueOutcome.INSERTED) for id in inserted}

        refused = [row for row in undecided if row.id not in inserted]
        now, held = yield from rows.holders([_key(row) for row in refused])
        contested: dict[int, Row] = {}
        for row in refused:
            if (holder := held.get(_key(row))) is None:
                continue
            if reason := blocks(holder, now):
                _refuse_another_owner(holder, row)  # it has committed since `aimed` looked
            if reason and not _debounces(holder, row):
                receipts[row.id] = Receipt(holder.id, EnqueueOutcome.DUPLICATE, reason)
            else:
                contested[holder.id] = row
        receipts |= yield from _take_over(contested)
        changed = {row.id: row for row in contested.values()}
        undecided = [changed.get(row.id, row) for row in refused if row.id not in receipts]
    return receipts


def _debounces(holder: Row, row: Row) -> bool:
    return not holder.is_final and rule_of(holder).replace and rule_of(row).replace


def _revives(holder: Row, row: Row) -> bool:
    """A job's dependencies never change, which is what keeps cycles out."""
    cooled_down = holder.state != State.COMPLETED and rule_of(holder).cooldown is not None
    may_differ = rule_of(row).reach.may_differ
    if may_differ is not None and scope.differing(holder, row, may_differ):
        return False  # the holder's id may be in another tenant's hands
    is_tied = holder.awaits_undo or has_dependencies(holder) or has_dependencies(row)
    return cooled_down and not is_tied


def _take_over(contested: dict[int, Row]) -> Operation[dict[int, Receipt]]:
    """Replace, follow, revive or displace holders. A row with no receipt tries to insert again.

    It does so as it then is in `contested`: behind the undos of the flow that it has displaced.
    """
    now, locked, _ = yield from rows.lock(contested, wait=True)
    held = [h for h in locked.values() if h.held_key == contested[h.id].unique_key]
    _, successors, _ = yield from lock_successors(held, wait=True)
    revivable = {h.id for h in held if h.is_final and _revives(h, contested[h.id])}
    revivable -= yield from dependencies.with_dependants(revivable)  # they named the old call
    receipts: dict[int, Receipt] = {}
    changes: list[Change] = []
    following: list[Row] = []
    for holder in held:
        row = contested[holder.id]
        if _debounces(holder, row):
            waiting = successors.get(holder.id) if holder.state == State.RUNNING else holder
            if waiting:
                changes.append((waiting, transitions.replaced(waiting, row, now)))
                receipts[row.id] = Receipt(waiting.id, EnqueueOutcome.REPLACED)
            else:
                following.append(transitions.following(row, now))
                receipts[row.id] = Receipt(row.id, EnqueueOutcome.INSERTED)
        elif blocks(holder, now):
            continue
        elif holder.id in revivable:
            changes.append((holder, transitions.revived(holder, row)))
            receipts[row.id] = Receipt(holder.id, EnqueueOutcome.REVIVED)
        else:
            changes.append((holder, transitions.unkeyed(holder)))
            if holder.awaits_undo:
                contested[holder.id] = transitions.behind_undo(row, holder.awaits_undo, now)
    yield from _set_signals_aside([new for old, new in changes if not old.is_final])
    yield from rows.save(changes)
    yield from _start_afresh([before for before, after in changes if after.held_key])
    yield from rows.insert(following)
    yield Effects(changes=((NO_JOB, row) for row in following))
    return receipts


def _set_signals_aside(replacements: list[Row]) -> Operation[None]:
    """An approval of one version is not for the next."""
    if signalled := (yield from signals.with_unread([row.id for row in replacements])):
        old = {row.id: row.args for row in (yield from rows.fetch(signalled))}
        changed = [row.id for row in replacements if old.get(row.id, row.args) != row.args]
        yield from signals.set_aside_unread(changed)


def _start_afresh(reused: list[Row]) -> Operation[None]:
    """Steps and gathered children belong to the row's old life."""
    yield from rows.forget_steps([row.id for row in reused if row.token])
    if revived := [row.id for row in reused if row.is_final]:
        yield from Signals().forget(revived)
    yield from trees.detach_children([row.id for row in reused if row.is_parent])


def rivals(
    jobs: Sequence[Row], ignore: DuplicateReason | None = None, *, look_only: bool = False
) -> Operation[dict[int, int]]:
    """For locked jobs that are to run again, the id of each one's rival for its key, if any.

    A holder that no longer blocks gives way, unless it is one of `jobs`. An earlier job wins.
    """
    returning = [job for job in jobs if lacks_key(job)]
    staying = {job.id for job in jobs}
    names = (yield from published.other_names({job.kind for job in returning})) if returning else {}
    elsewhere = {
        job.id: _places(job, names.get(job.kind, rule_of(job).reach.aliases))[1:]
        for job in returning
    }
    now, others = yield from rows.holders({key for keys in elsewhere.values() for key in keys})
    found = {
        job.id: holder.id
        for job in returning
        if (holder := _first_blocking(job, [others.get(k) for k in elsewhere[job.id]], now, ignore))
    }
    returning = [job for job in returning if job.id not in found]
    now, held = yield from rows.holders({_key(row) for row in returning})
    lapsed = [
        h.id
        for h in held.values()
        if not (h.id in staying or h.awaits_undo or blocks(h, now, ignore))
    ]
    giving_way = set(lapsed)
    if not look_only:
        _, locked, _ = yield from rows.lock(lapsed, wait=True)
        giving_way = {
            id
            for id, holder in locked.items()
            if not (holder.awaits_undo or blocks(holder, now, ignore))
        }
        yield from rows.save((locked[id], transitions.unkeyed(locked[id])) for id in giving_way)
    owners = {key: holder.id for key, holder in held.items() if holder.id not in giving_way}
    return found | {
        row.id: owner
        for row in returning
        if (owner := owners.setdefault(_key(row), row.id)) != row.id
    }
