"""What must hold of dependencies, deadlines and `on_discard`, from one step to the next."""

import json
from collections import Counter

from tests.properties.promises import DEAD, FINAL, below, unfinished
from tests.properties.workload import HOOK, HOOKED


def linked(orders, ids, above=()):
    """Calls for the orders, and what each one runs after: ids, and calls that come before it."""
    calls, after = [], []
    for order in orders:
        named = [*ids, *calls]
        picked = [named[-1 - pick % len(named)] for pick in order.after if named]
        after.append([] if order.is_debounced else picked)
        calls.append(order.call(above).using(after=after[-1]))
    return calls, after


def edges_are_as_given(calls, after, receipts, state):
    ids = {id(call): job for call, (job, _) in zip(calls, receipts, strict=True)}
    for given, (job, outcome) in zip(after, receipts, strict=True):
        if outcome == "inserted":
            assert state.edges.get(job, []) == [ids.get(id(each), each) for each in given]


def casualties(state, id):
    """All that a retry of this job may bring back."""
    found, fresh = set(), {id}
    while fresh:
        found |= fresh
        fresh = {job.id for each in fresh for job in below(state.jobs, each)}
        fresh |= {job for job, after in state.edges.items() if found.intersection(after)}
        fresh -= found
    return found


def waiting_on(state, id):
    """The job, and all that cannot end before it does."""
    found, fresh = set(), {id}
    while fresh:
        found |= fresh
        fresh = {state.jobs[each].parent_id for each in fresh} - {None}
        left = {job.id for job in unfinished(state.jobs.values())}
        fresh |= {job for job in left if found.intersection(state.edges.get(job, ()))}
        fresh -= found
    return found


def nothing_stays_cancelled_for(id, state):
    for job in state.jobs.values():
        if job.state == "cancelled" and f"depends on job {id}," in (job.error or ""):
            assert job.unique_key or job.waits_for != id, f"left out: {job}"


def check(before, after, now, deleting):
    assert after.edges.keys() <= after.jobs.keys(), "edges outlived their job"
    for id, dependencies in after.edges.items():
        _check_dependant(after.jobs[id], dependencies, before, after)
        if after.jobs[id].state not in FINAL and not deleting:
            for gone in before.jobs.keys() & set(dependencies) - after.jobs.keys():
                raise AssertionError(f"job {gone} went before job {id} had read it")
    _only_late_jobs_expire(before, after, now)
    _each_discard_has_one_hook(before, after)


def _check_dependant(job, dependencies, before, after):
    states = [after.jobs[id].state if id in after.jobs else "cancelled" for id in dependencies]
    old = before.jobs.get(job.id)
    all_final = all(state in FINAL for state in states)
    let_down = any(state in DEAD for state in states) and '"run"' not in job.policy
    if job.waits == "dependencies":
        woken = any(subject in ("dependencies", "watchers") for subject, *_ in after.wake_ups)
        assert woken or not all_final, f"no dependency is left: {job}"
    elif job.state not in FINAL:
        if old is None or old.state in FINAL or old.waits == "dependencies":
            assert all_final and (job.attempted_at or not let_down), f"it went on too soon: {job}"
    elif job.waits_for and not (old and old.state in FINAL):
        assert job.state == "cancelled" and all_final and let_down, f"it had no cause: {job}"


def _only_late_jobs_expire(before, after, now):
    for old in unfinished(before.jobs.values()):
        new = after.jobs.get(old.id)
        if new and new.error != old.error and (new.error or "").startswith("expired"):
            assert old.start_by <= now and new.attempt == 0, f"{old} expired"


def _each_discard_has_one_hook(before, after):
    discarded = [
        job.id
        for job in after.jobs.values()
        if job.state == "discarded" and job.kind == HOOKED
        if job.id not in before.jobs or before.jobs[job.id].state != "discarded"
    ]
    hooks = [job for job in after.jobs.values() if job.kind == HOOK and job.id not in before.jobs]
    assert Counter(json.loads(job.args)["key"]["id"] for job in hooks) == Counter(discarded)
