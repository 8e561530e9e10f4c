"""How a child process ends, and what that costs."""

import psutil
import pytest

from queue_runtime import Call, ProcessPool
from tests.processes import handlers
from tests.support.waiting import eventually, reaches, soon

ONE = ProcessPool(size=1)
on_sqlite = pytest.mark.parametrize("db", ["sqlite"], indirect=True)


async def family_in(path):
    """The child, its watchdog, and a daemon that it started."""
    await eventually(path.exists)
    return [psutil.Process(int(pid)) for pid in path.read_text().split()]


def is_alive(process):
    try:
        return process.is_running() and process.status() != "zombie"
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("db", "how", "error"),
    [
        ("postgres", "segfault", "killed by SIGSEGV"),
        ("sqlite", "exit", "exited with code 3"),
        ("sqlite", "killed", "killed by SIGKILL, as when the system runs out of memory"),
        ("sqlite", "watchdog killed", "killed by SIGKILL"),
        ("postgres", "grow", "more than max_memory (209,715,200 bytes)"),
    ],
    indirect=["db"],
)
async def test_a_death_fails_that_job_alone_and_names_its_cause(runtime, how, error):
    end = runtime.task(handlers.end, process=True, context=True, max_attempts=1)
    before, culprit, after = await runtime.enqueue_many(map(end.call, ["well", how, "well"]))
    async with runtime.worker(process_pool=ProcessPool(1, max_memory=200 * 2**20)) as worker:
        job = await reaches(culprit, "discarded", metadata={"reached": how})
        await reaches(before, "completed")
        await reaches(after, "completed")
        assert worker.health().ok
    assert job.errors[0].message.startswith("ProcessDied") and error in job.errors[0].message
    assert how != "segfault" or "in string_at" in job.errors[0].traceback


@pytest.mark.parametrize(
    ("db", "how"),
    [("sqlite", "timeout"), ("postgres", "cancel"), ("sqlite", "grace")],
    indirect=["db"],
)
async def test_a_stop_kills_the_child_with_all_that_it_started(runtime, tmp_path, how):
    hang = runtime.task(handlers.hang, process=True, timeout=2 if how == "timeout" else None)
    async with runtime.worker(process_pool=ONE) as worker:
        handle = await hang.enqueue(tmp_path / "pids")
        family = await family_in(tmp_path / "pids")
        if how == "timeout":
            (error,) = (await reaches(handle, "retryable")).errors
            assert "timed out after 2 s" in error.message and "in hang" in error.traceback
        elif how == "cancel":
            await handle.cancel()
            await reaches(handle, "cancelled")
        else:
            await worker.stop(0)
            await reaches(handle, "available", attempt=0)
        assert not any(map(is_alive, family))


@on_sqlite
async def test_no_child_outlives_a_killed_worker(runtime, processes, tmp_path):
    await runtime.enqueue(Call("hang", {"pids": str(tmp_path / "pids")}))
    worker = await processes.script("""
        sys.path.insert(0, os.getcwd())
        from tests.processes import handlers

        runtime = Runtime()
        runtime.task(handlers.hang, process=True)

        if __name__ == "__main__":
            asyncio.run(runtime.work(process_pool=ProcessPool(1)))
    """)
    family = await family_in(tmp_path / "pids")
    worker.kill()
    await eventually(lambda: not any(map(is_alive, family)))


@on_sqlite
async def test_a_child_is_replaced_after_its_jobs_or_once_it_has_leaked(runtime):
    leak = runtime.task(handlers.leak, process=True)
    handles = await runtime.enqueue_many(map(leak.call, [0, 0, 0, 100, 100, 0]))
    pool = ProcessPool(1, max_jobs=3, max_memory=290 * 2**20)
    await soon(runtime.work(until_idle=True, process_pool=pool))
    pids = [await handle.result() for handle in handles]
    assert [pids.index(pid) for pid in pids] == [0, 0, 0, 3, 3, 5]


@on_sqlite
async def test_a_child_that_dies_while_idle_costs_no_job_anything(runtime):
    pid = runtime.task(handlers.pid, process=True)
    async with runtime.worker(process_pool=ONE):
        child = psutil.Process(await soon((await pid.enqueue()).result()))
        watchdog = child.parent()
        child.kill()
        await eventually(lambda: not watchdog.is_running())
        await reaches(await pid.enqueue(), "completed", attempt=1)


async def test_pages_that_forks_share_count_once_and_their_own_add_up(runtime):
    fork = runtime.task(handlers.fork, process=True, max_attempts=1)
    sharing, owning = await runtime.enqueue_many([fork.call(80, 0), fork.call(0, 80)])
    await soon(runtime.work(until_idle=True, process_pool=ProcessPool(1, max_memory=220 * 2**20)))
    assert await sharing.result() == [-15] * 3
    assert "more than max_memory" in (await owning.job()).errors[0].message
