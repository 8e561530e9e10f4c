"""A job waits until it is the head of its group, which is the member that is first in order."""

import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from queue_runtime.driver import Batch, Statement
from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import Row, Standing, State, Wait
from queue_runtime.model.scope import group_name, may_share_a_tenant
from queue_runtime.operations import gates
from queue_runtime.operations.wait_reason import Locks, Repair, WaitReason, waking
from queue_runtime.storage import rows
from queue_runtime.storage.effects import SOON, Change, Effects, Topic, WakeUp, queue_topic
from queue_runtime.storage.operation import Operation, Queued, execute, query
from queue_runtime.values import MAX_INT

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
    "token",
    "awaits_undo",
)
"""All that `transitions.offered` and its effects read of a job that waits for its group."""
_WAITS = f"(waits = 'group' OR awaits_undo = id AND standing = {Standing.WAITING:d})"
"""Of a member: it waits for its group, or its undos do."""
_HELD = f"""(
    SELECT id FROM {{jobs}} WHERE id = head.id AND {_WAITS} AND place = head.place
        AND coalesce(awaits_undo, 0) = coalesce(head.awaits_undo, 0)
        AND coalesce(standing, -1) = head.standing AND queue || '' = head.queue
        AND coalesce(gate, '') = coalesce(head.gate, '')
        AND (fair_key IS NULL) = (head.fair_key IS NULL) {{skip_locked}}
)"""
"""Locks the job `head`, unless it is locked or has changed since the statement began."""


def _batch(groups: Collection[GroupId]) -> Batch:
    return Batch.of_rows((("wanted_queue", str), ("wanted_key", str)), groups)


