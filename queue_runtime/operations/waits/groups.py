"""Giving each group's turn to the job that is first in its line."""

from collections.abc import Collection
from typing import NamedTuple, TypeAlias

from queue_runtime.driver import Batch
from queue_runtime.model import transitions
from queue_runtime.model.row import Standing, Wait
from queue_runtime.operations.waits import gates
from queue_runtime.storage import rows
from queue_runtime.storage.effects import SOON, Aftermath, Nudge, Subject, group_name, split_group
from queue_runtime.storage.operation import Operation, query
from queue_runtime.storage.rows import Change

Group: TypeAlias = tuple[str, str]


class Member(NamedTuple):
    standing: int
    place: int
    id: int
    waits: str | None
    gate: str | None


def lines(groups: Collection[Group], length: int) -> Operation[dict[Group, list[Member]]]:
    """The front of each group's line. A group is its queue and its key."""
    found = yield from query(
        """
        SELECT queue, group_key, standing, place, id, waits, gate
        FROM :groups AS line CROSS JOIN {jobs}
        WHERE id IN {
            SELECT id FROM {jobs}
            WHERE queue = line_queue AND group_key = line_key AND standing IS NOT NULL
            ORDER BY standing, place, id LIMIT :length
        }
        """,
        groups=Batch.of_rows((("line_queue", str), ("line_key", str)), groups),
        length=length,
    )
    members: dict[Group, list[Member]] = {}
    for values in sorted(map(tuple, found)):
        members.setdefault(values[:2], []).append(Member._make(values[2:]))
    return members


def look(nudges: list[Nudge]) -> Operation[None]:
    names = {nudge.target for nudge in nudges}
    yield from gates.lock_groups(names)
    simple: dict[Group, Member] = {}
    others: dict[Group, tuple[Member, ...]] = {}
    for group, line in (yield from lines([split_group(name) for name in names], 2)).items():
        first, last = line[0], line[-1]
        if first.standing == Standing.OFFERED and (last.place, last.id) < (first.place, first.id):
            others[group] = (last, first)  # an earlier job has joined before `first` started
        elif first.waits == Wait.GROUP and first.gate:
            others[group] = (first,)
        elif first.waits == Wait.GROUP:
            simple[group] = first

    woken = yield from rows.wake([(m.id, m.place) for m in simple.values()], Wait.GROUP)
    missed = [group for group, member in simple.items() if member.id not in woken]
    missed += yield from _offer(others)
    yield Aftermath(*(Nudge(Subject.GROUP, group_name(*group), delay=SOON) for group in missed))


def _offer(turns: dict[Group, tuple[Member, ...]]) -> Operation[list[Group]]:
    """Give each turn to the first member, taking it from the second. Gives the groups missed."""
    now, locked, _ = yield from rows.lock([member.id for turn in turns.values() for member in turn])
    current = {id: (r.standing, r.place, id, r.waits, r.gate) for id, r in locked.items()}
    changes: list[Change] = []
    missed = []
    for group, (first, *overtaken) in turns.items():
        if any(current.get(member.id) != member for member in (first, *overtaken)):
            missed.append(group)
            continue
        changes += [(locked[m.id], transitions.route(locked[m.id], now)) for m in overtaken]
        if first.waits == Wait.GROUP:
            changes.append((locked[first.id], transitions.offered(locked[first.id])))
    yield from rows.save(changes)
    return missed
