"""Jobs that wait for a slot or for tokens, and waking them when their limit has room.

A wake is only an invitation: admission at the claim is what enforces the limit. So waking too
many is harmless. The one rule is that a waitlist with room has a job awake, or a timer set.
Claiming that job reconciles the gate again, so only the front of a waitlist need be read.
"""

from bisect import insort
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from queue_runtime.driver import Batch, Statement
from queue_runtime.model import transitions
from queue_runtime.model.limits import Gate, paid_gates, split_gate
from queue_runtime.model.new_jobs import never_fits
from queue_runtime.model.row import Failure, Row, State, Wait, claim_order
from queue_runtime.operations import gates
from queue_runtime.storage import rows
from queue_runtime.storage.effects import SOON, Effects, Refill, WakeUp, queue_topic
from queue_runtime.storage.operation import (
    BATCH_SIZE,
    Operation,
    all_together,
    execute,
    in_advance,
    query,
    together,
)
from queue_runtime.values import MAX_INT

MOST_PER_WAITLIST = 500
MOST_AT_ONCE = 2000

Waitlist: TypeAlias = tuple[str, str, str]
"""A gate, a queue and a kind. Each waits apart, so a wake is never spent on the wrong worker."""

_WAITLIST = (("list_gate", str), ("list_queue", str), ("list_kind", str))
_FRONT = f"""
    FROM {{jobs}}
    WHERE gate = list_gate AND queue = list_queue AND kind = list_kind AND {gates.WAITLISTED}
"""
_ORDER = "ORDER BY waits, priority, run_at, id"


class Waiter(NamedTuple):
    priority: int
    run_at: int
    id: int
    cost: float | None
    gate: str
    queue: str
    kind: str


class Front(NamedTuple):
    """The start of a waitlist, of which up to `length` parked jobs were asked for."""

    length: int
    is_empty: bool
    is_asleep: bool
    """Whether it has a parked job that should not wait for those that are awake."""
    waiters: list[Waiter]

    def shows(self, length: int) -> bool:
        return length <= self.length or len(self.waiters) < self.length


def reconcile(wake_ups: list[WakeUp]) -> Operation[None]:
    (now, locked), known = yield from together(
        gates.lock({wake_up.target for wake_up in wake_ups}), in_advance(_likely_fronts(wake_ups))
    )
    # A slot that comes back to a gate which had room changes nothing for those who wait.
    matter = {w.target: None for w in wake_ups if not w.freed or locked[w.target].room < 1}
    for wake_up in wake_ups:
        _apply(wake_up, locked[wake_up.target], now)
    asleep = yield from _asleep([locked[name] for name in matter], known or {}, now)
    for name in matter.keys() - asleep.keys():
        locked[name].wake_at = None
    stalled = yield from _wake(asleep, locked, now)
    # A job that only joins a waitlist cannot have ended a hold or a halt.
    yield from _wake_paid(stalled & {w.target for w in wake_ups if not w.waitlist})


def _likely_fronts(wake_ups: list[WakeUp]) -> Operation[dict[Waitlist, Front]]:
    """Those of the waitlists that the wake-ups name, read before their gates are known."""
    named = [((w.target, *w.waitlist), w.freed) for w in wake_ups if w.waitlist]
    length = min(max([freed for _, freed in named], default=0) + 1, MOST_PER_WAITLIST)
    joined, left = yield from together(
        _fronts({waitlist for waitlist, freed in named if not freed}, 2),
        _fronts({waitlist for waitlist, freed in named if freed}, length, if_full=True),
    )
    return joined | left


def _wake_paid(stalled: set[str]) -> Operation[None]:
    """A hold or a halt parks jobs that have paid, perhaps behind one that nothing pays for."""
    if stalled:
        found = yield from query(
            f"""
            SELECT id, queue, gate, paid FROM {{jobs}}
            WHERE gate IN :stalled AND {gates.WAITLISTED} AND waits = 'limit' AND paid IS NOT NULL
            {{skip_locked}}
            """,
            stalled=sorted(stalled),
        )
        yield from _make_available(
            {id: queue for id, queue, gate, paid in found if gate in paid_gates(Row(paid=paid))}
        )


