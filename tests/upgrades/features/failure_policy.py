"""Deadlines, a call's timeout and `on_discard`, also from a schedule."""

import asyncio
from datetime import timedelta

from queue_runtime import Call, Discard, Job, Tasks
from tests.support.waiting import eventually, reaches, soon

tasks = Tasks()


@tasks.task
async def hopeless() -> None:
    raise Discard


@hopeless.on_discard
async def mourn(job: Job) -> int:
    return job.id


async def use(runtime):
    calls = [Call("echo", expires=3600), Call("echo", timeout=60), hopeless.call()]
    *others, discarded = await runtime.enqueue_many(calls)
    stale = await runtime.enqueue(Call("echo", expires=0.001))
    await runtime.schedules.put("expiring", Call("echo"), every=1)
    ticking = await runtime.schedules.put(
        "expiring", Call("echo", expires=3600, tags=["tick"]), every=1
    )
    assert ticking.next_run_at < await runtime.database.now() + timedelta(seconds=2)
    await runtime.schedules.pause("expiring")
    await runtime.schedules.resume("expiring")
    await asyncio.sleep(1.1)  # a tick, which a released leader would fire without its deadline
    assert not await runtime.jobs.count(tags_all=["tick"])

    yield [*others, discarded]

    expired = await reaches(stale, "cancelled")  # by the leader, or by a worker that claimed it
    assert expired.attempt == 0 and expired.errors[-1].message.startswith("expired")
    for handle in others:
        await soon(handle.result())
    (hook,) = await eventually(lambda: runtime.jobs.list(kinds=[mourn.name]))
    assert await soon(mourn.handle(hook.id).result()) == discarded.id
    await eventually(lambda: runtime.jobs.count(tags_all=["tick"], states=["completed"]))
    await runtime.schedules.delete("expiring")
