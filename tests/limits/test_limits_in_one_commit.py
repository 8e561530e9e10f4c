"""Gates in a worker's shared commit, and the wake-ups that producers leave for them."""

import asyncio

import pytest

from queue_runtime import ConcurrencyLimit, RateLimit
from tests.support.waiting import eventually, reaches, soon


async def test_an_outcome_does_not_wait_for_a_gate_that_only_the_next_claim_needs(postgres):
    runtime, may_end = postgres.runtime(), asyncio.Event()

    @runtime.task(limits=[ConcurrencyLimit("slots", 1, by="key")])
    async def work(key: str):
        await may_end.wait()

    async with runtime, runtime.worker(concurrency=1):
        first = await work.enqueue("z")
        await reaches(first, "running")
        second = await work.enqueue("a")
        await reaches(second, "available")
        with postgres.connect() as other:
            other.execute(
                "SELECT 1 FROM queue_runtime_gates WHERE name = %s FOR UPDATE", ["slots\na"]
            )
            may_end.set()
            await soon(first.result())
            waits = "SELECT 1 FROM pg_locks WHERE ? = ANY(pg_blocking_pids(pid))"
            await eventually(lambda: postgres.sql(waits, other.info.backend_pid))
            assert (await second.job()).state == "available"
        await soon(second.result())


@pytest.mark.parametrize(
    ("kind", "reset", "tokens"), [(None, 0, 2), ("fill", 0, 5), (None, 1, 5), (None, 2, 5)]
)
async def test_each_stored_spelling_of_a_reset_keeps_its_meaning(db, t, kind, reset, tokens):
    @t.runtime.task(limits=[RateLimit("api", 5, per=3600)])
    async def work(): ...

    await t.runtime.enqueue_many([work.call()] * 5)
    await t.drain()
    await t.runtime.limits.add_tokens("api", 2)
    db.sql(
        "INSERT INTO queue_runtime_nudges (due_at, subject, target, kind, freed, tokens, reset)"
        " VALUES (0, 'limit', ?, ?, 0, 0, ?)",
        *("api\n", kind, reset),
    )
    await t.drain()

    (key,) = await t.runtime.limits.keys("api")
    assert (key.tokens, key.added) == (tokens, 0 if reset == 2 else 2)
