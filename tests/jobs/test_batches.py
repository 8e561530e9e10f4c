"""Handlers that take many jobs at once."""

import asyncio
from dataclasses import dataclass

import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    Constant,
    Discard,
    InvalidInput,
    JobCancelled,
    RateLimit,
    Runtime,
    Snooze,
)
from tests.support.waiting import eventually, reaches, soon


@dataclass
class Doc:
    tenant: str
    n: int


@pytest.fixture
def seen():
    return []


@pytest.fixture
def batch(t, seen):
    """Makes a batch task that notes its items, and gives what `answer` makes of each."""

    def make(answer=lambda n: n, **options):
        @t.runtime.batch(**options)
        async def collect(items: list[int]):
            seen.append(items)
            return [answer(n) for n in items]

        return collect

    return make


async def test_a_batch_has_up_to_size_typed_items_in_order_and_a_result_for_each(t, seen):
    @t.runtime.batch(size=3)
    async def copy(docs: list[Doc]) -> list[Doc]:
        seen.append([doc.n for doc in docs])
        return docs

    handles = await t.runtime.enqueue_many(copy.call(Doc("a", n)) for n in range(7))
    await t.drain(concurrency=1)
    assert seen == [[0, 1, 2], [3, 4, 5], [6]]
    assert [await handle.result() for handle in handles] == [Doc("a", n) for n in range(7)]


async def test_a_plain_function_with_a_context_sees_the_job_of_each_item(t, seen):
    @t.runtime.batch(context=True)
    def collect(ctx, items: list[int]):
        seen.extend(zip([job.id for job in ctx.jobs], items, strict=True))

    handles = await t.runtime.enqueue_many(collect.call(n) for n in range(3))
    await t.drain()
    assert seen == [(handle.id, n) for n, handle in enumerate(handles)]
    assert await t.runtime.jobs.count(states=["completed"]) == 3


async def test_a_batch_never_mixes_groups_or_queues(t, batch, seen):
    collect = batch()
    homes = [{}, {"group": "a"}, {"group": "b"}, {"queue": "other"}]
    await t.runtime.enqueue_many(collect.using(**homes[n % 4]).call(n) for n in range(8))
    await t.drain()
    assert sorted(seen) == [[0, 4], [1, 5], [2, 6], [3, 7]]


async def test_a_batch_takes_only_consecutive_members_of_its_group(t, batch, seen):
    @t.runtime.task
    async def other():
        seen.append("other")

    collect = batch(size=2).using(group="g")
    calls = [*map(collect.call, (1, 2, 3)), other.using(group="g").call(), collect.call(4)]
    await t.runtime.enqueue_many(calls)
    await t.drain()
    assert seen == [[1, 2], [3], "other", [4]]


async def test_paused_and_delayed_jobs_are_left_out(t, batch, seen):
    collect = batch(limits=[ConcurrencyLimit("one", 1)])
    for group in (None, "g"):
        options = [{}, {"paused": True}, {"delay": 60}, {}]
        calls = [collect.using(group=group, **some).call(n) for n, some in enumerate(options)]
        await t.runtime.enqueue_many(calls)
        await t.drain()
    assert seen == [[0, 3], [0, 3]]


async def test_each_item_has_its_own_outcome(t, batch, seen):
    answers = [RuntimeError("again"), Discard("never"), Snooze(60), 3]
    collect = batch(answers.__getitem__, backoff=Constant(60))
    handles = await t.runtime.enqueue_many(collect.call(n) for n in range(4))
    await t.drain(raise_errors=False)
    jobs = [await handle.job() for handle in handles]
    assert [job.state for job in jobs] == ["retryable", "discarded", "scheduled", "completed"]
    assert jobs[0].errors[0].message == "RuntimeError: again"

    await t.advance(60)
    await t.drain(raise_errors=False)
    assert seen == [[0, 1, 2, 3], [0, 2]]


async def test_failed_items_retry_before_any_later_batch_of_their_group(t, batch, seen):
    def answer(n):
        return RuntimeError() if len(seen) == 1 and n != 1 else n

    collect = batch(answer, size=3, backoff=Constant(60)).using(group="g")
    await t.runtime.enqueue_many(collect.call(n) for n in range(5))
    await t.drain(raise_errors=False)
    assert seen == [[0, 1, 2]]
    await t.advance(60)
    await t.drain()
    assert seen == [[0, 1, 2], [0, 2], [3, 4]]


