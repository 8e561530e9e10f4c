import asyncio
import gc
import threading
import weakref

import pytest

from queue_runtime import ConfigurationError, Context, current_job
from tests.support.transactions import application
from tests.support.waiting import eventually, reaches, soon


async def test_a_handler_sees_its_job_and_the_workers_deps(runtime):
    @runtime.task(context=True)
    async def look(ctx: Context[dict], n: int) -> list:
        assert current_job() == ctx.job
        return [ctx.deps["answer"], ctx.job.state, ctx.job.attempt, ctx.job.args, ctx.job.tags]

    handle = await look.using(tags=["a"]).enqueue(1)
    await runtime.work(until_idle=True, deps={"answer": 42})
    assert await handle.result() == [42, "running", 1, {"n": 1}, ["a"]]
    assert current_job() is None


async def test_awaited_progress_and_metadata_are_stored_at_once(runtime):
    @runtime.task(context=True, max_attempts=1)
    async def report(ctx: Context) -> None:
        await ctx.progress(1, 4)
        await ctx.update_metadata({"stage": "one"}, cleared=None)
        job = await runtime.jobs.get(ctx.job.id)
        assert (job.progress.done, job.progress.total) == (1, 4)
        assert job.metadata == {"user": 7, "stage": "one", "cleared": None}

    handle = await report.using(metadata={"user": 7, "cleared": 1}).enqueue()
    await runtime.work(until_idle=True)
    await handle.result()


@pytest.mark.parametrize("reporters", [1, 4])
async def test_an_awaited_report_is_stored_whatever_other_report_is_under_way(runtime, reporters):
    """Even a lone reporter has company: the worker stores reports in the background too."""

    async def count(ctx, key):
        for n in range(200 // reporters):
            await ctx.update_metadata({key: n})
            assert (await runtime.jobs.get(ctx.job.id)).metadata.get(key) == n

    @runtime.task(context=True, max_attempts=1)
    async def report(ctx: Context) -> None:
        await asyncio.gather(*(count(ctx, str(key)) for key in range(reporters)))

    handle = await report.enqueue()
    await runtime.work(until_idle=True)
    await handle.result()


async def test_a_report_does_not_wait_for_a_lock_on_its_job_and_is_stored_after_it(postgres):
    async with postgres.runtime() as runtime, application(postgres) as app:

        @runtime.task(context=True, max_attempts=1)
        async def report(ctx: Context) -> None:
            await app.execute("SELECT 1 FROM queue_runtime_jobs FOR UPDATE")
            await soon(ctx.progress(1, 2))
            assert (await handle.job()).progress is None
            await app.commit()
            await reaches(handle, "running", progress=(1, 2))

        handle = await report.enqueue()
        await runtime.work(until_idle=True)
        await handle.result()


async def test_progress_from_a_thread_is_stored_while_it_runs_and_with_its_outcome(runtime):
    seen = threading.Event()

    @runtime.task(context=True, max_attempts=1)
    def report(ctx: Context) -> None:
        ctx.progress(1, 2)
        seen.wait(30)
        ctx.progress(2, 2)
        ctx.update_metadata(last=True)
        raise ValueError

    async with runtime.worker():
        handle = await report.enqueue()
        await reaches(handle, "running", progress=(1, 2))
        seen.set()
        job = await reaches(handle, "discarded")
    assert (job.progress, job.metadata) == ((2, 2), {"last": True})


async def test_a_stale_holder_cannot_report(db, runtime):
    reported = asyncio.Event()

    @runtime.task(context=True)
    async def stale(ctx: Context) -> None:
        db.sql("UPDATE queue_runtime_jobs SET token = token + 1, worker = 'another'")
        try:
            await ctx.progress(1, 2)
        finally:
            reported.set()

    async with runtime.worker(leader=False):
        handle = await stale.enqueue()
        await eventually(reported.is_set)
    assert (await handle.job()).progress is None


async def test_a_finished_attempt_is_freed_without_the_garbage_collector(runtime, request):
    attempts = weakref.WeakSet()

    @runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        attempts.add(ctx._attempt)
        await ctx.step("only", asyncio.sleep, 0)

    gc.disable()
    request.addfinalizer(gc.enable)
    async with runtime.worker():
        for _ in range(20):
            await soon((await flow.enqueue()).result())
        assert len(attempts) < 5


def test_a_context_parameter_and_the_option_go_together(sqlite):
    async def wants(ctx: Context): ...
    async def lacks(): ...

    with pytest.raises(ConfigurationError, match="needs context=True"):
        sqlite.runtime().task(wants)
    with pytest.raises(ConfigurationError, match="first parameter"):
        sqlite.runtime().task(context=True)(lacks)
