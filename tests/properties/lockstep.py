"""Several databases that are given the same steps, on one set clock, and must agree."""

import asyncio
from collections import Counter
from contextlib import AsyncExitStack, closing
from functools import partial
from itertools import starmap
from typing import NamedTuple

from msgspec.structs import asdict

from queue_runtime import JobNotFound, JobStateError, UniqueConflict
from queue_runtime.model.definition import allowances_of
from queue_runtime.model.row import Row
from queue_runtime.operations.jobs import end_hooks
from queue_runtime.operations.limits import control as limits
from queue_runtime.storage import rows
from queue_runtime.storage.operation import query, transaction
from tests.properties import workload

START = 1_800_000_000_000_000
_TABLES = ("jobs", "steps", "nudges", "gates", "limits", "queues", "workers", "activity", "edges")
_TABLES += ("signals",)
_FIRST_ID = {
    "sqlite": "UPDATE sqlite_sequence SET seq = 0",
    "postgres": "SELECT setval(pg_get_serial_sequence('{jobs}', 'id'), 1, false)",
}


class Snapshot(NamedTuple):
    jobs: dict[int, Row]
    steps: set[tuple[int, str]]
    slots: dict[str, int]
    """The slots that each gate counts as in use, less those on their way back."""
    wake_ups: set[tuple[str, str, int]]
    """Subject, target and due time."""
    edges: dict[int, list[int]]
    awaited: set[tuple[int, str]]
    """Each job that waits for a signal, with its name."""
    unread: set[tuple[int, str]]
    sent: "dict[int, SentByKey]"
    """The unread signals that were sent by key, by their value."""


class SentByKey(NamedTuple):
    job: int
    name: str
    flow: tuple[str, str] | None
    """The kind and key that it belongs to, if it is kept or would go to another job."""
    can_start: bool


class Refused(NamedTuple):
    error: type
    message: str


def _snapshot():
    jobs = yield from query(f"SELECT {rows.COLUMNS} FROM {{jobs}} ORDER BY id")
    found = yield from query(
        """
        SELECT 'step', name, '', job_id, 0 FROM {steps}
        UNION ALL SELECT 'awaited', signal, '', job_id, 0 FROM {steps} WHERE signal IS NOT NULL
        UNION ALL SELECT 'unread', name, '', job_id, 0 FROM {signals} WHERE taken_by IS NULL
        UNION ALL SELECT 'gate', name, '', 0, used FROM {gates}
        UNION ALL SELECT 'wake_up', target, subject, due_at, -freed FROM {nudges}
        """
    )
    sent = yield from query(
        "SELECT value, job_id, name, flow_kind, flow_key, start FROM {signals}"
        " WHERE value <> 'null' AND taken_by IS NULL"
    )
    assert len({value for value, *_ in sent}) == len(sent), "a signal is stored twice"
    slots = Counter()
    for _, name, _, _, count in found:
        slots[name] += count
    edges = {}
    for id, other in (
        yield from query("SELECT dependant, dependency FROM {edges} ORDER BY position")
    ):
        edges.setdefault(id, []).append(other)
    return Snapshot(
        {row.id: row for row in starmap(Row, jobs)},
        {(id, name) for tag, name, _, id, _ in found if tag == "step"},
        {name: count for name, count in slots.items() if count},
        {(subject, target, due) for tag, target, subject, due, _ in found if tag == "wake_up"},
        edges,
        {(id, name) for tag, name, _, id, _ in found if tag == "awaited"},
        {(id, name) for tag, name, _, id, _ in found if tag == "unread"},
        {
            int(value): SentByKey(job, name, key and (kind, key), bool(start))
            for value, job, name, kind, key, start in sent
        },
    )


def snapshot_midway():
    """Inside a transaction, whose gates are not written until it ends."""
    snapshot = yield from _snapshot()
    stored = dict(map(tuple, (yield from query("SELECT name, used FROM {gates}"))))
    slots = Counter(snapshot.slots)
    current = yield from transaction()
    for name, gate in current.gates.items():
        slots[name] += gate.used - stored[name]
    for wake_up in current.freed or ():
        slots[wake_up.target] -= wake_up.freed
        snapshot.wake_ups.add((wake_up.subject, wake_up.target, 0))
    return snapshot._replace(slots={name: count for name, count in slots.items() if count})


