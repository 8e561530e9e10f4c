"""One job per tick, on the real clock, whatever happens to the workers."""

import asyncio
from datetime import timedelta
from itertools import pairwise

from queue_runtime import Call
from tests.support.processes import line_from
from tests.support.waiting import eventually

EVERY = timedelta(seconds=0.2)

WORKER = """
    runtime = Runtime()
    runtime.schedule("s", Call("tick"), every=0.2, missed="all")

    async def main():
        async with runtime.worker(lease=0.6, poll_interval=0.05) as worker:
            say("ready")
            # Waiting for idleness makes a worker fire schedules, whether or not it leads.
            await worker.wait(until_idle=sys.argv[1] == "rival")
            await worker.wait()

    asyncio.run(main())
"""


async def more_ticks(runtime, count):
    wanted = await runtime.jobs.count() + count

    async def reached():
        return await runtime.jobs.count() >= wanted

    await eventually(reached)


async def gaps(runtime):
    due = sorted(job.run_at for job in await runtime.jobs.list(limit=10_000))
    return {later - earlier for earlier, later in pairwise(due)}


async def test_three_processes_with_a_resignation_and_a_crash_give_one_job_per_tick(
    runtime, processes
):
    workers = [await processes.script(WORKER, role) for role in ("plain", "plain", "rival")]
    await asyncio.gather(*map(line_from, workers))
    await more_ticks(runtime, 2)
    await eventually(runtime.workers.request_resign)
    await more_ticks(runtime, 2)
    leader = await eventually(runtime.workers.leader)
    next(worker for worker in workers if worker.pid == leader.pid).kill()
    await more_ticks(runtime, 4)
    assert await gaps(runtime) == {EVERY}


async def test_workers_that_all_act_as_leader_fire_each_tick_once(db, runtime):
    async with db.runtime().worker() as a, db.runtime().worker() as b, runtime.worker() as c:
        for worker in (a, b, c):
            await worker.wait(until_idle=True)
        await runtime.schedules.put("s", Call("tick"), every=EVERY / 2, missed="all")
        await more_ticks(runtime, 6)
    assert await gaps(runtime) == {EVERY / 2}
