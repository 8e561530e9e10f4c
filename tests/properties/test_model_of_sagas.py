"""Random histories of flows that have undos and deadlines. The databases must agree on each."""

import json
import sys

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from queue_runtime import Call, Unique
from queue_runtime.model import outcomes, undo
from queue_runtime.model.outcomes import PendingOutcome
from queue_runtime.model.row import Standing, Wait
from queue_runtime.model.workflows.records import Record
from queue_runtime.operations.jobs import claim, complete, wake_ups
from queue_runtime.operations.maintenance import timers
from queue_runtime.operations.workflows import steps
from queue_runtime.values import SECOND
from tests.properties.ledger import LEASE
from tests.properties.lockstep import Lockstep
from tests.properties.promises import DEAD, FINAL, above, below, line_of, unfinished
from tests.properties.system import OUTCOMES

picks = st.integers(0, 5)
ties = st.sampled_from(
    [{}, {"unique": Unique(key="x")}, {"group": "g"}, {"unique": Unique(key="x"), "group": "h"}]
)
_WAITS = outcomes.Suspended((Record("wait", "wait", "waiting", signal="go"),), {}, Wait.SIGNAL)


def _pick(items, index):
    return items[-1 - index % len(items)]


def _step_of(job):
    """The flow and the number of the step that an undo job is for."""
    return tuple(map(int, json.loads(job.args)["key"].split()))


