"""A limit as a reason to wait: which changes wake its jobs, what to say of them, and repairs."""

from collections import Counter
from collections.abc import Iterator, Sequence

from queue_runtime.model.explanation import Explanation, Reason, say, time_text
from queue_runtime.model.limits import Gate, split_gate
from queue_runtime.model.row import Row, State, Wait, claim_order
from queue_runtime.operations import gates
from queue_runtime.operations.limits import waitlists
from queue_runtime.operations.limits.waitlists import is_waitlisted
from queue_runtime.operations.wait_reason import Locks, Repair, WaitReason, waking
from queue_runtime.storage.effects import Change, Effects, WakeUp
from queue_runtime.storage.operation import (
    Operation,
    query,
    transaction,
)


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
                for gate in gates.slots_of(old):
                    yield WakeUp(self.subject, gate, (old.queue, old.kind), freed=1)
            # A job that was woken and does not start must pass the wake on. So must one that
            # was started by a worker whose task no longer has the limit.
            stays = is_waitlisted(new) and (old.gate, old.queue) == (new.gate, new.queue)
            if old.gate and ((left_worker and not old.slots) or (is_waitlisted(old) and not stays)):
                yield WakeUp(self.subject, old.gate)
            if new.gate and new.waits == self.name:
                yield WakeUp(self.subject, new.gate, (new.queue, new.kind))
                if new.paid:
                    yield WakeUp(self.subject, new.gate)

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        current = yield from transaction()
        if current.freed is not None and not current.gates and all(w.freed for w in wake_ups):
            current.freed += wake_ups
            return
        of_gates = [wake_up for wake_up in wake_ups if "\n" in wake_up.target]
        for whole in [wake_up for wake_up in wake_ups if "\n" not in wake_up.target]:
            of_gates += yield from waitlists.wake_next_keys(whole)
        yield from waitlists.reconcile(of_gates)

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
        ahead = (yield from waitlists.next_to_wake([gate])).get(gate.name) if gate.bucket else None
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
        wake_ups = [WakeUp(self.subject, gate, (queue, kind)) for gate, queue, kind in found]
        return [Repair(_recount), *waking(wake_ups)]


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


def _recount() -> Operation[None]:
    """Mend the number of slots in use. It is only believed wrong when read under the lock."""
    stored = yield from query("SELECT name, used FROM {gates} WHERE used > 0")
    counted, in_use = (yield from _slots_in_use()), Counter(dict(map(tuple, stored)))
    _, locked = yield from gates.lock(list((counted - in_use) | (in_use - counted)))
    if locked:
        counted = yield from _slots_in_use()
    for name, gate in locked.items():
        if gate.used != counted[name]:
            gate.used = counted[name]
            yield Effects(WakeUp(gates.SUBJECT, name))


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
