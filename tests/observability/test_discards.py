"""Whatever discards a job, there is one event, one count and one line of the log with its id."""

import logging

import pytest
from prometheus_client import CollectorRegistry

from queue_runtime import Call, ConcurrencyLimit, Constant, Discard, RateLimit, Unique
from queue_runtime.prometheus import Metrics
from tests.support.leases import abandon_all
from tests.support.waiting import reaches

ARGS = {"n": 7}


def fail(n: int):
    raise ConnectionError


async def last_failure(db, t):
    return await t.runtime.task(fail, name="work", max_attempts=1).enqueue(**ARGS)


async def by_the_handler(db, t):
    @t.runtime.task
    async def work(n: int):
        raise Discard

    return await work.enqueue(**ARGS)


async def bad_arguments(db, t):
    handle = await t.runtime.enqueue(Call("work", ARGS))

    @t.runtime.task
    async def work(n: str): ...

    return handle


async def rescue(db, t):
    handle = await t.runtime.enqueue(Call("work", ARGS, max_attempts=1))
    abandon_all(db)
    return handle


async def unique_conflict(db, t):
    unique = Unique(states=["available", "scheduled", "pending", "running"])
    work = t.runtime.task(fail, name="work", unique=unique, backoff=Constant(5))
    handle = await work.enqueue(**ARGS)
    await t.drain(raise_errors=False)
    await work.using(delay=86400).enqueue(**ARGS)
    await t.advance(5)
    return handle


async def hopeless_cost(db, t):
    handle = await t.runtime.enqueue(Call("work", ARGS, cost=9))
    t.runtime.task(fail, name="work", limits=[RateLimit("api", 1)])
    return handle


async def missing_limit_key(db, t):
    handle = await t.runtime.enqueue(Call("work", ARGS))
    t.runtime.task(fail, name="work", limits=[ConcurrencyLimit("each", 1, by="n.tenant")])
    return handle


@pytest.mark.parametrize(
    "cause",
    [
        last_failure,
        by_the_handler,
        bad_arguments,
        rescue,
        unique_conflict,
        hopeless_cost,
        missing_limit_key,
    ],
)
async def test_a_discard_is_reported_once_in_every_way(db, t, cause, caplog):
    handle = await cause(db, t)
    registry = CollectorRegistry()
    caplog.clear()
    async with (
        Metrics(registry).watch(t.runtime, every=None),
        t.runtime.events() as events,
        t.runtime.worker(poll_interval=0.01) as worker,
    ):
        await reaches(handle, "discarded")

    (event,) = [event async for event in events if event.type == "job_discarded"]
    assert (event.job.id, event.job.state, event.job.args) == (handle.id, "discarded", ARGS)
    assert event.worker == worker.id
    labels = {"queue": "default", "kind": "work", "outcome": "discarded"}
    assert registry.get_sample_value("queue_runtime_job_outcomes_total", labels) == 1
    (line,) = [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]
    assert f"job {handle.id} " in line
    assert "discarded" in line
