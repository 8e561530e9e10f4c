"""Keys take turns, in proportion to their weight."""

from collections import Counter
from datetime import timedelta

import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    ConfigurationError,
    Context,
    InvalidInput,
    RateLimit,
    Snooze,
)
from tests.support.handlers import Blocker
from tests.support.waiting import eventually, reaches


class Tenants:
    """A task that lists its tenants in the order in which they start."""

    def __init__(self, runtime, **options):
        self.runtime, self.order, self._at = runtime, [], {}

        @runtime.task(fair_by="tenant", **options)
        async def work(tenant: str) -> None:
            self.order.append(tenant)
            if action := self._at.get(len(self.order)):
                await action()

        self.task = work

    async def add(self, tenant, count=1, **options):
        calls = [self.task.using(**options).call(tenant)] * count
        return await self.runtime.enqueue_many(calls)

    def arrives(self, after, tenant, count=1):
        """The job that starts in that place runs until the newcomer has been given its turns."""

        async def arrive():
            await given_a_turn((await self.add(tenant, count))[-1], self.runtime)

        self._at[after] = arrive


async def given_a_turn(handle, runtime):
    async def takes_turns():
        return "It takes turns" in str(await runtime.jobs.explain(handle.id))

    await eventually(takes_turns)


async def test_keys_take_turns_and_each_keeps_its_own_order(t):
    tenants = Tenants(t.runtime)
    jobs = await tenants.add("a", 5)
    await tenants.add("b", 2)
    await tenants.add("c", 3)
    await t.drain(concurrency=1)
    assert "".join(tenants.order) == "abcabcacaa"
    assert [(await job.job()).run_at for job in jobs] == [t.now] * 5


@pytest.mark.parametrize(
    "limits",
    [
        [],
        [ConcurrencyLimit("shared", 1)],
        [RateLimit("shared", 1000)],
        [ConcurrencyLimit("own", 5, by="tenant")],
        [ConcurrencyLimit("own", 5, by="tenant"), ConcurrencyLimit("shared", 1)],
    ],
    ids=["no limit", "shared slots", "a shared rate", "own slots", "own and shared slots"],
)
async def test_a_newcomer_neither_waits_out_a_backlog_nor_takes_over(t, limits):
    tenants = Tenants(t.runtime, limits=limits)
    await tenants.add("big", 60)
    tenants.arrives(20, "new", 20)
    await t.drain(concurrency=1)
    assert tenants.order.index("new") <= 22
    assert 8 <= tenants.order[20:40].count("new") <= 12


@pytest.mark.parametrize("first", [[], [ConcurrencyLimit("own", 50, by="tenant")]], ids=len)
async def test_a_rate_that_tenants_share_is_shared_out(t, first):
    tenants = Tenants(t.runtime, limits=[*first, RateLimit("provider", 10, per=60)])
    await tenants.add("big", 200)
    for _ in range(3):
        await t.drain()
        await t.advance(30)
    await t.advance(30)
    await tenants.add("small", 1)
    await tenants.add("other", 100)
    await t.runtime.limits.hold("provider", 1)  # so that all are in line when tokens are given out
    await t.drain()
    await t.advance(1)
    await t.drain()
    last_ten = Counter(tenants.order[-10:])
    assert len(tenants.order) == 30
    assert (last_ten["small"], sorted([last_ten["big"], last_ten["other"]])) == (1, [4, 5])


async def test_weights_set_the_shares(t):
    tenants = Tenants(t.runtime)
    for tenant, weight in {"gold": 3, "plain": 1, "free": 0.5}.items():
        await tenants.add(tenant, 70, weight=weight)
    await t.drain(concurrency=10)
    assert Counter(tenants.order[:90]) == pytest.approx(
        {"gold": 60, "plain": 20, "free": 10}, abs=1
    )


