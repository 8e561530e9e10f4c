"""A job waits for its turn in its group. The turn goes to the member that is first in order."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from queue_runtime.driver import Batch
from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import Row, Standing, Wait
from queue_runtime.operations import gates
from queue_runtime.operations.wait_reason import Locks, Repair, WaitReason, waking
from queue_runtime.storage import rows
from queue_runtime.storage.effects import SOON, Change, Effects, WakeUp
from queue_runtime.storage.operation import Operation, query

GroupId: TypeAlias = tuple[str, str]
"""A queue and a key."""


class Member(NamedTuple):
    standing: int
    place: int
    id: int
    waits: str | None
    gate: str | None
    fair_key: str | None


def group_of(job: Row) -> GroupId:
    return job.queue, job.group_key or ""


def fronts(groups: Collection[GroupId], length: int) -> Operation[dict[GroupId, list[Member]]]:
    """The first members of each group, in order."""
    found = yield from query(
        """
        SELECT queue, group_key, standing, place, id, waits, gate, fair_key
        FROM :groups AS wanted CROSS JOIN {jobs}
        WHERE id IN {
            SELECT id FROM {jobs}
            WHERE queue = wanted_queue AND group_key = wanted_key AND standing IS NOT NULL
            ORDER BY standing, place, id LIMIT :length
        }
        """,
        groups=Batch.of_rows((("wanted_queue", str), ("wanted_key", str)), groups),
        length=length,
    )
    members: dict[GroupId, list[Member]] = {}
    for values in sorted(map(tuple, found)):
        members.setdefault(values[:2], []).append(Member._make(values[2:]))
    return members


class Group(WaitReason):
    name = Wait.GROUP
    subject = "group"
    locks = Locks.GATES

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if not (old.group_key or new.group_key):
                continue
            moved = group_of(old) != group_of(new)
            if old.standing is not None and (moved or new.standing is None):
                yield self._wake_up(group_of(old))
            lost_turn = old.standing == Standing.OFFERED and new.standing == Standing.WAITING
            joined = new.standing is not None and (moved or old.standing is None)
            if joined or lost_turn or new.waits == self.name != old.waits:
                yield self._wake_up(group_of(new))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        names = {wake_up.target for wake_up in wake_ups}
        yield from gates.lock_groups(names)
        simple: dict[GroupId, Member] = {}
        others: dict[GroupId, tuple[Member, ...]] = {}
        for group, front in (yield from fronts([_split(name) for name in names], 2)).items():
            first, last = front[0], front[-1]
            overtaken = (last.place, last.id) < (first.place, first.id)
            if first.standing == Standing.OFFERED and overtaken:
                others[group] = (last, first)  # an earlier job has joined before `first` started
            elif first.waits == self.name and (first.gate or first.fair_key is not None):
                others[group] = (first,)
            elif first.waits == self.name:
                simple[group] = first

        woken = yield from rows.wake([(m.id, m.place) for m in simple.values()], self.name)
        missed = [group for group, member in simple.items() if member.id not in woken]
        missed += yield from _offer(others)
        yield Effects(*(self._wake_up(group, SOON) for group in missed))

    def explain(self, job: Row) -> Operation[Explanation | None]:
        for _, first in (yield from self.blockers([job])):
            text = f"waits behind job {first} in group {job.group_key!r}"
            return say(job, Reason.GROUP, text, blocked_by=first)
        return None

    def blockers(self, jobs: list[Row]) -> Operation[list[tuple[int, int]]]:
        found = yield from fronts(set(map(group_of, jobs)), 1)
        pairs = [(job.id, first.id) for job in jobs for first in found.get(group_of(job), ())]
        return [(id, first) for id, first in pairs if id != first]

    def sweep(self) -> Operation[list[Repair]]:
        found = yield from query(
            """
            SELECT DISTINCT queue, group_key FROM {jobs} WHERE state = 'pending' AND waits = 'group'
            """
        )
        return waking([self._wake_up((queue, key)) for queue, key in found])

    def _wake_up(self, group: GroupId, delay: int = 0) -> WakeUp:
        """No limit's gate starts with a line break, so groups share their table."""
        queue, key = group
        return WakeUp(self.subject, f"\n{len(queue)}:{queue}{key}", delay=delay)


def _split(gate: str) -> GroupId:
    length, _, rest = gate[1:].partition(":")
    return rest[: int(length)], rest[int(length) :]


def _offer(turns: dict[GroupId, tuple[Member, ...]]) -> Operation[list[GroupId]]:
    """Give each turn to the first member, taking it from the second. Gives the groups missed."""
    now, locked, _ = yield from rows.lock([member.id for turn in turns.values() for member in turn])
    current = {
        id: (r.standing, r.place, id, r.waits, r.gate, r.fair_key) for id, r in locked.items()
    }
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
