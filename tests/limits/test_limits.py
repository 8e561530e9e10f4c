"""Concurrency and rate limits, as tasks declare them."""

import asyncio
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    ConfigurationError,
    Constant,
    InvalidInput,
    RateLimit,
    Reason,
    Runtime,
)
from queue_runtime.testing import harness
from tests.support.processes import line_from
from tests.support.waiting import eventually, reaches, soon


@pytest.fixture
def ran():
    return []


@pytest.fixture
def limited(t, ran):
    """Makes a task with these limits, which notes each `n` that it is run with."""

    def make(*limits, name="work"):
        @t.runtime.task(name=name, limits=limits)
        async def work(n: int = 0, key: str = ""):
            ran.append(n)

        return work

    return make


async def enqueue_as_stranger(db, t, calls):
    """From a runtime that knows no task, on the same clock."""
    async with harness(db.runtime(), db.url, now=t.now) as other:
        return [handle.id for handle in await other.runtime.enqueue_many(calls)]


async def test_a_concurrency_limit_holds_per_key_across_tasks_and_queues(runtime):
    exports = ConcurrencyLimit("exports", 2, by="tenant")
    running, most, go = Counter(), Counter(), asyncio.Event()

    async def export(tenant: str):
        running[tenant] += 1
        most[tenant] = max(most[tenant], running[tenant])
        await go.wait()
        running[tenant] -= 1

    tasks = [runtime.task(export, name=n, queue=n, limits=[exports]) for n in ("csv", "pdf")]
    async with runtime.worker(repair=False) as worker:
        await runtime.enqueue_many(task.call(who) for task in tasks for who in "aaabbb")
        await eventually(lambda: running.total() >= 4)
        keys = await runtime.limits.keys("exports")
        assert [(k.key, k.in_use, k.waiting, k.tokens) for k in keys] == [
            ("a", 2, 4, None),
            ("b", 2, 4, None),
        ]
        go.set()
        await soon(worker.wait(until_idle=True))
    assert most == {"a": 2, "b": 2}
    assert await runtime.jobs.count(states=["completed"]) == 12


async def test_a_job_in_backoff_frees_its_slot(t, ran):
    @t.runtime.task(limits=[ConcurrencyLimit("one", 1)], backoff=Constant(60))
    async def work(n: int):
        ran.append(n)
        assert len(ran) > 1

    await t.runtime.enqueue_many(work.call(n) for n in (1, 2))
    await t.drain(raise_errors=False)
    assert ran == [1, 2]
    await t.advance(60)
    await t.drain()
    assert ran == [1, 2, 1]


async def test_a_rescued_job_frees_its_slot_exactly_once(runtime, processes):
    """The first worker freezes past its lease, and reports its outcome after the rescue."""
    go, started = asyncio.Event(), []

    @runtime.task(limits=[ConcurrencyLimit("one", 1)])
    async def work(n: int):
        started.append(n)
        await go.wait()

    await work.using(max_attempts=1).enqueue(0)
    frozen = await processes.script("""
        runtime = Runtime()

        @runtime.task(limits=[ConcurrencyLimit("one", 1)])
        async def work(n: int):
            say("started")
            sys.stdin.readline()
            done.set()

        async def main():
            async with runtime.worker(lease=1, leader=False):
                await done.wait()

        done = asyncio.Event()
        asyncio.run(main())
    """)
    await line_from(frozen)
    await work.enqueue(1)
    last = await work.enqueue(2)
    async with runtime.worker(repair=False, poll_interval=0.05):
        await eventually(lambda: started)
        await soon(frozen.communicate(b"thaw\n"))
        (key,) = await runtime.limits.keys("one")
        assert (key.in_use, key.waiting, started) == (1, 1, [1])
        go.set()
        await soon(last.result())


async def test_a_bucket_gives_its_burst_and_then_its_rate(t, limited, ran):
    work = limited(RateLimit("api", 2, per=10, burst=3))
    await t.runtime.enqueue_many(work.call(n) for n in range(12))

    for wait, total in [(0, 3), (4.9, 3), (0.1, 4), (10, 6), (3600, 9)]:
        await t.advance(wait)
        await t.drain()
        assert sorted(ran) == list(range(total))


async def test_throttling_uses_no_attempt_and_no_worker_slot(t, limited, ran):
    work, free = limited(RateLimit("api", 1, per=60)), limited(name="free")
    _, throttled = await t.runtime.enqueue_many(work.call(n) for n in (1, 2))
    await free.using(priority=9).enqueue(3)
    await t.drain(concurrency=1)

    job = await throttled.job()
    assert (ran, job.state, job.attempt, job.errors) == ([1, 3], "pending", 0, [])


