"""A slow sweep that mends what jobs wait for after outside damage, such as rows deleted by hand."""

from collections import Counter

from queue_runtime.model import transitions
from queue_runtime.model.row import Row, Wait
from queue_runtime.operations.lifecycle import unique
from queue_runtime.operations.waits import gates, trees
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Aftermath, Nudge, Subject, group_name, slots_of
from queue_runtime.storage.operation import Operation, query


def all_waits() -> Operation[list[Nudge]]:
    """A nudge for everything that some job waits for, and for each parent that has vanished."""
    found = yield from query(
        """
        SELECT DISTINCT waits, queue, CASE waits WHEN 'limit' THEN kind END, CASE waits
            WHEN 'limit' THEN gate WHEN 'group' THEN group_key ELSE CAST(id AS text) END
        FROM {jobs} WHERE state = 'pending' AND waits IN ('limit', 'group', 'children')
        """
    )
    vanished = yield from query(
        """
        SELECT parent_id FROM (
            SELECT DISTINCT parent_id FROM {jobs} WHERE parent_id IS NOT NULL
        ) AS named WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE id = named.parent_id)
        """
    )
    orphans = [Nudge(Subject.ORPHANS, str(id)) for (id,) in vanished]
    return [*orphans, *(_nudge(*values) for values in found)]


def _nudge(waits: str, queue: str, kind: str | None, target: str) -> Nudge:
    if waits == Wait.GROUP:
        return Nudge(Subject.GROUP, group_name(queue, target))
    if waits == Wait.LIMIT:
        return Nudge(Subject.LIMIT, target, queue, kind)
    return Nudge(Subject.PARENT, target)


def look(nudges: list[Nudge]) -> Operation[None]:
    """Children whose parent has vanished become roots, or nothing would ever prune them."""
    yield from trees.detach_children(
        [int(n.target) for n in nudges if n.subject == Subject.ORPHANS]
    )
    yield Aftermath(*(nudge for nudge in nudges if nudge.subject != Subject.ORPHANS))


def stranded_follow_ups() -> Operation[list[int]]:
    """Debounced jobs that wait for a twin which has vanished."""
    found = yield from query(
        """
        SELECT id FROM {jobs} AS follow_up WHERE state = 'pending' AND waits = 'twin'
        AND NOT EXISTS (
            SELECT 1 FROM {jobs} WHERE kind = follow_up.kind AND held_key = follow_up.unique_key
        )
        """
    )
    return [id for (id,) in found]


def free_follow_ups(ids: list[int]) -> Operation[None]:
    """This can meet a twin that is not yet committed, so it is run impatiently."""
    now, locked, _ = yield from rows.lock(ids)
    waiting = {(job.kind, job.unique_key): job for job in locked.values() if job.waits == Wait.TWIN}
    _, held = yield from unique.holders(list(waiting))
    stranded = [job for key, job in waiting.items() if key not in held]
    yield from rows.save((job, transitions.succeeding(job, now)) for job in stranded)


def recount() -> Operation[None]:
    """Mend the number of slots in use. It is only believed wrong when read under the lock."""
    stored = yield from query("SELECT name, used FROM {gates} WHERE used > 0")
    counted, in_use = (yield from _slots_in_use()), Counter(dict(map(tuple, stored)))
    now, locked = yield from gates.lock(list((counted - in_use) | (in_use - counted)))
    if locked:
        counted = yield from _slots_in_use()
    for name, gate in locked.items():
        if gate.used != counted[name]:
            gate.used = counted[name]
            yield Aftermath(Nudge(Subject.LIMIT, name))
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
        used.update(slots_of(Row(slots=slots)))
        used[gate] += freed
    return used
