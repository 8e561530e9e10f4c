"""Jobs of one group run one at a time, in order."""

import asyncio
from collections import defaultdict
from datetime import timedelta

import pytest

from queue_runtime import (
    Cancel,
    Constant,
    Discard,
    InvalidInput,
    RateLimit,
    Reason,
    Snooze,
)
from tests.support.processes import line_from
from tests.support.waiting import reaches, soon


@pytest.fixture
def ran():
    return []


@pytest.fixture
def note(t, ran):
    @t.runtime.task
    async def note(name: str):
        ran.append(name)

    return note.using(group="g")


async def test_each_group_runs_one_job_at_a_time_in_enqueue_order(t):
    log = defaultdict(list)

    @t.runtime.task
    async def work(group: str, n: int):
        log[group].append(("start", n))
        await asyncio.sleep(0.001)
        log[group].append(("end", n))

    await t.runtime.enqueue_many(work.using(group=g).call(g, n) for n in range(8) for g in "abc")
    await t.drain()

    in_order = [(edge, n) for n in range(8) for edge in ("start", "end")]
    assert log == dict.fromkeys("abc", in_order)


async def test_other_groups_and_the_same_group_of_another_queue_run_alongside(t):
    together = asyncio.Barrier(3)

    @t.runtime.task
    async def meet():
        await soon(together.wait())

    for queue, group in [("a", "bc"), ("a", "other"), ("ab", "bc")]:
        await meet.using(queue=queue, group=group).enqueue()
    await t.drain(["a", "ab"])

    assert await t.runtime.jobs.count(states=["completed"]) == 3


@pytest.mark.parametrize("setback", [RuntimeError("later"), Snooze(60)], ids=["retry", "snooze"])
async def test_a_started_job_keeps_its_group_while_it_waits_to_run_again(t, note, ran, setback):
    @t.runtime.task(backoff=Constant(60))
    async def head():
        ran.append("head")
        if len(ran) == 1:
            raise setback

    first = await head.using(group="g").enqueue()
    second = await note.enqueue("next")
    await t.drain(raise_errors=False)

    assert ran == ["head"]
    why = await t.runtime.jobs.explain(second.id)
    assert (why.reason, why.blocked_by) == (Reason.GROUP, first.id)
    assert f"job {first.id}" in str(why)

    await t.advance(60)
    await t.drain()
    assert ran == ["head", "head", "next"]


async def test_a_throttled_job_keeps_its_group(t, note, ran):
    @t.runtime.task(limits=[RateLimit("api", 1, per=60)])
    async def call(n: int):
        ran.append(n)

    await t.runtime.enqueue_many(call.using(group="g").call(n) for n in (1, 2))
    await note.enqueue("unlimited")
    await t.drain()
    assert ran == [1]

    await t.advance(60)
    await t.drain()
    assert ran == [1, 2, "unlimited"]


async def test_a_delayed_job_does_not_block_and_takes_its_place_when_due(t, note, ran):
    await note.using(delay=60).enqueue("delayed")
    await note.enqueue("prompt")
    await t.drain()
    assert ran == ["prompt"]

    await t.advance(60)
    await t.drain()
    assert ran == ["prompt", "delayed"]


async def test_a_paused_job_does_not_block_and_keeps_its_place(t, note, ran):
    first, second = await note.enqueue("first"), await note.enqueue("second")
    await t.drain(["elsewhere"])  # gives the first its turn, and runs nothing
    assert (await first.job()).state == "available"
    await t.runtime.jobs.pause(first.id)
    await t.drain()
    assert (await second.job()).state == "completed"

    await note.enqueue("third")
    await t.drain(["elsewhere"])
    await t.runtime.jobs.resume(first.id)
    await t.drain()
    assert ran == ["second", "first", "third"]


async def test_a_head_that_is_put_off_before_it_starts_lets_the_next_one_run(t, note, ran):
    first, _ = await note.enqueue("first"), await note.enqueue("second")
    await t.drain(["elsewhere"])
    await t.runtime.jobs.update(first.id, run_at=t.now + timedelta(hours=1))
    await t.drain()
    assert ran == ["second"]


async def test_a_started_job_blocks_earlier_jobs_too_and_while_it_is_paused(t, note, ran):
    @t.runtime.task(backoff=Constant(60))
    async def flaky():
        ran.append("flaky")
        assert len(ran) > 1

    await note.using(delay=10).enqueue("earlier")
    owner = await flaky.using(group="g").enqueue()
    await t.drain(raise_errors=False)
    await t.runtime.jobs.pause(owner.id)
    await t.advance(60)
    await t.drain()
    assert ran == ["flaky"]

    await t.runtime.jobs.resume(owner.id)
    await t.drain()
    assert ran == ["flaky", "flaky", "earlier"]


