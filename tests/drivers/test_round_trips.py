"""What the common cases cost in round trips to Postgres, counted on the wire."""

import asyncio
from datetime import UTC, datetime
from itertools import pairwise
from statistics import median_low
from urllib.parse import urlsplit

import pytest

from queue_runtime import ConcurrencyLimit, Discard, RateLimit, Runtime, Unique
from tests.support.proxy import Proxy
from tests.support.waiting import soon

pytestmark = pytest.mark.direct

ONE = [ConcurrencyLimit("one", 1)]
ROOMY = [RateLimit("fast", 1_000_000), ConcurrencyLimit("many", 100, by="n")]


@pytest.fixture
def needs_tables():
    return True


@pytest.fixture
async def link(postgres):
    server = urlsplit(postgres.dsn)
    async with Proxy(server.port) as link:
        user = server.netloc.rpartition("@")[0]
        url = postgres.url_through(server._replace(netloc=f"{user}@{link.address}").geturl())
        async with Runtime(url) as link.runtime:
            yield link


async def usual_cost(link, call):
    """The first call prepares its statements, and now and then one counts the connections."""
    marks = [link.round_trips]
    for n in range(7):
        await call(n)
        marks.append(link.round_trips)
    return median_low(b - a for a, b in pairwise(marks))


@pytest.mark.parametrize(
    ("declared", "using"),
    [
        ({}, {}),
        ({"unique": Unique()}, {}),
        ({}, {"group": "g"}),
        ({"limits": ONE}, {}),
        ({"fair_by": "n"}, {}),
        ({}, {"expires": 60}),
        ({}, {"expires": datetime(2100, 1, 1, tzinfo=UTC)}),
        ({"limits": ONE, "fair_by": "n"}, {"group": "g", "expires": 60, "delay": 1}),
    ],
    ids=str,
)
async def test_a_lone_enqueue_takes_one(link, declared, using):
    @link.runtime.task(**declared)
    async def work(n: int): ...

    assert await usual_cost(link, work.using(**using).enqueue) == 1


async def test_a_read_and_a_result_take_one(link):
    @link.runtime.task
    async def work(): ...

    handle = await work.enqueue()
    await link.runtime.work(until_idle=True)
    assert await usual_cost(link, lambda _: handle.job()) == 1
    assert await usual_cost(link, lambda _: handle.result()) == 1


async def test_a_signal_takes_one_and_an_enqueue_with_a_dependency_two(link):
    @link.runtime.task
    async def work(n: int): ...

    first = await work.enqueue(0)
    assert await usual_cost(link, lambda n: first.signal("go", n)) == 1
    assert await usual_cost(link, work.using(after=first).enqueue) == 2


@pytest.mark.parametrize(
    ("declared", "ties", "budget"),
    [
        ({}, "group", 1),
        ({"limits": ROOMY}, "one slot", 3),
        ({"limits": ONE}, "", 3),
        ({}, "chain", 3),
        ({"limits": ONE, "fair_by": "n"}, "group", 6),
        ({"keep": 0}, "one slot", 2),
    ],
    ids=str,
)
async def test_from_one_jobs_end_to_the_start_of_the_next(link, declared, ties, budget):
    costs, ended_at, done = [], 0, asyncio.Event()

    @link.runtime.task(**declared)
    async def work(n: int):
        nonlocal ended_at
        costs.append(link.round_trips - ended_at)
        ended_at = link.round_trips
        if len(costs) == 30:
            done.set()

    calls = []
    for n in range(30):
        using = {"group": {"group": "g"}, "chain": {"after": calls[-1:]}}.get(ties, {})
        calls.append(work.using(**using).call(n))
    await link.runtime.enqueue_many(calls)
    async with link.runtime.worker(concurrency=1 if ties == "one slot" else 10, poll_interval=5):
        await soon(done.wait())

    assert min(costs) == budget  # on a slow machine, the worker's chores add to most of them


async def test_a_discard_cancels_a_chain_in_as_many_whatever_its_length(link):
    @link.runtime.task
    async def work():
        raise Discard("hopeless")

    async def cost(length):
        calls = [work.call()]
        for _ in range(length):
            calls.append(work.using(after=calls[-1]).call())
        head, *_, tail = await link.runtime.enqueue_many(calls)
        before = link.round_trips
        await head.cancel()
        spent = link.round_trips - before
        assert (await tail.job()).state == "cancelled"
        return spent

    await cost(10)
    short, long = [min([await cost(length) for _ in range(2)]) for length in (10, 300)]
    assert short == long