def _make_available(queues: Mapping[int, str]) -> Operation[None]:
    """`transitions.woken` in SQL, for parked jobs that are locked. Each id has the job's queue."""
    if queues:
        sql = "UPDATE {jobs} SET state = 'available', waits = NULL WHERE id IN :ids"
        yield from execute(sql, ids=list(queues))
        yield Effects(topics=set(map(queue_topic, set(queues.values()))))


def is_waitlisted(row: Row) -> bool:
    return bool(row.gate) and (row.state == State.AVAILABLE or row.waits == Wait.LIMIT)


def left_by(started: Iterable[Row], in_order: Collection[str]) -> list[WakeUp]:
    """Jobs that have been claimed leave their waitlists, whose next jobs may now fit.

    The gates that are `in_order` have none to wake.
    """
    left = {row.gate or "" for row in started if is_waitlisted(row)}
    return [WakeUp(gates.SUBJECT, gate) for gate in left.difference(in_order)]


def awake_without(leaving: Sequence[Row]) -> Operation[set[tuple[str, ...]]]:
    """The waitlists of these jobs whose parked jobs will still be behind one that is awake.

    A job that parks ahead of one that is awake has a wake-up of its own. So each list is read from
    the first job that leaves, and not past the dead entries that an old snapshot keeps before it.
    """
    latest_first = sorted(leaving, key=claim_order, reverse=True)
    if not (firsts := {(row.gate, row.queue, row.kind): row for row in latest_first if row.gate}):
        return set()
    parked = _first_parked("(priority, run_at) >= (first_priority, first_run_at)")
    found = yield from query(
        f"""
        SELECT list_gate, list_queue, list_kind FROM :waitlists AS waitlist
        WHERE NOT (SELECT {_comes_first("NOT id IN :leaving")} FROM {parked})
        """,
        waitlists=Batch.of_rows(
            (*_WAITLIST, ("first_priority", int), ("first_run_at", int)),
            [(*waitlist, row.priority, row.run_at) for waitlist, row in firsts.items()],
        ),
        leaving=[row.id for row in leaving],
    )
    return set(map(tuple, found))


def in_order(locked: Mapping[str, Gate], awake: set[tuple[str, ...]]) -> set[str]:
    """The gates that have no timer, and no waitlist but those that are `awake`."""
    quiet = [gate for name, *_ in awake if (gate := locked.get(name)) and gate.wake_at is None]
    asleep = {waitlist[0] for waitlist in _waitlists_at(quiet) if waitlist not in awake}
    return {gate.name for gate in quiet} - asleep


def take_back(freed: list[WakeUp], locked: Mapping[str, Gate], now: int) -> Operation[bool]:
    """Give slots back to their locked gates. Gives whether that may have woken a job."""
    if any(locked[wake_up.target].room < 1 for wake_up in freed):
        yield from reconcile(freed)
        return True
    for wake_up in freed:
        _apply(wake_up, locked[wake_up.target], now)
    return False


def awake(queue: str, kinds: list[str]) -> Operation[list[tuple[int, str, str]]]:
    """The id, gate and kind of some woken jobs, in case another transaction has locked them."""
    available = yield Statement(
        """
        SELECT id, gate, kind FROM {jobs}
        WHERE state = 'available' AND queue = :queue AND kind IN :kinds LIMIT 100
        """,  # with a condition on `gate`, the planner would read the index of every parked job
        {"queue": queue, "kinds": kinds},
        only_locks=True,
    )
    return [(id, gate, kind) for id, gate, kind in available if gate]


def pass_over(queue: str, awake: list[tuple[int, str, str]]) -> Operation[None]:
    """Wake waitlists whose awake job cannot be claimed, since another transaction has locked it."""
    _, free, busy = yield from rows.lock([id for id, _, _ in awake])
    if free:  # a claim may have skipped them meanwhile
        yield Effects(topics=(queue_topic(queue),))
    stalled = {(gate, queue, kind) for id, gate, kind in awake if id in busy}
    now, locked = yield from gates.lock({gate for gate, _, _ in stalled})
    fronts = yield from _fitting(stalled, locked, {}, now, even_if_awake=True)
    yield from _wake(_by_gate(fronts), locked, now)


