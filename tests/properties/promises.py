"""What must hold of any stored state, and of any step from one to the next.

These are written from the manual's point of view, and share no rule with the code under test.
"""

import json
from collections import defaultdict

from queue_runtime import ConcurrencyLimit
from tests.properties.workload import LIMITS

FINAL = ("completed", "cancelled", "discarded")
DEAD = ("cancelled", "discarded")
DELAYED = ("scheduled", "retryable")


def line_of(job):
    return (job.queue, job.group_key) if job.group_key else None


def slots_needed(job):
    """The concurrency limits of a job, each as its name and key."""
    key = json.loads(job.args)["key"]
    limits = [limit for limit in LIMITS[job.kind] if isinstance(limit, ConcurrencyLimit)]
    return {(limit.name, key if limit.by else "") for limit in limits}


def below(jobs, id):
    children = [job for job in jobs.values() if job.parent_id == id]
    return children + [job for child in children for job in below(jobs, child.id)]


def above(jobs, job):
    return [parent := jobs[job.parent_id], *above(jobs, parent)] if job.parent_id else []


def unfinished(jobs):
    return [job for job in jobs if job.state not in FINAL]


def rows_are_consistent(state, now):
    for job in state.jobs.values():
        assert (job.state in FINAL) == (job.finalized_at is not None), job
        assert (job.state == "running") == (job.worker is not None), job
        assert job.state == "pending" or job.waits is None, job
        assert job.parent_id is None or job.parent_id in state.jobs, f"no parent: {job}"
        if job.cancel_requested:
            assert job.state in ("running", "cancelled"), f"a cancel was lost: {job}"
        if job.state == "available":
            assert job.due <= now and not job.paused, f"offered too soon: {job}"
    assert {id for id, _ in state.steps} <= state.jobs.keys(), "steps outlived their job"


def a_unique_key_has_one_holder(state):
    """A debounced job may also have one successor while it runs."""
    duplicates = defaultdict(list)
    for job in unfinished(state.jobs.values()):
        lets_go = '"states"' in (job.unique_rule or "") and "retryable" not in job.unique_rule
        if job.unique_key and not (lets_go and job.state == "retryable"):
            duplicates[job.kind, job.unique_key].append(
                job.waits if job.waits == "twin" else job.state
            )
    for key, states in duplicates.items():
        assert states != ["twin"], f"a successor has nothing to follow: {key}"
        assert len(states) == 1 or sorted(states) == ["running", "twin"], (key, states)


def slots_are_counted_exactly(state, in_use):
    assert state.slots == {f"{name}\n{key}": count for (name, key), count in in_use.items()}


def every_wait_has_a_cause(state, in_use, allowed):
    """A pending job is held up by something real, or a wake-up is on its way to it."""
    jobs = unfinished(state.jobs.values())
    due = {(subject, target) for subject, target, _ in state.wake_ups}
    being_undone = [job for job in state.jobs.values() if _is_being_undone(job, state, due)]
    for job in (job for job in jobs if job.state == "pending" and not job.paused):
        if job.waits == "children":
            busy = any(other.parent_id == job.id for other in jobs)
            assert busy or ("parent", str(job.id)) in due, f"no child is left: {job}"
        elif job.waits == "group":
            ahead = any(
                line_of(other) == line_of(job) and other.standing is not None
                for other in (*jobs, *being_undone)
                if other.waits != "group"
            )
            looked_at = any(target.endswith(job.queue + job.group_key) for _, target in due)
            assert ahead or looked_at, f"nobody has the group's turn: {job}"
        elif job.waits == "limit":
            _limit_is_the_cause(job, jobs, due, in_use, allowed)
        elif job.waits == "signal":
            assert job.id not in signalled(state) or ("signal", str(job.id)) in due, f"deaf: {job}"
        elif job.waits == "sleep":
            assert job.wait_until is not None, f"it sleeps for ever: {job}"
        elif job.waits == "undo":
            is_held = job.awaits_undo in {flow.id for flow in being_undone}
            assert is_held or ("undo", str(job.awaits_undo)) in due, f"nothing is undone: {job}"
        elif job.waits == "fair":
            assert ("fair", job.queue) in due, f"nobody will give it a turn: {job}"
        else:
            assert job.waits in ("twin", "dependencies"), f"it waits for nothing: {job}"


