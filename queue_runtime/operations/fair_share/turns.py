"""Giving turns to jobs that have a fair key, a batch at a time, under their queue's gate.

Such a job waits to be given its turn, which an enqueue cannot do without a lock.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import starmap
from typing import Any, NamedTuple, TypeAlias

from queue_runtime.driver import Batch
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.fair_share import FIRST_TURN, next_turn, rota_of
from queue_runtime.model.row import Row, State, Wait
from queue_runtime.operations import gates
from queue_runtime.operations.wait_reason import Locks, Repair, WaitReason, waking
from queue_runtime.operations.workers import registry as workers
from queue_runtime.storage.effects import SOON, Change, Effects, WakeUp, queue_topic
from queue_runtime.storage.operation import (
    BATCH_SIZE,
    Operation,
    all_together,
    execute,
    in_advance,
    query,
    together,
)

JOBS_AT_ONCE = 2000
_FEW = 20

# A partial index serves only a query that repeats its predicate.
NEEDS_TURN = f"waits = '{Wait.FAIR_SHARE}'"
HAS_TURN = "turn IS NOT NULL AND (state = 'available' OR waits = 'limit')"
AVAILABLE = "turn IS NOT NULL AND state = 'available'"
PARKED = "turn IS NOT NULL AND waits = 'limit'"
IS_SERVED = "(kind || '') IN :kinds"
"""A job that no worker serves stays at the front for ever, and says nothing of where that is.

