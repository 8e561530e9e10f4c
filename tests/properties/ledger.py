"""What the model knows without asking the database, and the checks that need that knowledge."""

from collections import Counter
from dataclasses import dataclass
from itertools import filterfalse

from queue_runtime.values import SECOND
from tests.properties import promises
from tests.properties.promises import FINAL, line_of, unfinished
from tests.properties.workload import BATCH, LIMITS, ONE, RATE, TWO, is_batch

LEASE = 20 * SECOND


@dataclass(eq=False)
class Run:
    """One call of a handler. `held` has the jobs that it has not completed or lost, by id."""

    worker: str
    at: int
    claimed: list
    held: dict


def is_late(claimed):
    """It expired before its claim, so it takes nothing from its limits and does not start."""
    return bool(claimed.start_by and claimed.start_by <= claimed.attempted_at)


class Ledger:
    def __init__(self, now):
        self.runs = []
        self.leases = {}
        self.paused_queues = set()
        self.allowed = {ONE.name: ONE.limit, TWO.name: TWO.limit}
        self.begun = set()
        """Unfinished jobs that have had an attempt, and so hold their group."""
        self.in_order = set()
        """Jobs that have never been delayed, paused or changed, which nothing may overtake."""
        self.surprised = set()
        """Parents that may start beside a child: it was retried while they ran, or they were
        retried while they gathered it, and a replay is to say what they wait for."""
        self._tokens, self._tokens_at = RATE.burst, now
        self._issued = set()

    @property
    def live(self):
        return [run for run in self.runs if run.held]

    def in_use(self):
        """A batch takes one slot, which its first job gives back."""
        firsts = [(run, list(filterfalse(is_late, run.claimed))[:1]) for run in self.runs]
        heads = [job for run, first in firsts for job in first if job.id in run.held]
        return Counter(slot for job in heads for slot in promises.slots_needed(job))

    def add_tokens(self, tokens, now):
        if self._tokens < RATE.burst:
            gained = (now - self._tokens_at) / SECOND * RATE.rate / RATE.per
            self._tokens = min(self._tokens + gained, RATE.burst)
        self._tokens, self._tokens_at = self._tokens + tokens, now
        assert self._tokens > -1e-6, "the rate limit was passed"

    def is_abandoned(self, run, now):
        """A worker's jobs also wait for those of them that have crashed before."""
        beside = [other for other in self.live if other.worker == run.worker]
        repeaters = [r for r in beside if any(row.crashes for row in r.held.values())]
        claimed_at = max(each.at for each in [run, *repeaters])
        return max(claimed_at + LEASE, self.leases.get(run.worker, 0)) <= now

    def crash_of(self, run, row):
        """A second crash in a row is charged only to a job that its worker held alone."""
        held = sum(len(other.held) for other in self.live if other.worker == run.worker)
        return "excused crash" if held > 1 and 0 < (row.crashes or 0) < 10 else "crash"

    def claimed(self, request, runs, before, now):
        assert len(runs) <= request.slots
        assert not runs or request.queue not in self.paused_queues
        for rows in runs:
            assert len(rows) <= (BATCH if is_batch(rows[0].kind) else 1)
            assert len({(row.kind, line_of(row)) for row in rows}) == 1
            self._check_group(rows, before)
            for row in rows:
                self._check_claim(request, row, before, now)
            self.runs.append(Run(request.worker, now, rows, {row.id: row for row in rows}))
            for name, key in promises.slots_needed(rows[0]) if not is_late(rows[0]) else ():
                assert self.in_use()[name, key] <= self.allowed[name], f"{name} was passed"

    def _check_claim(self, request, row, before, now):
        was = before.jobs[row.id]
        assert row.kind in request.definitions and row.queue == request.queue
        assert was.state in ("available", "pending") and not was.paused and was.due <= now, was
        assert (row.attempt, row.args) == (was.attempt + 1, was.args)
        assert (row.id, row.token) not in self._issued, f"a token was used twice: {row}"
        children = [job for job in before.jobs.values() if job.parent_id == row.id]
        assert row.id in self.surprised or not unfinished(children), f"it started too soon: {was}"
        self._issued.add((row.id, row.token))
        self.begun.add(row.id)
        if RATE in LIMITS[row.kind] and not (was.paid or is_late(row)):
            self.add_tokens(-(1 if row.cost is None else row.cost), now)

    def _check_group(self, rows, before):
        if (line := line_of(rows[0])) is None:
            return
        # Once an outcome of a batch is stored its handler has ended, though a lock delays the rest.
        running = [run for run in self.live if len(run.held) == len(run.claimed)]
        assert all(line_of(run.claimed[0]) != line for run in running), f"two at once in {line}"
        ours = {row.id for row in rows}
        if ours <= self.begun:
            return
        for job in unfinished(before.jobs.values()):
            if line_of(job) == line and job.id not in ours:
                assert job.id not in self.begun, f"{ours} ran between the attempts of {job}"
                assert job.id not in self.in_order or job.id > max(ours), f"{ours} overtook {job}"

    def follow(self, before, after, now):
        """Note what a step did, and check that exactly the jobs that are held are running."""
        for job in after.jobs.values():
            if job.id not in before.jobs and not job.paused and job.due <= now:
                self.in_order.add(job.id)
            if job.paused or job.due > now or job.state in FINAL or job.id in after.edges:
                self.in_order.discard(job.id)
            if job.state in FINAL:
                self.begun.discard(job.id)
        held = {(id, row.token, run.worker) for run in self.runs for id, row in run.held.items()}
        running = [job for job in after.jobs.values() if job.state == "running"]
        assert held == {(job.id, job.token, job.worker) for job in running}


def check_outcome(outcome, was, job, has_successor):
    """`was` is the job as it ran, and `job` as it is after `outcome`: None if it is gone."""
    outcome = outcome if isinstance(outcome, str) else "gather"
    spent = outcome in ("fail", "fail at once", "crash")
    ends = {"succeed": "completed", "discard": "discarded", "cancel": "cancelled"}.get(outcome)
    if is_late(was) and outcome == "succeed":
        return  # no worker reports that, since it does not call the handler
    if was.cancel_requested or is_late(was):
        ends = "cancelled"
    elif spent and was.attempt >= was.max_attempts:
        ends = "discarded"
    elif has_successor and not ends:
        ends = "cancelled"
    if job is None:
        assert (ends, was.kind) == ("completed", "brief"), f"{outcome} lost {was}"
    elif ends:
        assert job.state == ends, f"{outcome} turned {was} into {job}"
    elif not job.cancel_requested and job.state != "cancelled":
        assert job.state not in (*FINAL, "running"), f"{outcome} turned {was} into {job}"
        continues = outcome.startswith("continue")
        assert (job.attempt, job.generation or 0) == (
            0 if continues else was.attempt - (not spent),
            (was.generation or 0) + continues,
        ), f"{outcome} turned {was} into {job}"
    else:
        assert job.parent_id, f"only its parent's end may cancel {job}"
