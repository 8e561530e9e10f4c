from queue_runtime import Discard, Retry, Snooze
from tests.support.handlers import Blocker
from tests.support.waiting import soon


async def test_events_tell_a_jobs_story(runtime):
    script = [Snooze(0), Retry(0), None, Discard()]

    @runtime.task
    async def act(n: int) -> int:
        if error := script.pop(0):
            raise error
        return n

    async with runtime.events() as events:
        handle = await act.enqueue(7)
        await runtime.work(until_idle=True)
        await runtime.jobs.retry(handle.id)
        await runtime.work(until_idle=True, leader=False)
    heard = [event async for event in events]
    assert [event.type.removeprefix("job_") for event in heard if event.type != "job_started"] == [
        "leader_elected",
        "snoozed",
        "failed",
        "completed",
        "leader_resigned",
        "discarded",
    ]
    assert sum(event.type == "job_started" for event in heard) == 4
    completed = next(event for event in heard if event.type == "job_completed")
    assert (completed.job.args, completed.job.result, completed.queue) == ({"n": 7}, 7, "default")
    assert completed.duration >= 0


async def test_pauses_and_releases_are_events(runtime):
    blocker = Blocker(runtime)
    async with runtime.worker(grace=0, leader=False) as worker:
        await blocker.start()
        async with runtime.events() as events:
            await runtime.queues.pause("default")
            assert (await soon(anext(events))).type == "queue_paused"
            await runtime.queues.resume("default")
            assert (await soon(anext(events))).type == "queue_resumed"
            await worker.stop()
            assert (await soon(anext(events))).type == "job_released"


async def test_a_slow_reader_is_told_what_it_lost(runtime):
    @runtime.task
    async def nothing(): ...

    await runtime.enqueue_many([nothing.call()] * 50)
    async with runtime.events(buffer=10) as events:
        await runtime.work(until_idle=True, leader=False)
    notice, *rest = [event async for event in events]
    assert (notice.type, notice.lost, len(rest)) == ("events_lost", 90, 10)
