"""Counts and run times by task: how exact they are, what they cost, and what they warn of."""

import random
from collections import Counter

import pytest

from queue_runtime import Call, Constant, Context, Runtime
from queue_runtime.model.activity import MINUTE, Period, Tally, bucket_of, failing, slowdown
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, soon


def timed(seconds):
    return Tally(completed=len(seconds), run_times=Counter(map(bucket_of, seconds)))


def judged(judge, *tallies, idle=0):
    periods = [Period(n * MINUTE, n * MINUTE, tally) for n, tally in enumerate(tallies)]
    return judge(periods, (len(tallies) + idle) * MINUTE)


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_are_within_a_twentieth(seed):
    rng = random.Random(seed)
    seconds = sorted(rng.lognormvariate(0, 2) for _ in range(1000))
    for share in (0.5, 0.95):
        exact = seconds[round(share * 1000) - 1]
        assert timed(seconds).percentile(share) == pytest.approx(exact, rel=0.05)


def test_a_slowdown_is_named_for_as_long_as_it_lasts():
    fast, slow = timed([0.05] * 10), timed([1.5] * 10)
    mixed = timed([0.05] * 6 + [1.5] * 4)
    assert "last 10 runs is 1.5 s, against 0.05 s" in judged(slowdown, fast, slow)
    assert judged(slowdown, fast, mixed, *[slow] * 30)
    assert judged(slowdown, fast, *[timed([1.5])] * 5)
    assert not judged(slowdown, fast, slow, fast)
    assert not judged(slowdown, fast, timed([1.5]))
    assert not judged(slowdown, slow, slow)
    assert not judged(slowdown, fast, slow, idle=61)
    assert not judged(slowdown, timed([0.001] * 10), timed([0.05] * 10))


def test_failures_are_named_when_they_are_new_or_most():
    good, half, some = Tally(completed=20), Tally(0, 10, 10), Tally(0, 15, 5)
    assert "begun to fail: 10 of its last 20" in judged(failing, good, half, half)
    assert judged(failing, good, some)
    assert "is failing" in judged(failing, Tally(failed=5))
    assert not judged(failing, some, some, some)
    assert not judged(failing, good, half, good)
    assert not judged(failing, good, Tally(failed=2))


def test_a_task_that_is_only_uneven_is_not_named():
    rng = random.Random(1)

    def minute():
        tally = timed([rng.choice([0.01, 0.01, 2]) for _ in range(6)])
        tally.failed = sum(rng.random() < 0.03 for _ in range(6))
        return tally

    for _ in range(200):
        minutes = [minute() for _ in range(30)]
        assert not judged(slowdown, *minutes) and not judged(failing, *minutes)


async def test_every_period_counts_each_attempt_once_and_old_rows_go(db, t):
    @t.runtime.task(keep=0)
    async def ping() -> None: ...

    for runs, gap in enumerate([0, 7, 600, 95, 40, 11, 3, 1], 1):
        await t.advance(gap * 60)
        await ping.enqueue()
        await t.drain()
        for minutes in (1, 15, 60, 61, 360, 1440):
            (task,) = await t.runtime.database.task_activity(minutes, history=True)
            assert task.now.completed + (task.earlier.completed if task.earlier else 0) == runs
            assert sum(part.completed for part in task.history) == task.now.completed
    assert task.now.completed == 8
    await t.advance(50 * 3600)
    async with t.runtime.worker(poll_interval=0.01):  # a drain does not wait for pruning
        await eventually(lambda: not db.sql("SELECT 1 FROM queue_runtime_task_activity"))
    assert db.sql("SELECT * FROM queue_runtime_activity_reports") == []


async def test_500_tasks_have_three_rows_each_whatever_the_workers_and_jobs(db, t):
    async def nothing() -> None: ...

    for n in range(500):
        t.runtime.task(name=f"task {n}", keep=0)(nothing)
    for _ in range(2):
        await t.runtime.enqueue_many(Call(f"task {n}") for n in range(500))
        await t.drain()
    assert db.sql("SELECT count(*) FROM queue_runtime_task_activity") == [(1500,)]
    assert [task.now.completed for task in await t.runtime.database.task_activity()] == [2] * 500


@pytest.mark.direct
@pytest.mark.parametrize(
    "lost_reply",
    [
        "task_activity",
        "DELETE FROM \\S*jobs ",
        "SET state = 'completed'",
        "errors = ",
        None,
    ],
)
async def test_an_outage_loses_no_count_and_adds_none(postgres, lost_reply):
    with postgres.connect() as connection:
        port = connection.info.port
    async with Proxy(port) as proxy:
        runtime = Runtime(postgres.url_through(proxy.url))

        async def work(ctx: Context) -> None:
            assert ctx.job.attempt > 1

        for name, keep in ("kept", 60), ("unkept", 0):
            runtime.task(name=name, keep=keep, context=True, backoff=Constant(0))(work)

        async def counts():
            found = await runtime.database.task_activity()
            return [(task.now.completed, task.now.failed) for task in found]

        async def is_drained():
            return not await runtime.jobs.counts(final=False)

        async with runtime:
            await runtime.enqueue_many([Call("kept"), Call("unkept")] * 10)
            sprung = lost_reply and proxy.lose_reply(lost_reply)
            async with runtime.worker(poll_interval=0.05) as worker:
                if sprung:
                    await soon(sprung)
                await eventually(is_drained)
                if not sprung:
                    with proxy.refusing():
                        await eventually(lambda: "storing progress" in str(worker.health().faults))
            assert await counts() == [(10, 10), (10, 10)]