def _heads(groups: Collection[GroupId]) -> Operation[list[tuple[Row, bool]]]:
    """Each group's head, and whether that still waits for its group and is now locked."""
    found = yield from query(
        f"""
        SELECT CASE WHEN {_WAITS} THEN {_HELD} END, {", ".join(_HEAD)}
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


_MEMBERS_READ = 200


def not_yet_apart(new: Iterable[Row]) -> Operation[set[GroupId]]:
    """The tenants' groups whose new jobs must queue under the plain name, so as to pass no job.

    A producer that has no `scope` enqueues there, and a worker moves each such job to its tenant's
    group when it claims it. Those that follow it go the same way, and so stay in order.
    """
    jobs = {group_of(j): j for j in new if j.group_key and j.group_key != group_name(j)}
    if not jobs:
        return set()
    plain = {group: (job.queue, group_name(job) or "") for group, job in jobs.items()}
    found = yield from query(
        f"""
        SELECT queue, group_key, headers
        FROM :groups AS wanted CROSS JOIN {{jobs}} WHERE id IN {{{_IN_ORDER} LIMIT :length}}
        """,
        groups=_batch(set(plain.values())),
        length=_MEMBERS_READ,
    )
    members: dict[GroupId, list[Row]] = {}
    for queue, key, headers in found:
        members.setdefault((queue, key), []).append(Row(headers=headers))
    return {
        group
        for group, job in jobs.items()
        if len(earlier := members.get(plain[group], [])) == _MEMBERS_READ
        or any(may_share_a_tenant(job, member) for member in earlier)
    }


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
                is_plain = old.state == State.RUNNING and not (old.gate or old.fair_key)
                yield _wake_up(group_of(old), ended=old.id if is_plain else None)
            lost_offer = old.standing == Standing.OFFERED and new.standing == Standing.WAITING
            is_new = moved or old.standing is None or old.place != new.place
            joined = new.standing is not None and is_new
            if joined or lost_offer or _waits(new) > _waits(old):
                yield _wake_up(group_of(new))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        yield from gates.lock_groups({wake_up.target for wake_up in wake_ups})
        if names := {wake_up.target for wake_up in wake_ups if not wake_up.ended}:
            yield from self._wake_heads(names)
        if ended := {w.target: w.ended for w in wake_ups if w.ended and w.target not in names}:
            yield from _wake_plain_heads(ended)
            if zlib.crc32(b"%d" % min(ended.values())) % _MARK_EVERY == 0:
                yield from mark_first_places(ended)

    def _wake_heads(self, names: set[str]) -> Operation[None]:
        sql = "UPDATE {gates} SET first_place = NULL WHERE name IN :names AND first_place > 0"
        yield from execute(sql, names=list(names))
        heads = yield from _heads([_split(name) for name in names])
        offered = [group_of(head) for head, _ in heads if head.standing == Standing.OFFERED]
        missed = (yield from _take_back_offers(offered)) if offered else []
        waiting = [pair for pair in heads if _waits(pair[0])]
        yield from rows.save(
            (head, transitions.offered(head)) for head, locked in waiting if locked
        )
        missed += [group_of(head) for head, locked in waiting if not locked]
        yield Effects(*(_wake_up(group, SOON) for group in missed))

    def explain(self, job: Row) -> Operation[Explanation | None]:
        for _, first in (yield from self.blockers([job])):
            text = f"waits behind job {first} in group {group_name(job)!r}"
            return say(job, Reason.GROUP, text, blocked_by=first)
        return None

    def blockers(self, jobs: list[Row]) -> Operation[list[tuple[int, int]]]:
        found = yield from fronts(set(map(group_of, jobs)), 1)
        pairs = [(job.id, first.id) for job in jobs for first in found.get(group_of(job), ())]
        return [(id, first) for id, first in pairs if id != first]

    def sweep(self) -> Operation[list[Repair]]:
        found = yield from query(
            f"""
            SELECT queue, group_key FROM {{jobs}} WHERE state = 'pending' AND waits = 'group'
            UNION SELECT queue, group_key FROM {{jobs}} WHERE awaits_undo IS NOT NULL AND {_WAITS}
            """
        )
        return waking([_wake_up((queue, key)) for queue, key in found])


def _waits(job: Row) -> bool:
    return job.waits == Wait.GROUP or transitions.undos_await_group(job)


def _wake_up(group: GroupId, delay: int | None = None, ended: int | None = None) -> WakeUp:
    return WakeUp(Group.subject, gate_of(group), delay=delay, ended=ended)


def gate_of(group: GroupId) -> str:
    """No limit's gate starts with a line break, so groups share their table."""
    queue, key = group
    return f"\n{len(queue)}:{queue}{key}"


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
        if _waits(earlier):
            changes.append((earlier, transitions.offered(earlier)))
    yield from rows.save(changes)
    return missed


_MARK_EVERY = 16
_NAMED = (("wanted_gate", str), ("wanted_queue", str), ("wanted_key", str))
_BOUNDED = f"""(
    SELECT wanted_gate, wanted_queue, wanted_key, coalesce((
        SELECT first_place FROM {{gates}} WHERE name = wanted_gate AND first_place > 0 AND (
            SELECT 1 FROM {{nudges}} WHERE subject = 'group' AND target = wanted_gate LIMIT 1
        ) IS NULL
    ), 0) AS lowest FROM :groups AS wanted LIMIT {MAX_INT} OFFSET 0
) AS bounded"""


def _first_of_each_standing(column: str) -> list[str]:
    return [
        f"""(
            SELECT {column} FROM {{jobs}} WHERE queue = wanted_queue AND group_key = wanted_key
                AND standing = {standing:d} AND place >= lowest ORDER BY standing, place, id LIMIT 1
        )"""
        for standing in Standing
    ]


_FIRST_MEMBERS = f"""(
    SELECT wanted_gate, coalesce({", ".join(_first_of_each_standing("id"))}) AS first_id
    FROM {_BOUNDED} LIMIT {MAX_INT} OFFSET 0
) AS firsts CROSS JOIN {{jobs}} AS head WHERE {{id = first_id}}"""
_PASS_ON = f"""
    UPDATE {{jobs}} SET state = 'available', waits = NULL, standing = CASE standing
        WHEN {Standing.STARTED:d} THEN standing ELSE {Standing.OFFERED:d} END
    WHERE id IN {{
        SELECT CASE WHEN waits = 'group' AND gate IS NULL AND fair_key IS NULL THEN {_HELD} END
        FROM {_FIRST_MEMBERS}
    }} RETURNING id
"""
_LEAVE_THE_REST = f"""
    INSERT INTO {{nudges}} (due_at, subject, target, freed, tokens, reset)
    SELECT {{now}}, 'group', wanted_gate, 0, 0, 0 FROM {_FIRST_MEMBERS}
        AND {{in_sequence}} AND {_WAITS} RETURNING id
"""


def _named(names: Collection[str]) -> Batch:
    return Batch.of_rows(_NAMED, [(name, *_split(name)) for name in names])


def _wake_plain_heads(names: Collection[str]) -> Operation[None]:
    """`transitions.offered` in SQL, so that it travels with the commit. The gates are locked.

    A first member that is locked, or has a limit or a fair key, is left to a later transaction.
    """
    params = {"groups": _named(names)}
    topics = {queue_topic(_split(name)[0]) for name in names}
    yield (passed := Queued(Statement(_PASS_ON, params, topics)))
    if len(passed.rows) < len(names):  # as it always is while the statement is only queued
        yield Queued(Statement(_LEAVE_THE_REST, params, [Topic.WAKE_UP]))


def mark_first_places(names: Collection[str]) -> Operation[None]:
    """Note in locked gates where their groups start, so that a head is sought from there.

    While an old transaction is open, Postgres keeps the index entries of every member that has
    left. A job that joins in front of the mark has a wake-up: the mark does not count while that
    is stored, and reconciling it clears the mark.
    """
    places = " UNION ALL ".join(f"SELECT {p} AS place" for p in _first_of_each_standing("place"))
    return execute(
        f"""
        UPDATE {{gates}} SET first_place = (SELECT min(place) FROM ({places}) AS places)
        FROM {_BOUNDED} WHERE name = wanted_gate
        """,
        groups=_named(names),
    )
