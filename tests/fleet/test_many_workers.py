"""Many workers on one Postgres."""

import asyncio
from contextlib import AsyncExitStack

import pytest

from queue_runtime import Call
from tests.support.statements import containing, record_transactions
from tests.support.transactions import connect_psycopg_async
from tests.support.waiting import eventually, soon

FLEET = 8


@pytest.fixture
async def fleet(postgres):
    """Workers with a slot each that never poll, so that only a notification starts a job."""
    started, go = [], asyncio.Event()

    async def hold() -> None:
        started.append(1)
        await go.wait()

    async with AsyncExitStack() as stack:
        workers = []
        for _ in range(FLEET):
            runtime = postgres.runtime()
            runtime.task(hold)
            options = {"concurrency": 1, "poll_interval": 600, "lease": 1200}
            workers.append(await stack.enter_async_context(runtime.worker(**options)))
        await eventually(lambda: all(w._listener.listening.is_set() for w in workers))
        for worker in workers:  # each would count its peers again after five polls
            worker._duty.counting.wake()
        await eventually(lambda: all(worker._duty._size == FLEET for worker in workers))
        yield started, go
        go.set()


@pytest.mark.listens
async def test_one_enqueue_sends_only_a_few_to_claim(postgres, fleet, monkeypatch):
    _, go = fleet
    go.set()
    transactions = record_transactions(monkeypatch)
    async with postgres.runtime() as producer:
        for _ in range(20):
            await soon((await producer.enqueue(Call("hold"))).result())
    assert 20 <= len(containing(transactions, "SET state = 'running'")) < 20 * (FLEET - 2)


@pytest.mark.listens
async def test_those_on_duty_call_the_others_when_they_are_full(postgres, fleet):
    started, _ = fleet
    await postgres.runtime().enqueue_many([Call("hold")] * FLEET)
    await eventually(lambda: len(started) == FLEET)


@pytest.mark.direct
@pytest.mark.long
async def test_an_idle_worker_holds_two_connections(postgres):
    runtime = postgres.runtime()
    task = runtime.task(lambda: None, name="a")
    await runtime.enqueue_many([task.call()] * 500)
    held = "SELECT count(*) FROM pg_stat_activity WHERE application_name = %s"

    async def holds_two():
        """A query that blocked the event loop would make the worker's connections look busy."""
        return await (await observer.execute(held, [postgres.schema])).fetchall() == [(2,)]

    observer = await connect_psycopg_async(postgres, autocommit=True)
    async with observer, runtime.worker() as worker:
        await soon(worker.wait(until_idle=True))
        await eventually(holds_two)
