import asyncio
from unittest.mock import patch

import pytest

from queue_runtime import Call, InvalidInput, JobNotFound
from queue_runtime_drivers.sqlite.database import SQLiteDatabase
from tests.support.processes import output_of
from tests.support.waiting import eventually, reaches, soon


async def test_a_result_reaches_another_process(runtime, processes):
    @runtime.task
    async def add(a: int, b: int) -> int:
        return a + b

    async with runtime.worker():
        source = 'say(asyncio.run(Runtime().enqueue_sync(Call("add", {"a": 2, "b": 3})).result()))'
        assert await output_of(await processes.script(source)) == "5\n"


async def test_a_timeout_says_why_and_leaves_the_job_alone(runtime):
    ping = runtime.task(lambda: "pong", name="ping")
    handle = await ping.enqueue()
    with pytest.raises(TimeoutError, match=r"no live worker serves|jobs\.explain"):
        await handle.result(timeout=0.01)
    await runtime.work(until_idle=True)
    assert await handle.result(timeout=0) == "pong"


async def test_waiting_with_no_worker_is_logged(runtime, caplog):
    waiting = asyncio.create_task((await runtime.enqueue(Call("orphan"))).result())
    await eventually(lambda: "no live worker serves queue 'default'" in caplog.text)
    waiting.cancel()


async def test_a_job_that_is_deleted_meanwhile_is_not_found(runtime):
    handle = await runtime.enqueue(Call("orphan"))
    waiting = asyncio.create_task(handle.result())
    await reaches(handle, "available")
    await runtime.jobs.delete(handle.id)
    with pytest.raises(JobNotFound, match=f"job {handle.id} does not exist"):
        await soon(waiting)


@pytest.mark.long
async def test_ten_thousand_waiters_share_their_queries(sqlite):
    runtime = sqlite.runtime()

    @runtime.task
    async def echo(n: int) -> int:
        return n

    async with runtime:
        handles = await runtime.enqueue_many(map(echo.call, range(10_000)))
        with patch.object(
            SQLiteDatabase, "run", autospec=True, side_effect=SQLiteDatabase.run
        ) as run:
            waiting = asyncio.gather(*(handle.result() for handle in handles))
            await runtime.work(until_idle=True)
            assert await soon(waiting) == list(range(10_000))
    assert 0 < run.call_count < 2500


async def test_a_tasks_handle_never_gives_another_tasks_result(runtime):
    payroll = runtime.task(lambda: "salaries", name="payroll", aliases=["wages"])
    export = runtime.task(lambda: "public", name="export")
    job = await runtime.enqueue(Call("wages"))
    await runtime.work(until_idle=True)
    assert await payroll.handle(job.id).result() == "salaries"
    with pytest.raises(InvalidInput, match="belongs to the task 'payroll'"):
        await export.handle(job.id).result()