async def test_turns_hold_across_workers(db, t):
    tenants = Tenants(t.runtime)
    await t.runtime.queues.pause("default")
    await tenants.add("big", 2500)
    async with t.runtime.worker(concurrency=5) as one, t.runtime.worker(concurrency=5):
        await tenants.add("small", 10)
        await eventually(lambda: t.runtime.jobs.count(states=["available"], fair_key="small"))
        await t.runtime.queues.resume("default")
        await eventually(lambda: tenants.order.count("small") == 10)
        await t.runtime.queues.pause("default")
        assert one.health().running
    assert "small" not in tenants.order[200:]


async def test_more_keys_than_one_batch_all_get_their_turn(t):
    tenants = Tenants(t.runtime)
    await t.runtime.enqueue_many(tenants.task.call(f"{n}") for n in range(1100))
    await t.drain()
    assert len(set(tenants.order)) == len(tenants.order) == 1100


async def test_priority_comes_first_and_can_be_changed(t):
    tenants, blocker = Tenants(t.runtime), Blocker(t.runtime)
    async with t.runtime.worker(concurrency=1) as worker:
        await blocker.start()
        await tenants.add("a", 2)
        await tenants.add("urgent", 2, priority=-1)
        *_, last = await tenants.add("b", 3)
        await reaches(last, "available")
        await t.runtime.jobs.update(last.id, priority=-2)
        await reaches(last, "available", run_at=t.now)
        blocker.release()
        await worker.wait(until_idle=True)
    assert tenants.order == ["b", "urgent", "urgent", "a", "b", "a", "b"]


async def test_jobs_that_no_worker_serves_do_not_distort_the_turns(t):
    tenants = Tenants(t.runtime)
    await t.runtime.enqueue(Call("renamed", fair_key="ghost"))
    await t.drain()
    await tenants.add("big", 60)
    tenants.arrives(20, "new", 20)
    await t.drain(concurrency=1)
    assert 8 <= tenants.order[20:40].count("new") <= 12


async def test_a_job_without_a_key_does_not_wait_behind_the_turns(t):
    tenants = Tenants(t.runtime)
    await tenants.add("big", 20)
    tenants._at[5] = lambda: tenants.add("keyless", fair_key=None)
    await t.drain(concurrency=1)
    assert tenants.order.index("keyless") == 5


@pytest.mark.parametrize("limits", [[], [ConcurrencyLimit("shared", 1)]], ids=len)
async def test_an_endless_stream_without_keys_does_not_shut_the_turns_out(runtime, limits):
    tenants = Tenants(runtime, limits=limits)

    @runtime.task(limits=limits)
    async def stream() -> None:
        await stream.enqueue()

    await runtime.enqueue_many([stream.call()] * 5)
    await tenants.add("a", 12)
    async with runtime.worker(concurrency=1, poll_interval=0.05):
        await eventually(lambda: len(tenants.order) == 12)


@pytest.mark.parametrize(
    ("behind", "turns_have_limit"), [("limit", False), ("group", False), ("group", True)]
)
async def test_nor_does_one_whose_jobs_start_as_they_are_woken(runtime, behind, turns_have_limit):
    """One commit ends a job, wakes the next and claims it, so none is ever seen to be ready."""
    limits = [ConcurrencyLimit("shared", 1)]
    tenants = Tenants(runtime, limits=limits * turns_have_limit)

    @runtime.task(limits=limits * (behind == "limit" or turns_have_limit))
    async def stream() -> None:
        await runtime.enqueue(call)

    call = stream.using(group="one" if behind == "group" else None).call()
    await runtime.enqueue_many([call] * 5)
    await tenants.add("a", 3)
    async with runtime.worker(concurrency=1, poll_interval=0.05):
        await eventually(lambda: len(tenants.order) == 3)


