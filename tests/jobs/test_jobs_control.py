"""What an operator can do to jobs."""

import asyncio
from datetime import timedelta

import pytest

from queue_runtime import (
    Call,
    Constant,
    InvalidInput,
    JobCancelled,
    JobNotFound,
    JobStateError,
    Snooze,
    State,
)
from tests.support.transactions import application, someone_waits
from tests.support.waiting import eventually, reaches, soon


@pytest.fixture
def jobs(t):
    return t.runtime.jobs


@pytest.fixture
def divide(t):
    @t.runtime.task(max_attempts=1, backoff=Constant(60))
    async def divide(by: int) -> float:
        return 1 / by

    return divide


@pytest.fixture
async def running(t):
    """A job of the kind `hang`, which runs until it is cancelled."""

    @t.runtime.task(queue="slow")
    async def hang() -> None:
        await asyncio.Event().wait()

    async with t.runtime.worker(["slow"], grace=0):
        handle = await hang.enqueue()
        await reaches(handle, "running")
        yield handle


async def test_cancel_ends_a_waiting_job_and_leaves_a_final_one(t, jobs, divide):
    done = await divide.enqueue(1)
    await t.drain()
    assert (await jobs.cancel(done.id)).state == "completed"
    for options in ({}, {"delay": 5}, {"paused": True}):
        handle = await divide.using(**options).enqueue(1)
        job = await jobs.cancel(handle.id)
        assert (job.state, job.finalized_at) == ("cancelled", t.now)
        with pytest.raises(JobCancelled):
            await handle.result()


async def test_retry_clears_a_cancel_request(jobs, running):
    assert (await jobs.retry(running.id)).state == "running"
    assert (await jobs.cancel(running.id)).cancel_requested
    await reaches(running, "cancelled")
    assert not (await jobs.retry(running.id)).cancel_requested
    await reaches(running, "running", attempt=2, max_attempts=20)


async def test_retry_keeps_the_count_and_grants_one_attempt_if_none_is_left(t, jobs, divide):
    handle = await divide.enqueue(0)
    await t.drain(raise_errors=False)
    job = await jobs.retry(handle.id)
    assert (job.state, job.attempt, job.max_attempts, job.finalized_at) == ("available", 1, 2, None)
    assert await jobs.retry(handle.id) == job
    await t.drain(raise_errors=False)
    job = await handle.job()
    assert (job.state, [error.attempt for error in job.errors]) == ("discarded", [1, 2])


async def test_retry_runs_a_delayed_backing_off_or_completed_job_now(t, jobs, divide):
    calls = [divide.using(delay=60).call(1), divide.using(max_attempts=5).call(0), divide.call(1)]
    handles = await t.runtime.enqueue_many(calls)
    await t.drain(raise_errors=False)
    await t.advance(1)
    for handle in handles:
        job = await jobs.retry(handle.id)
        assert (job.state, job.run_at, job.result) == ("available", t.now, None)


@pytest.mark.parametrize("action", ["retry", "clone"])
async def test_corrected_arguments_are_checked_and_then_used(t, jobs, divide, action):
    failed = await divide.enqueue(0)
    await t.drain(raise_errors=False)
    before = await failed.job()
    for wrong, message in (({"by": "two"}, "Expected `int`"), ({}, "missing"), ([2], "a mapping")):
        with pytest.raises(InvalidInput, match=message):
            await getattr(jobs, action)(failed.id, wrong)
    assert await jobs.list() == [before]
    job = await getattr(jobs, action)(failed.id, {"by": 2})
    await t.drain()
    assert await divide.handle(job.id).result() == 0.5


