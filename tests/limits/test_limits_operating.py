"""What an operator can do to limits."""

from contextlib import closing
from datetime import timedelta

import pytest

from queue_runtime import ConcurrencyLimit, InvalidInput, NotFound, RateLimit
from tests.support.waiting import eventually, soon


def task_of(runtime, *limits):
    @runtime.task(limits=limits)
    async def work(key: str = ""): ...

    return work


async def completed(t):
    await t.drain()
    return await t.runtime.jobs.count(states=["completed"])


async def test_limits_are_listed_for_a_runtime_that_has_no_tasks(db, t):
    task_of(t.runtime, RateLimit("api", 5, per=60, burst=2), ConcurrencyLimit("exports", 3))
    await t.drain()

    listed = await db.runtime().limits.list()
    assert [(i.name, i.type, i.limit, i.rate, i.per, i.burst, i.overridden) for i in listed] == [
        ("api", "rate", None, 5, 60, 2, False),
        ("exports", "concurrency", 3, None, None, None, False),
    ]


async def test_keys_show_waiting_jobs_and_tokens_with_the_longest_line_first(t):
    work = task_of(t.runtime, RateLimit("api", 2, per=60, by="key"))
    await t.runtime.enqueue_many(work.call(key) for key in "abbbbb")

    async def keys(**options):
        found = await t.runtime.limits.keys("api", **options)
        return [(key.key, key.waiting, key.tokens, key.wake_at) for key in found]

    assert await keys() == [("b", 5, 2, None), ("a", 1, 2, None)]
    await t.drain()
    assert await keys() == [("b", 3, 0, t.now + timedelta(seconds=30)), ("a", 0, 1, None)]
    assert len(await keys(limit=1)) == 1


@pytest.mark.parametrize("limit", [ConcurrencyLimit("it", 5), RateLimit("it", 5)], ids=type)
async def test_an_override_of_zero_halts_a_limit_until_it_is_undone(t, limit):
    work = task_of(t.runtime, limit)
    await work.enqueue()
    assert await completed(t) == 1

    assert (await t.runtime.limits.override("it", 0)).overridden
    await work.enqueue()
    await t.advance(3600)
    assert await completed(t) == 1

    assert not (await t.runtime.limits.override("it")).overridden
    await t.advance(1)
    assert await completed(t) == 2


async def test_a_halt_stops_jobs_that_were_already_woken(t):
    work = task_of(t.runtime, ConcurrencyLimit("it", 5))
    handle = await work.enqueue()
    await t.drain(["elsewhere"])
    assert (await handle.job()).state == "available"
    await t.runtime.limits.override("it", 0)
    assert await completed(t) == 0
    assert "halted" in str(await t.runtime.jobs.explain(handle.id))


async def test_raising_a_limit_wakes_jobs_in_a_running_worker(db, runtime):
    work = task_of(runtime, ConcurrencyLimit("it", 0, by="key"))
    async with runtime.worker(repair=False) as worker:
        handles = await runtime.enqueue_many(work.call(key) for key in "aab")
        await soon(worker.wait(until_idle=True))
        await db.runtime().limits.override("it", 1)
        for handle in handles:
            await soon(handle.result())


async def test_an_override_in_a_transaction_wakes_keys_that_appeared_meanwhile(postgres):
    runtime = postgres.runtime()
    work = task_of(runtime, ConcurrencyLimit("it", 0, by="key"))
    async with runtime.worker(repair=False) as worker:
        with postgres.connect() as tx:
            await runtime.limits.override("it", 1, tx=tx)
            handle = await work.enqueue("new")
            await soon(worker.wait(until_idle=True))
        await soon(handle.result())


async def test_an_override_vanishes_with_its_transaction(db, t):
    task_of(t.runtime, ConcurrencyLimit("it", 5))
    with closing(db.connect()) as tx:
        assert (await t.runtime.limits.override("it", 0, tx=tx)).limit == 0
        tx.rollback()
    assert [info.limit for info in await t.runtime.limits.list()] == [5]


async def test_an_override_survives_a_deploy_unless_the_limit_changes_its_type(db):
    async def deploy(limit):
        async with db.runtime() as runtime:
            task_of(runtime, limit)
            await runtime.work(until_idle=True)
            return (await runtime.limits.list())[0]

    await deploy(ConcurrencyLimit("it", 5))
    await db.runtime().limits.override("it", 1)
    info = await deploy(ConcurrencyLimit("it", 9))
    assert (info.limit, info.overridden, info.declared) == (1, True, "9 at a time")
    info = await deploy(RateLimit("it", 4))
    assert (info.rate, info.overridden) == (4, False)


async def test_a_deploy_that_raises_a_limit_wakes_its_jobs(db):
    old, new = db.runtime(), db.runtime()
    handle = await task_of(old, ConcurrencyLimit("it", 0)).enqueue()
    await old.work(until_idle=True)
    task_of(new, ConcurrencyLimit("it", 1))
    await new.work(until_idle=True)
    assert (await handle.job()).state == "completed"