@pytest.mark.parametrize(
    ("handler", "cause"), [(lambda items: 1 / 0, "division"), (lambda items: [1], "each of its 2")]
)
async def test_an_error_or_a_wrong_number_of_results_fails_every_item(t, handler, cause):
    collect = t.runtime.batch(name="collect")(handler)
    handles = await t.runtime.enqueue_many(collect.call(n) for n in range(2))
    await t.drain(raise_errors=False)
    for job in [await handle.job() for handle in handles]:
        assert job.state == "retryable"
        assert cause in job.errors[0].message


async def test_a_bad_item_or_result_spares_its_neighbours(db, t, batch, seen):
    collect = batch(lambda n: object() if n == 2 else n)
    first, unstorable = await t.runtime.enqueue_many(collect.call(n) for n in (1, 2))
    corrupt = await db.runtime().enqueue(Call("collect", {"items": "x"}, run_at=t.now))
    await t.drain(raise_errors=False)
    assert seen == [[1, 2]]
    states = [(await handle.job()).state for handle in (first, unstorable, corrupt)]
    assert states == ["completed", "discarded", "discarded"]


@pytest.mark.parametrize("group", [None, "g"])
async def test_cancelling_one_member_spares_the_others(runtime, group):
    go = asyncio.Event()

    @runtime.batch()
    async def collect(items: list[int]):
        await go.wait()
        return items

    @runtime.task
    async def witness():
        await asyncio.sleep(60)

    first, second = await runtime.enqueue_many(collect.using(group=group).call(n) for n in (1, 2))
    other = await witness.enqueue()
    async with runtime.worker():
        await reaches(first, "running")
        await reaches(other, "running")
        await first.cancel()
        await other.cancel()
        await reaches(other, "cancelled")  # so the worker has heard of both
        go.set()
        assert await soon(second.result()) == 2
        with pytest.raises(JobCancelled):
            await soon(first.result())
    assert (await second.job()).attempt == 1


async def test_cancelling_every_member_stops_the_handler(runtime):
    @runtime.batch()
    async def collect(items: list[int]):
        await asyncio.sleep(600)

    handles = await runtime.enqueue_many(collect.call(n) for n in (1, 2))
    async with runtime.worker():
        await reaches(handles[0], "running")
        await runtime.jobs.cancel_many(kinds=["collect"])
        for handle in handles:
            await reaches(handle, "cancelled")


async def test_a_batch_takes_one_worker_slot_and_one_slot_of_each_key(runtime, seen):
    go = asyncio.Event()

    @runtime.batch(size=4, limits=[ConcurrencyLimit("tenants", 1, by="tenant")])
    async def index(docs: list[Doc]):
        seen.append([doc.n for doc in docs])
        await go.wait()

    await runtime.enqueue_many(index.call(Doc("a", n)) for n in range(8))
    async with runtime.worker(repair=False) as worker:
        await eventually(lambda: seen)
        (key,) = await runtime.limits.keys("tenants")
        assert (key.key, key.in_use, key.waiting) == ("a", 1, 4)
        assert worker.health().running == {"default": 1}
        go.set()
        await soon(worker.wait(until_idle=True))
    assert seen == [[0, 1, 2, 3], [4, 5, 6, 7]]


@pytest.mark.parametrize("group", [None, "g"])
async def test_each_item_spends_its_own_tokens(t, batch, seen, group):
    collect = batch(limits=[RateLimit("api", 6, per=60)]).using(group=group, cost=2)
    await t.runtime.enqueue_many(collect.call(n) for n in range(5))
    await t.drain()
    assert seen == [[0, 1, 2]]
    await t.advance(60)
    await t.drain()
    assert seen == [[0, 1, 2], [3, 4]]


@pytest.mark.parametrize("method", ["step", "gather", "children", "complete"])
async def test_what_is_about_one_job_is_refused_in_a_batch(t, method):
    @t.runtime.batch(context=True)
    async def collect(ctx, items: list[int]):
        await {
            "step": lambda: ctx.step("s", print),
            "gather": lambda: ctx.gather("g", []),
            "children": ctx.children,
            "complete": lambda: ctx.complete(tx=None),
        }[method]()

    await collect.enqueue(1)
    with pytest.raises(InvalidInput, match=rf"ctx\.{method} .* batch handler"):
        await t.drain()


@pytest.mark.parametrize("size", [0, 10_001, 1.5])
def test_a_bad_size_is_refused(size):
    with pytest.raises(InvalidInput, match="size"):
        Runtime().batch(size=size, name="collect")(lambda items: None)