async def test_children_inherit_the_key_and_the_weight(t):
    @t.runtime.task
    async def page() -> None: ...

    @t.runtime.task(fair_by="owner")
    async def bill(owner: int) -> None: ...

    @t.runtime.task(context=True, fair_by="order.tenant")
    async def document(ctx: Context, order: dict[str, str]) -> None:
        await ctx.gather("pages", [page.call(), bill.call(7), page.using(fair_key=None).call()])

    call = document.using(weight=2).call({"tenant": "acme"}).with_children(page.call())
    parent = await t.runtime.enqueue(call)
    await t.drain()
    assert (await parent.job()).state == "completed"
    children = await t.runtime.jobs.list(parent_id=parent.id, sort="id")
    shares = [(child.fair_key, child.weight) for child in children]
    assert shares == [("acme", 2), ("acme", 2), ("7", 1), (None, 1)]
    assert await t.runtime.jobs.count(fair_key="acme") == 3
    assert await t.runtime.jobs.count(fair_key=7) == 1


async def test_a_group_keeps_its_order_among_turns(t):
    tenants = Tenants(t.runtime)
    for tenant in "cba":
        await tenants.add(tenant, group="g")
    await t.drain()
    assert tenants.order == list("cba")


async def test_times_are_real_through_delays_snoozes_pauses_and_retries(t):
    snoozes = [Snooze(60)]

    @t.runtime.task(fair_by="tenant")
    async def work(tenant: str) -> None:
        if snoozes:
            raise snoozes.pop()

    jobs, start = t.runtime.jobs, t.now
    await t.runtime.queues.pause("default")
    handle = await work.using(delay=10).enqueue("a")
    await t.advance(15)
    due = start + timedelta(seconds=10)
    async with t.runtime.worker():
        await reaches(handle, "available", run_at=due)
    assert (await t.runtime.queues.get("default")).oldest_wait == 5
    assert await jobs.count(run_after=due, run_before=t.now) == 1
    await jobs.pause(handle.id)
    assert (await jobs.resume(handle.id)).run_at == due

    await t.runtime.queues.resume("default")
    await t.drain()
    await reaches(handle, "scheduled", run_at=t.now + timedelta(seconds=60))
    await t.advance(60)
    await t.drain()
    await reaches(handle, "completed", run_at=t.now)

    await t.advance(1)
    assert (await jobs.clone(handle.id)).fair_key == "a"
    again = await jobs.retry(handle.id, args={"tenant": "b"})
    assert (again.fair_key, again.run_at) == ("b", t.now)
    await t.drain()
    assert await jobs.count(states=["completed"]) == 2


async def test_explain_says_where_a_job_stands(t):
    tenants, blocker = Tenants(t.runtime), Blocker(t.runtime)
    (early,) = await tenants.add("early")
    assert (await t.runtime.jobs.explain(early.id)).reason == "no_worker"
    async with t.runtime.worker(concurrency=1):
        await blocker.start()
        first, _, third = await tenants.add("acme", 3, weight=2)
        await reaches(third, "available")
        why = await t.runtime.jobs.explain(third.id)
        assert why.reason == "slots_busy"
        assert why.message.endswith("fair key 'acme' with weight 2, behind 2 of that key's jobs.")
        assert "that key's next job" in str(await t.runtime.jobs.explain(first.id))
        blocker.release()


@pytest.mark.parametrize("weight", [0, -1, True, "2", float("nan"), float("inf"), None])
def test_a_bad_weight_is_refused(weight):
    with pytest.raises(InvalidInput, match="weight must be a number"):
        Call("work", fair_key="a", weight=weight)


async def test_bad_keys_are_refused_and_odd_ones_work(t):
    with pytest.raises(ConfigurationError, match="fair_by='tenant' names no argument"):
        Blocker(t.runtime, fair_by="tenant")
    with pytest.raises(InvalidInput, match="a weight but no fair key"):
        await t.runtime.enqueue(Call("other", weight=2))
    tenants, odd = Tenants(t.runtime), ["", "\n", "o'; --", "\0", "é" * 500]
    with pytest.raises(InvalidInput, match="a fair key must be at most 1,000 bytes"):
        await tenants.add("x" * 1001)
    for tenant in odd:
        await tenants.add(tenant, 2)
    await t.drain(concurrency=1)
    assert tenants.order == odd * 2
