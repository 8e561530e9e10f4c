"""Data that was stored under any released schema opens, and its jobs end as they should."""

from datetime import timedelta

import pytest

from queue_runtime import State
from queue_runtime.testing import harness
from tests.support.waiting import eventually
from tests.upgrades import workflows
from tests.upgrades.application import JOBS, LABELS, THEN, World, tasks
from tests.upgrades.schemas import load


@pytest.fixture(params=["001", "002"])
async def upgraded(db, request):
    load(db, request.param)
    await db.runtime().database.migrate()
    runtime = db.runtime()
    runtime.include(tasks())
    async with harness(runtime, db.url, now=THEN) as t:
        yield t


async def by_name(runtime):
    return {
        job.metadata["name"]: job for job in await runtime.jobs.list(limit=1000) if job.metadata
    }


async def test_jobs_and_settings_read_as_they_were_stored(upgraded):
    runtime = upgraded.runtime
    jobs = await by_name(runtime)
    assert {name: job.state for name, job in jobs.items()} == {n: j.was for n, j in JOBS.items()}
    assert {job.state for job in jobs.values()} == set(State)
    (labelled,) = await runtime.jobs.list(tags_all=LABELS["tags"], metadata=LABELS["metadata"])
    assert (labelled.headers, labelled.created_at) == (LABELS["headers"], THEN)
    assert "it's broken;\nfor now" in jobs["retryable"].errors[0].message
    assert jobs["between steps"].progress == (1, 2)
    assert jobs["asked to stop"].cancel_requested
    assert (await runtime.queues.get("default")).metadata == {"team": "a"}
    assert [(limit.name, limit.limit) for limit in await runtime.limits.list()] == [
        ("exports", 1),
        ("mail", None),
    ]


async def test_stored_unique_keys_still_keep_duplicates_out(upgraded):
    jobs = await by_name(upgraded.runtime)
    for name, reason in {"in its period": "period", "cooling down": "cooldown"}.items():
        handle = await upgraded.runtime.enqueue(JOBS[name].call)
        assert (handle.id, handle.reason) == (jobs[name].id, reason)


async def test_every_stored_job_runs_to_its_end(upgraded):
    await check_runs_to_its_end(upgraded)


async def check_runs_to_its_end(upgraded):
    runtime, world = upgraded.runtime, World(upgraded=True)
    await runtime.jobs.resume((await by_name(runtime))["paused"].id)
    await runtime.queues.resume("held")
    await upgraded.advance(3600)

    async def drained():
        ticks = await runtime.jobs.list(kinds=["add"], states=["completed"])
        counts = await runtime.jobs.counts(final=False)
        left = sum(count for by_state in counts.values() for count in by_state.values())
        return not left and {42, 100} <= {job.result for job in ticks}

    queues = ["default", "later", "held"]
    async with runtime.worker(queues, deps=world, poll_interval=0.05, repair=False):
        await eventually(drained)
    ended = {name: (job.state, job.result) for name, job in (await by_name(runtime)).items()}
    assert ended == {name: (job.ends, job.result) for name, job in JOBS.items()}
    assert sorted(world.ran) == ["a", "b", "first", "new", "second", "stepwise"]
    assert world.ran.index("first") < world.ran.index("second")


@pytest.mark.parametrize("fixture", ["002-flows", "002-held"])
async def test_every_stored_flow_goes_on_from_where_it_was(db, fixture):
    load(db, fixture)
    await check_flows_run_to_their_end(db)


async def check_flows_run_to_their_end(db):
    runtime, world = db.runtime(), World(upgraded=True)
    runtime.include(workflows.tasks)
    await runtime.database.migrate()
    async with harness(runtime, db.url, now=THEN, deps=world) as t:
        await t.drain(["default"], repair=False)
        assert world.ran == []
        await runtime.jobs.signal_many("price", "9.50", kinds=["flow"])
        await t.advance(3600)
        await t.drain(repair=False)
        jobs = await by_name(runtime)
        others = {job.result for job in await runtime.jobs.list(limit=1000) if not job.metadata}
    ended = {name: (job.state, job.result) for name, job in jobs.items()}
    assert ended == {name: ending for name, (_, ending) in workflows.calls().items()}
    assert sorted(world.ran) == workflows.STEPS_LEFT
    assert {"tick", "mourned doomed"} <= others


async def test_steps_are_listed_in_one_spelling(db):
    load(db, "002-flows")
    async with db.runtime() as runtime:
        steps = await runtime.jobs.steps((await by_name(runtime))["caught_and_gathering"].id)
    listed = [(step.name, step.kind, step.state) for step in steps]
    assert listed == [("charge", "step", "caught"), ("parts", "gather", "waiting")]


async def test_held_jobs_get_their_real_times_back(db):
    load(db, "002-held")
    assert len(db.sql("SELECT 1 FROM queue_runtime_jobs WHERE run_at > 9e16")) > 20
    async with db.runtime() as runtime:
        jobs = await by_name(runtime)
        (schedule,) = await runtime.schedules.list()
    assert jobs["delayed"].run_at == THEN + timedelta(seconds=600)
    assert schedule.next_run_at <= THEN + timedelta(seconds=3000)
    assert not db.sql("SELECT 1 FROM queue_runtime_jobs WHERE run_at > 9e16 AND turn IS NULL")