def next_to_wake(buckets: list[Gate]) -> Operation[dict[str, Waiter]]:
    """By gate, the parked job that its next tokens are for."""
    fronts = yield from _fronts(_waitlists_at(buckets), 1, lock=False)
    firsts = [waiter for front in fronts.values() for waiter in front.waiters]
    return {waiter.gate: waiter for waiter in sorted(firsts, reverse=True)}


def _wake(
    asleep: Mapping[str, list[Front]], locked: Mapping[str, Gate], now: int
) -> Operation[set[str]]:
    """Wake the jobs that fit, and set timers for the rest.

    Gives the open buckets whose first job time alone will not help.
    """
    stalled: set[str] = set()
    chosen: list[Waiter] = []
    for name, fronts in asleep.items():
        gate, waiters = locked[name], sorted(w for front in fronts for w in front.waiters)
        hopeless = [w for w in waiters if gate.terms and not gate.terms.can_ever_fit(w.cost)]
        yield from _discard(hopeless, gate)
        woken, at = _choose(gate, [] if hopeless else waiters, len(fronts), now)
        chosen += woken
        if at is None:
            gate.wake_at = None
            if gate.bucket and not (woken or gate.is_shut):
                stalled.add(name)
        elif gate.wake_at is None or not now < gate.wake_at <= at:
            gate.wake_at = at
            yield Effects(WakeUp(gates.SUBJECT, name, delay=max(at - now, 1)))
    yield from _make_available({waiter.id: waiter.queue for waiter in chosen})
    return stalled


def _apply(wake_up: WakeUp, gate: Gate, now: int) -> None:
    gate.used = max(gate.used - wake_up.freed, 0)
    if wake_up.waitlist and not wake_up.freed:
        gate.waitlists.add(wake_up.waitlist)
    if wake_up.refill is Refill.START_ANEW:
        gate.start_anew(now)
    elif wake_up.refill is Refill.TOP_UP:
        gate.fill()
    gate.add(wake_up.tokens)


def _waitlists_at(some: Iterable[Gate]) -> list[Waitlist]:
    return [(gate.name, *waitlist) for gate in some for waitlist in gate.waitlists]


def _by_gate(fronts: Mapping[Waitlist, Front]) -> dict[str, list[Front]]:
    """Only those that are asleep."""
    asleep: dict[str, list[Front]] = {}
    for (gate, _, _), front in fronts.items():
        if front.is_asleep:
            asleep.setdefault(gate, []).append(front)
    return asleep


def _asleep(
    locked: list[Gate], known: Mapping[Waitlist, Front], now: int
) -> Operation[dict[str, list[Front]]]:
    """By gate, the waitlists that it could wake. Gates forget those that have no parked job."""
    with_room = {g.name: g for g in locked if g.bucket or g.held_until or g.room >= 1}
    fronts = yield from _fitting(_waitlists_at(with_room.values()), with_room, known, now)
    for (name, queue, kind), front in fronts.items():
        if front.is_empty:  # the next job to park here names the waitlist again
            with_room[name].waitlists.remove((queue, kind))
    return _by_gate(fronts)


