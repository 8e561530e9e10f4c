"""Jobs that wait for a slot or for tokens, and waking them when their limit has room.

A wake is only an invitation: admission at the claim is what enforces the limit. So waking too
many is harmless. The one rule is that a waitlist with room has a job awake, or a timer set.
Claiming that job reconciles the gate again, so only the front of a waitlist need be read.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from queue_runtime.driver import Batch
from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say, time_text
from queue_runtime.model.limits import Gate, paid_gates, split_gate
from queue_runtime.model.new_jobs import never_fits
from queue_runtime.model.row import Failure, Row, State, Wait, claim_order
from queue_runtime.operations import gates
from queue_runtime.operations.wait_reason import Locks, Repair, WaitReason, waking
from queue_runtime.storage import rows
from queue_runtime.storage.effects import SOON, Change, Effects, WakeUp, queue_topic
from queue_runtime.storage.operation import BATCH_SIZE, Operation, query

MOST_PER_WAITLIST = 500
MOST_AT_ONCE = 2000

Waitlist: TypeAlias = tuple[str, str, str]
"""A gate, a queue and a kind. Each waits apart, so a wake is never spent on the wrong worker."""

_FRONT = f"""
    FROM {{jobs}}
    WHERE gate = list_gate AND queue = list_queue AND kind = list_kind AND {gates.WAITLISTED}
