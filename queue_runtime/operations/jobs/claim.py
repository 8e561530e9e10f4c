"""Claiming jobs for a worker's free slots."""

from collections.abc import Collection, Mapping
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace

from queue_runtime.driver import Batch, Dialect, Statement
from queue_runtime.model.definition import Definition
from queue_runtime.model.row import Row, Standing, claim_order
from queue_runtime.model.scope import Scope
from queue_runtime.operations.gates import encode_slots
from queue_runtime.operations.jobs import batches
from queue_runtime.operations.limits import admission, waitlists
from queue_runtime.operations.limits.admission import Admitted
from queue_runtime.operations.workers import crashes
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Effects
from queue_runtime.storage.operation import Operation, committing, dialect, query
from queue_runtime.storage.rows import Width
from queue_runtime.values import MAX_INT

# From the back, since Postgres keeps the entries of claimed jobs at the front.
_LAST = "ORDER BY kind DESC, priority DESC, run_at DESC, id DESC LIMIT 1"
PRESENT = f"""RECURSIVE present (at_queue, at_kind) AS (
    SELECT served_queue, (
        SELECT kind FROM {{jobs}} WHERE state = 'available' AND queue = served_queue {_LAST}
    ) FROM :served AS served
    UNION ALL SELECT at_queue, (
        SELECT kind FROM {{jobs}}
        WHERE state = 'available' AND queue = at_queue AND kind < at_kind {_LAST}
    ) FROM present WHERE at_kind IS NOT NULL
)"""
"""A table that hops through the index from one kind to the next. It needs `Served.params`."""


class Served(NamedTuple):
    """A worker runs each of its kinds in each of its queues."""

    queues: Collection[str]
    kinds: Collection[str]

    @property
    def params(self) -> dict[str, Any]:
        queues = Batch((("served_queue", str),), [list(self.queues) or [""]])
        return {"served": queues, "kinds": list(self.kinds)}


def available_kinds(queue: str, among: Collection[str]) -> Operation[list[str]]:
    found = yield from query(
        f"WITH {PRESENT} SELECT at_kind FROM present", **Served([queue], ()).params
    )
    return [kind for (kind,) in found if kind in among]


Bookmark: TypeAlias = tuple[int, int, int]

_FEW_KINDS = 8
_START = f"""
    state = 'running', token = token + 1, worker = :worker, lease = :lease, waits = NULL,
    attempt = CASE WHEN attempt < {MAX_INT} THEN attempt + 1 ELSE attempt END,
    attempted_by = coalesce(attempted_by, '') || ' ' || :worker,
    standing = CASE WHEN standing IS NOT NULL THEN {Standing.STARTED:d} END
"""
_STARTED: tuple[str, ...] = (
    "id",
    "state",
    "token",
    "worker",
    "lease",
    "waits",
    "attempt",
    "attempted_at",
)
_STARTED += ("attempted_by", "standing", "slots", "paid")
"""The id, and the columns that admitting and starting a job change."""
_UNPAUSED = "NOT EXISTS (SELECT 1 FROM {queues} WHERE name = :queue AND paused_at IS NOT NULL)"
_SUSPECT = f"""
    id IN {{
        SELECT id FROM {{jobs}} WHERE id = :id AND {crashes.WAITING} {{skip_locked}}
    }} AND queue = :queue AND {_UNPAUSED}
"""


class Request(NamedTuple):
    """`after` skips the start of the queue, where Postgres keeps the entries of claimed jobs.

    At most `processes` runs are of the kinds `in_process`. With `suspect`, only that job is taken.
    """

    worker: str
    lease: int
    queue: str
    definitions: Mapping[str, Definition]
    slots: int
    after: Bookmark | None = None
    in_process: frozenset[str] = frozenset()
    processes: int = 0
    suspect: int | None = None
    width: Width = Width.WHOLE
    """A guess. If it is too small, the rest costs a second read."""
    expect_room: bool = False
    """A guess that the queue has a backlog, and that none of its limits is reached."""
    expect_most_kinds: bool = False
    """A guess that most kinds have jobs, so that asking which do would save nothing."""
    scope: Scope = Scope()


class Claimed(NamedTuple):
    """Each run is one call of a handler. `more` says that the queue may not be empty."""

    runs: list[list[Row]]
    more: bool
    bookmark: Bookmark | None
    width: Width = Width.WHOLE
    was_heavy: bool = False
    """Whether the size of the jobs' arguments may have cut it short."""
    not_before: Mapping[int, float] = {}
    """On the monotonic clock, when each job may start whose tokens are still to come."""
    gates_were_busy: bool = False
    """Nothing was claimed, since only a claim with a transaction of its own may wait for a gate."""
    had_room: bool = False
    """Whether it filled its slots, and left room at each of their limits."""


def claim(request: Request, unless: list[str]) -> Operation[Claimed]:
    """One statement, for kinds that have neither limits nor batches.

    It takes nothing while a job of a kind in `unless` is available, since that may come first.
    """
    where, params = yield from _next_jobs(request)
    if unless:
        params["unless"] = unless
        where += f"""AND NOT EXISTS (
            SELECT 1 FROM {{jobs}} WHERE state = 'available' AND queue = :queue AND kind IN :unless
                AND {crashes.UNSUSPECTED}
        )"""
    columns = request.width.columns
    sql = f"UPDATE {{jobs}} SET {_START}, attempted_at = {{now}} WHERE {where} RETURNING {columns}"
    found = yield from committing(query(sql, **params))
    started = sorted(request.width.rows(found), key=claim_order)
    width = Width(max([values[-1] for values in found], default=0))
    if width > request.width:
        started = yield from _whole(started, [v[0] for v in found if v[-1] > request.width])
    bookmark = claim_order(started[-1]) if started else None
    heavy = _is_heavy(started)
    more = heavy or len(found) == request.slots
    return Claimed([[row] for row in started], more, bookmark, width, heavy)


