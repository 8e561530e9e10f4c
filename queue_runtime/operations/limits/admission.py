"""Deciding, under the gates' locks, which of the picked jobs may start."""

from collections.abc import Mapping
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
from queue_runtime.storage.operation import Operation, transaction
from queue_runtime.values import storable


class Admitted(NamedTuple):
    """By job id, the gates at which it now holds `slots`, and those at which it has `paid`."""

    runs: list[list[Row]]
    slots: dict[int, list[str]]
    paid: dict[int, list[str]]


def admit(
    runs: list[list[Row]], definitions: Mapping[str, Definition], now: int
) -> Operation[Admitted | None]:
    """A job passes all of its gates or takes nothing, and is parked at the one that refused it.

    The keys come from the worker's own tasks, since the producer may not have known them.
    To wait for a gate while holding others would break the lock order, so then it gives None.
    """
    needs: dict[int, list[str]] = {}
    keyless: list[Change] = []
    for row in (row for run in runs for row in run):
        try:
            needs[row.id] = definitions[row.kind].gates(row.args)
        except Exception as error:
            failure = Failure(storable(str(error), 2000))
            keyless.append((row, transitions.finished(row, State.DISCARDED, now, failure)))
    names = {name for own in needs.values() for name in own}
    now, locked = yield from gates.lock(names, wait=not (yield from transaction()).gates, now=now)
    if len(locked) < len(names):
        return None

    # A bucket's own wakes keep its order, but not among jobs that come by way of another gate.
    entered = {n for run in runs for row in run for n in needs.get(row.id, ()) if n != row.gate}
    fronts = yield from waitlists.next_to_wake([locked[n] for n in entered if locked[n].bucket])

    admitted = Admitted([], {}, {})
    refused: list[Change] = []
    for run in runs:
        passed: list[Row] = []
        shared: set[str] = set()  # a batch takes one slot per key, however many jobs it has
        for row in (row for row in run if row.id in needs):
            if policy.has_expired(row, now):  # the worker will cancel it, so it takes nothing
                passed.append(row)
                continue
            wanted = [locked[name] for name in needs[row.id] if name not in shared]
            paid = paid_gates(row)
            if closed := _first_closed(wanted, row, paid, fronts):
                if row is run[0] or not row.group_key:
                    refused.append((row, transitions.parked(row, closed.name)))
                if row.group_key:
                    break
                continue
            for gate in wanted:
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
    yield from rows.save([*keyless, *refused])
    return admitted


def _first_closed(
    wanted: list[Gate], row: Row, paid: list[str], fronts: Mapping[str, Waiter]
) -> Gate | None:
    for gate in wanted:
        if gate.bucket and gate.name in paid and not gate.is_shut:
            continue
        front = fronts.get(gate.name)
        if gate.room < gate.price(row.cost) or (front and claim_order(front) < claim_order(row)):
            return gate
    return None
