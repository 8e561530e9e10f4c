"""What stops or slows jobs. `doctor`, a worker's health and the dashboard all ask here."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from queue_runtime.model.activity import failing, slowdown
from queue_runtime.model.explanation import time_text
from queue_runtime.model.generations import REMEDY
from queue_runtime.model.limits import split_gate
from queue_runtime.model.row import State
from queue_runtime.operations import gates
from queue_runtime.operations.admin.filters import INDEXED
from queue_runtime.operations.limits import control as limits
from queue_runtime.operations.workers import activity, crashes
from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workers.registry import WorkerInfo
from queue_runtime.operations.workflows import divergence, generations
from queue_runtime.storage.operation import Operation, clock, query
from queue_runtime.values import MAX_ID, SECOND, counted, timestamp

SAMPLE = 2000
"""How many jobs of each sort a quick check reads, however long the backlog is."""

_LOSS_IS_NEWS = 600 * SECOND


@dataclass(frozen=True, slots=True)
class Finding:
    """A `problem` keeps jobs from running, and a `warning` may. `check` names what was examined.

    `queue`, `kind`, `limit`, `key`, `schedule` and `worker` say what it is about, where they apply.
    """

    check: str
    state: Literal["warning", "problem"]
    detail: str
    queue: str | None = None
    kind: str | None = None
    limit: str | None = None
    schedule: str | None = None
    worker: str | None = None
    key: str | None = None


def examine(thorough: bool) -> Operation[list[Finding]]:
    most = MAX_ID if thorough else SAMPLE
    live = yield from workers.live()
    return [
        *(yield from _workers(live)),
        *(yield from _unserved(live, most)),
        *(yield from _diverged(most)),
        *(yield from _slow_flows(most)),
        *(yield from _pauses()),
        *(yield from _limits(most)),
    ]


def examine_tasks() -> Operation[list[Finding]]:
    """A worker's health leaves these out, since they are no fault of any one worker."""
    now = yield from clock()
    found = yield from activity.periods(activity.window(now, 10))
    return [
        Finding("tasks", "warning", f"task {kind!r} {text}", kind=kind)
        for trouble_in in (failing, slowdown)
        for kind, periods in sorted(found.items())
        if (text := trouble_in(periods, now))
    ]


def _counted(count: int, noun: str, most: int = MAX_ID) -> str:
    return f"{'at least ' if count >= most else ''}{counted(count, noun)}"


def _workers(live: Sequence[WorkerInfo]) -> Operation[list[Finding]]:
    found = []
    if not live:
        found.append(Finding("workers", "warning", "no worker is alive"))
    elif not any(worker.can_lead for worker in live):
        text = "no worker may lead, so nothing delayed or scheduled will run"
        found.append(Finding("workers", "problem", text))
    now = yield from clock()
    for worker in [
        *(worker for worker in live if worker.is_late),
        *(yield from crashes.lost_workers()),
    ]:
        seen = timestamp(worker.seen_at, "a time")
        held = sum(worker.running.values())
        if worker.is_late:
            text = f"is late: it was last seen at {time_text(seen)}"
        elif held or now - seen < _LOSS_IS_NEWS:
            text = f"was lost: it was last seen at {time_text(seen)}"
        else:
            continue
        if held:
            text += f"; it holds {_counted(held, 'job')}"
        if worker.lost_attempts:
            text += f"; {_counted(worker.lost_attempts, 'attempt')} failed with it"
        found.append(Finding("workers", "warning", f"worker {worker.id} {text}", worker=worker.id))
    return found


def _unserved(live: Sequence[WorkerInfo], most: int) -> Operation[list[Finding]]:
    served: dict[str, set[str]] = {}
    for worker in live:
        for queue in worker.queues:
            served.setdefault(queue, set()).update(worker.kinds)
    waiting = yield from _not_yet_available(most)
    for queue, kind in (yield from _available_kinds(most)):
        if kind not in served.get(queue, ()):
            waiting[queue, kind] += yield from _count_available(queue, kind, most)
    return list(_said_unserved(waiting, served, most))


def _said_unserved(
    waiting: Counter[tuple[str, str]], served: dict[str, set[str]], most: int
) -> Iterator[Finding]:
    abandoned: Counter[str] = Counter()
    for (queue, kind), count in sorted(waiting.items()):
        if queue not in served:
            abandoned[queue] += count
        elif kind not in served[queue]:
            jobs = _counted(count, "job", most)
            text = f"no worker on queue {queue!r} has the task {kind!r} ({jobs})"
            yield Finding("jobs", "problem", text, queue, kind)
    for queue, count in abandoned.items():
        text = f"no worker serves queue {queue!r} ({_counted(count, 'job', most)})"
        yield Finding("jobs", "problem", text, queue)


def _not_yet_available(most: int) -> Operation[Counter[tuple[str, str]]]:
    """Of the delayed jobs, those that are due soonest."""
    found = yield from query(
        f"""
        SELECT queue, kind, count(*) FROM (
            SELECT * FROM (
                SELECT queue, kind FROM {{jobs}} WHERE {INDEXED[State.SCHEDULED]}
                AND run_at > -{MAX_ID} ORDER BY run_at LIMIT {most}
            ) AS delayed UNION ALL SELECT * FROM (
                SELECT queue, kind FROM {{jobs}} WHERE state = 'pending' AND queue > ''
                ORDER BY queue LIMIT {most}
            ) AS pending
        ) AS waiting GROUP BY queue, kind
        """
    )
    return Counter({(queue, kind): count for queue, kind, count in found})


