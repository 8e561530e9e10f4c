"""Pausing and configuring queues, and the list of workers."""

import os
from datetime import timedelta

import pytest

from queue_runtime import Call, ConcurrencyLimit, Context, Discard, InvalidInput, Snooze
from tests.support.waiting import eventually, reaches, soon


def with_task(runtime):
    @runtime.task
    async def work(fail: bool = False) -> None:
        if fail:
            raise Discard("no good")

    return work


async def test_a_queue_is_listed_once_it_has_a_job_a_setting_or_a_worker(t):
    queues, work = t.runtime.queues, with_task(t.runtime)
    await work.using(queue="finished").enqueue()
    await t.drain()
    await t.runtime.enqueue_many([Call("k", queue="ready"), Call("k", queue="later", delay=60)])
    await queues.pause("paused")
    await queues.resume("never seen")
    await t.advance(5)
    async with t.runtime.worker(["served"]):
        listed = [(queue.name, queue.oldest_wait) for queue in await queues.list()]
    waits = dict.fromkeys(["finished", "later", "paused", "ready", "served"]) | {"ready": 5}
    assert listed == list(waits.items())
    assert not (await queues.get("never seen")).paused


@pytest.mark.parametrize("notify", [pytest.param(True, marks=pytest.mark.listens), False])
async def test_a_pause_holds_every_worker_at_once_and_resume_wakes_them(db, runtime, notify):
    first, second = db.runtime(notify=notify), db.runtime(notify=notify)
    work, _ = with_task(first), with_task(second)
    options = {"lease": 600, "poll_interval": 600 if notify else 0.05}
    async with first.worker(["a", "b"], **options), second.worker(["a", "b"], **options):
        await runtime.queues.pause("a")
        held = await work.using(queue="a").enqueue()
        await soon((await work.using(queue="b").enqueue()).result())
        assert (await held.job()).state == "available"
        await runtime.queues.resume("a")
        await reaches(held, "completed")


async def test_a_pause_of_a_queue_not_yet_seen_outlasts_a_restart(db):
    await db.runtime().queues.pause("default")
    async with db.runtime() as runtime:
        handle = await with_task(runtime).enqueue()
        await soon(runtime.work(until_idle=True))
        assert (await handle.job()).state == "available"


async def test_a_star_means_the_queues_that_exist_and_pausing_twice_keeps_the_time(t):
    queues, first = t.runtime.queues, t.now
    await queues.pause("*")
    await queues.pause("a")
    await t.advance(5)
    await t.runtime.enqueue(Call("k", queue="b"))
    await queues.pause("*")
    await t.runtime.enqueue(Call("k", queue="c"))
    assert [queue.paused_at for queue in await queues.list()] == [first, t.now, None]
    await queues.resume("*")
    assert [queue.paused for queue in await queues.list()] == [False] * 3


async def test_update_merges_metadata_and_leaves_the_rest(runtime):
    queues = runtime.queues
    await queues.pause("q")
    await queues.update("q", retention=timedelta(days=1), metadata={"a": {"x": 1}, "b": 1, "c": 1})
    queue = await queues.update("q", metadata={"a": {"y": 2}, "b": None})
    assert (queue.paused, queue.retention) == (True, timedelta(days=1))
    queue = await queues.update("q", retention=None)
    assert (queue.retention, queue.metadata) == (None, {"a": {"y": 2}, "b": None, "c": 1})
    for name, changes, message in (
        ("*", {}, "stands for all queues"),
        ("q", {"retension": 1}, "did you mean 'retention'"),
        ("q", {"retention": -1}, "retention must be"),
    ):
        with pytest.raises(InvalidInput, match=message):
            await queues.update(name, **changes)


async def test_discarded_jobs_stay_for_ever_unless_their_queue_has_a_retention(t):
    work = with_task(t.runtime)
    for queue in ("for ever", "short", "long"):
        await work.using(queue=queue).enqueue(fail=True)
    await t.drain()
    await t.advance(timedelta(days=400))
    await t.runtime.queues.update("short", retention=timedelta(days=399))
    await t.runtime.queues.update("long", retention=timedelta(days=401))

    async def pruned():
        return not await t.runtime.jobs.count(queues=["short"])

    async with t.runtime.worker():
        await eventually(pruned)
    assert [job.queue for job in await t.runtime.jobs.list()] == ["for ever", "long"]


async def test_workers_are_listed_while_they_live_and_a_leader_resigns_on_request(runtime):
    with_task(runtime)
    assert (await runtime.workers.leader(), await runtime.workers.request_resign()) == (None, False)
    async with runtime.worker({"a": 2}) as first, runtime.worker() as second:
        listed = {info.id: info for info in await runtime.workers.list()}
        info = listed[first.id]
        assert listed.keys() == {first.id, second.id}
        assert (info.pid, info.queues, info.kinds) == (os.getpid(), {"a": 2}, ["work"])
        assert (await runtime.workers.leader()).id == first.id
        assert await runtime.workers.request_resign()
        await eventually(lambda: second.is_leader and not first.is_leader)
        assert (await runtime.workers.leader()).id == second.id
    assert await runtime.workers.list() == []


async def test_the_oldest_wait_counts_every_job_that_waits_only_for_a_worker(t):
    runtime = t.runtime

    @runtime.task(context=True)
    async def flow(ctx: Context, sleep: int = 0, snooze: int = 0) -> None:
        if snooze:
            raise Snooze(snooze)
        await (ctx.sleep("sleep", sleep) if sleep else ctx.wait("go"))

    limited = runtime.task(lambda: None, name="limited", limits=[ConcurrencyLimit("one", 1)])
    await flow.using(queue="woken").enqueue(sleep=30)
    await flow.using(queue="asleep").enqueue(sleep=3600)
    await flow.using(queue="unsignalled").enqueue()
    signalled = await flow.using(queue="signalled").enqueue()
    await flow.using(queue="behind", group="g").enqueue(snooze=3600)
    waiting = {"woken": 70, "signalled": 100, "grouped": 100, "fair": 100, "limited": 100}
    done = await runtime.task(lambda: None, name="done").using(queue="asleep").enqueue()
    not_waiting = ["blocked", "asleep", "unsignalled", "behind", "paused", "later"]
    await runtime.work([*waiting, *not_waiting], until_idle=True)

    waiting["dependant"] = 100
    await flow.using(queue="dependant", after=[done]).enqueue()
    await flow.using(queue="blocked", after=[done, signalled]).enqueue()
    await signalled.signal("go")
    await runtime.enqueue_many(
        [
            flow.using(queue="grouped", group="g").call(),
            flow.using(queue="fair", fair_key="acme").call(),
            limited.using(queue="limited").call(),
            flow.using(queue="behind", group="g").call(),
            flow.using(queue="paused", group="g", fair_key="acme", paused=True).call(),
            flow.using(queue="later", group="g", fair_key="acme", delay=3600).call(),
        ]
    )
    await t.advance(100)
    waits = {queue.name: queue.oldest_wait for queue in await runtime.queues.list()}
    assert waits == waiting | dict.fromkeys(not_waiting)