async def test_a_job_spends_its_cost_and_cheaper_jobs_wait_behind_it(t, limited, ran):
    work = limited(RateLimit("api", 1, burst=10))
    await t.runtime.enqueue_many(work.using(cost=c).call(n) for n, c in enumerate([6, 7, 0.5]))

    for wait, expected in [(0, [0]), (2, [0]), (1, [0, 1]), (0.5, [0, 1, 2])]:
        await t.advance(wait)
        await t.drain()
        assert ran == expected


async def test_every_attempt_spends_tokens(t, ran):
    @t.runtime.task(limits=[RateLimit("api", 2, per=3600)], backoff=Constant(0))
    async def fails():
        raise RuntimeError

    handle = await fails.enqueue()
    await t.drain(raise_errors=False)
    job = await handle.job()
    assert (job.state, job.attempt) == ("pending", 2)


async def test_throttled_jobs_start_by_priority(t, limited, ran):
    work = limited(ConcurrencyLimit("one", 1))
    await t.runtime.enqueue_many(work.using(priority=p).call(p) for p in (3, 1, 2))
    await t.drain()
    assert ran == [1, 2, 3]


async def test_a_rate_of_zero_is_refilled_only_by_add_tokens(t, limited, ran):
    work = limited(RateLimit("credits", 0))
    *_, last = await t.runtime.enqueue_many(work.using(cost=5).call(n) for n in range(3))
    await t.drain()
    await t.advance(timedelta(days=30))
    await t.drain()
    assert ran == []

    await t.runtime.limits.add_tokens("credits", 12)
    await t.drain()
    assert sorted(ran) == [0, 1]
    why = await t.runtime.jobs.explain(last.id)
    assert (why.reason, why.until) == (Reason.LIMIT, None)
    assert "add_tokens" in str(why)


async def test_a_cost_that_can_never_fit_is_refused_at_enqueue(t, limited):
    work = limited(RateLimit("api", 5))
    with pytest.raises(InvalidInput, match=r"cost of 6 can never fit .*'api'.* burst is 5"):
        await work.using(cost=6).enqueue()
    assert await t.enqueued() == []


async def test_a_cost_that_can_never_fit_is_discarded_if_the_producer_could_not_know(
    db, t, limited, ran
):
    limited(RateLimit("api", 5))
    huge, _ = await enqueue_as_stranger(db, t, [Call("work", cost=6), Call("work", {"n": 1})])
    await t.drain()

    job = await t.runtime.jobs.get(huge)
    assert (job.state, ran) == ("discarded", [1])
    assert "can never fit" in job.errors[-1].message


async def test_limits_hold_for_a_producer_that_does_not_know_the_task(db, t, limited, ran):
    limited(RateLimit("api", 2, per=60, by="key"))
    calls = [Call("work", {"n": n, "key": "ab"[n % 2]}) for n in range(8)]
    await enqueue_as_stranger(db, t, calls)
    await t.drain()
    assert sorted(ran) == [0, 1, 2, 3]
    await t.advance(60)
    await t.drain()
    assert sorted(ran) == list(range(8))


async def test_a_job_whose_key_cannot_be_read_is_discarded_alone(db, t, limited, ran):
    limited(ConcurrencyLimit("one", 1, by="key"))
    bad, _ = await enqueue_as_stranger(db, t, [Call("work", {"key": []}), Call("work", {"n": 1})])
    await t.drain()
    assert ((await t.runtime.jobs.get(bad)).state, ran) == ("discarded", [1])


async def test_a_job_passes_all_of_its_limits_or_takes_nothing(t, limited, ran):
    shared = RateLimit("shared", 2, per=3600)
    both, other = limited(shared, ConcurrencyLimit("shut", 0)), limited(shared, name="other")
    refused = await t.runtime.enqueue_many(both.call(n) for n in (1, 2, 3))
    await t.runtime.enqueue_many(other.call(n) for n in (4, 5))
    await t.drain()
    assert sorted(ran) == [4, 5]
    assert (await t.runtime.jobs.explain(refused[0].id)).limit == "shut"

    await t.runtime.limits.override("shut", 1)
    await t.advance(3600)
    await t.drain()
    assert sorted(ran) == [1, 2, 4, 5]


@pytest.mark.parametrize("action", ["cancel", "delete", "pause"])
async def test_a_woken_job_that_is_removed_passes_its_turn_on(t, limited, ran, action):
    work = limited(ConcurrencyLimit("one", 1))
    first, _ = await t.runtime.enqueue_many(work.call(n) for n in (1, 2))
    await t.drain(["elsewhere"])
    assert (await first.job()).state == "available"
    await getattr(t.runtime.jobs, action)(first.id)
    await t.drain()
    assert ran == [2]


async def test_a_paused_or_unserved_queue_does_not_use_up_a_shared_limit(runtime):
    @runtime.task(limits=[ConcurrencyLimit("one", 1)])
    async def work(): ...

    await work.using(queue="paused").enqueue()
    await runtime.queues.pause("paused")
    await work.using(queue="unserved").enqueue()
    handles = await runtime.enqueue_many(work.call() for _ in range(3))
    async with runtime.worker(["default", "paused"], repair=False):
        for handle in handles:
            await soon(handle.result())