async def test_a_retried_job_goes_to_the_back_of_its_group_unless_its_tree_is_in_line(t, jobs):
    ran = []

    @t.runtime.task
    async def work(name: str) -> None:
        ran.append(name)

    g, h = work.using(group="g").call, work.using(group="h").call
    trees = [g("a").with_children(h("a's child")), h("b").with_children(g("b's child"))]
    alone, first, _ = await t.runtime.enqueue_many([h("alone"), *trees])
    (child,) = await jobs.list(parent_id=first.id)
    for id in (alone.id, child.id):
        await jobs.cancel(id)
        await jobs.retry(id)
    await t.drain(repair=False)
    assert ran == ["a's child", "a", "b's child", "b", "alone"]


async def test_a_clone_is_a_fresh_job_and_the_original_stays(t, jobs, divide):
    options = {"queue": "q", "priority": 3, "tags": ["x"], "metadata": {"a": 1}, "group": "g"}
    handle = await divide.using(**options).enqueue(0)
    await t.drain(raise_errors=False)
    original = await handle.job()
    await t.advance(5)
    clone = await jobs.clone(handle.id)
    assert {name: getattr(clone, name) for name in options} == options
    assert (clone.args, clone.attempt, clone.errors, clone.created_at) == ({"by": 0}, 0, [], t.now)
    with pytest.raises(JobStateError, match="only a finished job can be cloned"):
        await jobs.clone(clone.id)
    await t.drain(raise_errors=False)
    assert ((await jobs.get(clone.id)).attempt, await handle.job()) == (1, original)


async def test_update_changes_only_what_it_is_given(t, jobs):
    id = (await t.runtime.enqueue(Call("k", {"a": 1}, tags=["old"], priority=1))).id
    later = t.now + timedelta(hours=1)
    job = await jobs.update(id, run_at=later, max_attempts=3, tags=["new"])
    assert (job.state, job.run_at, job.max_attempts, job.tags) == ("scheduled", later, 3, ["new"])
    assert (job.priority, job.args) == (1, {"a": 1})
    job = await jobs.update(id, run_at=t.now, priority=0, tags=[])
    assert (job.state, job.priority, job.max_attempts, job.tags) == ("available", 0, 3, [])
    with pytest.raises(InvalidInput, match="max_attempts must be"):
        await jobs.update(id, max_attempts=0)
    await jobs.cancel(id)
    assert (await jobs.update(id, run_at=later)).state == "cancelled"


async def test_a_metadata_merge_is_shallow_and_keeps_nulls(t, jobs):
    handle = await t.runtime.enqueue(Call("k", metadata={"a": {"x": 1}, "b": 2, "c": 3}))
    job = await jobs.update(handle.id, metadata={"a": {"y": None}, "b": None, "d\0": 2**70})
    assert job.metadata == {"a": {"y": None}, "b": None, "c": 3, "d\0": 2**70}


async def test_concurrent_metadata_merges_lose_no_key(jobs, running):
    await asyncio.gather(*(jobs.update(running.id, metadata={str(n): n}) for n in range(8)))
    await running.cancel()
    assert (await reaches(running, "cancelled")).metadata == {str(n): n for n in range(8)}


async def test_a_paused_job_waits_for_resume_and_keeps_its_due_time(t, jobs, divide):
    ready, delayed = await divide.enqueue(1), await divide.using(delay=60).enqueue(1)
    for handle in (ready, delayed):
        assert ((job := await jobs.pause(handle.id)).state, job.paused) == ("pending", True)
    await t.drain()
    assert [(await jobs.resume(h.id)).state for h in (ready, delayed)] == ["available", "scheduled"]


async def test_delete_gives_the_job_and_wakes_those_who_wait_for_it(t, jobs):
    handle = await t.runtime.enqueue(Call("k", {"a": 1}))
    waiting = asyncio.create_task(handle.result())
    assert (await jobs.delete(handle.id)).args == {"a": 1}
    with pytest.raises(JobNotFound):
        await soon(waiting)