def _fitting(
    waitlists: Collection[Waitlist],
    locked: Mapping[str, Gate],
    known: Mapping[Waitlist, Front],
    now: int,
    *,
    even_if_awake: bool = False,
) -> Operation[dict[Waitlist, Front]]:
    """Each waitlist's front, with as many jobs locked as might fit its gate."""
    most = min(MOST_PER_WAITLIST, MOST_AT_ONCE // max(len({gate for gate, *_ in waitlists}), 1))
    fronts: dict[Waitlist, Front] = {}
    by_length: dict[int, list[Waitlist]] = {}
    for waitlist in waitlists:
        length = max(int(min(locked[waitlist[0]].room_ahead(now), most)), 1)
        if (front := known.get(waitlist)) and front.shows(length):
            fronts[waitlist] = front._replace(waiters=front.waiters[:length])
        else:
            by_length.setdefault(length, []).append(waitlist)
    reads = [_fronts(some, n, even_if_awake=even_if_awake) for n, some in by_length.items()]
    for found in (yield from all_together(reads)):
        fronts |= found
    return fronts


def _first_parked(counts: str = "true") -> str:
    first = f"SELECT priority, run_at {_FRONT} AND waits = 'limit' AND {counts} {_ORDER} LIMIT 1"
    return f"({first}) AS parked"


def _comes_first(counts: str = "true") -> str:
    """Whether the job `parked` is ahead of the last awake job that `counts`, or there is none."""
    return f"""coalesce((
        SELECT (priority, run_at) > (parked.priority, parked.run_at) {_FRONT} AND waits IS NULL
            AND {counts}
        ORDER BY waits DESC, priority DESC, run_at DESC, id DESC LIMIT 1
    ), true)"""


def _fronts(
    waitlists: Collection[Waitlist],
    length: int,
    *,
    lock: bool = True,
    even_if_awake: bool = False,
    if_full: bool = False,
) -> Operation[dict[Waitlist, Front]]:
    """Only a waitlist that is asleep has its jobs read. `if_full` leaves out gates with room."""
    if not waitlists:
        return {}
    found = yield from query(
        f"""
        SELECT is_asleep, priority, run_at, id, cost, list_gate, list_queue, list_kind FROM (
            SELECT list_gate, list_queue, list_kind, (
                SELECT {"true" if even_if_awake else _comes_first()} FROM {_first_parked()}
            ) AS is_asleep FROM :waitlists AS waitlist
            {"WHERE (SELECT is_full FROM {gates} WHERE name = list_gate) = 1" if if_full else ""}
            LIMIT {MAX_INT} OFFSET 0
        ) AS front LEFT JOIN {{jobs}} ON id IN {{
            SELECT id {_FRONT} AND waits = 'limit' AND is_asleep {_ORDER}
            LIMIT :length {"{skip_locked}" if lock else ""}
        }}
        """,  # without the outer LIMIT, `is_asleep` would be worked out for each use
        waitlists=Batch.of_rows(_WAITLIST, waitlists),
        length=length,
    )
    fronts: dict[Waitlist, Front] = {}
    for is_asleep, *values in found:
        waiter = Waiter._make(values)
        waitlist = waiter.gate, waiter.queue, waiter.kind
        if waitlist not in fronts:
            fronts[waitlist] = Front(length, is_asleep is None, bool(is_asleep), [])
        if waiter.id is not None:
            insort(fronts[waitlist].waiters, waiter)
    return fronts


def _choose(
    gate: Gate, waiters: list[Waiter], waitlists: int, now: int
) -> tuple[list[Waiter], int | None]:
    """The jobs to wake, and when to reconcile again.

    Jobs that are already awake take no room here. So a waitlist that nobody claims from, being
    paused, unserved or busy, delays the others by one round and no more.
    """
    if waiters and (price := gate.price(waiters[0].cost)) > gate.room:
        at = gate.wakes_at(price)
        if at is None or at > now or gate.start_for(price, now) is None:
            return [], at
    room = gate.room_ahead(now)
    woken: list[Waiter] = []
    for waiter in waiters:
        price = gate.price(waiter.cost)
        if woken and price > room:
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
    """Wake-ups for the limit's next gates. Those beyond them are left to a later transaction."""
    bounds = gates.bounds(whole.target)
    found = yield from query(
        f"""
        SELECT name FROM {{gates}} WHERE {gates.of_limit("name")}
        ORDER BY name LIMIT {BATCH_SIZE + 1}
        """,
        first=whole.cursor or bounds["first"],
        beyond=bounds["beyond"],
    )
    names = [name for (name,) in found]
    if len(names) > BATCH_SIZE:
        yield Effects(WakeUp(gates.SUBJECT, whole.target, cursor=names.pop(), delay=0))
    return [WakeUp(gates.SUBJECT, name) for name in names]
