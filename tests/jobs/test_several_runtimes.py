"""A task that several runtimes include is never used on one that was not meant."""

import asyncio

import pytest

from queue_runtime import ConfigurationError, Runtime, Tasks
from queue_runtime.testing import harness
from tests.support import databases
from tests.support.waiting import soon


@pytest.fixture
def tasks():
    return Tasks()


@pytest.fixture
def echo(tasks):
    return tasks.task(lambda value: value, name="echo")


@pytest.fixture
def application(tasks, tmp_path):
    """Makes a runtime with a SQLite file of its own."""

    def make(name):
        (tmp_path / name).mkdir(exist_ok=True)
        runtime = databases.SQLite(tmp_path / name).runtime()
        runtime.include(tasks)
        return runtime

    return make


@pytest.fixture
def tenants(db, tasks, application):
    acme = db.runtime()
    acme.include(tasks)
    return acme, application("globex")


async def values(runtime):
    return [job.args["value"] for job in await runtime.jobs.list(kinds=["echo"])]


async def test_a_block_selects_its_runtime_for_enqueues_and_handles(tenants, echo):
    acme, globex = tenants
    async with globex.worker():
        async with acme.worker():
            ours = await echo.enqueue("acme")
        theirs = await echo.enqueue("globex")
        assert ours.id == theirs.id
        assert await soon(echo.handle(theirs.id).result()) == "globex"
        async with acme.worker():
            assert await soon(echo.handle(ours.id).result()) == "acme"


async def test_concurrent_blocks_and_the_tasks_that_outlive_them_keep_their_own(tenants, echo):
    together, left = asyncio.Barrier(2), asyncio.Event()

    async def afterwards(name):
        await left.wait()
        await echo.enqueue(f"{name} later")

    async def request(runtime, name):
        async with runtime:
            await together.wait()
            await echo.enqueue(name)
            await asyncio.to_thread(echo.enqueue_sync, name)
            return asyncio.create_task(afterwards(name))

    later = await asyncio.gather(*map(request, tenants, "ab"))
    left.set()
    await asyncio.gather(*later)
    assert [await values(runtime) for runtime in tenants] == [[n, n, f"{n} later"] for n in "ab"]


def test_a_blocking_block_selects_its_runtime(tenants, echo):
    acme, globex = tenants
    for block in (acme.open_sync, acme.worker_sync):
        with block():
            echo.enqueue_sync("acme")
    assert (acme.jobs.count_sync(), globex.jobs.count_sync()) == (2, 0)
    with pytest.raises(ConfigurationError, match="which one is meant"):
        echo.enqueue_sync("nobody")


async def test_a_job_uses_its_own_runtime_unless_it_enters_another(tenants, tasks, echo):
    acme, globex = tenants

    @tasks.task
    async def forward() -> None:
        await echo.enqueue("own")
        async with globex:
            await echo.enqueue("other")

    await acme.enqueue(forward.call())
    async with globex:
        await acme.work(until_idle=True)
    assert (await values(acme), await values(globex)) == (["own"], ["other"])


async def test_outside_any_block_it_is_refused_even_while_another_task_has_one(tenants, echo):
    _, globex = tenants
    entered, done = asyncio.Event(), asyncio.Event()

    async def request():
        async with globex:
            entered.set()
            await done.wait()

    elsewhere = asyncio.create_task(request())
    await entered.wait()
    with pytest.raises(ConfigurationError, match="2 runtimes include this task"):
        await echo.enqueue("nobody")
    with pytest.raises(ConfigurationError, match="2 runtimes include this task"):
        echo.handle(1)
    done.set()
    await elsewhere
    assert await values(globex) == []


async def test_each_test_can_build_an_application_of_its_own(application, echo):
    for name in ("dropped", "also dropped"):
        runtime = application(name)
        await echo.enqueue(name)
        assert await values(runtime) == [name]

    async def lifespan(runtime, started, stop):
        async with runtime:
            started.set()
            await stop.wait()

    del runtime
    kept = []
    for name in ("closed", "also closed"):
        kept.append(application(name))
        started, stop = asyncio.Event(), asyncio.Event()
        serving = asyncio.create_task(lifespan(kept[-1], started, stop))
        await started.wait()
        await echo.enqueue(name)
        stop.set()
        await serving
        assert await values(kept[-1]) == [name]


async def test_runtimes_on_one_queue_need_no_choice(application, echo):
    first, _ = application("shared"), application("shared")
    await echo.enqueue("either")
    assert await values(first) == ["either"]


async def test_the_harness_selects_its_runtime_on_every_thread(tasks, application, echo):
    (tested := Runtime()).include(tasks)
    real = application("real")
    async with harness(tested) as t:
        await asyncio.get_running_loop().run_in_executor(None, echo.enqueue_sync, "test")
        assert len(await t.enqueued(echo)) == 1
    assert await values(real) == []