async def test_a_running_job_is_never_deleted_reaped_or_given_other_arguments(t, jobs, running):
    for change in (jobs.delete(running.id), jobs.retry(running.id, {})):
        with pytest.raises(JobStateError, match=f"job {running.id} is running"):
            await change
    await t.runtime.enqueue(Call("hang", delay=60))
    assert await jobs.delete_many(states=list(State)) == 1
    assert await jobs.reap("hang", lambda batch: [False] * len(batch)) == 0
    assert (await running.job()).state == "running"


async def test_bulk_changes_cover_many_batches_and_count_what_changed(t, jobs):
    await t.runtime.enqueue_many([Call("many")] * 1100 + [Call("other")])
    assert await jobs.cancel_many(kinds=["many"]) == 1100
    assert await jobs.cancel_many(kinds=["many"]) == 0
    assert await jobs.retry_many(queues=["default"], states=["cancelled"]) == 1100
    assert await jobs.delete_many(kinds=[]) == 0
    assert await jobs.delete_many(kinds=["many"]) == 1100
    assert [(job.kind, job.state) for job in await jobs.list()] == [("other", "available")]


async def test_a_bulk_change_with_no_filter_is_refused(jobs):
    for change in (jobs.cancel_many, jobs.retry_many, jobs.delete_many):
        for filter in ({}, {"kinds": None}, {"metadata": {}}):
            with pytest.raises(InvalidInput, match=r"needs a filter|matches every job"):
                await change(**filter)


async def test_a_bulk_change_commits_around_a_locked_job_and_then_checks_it_again(postgres):
    async with postgres.runtime() as runtime, application(postgres) as app:
        locked, *_ = await runtime.enqueue_many([Call("k")] * 3)
        await runtime.jobs.update(locked.id, priority=1, tx=app.tx)
        deleting = asyncio.create_task(runtime.jobs.delete_many(priorities=[0]))
        await eventually(lambda: someone_waits(postgres))
        assert await runtime.jobs.count() == 1
        await app.commit()
        assert (await soon(deleting), await runtime.jobs.count()) == (2, 1)


async def test_reap_asks_in_batches_and_deletes_only_that_kinds_orphans(t, jobs):
    sizes = []

    async def exists(batch):
        sizes.append(len(batch))
        return [job.args["user"] % 2 == 0 for job in batch]

    handles = await t.runtime.enqueue_many(Call("mail", {"user": n}) for n in range(600))
    await jobs.cancel_many(ids=[handle.id for handle in handles[:10]])
    await t.runtime.enqueue(Call("mail", {"user": 1}).with_children(Call("other", {"user": 1})))
    assert (await jobs.reap("mail", exists), sizes) == (301, [500, 101])
    assert {job.args["user"] % 2 for job in await jobs.list(kinds=["mail"], limit=600)} == {0}
    (other,) = await jobs.list(kinds=["other"])
    assert (other.state, other.parent_id) == ("available", None)


async def test_reap_deletes_nothing_on_an_answer_that_could_be_misread(t, jobs):
    await t.runtime.enqueue_many([Call("mail")] * 2)
    for answer in (None, False, [False], [0, 1], [None, None], {True, False}):
        with pytest.raises(InvalidInput, match="True or False for each job"):
            await jobs.reap("mail", lambda batch, answer=answer: answer)
    assert await jobs.count() == 2


async def test_a_retry_makes_a_paused_job_due_and_leaves_it_paused(t, jobs, divide):
    job = await divide.using(delay=3600, paused=True).enqueue(2)
    assert (await jobs.retry(job.id)).state == "pending"
    assert (await jobs.resume(job.id)).state == "available"


async def test_a_job_that_snoozed_after_a_failure_is_still_scheduled_after_a_pause(t, jobs):
    endings = [Snooze(3600), ConnectionError()]

    @t.runtime.task(backoff=Constant(60))
    async def work() -> None:
        raise endings.pop()

    job = await work.enqueue()
    for state in ("retryable", "scheduled"):
        await t.drain(raise_errors=False)
        await jobs.pause(job.id)
        assert (await jobs.resume(job.id)).state == state
        await t.advance(60)