The `||` keeps the planner off the claim's index, which is not in order of `turn`.
"""
_SHORT_LOOK = 100
_CANDIDATE = "run_at, id, fair_key, priority, weight, gate, kind"


class Candidate(NamedTuple):
    run_at: int
    id: int
    key: str
    priority: int
    weight: float | None
    gate: str | None
    kind: str


Place: TypeAlias = tuple[int, str | None]
"""Where a job will wait: its priority, and its gate if it has one."""

Owner: TypeAlias = tuple[str, int, str]
"""A key, a priority and a rota. The jobs that share these line up behind one another."""


def keys_in_need(queue: str, first: str) -> Operation[list[str]]:
    """The keys from `first` on whose jobs need turns. One more than a batch shows that more do."""
    smallest = f"SELECT min(fair_key) FROM {{jobs}} WHERE {NEEDS_TURN} AND queue = :queue"
    found = yield from query(
        f"""
        WITH RECURSIVE hops (name) AS (
            {smallest} AND fair_key >= :first
            UNION ALL SELECT ({smallest} AND fair_key > name) FROM hops WHERE name IS NOT NULL
        )
        SELECT name FROM hops WHERE name IS NOT NULL LIMIT {BATCH_SIZE + 1}
        """,
        queue=queue,
        first=first,
    )
    return [key for (key,) in found]


def _first_of_each(queue: str, keys: Sequence[str]) -> Operation[list[Candidate]]:
    """Locks the first jobs of each key that need a turn. Those that others have locked are left."""
    if not keys:
        return []
    found = yield from query(
        f"""
        SELECT {_CANDIDATE} FROM :keys AS wanted CROSS JOIN {{jobs}} WHERE id IN {{
            SELECT id FROM {{jobs}} WHERE {NEEDS_TURN} AND queue = :queue AND fair_key = wanted_key
            ORDER BY priority, run_at, id LIMIT :length {{skip_locked}}
        }}
        """,
        queue=queue,
        keys=Batch((("wanted_key", str),), [keys]),
        length=max(JOBS_AT_ONCE // len(keys), 1),
    )
    return sorted(starmap(Candidate, found))


def _all_if_few(queue: str) -> Operation[list[Candidate] | None]:
    """Locks every job that needs a turn, unless there are many or one of them is locked."""
    sql = f"""
        SELECT {_CANDIDATE} FROM {{jobs}} WHERE {NEEDS_TURN} AND queue = :queue
        ORDER BY fair_key, priority, run_at, id LIMIT {_FEW}
    """
    locked, ((count,),) = yield from together(
        query(f"{sql} {{skip_locked}}", queue=queue),
        query(f"SELECT count(*) FROM ({sql}) AS waiting", queue=queue),
    )
    return sorted(starmap(Candidate, locked)) if len(locked) == count < _FEW else None


def _give(queue: str, jobs: list[Candidate], served: Collection[str]) -> Operation[None]:
    """Give turns to locked jobs. `served` are the kinds that some worker runs in this queue."""
    if not jobs:
        return
    owners = [(job.key, job.priority, rota_of(job.gate)) for job in jobs]
    kinds = sorted({job.kind for job in jobs}.union(served))
    places = {(job.priority, job.gate) for job in jobs}
    last, fronts, start = yield from together(
        _last_turns(queue, set(owners)),
        _fronts(queue, places, kinds),
        in_advance(_starts(queue, places, kinds)),
    )
    if start is None:
        start = yield from _starts(queue, places - fronts.keys(), kinds)
    turns = []
    for job, owner in zip(jobs, owners, strict=True):
        front, previous = fronts.get((job.priority, job.gate)), last.get(owner)
        if front is None and previous is None:
            last[owner] = start[job.priority, owner[2]]
        else:
            last[owner] = next_turn(previous, front or 0, job.weight)
        turns.append((job.id, last[owner], owner[2]))
    yield from _store(turns)
    waitlists = {(job.gate, job.kind) for job in jobs}
    yield Effects(
        *(WakeUp(gates.SUBJECT, gate, (queue, kind)) for gate, kind in waitlists if gate),
        topics={queue_topic(queue) for gate, _ in waitlists if not gate},
    )


def _last_turns(queue: str, owners: Collection[Owner]) -> Operation[dict[Owner, int]]:
    found = yield from query(
        f"""
        SELECT its_key, its_priority, its_rota, (
            SELECT max(turn) FROM {{jobs}} WHERE {HAS_TURN} AND fair_key = its_key
                AND queue = :queue AND priority = its_priority AND rota = its_rota
        ) FROM :owners AS owners
        """,
        queue=queue,
        owners=Batch.of_rows((("its_key", str), ("its_priority", int), ("its_rota", str)), owners),
    )
    return {(key, priority, rota): turn for key, priority, rota, turn in found if turn is not None}


def _first_turn(waiting: str, of_kind: str) -> str:
    """SQL for the first turn that some worker serves, among the jobs that are `waiting`.

    It is usually at the very front. Behind many jobs that nobody serves, each kind is looked for in
    the index that has it: `of_kind` is the same condition in that index's words.
    """
    here = "queue = :queue AND priority = its_priority"
    in_turn = f"FROM {{jobs}} WHERE {waiting} AND {here} ORDER BY turn"
    return f"""coalesce((
        SELECT turn FROM (SELECT turn, kind {in_turn} LIMIT {_SHORT_LOOK}) AS nearest
        WHERE kind IN :kinds LIMIT 1
    ), CASE WHEN (SELECT 1 {in_turn} LIMIT 1 OFFSET {_SHORT_LOOK}) IS NOT NULL THEN (
        SELECT min((
            SELECT run_at FROM {{jobs}} WHERE {of_kind} AND {here} AND kind = its_kind
                AND run_at >= {FIRST_TURN} ORDER BY run_at LIMIT 1
        )) FROM :served AS served
    ) END)"""


def _first_available(rota: str) -> str:
    of_kind = f"state = 'available' AND rota || '' = {rota}"
    return _first_turn(f"{AVAILABLE} AND rota = {rota}", of_kind)


_FIRST_PARKED = _first_turn(
    f"{PARKED} AND gate = its_gate", f"gate = its_gate AND waits = 'limit' AND {gates.WAITLISTED}"
)


def _served(kinds: list[str]) -> dict[str, Any]:
    return {"kinds": kinds, "served": Batch((("its_kind", str),), [kinds])}


def _fronts(queue: str, places: Collection[Place], kinds: list[str]) -> Operation[dict[Place, int]]:
    """The next turn to be served, at each place that has one.

    Jobs at a limit's other keys do not count: they may be out of credit, and far behind.
    """
    found = yield from query(
        f"""
        SELECT its_priority, its_gate, {_first_available("its_rota")}, {_FIRST_PARKED}
        FROM :places AS places
        """,
        **_served(kinds),
        queue=queue,
        places=Batch.of_rows(
            (("its_priority", int), ("its_gate", str), ("its_rota", str)),
            [(priority, gate, rota_of(gate)) for priority, gate in places],
        ),
    )
    return {
        (priority, gate): min(turns)
        for priority, gate, *both in found
        if (turns := [turn for turn in both if turn is not None])
    }


def _starts(
    queue: str, places: Collection[Place], kinds: list[str]
) -> Operation[dict[tuple[int, str], int]]:
    """By priority and rota, the turn of a job that has none to wait behind.

    It will compete for workers with the jobs of its limit's other keys, which are as far on as
    those that run, and with other rotas. With neither, the count starts again.
    """
    if not (rotas := {(priority, rota_of(gate)) for priority, gate in places}):
        return {}
    found = yield from query(
        f"""
        SELECT its_priority, its_rota, coalesce((
            SELECT max(turn + 0) FROM {{jobs}} WHERE its_rota <> '' AND worker IS NOT NULL
                AND rota = its_rota AND queue = :queue AND priority = its_priority
        ), (
            SELECT min({_first_available("name")})
            FROM (SELECT name FROM {{limits}} UNION ALL SELECT '') AS every_rota
        ), {FIRST_TURN}) FROM :rotas AS rotas
        """,
        **_served(kinds),
        queue=queue,
        rotas=Batch.of_rows((("its_priority", int), ("its_rota", str)), rotas),
    )
    return {(priority, rota): turn for priority, rota, turn in found}


def _store(turns: Collection[tuple[int, int, str]]) -> Operation[None]:
    """The jobs go on to their limit if they have one, and are otherwise ready to be claimed."""
    yield from execute(
        """
        UPDATE {jobs} SET due_at = run_at, run_at = new_turn, turn = new_turn, rota = new_rota,
            state = CASE WHEN gate IS NULL THEN 'available' ELSE state END,
            waits = CASE WHEN gate IS NOT NULL THEN 'limit' END
        FROM :turns AS turns WHERE {id = job}
        """,
        turns=Batch.of_rows((("job", int), ("new_turn", int), ("new_rota", str)), turns),
    )


_MOST_COUNTED = 10_000


class FairShare(WaitReason):
    """A wake-up names a queue, so any of them finds a new key, however many came before it."""

    name = Wait.FAIR_SHARE
    subject = "fair"
    locks = Locks.GATES

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        # A job that was waiting with a turn may have been refused by a limit just now. That
        # transaction holds the limit's gate, so the lock order leaves the turn to a later one.
        joined = {
            (new.queue, old.turn is not None and old.state != State.RUNNING)
            for old, new in changes
            if new.waits == self.name
        }
        return (WakeUp(self.subject, queue, delay=0 if later else None) for queue, later in joined)

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        firsts: dict[str, str] = {}
        for wake_up in wake_ups:
            firsts[wake_up.target] = max(firsts.get(wake_up.target, ""), wake_up.cursor or "")
        # No limit's gate starts with a line break, and a group's goes on with a digit.
        yield from gates.lock_groups([f"\nfair:{queue}" for queue in firsts])
        yield from all_together(list(starmap(self._next_batch, firsts.items())))

    def _next_batch(self, queue: str, first: str) -> Operation[None]:
        """Go round the keys, a batch to a transaction, until no job of the queue needs a turn."""
        few, kinds = yield from together(_all_if_few(queue), workers.kinds_by_queue())
        if few is not None:
            return (yield from _give(queue, few, kinds.get(queue, ())))
        keys = yield from keys_in_need(queue, first)
        jobs = yield from _first_of_each(queue, keys[:BATCH_SIZE])
        yield from _give(queue, jobs, kinds.get(queue, ()))
        if len(keys) > BATCH_SIZE:
            yield Effects(WakeUp(self.subject, queue, cursor=keys[-1], delay=0))
        elif first or len(jobs) >= BATCH_SIZE:
            yield Effects(WakeUp(self.subject, queue, delay=0))
        elif keys and (yield from keys_in_need(queue, "")):
            yield Effects(WakeUp(self.subject, queue, delay=0 if jobs else SOON))

    def explain(self, job: Row) -> Operation[Explanation | None]:
        """Only a worker gives turns, so with none the better answer is that there is none."""
        if not (yield from workers.kinds_by_queue()):
            return None
        return say(job, Reason.FAIR_SHARE, f"is about to be given its turn, as {_share(job)}")

    def sweep(self) -> Operation[list[Repair]]:
        found = yield from query(f"SELECT DISTINCT queue FROM {{jobs}} WHERE {NEEDS_TURN}")
        return waking([WakeUp(self.subject, queue) for (queue,) in found])


def place_in_turn(job: Row) -> Operation[str]:
    """A sentence to add to the explanation of a job that has its turn and has not started."""
    ((ahead,),) = yield from query(
        f"""
        SELECT count(*) FROM (
            SELECT 1 FROM {{jobs}} WHERE {HAS_TURN} AND fair_key = :key AND queue = :queue
                AND priority = :priority AND rota = :rota AND turn < :turn LIMIT {_MOST_COUNTED}
        ) AS ahead
        """,
        key=job.fair_key,
        queue=job.queue,
        priority=job.priority,
        rota=job.rota,
        turn=job.turn,
    )
    count = f"{ahead:,}{' or more' * (ahead == _MOST_COUNTED)}"
    place = f"behind {count} of that key's jobs" if ahead else "and is that key's next job"
    return f"It takes turns as {_share(job)}, {place}."


def _share(job: Row) -> str:
    return f"fair key {job.fair_key!r} with weight {job.weight or 1:g}"
