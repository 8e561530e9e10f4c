"""A slow sweep that mends gates after damage from outside, such as rows deleted by hand."""

from collections import Counter

from queue_runtime.model.aftermath import Aftermath, Nudge, Subject, group_name, slots_of
from queue_runtime.model.row import Row, Wait
from queue_runtime.operations import gates
from queue_runtime.operations.operation import Operation, query


def all_waits() -> Operation[list[Nudge]]:
    """A nudge for everything that some job waits for."""
    found = yield from query(
        """
        SELECT DISTINCT waits, queue, CASE waits WHEN 'limit' THEN kind END, CASE waits
            WHEN 'limit' THEN gate WHEN 'group' THEN group_key ELSE CAST(id AS text) END
        FROM {jobs} WHERE state = 'pending' AND waits IN ('limit', 'group', 'children')
        """
    )
    return [_nudge(*values) for values in found]


def _nudge(waits: str, queue: str, kind: str | None, target: str) -> Nudge:
    if waits == Wait.GROUP:
        return Nudge(Subject.GROUP, group_name(queue, target))
    if waits == Wait.LIMIT:
        return Nudge(Subject.LIMIT, target, queue, kind)
    return Nudge(Subject.PARENT, target)


def look(nudges: list[Nudge]) -> Operation[None]:
    yield Aftermath(*nudges)


def recount() -> Operation[None]:
    """Set the slots in use to those of running jobs, plus those still on their way back."""
    in_use = yield from query("SELECT name FROM {gates} WHERE used > 0")
    now, locked = yield from gates.lock([name for (name,) in in_use])
    found = yield from query(
        """
        SELECT slots, '', 0 FROM {jobs} WHERE worker IS NOT NULL AND slots IS NOT NULL
        UNION ALL SELECT NULL, target, freed FROM {nudges} WHERE freed > 0
        """
    )
    used: Counter[str] = Counter()
    for slots, gate, freed in found:
        used.update(slots_of(Row(slots=slots)))
        used[gate] += freed
    for name, gate in locked.items():
        if gate.used != used[name]:
            gate.used = used[name]
            yield Aftermath(Nudge(Subject.LIMIT, name))
    yield from gates.store(locked.values(), now)
