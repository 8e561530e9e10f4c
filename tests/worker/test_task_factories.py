"""A worker runs on the application's event loop, with whichever task factory that has."""

import asyncio

import pytest

from queue_runtime import Constant, Context, ProcessPool
from tests.processes import handlers
from tests.support.eager import eager_task_factory
from tests.support.handlers import Blocker
from tests.support.waiting import reaches, soon


def wrapped_eager_factory(loop, coroutine, **options):
    """As an error tracker wraps the factory that it finds."""

    async def traced():
        return await coroutine

    task = eager_task_factory(loop, traced(), **options)
    task.add_done_callback(lambda _: coroutine.close())
    return task


@pytest.fixture(params=[eager_task_factory, wrapped_eager_factory], ids=["eager", "wrapped"])
async def factory(request):
    loop = asyncio.get_running_loop()
    loop.set_task_factory(request.param)
    yield request.param
    loop.set_task_factory(None)


async def test_every_kind_of_job_runs_when_tasks_start_eagerly(factory, db):
    runtime, begun = db.runtime(), []
    blocker = Blocker(runtime)

    @runtime.task
    async def instant(n: int) -> int:
        return n

    @runtime.task(context=True, backoff=Constant(0))
    def flaky(ctx: Context) -> int:
        assert ctx.job.attempt == 2
        return ctx.step_sync("one", lambda: 1)

    @runtime.task(context=True)
    async def flow(ctx: Context) -> int:
        steps = await asyncio.gather(ctx.step("a", int, "2"), ctx.step("b", asyncio.sleep, 0, 3))
        return sum(steps) + await ctx.run("child", instant.call(4)) + await ctx.wait("go", int)

    async def begin():
        begun.append(True)

    task = asyncio.create_task(begin())
    assert begun and task.done()

    async with runtime, runtime.worker(grace=0) as worker:
        handles = await asyncio.gather(*(instant.using(group="g").enqueue(n) for n in range(5)))
        handles += [await flaky.enqueue(), await flow.enqueue()]
        await handles[-1].signal("go", 5)
        results = await soon(asyncio.gather(*(handle.result() for handle in handles)))
        assert results == [0, 1, 2, 3, 4, 1, 14]
        await reaches(await blocker.task.using(timeout=0.01, max_attempts=1).enqueue(), "discarded")
        interrupted = await blocker.start()
        assert worker.health().ok
    await reaches(interrupted, "available", attempt=0)


@pytest.mark.parametrize("factory", [eager_task_factory], indirect=True)
async def test_child_processes_run_when_tasks_start_eagerly(factory, sqlite):
    runtime = sqlite.runtime()
    lengths = runtime.batch(process=True)(handlers.lengths)
    async with runtime.worker(process_pool=ProcessPool(1)):
        assert await soon((await lengths.enqueue("four")).result()) == 4
