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
    cost: float | None
    waits: str | None


def look(nudges: list[Nudge]) -> Operation[None]:
    now, locked = yield from gates.lock({nudge.target for nudge in nudges})
    for nudge in nudges:
        _apply(nudge, locked[nudge.target], now)

    chosen: dict[int, Gate] = {}
    again: dict[str, int | None] = {}
    for name, lines in (yield from _fronts(locked.values())).items():
        ids, again[name] = _choose(locked[name], lines, now)
        chosen |= dict.fromkeys(ids, locked[name])
    _, jobs, busy = yield from rows.lock(chosen)
    again |= {chosen[id].name: now + SOON for id in busy}
    parked = [r for r in jobs.values() if r.waits == Wait.LIMIT and r.gate == chosen[r.id].name]
    yield from rows.save((row, _woken(row, chosen[row.id], now)) for row in parked)

    for gate in locked.values():
        at = again.get(gate.name)
        if at is None:
            gate.wake_at = None
        elif gate.wake_at is None or not now < gate.wake_at <= at:
            gate.wake_at = at
            yield Aftermath(Nudge(Subject.LIMIT, gate.name, delay=max(at - now, 1)))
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
            SELECT gate, queue, kind, priority, run_at, id, cost, waits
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
        for name, queue, kind, *waiter in found:
            lines.setdefault((name, queue, kind), []).append(Waiter(*waiter))
    fronts: dict[str, list[list[Waiter]]] = {}
    by_name = {gate.name: gate for gate in locked}
    for (name, queue, kind), waiters in lines.items():
        by_name[name].lines.add((queue, kind))
        fronts.setdefault(name, []).append(sorted(waiters))
    return fronts


def _choose(gate: Gate, lines: list[list[Waiter]], now: int) -> tuple[list[int], int | None]:
    """The jobs to wake, and when to look again.

    Jobs that are already awake count against their own line alone. So a line that nobody claims
    from, being paused, unserved or busy, delays the others by one look and no more.
    """
    room = gate.room
    chosen: list[int] = []
    fitting: list[Waiter] = []
    times: list[int | None] = []
    for line in lines:
        needed = 0.0
        for waiter in line:
            if waiter.waits and _is_hopeless(gate, waiter.cost):
                chosen.append(waiter.id)
                continue
            needed += gate.price(waiter.cost)
            if needed > room:
                times.append(gate.filled_at(needed) if waiter.waits else None)
                break
            if waiter.waits:
                fitting.append(waiter)
    for waiter in sorted(fitting):
        room -= gate.price(waiter.cost)
        if room < 0:
            times.append(now + SOON)
            break
        chosen.append(waiter.id)
    return chosen, min(filter(None, times), default=None)


def _is_hopeless(gate: Gate, cost: float | None) -> bool:
    return gate.terms is not None and not gate.terms.can_ever_fit(gate.price(cost))


def _woken(row: Row, gate: Gate, now: int) -> Row:
    if gate.terms and _is_hopeless(gate, row.cost):
        limit, _ = split_gate(gate.name)
        failure = Failure(never_fits(gate.price(row.cost), limit, gate.terms.declared.burst))
        return transitions.finished(row, State.DISCARDED, now, failure)
    return transitions.woken(row)
