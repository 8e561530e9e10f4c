"""`deadline=`, and a wait's `until=`."""

import contextlib
from datetime import timedelta

import pytest

from queue_runtime import Call, Context, InvalidInput, Job, JobFailed, SignalTimeout, Snooze
from tests.support.handlers import Blocker
from tests.support.waiting import reaches


@pytest.mark.parametrize("how", ["signal", "sleep", "child", "backoff", "snooze", "paused"])
async def test_a_duration_counts_from_the_first_start_whatever_the_job_waits_for(t, how):
    heard = []

    @t.runtime.task(context=True, deadline=100, backoff=lambda job, error: 500)
    async def flow(ctx: Context) -> None:
        await ctx.sleep("first", 60)
        if how == "sleep":
            await ctx.sleep("second", 500)
        elif how == "child":
            await ctx.run("child", flow.using(delay=500).call())
        elif how != "signal":
            raise Snooze(500) if how == "snooze" else ValueError
        await ctx.wait("never")

    @flow.on_discard
    async def tell(job: Job) -> None:
        heard.append(job.errors[-1].message)

    handle = await flow.using(delay=1000).enqueue()
    await t.advance(1000)
    deadline = t.now + timedelta(seconds=100)
    for seconds in (60, 39, 1):
        await t.drain(raise_errors=False)
        job = await handle.job()
        assert (job.deadline, job.finalized_at) == (deadline, None)
        if how == "paused":
            await t.runtime.jobs.pause(handle.id)
        await t.advance(seconds)
    assert "Its deadline is" in str(await t.runtime.jobs.explain(handle.id))
    await t.drain()
    assert (await handle.job()).state == "discarded"
    assert len(heard) == 1 and "deadline" in heard[0]
    assert await t.enqueued() == []


async def test_a_time_ends_a_job_that_never_started_and_a_retry_lifts_it(t):
    ran = []
    task = t.runtime.task(lambda: ran.append(1), name="task")
    handle = await task.using(deadline=t.now + timedelta(seconds=5)).enqueue()
    await t.advance(5)
    await t.drain(leader=False)
    with pytest.raises(JobFailed, match="deadline"):
        await handle.result(0)
    assert (await t.runtime.jobs.retry(handle.id)).deadline is None
    assert not ran
    await t.drain()
    assert ran == [1]


async def test_a_running_job_is_stopped_and_has_no_further_attempt(runtime):
    blocker = Blocker(runtime, deadline=0.1)
    async with runtime.worker():
        handle = await blocker.start()
        job = await reaches(handle, "discarded", attempt=1)
        assert blocker.cancelled == [handle.id] and "deadline" in job.errors[-1].message
        await runtime.jobs.retry(handle.id)
        await reaches(handle, "discarded", attempt=2)
        assert blocker.cancelled == [handle.id] * 2


async def test_a_running_job_is_stopped_by_the_queues_clock(t):
    blocker = Blocker(t.runtime, deadline=3600)
    async with t.runtime.worker():
        handle = await blocker.start()
        await t.advance(3600)
        await reaches(handle, "discarded")


@pytest.mark.parametrize("in_transaction", [False, True])
async def test_a_success_that_comes_too_late_does_not_count(t, db, in_transaction):
    @t.runtime.task(context=True, deadline=60)
    def late(ctx: Context) -> None:
        t._now += 60_000_000  # without a word to the worker
        if in_transaction:
            with contextlib.closing(db.connect()) as connection:
                connection.execute("UPDATE queue_runtime_queues SET name = name")
                with pytest.raises(JobFailed, match="deadline"):
                    ctx.complete_sync(tx=connection)

    handle = await late.enqueue()
    await t.drain()
    assert (await handle.job()).state == "discarded"


async def test_a_wait_can_end_at_a_time(t):
    until = t.now + timedelta(days=2)

    @t.runtime.task(context=True)
    def flow(ctx: Context) -> str:
        with pytest.raises(InvalidInput, match="not both"):
            ctx.wait_sync("both", timeout=1, until=until)
        try:
            return ctx.wait_sync("answer", str, until=until)
        except SignalTimeout:
            return "too late"

    answered, unanswered = await t.runtime.enqueue_many([flow.call(), flow.call()])
    await t.advance(timedelta(days=1))
    await t.drain()
    assert (await t.runtime.jobs.explain(answered.id)).until == until
    await answered.signal("answer", "yes")
    await t.advance(timedelta(days=1))
    await t.drain()
    assert [await answered.result(0), await unanswered.result(0)] == ["yes", "too late"]


async def test_a_producer_without_the_task_gives_it_the_tasks_deadline(t, db):
    @t.runtime.task(context=True, deadline=60)
    async def flow(ctx: Context) -> None:
        await ctx.wait("never")

    await t.drain()
    handle = await db.runtime().enqueue(Call("flow"))
    await t.advance(3600)
    await t.drain()
    assert (await handle.job()).deadline == t.now + timedelta(seconds=60)


async def test_bad_deadlines_are_refused(t):
    task = t.runtime.task(lambda: None, name="task")
    for deadline in (0, -1, "soon", t.now.replace(tzinfo=None)):
        with pytest.raises(InvalidInput, match="deadline"):
            task.using(deadline=deadline)
    with pytest.raises(InvalidInput, match="one deadline"):
        t.runtime.schedule("nightly", task.using(deadline=t.now).call(), every=60)
