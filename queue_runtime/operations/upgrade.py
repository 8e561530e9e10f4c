"""Work that an older worker would mishandle is held back until the last such worker has gone.

A job asks for this by setting `Row.format`. Then `oldest_code` is raised, which shuts older code
out for good. While that cannot be done, the job is made due in the far future, which is a state
that older code keeps through a pause and a resume. So are wake-ups and schedules.
"""

from collections.abc import Iterator, Sequence
from weakref import WeakSet

from msgspec.structs import replace

from queue_runtime.driver import Batch, Dialect
from queue_runtime.model import transitions
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import Row, Standing, State
from queue_runtime.operations.wait_reason import Locks, WaitReason
from queue_runtime.storage import rows
from queue_runtime.storage.effects import Change, Effects, Topic, WakeUp
from queue_runtime.storage.migrations import FORMAT
from queue_runtime.storage.operation import BATCH_SIZE, Operation, dialect, query
from queue_runtime.values import SECOND

HELD = 95_617_584_000 * SECOND
"""The year 5000. It is a held job's `run_at`, and is added to a held wake-up's or tick's time."""

_OLD_WORKERS = f"""
    SELECT id FROM {{workers}} WHERE format < {FORMAT}
    AND (
        stopped IS NULL AND expires_at > {{now}}
        OR id IN (SELECT worker FROM {{leader}} WHERE expires_at > {{now}})
    )
"""
RELEASABLE = f"""(
    EXISTS (SELECT 1 FROM {{held}})
    OR (SELECT max(due_at) FROM {{nudges}}) >= {HELD}
    OR (SELECT max(next_at) FROM {{schedules}}) >= {HELD}
) AND NOT EXISTS ({_OLD_WORKERS})"""
"""A condition: something is held, and need not be any more."""

_raised: WeakSet[Dialect] = WeakSet()
"""The databases, each known by its own dialect object, that have shut older code out."""


def remember(own: Dialect, oldest_code: int) -> None:
    """Spare later transactions the question. Only what has surely been committed may be given."""
    (_raised.add if oldest_code >= FORMAT else _raised.discard)(own)


def try_raise() -> Operation[bool]:
    """Shut older code out, unless one of its workers is alive. Gives whether it is now shut out.

    It never waits, so the application's transaction may do it.
    """
    own = yield from dialect()
    if own in _raised:
        return True
    ((raised, may_raise),) = yield from query(
        f"""
        SELECT max(oldest_code) >= {FORMAT}, {own.sees_commits} AND NOT EXISTS ({_OLD_WORKERS})
        FROM {{migrations}}
        """
    )
    if raised or not may_raise:
        return bool(raised)
    # An older worker signs on under a share of this lock. So once we have it, a new statement
    # sees every such worker, and any later one will see what we write.
    if not (
        yield from query(f"SELECT 1 FROM {{migrations}} WHERE version = {FORMAT} {{skip_locked}}")
    ):
        yield Effects(topics=[Topic.CONTROL])  # a worker will soon release what is now held
        return False
    changed = yield from query(
        f"""
        UPDATE {{migrations}} SET oldest_code = {FORMAT}
        WHERE version = {FORMAT} AND NOT EXISTS ({_OLD_WORKERS}) RETURNING version
        """
    )
    return bool(changed)


def held_time(stamp: int) -> Operation[int]:
    """The time to store for a wake-up or a schedule's tick that older code must not act on."""
    return stamp if (yield from try_raise()) else stamp + HELD


def real_time(stamp: int) -> int:
    return stamp - HELD if stamp >= HELD else stamp


def is_held(job: Row) -> bool:
    return job.run_at == HELD and job.due_at is not None


class Upgrade(WaitReason):
    """Older code erases a `waits` that it does not know, so the `held` table keeps a copy."""

    subject = "upgrade"
    locks = Locks.OWN

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        """`reset` marks a held job whose copy of `waits` is out of date."""
        for old, new in changes:
            if not (new.format or old.format):
                continue
            has_moved_on = (old.waits, old.wait_until) != (new.waits, new.wait_until)
            if is_held(old) and (has_moved_on or new.is_final):
                yield WakeUp(self.subject, str(old.id), reset=1)
            if _is_exposed(new):
                yield WakeUp(self.subject, str(new.id))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        if outdated := [int(wake_up.target) for wake_up in wake_ups if wake_up.reset]:
            yield from query(
                """
                UPDATE {held} SET waits = (SELECT waits FROM {jobs} WHERE id = job_id)
                WHERE job_id IN :ids
                """,
                ids=outdated,
            )
        exposed = [int(wake_up.target) for wake_up in wake_ups if not wake_up.reset]
        if exposed and not (yield from try_raise()):
            yield from _hold(exposed)

    def explain(self, job: Row) -> Operation[Explanation | None]:
        if not is_held(job):
            return None
        text = f"uses a feature that older code would mishandle, so it {(yield from _until())}"
        return say(job, Reason.UPGRADE, text)


