"""Undoing a flow: turning its steps' stored undos into jobs, and running those one at a time.

The undo jobs are inserted in the transaction that ends the flow, newest step first, and each waits
until those before it are final. The first also waits until all that is below the flow has stopped
and been undone, and until the flow is the head of its group. Until the last is final the flow keeps
its unique key and its place in its group. A job that takes the key meanwhile is stored, and waits.
All these name the flow in `awaits_undo`.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from queue_runtime.driver import Batch
from queue_runtime.model import transitions, undo
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import DEAD, FINAL, Row, State, Wait, policy_of
from queue_runtime.model.workflows.records import UNKNOWN, Record
from queue_runtime.operations import groups
from queue_runtime.operations.wait_reason import Repair, WaitReason, waking
from queue_runtime.operations.workflows import dependencies, trees
from queue_runtime.storage import rows
from queue_runtime.storage.effects import NO_JOB, SOON, Change, Effects, WakeUp, ends
from queue_runtime.storage.operation import Operation, chunks, clock, execute, query, together


def wake_up(flow: int, delay: int | None = None) -> WakeUp:
    return WakeUp(Wait.UNDO, str(flow), delay=delay)


# Enqueueing


def begin(deaths: Sequence[Change]) -> Operation[None]:
    """For jobs that this transaction has discarded or cancelled."""
    were = {
        new.id: old for old, new in deaths if (new.token or new.is_parent) and not new.skips_undo
    }
    if not were:
        return
    own = yield from _with_undos(were)
    holders = [j.id for j in were.values() if j.is_parent and (j.held_key or j.group_key)]
    ids = own | (yield from _above_undos(set(holders) - own))
    if ids:
        flows = [job for job in (yield from rows.fetch(ids, args=False)) if job.state in DEAD]
        yield from rows.save((j, transitions.being_undone(j, were[j.id])) for j in flows)
        yield from enqueue([job.id for job in flows if job.id in own])
        yield Effects(*(wake_up(job.id) for job in flows))


def _with_undos(ids: Collection[int]) -> Operation[set[int]]:
    found: set[int] = set()
    for some in chunks(list(ids), 20_000):
        sql = "SELECT DISTINCT job_id FROM {steps} WHERE job_id IN :ids AND undo IS NOT NULL"
        found.update(id for (id,) in (yield from query(sql, ids=list(some))))
    return found


def _above_undos(parents: set[int]) -> Operation[set[int]]:
    """Those with a descendant that has an undo, or that is running and so may yet store one."""
    below = yield from trees.descendants(parents)
    found = yield from _with_undos([job.id for job in below if job.state != State.COMPLETED])
    found.update(job.id for job in below if job.state == State.RUNNING)
    return trees.with_ancestors(found, below) & parents


class _Stored(NamedTuple):
    sequence: int
    flow: int
    step: str
    undo: str
    lacks_result: bool


def enqueue_left_behind(steps: Collection[tuple[int, str]]) -> Operation[bool]:
    """`steps` has pairs of a flow's id and a step's name."""
    return enqueue({flow for flow, _ in steps}, steps=steps, left_behind=True)


def enqueue(
    flows: Collection[int],
    *,
    steps: Collection[tuple[int, str]] | None = None,
    left_behind: bool = False,
) -> Operation[bool]:
    """Make jobs of the undos that have none: all, or those of some `steps`."""
    if not flows or (steps is not None and not steps):
        return False
    which = "AND state = 'abandoned'" if left_behind else ""
    found = yield from query(
        f"""
        SELECT coalesce(sequence, 0), job_id, name, undo, kind = 'step' AND result IS NULL
        FROM {{steps}}
        WHERE job_id IN :ids AND undo IS NOT NULL AND undone_by IS NULL {which} {{for_update}}
        """,
        ids=list(flows),
    )
    due = sorted((_Stored(*v) for v in found if not steps or (v[1], v[2]) in steps), reverse=True)
    unknown = [stored for stored in due if stored.undo == UNKNOWN]
    children = yield from _children([stored for stored in unknown if not stored.lacks_result])
    # Such a job needs its child's result, or else its flow's history. An edge keeps either.
    needs = children | {stored: stored.flow for stored in unknown if stored.lacks_result}
    if not (due := [s for s in due if s.undo != UNKNOWN or s in needs]):
        return False
    parents = (yield from rows.fetch({stored.flow for stored in needs})) if needs else []
    by_id = {job.id: job for job in parents}
    ids, now = yield from together(rows.next_ids(len(due)), clock())
    new = []
    for id, stored in zip(ids, due, strict=True):
        if stored in needs:
            job = undo.recalling(by_id[stored.flow], stored.step, has_child=stored in children)
        else:
            job = undo.decode(stored.undo)
        place = id if job.row.group_key else None
        new.append(
            transitions.born(
                job, now, id=id, place=place, undo_of=stored.flow, awaits_undo=stored.flow
            )
        )
    yield from rows.insert(new)
    made = dict(zip(due, ids, strict=True))
    yield from dependencies.insert_edges({made[s]: [id] for s, id in needs.items()})
    yield from execute(
        "UPDATE {steps} SET undone_by = job FROM :made AS made WHERE job_id = flow AND name = step",
        made=Batch.of_rows(
            (("flow", int), ("step", str), ("job", int)),
            [(stored.flow, stored.step, id) for stored, id in made.items()],
        ),
    )
    yield Effects(changes=((NO_JOB, job) for job in new))
    return True


def _children(runs: list[_Stored]) -> Operation[dict[_Stored, int]]:
    """The child of each of these calls, if it has completed or still may."""
    if not runs:
        return {}
    found = yield from query(
        """
        SELECT parent_id, round, id FROM {jobs} WHERE parent_id IN :ids AND round IN :rounds
            AND (finalized_at IS NULL OR state = 'completed')
        """,
        ids=list({run.flow for run in runs}),
        rounds=list({run.step for run in runs}),
    )
    ids = {(parent, round): id for parent, round, id in found}
    return {run: id for run in runs if (id := ids.get((run.flow, run.step)))}


# Running them in order


class Undoing(WaitReason):
    name = subject = Wait.UNDO

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if new.awaits_undo:
                begins = new.awaits_undo != old.awaits_undo or new.waits == self.name != old.waits
                if begins or transitions.undos_await_group(old) > transitions.undos_await_group(
                    new
                ):
                    yield wake_up(new.awaits_undo)
            if old.undo_of and ends(old, new):
                yield wake_up(old.undo_of)
            if old.awaits_undo and old.is_final and not new.awaits_undo:
                yield from map(wake_up, filter(None, (old.undo_of, old.parent_id)))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        """A flow may have been deleted, or retried. Its undo jobs go on all the same."""
        ids = {int(wake_up.target) for wake_up in wake_ups}
        _, flows, busy = yield from rows.lock(ids)
        yield Effects(*(wake_up(id, SOON) for id in busy))
        ids -= busy
        dead = {id: job for id, job in flows.items() if job.state in DEAD}
        # A step that joined the application's transaction may have committed after its job ended.
        yield from enqueue([id for id, job in dead.items() if not job.skips_undo])
        parents = [id for id, job in dead.items() if job.is_parent and job.awaits_undo]
        stopping, queues = yield from together(_with_busy_descendants(parents), _queues(ids))
        ids -= stopping
        ids -= (yield from _jobs_ahead([job for id, job in flows.items() if id in queues])).keys()
        firsts = [q.first for id, q in queues.items() if id in ids and not q.has_begun]
        done = [id for id in ids if id not in queues]
        waiting = yield from _waiting_for(done)
        yield from _release({*firsts, *waiting}, ids)
        above = {job.parent_id for job in flows.values() if job.is_final and not job.awaits_undo}
        yield Effects(*map(wake_up, filter(None, above)))

    def explain(self, job: Row) -> Operation[Explanation | None]:
        flow = job.awaits_undo or 0
        first = yield from _holding_up(flow)
        if first in (None, job.id):
            return None
        if job.undo_of == flow:
            text = f"undoes a step of job {flow}, and waits for job {first} to end first"
        elif job.id == flow:
            text = f"runs again once its steps have been undone, which waits for job {first}"
        else:
            text = f"waits until job {flow} has been undone, which waits for job {first}"
        return say(job, Reason.UNDO, text, blocked_by=first)

    def sweep(self) -> Operation[list[Repair]]:
        found = yield from query(
            "SELECT DISTINCT awaits_undo FROM {jobs} WHERE awaits_undo IS NOT NULL"
        )
        return waking([wake_up(id) for (id,) in found])


class _Queue(NamedTuple):
    """A flow's undo jobs that have yet to end."""

    first: int
    has_begun: bool


