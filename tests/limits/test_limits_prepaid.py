"""Added tokens are somebody's money: only spending them, or `drop_added`, makes them fewer."""

import asyncio

import pytest

from queue_runtime import ConcurrencyLimit, InvalidInput, RateLimit, Retry, Snooze
from queue_runtime.operations.maintenance import prune
from queue_runtime.storage.operation import query
from tests.limits.test_limits_operating import completed, task_of

PREPAID = RateLimit("credits", 0, by="key")
WITH_TRIAL = RateLimit("credits", 0, burst=5, by="key")
TOPPED_UP = RateLimit("credits", 5, per=3600, by="key")

CHANGES = {
    "halt": lambda limits: limits.override("credits", 0),
    "halt the key": lambda limits: limits.override("credits", 0, key="ada"),
    "lower the burst": lambda limits: limits.override("credits", burst=1),
    "raise the rate": lambda limits: limits.override("credits", 1000, key="ada"),
    "refill": lambda limits: limits.reset("credits", all_keys=True),
    "hold": lambda limits: limits.hold("credits", 60),
}


async def added(t):
    return {key.key: key.added for key in await t.runtime.limits.keys("credits")}


async def forget_idle_keys(t):
    await t.advance(86400)
    await t.runtime._connections.write(prune.tidy)


@pytest.mark.parametrize(
    ("limit", "balance"),
    [(PREPAID, 100), (WITH_TRIAL, 105), (TOPPED_UP, 100)],
    ids=["prepaid", "with a trial", "topped up"],
)
async def test_no_change_to_a_limit_destroys_added_tokens(t, limit, balance):
    task_of(t.runtime, limit)
    limits = t.runtime.limits
    await limits.add_tokens("credits", 100, "ada")
    for name, change in CHANGES.items():
        await change(limits)
        await forget_idle_keys(t)
        assert await added(t) == {"ada": balance}, name
        await limits.override("credits")
        await limits.override("credits", key="ada")
        assert await added(t) == {"ada": balance}, name


async def test_a_halt_stops_paid_jobs_and_a_restore_lets_them_spend_the_balance(t):
    work, limits = task_of(t.runtime, PREPAID), t.runtime.limits
    await limits.add_tokens("credits", 3, "ada")
    await limits.override("credits", 0)
    first, *_ = await t.runtime.enqueue_many(work.call("ada") for _ in range(5))
    assert await completed(t) == 0
    assert "halted, and keeps 3 tokens" in str(await t.runtime.jobs.explain(first.id))

    await limits.add_tokens("credits", 1, "ada")  # which an operator does to let one job through
    assert await completed(t) == 1
    await limits.override("credits")
    assert await completed(t) == 4


async def test_a_lower_burst_cuts_only_what_the_rate_has_earned(t):
    work, limits = task_of(t.runtime, TOPPED_UP), t.runtime.limits
    await limits.add_tokens("credits", 10, "ada")
    await work.enqueue("ada")
    assert await completed(t) == 1
    await limits.override("credits", burst=2)
    assert [(key.tokens, key.added) for key in await limits.keys("credits")] == [(12, 10)]


async def test_a_balance_survives_deploys_that_change_the_limit(db, t):
    task_of(t.runtime, PREPAID)
    await t.runtime.limits.add_tokens("credits", 100, "ada")
    for limit in (TOPPED_UP, ConcurrencyLimit("credits", 1, by="key"), PREPAID):
        async with db.runtime() as deployed:
            await task_of(deployed, limit).using(cost=0).enqueue("ada")
            await deployed.work(until_idle=True)
        await forget_idle_keys(t)
    assert await added(t) == {"ada": 100}


async def test_a_balance_from_the_first_release_counts_as_added(t):
    task_of(t.runtime, PREPAID)
    await t.runtime.limits.add_tokens("credits", 100, "ada")
    await t.runtime._connections.write(lambda: query("UPDATE {gates} SET earned = NULL"))
    await t.runtime.limits.override("credits", 0)
    assert await added(t) == {"ada": 100}


