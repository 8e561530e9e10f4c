"""Holds and overrides, for one key of a limit or for all."""

from dataclasses import replace
from datetime import timedelta
from functools import partial

import pytest

from queue_runtime import ConcurrencyLimit, InvalidInput, NotFound, RateLimit, Retry, Snooze
from tests.limits.test_limits_operating import completed, task_of
from tests.support.handlers import Blocker
from tests.support.waiting import eventually

EITHER = pytest.mark.parametrize(
    "limit", [ConcurrencyLimit("api", 5, by="key"), RateLimit("api", 5, by="key")], ids=type
)


async def done(t):
    await t.drain(raise_errors=False)
    return sorted(job.args["key"] for job in await t.runtime.jobs.list(states=["completed"]))


@EITHER
async def test_a_held_key_starts_nothing_until_the_longest_hold_ends(t, limit):
    work, limits = task_of(t.runtime, limit), t.runtime.limits
    await limits.hold("api", timedelta(minutes=1), "a")
    await limits.hold("api", 10, "a")
    end = t.now + timedelta(minutes=1)
    assert [(key.key, key.held_until) for key in await limits.keys("api")] == [("a", end)]

    held = await work.using(cost=0).enqueue("a")
    await work.enqueue("b")
    assert await done(t) == ["b"]
    why = await t.runtime.jobs.explain(held.id)
    assert (why.reason, why.limit, why.until) == ("limit", "api", end)
    assert "on hold" in why.message

    await t.advance(59)
    assert await done(t) == ["b"]
    await t.advance(1)
    assert await done(t) == ["a", "b"]


@EITHER
async def test_a_whole_limit_is_held_and_resumed(t, limit):
    work, limits = task_of(t.runtime, limit), t.runtime.limits
    await limits.hold("api", 3600)
    await limits.hold("api", 3600, "b")
    await t.runtime.enqueue_many(work.call(key) for key in "ab")
    assert await done(t) == []
    assert [info.held_until for info in await limits.list()] == [t.now + timedelta(hours=1)]

    await limits.resume("api", "b")
    assert await done(t) == []
    await limits.hold("api", 3600, "b")
    await limits.resume("api")
    assert await done(t) == ["a", "b"]


async def test_a_slot_that_is_freed_during_a_hold_is_used_when_it_ends(t):
    blocker = Blocker(t.runtime, limits=[ConcurrencyLimit("api", 1)])
    async with t.runtime.worker():
        first = await blocker.start()
        await blocker.task.enqueue()
        await t.runtime.limits.hold("api", 60)
        blocker.release()
        await first.result()
    assert await completed(t) == 1
    await t.advance(60)
    assert await completed(t) == 2


@EITHER
@pytest.mark.parametrize(
    "raised",
    [partial(Snooze, 60), partial(Retry, timedelta(minutes=1)), Retry],
    ids=["Snooze", "Retry", "Retry with the backoff"],
)
async def test_a_429_holds_the_key_for_every_task_that_shares_it(t, limit, raised):
    answers = [raised(hold=limit)]

    @t.runtime.task(limits=[replace(limit, by="account")], backoff=lambda *_: 60, max_attempts=1)
    async def send(account: str) -> None:
        if answers:
            raise answers.pop()

    work = task_of(t.runtime, limit)
    await send.enqueue("a")
    await t.drain()
    await t.runtime.enqueue_many(work.call(key) for key in "ab")
    await t.advance(59)
    assert await done(t) == ["b"]
    await t.advance(1)
    await t.drain()
    assert await t.runtime.jobs.count(kinds=["work"], states=["completed"]) == 2


async def test_the_slot_that_a_429_frees_starts_no_other_job(t):
    provider, started = ConcurrencyLimit("api", 1), []

    @t.runtime.task(limits=[provider])
    async def send() -> None:
        started.append(t.now)
        raise Snooze(60, hold=provider)

    await t.runtime.enqueue_many([send.call()] * 20)
    async with t.runtime.worker():
        await t.drain()
    assert len(started) == 1


async def test_a_hold_that_has_no_key_is_logged_and_the_job_still_snoozes(t, caplog):
    @t.runtime.task
    async def send() -> None:
        raise Snooze(60, hold=RateLimit("api", 1, by="account"))

    job = await send.enqueue()
    await t.drain()
    assert (await job.job()).state == "scheduled"
    assert "cannot hold its limit" in caplog.text
    assert "'account' is missing" in caplog.text
    with pytest.raises(InvalidInput, match="hold must be a ConcurrencyLimit or a RateLimit"):
        Snooze(1, hold="api")


async def test_one_key_has_a_plan_of_its_own(t):
    work, limits = task_of(t.runtime, RateLimit("api", 1, per=3600, by="key")), t.runtime.limits
    assert (await limits.override("api", 3, key="pro")).rate == 3
    await limits.override("api", 2)
    jobs = await t.runtime.enqueue_many(work.call(key) for key in ["free", "pro"] * 4)
    assert await done(t) == ["free"] * 2 + ["pro"] * 3
    assert "its own override" in str(await t.runtime.jobs.explain(jobs[-1].id))
    overrides = {key.key: key.override for key in await limits.keys("api")}
    assert overrides == {"free": None, "pro": "3 per 3600 s, burst 3"}

    assert (await limits.override("api", key="pro")).rate == 2
    assert not any(key.override for key in await limits.keys("api"))


async def test_raising_one_key_wakes_its_jobs(runtime):
    blocker = Blocker(runtime, limits=[ConcurrencyLimit("api", 1)])
    async with runtime.worker():
        await blocker.start()
        await runtime.enqueue_many(blocker.task.call() for _ in range(5))
        await runtime.limits.override("api", 3, key="")
        await eventually(lambda: len(blocker.started) == 3)
        assert [key.in_use for key in await runtime.limits.keys("api")] == [3]
        blocker.release()


@EITHER
async def test_halting_a_limit_also_halts_the_keys_that_have_overrides(t, limit):
    work, limits = task_of(t.runtime, limit), t.runtime.limits
    await limits.override("api", 50, key=7)
    await limits.override("api", 0)
    await work.enqueue("7")
    assert await done(t) == []
    await limits.override("api")
    await t.advance(1)
    assert await done(t) == ["7"]


async def test_the_overrides_of_keys_end_when_a_limit_changes_its_type(db, t):
    task_of(t.runtime, ConcurrencyLimit("api", 1, by="key"))
    await t.runtime.limits.override("api", 0, key="a")
    async with db.runtime() as deployed:
        job = await task_of(deployed, RateLimit("api", 1, by="key")).enqueue("a")
        await deployed.work(until_idle=True)
        assert (await job.job()).state == "completed"


async def test_bad_holds_are_refused(t):
    task_of(t.runtime, ConcurrencyLimit("api", 1))
    with pytest.raises(NotFound, match="no limit named 'ap'"):
        await t.runtime.limits.hold("ap", 1)
    for duration in (None, "soon", float("nan")):
        with pytest.raises(InvalidInput, match="duration"):
            await t.runtime.limits.hold("api", duration)
