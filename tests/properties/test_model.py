"""Random histories of a queue. After every step the promises hold and the databases agree."""

import sys

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from queue_runtime.values import SECOND, moment
from tests.properties import workload
from tests.properties.lockstep import Lockstep
from tests.properties.system import OUTCOMES, System

MAX_JOBS = 25

workers = st.sampled_from(("first", "second"))
durations = st.sampled_from(workload.DURATIONS)
outcomes = st.sampled_from(("succeed", *OUTCOMES))
signals = st.sampled_from(("go", "go", "stop"))
picks = st.integers(0, 11)
rarely = st.sampled_from((False, False, True))


def _pick(items, index):
    """Counted from the newest, so that a history keeps its meaning as it is shrunk."""
    return list(items)[-1 - index % len(items)]


class History(RuleBasedStateMachine):
    def __init__(self, lockstep):
        super().__init__()
        self.system = System(lockstep)

    def teardown(self):
        if sys.exception() is None:
            self.before_waiting_for_locks()
            self.system.finish()

    def before_waiting_for_locks(self):
        """Producers and operators may wait for the application's locks. Workers may not."""

    @initialize(palette=workload.palettes, data=st.data())
    def start(self, palette, data):
        self.palette, self.orders, self.members = palette, palette.orders(), palette.members(1)
        self.system.enqueue(data.draw(st.lists(self.orders, min_size=3, max_size=4)), "alone")
        self.work("first", 2)

    @precondition(lambda self: len(self.system.jobs) < MAX_JOBS)
    @rule(data=st.data(), how=st.sampled_from(("alone", "in a transaction", "by a stranger")))
    def enqueue(self, data, how):
        self.before_waiting_for_locks()
        self.system.enqueue(data.draw(st.lists(self.orders, min_size=1, max_size=4)), how)

    @rule(worker=workers, queue=picks, kind=st.none() | picks, slots=st.integers(1, 4))
    def claim(self, worker, queue, kind, slots):
        kinds = self.palette.kinds if kind is None else [_pick(self.palette.kinds, kind)]
        self.system.claim(worker, _pick(self.palette.queues, queue), kinds, slots)

    @rule(worker=workers, slots=st.integers(1, 4))
    def work(self, worker, slots):
        self.system.work(worker, slots)
        self.system.mark_first_places()

    @precondition(lambda self: self.system.ledger.live)
    @rule(runs=st.dictionaries(picks, outcomes, min_size=1, max_size=3), in_transaction=rarely)
    def complete(self, runs, in_transaction):
        chosen = {_pick(self.system.ledger.live, pick): end for pick, end in runs.items()}
        reports = [(run, row, end) for run, end in chosen.items() for row in run.held.values()]
        self.system.complete(reports, reconcile=not in_transaction)

    @precondition(lambda self: self.system.ledger.live)
    @rule(run=picks, ends=st.tuples(*[outcomes] * workload.BATCH), worker=workers)
    def settle_each_and_work(self, run, ends, worker):
        run = _pick(self.system.ledger.live, run)
        self.system.complete([(run, *pair) for pair in zip(run.held.values(), ends, strict=False)])
        self.work(worker, 2)
        self._report_late([run])

    @precondition(lambda self: self.system.ledger.live)
    @rule(run=picks, worker=workers, slots=st.integers(1, 4), expect_room=st.booleans())
    def succeed_and_claim(self, run, worker, slots, expect_room):
        run = _pick(self.system.ledger.live, run)
        self.system.succeed_and_claim(run, worker, slots, expect_room)

    @precondition(lambda self: self.system.ledger.live)
    @rule(alive=workers)
    def freeze(self, alive):
        """The other worker sleeps through its lease, and reports after its jobs have moved on."""
        runs = self.system.ledger.live
        self.let_time_pass(30, alive)
        self.system.rescue()
        self.work(alive, 4)
        self._report_late(runs)

    def _report_late(self, runs, outcome="succeed"):
        self.system.complete(
            [(run, row, outcome) for run in runs if not run.held for row in run.claimed]
        )

    @precondition(lambda self: len(self.system.ledger.live) < len(self.system.ledger.runs))
    @rule(run=picks, outcome=outcomes)
    def settle_stale(self, run, outcome):
        run = _pick([run for run in self.system.ledger.runs if not run.held], run)
        self._report_late([run], outcome)

    @precondition(lambda self: self.system.ledger.live and len(self.system.jobs) < MAX_JOBS)
    @rule(run=picks, data=st.data())
    def gather(self, run, data):
        if self.palette.graphs:  # a child's dependency is pinned, which waits for a lock on it
            self.before_waiting_for_locks()
        run = _pick(self.system.ledger.live, run)
        if not workload.is_batch(run.claimed[0].kind):
            self.system.gather(run, data.draw(st.lists(self.members, max_size=2)))

    @precondition(lambda self: self.system.ledger.live)
    @rule(run=picks, signal=st.none() | signals, seconds=st.none() | durations)
    def wait(self, run, signal, seconds):
        run = _pick(self.system.ledger.live, run)
        if not workload.is_batch(run.claimed[0].kind):
            self.system.wait(run, signal, seconds if signal else seconds or 1)

    @precondition(lambda self: self.system.jobs)
    @rule(job=picks, name=signals, in_transaction=rarely)
    def signal(self, job, name, in_transaction):
        self.before_waiting_for_locks()
        waiting = sorted(id for id, _ in self.system.state.awaited)
        self.system.signal(_pick([*self.system.jobs, *waiting * 3], job), name, in_transaction)

    @precondition(lambda self: len(self.system.jobs) < MAX_JOBS)
    @rule(data=st.data(), name=signals, starts=st.booleans())
    def signal_by_key(self, data, name, starts):
        self.before_waiting_for_locks()
        order = data.draw(self.orders)
        if not workload.is_batch(order.kind):
            unique = order._replace(unique=order.unique or 0, children=())
            self.system.signal_by_key(unique, name, starts)

    @precondition(lambda self: self.system.jobs)
    @rule(
        verb=st.sampled_from(("retry", "cancel", "delete", "pause", "resume", "retry", "clone")),
        job=picks,
        in_transaction=rarely,
    )
    def operate(self, verb, job, in_transaction):
        self.before_waiting_for_locks()
        self.system.operate(verb, _pick(self.system.jobs, job), in_transaction)

    @precondition(lambda self: self.system.jobs)
    @rule(job=picks, change=st.sampled_from(("sooner", "later", "priority", "arguments")))
    def edit(self, job, change):
        self.before_waiting_for_locks()
        id, now = _pick(self.system.jobs, job), self.system.db.now
        if change == "arguments" and self.system.jobs[id].kind != workload.HOOK:
            self.system.operate("retry", id, args={"key": workload.KEYS[1]}, keep_steps=True)
        elif change == "priority":
            self.system.operate("update", id, priority=-2)
        else:
            run_at = now + (7 * SECOND if change == "later" else -SECOND)
            self.system.operate("update", id, run_at=moment(run_at))

    @rule(
        what=st.sampled_from(("queue", "one", "two", "rate")),
        value=st.sampled_from((None, 0, 1, 3)),
        in_transaction=rarely,
    )
    def adjust(self, what, value, in_transaction):
        self.before_waiting_for_locks()
        if what == "queue":
            self.system.pause_queue(self.palette.queues[0], value == 0)
        elif what == "rate":
            self.system.add_tokens(value or 0.5)
        else:
            self.system.override(what, value, in_transaction)

    @rule(seconds=durations, renewing=st.none() | workers)
    def let_time_pass(self, seconds, renewing):
        self.system.db.now += seconds * SECOND
        if renewing:
            self.system.renew(renewing)

    @rule(seconds=st.just(0) | durations, chore=st.sampled_from(("rescue", "promote", "prune")))
    def lead(self, seconds, chore):
        self.system.db.now += seconds * SECOND
        getattr(self.system, chore)()

    @precondition(lambda self: self.system.state.wake_ups)
    @rule()
    def consume_nudges(self):
        self.system.consume()


