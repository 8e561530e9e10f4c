"""What a release does to make each stored fixture. This runs in that release's own process."""

import asyncio
from contextlib import asynccontextmanager

from queue_runtime import Call, Runtime
from queue_runtime.testing import harness
from tests.support.waiting import eventually, reaches
from tests.upgrades import application
from tests.upgrades.application import JOBS, THEN, World


@asynccontextmanager
async def jobs(url):
    """Its worker is still running jobs when the data is taken, as if it were then killed."""
    runtime, world = Runtime(url), World(upgraded=False)
    runtime.include(application.tasks())
    async with harness(runtime, url, now=THEN):
        await runtime.limits.override("exports", 1)
        await runtime.queues.pause("held")
        await runtime.queues.update("default", retention=7 * 86400, metadata={"team": "a"})
        await runtime.schedules.put("by hand", Call("add", {"a": 50, "b": 50}), every=3000)
        async with runtime.worker(["default", "held"], deps=world, lease=0.5, poll_interval=0.05):
            try:
                await _reach_every_state(runtime)
                yield
            finally:
                world.dumped.set()


async def _reach_every_state(runtime):
    handles = {}
    for name, stored in JOBS.items():
        handles[name] = handle = await runtime.enqueue(application.named(name))
        if name == "cancelled":
            await handle.cancel()
        await reaches(handle, stored.was)
    await handles["asked to stop"].cancel()
    await reaches(handles["between steps"], "running", progress=(1, 2))

    async def children_have_run():
        return await runtime.jobs.count(kinds=["add"], states=["completed"]) == 3

    await eventually(children_have_run)


@asynccontextmanager
async def flows(url):
    """Each flow has gone as far as it can. Nobody serves the queue `later`."""
    from tests.upgrades import workflows  # the first release lacks what it imports

    runtime = Runtime(url)
    runtime.include(workflows.tasks)
    async with harness(runtime, url, now=THEN, deps=World(upgraded=False)) as t:
        await runtime.schedules.put("expiring", workflows.SCHEDULED, every=3000)
        await runtime.enqueue_many([call for call, _ in workflows.calls().values()])
        await asyncio.wait_for(t.drain(["default"], raise_errors=False), 60)
        await runtime.jobs.signal_many("early", "early", kinds=["flow"])
        await asyncio.wait_for(t.drain(["default"], raise_errors=False), 60)
        yield


@asynccontextmanager
async def idle_worker(url):
    """In the first release. While it lives, the second holds back all that it would mishandle."""
    runtime = Runtime(url)
    runtime.task(lambda: None, name="nothing")
    async with harness(runtime, url, now=THEN), runtime.worker(["nowhere"], leader=False):
        yield
        # This release erases what a job waits for, if it does not know the reason.
        for job in await runtime.jobs.list(states=["pending"], limit=1000):
            if job.id % 2:
                await runtime.jobs.pause(job.id)
                await runtime.jobs.resume(job.id)
