"""A job waits until it is the head of its group, which is the member that is first in order."""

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


def group_of(job: Row) -> GroupId:
    return job.queue, job.group_key or ""


_IN_ORDER = """
    SELECT id FROM {jobs}
    WHERE queue = wanted_queue AND group_key = wanted_key AND standing IS NOT NULL
    ORDER BY standing, place, id
"""
_HEAD = (
    "id",
    "kind",
    "queue",
    "state",
    "waits",
    "group_key",
    "standing",
    "place",
    "gate",
    "fair_key",
)
"""All that `transitions.offered` and its effects read of a job that waits for its group."""


def _batch(groups: Collection[GroupId]) -> Batch:
    return Batch.of_rows((("wanted_queue", str), ("wanted_key", str)), groups)


def _heads(groups: Collection[GroupId]) -> Operation[list[tuple[Row, bool]]]:
    """Each group's head, and whether that still waits for its group and is now locked."""
    found = yield from query(
        f"""
        SELECT CASE WHEN waits = 'group' THEN (
            SELECT 1 FROM {{jobs}} WHERE id = head.id AND waits = 'group' AND place = head.place
                AND coalesce(standing, -1) = head.standing
                AND coalesce(gate, '') = coalesce(head.gate, '')
                AND (fair_key IS NULL) = (head.fair_key IS NULL) {{skip_locked}}
        ) END, {", ".join(_HEAD)}
        FROM :groups AS wanted CROSS JOIN {{jobs}} AS head WHERE id IN {{{_IN_ORDER} LIMIT 1}}
        """,
        groups=_batch(groups),
    )
    return [(Row(**dict(zip(_HEAD, head, strict=True))), bool(locked)) for locked, *head in found]


def fronts(groups: Collection[GroupId], length: int) -> Operation[dict[GroupId, list[Member]]]:
    """The first members of each group, in order."""
    found = yield from query(
        f"""
        SELECT queue, group_key, standing, place, id
        FROM :groups AS wanted CROSS JOIN {{jobs}} WHERE id IN {{{_IN_ORDER} LIMIT :length}}
        """,
        groups=_batch(groups),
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
            lost_offer = old.standing == Standing.OFFERED and new.standing == Standing.WAITING
            joined = new.standing is not None and (moved or old.standing is None)
            if joined or lost_offer or new.waits == self.name != old.waits:
                yield self._wake_up(group_of(new))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        names = {wake_up.target for wake_up in wake_ups}
        yield from gates.lock_groups(names)
        heads = yield from _heads([_split(name) for name in names])
        offered = [group_of(head) for head, _ in heads if head.standing == Standing.OFFERED]
        missed = (yield from _take_back_offers(offered)) if offered else []
        waiting = [pair for pair in heads if pair[0].waits == self.name]
        yield from rows.save(
            (head, transitions.offered(head)) for head, locked in waiting if locked
        )
        missed += [group_of(head) for head, locked in waiting if not locked]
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

    def _wake_up(self, group: GroupId, delay: int | None = None) -> WakeUp:
        """No limit's gate starts with a line break, so groups share their table."""
        queue, key = group
        return WakeUp(self.subject, f"\n{len(queue)}:{queue}{key}", delay=delay)


def _split(gate: str) -> GroupId:
    length, _, rest = gate[1:].partition(":")
    return rest[: int(length)], rest[int(length) :]


def _take_back_offers(offered: list[GroupId]) -> Operation[list[GroupId]]:
    """An earlier job may have joined before the head has started, and then goes first.

    Gives the groups that were missed, because one of the two was locked or has changed.
    """
    pairs = {
        group: front
        for group, front in (yield from fronts(offered, 2)).items()
        if front[0].standing == Standing.OFFERED and front[-1][1:] < front[0][1:]
    }
    now, locked, _ = yield from rows.lock([member.id for pair in pairs.values() for member in pair])
    current = {(job.standing, job.place, job.id) for job in locked.values()}
    changes: list[Change] = []
    missed = []
    for group, pair in pairs.items():
        if not current.issuperset(pair):
            missed.append(group)
            continue
        later, earlier = (locked[member.id] for member in pair)
        changes.append((later, transitions.route(later, now)))
        if earlier.waits == Wait.GROUP:
            changes.append((earlier, transitions.offered(earlier)))
    yield from rows.save(changes)
    return missed