def _queues(flows: Collection[int]) -> Operation[dict[int, _Queue]]:
    found = yield from query(
        f"""
        SELECT undo_of, min(id), min(CASE WHEN coalesce(awaits_undo, 0) <> undo_of THEN id END)
        FROM {{jobs}} WHERE undo_of IN :ids AND {trees.IS_BUSY} GROUP BY undo_of
        """,
        ids=list(flows),
    )
    return {flow: _Queue(begun or first, begun is not None) for flow, first, begun in found}


def _busy_descendants(parents: Collection[int]) -> Operation[dict[int, int]]:
    """One for each of these jobs that has any."""
    found: dict[int, int] = {}
    root_of = {id: id for id in parents}
    while root_of:
        level = yield from query(
            f"""
            SELECT id, parent_id, {trees.IS_BUSY} FROM {{jobs}}
            WHERE parent_id IN :ids AND ({trees.IS_BUSY} OR is_parent IS NOT NULL)
            """,
            ids=list(root_of),
        )
        found |= {root_of[parent]: id for id, parent, is_busy in level if is_busy}
        root_of = {id: root_of[parent] for id, parent, _ in level if root_of[parent] not in found}
    return found


def _with_busy_descendants(parents: Collection[int]) -> Operation[set[int]]:
    return set((yield from _busy_descendants(parents)))


