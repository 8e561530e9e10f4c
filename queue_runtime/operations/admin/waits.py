"""What pending jobs wait for, for many jobs at once. `explain` gives one job's whole story."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from queue_runtime.model.explanation import Reason
from queue_runtime.model.limits import split_gate
from queue_runtime.model.row import SUSPENDED, Row, State, Wait
from queue_runtime.model.scope import group_name
from queue_runtime.operations.workflows.signals import OPEN_WAITS
from queue_runtime.storage import rows
from queue_runtime.storage.operation import Operation, query
from queue_runtime.values import moment

_RENAMED = {Wait.FAIR_SHARE: Reason.FAIR_SHARE, Wait.SLEEP: Reason.SLEEPING}
REASONS: dict[str, Reason] = {wait: _RENAMED.get(wait) or Reason(wait.value) for wait in Wait}
"""By what is stored in `waits`."""

MAY_LISTEN = "(state = 'pending' AND waits IN ('signal', 'children') OR state = 'running')"
"""A running job can have one branch that waits."""


@dataclass(frozen=True, slots=True)
class Waiting:
    """`name` is that of the signal, sleep, limit or group, or the id of the dependency.

    `wait` is the name to `answer`, and `until` is when it wakes or times out.
    """

    reason: Reason
    name: str | None = None
    wait: str | None = None
    until: datetime | None = None


def of_jobs(ids: Sequence[int]) -> Operation[dict[int, list[Waiting]]]:
    jobs = yield from rows.fetch(ids, args=False)
    flows = [job.id for job in jobs if job.waits in SUSPENDED or job.state == State.RUNNING]
    found = yield from query(
        f"""
        SELECT job_id, position, name, signal, due_at {OPEN_WAITS} AND job_id IN :ids
        UNION ALL SELECT job_id, position, name, NULL, due_at FROM {{steps}}
        WHERE job_id IN :ids AND state = 'waiting' AND kind IN ('sleep', 'step')
        """,
        ids=flows,
    )
    waits = {job.id: _of_row(job) for job in jobs}
    for id, _, name, signal, due_at in sorted(map(tuple, found)):
        if signal is None:
            waits[id].append(Waiting(Reason.SLEEPING, name, until=moment(due_at)))
        else:
            waits[id].append(Waiting(Reason.SIGNAL, signal, name, moment(due_at)))
    return {id: own for id, own in waits.items() if own}


def _of_row(job: Row) -> list[Waiting]:
    if job.state != State.PENDING:
        return []
    found = [Waiting(Reason.JOB_PAUSED)] if job.paused else []
    names: dict[str, str | None] = {
        Wait.LIMIT: job.gate and split_gate(job.gate)[0],
        Wait.GROUP: group_name(job),
        Wait.DEPENDENCIES: str(job.waits_for) if job.waits_for else None,
    }
    if job.waits in REASONS and job.waits not in (Wait.SIGNAL, Wait.SLEEP):
        found.append(Waiting(REASONS[job.waits], names.get(job.waits)))
    return found


def counts() -> Operation[dict[Waiting, int]]:
    """Most jobs first. Only signals are told apart by name."""
    by_row = yield from query(
        "SELECT waits, count(*), count(paused) FROM {jobs} WHERE state = 'pending' GROUP BY waits"
    )
    by_signal = yield from query(
        f"""
        SELECT signal, count(DISTINCT job_id) {OPEN_WAITS}
        AND EXISTS (SELECT 1 FROM {{jobs}} WHERE id = job_id AND {MAY_LISTEN}) GROUP BY signal
        """
    )
    found = Counter(
        {Waiting(Reason.SIGNAL, name): jobs for name, jobs in sorted(map(tuple, by_signal))}
    )
    for waits, jobs, paused in by_row:
        found[Waiting(Reason.JOB_PAUSED)] += paused
        if waits in REASONS and waits != Wait.SIGNAL:
            found[Waiting(REASONS[waits])] += jobs
    return dict((+found).most_common())