def _is_heavy(jobs: list[Row]) -> bool:
    return 4 * sum([len(row.args) for row in jobs]) >= rows.CLAIM_BYTES  # a character's most bytes


def _whole(started: list[Row], partial: list[int]) -> Operation[list[Row]]:
    """The claim may have committed, so a job can have been taken from this worker since."""
    whole = yield from committing(rows.fetch(partial))
    reread = {(row.id, row.token, row.worker): row for row in whole}
    lacking = set(partial)
    found = (reread.get((r.id, r.token, r.worker)) if r.id in lacking else r for r in started)
    return [row for row in found if row]


def claim_and_admit(request: Request) -> Operation[Claimed]:
    """One transaction: pick jobs, form batches, and start those that pass their limits."""
    where, params = yield from _next_jobs(request)
    sql = f"SELECT {request.width.columns}, {{now}} FROM {{jobs}} WHERE {where}"
    found = yield Statement(sql, params)
    if not found:
        return Claimed([], False, None)
    picked, now = request.width.rows(found), found[0][-1]
    width = Width(max([values[-2] for values in found]))
    if width > request.width:
        picked = yield from rows.fetch([row.id for row in picked])
    picked.sort(key=claim_order)
    runs = yield from batches.form(picked, request.definitions, request.scope)
    wanted = _with_processes(runs, request)
    heavy = _is_heavy(picked)
    more = heavy or len(picked) == request.slots or len(wanted) < len(runs)
    admitted = yield from admission.admit(wanted, request.definitions, now, request.expect_room)
    if admitted is None or not admitted.runs:
        return Claimed([], more or admitted is None, None, gates_were_busy=admitted is None)
    started = yield from committing(_start(request, admitted))
    bookmark = claim_order(picked[-1]) if picked[-1].id in started else None
    runs = [[started[row.id] for row in run] for run in admitted.runs]
    had_room = more and admitted.left_room
    return Claimed(runs, more, bookmark, width, heavy, admitted.not_before, had_room=had_room)


def _start(request: Request, admitted: Admitted) -> Operation[dict[int, Row]]:
    jobs = {row.id: row for run in admitted.runs for row in run}
    slots, paid, waits = admitted.slots, admitted.paid, admitted.waits
    taken = [
        (id, encode_slots(slots.get(id)), encode_slots(paid.get(id)) or row.paid, waits.get(id, 0))
        for id, row in jobs.items()
    ]
    yield Effects(*waitlists.left_by(jobs.values(), admitted.in_order))
    found = yield from query(
        f"""
        UPDATE {{jobs}} SET {_START}, attempted_at = {{now}} + wait, slots = taken, paid = spent
        FROM :taken AS admitted WHERE {{id = job}} RETURNING {", ".join(_STARTED)}
        """,
        worker=request.worker,
        lease=request.lease,
        taken=Batch.of_rows((("job", int), ("taken", str), ("spent", str), ("wait", int)), taken),
    )
    return {
        values[0]: replace(jobs[values[0]], **dict(zip(_STARTED, values, strict=True)))
        for values in found
    }


def _with_processes(runs: list[list[Row]], request: Request) -> list[list[Row]]:
    """The runs before the first that would find no process."""
    needy = [index for index, run in enumerate(runs) if run[0].kind in request.in_process]
    return runs[: needy[request.processes]] if len(needy) > request.processes else runs


def _next_jobs(request: Request) -> Operation[tuple[str, dict[str, Any]]]:
    params: dict[str, Any] = {}
    if request.suspect is None:
        params = {f"value{i}": kind for i, kind in enumerate((yield from _kinds(request)))}
        where = _where((yield from dialect()), len(params), request.after is not None)
    else:
        where, params["id"] = _SUSPECT, request.suspect
    params.update(
        queue=request.queue, limit=request.slots, worker=request.worker, lease=request.lease
    )
    if request.after:
        params.update(zip(("priority", "run_at", "id"), request.after, strict=True))
    return where, params


def _kinds(request: Request) -> Operation[list[str]]:
    """The statement has a branch for each kind, so of many it names only those that have jobs."""
    if len(request.definitions) <= _FEW_KINDS or request.expect_most_kinds:
        return list(request.definitions)
    kinds = yield from available_kinds(request.queue, request.definitions)
    size = 1 << max(len(kinds) - 1, 0).bit_length()  # few sizes, so few statements to prepare
    return kinds + [""] * (size - len(kinds))


@lru_cache(64)
def _where(dialect: Dialect, kinds: int, bookmarked: bool) -> str:
    available = f"state = 'available' AND queue = :queue AND {crashes.UNSUSPECTED}"
    if bookmarked:
        available += " AND (priority, run_at, id) > (:priority, :run_at, :id)"
    first = dialect.first_rows("{jobs}", available, "kind", kinds, "priority, run_at, id")
    return f"{rows.within_claim_bytes(first)} AND {_UNPAUSED} "