def _available_kinds(most: int) -> Operation[list[tuple[str, str]]]:
    """It hops through the claim's index from one queue and kind to the next."""
    first = "SELECT id FROM {jobs} WHERE state = 'available' AND %s ORDER BY queue, kind LIMIT 1"
    found = yield from query(
        f"""
        WITH RECURSIVE hops (head) AS (
            SELECT ({first % "queue > ''"}) UNION ALL SELECT coalesce(
                ({first % "queue = last.queue AND kind > last.kind"}),
                ({first % "queue > last.queue"})
            ) FROM hops CROSS JOIN {{jobs}} AS last WHERE {{last.id = head}}
        )
        SELECT queue, kind FROM hops CROSS JOIN {{jobs}} WHERE {{id = head}} LIMIT {most}
        """
    )
    return [(queue, kind) for queue, kind in found]


def _count_available(queue: str, kind: str, most: int) -> Operation[int]:
    ((count,),) = yield from query(
        f"""
        SELECT count(*) FROM (
            SELECT 1 FROM {{jobs}} WHERE state = 'available' AND queue = :queue AND kind = :kind
            LIMIT {most}
        ) AS counted
        """,
        queue=queue,
        kind=kind,
    )
    return int(count)


def _diverged(most: int) -> Operation[list[Finding]]:
    found = []
    for queue, kind, count, id in (yield from divergence.counts(most)):
        jobs = _counted(count, "job", most)
        text = f"flows of the task {kind!r} have diverged ({jobs}); `jobs explain {id}` says why"
        found.append(Finding("jobs", "problem", text, queue, kind))
    return found


def _slow_flows(most: int) -> Operation[list[Finding]]:
    found = []
    for queue, kind, count, calls, id in (yield from generations.slow_flows(most)):
        text = (
            f"flows of the task {kind!r} replay slowly, with up to {calls:,} stored calls"
            f" ({_counted(count, 'job', most)}, such as {id}). {REMEDY}"
        )
        found.append(Finding("jobs", "warning", text, queue, kind))
    return found


def _pauses() -> Operation[list[Finding]]:
    queues = yield from query("SELECT name FROM {queues} WHERE paused_at IS NOT NULL ORDER BY name")
    plans = yield from query("SELECT name FROM {schedules} WHERE paused IS NOT NULL ORDER BY name")
    return [
        *(Finding("pauses", "warning", f"queue {n!r} is paused", queue=n) for (n,) in queues),
        *(Finding("pauses", "warning", f"schedule {n!r} is paused", schedule=n) for (n,) in plans),
    ]


def _limits(most: int) -> Operation[list[Finding]]:
    found = []
    for name, terms in (yield from limits.all_terms()).items():
        if terms.is_halted:
            found.append(Finding("pauses", "warning", f"limit {name!r} is halted", limit=name))
        elif terms.held_until:
            text = f"limit {name!r} is held until {time_text(terms.held_until)}"
            found.append(Finding("pauses", "warning", text, limit=name))
        elif terms.allowance.per is not None:
            found += yield from _starved(name, most)
        if halted := (yield from limits.halted_keys(name, most)):
            more = f", with {_counted(len(halted) - 1, 'other', most - 1)}" * bool(halted[1:])
            text = (
                f"key {halted[0]!r} of limit {name!r} is halted{more}; restore it to run its jobs"
            )
            found.append(Finding("pauses", "warning", text, limit=name, key=halted[0]))
    return found


def _starved(name: str, most: int) -> Operation[list[Finding]]:
    """The keys of a rate limit whose bucket will never fill to what a waiting job costs."""
    dearest = yield from query(
        f"""
        SELECT gate, max(coalesce(cost, 1)) FROM (
            SELECT gate, cost FROM {{jobs}}
            WHERE {gates.of_limit("gate")} AND {gates.WAITLISTED} LIMIT {most}
        ) AS waiting GROUP BY gate
        """,
        **gates.bounds(name),
    )
    costs = {gate: cost for gate, cost in dearest}
    stored = yield from query(
        f"SELECT {gates.COLUMNS} FROM {{gates}} WHERE name IN :names", names=list(costs)
    )
    _, known = yield from gates.with_terms(stored)
    stuck = [
        gate
        for gate in known.values()
        if gate.bucket
        and not gate.is_shut
        and gate.room < costs[gate.name]
        and not gate.opens_at(costs[gate.name])
    ]
    if not stuck:
        return []
    gate = min(stuck, key=lambda gate: gate.name)
    key = split_gate(gate.name)[1]
    text = (
        f"limit {name!r} ({gate.bucket}) will never have the {costs[gate.name]:g} tokens that a"
        f" waiting job costs{f', for key {key!r}' if key else ''}"
        f"{f' and {len(stuck) - 1:,} more' if stuck[1:] else ''}; raise it, or add tokens"
    )
    return [Finding("limits", "warning", text, limit=name, key=key or None)]