async def test_priority_orders_groups_but_not_the_jobs_inside_one(t, note, ran):
    await note.using(group="slow", priority=5).enqueue("slow 1")
    await note.using(group="slow", priority=-9).enqueue("slow 2")
    await note.using(group="fast", priority=1).enqueue("fast 1")
    await note.using(group="fast", priority=1).enqueue("fast 2")
    await t.drain(concurrency=1)
    assert ran == ["fast 1", "fast 2", "slow 1", "slow 2"]


@pytest.mark.parametrize("ending", [Discard("no"), Cancel("no"), RuntimeError("last attempt")])
async def test_the_group_goes_on_after_its_head_dies(t, note, ran, ending):
    @t.runtime.task(max_attempts=1)
    async def head():
        raise ending

    await head.using(group="g").enqueue()
    await note.enqueue("next")
    await t.drain(raise_errors=False)
    assert ran == ["next"]


@pytest.mark.parametrize("action", ["cancel", "delete"])
async def test_the_group_goes_on_after_an_operator_removes_its_head(t, note, ran, action):
    @t.runtime.task
    async def snoozes():
        raise Snooze(3600)

    remove = getattr(t.runtime.jobs, action)
    started = await snoozes.using(group="g").enqueue()
    offered = await note.enqueue("offered")
    await note.enqueue("next")
    await t.drain()
    await remove(started.id)
    assert (await offered.job()).state == "available"
    await remove(offered.id)
    await t.drain()
    assert ran == ["next"]


async def test_the_next_job_starts_only_when_a_cancelled_head_has_unwound(runtime):
    log = []

    @runtime.task
    async def work(n: int):
        log.append(f"start {n}")
        try:
            await asyncio.sleep(60 if n == 1 else 0)
        finally:
            await asyncio.sleep(0.05)
            log.append(f"end {n}")

    async with runtime.worker(repair=False):
        first, second = await runtime.enqueue_many(work.using(group="g").call(n) for n in (1, 2))
        await reaches(first, "running")
        await first.cancel()
        await soon(second.result())
    assert log[-2:] == ["start 2", "end 2"]
    assert log[:-2] in ([], ["start 1", "end 1"])


async def test_a_head_whose_worker_died_is_rescued_and_the_group_goes_on(runtime, processes):
    ran = []

    @runtime.task
    async def work(name: str):
        ran.append(name)

    await work.using(group="again").enqueue("again 1")
    doomed = await work.using(group="once", max_attempts=1).enqueue("once 1")
    last = [await work.using(group=group).enqueue(f"{group} 2") for group in ("again", "once")]
    worker = await processes.script("""
        runtime = Runtime()

        @runtime.task
        async def work(name: str):
            say(name)
            await asyncio.sleep(60)

        asyncio.run(runtime.work(lease=1))
    """)
    assert {await line_from(worker), await line_from(worker)} == {"again 1", "once 1"}
    worker.kill()

    async with runtime.worker(repair=False, poll_interval=0.05):
        for handle in last:
            await soon(handle.result())
    assert [name for name in ran if name != "once 2"] == ["again 1", "again 2"]
    assert (await doomed.job()).state == "discarded"


async def test_a_revived_job_goes_to_the_back(t, note, ran):
    first, *_ = [await note.enqueue(name) for name in "abc"]
    await first.cancel()
    await t.runtime.jobs.retry(first.id)
    await note.enqueue("d")
    await t.drain()
    assert ran == ["b", "c", "a", "d"]


async def test_a_job_that_is_not_kept_passes_its_turn_on(t, ran):
    @t.runtime.task(keep=0)
    async def brief(n: int):
        ran.append(n)

    await t.runtime.enqueue_many(brief.using(group="g").call(n) for n in range(3))
    await t.drain()
    assert ran == [0, 1, 2]


async def test_a_job_that_commits_late_does_not_slip_between_retries(postgres):
    runtime, ran = postgres.runtime(), []

    @runtime.task(backoff=Constant(3600))
    async def work(name: str):
        ran.append(name)
        assert len(ran) > 1

    async with runtime.worker(repair=False) as worker:
        with postgres.connect() as tx:
            late = await work.using(group="g", tx=tx).enqueue("late")
            prompt = await work.using(group="g").enqueue("prompt")
            await reaches(prompt, "retryable")
        await soon(worker.wait(until_idle=True))
        assert (await runtime.jobs.explain(late.id)).blocked_by == prompt.id
        await runtime.jobs.retry(prompt.id)
        await soon(late.result())
    assert ran == ["prompt", "prompt", "late"]


async def test_a_group_is_any_text(t, note, ran):
    for group in ["'; --", "1:x\ny", "é" * 500]:
        await t.runtime.enqueue_many(note.using(group=group).call(n) for n in "12")
        await t.drain()
    assert ran == ["1", "2"] * 3


@pytest.mark.parametrize("group", ["", 7, "x" * 1001, "a\0b"], ids=["empty", "int", "long", "nul"])
def test_a_bad_group_is_refused(sqlite, group):
    @sqlite.runtime().task
    async def work(): ...

    with pytest.raises(InvalidInput, match="group"):
        work.using(group=group)
