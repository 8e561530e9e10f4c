"""A job waits until its dependencies are final, and is cancelled if one did not complete.

It watches one unfinished dependency at a time, the newest, which it marks as `awaited` under
that job's lock. Only the end of a marked job wakes anything, so most dependencies complete as
cheaply as any job. The search for the next one to watch goes on from the last, which makes the
whole wait linear in the number of dependencies.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from queue_runtime.driver import Batch
from queue_runtime.model import graphs
from queue_runtime.model.explanation import Explanation, Reason, say
from queue_runtime.model.row import DEAD, Row, Wait
from queue_runtime.model.values import MAX_ID
from queue_runtime.operations.waits.reason import Repair, WaitReason, waking
from queue_runtime.storage import rows
from queue_runtime.storage.effects import (
    NEXT,
    NO_JOB,
    SOON,
    Change,
    Effects,
    WakeUp,
    ends,
    queue_topic,
)
from queue_runtime.storage.operation import BATCH_SIZE, Operation, chunks, query

_IS_UNFINISHED = "(SELECT finalized_at IS NULL FROM {jobs} WHERE id = dependency)"

_QUICK_TRIES = 20
"""A dependency is often locked for a moment, by its claim or its outcome."""


class Dependencies(WaitReason):
    name = Wait.DEPENDENCIES
    subject = "dependencies"

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if new.waits != self.name:
                continue
            # Its time changes when it is no longer held for older workers, which wake nobody.
            if new.waits_for is None or (old is not NO_JOB and old.run_at != new.run_at):
                yield WakeUp(self.subject, str(new.id))

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        """A wake-up's `reset` counts the tries that found a job locked."""
        tries = {int(wake_up.target): wake_up.reset for wake_up in wake_ups}
        for ids in chunks(sorted(tries)):
            now, locked, busy = yield from rows.lock(ids)
            waiting = [job for job in locked.values() if job.waits == self.name]
            missed = (yield from _move_on(waiting, now)) if waiting else []
            yield Effects(*(self._again(id, tries[id]) for id in [*busy, *missed]))

    def _again(self, id: int, tries: int) -> WakeUp:
        if tries < _QUICK_TRIES:
            return WakeUp(self.subject, str(id), reset=tries + 1, delay=NEXT)
        return WakeUp(self.subject, str(id), reset=tries, delay=SOON)

    def explain(self, job: Row) -> Operation[Explanation | None]:
        ((total, left, newest),) = yield from query(
            f"""
            SELECT count(*), count(unfinished), max(unfinished) FROM (
                SELECT CASE WHEN {_IS_UNFINISHED} THEN dependency END AS unfinished
                FROM {{edges}} WHERE dependant = :id
            ) AS counted
            """,
            id=job.id,
        )
        if not left:
            return None
        which = f"job {newest}" if left == 1 else f"job {newest} and {left - 1:,} more"
        text = f"waits for {left:,} of its {total:,} dependencies: {which}"
        if total == 1:
            text = f"waits for its dependency, {which}"
        return say(job, Reason.DEPENDENCIES, text, blocked_by=newest)

    def blockers(self, jobs: list[Row]) -> Operation[list[tuple[int, int]]]:
        found = yield from query(
            """
            SELECT dependant, dependency FROM {edges} WHERE dependant IN :ids
            AND (SELECT waits IS NOT NULL FROM {jobs} WHERE id = dependency)
            """,
            ids=[job.id for job in jobs],
        )
        return [(dependant, dependency) for dependant, dependency in found]

    def sweep(self) -> Operation[list[Repair]]:
        unwatched = yield from query(
            """
            SELECT id FROM {jobs} AS job WHERE state = 'pending' AND waits = :waits AND (
                SELECT awaited FROM {jobs} WHERE id = job.waits_for AND finalized_at IS NULL
            ) IS NULL
            """,
            waits=self.name,
        )
        vanished = yield from query(
            """
            SELECT dependant FROM (SELECT DISTINCT dependant FROM {edges}) AS named
            WHERE NOT EXISTS (SELECT 1 FROM {jobs} WHERE id = named.dependant)
            """
        )
        return [
            *waking([WakeUp(self.subject, str(id)) for (id,) in unwatched]),
            *(Repair(partial(self.forget, ids)) for ids in chunks([id for (id,) in vanished])),
        ]

    def forget(self, ids: Sequence[int]) -> Operation[None]:
        yield from query("DELETE FROM {edges} WHERE dependant IN :ids", ids=list(ids))