class Side:
    """One database: a runtime, its store, and a connection of the application's."""

    def __init__(self, db, runtime, store, connection):
        self.db, self.runtime, self.store, self.connection = db, runtime, store, connection

    def emptied(self):
        for table in _TABLES:
            yield from query(f"DELETE FROM {{{table}}}")
        yield from query(_FIRST_ID[self.db.name])
        yield from limits.declare(allowances_of(self.runtime._definitions.values()))
        hook = self.runtime._definitions[workload.HOOKED].hooks["discarded"]
        yield from end_hooks.declare("first", {("discarded", workload.HOOKED): hook})


class Lockstep:
    """Open for a whole test. Each of Hypothesis's examples starts with `reset`."""

    def __init__(self, *dbs):
        self.now = START
        self.sides = []
        self._dbs = dbs
        self._loop = asyncio.Runner(loop_factory=asyncio.new_event_loop)
        self._stack = AsyncExitStack()

    def __enter__(self):
        for db in self._dbs:
            self.sides.append(self._loop.run(self._open(db)))
        self.definitions = self.sides[0].runtime._definitions
        self.builder = self.sides[0].runtime._registry.builder
        return self

    def __exit__(self, *exc_info):
        with closing(self._loop):
            self._loop.run(self._stack.aclose())

    async def _open(self, db):
        runtime = db.runtime(notify=False, timeout=20)
        runtime.include(workload.tasks())
        runtime._connections.clock = lambda: self.now
        url = f"{db.url}?synchronous=normal" if db.name == "sqlite" else None
        await self._stack.enter_async_context(runtime.open(url))
        session = await self._stack.enter_async_context(runtime._connections.session())
        return Side(db, runtime, session.store, self._stack.enter_context(closing(db.connect())))

    def reset(self):
        self.now = START
        for side in self.sides:
            side.connection.rollback()
        self.each(lambda side: side.store.write(side.emptied))

    def each(self, step):
        """What `await step(side)` gives, which must be the same on every side."""
        first, *others = self._loop.get_loop().run_until_complete(self._each(step))
        for other in others:
            assert first == other, f"the databases disagree: {_difference(first, other)}"
        if isinstance(first, Refused) and others:
            self._skip_spent_ids(*(side.db for side in self.sides))
        return first

    def _skip_spent_ids(self, sqlite, postgres):
        """A rollback gives ids back on SQLite, and not on Postgres."""
        ((last,),) = postgres.sql(
            "SELECT pg_sequence_last_value(pg_get_serial_sequence('queue_runtime_jobs', 'id'))"
        )
        sqlite.sql(
            "UPDATE sqlite_sequence SET seq = ? WHERE name = 'queue_runtime_jobs'", last or 0
        )

    async def _each(self, step):
        results = []
        for side in self.sides:
            try:
                results.append(await step(side))
            except (JobNotFound, JobStateError, UniqueConflict) as error:
                results.append(Refused(type(error), str(error)))
        return results

    def write(self, operation, *args, **options):
        return self.each(lambda side: side.store.write(partial(operation, *args), **options))

    def read(self, operation, *args):
        return self.each(lambda side: side.store.read(operation(*args)))

    def call(self, step, in_transaction=False):
        """`step(runtime, tx)` uses the public API, perhaps in the application's transaction."""

        async def committed(side):
            with side.connection.transaction() if side.db.name == "postgres" else side.connection:
                return await step(side.runtime, side.connection)

        return self.each(committed if in_transaction else lambda side: step(side.runtime, None))

    def snapshot(self):
        return self.read(_snapshot)


def _difference(first, other):
    if isinstance(first, Snapshot) and first.jobs.keys() == other.jobs.keys():
        for id, row in first.jobs.items():
            if row != other.jobs[id]:
                ours, theirs = asdict(row), asdict(other.jobs[id])
                return id, {k: (v, theirs[k]) for k, v in ours.items() if v != theirs[k]}
    return first, other
