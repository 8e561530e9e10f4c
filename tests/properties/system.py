"""Single steps of producers, workers and the leader, each checked as it is taken."""

import math
from collections import Counter
from functools import partial

import pytest
from hypothesis import currently_in_test_context, note

from queue_runtime import InvalidInput, JobStateError
from queue_runtime.driver import Access
from queue_runtime.model import outcomes, transitions
from queue_runtime.model.new_jobs import JobBuilder
from queue_runtime.model.outcomes import PendingOutcome
from queue_runtime.model.row import Failure, Wait
from queue_runtime.model.workflows.records import Record
from queue_runtime.operations import gates, groups
from queue_runtime.operations.jobs import claim, complete, enqueue, wake_ups
from queue_runtime.operations.maintenance import prune, repair, timers
from queue_runtime.operations.workers import crashes
from queue_runtime.operations.workers import registry as workers
from queue_runtime.operations.workflows import dependencies, signals
from queue_runtime.storage.effects import Effects
from queue_runtime.storage.operation import query
from queue_runtime.storage.rows import Width
from queue_runtime.values import SECOND
from tests.properties import graphs, promises, workload
from tests.properties.ledger import LEASE, Ledger, check_outcome
from tests.properties.lockstep import snapshot_midway
from tests.properties.promises import DELAYED, FINAL, above, below, line_of, unfinished

OUTCOMES = {
    "succeed": outcomes.Succeeded('"done"'),
    "fail": outcomes.Failed(Failure("failed"), 7 * SECOND),
    "fail at once": outcomes.Failed(Failure("failed")),
    "snooze": outcomes.Snoozed(SECOND),
    "discard": outcomes.Discarded(Failure("hopeless")),
    "cancel": outcomes.Cancelled(),
    "release": outcomes.Released(),
    "continue": outcomes.Continued({}),
    "continue later": outcomes.Continued({}, SECOND),
}

_STRANGER = JobBuilder({}, 1000)
"""A producer that has no tasks, and so knows none of their limits."""


