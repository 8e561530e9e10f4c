"""Why a job is not running."""

import asyncio
from datetime import timedelta

from queue_runtime import Call, Constant, Discard
from tests.support.waiting import reaches


async def says(t, handle, reason, words):
    why = await t.runtime.jobs.explain(handle.id)
    assert why.reason == reason, why
    assert str(why).startswith(f"Job {handle.id} ")
    assert words in str(why)
    return why


async def test_a_job_that_is_not_due_or_paused(t):
    handle = await t.runtime.enqueue(Call("k", delay=60))
    due = t.now + timedelta(seconds=60)
    assert (await says(t, handle, "not_due", f"{due:%Y-%m-%d %H:%M:%S} UTC")).until == due
    await t.runtime.jobs.pause(handle.id)
    await says(t, handle, "job_paused", "until someone resumes it")


async def test_a_job_that_is_backing_off_or_has_ended(t):
    @t.runtime.task(backoff=Constant(30))
    async def work(does: str) -> None:
        if does != "succeed":
            raise Discard("no good") if does == "discard" else KeyError("customer")

    calls = map(work.call, ["fail", "succeed", "discard", "cancel"])
    failed, completed, discarded, cancelled = await t.runtime.enqueue_many(calls)
    await cancelled.cancel()
    await t.drain(raise_errors=False)
    why = await says(t, failed, "backing_off", "attempt 1 failed: KeyError: 'customer'")
    assert why.until == t.now + timedelta(seconds=30)
    await says(t, completed, "completed", "completed at")
    await says(t, discarded, "discarded", "no good")
    await says(t, cancelled, "cancelled", "was cancelled at")


async def test_a_due_job_that_no_worker_will_take(t):
    @t.runtime.task
    async def known() -> None: ...

    handle = await t.runtime.enqueue(Call("unknown", queue="q"))
    async with t.runtime.worker():
        await says(t, handle, "no_worker", "no live worker serves queue 'q'")
    async with t.runtime.worker(["q"], leader=False):
        await says(t, handle, "unknown_kind", "has the task 'unknown'")
        delayed = await known.using(queue="q", delay=1).enqueue()
        await t.advance(1)
        await says(t, delayed, "no_leader", "leader=False")
        await t.runtime.queues.pause("q")
        await says(t, handle, "queue_paused", "queue 'q', which is paused")
        await t.runtime.queues.resume("q")
    await says(t, handle, "no_worker", "no live worker")


async def test_a_running_job_and_those_that_wait_for_its_slot_or_group(t):
    @t.runtime.task
    async def hang() -> None:
        await asyncio.Event().wait()

    async with t.runtime.worker(concurrency=1, grace=0) as worker:
        running = await hang.using(group="g").enqueue()
        await reaches(running, "running")
        await says(t, running, "running", f"on worker {worker.id} (attempt 1 of 20)")
        await says(t, await hang.enqueue(), "slots_busy", "(1 in all)")
        behind = await hang.using(group="g").enqueue()
        assert (await says(t, behind, "group", "in group 'g'")).blocked_by == running.id
        parent = await t.runtime.enqueue(hang.call().with_children(hang.call(), hang.call()))
        await says(t, parent, "children", "2 of its 2 children")


async def test_a_job_that_is_about_to_start_or_whose_worker_has_died(db, t):
    @t.runtime.task
    async def work() -> None: ...

    async with t.runtime.worker(leader=False):
        pass
    db.sql("UPDATE queue_runtime_workers SET stopped = NULL")  # alive, and slow to claim
    handle = await work.enqueue()
    await says(t, handle, "ready", "at any moment")
    db.sql("UPDATE queue_runtime_jobs SET state = 'running', worker = 'dead', attempt = 1")
    await says(t, handle, "running", "no longer alive; a leader will rescue it")