def _is_being_undone(job, state, due):
    """A dead flow keeps its key and group while a job below it may yet store an undo."""
    if job.awaits_undo != job.id:
        return False
    family = [job, *below(state.jobs, job.id)]
    wake_ups = {(subject, str(one.id)) for one in family for subject in ("undo", "parent")}
    return bool(unfinished(family) or wake_ups & due)


def signalled(state):
    return {id for id, _ in state.awaited & state.unread}


def only_a_signal_or_its_time_ends_a_wait(before, after, now, may_restart):
    """A debounced job that is replaced starts afresh, so its wait does not end but is forgotten."""
    for old in (job for job in before.jobs.values() if job.waits in ("signal", "sleep")):
        new = None if old.id in may_restart else after.jobs.get(old.id)
        if new and new.state not in FINAL and new.waits not in (old.waits, "children"):
            is_due = old.wait_until is not None and old.wait_until <= now
            assert is_due or old.id in signalled(after), f"nothing woke {old}"
    moved = {(signal.job, signal.name) for signal in before.sent.values() if signal.flow}
    gone = {id for id, _ in before.unread - after.unread - moved}
    same = {id for id in gone & after.jobs.keys() if after.jobs[id].args == before.jobs[id].args}
    assert same <= revived_for_a_signal(before, after), "a signal is lost"


def key_of(job):
    return job.kind, job.unique_key


def revived_for_a_signal(before, after):
    """A job with a cooldown is its own successor."""
    flows = {signal.flow for state in (before, after) for signal in state.sent.values()}
    return {
        job.id
        for job in after.jobs.values()
        if key_of(job) in flows and job.attempted_at is None and not job.is_final
        if job.id in before.jobs and "cooldown" in before.jobs[job.id].unique_rule
    }


def a_signal_by_key_finds_a_job(before, after):
    """One that can start a job is with an unfinished one, or a wake-up is on its way."""
    due = {tuple(json.loads(target)) for subject, target, _ in after.wake_ups if subject == "key"}
    for signal in (s for s in after.sent.values() if s.flow and s.job and s.flow not in due):
        job = after.jobs.get(signal.job)
        assert job and not job.is_final and job.awaited, f"{signal} is stranded with {job}"
    for number, was in before.sent.items():
        now = after.sent.get(number)
        if was.flow and not (now and (now.flow or not was.job)):
            job = after.jobs.get(was.job)
            is_blocked = any(
                j.is_final and (j.kind, j.held_key) == was.flow for j in after.jobs.values()
            )
            old = before.jobs.get(was.job)
            has_new_arguments = job and (job.unique_key is None or job.args != old.args)
            is_spent = was.job and (not was.can_start or is_blocked or has_new_arguments)
            assert is_spent, f"{was} was given up"


def _limit_is_the_cause(job, jobs, due, in_use, allowed):
    """A rate limit is never a cause by itself: time would pass with no timer set."""
    name, key = job.gate.split("\n")
    is_full = name in allowed and in_use[name, key] >= allowed[name]
    awake = {(j.gate, j.queue, j.kind) for j in jobs if j.state == "available"}
    looked_at = due & {("limit", job.gate), ("limit", name)}
    assert is_full or looked_at or (job.gate, job.queue, job.kind) in awake, f"never woken: {job}"


def only_these_changed(before, after, may_vanish, may_restart):
    for id, old in before.jobs.items():
        if (new := after.jobs.get(id)) is None:
            assert id in may_vanish, f"a job was lost: {old}"
            continue
        assert new.token >= old.token, f"a token went back: {old} to {new}"
        if old.state in FINAL and id not in may_restart:
            ending = ("state", "result", "finalized_at", "attempt", "errors")
            assert all(getattr(old, n) == getattr(new, n) for n in ending), f"{old} became {new}"


def the_dead_leave_no_orphans(before, after):
    if any(subject == "orphans" for subject, _, _ in after.wake_ups):
        return
    for old in unfinished(before.jobs.values()):
        new = after.jobs.get(old.id)
        if new and new.state in DEAD and not old.cancel_requested:
            for job in unfinished(below(after.jobs, new.id)):
                assert job.cancel_requested, f"it outlives job {new.id}: {job}"