class System:
    def __init__(self, lockstep):
        lockstep.reset()
        self.db = lockstep
        self.ledger = Ledger(lockstep.now)
        self.state = lockstep.snapshot()
        self.signals_by_key = 0
        self.locked = set()
        """Jobs that an open transaction of the application has locked."""

    @property
    def jobs(self):
        return self.state.jobs

    def check(self, may_vanish=(), may_restart=(), deleting=False, seen=None):
        """Follows every step. Gives the state from before it."""
        before, after, ledger = self.state, seen or self.db.snapshot(), self.ledger
        self.state = after
        may_restart = {*may_restart, *promises.revived_for_a_signal(before, after)}
        if currently_in_test_context():
            _narrate(before.jobs, after.jobs)
        ledger.follow(before, after, self.db.now)
        promises.only_these_changed(before, after, may_vanish, may_restart)
        promises.rows_are_consistent(after, self.db.now)
        promises.a_unique_key_has_one_holder(after)
        promises.the_dead_leave_no_orphans(before, after)
        promises.slots_are_counted_exactly(after, ledger.in_use())
        promises.every_wait_has_a_cause(after, ledger.in_use(), ledger.allowed)
        promises.only_a_signal_or_its_time_ends_a_wait(before, after, self.db.now, may_restart)
        promises.a_signal_by_key_finds_a_job(before, after)
        graphs.check(before, after, self.db.now, deleting)
        return before

    def enqueue(self, orders, how):
        calls, after = graphs.linked(orders, self.jobs)

        async def through_the_api(runtime, tx):
            return [(h.id, h.outcome) for h in await runtime.enqueue_many(calls, tx=tx)]

        if how == "by a stranger":
            found = self.db.write(enqueue.enqueue, _STRANGER.build_all(calls), reconcile=False)
            receipts = [(r, "inserted") if isinstance(r, int) else r[:2] for r in found]
        else:
            receipts = self.db.call(through_the_api, how == "in a transaction")
        reused = {id for id, outcome in receipts if outcome in ("replaced", "revived")}
        before = self.check(may_restart=reused)
        graphs.edges_are_as_given(calls, after, receipts, self.state)
        self.ledger.in_order -= reused
        for id in reused & before.jobs.keys():
            if line_of(before.jobs[id]) != line_of(self.jobs[id]):
                self.ledger.begun.discard(id)
        twice = Counter(id for id, _ in receipts)
        for order, (id, outcome) in zip(orders, receipts, strict=True):
            job = self.jobs[id]
            assert job.kind == order.kind and (outcome != "inserted" or id not in before.jobs)
            if order.unique is None:
                assert (outcome, twice[id], job.queue) == ("inserted", 1, order.queue)
            else:
                assert job.unique_key == f"key:{order.key}"
                assert outcome == "inserted" or id in before.jobs or twice[id] > 1 or id in reused

    def claim(self, worker, queue, kinds, slots):
        """As a worker does it: one statement if that will do, or else a transaction."""
        served = {kind: self.db.definitions[kind] for kind in kinds}
        guesses = {"width": Width(slots % 3), "expect_room": slots % 2 == 0}
        request = claim.Request(worker, LEASE, queue, served, slots, **guesses)
        special = [kind for kind in served if served[kind].needs_admission]
        runs = []
        if plain := {kind: served[kind] for kind in served if kind not in special}:
            simple = request._replace(definitions=plain)
            runs = self.db.write(claim.claim, simple, special, access=Access.ONE_WRITE).runs
        if special and not runs:
            runs = self.db.write(claim.claim_and_admit, request).runs
        self.ledger.claimed(request, runs, self.state, self.db.now)
        before = self.check()
        if not special and queue not in self.ledger.paused_queues:
            ready = sorted(
                (job.priority, job.run_at, job.id)
                for job in before.jobs.values()
                if (job.state, job.queue) == ("available", queue) and job.kind in kinds
                if (job.crashes or 0) < 2
            )
            first = [id for _, _, id in ready if id not in self.locked][:slots]
            assert [row.id for (row,) in runs] == first
        assert all((row.crashes or 0) < 2 for run in runs for row in run), "a suspect was claimed"

    def try_suspect(self, worker):
        queues = {job.queue for job in self.jobs.values()}
        if queues and (
            suspect := self.db.read(crashes.first_to_isolate, queues, self.db.definitions)
        ):
            served = self.db.definitions
            request = claim.Request(worker, LEASE, suspect.queue, served, 1, suspect=suspect.id)
            runs = self.db.write(claim.claim_and_admit, request).runs
            assert [row.id for run in runs for row in run] in ([], [suspect.id])
            self.ledger.claimed(request, runs, self.state, self.db.now)
            self.check()

    def complete(self, reports, reconcile=True):
        """`reports` has a run, a claimed row and an outcome's name or `Suspended`, for each job.

        A report on a job that its run no longer holds is stale.
        """
        pending = [
            PendingOutcome(row, OUTCOMES.get(o) if isinstance(o, str) else o, self._keep(row))
            for _, row, o in reports
        ]
        quick = [s for s in pending if complete.is_plain(s)]
        done = self.db.each(partial(_store_successes, quick, reconcile)) if quick else ()
        if done:  # a commit of its own, which may have cancelled the tree of one of the rest
            self._ended([(run, row, o) for run, row, o in reports if (row.id, row.token) in done])
        rest = [s for s in pending if (s.row.id, s.row.token) not in done]
        stored, busy = (
            self.db.write(complete.store_outcomes, rest, reconcile=reconcile)
            if rest
            else ({}, set())
        )
        assert self.locked or not busy
        accepted = [(run, row, o) for run, row, o in reports if row.id in run.held.keys() - busy]
        assert {row.id for _, row, _ in accepted} == stored.keys()
        before = self._ended(accepted)
        if not accepted:
            lines = {line_of(each.row) for each in quick if each.row.group_key}
            after = _but_for_heads_woken(before, self.state, lines)
            assert after == _but_for_heads_woken(before, before, lines), "a stale worker wrote"

    def succeed_and_claim(self, run, worker, slots, expect_room):
        """In one commit, so that the claim goes on from gates that the outcomes have changed."""
        rows = list(run.held.values())
        pending = [PendingOutcome(row, OUTCOMES["succeed"], self._keep(row)) for row in rows]
        request = claim.Request(worker, LEASE, rows[0].queue, self.db.definitions, slots)
        request = request._replace(expect_room=expect_room)
        stages = [
            [partial(_succeed, pending)],
            [snapshot_midway, partial(claim.claim_and_admit, request)],
        ]
        done, midway, claimed = self.db.each(
            lambda side: side.store.write_together(
                stages, Access.TRANSACTION, keep_freed=expect_room
            )
        )
        assert self.locked or len(done) == len(rows)
        self._ended([(run, row, "succeed") for row in rows if row.id in done], midway)
        assert expect_room or not claimed.gates_were_busy
        self.ledger.claimed(request, claimed.runs, self.state, self.db.now)
        self.check()

    def mark_first_places(self):
        """A worker does so only now and then."""
        if names := {groups.gate_of(groups.group_of(j)) for j in self.jobs.values() if j.group_key}:
            self.db.write(_mark_first_places, names)

    def _keep(self, row):
        return self.db.definitions[row.kind].keep

    def _ended(self, attempts, seen=None):
        for run, row, _ in attempts:
            del run.held[row.id]
        before = self.check(may_vanish={row.id for _, row, _ in attempts}, seen=seen)
        following = {(j.kind, j.unique_key) for j in before.jobs.values() if j.waits == "twin"}
        for _, row, outcome in attempts:
            was = before.jobs[row.id]
            followed = (was.kind, was.unique_key) in following
            if row.id not in promises.revived_for_a_signal(before, self.state):
                check_outcome(outcome, was, self.jobs.get(row.id), followed)
            if row.id in self.jobs and self.jobs[row.id].generation != was.generation:
                assert row.id not in dict(self.state.steps), "a history outlived its generation"
        return before

    def gather(self, run, orders):
        (row,) = run.claimed
        ancestors = (*reversed(above(self.jobs, self.jobs[row.id])), row)
        lines = tuple(filter(None, map(line_of, ancestors)))
        calls, after = graphs.linked(orders, self.jobs, lines)
        new_jobs = tuple(self.db.builder.build_all(calls, ancestors))
        named = {id for given in after for id in given if isinstance(id, int)}
        if named & graphs.waiting_on(self.state, row.id):
            with pytest.raises(InvalidInput, match="cycle"):
                self.db.read(dependencies.check_gather, row.id, named)
            return
        self.db.read(dependencies.check_gather, row.id, named)
        name = f"round {row.token}"
        how = outcomes.Suspended(
            (Record("wait", "wait", "abandoned"), Record(name, "gather")), {name: new_jobs}
        )
        self.complete([(run, row, how)])

    def wait(self, run, signal, seconds):
        """With no signal it is a sleep."""
        (row,), now = run.claimed, self.db.now
        due = seconds and now + seconds * SECOND
        kind, waits = ("wait", Wait.SIGNAL) if signal else ("sleep", Wait.SLEEP)
        record = Record("wait", kind, "waiting", signal=signal, started_at=now, due_at=due)
        self.complete([(run, row, outcomes.Suspended((record,), {}, waits, due))])

    def signal(self, id, name, in_transaction=False):
        """On Postgres a sender always leaves the wake-up to a worker."""
        while not in_transaction and any(due <= self.db.now for *_, due in self.state.wake_ups):
            self.consume()
        self.db.call(lambda runtime, tx: runtime.jobs.signal(id, name, tx=tx), in_transaction)
        if not in_transaction:
            self.db.write(_consume_signals)
        self.check()
        assert (id, name) in self.state.unread or self.jobs[id].is_final

    def signal_by_key(self, order, name, starts):
        """In a transaction, where both databases leave the wake-up to a worker."""
        number = self.signals_by_key = self.signals_by_key + 1
        start = {"start": order._replace(after=()).call()} if starts else {}

        async def send(runtime, tx):
            flow = runtime.by_key(order.kind, key=order.key)
            sent = await flow.signal(name, number, tx=tx, **start)
            return sent and sent.id

        answer = self.db.call(send, True)
        self.check()
        ours = [
            j for j in self.jobs.values() if promises.key_of(j) == (order.kind, f"key:{order.key}")
        ]
        if number in self.state.sent:
            assert self.state.sent[number].job == (answer or 0)
            assert answer in [job.id for job in unfinished(ours)] if ours else answer is None
        else:
            assert answer.error is JobStateError and ours and not unfinished(ours), answer

    def renew(self, worker):
        self.db.write(workers.renew, worker, workers.Profile("", 0, {}, [], True), (), LEASE)
        self.ledger.leases[worker] = self.db.now + LEASE

    def rescue(self):
        lapsed = [run for run in self.ledger.live if self.ledger.is_abandoned(run, self.db.now)]
        found = self.db.read(repair.abandoned, "leader")
        assert found.keys() == {id for run in lapsed for id in run.held}
        rescued = {row.id for row in self.db.write(_rescue_in_order, sorted(self.jobs))}
        assert rescued == found.keys() or (self.locked and rescued < found.keys())
        lost = [(run, run.held[id]) for run in lapsed for id in rescued & run.held.keys()]
        self._ended([(run, row, self.ledger.crash_of(run, row)) for run, row in lost])

    def promote(self):
        if keyless := self.db.write(_promote):
            self.db.write(timers.promote_keyless, keyless, patient=not self.locked)
        self.check()
        for job in self.jobs.values():
            assert job.state not in DELAYED or job.run_at > self.db.now or job.id in self.locked
            assert (job.wait_until or math.inf) > self.db.now or job.id in self.locked
            if job.start_by and job.state not in (*FINAL, "running"):
                assert job.start_by > self.db.now or job.id in self.locked

    def consume(self):
        self.db.write(wake_ups.consume)
        self.check()

    def prune(self):
        expired_by, ids = self.db.read(_expired)
        self.db.write(prune.prune, expired_by, ids)
        self.db.write(prune.tidy)
        old = self.db.now - workload.KEEP * SECOND
        done = [job for job in self.jobs.values() if job.state in FINAL and not job.parent_id]
        roots = [job for job in done if job.finalized_at <= old or job.kind == "brief"]
        trees = [[root, *below(self.jobs, root.id)] for root in roots]
        self.check(may_vanish={job.id for tree in trees if not unfinished(tree) for job in tree})

    def work(self, worker, slots):
        """The three steps that start a job, which chance alone would seldom put in a row."""
        if any(time <= self.db.now for time in self._timers()):
            self.promote()
        if any(due <= self.db.now for _, _, due in self.state.wake_ups):
            self.consume()
        for queue in sorted({job.queue for job in self.jobs.values() if job.state == "available"}):
            kinds = sorted({job.kind for job in self.jobs.values()})
            self.claim(worker, queue, kinds, slots)
        if any((job.crashes or 0) >= 2 for job in self.jobs.values()):
            self.try_suspect(worker)

    def finish(self):
        """Let everything run. Time jumps only to stored timers, and the repair sweep never runs."""
        for queue in list(self.ledger.paused_queues):
            self.pause_queue(queue, False)
        for name in [name for name, limit in self.ledger.allowed.items() if not limit]:
            self.override(name, None)
        while left := unfinished(self.jobs.values()):
            before = self.state
            for job in (job for job in left if job.paused):  # a kept signal can start another
                self.operate("resume", job.id)
            if live := self.ledger.live:
                self.complete([(run, row, "succeed") for run in live for row in run.held.values()])
            self.work("last", 10)
            if self.state == before and not self.end_a_deadlock():
                timers = [due for _, _, due in self.state.wake_ups]
                timers += self._timers()
                if not timers and (waiting := [job.id for job in left if job.waits == "signal"]):
                    self.signal(waiting[0], dict(self.state.awaited)[waiting[0]])
                    continue
                assert timers and min(timers) > self.db.now, f"stuck for ever: {left}"
                self.db.now = min(timers)
                assert self.db.now < max(job.due for job in left) + 86400 * SECOND, left

    def _timers(self):
        jobs = self.jobs.values()
        delays = [job.run_at for job in jobs if job.state in DELAYED]
        return delays + [job.wait_until for job in jobs if job.wait_until]

    def end_a_deadlock(self):
        """Groups nest in one order here, so only a dependency can close a circle."""
        if circle := self.db.read(_circle):
            assert any(self.jobs[id].waits == "dependencies" for id in circle)
            assert self.db.write(repair.resolve_deadlock, circle)
            self.check()
        return circle

    def operate(self, verb, id, in_transaction=False, **changes):
        """One of the calls of `runtime.jobs` that take an id."""
        family = {id} | {job.id for job in below(self.jobs, id)}
        answer = self.db.call(
            lambda runtime, tx: getattr(runtime.jobs, verb)(id, tx=tx, **changes), in_transaction
        )
        if verb in ("retry", "update"):
            self.ledger.in_order -= family
        restored = graphs.casualties(self.state, id) if verb == "retry" else set()
        before = self.check(family if verb == "delete" else (), restored, verb == "delete")
        for member in (self.jobs[each] for each in restored):
            if member.parent_id and self.jobs[member.parent_id].state == "running":
                self.ledger.surprised.add(member.parent_id)
        for flow in {id, *restored} if verb == "retry" else ():
            rounds = {
                child.round for child in unfinished(self.jobs.values()) if child.parent_id == flow
            }
            if rounds and None not in rounds:
                self.ledger.surprised.add(flow)
        job = self.jobs.get(id)
        if verb == "retry" and before.jobs[id].is_final and not job.is_final:
            graphs.nothing_stays_cancelled_for(id, self.state)
        elif verb == "cancel":
            assert job.state in FINAL or job.cancel_requested
        elif verb == "delete" and job:
            is_running = any(self.jobs[member].state == "running" for member in family)
            assert is_running or "steps to undo" in str(answer), answer
        elif verb in ("pause", "resume"):
            for member in unfinished(self.jobs[member] for member in family):
                assert bool(member.paused) == (verb == "pause")

    def pause_queue(self, queue, pause):
        self.db.call(lambda runtime, _: (runtime.queues.resume, runtime.queues.pause)[pause](queue))
        self.ledger.paused_queues -= {queue}
        self.ledger.paused_queues |= {queue} if pause else set()

    def override(self, name, limit, in_transaction=False):
        info = self.db.call(lambda r, tx: r.limits.override(name, limit, tx=tx), in_transaction)
        assert limit in (None, info.limit)
        self.ledger.allowed[name] = info.limit
        self.check()

    def add_tokens(self, tokens):
        self.db.call(lambda runtime, _: runtime.limits.add_tokens(workload.RATE.name, tokens))
        self.ledger.add_tokens(tokens, self.db.now)
        self.check()


