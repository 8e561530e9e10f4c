"""Forming the runs of batch handlers from the jobs that a claim has picked."""

from collections.abc import Mapping
from itertools import starmap, takewhile

from queue_runtime.model.crashes import is_suspect
from queue_runtime.model.definition import Definition
from queue_runtime.model.row import Row, Standing, Wait
from queue_runtime.model.scope import Scope
from queue_runtime.operations import gates, groups
from queue_runtime.operations.workers.crashes import UNSUSPECTED
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, dialect, query

_JOBS_PER_CLAIM = 500
"""Further batches wait for the next claim, so that the host's own tasks run in between."""


def form(
    picked: list[Row], definitions: Mapping[str, Definition], scope: Scope
) -> Operation[list[list[Row]]]:
    """At most one run for each picked job, in the order of their first jobs."""
    runs: list[list[Row]] = []
    loose: dict[str, list[Row]] = {}
    heads: list[Row] = []
    for row in picked:
        if not definitions[row.kind].batch_size or is_suspect(row):
            runs.append([row])
        elif row.group_key:
            heads.append(row)
        else:
            loose.setdefault(row.kind, []).append(row)
    for kind, some in loose.items():
        runs += yield from _ungrouped(some, definitions[kind].batch_size or 1, scope)
    for kind in {head.kind for head in heads}:
        of_kind = [head for head in heads if head.kind == kind]
        runs += yield from _consecutive(of_kind, definitions[kind].batch_size or 1, scope)
    return sorted(runs, key=lambda run: (run[0].priority, run[0].run_at, run[0].id))


def _ungrouped(picked: list[Row], size: int, scope: Scope) -> Operation[list[list[Row]]]:
    batches = min(len(picked), max(_JOBS_PER_CLAIM // size, -(-len(picked) // size)))
    jobs = {row.id: row for row in picked}
    # A limit wakes only as many jobs as it has slots, so a batch also takes from behind them.
    sources: list[tuple[str, str | None]] = [("state = 'available'", None)]
    parked = f"gate = :gate AND waits = 'limit' AND {gates.WAITLISTED}"
    sources += [(parked, gate) for gate in dict.fromkeys(row.gate for row in picked) if gate]
    for where, gate in sources:
        first = f"""
            SELECT id, {(yield from dialect()).length}(args) AS size FROM {{jobs}}
            WHERE {where} AND queue = :queue AND kind = :kind AND group_key IS NULL
                AND {UNSUSPECTED}
            ORDER BY priority, run_at, id LIMIT :limit {{skip_locked}}
        """
        found = yield from query(
            f"SELECT {rows.COLUMNS} FROM {{jobs}} WHERE {rows.within_claim_bytes(first)}",
            gate=gate,
            queue=picked[0].queue,
            kind=picked[0].kind,
            limit=batches * size,
        )
        jobs |= {row.id: row for row in starmap(Row, found)}
        if len(jobs) >= batches * size:
            break
    return _by_owner(list(jobs.values())[: batches * size], size, len(picked), scope)


def _by_owner(jobs: list[Row], size: int, most: int, scope: Scope) -> list[list[Row]]:
    """A job that fits in none of the `most` runs is left for a later claim."""
    runs: list[list[Row]] = []
    filling: dict[object, list[Row]] = {}
    for job in jobs:
        owner = scope.owner(job)
        if owner in filling and len(filling[owner]) < size:
            filling[owner].append(job)
        elif len(runs) < most:
            filling[owner] = [job]
            runs.append(filling[owner])
    return runs


def _consecutive(heads: list[Row], size: int, scope: Scope) -> Operation[list[list[Row]]]:
    """Each head with the members right behind it. Retries never share a batch with new jobs."""
    fronts = yield from groups.fronts({groups.group_of(head) for head in heads}, size)
    ids = [member.id for front in fronts.values() for member in front]
    members = f"""
        SELECT id, {(yield from dialect()).length}(args) AS size FROM {{jobs}} WHERE id IN :ids
        ORDER BY standing + 0, place, id LIMIT :count {{skip_locked}}
    """
    found = yield from query(
        f"SELECT {rows.COLUMNS} FROM {{jobs}} WHERE {rows.within_claim_bytes(members)}",
        ids=ids,
        count=len(ids),
    )
    locked = {row.id: row for row in starmap(Row, found) if not is_suspect(row)}

    def run_of(head: Row) -> list[Row]:
        front = [member.id for member in fronts.get(groups.group_of(head), ())]
        standing = Standing.STARTED if head.standing == Standing.STARTED else Standing.WAITING

        def is_alike(id: int) -> bool:
            job = locked.get(id)
            return (
                job is not None
                and (job.kind, job.waits, job.standing) == (head.kind, Wait.GROUP, standing)
                and scope.owner(job) == scope.owner(head)
            )

        behind = takewhile(is_alike, front[1:] if front[:1] == [head.id] else [])
        return [head, *(locked[id] for id in behind)]

    return [run_of(head) for head in heads]
