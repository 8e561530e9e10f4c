"""A bucket that fills quickly hands out start times a little ahead, and still keeps its rate."""

import asyncio
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from queue_runtime import RateLimit
from queue_runtime.model.limits import AHEAD, Allowance, Gate, Terms
from queue_runtime.values import SECOND
from tests.support.statements import record_transactions
from tests.support.waiting import reaches, soon


@given(
    rate=st.sampled_from((1, 7, 100, 5000)),
    burst=st.sampled_from((1, 2.5, 10)),
    arrivals=st.lists(
        st.tuples(st.sampled_from((0, 0, 900, 7_000, 90_000)), st.sampled_from((0, 0.5, 1, 1, 3))),
        max_size=60,
    ),
)
def test_the_starts_of_any_period_cost_no_more_than_its_rate_and_one_burst(rate, burst, arrivals):
    terms, now, starts = Terms(Allowance.of_rate(rate, 1, burst), None, 1), SECOND, []
    gate = Gate("api\n", 0, None, None, None, 0, None, set(), terms, may_look_ahead=True)
    for pause, cost in arrivals:
        gate.refill(now := now + pause)
        if (start := gate.start_for(cost, now)) is not None:
            assert now <= start <= now + AHEAD and cost <= burst
            gate.refill(start)
            gate.take(cost)
            starts.append((start, cost))

    starts.sort()
    for first, (since, _) in enumerate(starts):
        spent = 0
        for until, cost in starts[first:]:
            spent += cost
            assert spent <= burst + rate * (until - since) / SECOND + 1e-6


@pytest.mark.parametrize("batch", [False, True])
async def test_one_claim_serves_several_tokens_and_no_job_starts_before_its_own(
    runtime, batch, monkeypatch
):
    transactions = record_transactions(monkeypatch)
    limits, started = [RateLimit("api", 100, burst=1)], []

    async def one(n: int):
        started.append(time.monotonic())

    async def many(items: list[int]):
        started.extend([time.monotonic()] * len(items))

    work = runtime.batch(limits=limits)(many) if batch else runtime.task(one, limits=limits)
    await runtime.enqueue_many(map(work.call, range(30)))
    began = time.monotonic()
    await soon(runtime.work(until_idle=True))

    assert len(started) == len(set(started)) == 30
    assert all(at - began >= n / 100 - 0.001 for n, at in enumerate(sorted(started)))
    claims = [rows for t in transactions for sql, rows in t if "state = 'running', token" in sql]
    assert max(claims) == 1 if batch else max(claims) > 2  # a batch starts as one


@pytest.mark.parametrize("stop", ["hold", "halt", "cancel"])
async def test_a_job_that_waits_for_its_token_can_still_be_stopped(db, stop):
    """The event loop stands still while another thread stops the jobs, so none starts meanwhile."""
    runtime, operator, started, stopped = db.runtime(), db.runtime(), [], []
    stops = {
        "hold": lambda: operator.limits.hold("api", 3600),
        "halt": lambda: operator.limits.override("api", rate=0),
        "cancel": lambda: operator.jobs.cancel_many(kinds=["work"]),
    }

    @runtime.task(name="work", limits=[RateLimit("api", 50, burst=1)], expires=600)
    async def work(n: int):
        started.append(n)
        if not stopped:
            stopped.append(thread := threading.Thread(target=asyncio.run, args=[stops[stop]()]))
            thread.start()
            thread.join()

    async with runtime:
        await runtime.enqueue_many(map(work.call, range(3)))
        expiries = db.sql("SELECT start_by FROM queue_runtime_jobs ORDER BY id")
        async with runtime.worker():
            state = "cancelled" if stop == "cancel" else "pending"
            for job in await runtime.jobs.list():
                if job.args["n"]:
                    await reaches(work.handle(job.id), state)
        assert started == [0]
        if stop != "cancel":
            assert db.sql("SELECT start_by FROM queue_runtime_jobs ORDER BY id")[1:] == expiries[1:]


async def test_jobs_that_a_stall_has_left_due_together_still_start_apart(runtime):
    started = []

    @runtime.task(limits=[RateLimit("api", 100, burst=1)])
    async def work(n: int):
        started.append(time.monotonic())
        if n == 0:
            time.sleep(0.1)

    await runtime.enqueue_many(map(work.call, range(7)))
    await soon(runtime.work(until_idle=True))

    assert len(started) == 7
    assert started[6] - started[1] >= 0.025
    assert {job.attempt for job in await runtime.jobs.list()} == {1}