"""
_ORDER = "ORDER BY waits, priority, run_at, id"


class Waiter(NamedTuple):
    priority: int
    run_at: int
    id: int
    place: int
    cost: float | None
    gate: str
    queue: str
    kind: str


def reconcile_locked(
    wake_ups: list[WakeUp], locked: Mapping[str, Gate], now: int
) -> Operation[None]:
    matter = {wake_up.target for wake_up in wake_ups}
    for wake_up in wake_ups:
        _apply(wake_up, locked[wake_up.target], now)
    asleep = yield from _lines_asleep([locked[name] for name in matter])
    for name in matter - asleep.keys():
        locked[name].wake_at = None
    stalled = yield from _wake(asleep, locked, now)
    # A job that only joins a waitlist cannot have ended a hold or a halt.
    yield from _wake_paid(stalled & {w.target for w in wake_ups if w.queue is None})


def _wake_paid(stalled: set[str]) -> Operation[None]:
    """A hold or a halt parks jobs that have paid, perhaps behind one that nothing pays for."""
    if stalled:
        found = yield from query(
            f"""
            SELECT id, coalesce(place, 0), gate, paid FROM {{jobs}}
            WHERE gate IN :stalled AND {gates.WAITLISTED} AND waits = 'limit' AND paid IS NOT NULL
            """,
            stalled=sorted(stalled),
        )
        seen = [
            (id, place) for id, place, gate, paid in found if gate in paid_gates(Row(paid=paid))
        ]
        yield from rows.wake(seen, Wait.LIMIT)


def pass_over(queue: str, kinds: list[str]) -> Operation[None]:
    """Wake waitlists whose awake job cannot be claimed, since another transaction has locked it."""
    available = yield from query(
        """
        SELECT id, gate, kind FROM {jobs}
        WHERE state = 'available' AND queue = :queue AND kind IN :kinds LIMIT 100
        """,  # with a condition on `gate`, the planner would read the index of every parked job
        queue=queue,
        kinds=kinds,
    )
    awake = [(id, gate, kind) for id, gate, kind in available if gate]
    _, free, busy = yield from rows.lock([id for id, _, _ in awake])
    if free:  # a claim may have skipped them meanwhile
        yield Effects(topics=(queue_topic(queue),))
    stalled: dict[str, list[Waitlist]] = {}
    for waitlist in {(gate, queue, kind) for id, gate, kind in awake if id in busy}:
        stalled.setdefault(waitlist[0], []).append(waitlist)
    now, locked = yield from gates.lock(stalled)
    yield from _wake(stalled, locked, now)


def next_to_wake(buckets: list[Gate]) -> Operation[dict[str, Waiter]]:
    """By gate, the parked job that its next tokens are for."""
    asleep = yield from _lines_asleep(buckets)
    fronts = yield from _parked(
        [waitlist for own in asleep.values() for waitlist in own], 1, lock=False
    )
    return {waiter.gate: waiter for waiter in sorted(fronts, reverse=True)}


def _wake(
    asleep: Mapping[str, list[Waitlist]], locked: Mapping[str, Gate], now: int
) -> Operation[set[str]]:
    """Wake the jobs that fit, set timers for the rest, and store all of the gates.

    Gives the open buckets whose first job time alone will not help.
    """
    stalled: set[str] = set()
    fronts = yield from _lock_fronts(asleep, locked)
    chosen: list[Waiter] = []
    for name in asleep:
        gate, waiters = locked[name], fronts.get(name, [])
        hopeless = [w for w in waiters if gate.terms and not gate.terms.can_ever_fit(w.cost)]
        yield from _discard(hopeless, gate)
        woken, at = _choose(gate, [] if hopeless else waiters, len(asleep[name]), now)
        chosen += woken
        if at is None:
            gate.wake_at = None
            if gate.bucket and not (woken or gate.is_shut):
                stalled.add(name)
        elif gate.wake_at is None or not now < gate.wake_at <= at:
            gate.wake_at = at
            yield Effects(WakeUp(gates.SUBJECT, name, delay=max(at - now, 1)))
    yield from rows.wake([(waiter.id, waiter.place) for waiter in chosen], Wait.LIMIT)
    yield from gates.store(locked.values(), now)
    return stalled


def _apply(wake_up: WakeUp, gate: Gate, now: int) -> None:
    gate.used = max(gate.used - wake_up.freed, 0)
    if wake_up.queue is not None and wake_up.kind is not None:
        gate.waitlists.add((wake_up.queue, wake_up.kind))
    elif wake_up.reset == gates.START_ANEW:
        gate.start_anew(now)
    elif wake_up.reset or wake_up.kind == gates.FILL:
        gate.fill()
    gate.add(wake_up.tokens)


def _batch(waitlists: Collection[Waitlist]) -> Batch:
    return Batch.of_rows((("list_gate", str), ("list_queue", str), ("list_kind", str)), waitlists)


def _lines_asleep(locked: list[Gate]) -> Operation[dict[str, list[Waitlist]]]:
    """By gate, the waitlists with a parked job that should not wait for those that are awake.

    Gates forget the waitlists that have no parked job.
    """
    with_room = {g.name: g for g in locked if g.bucket or g.held_until or g.room >= 1}
    waitlists = [
        (name, *waitlist) for name, gate in with_room.items() for waitlist in gate.waitlists
    ]
    if not waitlists:
        return {}
    found = yield from query(
        f"""
        SELECT list_gate, list_queue, list_kind, parked.id, coalesce((
            SELECT (priority, run_at) > (parked.priority, parked.run_at) {_FRONT} AND waits IS NULL
            ORDER BY waits DESC, priority DESC, run_at DESC, id DESC LIMIT 1
        ), true)
        FROM :waitlists AS waitlist LEFT JOIN {{jobs}} AS parked
            ON parked.id IN {{SELECT id {_FRONT} AND waits = 'limit' {_ORDER} LIMIT 1}}
        """,
        waitlists=_batch(waitlists),
    )
    asleep: dict[str, list[Waitlist]] = {}
    for name, queue, kind, parked, comes_first in found:
        if parked is None:  # the next job to park here names the waitlist again
            with_room[name].waitlists.remove((queue, kind))
        elif comes_first:
            asleep.setdefault(name, []).append((name, queue, kind))
    return asleep


def _lock_fronts(
    asleep: Mapping[str, list[Waitlist]], locked: Mapping[str, Gate]
) -> Operation[dict[str, list[Waiter]]]:
    """By gate and in claim order, the parked jobs that might fit."""
    by_length: dict[int, list[Waitlist]] = {}
    most = min(MOST_PER_WAITLIST, MOST_AT_ONCE // max(len(asleep), 1))
    for name, waitlists in asleep.items():
        by_length.setdefault(max(int(min(locked[name].room, most)), 1), []).extend(waitlists)
    waiters: list[Waiter] = []
    for length, waitlists in by_length.items():
        waiters += yield from _parked(waitlists, length, lock=True)
    fronts: dict[str, list[Waiter]] = {}
    for waiter in sorted(waiters):
        fronts.setdefault(waiter.gate, []).append(waiter)
    return fronts


def _parked(waitlists: list[Waitlist], length: int, *, lock: bool) -> Operation[list[Waiter]]:
    if not waitlists:
        return []
    found = yield from query(
        f"""
        SELECT priority, run_at, id, coalesce(place, 0), cost, gate, queue, kind
        FROM :waitlists AS waitlist CROSS JOIN {{jobs}} WHERE id IN {{
            SELECT id {_FRONT} AND waits = 'limit' {_ORDER}
            LIMIT :length {"{skip_locked}" if lock else ""}
        }}
        """,
        waitlists=_batch(waitlists),
        length=length,
    )
    return list(map(Waiter._make, found))


def _choose(
    gate: Gate, waiters: list[Waiter], waitlists: int, now: int
) -> tuple[list[Waiter], int | None]:
    """The jobs to wake, and when to reconcile again.

    Jobs that are already awake take no room here. So a waitlist that nobody claims from, being
    paused, unserved or busy, delays the others by one round and no more.
    """
    room = gate.room
    woken: list[Waiter] = []
    for waiter in waiters:
        price = gate.price(waiter.cost)
        if price > room:
            if not woken:
                return [], gate.opens_at(price)
            break
        room -= price
        woken.append(waiter)
    served = {(waiter.queue, waiter.kind) for waiter in woken}
    return woken, now + SOON if len(served) < waitlists else None


def _discard(hopeless: list[Waiter], gate: Gate) -> Operation[None]:
    """Their leaving the waitlist records another wake-up."""
    now, jobs, _ = yield from rows.lock([waiter.id for waiter in hopeless])
    for row in jobs.values():
        burst = gate.terms.declared.burst if gate.terms else 0
        failure = Failure(never_fits(gate.price(row.cost), split_gate(gate.name)[0], burst))
        yield from rows.save([(row, transitions.finished(row, State.DISCARDED, now, failure))])


def wake_next_keys(whole: WakeUp) -> Operation[list[WakeUp]]:
    """Wake-ups for the limit's next gates. Those beyond them are left to a later transaction.

    The gate to go on from is kept in `queue`.
    """
    bounds = gates.bounds(whole.target)
    found = yield from query(
        f"""
        SELECT name FROM {{gates}} WHERE {gates.of_limit("name")}
        ORDER BY name LIMIT {BATCH_SIZE + 1}
        """,
        first=whole.queue or bounds["first"],
        beyond=bounds["beyond"],
    )
    names = [name for (name,) in found]
    if len(names) > BATCH_SIZE:
        yield Effects(WakeUp(gates.SUBJECT, whole.target, queue=names.pop()))
    return [WakeUp(gates.SUBJECT, name) for name in names]


class Limit(WaitReason):
    """A wake-up names one gate, or with the limit's bare name all of them."""

    name = Wait.LIMIT
    subject = gates.SUBJECT
    locks = Locks.GATES

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if not (old.gate or old.slots or new.gate):
                continue
            left_worker = old.state == State.RUNNING and new.state != State.RUNNING
            if left_worker:
                yield from (WakeUp(self.subject, gate, freed=1) for gate in gates.slots_of(old))
            # A job that was woken and does not use its turn must pass it on. So must one that
            # was started by a worker whose task no longer has the limit.
            stays = _is_waitlisted(new) and (old.gate, old.queue) == (new.gate, new.queue)
            if old.gate and (
                (left_worker and not old.slots) or (_is_waitlisted(old) and not stays)
            ):
                yield WakeUp(self.subject, old.gate)
            if new.gate and new.waits == self.name:
                yield WakeUp(self.subject, new.gate, new.queue, new.kind)
                if new.paid:
                    yield WakeUp(self.subject, new.gate)

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        if all(wake_up.freed for wake_up in wake_ups):  # as after most jobs
            slots: Counter[str] = Counter()
            for wake_up in wake_ups:
                slots[wake_up.target] += wake_up.freed
            wake_ups = [WakeUp(self.subject, name) for name in (yield from gates.free(slots))]
        of_gates = [wake_up for wake_up in wake_ups if "\n" in wake_up.target]
        for whole in [wake_up for wake_up in wake_ups if "\n" not in wake_up.target]:
            of_gates += yield from wake_next_keys(whole)
        now, locked = yield from gates.lock({wake_up.target for wake_up in of_gates})
        yield from reconcile_locked(of_gates, locked, now)

    def explain(self, job: Row) -> Operation[Explanation | None]:
        """A paused queue is never woken, so for a job in one the pause is the better answer."""
        found = yield from query(
            f"""
            SELECT {gates.COLUMNS} FROM {{gates}} WHERE name = :name AND NOT EXISTS (
                SELECT 1 FROM {{queues}} WHERE name = :queue AND paused_at IS NOT NULL
            )
            """,
            name=job.gate,
            queue=job.queue,
        )
        _, stored = yield from gates.with_terms(found)
        gate = stored.get(job.gate or "")
        if not (gate and gate.terms):
            return None
        ahead = (yield from next_to_wake([gate])).get(gate.name) if gate.bucket else None
        if ahead and (
            claim_order(ahead) >= claim_order(job) or gate.room >= gate.price(ahead.cost)
        ):
            ahead = None
        price = gate.price((ahead or job).cost)
        if gate.room >= price:
            return None
        limit, key = split_gate(gate.name)
        text = f"waits for limit {limit!r} ({gate.terms.allowance})"
        if key:
            text += f", key {key!r}{', which has its own override' * bool(gate.terms.key_override)}"
        if ahead:
            text += f", behind job {ahead.id}"
        until = gate.opens_at(price)
        text += f"; {_prospect(gate, until)}"
        return say(job, Reason.LIMIT, text, blocked_by=ahead and ahead.id, limit=limit, until=until)

    def sweep(self) -> Operation[list[Repair]]:
        found = yield from query(
            """
            SELECT DISTINCT gate, queue, kind FROM {jobs}
            WHERE state = 'pending' AND waits = 'limit'
            """
        )
        return [Repair(_recount), *waking([WakeUp(self.subject, *values) for values in found])]