def _jobs_ahead(flows: Iterable[Row]) -> Operation[dict[int, int]]:
    """For each flow whose undos wait for its group, the head of that.

    A head that waits for these very undos will not run beside them, and must not hold them up.
    """
    if not (queued := list(filter(transitions.undos_await_group, flows))):
        return {}
    heads = dict((yield from groups.Group().blockers(queued)))
    found = yield from rows.fetch(set(heads.values()), args=False)
    yielding = {(head.awaits_undo, head.id) for head in found if head.awaits_undo != head.id}
    pairs = [(flow.id, heads.get(flow.id, flow.id)) for flow in queued]
    return dict(pair for pair in pairs if pair not in yielding)


def _waiting_for(flows: list[int]) -> Operation[list[int]]:
    sql = "SELECT id FROM {jobs} WHERE awaits_undo IN :ids"
    return [id for (id,) in (yield from query(sql, ids=flows))] if flows else []


def _release(ids: set[int], flows: set[int]) -> Operation[None]:
    now, locked, busy = yield from rows.lock(ids)
    if busy:
        yield Effects(*(wake_up(flow, SOON) for flow in flows))
    jobs = [job for job in locked.values() if job.awaits_undo in flows]
    recalling = [job for job in jobs if policy_of(job).recalls and policy_of(job).after_failure]
    early = [job for job in recalling if job.waits == Wait.DEPENDENCIES]
    needless = yield from _without_result([job for job in recalling if job not in early])
    if needless:
        yield from rows.remove([job.id for job in needless])
        yield from execute(
            "UPDATE {steps} SET undone_by = NULL WHERE job_id IN :flows AND undone_by IN :ids",
            flows=[job.undo_of for job in needless],
            ids=[job.id for job in needless],
        )
        yield Effects(changes=((job, NO_JOB) for job in needless))
    skipped = {job.id for job in (*early, *needless)}
    yield from rows.save((j, transitions.past_undo(j, now)) for j in jobs if j.id not in skipped)


def _without_result(recalling: list[Row]) -> Operation[list[Row]]:
    """A child that did not complete has nothing to undo."""
    if not recalling:
        return []
    found = yield from query(
        """
        SELECT dependant FROM {edges} WHERE dependant IN :ids
            AND (SELECT state FROM {jobs} WHERE id = dependency) = 'completed'
        """,
        ids=[job.id for job in recalling],
    )
    completed = {id for (id,) in found}
    return [job for job in recalling if job.id not in completed]


def _holding_up(flow: int) -> Operation[int | None]:
    """The job that the undoing of this flow now waits for."""
    found = yield from rows.fetch([flow], args=False)
    dead = [job.id for job in found if job.state in DEAD]
    below, queues = yield from together(_busy_descendants(dead), _queues([flow]))
    ahead = yield from _jobs_ahead(found if queues else ())
    return below.get(flow) or ahead.get(flow) or (queues[flow].first if queues else None)


# What operators are told, and may do