class Watchers(WaitReason):
    """No job waits for this. It wakes those that watch a job which has ended, a batch at a time.

    A wake-up's target is that job's id, and the id of the last watcher that has been woken.
    """

    subject = "watchers"

    def wakes(self, changes: Sequence[Change]) -> Iterator[WakeUp]:
        for old, new in changes:
            if old.awaited and ends(old, new):
                yield WakeUp(self.subject, f"{old.id} 0")

    def reconcile(self, wake_ups: list[WakeUp]) -> Operation[None]:
        cursors = [tuple(map(int, wake_up.target.split())) for wake_up in wake_ups]
        found = yield from query(
            f"""
            SELECT ended, woken, id FROM :cursors AS cursors CROSS JOIN {{jobs}} WHERE id IN {{
                SELECT id FROM {{jobs}} WHERE waits_for = ended AND state = 'pending' AND id > woken
                ORDER BY waits_for, state, id LIMIT {BATCH_SIZE}
            }}
            """,
            cursors=Batch.of_rows((("ended", int), ("woken", int)), cursors),
        )
        yield Effects(*(WakeUp(Dependencies.subject, str(id)) for *_, id in found))
        for cursor, count in Counter((ended, woken) for ended, woken, _ in found).items():
            if count == BATCH_SIZE:
                last = max(id for ended, woken, id in found if (ended, woken) == cursor)
                yield Effects(WakeUp(self.subject, f"{cursor[0]} {last}", delay=NEXT))


def _move_on(jobs: list[Row], now: int) -> Operation[list[int]]:
    """Let each locked job watch another dependency, start or be cancelled. Gives those missed."""
    watched = yield from _next_unfinished(jobs)
    surveyed = yield from _survey([job.id for job in jobs if job.id not in watched])
    watched |= {id: unfinished for id, (unfinished, _) in surveyed.items() if unfinished}
    failed = {
        job.id: first
        for job in jobs
        if job.id not in watched and graphs.needs_success(job) and (first := surveyed[job.id][1])
    }
    # Under its lock a dependency can neither end nor be retried before this transaction commits.
    _, others, busy = yield from rows.lock({*watched.values(), *failed.values()})
    marked = {id: job for id in watched.values() if (job := others.get(id)) and not job.is_final}
    yield from rows.save((job, replace(job, awaited=1)) for job in marked.values())
    # A claim may have skipped one of them while it was locked.
    yield Effects(topics={queue_topic(j.queue) for j in others.values() if j.state == "available"})

    changes: list[Change] = []
    missed = []
    for job in jobs:
        job = replace(job, awaited=1) if job.id in marked else job
        cause = others.get(failed.get(job.id, 0))
        if watched.get(job.id) in marked:
            changes.append((job, replace(job, waits_for=watched[job.id])))
        elif job.id in watched or failed.get(job.id) in busy or (cause and cause.state not in DEAD):
            missed.append(job.id)
        elif job.id in failed:
            changes.append((job, graphs.let_down(job, cause or graphs.gone(failed[job.id]), now)))
        else:
            changes.append((job, graphs.past_dependencies(job, now)))
    yield from rows.save(changes)
    return missed


def _next_unfinished(jobs: list[Row]) -> Operation[dict[int, int]]:
    """Each job's newest unfinished dependency, from the one that it watches downwards."""
    found = yield from query(
        f"""
        SELECT job, (
            SELECT dependency FROM {{edges}}
            WHERE dependant = job AND dependency <= watched AND {_IS_UNFINISHED}
            ORDER BY dependant DESC, dependency DESC LIMIT 1
        ) FROM :watching AS watching
        """,
        watching=Batch.of_rows(
            (("job", int), ("watched", int)), [(job.id, job.waits_for or MAX_ID) for job in jobs]
        ),
    )
    return {id: dependency for id, dependency in found if dependency}


def _survey(ids: list[int]) -> Operation[dict[int, tuple[int | None, int | None]]]:
    """Read all dependencies once more, since one that was passed may have been retried.

    Gives for each job the newest that is unfinished, and the oldest that did not complete.
    """
    if not ids:
        return {}
    found = yield from query(
        """
        SELECT dependant, max(CASE WHEN finalized_at IS NULL THEN id END),
            min(CASE WHEN state = 'completed' THEN NULL ELSE dependency END)
        FROM {edges} LEFT JOIN {jobs} ON {id = dependency}
        WHERE dependant IN :ids GROUP BY dependant
        """,
        ids=ids,
    )
    return dict.fromkeys(ids, (None, None)) | {id: (left, failed) for id, left, failed in found}