async def test_added_tokens_are_dropped_when_that_is_asked_for_by_name(t):
    task_of(t.runtime, TOPPED_UP)
    for key in ("ada", "bob"):
        await t.runtime.limits.add_tokens("credits", 100, key)
    await t.runtime.limits.reset("credits", "ada", drop_added=True)
    found = await t.runtime.limits.keys("credits")
    assert [(key.key, key.tokens) for key in found] == [("ada", 5), ("bob", 105)]


async def funded(t, limit, handler, tokens=100):
    task = t.runtime.task(limits=[limit], context=True)(handler)
    await t.runtime.limits.add_tokens("credits", tokens, "ada")
    return task


@pytest.mark.parametrize("limit", [PREPAID, RateLimit("credits", 1, 1e9, burst=40, by="key")])
async def test_a_job_pays_once_however_often_it_starts(t, limit):
    setbacks = [Snooze(5), Retry(5)]

    async def render(ctx, key: str):
        await ctx.sleep("rest", 5)
        await ctx.wait("go")
        if setbacks:
            raise setbacks.pop()

    task = await funded(t, limit, render)
    if limit.rate:  # what the rate has given is spent first
        await (await task.using(cost=40).enqueue("ada")).signal("go", None)
    job = await task.using(cost=40).enqueue("ada")
    await t.drain()
    assert (await added(t))["ada"] == pytest.approx(60)
    if limit.rate:
        await t.runtime.jobs.cancel(job.id - 1)
    await job.signal("go", None)
    for _ in range(3):
        await t.advance(5)
        await t.drain()
    assert (await job.job()).state == "completed"
    assert (await added(t))["ada"] == pytest.approx(60)


async def test_a_deploy_costs_nothing_but_running_a_completed_job_again_does(t):
    started = asyncio.Event()

    async def render(ctx, key: str):
        if not started.is_set():
            started.set()
            await asyncio.Event().wait()

    job = await (await funded(t, PREPAID, render)).using(cost=40).enqueue("ada")
    async with t.runtime.worker(grace=0):
        await started.wait()
    assert (await completed(t), await added(t)) == (1, {"ada": 60})
    await t.runtime.jobs.retry(job.id)
    assert (await completed(t), await added(t)) == (1, {"ada": 20})


@pytest.mark.parametrize("fair_key", [None, "ada"])
@pytest.mark.parametrize("shut", [None, "hold", "halt"])
async def test_a_job_that_has_paid_heeds_a_hold_or_halt_but_not_an_empty_balance(t, shut, fair_key):
    async def render(ctx, key: str):
        await ctx.sleep("rest", 5)

    task, limits = await funded(t, PREPAID, render, 40), t.runtime.limits
    await task.using(cost=40, fair_key=fair_key).enqueue("ada")
    await t.drain()
    unpaid = await task.using(cost=40, fair_key=fair_key).enqueue("ada")
    await t.drain()
    await t.advance(5)
    if shut:
        await (limits.hold("credits", 60) if shut == "hold" else limits.override("credits", 0))
        assert await completed(t) == 0
        await (t.advance(60) if shut == "hold" else limits.override("credits"))
    assert await completed(t) == 1
    assert (await unpaid.job()).attempted_at is None


async def test_a_job_that_is_claimed_after_its_deadline_pays_nothing(t):
    work = task_of(t.runtime, PREPAID)
    await t.runtime.limits.add_tokens("credits", 100, "ada")
    job = await work.using(cost=40, expires=5).enqueue("ada")
    await t.advance(10)
    async with t.runtime.worker(leader=False):  # so that only the claim can find it expired
        async for seen in job.watch():
            state = seen.state
    assert (state, await added(t)) == ("cancelled", {"ada": 100})


async def test_no_call_changes_every_balance_unless_it_says_so(db, t):
    task_of(t.runtime, WITH_TRIAL)
    await t.drain()
    limits = db.runtime().limits
    assert [limit.by for limit in await limits.list()] == ["key"]
    for balances in ({}, {"ada": 6}):
        for call in (
            limits.add_tokens("credits", 50),
            limits.reset("credits"),
            limits.reset("credits", drop_added=True),
            limits.add_tokens("credits", 50, "ada", all_keys=True),
        ):
            with pytest.raises(InvalidInput, match="all_keys"):
                await call
        assert await added(t) == balances
        await t.runtime.limits.add_tokens("credits", 1, "ada")
