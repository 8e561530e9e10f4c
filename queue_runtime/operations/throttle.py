"""Waking as many parked jobs as a limit has room for.

A wake is only an invitation: admission at the claim is what enforces the limit. So waking too
many is harmless, and the rules here are about never waking too few.
"""

from collections.abc import Collection
from typing import NamedTuple

from queue_runtime.driver import Batch
from queue_runtime.model import transitions
from queue_runtime.model.aftermath import SOON, Aftermath, Nudge, Subject
from queue_runtime.model.drafts import never_fits
from queue_runtime.model.gate import Gate
from queue_runtime.model.limits import split_gate
from queue_runtime.model.row import Failure, Row, State, Wait
from queue_runtime.operations import gates, rows
from queue_runtime.operations.operation import Operation, query

WINDOW = 250
"""How many jobs of one line are awake at most. Each claim of them wakes more."""


class Waiter(NamedTuple):
    priority: int
    run_at: int
    id: int
    place: int
    cost: float | None
    waits: str | None


class Choice(NamedTuple):
    wake: list[Waiter]
    hopeless: list[int]
    again_at: int | None


def look(nudges: list[Nudge]) -> Operation[None]:
    now, locked = yield from gates.lock({nudge.target for nudge in nudges})
    # Slots that come back to a gate with plenty to spare make no difference to who is awake.
    matter = {n.target for n in nudges if not n.freed or locked[n.target].room < WINDOW}
    for nudge in nudges:
        _apply(nudge, locked[nudge.target], now)

    fronts = yield from _fronts([locked[name] for name in matter])
    choices = {name: _choose(locked[name], fronts.get(name, []), now) for name in matter}
    seen = [(waiter.id, waiter.place) for choice in choices.values() for waiter in choice.wake]
    woken = yield from rows.wake(seen, Wait.LIMIT)
    for name, choice in choices.items():
        gate = locked[name]
        missed = yield from _discard(choice.hopeless, gate)
        missed = missed or any(waiter.id not in woken for waiter in choice.wake)
        at = now + SOON if missed else choice.again_at
        if at is None:
            gate.wake_at = None
        elif gate.wake_at is None or not now < gate.wake_at <= at:
            gate.wake_at = at
            yield Aftermath(Nudge(Subject.LIMIT, name, delay=max(at - now, 1)))
    yield from gates.store(locked.values(), now)


def _apply(nudge: Nudge, gate: Gate, now: int) -> None:
    gate.used = max(gate.used - nudge.freed, 0)
    if nudge.queue is not None and nudge.kind is not None:
        gate.lines.add((nudge.queue, nudge.kind))
    if nudge.reset:
        gate.tokens = None
        gate.refill(now)
    if gate.tokens is not None:
        gate.tokens += nudge.tokens


def _fronts(locked: Collection[Gate]) -> Operation[dict[str, list[list[Waiter]]]]:
    """By gate, the front of each of its lines. Lines that turn out to be empty are forgotten."""
    by_length: dict[int, list[tuple[str, str, str]]] = {}
    for gate in locked:
        # One more than the tokens pay for tells when to look again.
        if (length := int(min(gate.room + bool(gate.bucket), WINDOW))) > 0 and gate.lines:
            by_length.setdefault(length, []).extend((gate.name, *line) for line in gate.lines)
            gate.lines = set()
    lines: dict[tuple[str, str, str], list[Waiter]] = {}
    for length, wanted in by_length.items():
        found = yield from query(
            f"""
            SELECT gate, queue, kind, priority, run_at, id, coalesce(place, 0), cost, waits
            FROM :lines AS line CROSS JOIN {{jobs}} WHERE id IN {{
                SELECT id FROM {{jobs}}
                WHERE gate = line_gate AND queue = line_queue AND kind = line_kind
                    AND {gates.IN_LINE}
                ORDER BY priority, run_at, id LIMIT :length
            }}
            """,
            lines=Batch.of_rows(
                (("line_gate", str), ("line_queue", str), ("line_kind", str)), wanted
            ),
            length=length,
        )
        for values in map(tuple, found):
            lines.setdefault(values[:3], []).append(Waiter._make(values[3:]))
    fronts: dict[str, list[list[Waiter]]] = {}
    by_name = {gate.name: gate for gate in locked}
    for (name, queue, kind), waiters in lines.items():
        by_name[name].lines.add((queue, kind))
        fronts.setdefault(name, []).append(sorted(waiters))
    return fronts


def _choose(gate: Gate, lines: list[list[Waiter]], now: int) -> Choice:
    """Jobs that are already awake count against their own line alone.

    So a line that nobody claims from, being paused, unserved or busy, delays the others by one
    look and no more.
    """
    room, bucket = gate.room, gate.bucket
    hopeless: list[int] = []
    fitting: list[tuple[Waiter, float]] = []
    times: list[int | None] = []
    for line in lines:
        needed = 0.0
        for waiter in line:
            price = gate.price(waiter.cost) if bucket else 1.0
            if bucket and waiter.waits and gate.terms and not gate.terms.can_ever_fit(price):
                hopeless.append(waiter.id)
                continue
            needed += price
            if needed > room:
                times.append(gate.filled_at(needed) if waiter.waits else None)
                break
            if waiter.waits:
                fitting.append((waiter, price))
    wake = []
    for waiter, price in sorted(fitting):
        room -= price
        if room < 0:
            times.append(now + SOON)
            break
        wake.append(waiter)
    return Choice(wake, hopeless, min(filter(None, times), default=None))


def _discard(ids: list[int], gate: Gate) -> Operation[bool]:
    """End jobs whose cost can never fit. Gives whether any was locked."""
    now, jobs, busy = yield from rows.lock(ids)

    def discarded(row: Row, burst: float) -> Row:
        failure = Failure(never_fits(gate.price(row.cost), split_gate(gate.name)[0], burst))
        return transitions.finished(row, State.DISCARDED, now, failure)

    if terms := gate.terms:
        parked = [row for row in jobs.values() if (row.waits, row.gate) == (Wait.LIMIT, gate.name)]
        doomed = [row for row in parked if not terms.can_ever_fit(gate.price(row.cost))]
        yield from rows.save((row, discarded(row, terms.declared.burst)) for row in doomed)
    return bool(busy)