async def _store_successes(quick, reconcile, side):
    access = complete.access_for_successes(quick)
    may_send = access is Access.TRANSACTION and complete.are_tied_by_groups_alone(quick)
    work = partial(complete.send_successes if may_send else complete.store_successes, quick, ())
    done = await side.store.write(work, access, reconcile=reconcile)
    return {claim for each in quick if (claim := (each.row.id, each.row.token)) in done}


def _mark_first_places(names):
    yield from gates.lock_groups(names)
    yield from groups.mark_first_places(names)


def _succeed(pending):
    quick = [each for each in pending if complete.is_plain(each)]
    done = {id for id, _ in (yield from complete.store_successes(quick, ()))}
    stored, _ = yield from complete.store_outcomes([p for p in pending if p.row.id not in done])
    return done | stored.keys()


def _narrate(before, after):
    """Hypothesis shows these lines among the steps of a failing history."""
    moved = (_shown(job) for id, job in after.items() if job != before.get(id))
    if told := [*moved, *(f"{id} gone" for id in before.keys() - after.keys())]:
        note(f"    # {', '.join(told)}")


def _shown(job):
    doing = f"awaits {job.waits}" if job.waits else job.state
    return f"{job.id} {doing}{' (paused)' * bool(job.paused)}"


# The order of these lists is the database's own, and means nothing.