class Sagas(RuleBasedStateMachine):
    def __init__(self, db):
        super().__init__()
        db.reset()
        self.db, self.jobs, self.held = db, {}, []
        self.sequence = 0
        self.undoable = set()
        """The steps whose undos are stored."""
        self.owed = set()
        """Those whose undos must have become jobs."""
        self.skipping = set()

    @initialize(tie=ties)
    def start(self, tie):
        self.enqueue(tie, None, False)
        self.work()
        self.step(0, 2)

    @precondition(lambda self: len(self.jobs) < 20)
    @rule(tie=ties, deadline=st.sampled_from([None, 5]), in_transaction=st.booleans())
    def enqueue(self, tie, deadline, in_transaction):
        async def enqueue(runtime, tx):
            call = Call("plain", {"key": "flow"}, max_attempts=2, deadline=deadline, **tie)
            return (await runtime.enqueue(call, tx)).id

        self.db.call(enqueue, in_transaction)

    @rule()
    def work(self):
        self.db.write(timers.promote)
        self.db.write(wake_ups.consume)
        self.follow()
        request = claim.Request(
            "first", LEASE, "default", {"plain": self.db.definitions["plain"]}, 9
        )
        for (row,) in self.db.write(claim.claim, request, []).runs:
            self.held.append(row)
            self._check_start(row)

    def _check_start(self, row):
        undos = [job for job in unfinished(self.jobs.values()) if job.undo_of and job.id != row.id]
        if row.undo_of:
            flow = self.jobs[row.undo_of]
            ahead = [job for job in undos if job.undo_of == flow.id]
            assert all(job.id > row.id and job.state == "pending" for job in ahead), ahead
            together = [job for job in ahead if job.created_at == row.created_at]
            assert flow.restarts or all(_step_of(job) < _step_of(row) for job in together)
            rivals = [job for job in self.jobs.values() if line_of(job) == line_of(flow)]
            begun = [job for job in rivals if job.standing == Standing.STARTED]
            assert all(job.awaits_undo == flow.id for job in begun if job.group_key), (row, begun)
            family = {job.id for job in below(self.jobs, flow.id)}
            early = [job for job in undos if job.undo_of in family]
            assert flow.state not in DEAD or row.token > 1 or not early, f"{row} overtook {early}"
            return
        for job in undos:
            for flow in [self.jobs[job.undo_of], *above(self.jobs, self.jobs[job.undo_of])]:
                if flow.state in DEAD or flow.id == job.undo_of:
                    same_key = row.unique_key and row.unique_key == flow.unique_key
                    same_group = row.group_key and row.group_key == flow.group_key
                    goes_first = same_group and row.place < flow.place and not job.token
                    assert not (same_key or row.id == flow.id), (row, job)
                    assert goes_first or not same_group, (row, job)

    @precondition(lambda self: [row for row in self.held if not row.undo_of])
    @rule(flow=picks, count=st.integers(1, 2))
    def step(self, flow, count):
        row = _pick([row for row in self.held if not row.undo_of], flow)
        for _ in range(count):
            self.sequence += 1
            job = undo.job_for(
                Call("plain", {"key": f"{row.id} {self.sequence}"}), [row], self.db.builder
            )
            record = Record(
                f"s{self.sequence}",
                result="0",
                sequence=self.sequence,
                undo=undo.encode(job).decode(),
            )
            writes = [steps.StepWrite(row.id, row.token, [record])]
            assert self.db.write(steps.store_together, writes) == [True]
            self.undoable.add((row.id, self.sequence))

    @precondition(lambda self: self.held)
    @rule(job=picks, end=st.sampled_from(["wait", "gather", "succeed", "fail at once", "discard"]))
    def end(self, job, end):
        self.held.remove(row := _pick(self.held, job))
        outcome = OUTCOMES.get(end, OUTCOMES["succeed"] if row.undo_of else _WAITS)
        if end == "gather" and not row.undo_of:
            name, child = (
                f"round {row.token}",
                self.db.builder.build(Call("plain", {"key": "child"})),
            )
            outcome = outcomes.Suspended((Record(name, "gather", "waiting"),), {name: (child,)})
        self.db.write(complete.store_outcomes, [PendingOutcome(row, outcome, None)])

    @rule(job=picks, undoes=st.sampled_from([True, True, False]), in_transaction=st.booleans())
    def cancel(self, job, undoes, in_transaction):
        job = _pick(list(self.jobs.values()), job)
        self.db.call(lambda r, tx: r.jobs.cancel(job.id, undo=undoes, tx=tx), in_transaction)
        if not (undoes or job.is_final):
            self.skipping |= {j.id for j in unfinished([job, *below(self.jobs, job.id)])}

    @rule(job=picks, restart=st.booleans())
    def retry(self, job, restart):
        job = _pick([j for j in self.jobs.values() if not (j.undo_of or j.parent_id)], job)
        if job.is_parent:
            return
        answer = self.db.call(lambda r, _: r.jobs.retry(job.id, restart=restart))
        own = {step for step in self.undoable if step[0] == job.id}
        if not hasattr(answer, "error"):
            assert restart or not (job.is_final and own & self.owed), "it builds on what was undone"
            self.skipping -= {job.id} if job.is_final else set()
            if restart:
                self.owed |= set() if job.is_final else own
                self.undoable -= own

    @rule(job=picks, undoes=st.booleans(), restart=st.booleans(), tie=ties)
    def bring_back(self, job, undoes, restart, tie):
        """Behind a newer job, so that the flow is no longer the head of its group."""
        self.cancel(job, undoes, False)
        self.follow()
        self.enqueue(tie, None, False)
        self.follow()
        self.retry(job + 1, restart)

    @rule(seconds=st.sampled_from([1, 7]))
    def let_time_pass(self, seconds):
        self.db.now += seconds * SECOND
        self.work()
        for job in unfinished(self.jobs.values()):
            assert job.state == "running" or (job.deadline or sys.maxsize) > self.db.now, job

    @invariant()
    def follow(self):
        """Undo jobs commit with their flow's end, once each, and never for one that completes."""
        self.jobs = self.db.snapshot().jobs
        dead = {job.id for job in self.jobs.values() if job.state in DEAD} - self.skipping
        self.owed |= {step for step in self.undoable if step[0] in dead}
        assert sorted(_step_of(j) for j in self.jobs.values() if j.undo_of) == sorted(self.owed)

    def teardown(self):
        if sys.exception() is not None:
            return
        for _ in range(200):
            self.follow()
            if not (
                left := [j for j in self.jobs.values() if j.state not in FINAL or j.awaits_undo]
            ):
                assert not [
                    job for job in self.jobs.values() if job.held_key or job.standing is not None
                ]
                return
            for job in (job for job in left if job.waits == "signal"):
                self.db.call(lambda r, tx, id=job.id: r.jobs.cancel(id, tx=tx), False)
            self.work()
            while self.held:
                self.end(0, "succeed")
        raise AssertionError(f"stuck for ever: {left}")


def test_any_history_of_sagas_keeps_the_promises_and_both_databases_agree(sqlite, postgres):
    with Lockstep(sqlite, postgres) as lockstep:
        options = settings(max_examples=settings().max_examples // 10, stateful_step_count=30)
        run_state_machine_as_test(lambda: Sagas(lockstep), settings=options)