def progress(job: Row) -> Operation[str]:
    """Sentences for `explain`, if the job is an undo or has any."""
    text = f" It undoes a step of job {job.undo_of}." if job.undo_of and not job.awaits_undo else ""
    if job.skips_undo and (yield from _with_undos([job.id])):
        text += " Its undos were skipped."
    sql = "SELECT id, state FROM {jobs} WHERE undo_of = :id"
    jobs = sorted(map(tuple, (yield from query(sql, id=job.id))))
    if jobs:
        done = sum(state == State.COMPLETED for _, state in jobs)
        text += f" Of its undo jobs, {done:,} of {len(jobs):,} completed."
    for id, state in [(id, state) for id, state in jobs if state in DEAD][:5]:
        text += f" Undo job {id} was {state}."
    if job.is_final and job.awaits_undo and (first := (yield from _holding_up(job.awaits_undo))):
        text += f" Undoing goes on, and waits for job {first}."
    return text


def first_undone(flows: Collection[int]) -> Operation[Mapping[int, str]]:
    """The earliest step of each that a replay would be given although it has been undone."""
    if not flows:
        return {}
    found = yield from query(
        """
        SELECT coalesce(sequence, 0), job_id, name FROM {steps}
        WHERE job_id IN :ids AND undone_by IS NOT NULL AND state <> 'abandoned'
        """,
        ids=list(flows),
    )
    return {id: name for _, id, name in sorted(map(tuple, found), reverse=True)}


def why_not_to_forget(flow: Row, records: Sequence[Record]) -> Operation[str | None]:
    """Why a rewind must wait: it would lose an undo, or overtake one."""
    names = [record.name for record in records]
    other = yield from recalling_job(flow.id)
    if other := other or (flow.is_parent and (yield from _child_to_undo(flow.id, names))):
        return f"an undo waits for job {other}. Retry once that has run"
    advice = "Cancel this job, and retry it once that has been undone"
    for record in records if not flow.is_final else ():
        if record.is_cut_short and not record.undone_by:
            return f"its step {record.name!r} was cut short, and may have had its effect. {advice}"
    if flow.is_parent and not flow.skips_undo:
        found = yield from query(
            "SELECT id FROM {jobs} WHERE parent_id = :id AND round IN :names"
            " AND finalized_at IS NULL",
            id=flow.id,
            names=names,
        )
        ids = [id for (id,) in found]
        ids += [job.id for job in (yield from trees.descendants(ids)) if job.state != "completed"]
        if below := (yield from _with_undos(ids)):
            return f"job {min(below)} below it has a step to undo. {advice}"
    return None


def still_owed(jobs: Sequence[Row]) -> Operation[set[int]]:
    """Those that have a step, or a descendant with a step, whose undo would go with them."""
    below = yield from trees.descendants([job.id for job in jobs if job.is_parent])
    states = {job.id: job.state for job in jobs if job.token} | {c.id: c.state for c in below}
    owing = yield from _with_undos([id for id, state in states.items() if state not in FINAL])
    if dead := [id for id, state in states.items() if state in DEAD]:
        found = yield from query(
            "SELECT undo_of, policy FROM {jobs} WHERE undo_of IN :ids AND finalized_at IS NULL",
            ids=dead,
        )
        owing.update(flow for flow, text in found if policy_of(Row(policy=text)).recalls)
    return trees.with_ancestors(owing, below) & {job.id for job in jobs}


def recalling_job(flow: int) -> Operation[int | None]:
    """An undo job that has yet to replay this flow, and so needs its history."""
    found = yield from query(
        "SELECT id, policy FROM {jobs} WHERE undo_of = :id AND finalized_at IS NULL", id=flow
    )
    return min((id for id, text in found if policy_of(Row(policy=text)).recalls), default=None)


def _child_to_undo(flow: int, steps: Collection[str]) -> Operation[int | None]:
    """One whose undo is still to be made, or one that is being undone."""
    found = yield from query(
        """
        SELECT id, round FROM {jobs} AS child WHERE parent_id = :id AND round IN :steps AND (
            awaits_undo IS NOT NULL OR token > 0 AND state NOT IN ('cancelled', 'discarded') AND (
                SELECT undo = :unknown AND undone_by IS NULL FROM {steps}
                WHERE job_id = :id AND name = child.round
            )
        )
        """,
        id=flow,
        steps=list(steps),
        unknown=UNKNOWN,
    )
    return min((id for id, _ in found), default=None)