def _is_exposed(job: Row) -> bool:
    """Whether an older worker could come to start a job that it does not understand."""
    return bool(job.format) and not (job.is_final or job.state == State.RUNNING or is_held(job))


def _hold(ids: Sequence[int]) -> Operation[None]:
    now, locked, _ = yield from rows.lock(ids)
    if not (jobs := list(filter(_is_exposed, locked.values()))):
        return
    found = yield from query("SELECT job_id FROM {held} WHERE job_id IN :ids", ids=list(locked))
    moved = {id for (id,) in found}  # they were held, and have been given a new time since
    held = [(job, _held(job, job.run_at if job.id in moved else job.due, now)) for job in jobs]
    if new := [(job.id, job.waits) for _, job in held if job.id not in moved]:
        yield from query(
            "INSERT INTO {held} (job_id, waits) SELECT job_id, waits FROM :new AS new",
            new=Batch.of_rows((("job_id", int), ("waits", str)), new),
        )
    yield from rows.save(held)


def _held(job: Row, due: int, now: int) -> Row:
    """Unlike a delayed job it keeps its rank in its group, so that later jobs do not overtake."""
    standing = Standing.WAITING if job.standing == Standing.OFFERED else job.standing
    delayed = transitions.rescheduled(replace(job, run_at=HELD, due_at=due), now)
    return replace(delayed, standing=standing)


def _released(job: Row, waits: str | None, now: int) -> Row:
    if not is_held(job):
        return replace(job, due_at=None)
    job = replace(job, run_at=job.due, due_at=None)
    return (
        job
        if job.is_final
        else transitions.rescheduled(replace(job, waits=job.waits or waits), now)
    )


def release() -> Operation[bool]:
    """Let some of what is held go, if no older worker is left. Gives whether there was any."""
    if not ((yield from query(f"SELECT 1 WHERE {RELEASABLE}")) and (yield from try_raise())):
        return False
    return any(
        [
            (yield from _release_jobs()),
            (yield from _bring_forward("{nudges}", "id", "due_at", Topic.WAKE_UP)),
            (yield from _bring_forward("{schedules}", "name", "next_at", Topic.DUE)),
        ]
    )


def _release_jobs() -> Operation[bool]:
    found = yield from query(f"SELECT job_id FROM {{held}} ORDER BY job_id LIMIT {BATCH_SIZE}")
    ids = {id for (id,) in found}
    now, locked, busy = yield from rows.lock(ids)
    if not (free := ids - busy):
        return False
    copies = yield from query(
        "DELETE FROM {held} WHERE job_id IN :ids RETURNING job_id, waits", ids=sorted(free)
    )
    yield from rows.save(
        (locked[id], _released(locked[id], waits, now)) for id, waits in copies if id in locked
    )
    return True


def _bring_forward(table: str, key: str, column: str, topic: Topic) -> Operation[bool]:
    moved = yield from query(
        f"""
        UPDATE {table} SET {column} = {column} - {HELD} WHERE {key} IN {{
            SELECT {key} FROM {table} WHERE {column} >= {HELD} LIMIT {BATCH_SIZE} {{skip_locked}}
        }} RETURNING 1
        """
    )
    yield Effects(topics=[topic] if moved else [])
    return bool(moved)


def warnings() -> Operation[list[str]]:
    """A sentence, if anything is held."""
    ((jobs, wake_ups, schedules),) = yield from query(
        f"""
        SELECT (
            SELECT count(*) FROM {{held}} CROSS JOIN {{jobs}}
            WHERE {{id = job_id}} AND finalized_at IS NULL
        ), (SELECT count(*) FROM {{nudges}} WHERE due_at >= {HELD}),
        (SELECT count(*) FROM {{schedules}} WHERE next_at >= {HELD})
        """
    )
    counts = {"jobs": jobs, "wake-ups": wake_ups, "schedules": schedules}
    if not (held := ", ".join(f"{name}: {n:,}" for name, n in counts.items() if n)):
        return []
    return [f"work that uses new features ({held}) {(yield from _until())}"]


def _until() -> Operation[str]:
    if old := [id for (id,) in (yield from query(f"{_OLD_WORKERS} ORDER BY id"))]:
        return f"is held until these older workers have stopped: {', '.join(old)}"
    return "was held for older workers; they have gone, and any newer worker will release it"