async def test_a_throttled_job_is_woken_by_the_real_clock(runtime):
    @runtime.task(limits=[RateLimit("api", 1, per=0.05)])
    async def work(): ...

    async with runtime.worker(repair=False, poll_interval=600):
        handles = await runtime.enqueue_many(work.call() for _ in range(4))
        starts = sorted([(await reaches(h, "completed")).attempted_at for h in handles])
    created = (await handles[0].job()).created_at
    assert starts[-1] - created >= timedelta(seconds=0.149)


async def test_one_throttled_tenant_is_never_in_the_way_of_others(t, limited, ran):
    work = limited(RateLimit("api", 3, per=3600, by="key"))
    await t.runtime.enqueue_many(work.call(0, "noisy") for _ in range(5000))
    await t.runtime.enqueue_many(work.call(1, f"quiet {n}") for n in range(20))
    await t.drain(["elsewhere"])
    assert await t.runtime.jobs.count(states=["available"]) == 23  # all that a claim looks at
    await t.drain()
    assert Counter(ran) == {0: 3, 1: 20}


async def test_explain_names_the_limit_and_when_it_clears(t, limited):
    work = limited(RateLimit("api", 1, per=60, by="key"))
    _, waiting = await t.runtime.enqueue_many(work.call(n, "acme") for n in (1, 2))
    await t.drain()

    why = await t.runtime.jobs.explain(waiting.id)
    assert (why.reason, why.limit) == (Reason.LIMIT, "api")
    assert why.until == t.now + timedelta(seconds=60)
    assert "'api'" in str(why) and "'acme'" in str(why)


@dataclass
class Order:
    tenant: int


async def test_a_key_may_be_a_field_or_a_default(t):
    by_field = RateLimit("field", 1, per=60, by="order.tenant")
    by_default = RateLimit("default", 9, per=60, by="region")

    @t.runtime.task(limits=[by_field, by_default])
    async def ship(order: Order, region: str = "eu"): ...

    await ship.enqueue(Order(7))
    await ship.enqueue(Order(8), region="eu")
    await t.drain()
    assert [key.key for key in await t.runtime.limits.keys("field")] == ["7", "8"]
    assert [(k.key, k.tokens) for k in await t.runtime.limits.keys("default")] == [("eu", 7)]


async def test_a_key_is_any_text_of_up_to_1000_bytes(t, limited, ran):
    work = limited(ConcurrencyLimit("one", 1, by="key"))
    await t.runtime.enqueue_many(work.call(0, key) for key in ["", "a\nb", "a\0b", "é" * 500] * 2)
    await t.drain()
    assert len(ran) == 8
    with pytest.raises(InvalidInput, match="1,000 bytes"):
        await work.enqueue(0, "é" * 501)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: ConcurrencyLimit("", 1), "name"),
        (lambda: ConcurrencyLimit("a\nb", 1), "name"),
        (lambda: ConcurrencyLimit("a", -1), "concurrency limit"),
        (lambda: ConcurrencyLimit("a", 1.5), "concurrency limit"),
        (lambda: RateLimit("a", float("nan")), "rate"),
        (lambda: RateLimit("a", 1, per=0), "per"),
        (lambda: RateLimit("a", 1, burst=0), "burst"),
        (lambda: RateLimit("a", 1, by=len), "by"),
    ],
)
def test_a_bad_limit_is_refused(make, cause):
    with pytest.raises(InvalidInput, match=cause):
        make()


def test_limits_that_do_not_suit_their_tasks_are_refused():
    runtime, one = Runtime(), ConcurrencyLimit("a", 1)

    async def work(tenant: str): ...

    runtime.task(work, limits=[one])
    for limits, cause in [
        ([ConcurrencyLimit("a", 2)], "declared as both"),
        ([ConcurrencyLimit("b", 1, by="tennant")], "names no argument"),
        ([one, one], "twice"),
    ]:
        with pytest.raises(ConfigurationError, match=cause):
            runtime.task(work, name="other", limits=limits)


@pytest.mark.parametrize("order", [1, -1])
async def test_cheap_jobs_wait_behind_a_dear_one_whichever_limit_is_first(t, limited, ran, order):
    work = limited(*[RateLimit("api", 1, burst=5), ConcurrencyLimit("slots", 10)][::order])
    await work.enqueue(0)
    await t.drain()
    dear = await work.using(cost=5).enqueue(1)
    await t.drain()
    cheap = await work.enqueue(2)
    await t.drain()
    why = await t.runtime.jobs.explain(cheap.id)
    assert (why.reason, why.limit, why.blocked_by) == (Reason.LIMIT, "api", dear.id)
    for n in (3, 4, 5):
        await t.advance(1)
        await work.enqueue(n)
        await t.drain()
    assert ran == [0, 1, 2, 3]