def _prospect(gate: Gate, until: int | None) -> str:
    if gate.held_until:
        return f"it is on hold until {time_text(gate.held_until)}"
    if until:
        return f"the next job can start at {time_text(until)}"
    if (terms := gate.terms) and terms.is_halted:
        is_whole = terms.override and terms.override.is_nothing
        until_then = f", and keeps {gate.frozen:g} tokens" if gate.frozen else ""
        return (
            f"{'the limit' if is_whole else 'this key'} is halted{until_then} until it is restored"
        )
    if gate.bucket:
        return "only add_tokens or a change of the limit will let it start"
    if gate.slots:
        return f"it clears when one of {gate.used} running jobs ends"
    return "the limit is halted"


def _is_waitlisted(row: Row) -> bool:
    return bool(row.gate) and (row.state == State.AVAILABLE or row.waits == Wait.LIMIT)


def _recount() -> Operation[None]:
    """Mend the number of slots in use. It is only believed wrong when read under the lock."""
    stored = yield from query("SELECT name, used FROM {gates} WHERE used > 0")
    counted, in_use = (yield from _slots_in_use()), Counter(dict(map(tuple, stored)))
    now, locked = yield from gates.lock(list((counted - in_use) | (in_use - counted)))
    if locked:
        counted = yield from _slots_in_use()
    for name, gate in locked.items():
        if gate.used != counted[name]:
            gate.used = counted[name]
            yield Effects(WakeUp(gates.SUBJECT, name))
    yield from gates.store(locked.values(), now)


def _slots_in_use() -> Operation[Counter[str]]:
    """By gate: those of running jobs, plus those still on their way back."""
    found = yield from query(
        """
        SELECT slots, '', 0 FROM {jobs} WHERE worker IS NOT NULL AND slots IS NOT NULL
        UNION ALL SELECT NULL, target, freed FROM {nudges} WHERE freed > 0
        """
    )
    used: Counter[str] = Counter()
    for slots, gate, freed in found:
        used.update(gates.slots_of(Row(slots=slots)))
        used[gate] += freed
    return used
