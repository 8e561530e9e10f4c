"""Deciding, under the gates' locks, which of the picked jobs may start."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from queue_runtime.model import policy, transitions
from queue_runtime.model.definition import Definition
from queue_runtime.model.limits import Gate, paid_gates
from queue_runtime.model.row import Failure, Row, State, claim_order
from queue_runtime.operations import gates
from queue_runtime.operations.limits import waitlists
from queue_runtime.operations.limits.waitlists import Waiter
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Change
from queue_runtime.storage.operation import Operation, nothing, together, transaction
from queue_runtime.values import SECOND, storable


class Admitted(NamedTuple):
    """By job id, the gates at which it now holds `slots`, and those at which it has `paid`."""

    runs: list[list[Row]]
    slots: dict[int, list[str]]
    paid: dict[int, list[str]]
    waits: dict[int, int]
    """For a job whose tokens are still to come, how long after `at` it may start."""
    at: float
    """On the monotonic clock: a moment after the database gave the time."""
    in_order: Collection[str] = ()
    """The gates at which the start of these jobs leaves none to wake."""
    left_room: bool = False
    """Whether no job was refused, and no limit is now reached."""

    @property
    def not_before(self) -> dict[int, float]:
        return {id: self.at + wait / SECOND for id, wait in self.waits.items()}


def admit(
    runs: list[list[Row]], definitions: Mapping[str, Definition], now: int, expect_room: bool
) -> Operation[Admitted | None]:
    """A job passes all of its gates or takes nothing, and is parked at the one that refused it.

    The keys come from the worker's own tasks, since the producer may not have known them.
    To wait for a gate while holding others would break the lock order, so then it gives None.
    It also does if a slot that the commit has freed may be for a job that was not there to pick.
    """
    needs: dict[int, list[str]] = {}
    keyless: list[Change] = []
    picked = [row for run in runs for row in run]
    for row in picked:
        try:
            needs[row.id] = definitions[row.kind].gates(row)
        except Exception as error:
            failure = Failure(storable(str(error), 2000))
            keyless.append((row, transitions.finished(row, State.DISCARDED, now, failure)))
    names = {name for own in needs.values() for name in own}
    current = yield from transaction()
    freed = current.take_freed()  # there are none if it holds a gate
    names.update([wake_up.target for wake_up in freed])
    (now, locked), awake = yield from together(
        gates.lock(names, wait=not current.gates, now=now),
        waitlists.awake_without(picked) if expect_room else nothing(set[tuple[str, ...]]()),
    )
    if len(locked) < len(names) or (yield from waitlists.take_back(freed, locked, now)):
        return None
    admitted = Admitted([], {}, {}, {}, time.monotonic())

    # A bucket's own wakes keep its order, but not among jobs that come by way of another gate.
    entered = {n for row in picked for n in needs.get(row.id, ()) if n != row.gate}
    fronts = yield from waitlists.next_to_wake([locked[n] for n in entered if locked[n].bucket])

    refused: list[Change] = []
    for run in runs:
        passed: list[Row] = []
        shared: set[str] = set()  # a batch takes one slot per key, however many jobs it has
        start: int | None = None
        for row in (row for row in run if row.id in needs):
            if policy.has_expired(row, now):  # the worker will cancel it, so it takes nothing
                passed.append(row)
                continue
            wanted = [locked[name] for name in needs[row.id] if name not in shared]
            paid = paid_gates(row)
            decided = _start_or_refusal(wanted, row, paid, fronts, now, start)
            if isinstance(decided, Gate):
                if row is run[0] or not row.group_key:
                    refused.append((row, transitions.parked(row, decided.name)))
                if row.group_key:
                    break
                continue
            start = decided
            for gate in wanted:
                if start > now:
                    gate.refill(start)
                if not (gate.bucket and gate.name in paid) and gate.take(row.cost):
                    paid.append(gate.name)
            if paid:
                admitted.paid[row.id] = paid
            if needs[row.id]:
                admitted.slots[row.id] = [gate.name for gate in wanted if not gate.bucket]
                shared.update(admitted.slots[row.id])
            passed.append(row)
        if passed:
            admitted.runs.append(passed)
        if start and start > now:
            admitted.waits.update(dict.fromkeys([row.id for row in passed], start - now))
    yield from rows.save([*keyless, *refused])
    left_room = not refused and all(gate.room >= 1 for gate in locked.values())
    return admitted._replace(in_order=waitlists.in_order(locked, awake), left_room=left_room)


def recheck(
    runs: Sequence[Sequence[tuple[Row, list[str]]]],
) -> Operation[list[list[tuple[Gate, float]] | None]]:
    """For runs that were admitted ahead of their tokens: each job comes with its gates' names.

    Gives each gate with what a job pays there, or None for a run that may no longer start.
    """
    names = {name for run in runs for _, own in run for name in own}
    (_, said), jobs = yield from together(
        gates.with_terms(list(map(gates.unmade, names))),
        rows.fetch([row.id for run in runs for row, _ in run], args=False),
    )
    wanted = {(job.id, job.token) for job in jobs if job.worker and not job.cancel_requested}
    return [
        [(said[name], said[name].price(row.cost)) for row, own in run for name in own]
        if wanted.issuperset((row.id, row.token) for row, _ in run)
        and not any(said[name].is_shut for _, own in run for name in own)
        else None
        for run in runs
    ]


def _start_or_refusal(
    wanted: list[Gate],
    row: Row,
    paid: list[str],
    fronts: Mapping[str, Waiter],
    now: int,
    with_batch: int | None,
) -> int | Gate:
    """When the job may start, or the first gate that is closed to it. A batch starts as one."""
    start = with_batch or now
    for gate in wanted:
        if gate.bucket and gate.name in paid and not gate.is_shut:
            continue
        at, front = gate.start_for(gate.price(row.cost), now), fronts.get(gate.name)
        if (
            at is None
            or at > (with_batch or at)
            or (front and claim_order(front) < claim_order(row))
        ):
            return gate
        start = max(start, at)
    return start
