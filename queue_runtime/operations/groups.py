"""Giving each group's turn to the job that is first in its line."""

from collections.abc import Collection
from typing import NamedTuple, TypeAlias

from queue_runtime.driver import Batch
from queue_runtime.model import transitions
from queue_runtime.model.aftermath import SOON, Aftermath, Nudge, Subject, group_name, split_group
from queue_runtime.model.row import Standing, Wait
from queue_runtime.operations import gates, rows
from queue_runtime.operations.operation import Operation, query
from queue_runtime.operations.rows import Change

Group: TypeAlias = tuple[str, str]


class Member(NamedTuple):
    standing: int
    place: int
    id: int
    waits: str | None


def lines(groups: Collection[Group], length: int) -> Operation[dict[Group, list[Member]]]:
    """The front of each group's line. A group is its queue and its key."""
    found = yield from query(
        """
        SELECT queue, group_key, standing, place, id, waits FROM :groups AS line CROSS JOIN {jobs}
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
    for queue, key, *member in sorted(map(tuple, found)):
        members.setdefault((queue, key), []).append(Member(*member))
    return members


def look(nudges: list[Nudge]) -> Operation[None]:
    names = {nudge.target for nudge in nudges}
    yield from gates.lock_groups(names)
    turns: dict[Group, tuple[Member, ...]] = {}
    for group, (first, *behind) in (yield from lines([split_group(n) for n in names], 2)).items():
        if first.standing == Standing.OFFERED and behind and behind[0][1:3] < first[1:3]:
            turns[group] = (behind[0], first)  # an earlier job has joined before `first` started
        elif first.waits == Wait.GROUP:
            turns[group] = (first,)

    now, locked, _ = yield from rows.lock([member.id for turn in turns.values() for member in turn])
    as_read = {id: Member(r.standing, r.place, id, r.waits) for id, r in locked.items()}  # type: ignore[arg-type]
    changes: list[Change] = []
    for group, (first, *overtaken) in turns.items():
        if any(as_read.get(member.id) != member for member in (first, *overtaken)):
            yield Aftermath(Nudge(Subject.GROUP, group_name(*group), delay=SOON))
            continue
        changes += [(locked[m.id], transitions.route(locked[m.id], now)) for m in overtaken]
        if first.waits == Wait.GROUP:
            changes.append((locked[first.id], transitions.offered(locked[first.id])))
    yield from rows.save(changes)