class HistoryWithLocks(History):
    """On Postgres the application's open transaction may hold some jobs while the queue goes on."""

    @precondition(lambda self: self.system.jobs)
    @rule(jobs=st.lists(picks, min_size=1, max_size=3))
    def lock(self, jobs):
        (side,) = self.system.db.sides
        ids = [_pick(self.system.jobs, job) for job in jobs]
        side.connection.execute(
            "SELECT 1 FROM queue_runtime_jobs WHERE id = ANY(%s) FOR UPDATE", [ids]
        )
        self.system.locked.update(ids)

    def before_waiting_for_locks(self):
        self.system.db.sides[0].connection.rollback()
        self.system.locked.clear()


def _explore(history, *dbs):
    examples = settings().max_examples // 5
    with Lockstep(*dbs) as lockstep:
        run_state_machine_as_test(
            lambda: history(lockstep),
            settings=settings(max_examples=examples, stateful_step_count=40),
        )


def test_any_history_keeps_the_promises_and_both_databases_agree(sqlite, postgres):
    _explore(History, sqlite, postgres)


def test_locks_that_the_application_holds_neither_block_a_worker_nor_lose_a_wake(postgres):
    _explore(HistoryWithLocks, postgres)


def test_a_paused_job_does_not_hide_the_wake_of_one_that_is_enqueued_with_it(db):
    limited = workload.Order("single", "x", "a", None, None, {})
    with Lockstep(db) as lockstep:
        system = System(lockstep)
        system.enqueue([limited, limited._replace(options={"paused": True})], "alone")
        system.work("first", 1)
        assert [job.state for job in system.jobs.values()] == ["running", "pending"]


def test_a_start_that_is_refused_leaves_both_databases_alike(sqlite, postgres):
    plain = workload.Order("plain", "x", "a", None, None, {})
    with Lockstep(sqlite, postgres) as lockstep:
        system = System(lockstep)
        system.enqueue([plain._replace(unique=4)], "alone")
        system.work("first", 1)
        (run,) = system.ledger.live
        system.complete([(run, run.claimed[0], "discard")])
        system.signal_by_key(plain._replace(unique=0), "go", starts=True)
        system.enqueue([plain], "alone")
        assert [job.state for job in system.jobs.values()] == ["discarded", "available"]