async def test_the_burst_follows_an_overridden_rate_unless_it_is_given(t):
    task_of(t.runtime, RateLimit("api", 10, per=60, burst=20))

    async def override(*args, **values):
        info = await t.runtime.limits.override("api", *args, **values)
        return info.rate, info.per, info.burst

    assert await override(5) == await override(rate=5) == (5, 60, 10)
    assert await override(rate=0.1) == (0.1, 60, 1)
    assert await override(rate=5, burst=3, per=1) == (5, 1, 3)
    assert await override(per=timedelta(hours=1)) == (10, 3600, 20)
    assert await override(360, per=3600) == (360, 3600, 20)
    assert await override(600, per=3600) == (600, 3600, 20)
    assert await override(1200, per=3600) == (1200, 3600, 40)
    assert await override(10, per=1) == (10, 1, 20)


async def test_a_cost_that_only_an_override_rules_out_waits_for_it_to_end(t):
    work = task_of(t.runtime, RateLimit("api", 10))
    await t.runtime.limits.override("api", 2)
    await work.using(cost=5).enqueue()
    assert await completed(t) == 0
    await t.runtime.limits.override("api")
    await t.advance(1)
    assert await completed(t) == 1


async def test_tokens_are_added_to_one_key_or_to_all_even_past_the_burst(t):
    work = task_of(t.runtime, RateLimit("api", 1, per=3600, by="key"))
    await t.runtime.enqueue_many(work.call(key) for key in "ab" * 10)
    await t.runtime.limits.add_tokens(
        "api", 1, all_keys=True
    )  # before any worker has seen these keys
    assert await completed(t) == 4
    await t.runtime.limits.add_tokens("api", 3, "a")
    assert await completed(t) == 7
    await t.runtime.limits.add_tokens("api", 2, all_keys=True)
    assert await completed(t) == 11


async def test_equal_top_ups_in_one_transaction_add_up(db, t):
    work = task_of(t.runtime, RateLimit("credits", 0))
    await t.runtime.enqueue_many(work.call() for _ in range(5))
    with closing(db.connect()) as tx:
        for _ in range(3):
            await t.runtime.limits.add_tokens("credits", 1, tx=tx)
        tx.commit()
    assert await completed(t) == 3


async def test_reset_fills_one_bucket_or_all_of_them(t):
    work = task_of(t.runtime, RateLimit("api", 2, per=3600, by="key"))
    await t.runtime.enqueue_many(work.call(key) for key in "ab" * 10)
    assert await completed(t) == 4
    await t.runtime.limits.reset("api", "b")
    assert await completed(t) == 6
    await t.runtime.limits.reset("api")
    assert await completed(t) == 10


async def test_idle_keys_and_groups_are_forgotten_but_spent_buckets_are_not(db, t):
    slots, quick = ConcurrencyLimit("slots", 1, by="key"), RateLimit("quick", 9, by="key")
    work = task_of(t.runtime, slots, quick, RateLimit("slow", 9, per=86400))
    await t.runtime.enqueue_many(work.using(group=key).call(key) for key in "abc")
    assert await completed(t) == 3
    assert len(await t.runtime.limits.keys("slots")) == 3

    await t.advance(60)
    async with t.runtime.worker(poll_interval=0.01):
        gates = "queue_runtime_gates"
        await eventually(lambda: db.sql(f"SELECT count(*) FROM {gates}") == [(1,)])
    (spent,) = await t.runtime.limits.keys("slow")
    assert spent.tokens == pytest.approx(6, abs=0.1)


async def test_bad_requests_name_their_cause(t):
    task_of(t.runtime, ConcurrencyLimit("slots", 1), RateLimit("api", 1))
    limits = t.runtime.limits
    for request in (limits.keys("x"), limits.override("x", 1), limits.add_tokens("x", 1)):
        with pytest.raises(NotFound, match="no limit named 'x'"):
            await request
    for request, cause in [
        (limits.override("slots", rate=1), "give only its limit"),
        (limits.override("slots", -1), "concurrency limit"),
        (limits.override("api", float("inf")), "rate"),
        (limits.override("api", 1, rate=2), "not both"),
        (limits.add_tokens("api", -1), "tokens"),
        (limits.add_tokens("slots", 1), "has no tokens"),
        (limits.reset("slots"), "has no tokens"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await request
    assert not any(info.overridden for info in await limits.list())


async def test_a_key_of_none_does_not_stand_for_every_key(t):
    task_of(t.runtime, RateLimit("api", 1, by="key"), RateLimit("single", 1))
    limits = t.runtime.limits
    for change in (
        limits.override("api", 0, key=None),
        limits.hold("api", 60, None),
        limits.resume("api", None),
        limits.reset("api", None),
    ):
        with pytest.raises(InvalidInput, match="leave key out"):
            await change
    await limits.override("single", 0, key=None)
    assert [(one.overridden, one.held_until) for one in await limits.list()] == [
        (False, None),
        (True, None),
    ]