def _rescue_in_order(ids):
    return sorted((yield from repair.rescue(ids)).lost, key=lambda row: row.id) if ids else []


def _consume_signals():
    sql = "DELETE FROM {nudges} WHERE subject = 'signal' AND due_at <= {now} RETURNING target"
    yield Effects(*(signals.wake_up(id) for (id,) in (yield from query(sql))))


def _circle():
    return sorted((yield from repair.find_deadlocks()))


def _promote():
    return sorted((yield from timers.promote())[1])


def _expired():
    expired_by, ids = yield from prune.expired()
    return expired_by, sorted(ids)


def _but_for_heads_woken(before, state, lines):
    """A grouped success has its group looked at, even if it is stale. That is always harmless."""
    jobs = dict(state.jobs)
    for line in lines:
        members = [j for j in before.jobs.values() if line_of(j) == line and j.standing is not None]
        head = min(members, key=lambda job: (job.standing, job.place, job.id), default=None)
        if head and head.waits == "group" and jobs[head.id] == transitions.offered(head):
            jobs[head.id] = head
    gates = {("group", groups.gate_of(line)) for line in lines}
    wake_ups = {wake_up for wake_up in state.wake_ups if wake_up[:2] not in gates}
    return state._replace(jobs=jobs, wake_ups=wake_ups)
