from datetime import UTC, datetime, timedelta

import pytest

from queue_runtime import Call, Context, RateLimit, Runtime
from queue_runtime.testing import harness


async def test_it_needs_no_url_and_leaves_the_runtime_as_it_was(tmp_path):
    runtime = Runtime(f"sqlite:///{tmp_path}/production.db", migrate=False)

    @runtime.task(context=True)
    async def greet(ctx: Context, name: str) -> str:
        return f"{ctx.deps} {name}"

    async with harness(runtime, deps="hello") as t:
        handle = await greet.using(queue="elsewhere").enqueue("world")
        assert [job.args for job in await t.enqueued(greet)] == [{"name": "world"}]
        assert await t.enqueued("other") == []
        await t.drain()
        assert await handle.result() == "hello world"
        assert await t.enqueued() == []
    assert list(tmp_path.iterdir()) == []
    assert runtime.database.url.endswith("production.db")


async def test_drain_raises_a_handlers_own_error(t):
    @t.runtime.task
    async def fail():
        raise KeyError("the cause")

    handle = await fail.enqueue()
    with pytest.raises(KeyError, match="the cause"):
        await t.drain()
    assert (await handle.job()).state == "retryable"


async def test_drain_prunes_all_that_has_expired(t):
    work = t.runtime.task(lambda: None, name="work", keep=60)
    await t.runtime.enqueue_many([work.call()] * 1200)
    await t.drain()
    assert await t.runtime.jobs.count() == 1200
    await t.advance(60)
    await t.drain()
    assert await t.runtime.jobs.count() == 0


@pytest.mark.parametrize("drains", [True, False])
async def test_a_job_that_was_locked_is_woken_though_the_clock_stands_still(postgres, drains):
    async with harness(postgres.runtime(), postgres.url) as t:
        work = t.runtime.task(lambda: 7, name="work")
        parent = await t.runtime.enqueue(work.call().with_children(work.call()))
        with postgres.connect() as application:
            application.execute(
                f"SELECT 1 FROM queue_runtime_jobs WHERE id = {parent.id} FOR UPDATE"
            )
            await t.drain()
            assert [job.id for job in await t.enqueued()] == [parent.id]
        if drains:
            await t.drain()
            assert await parent.result(0) == 7
        else:
            async with t.runtime.worker():
                assert await parent.result(30) == 7


async def test_the_clock_drives_delays_schedules_and_rate_limits(db):
    runtime, ran = db.runtime(), []
    plain = runtime.task(lambda label: ran.append(label), name="plain")
    slow = runtime.task(plain.fn, name="slow", limits=[RateLimit("hourly", 1, per=3600)])
    runtime.schedule("noon", plain.call("tick"), cron="0 12 * * *")
    async with harness(runtime, db.url, now=datetime(2030, 1, 1, 11, tzinfo=UTC)) as t:
        await plain.using(delay=timedelta(hours=1)).enqueue("delayed")
        await runtime.enqueue_many([slow.call("first"), slow.call("second")])
        await t.drain()
        assert ran == ["first"]
        await t.advance(timedelta(hours=1))
        await t.drain()
    assert sorted(ran) == ["delayed", "first", "second", "tick"]


@pytest.mark.parametrize("drains", [True, False])
async def test_a_signal_from_a_runtime_on_the_real_clock_arrives(db, drains):
    async with harness(db.runtime(), db.url, now=datetime(2020, 1, 1, tzinfo=UTC)) as t:

        @t.runtime.task(context=True)
        async def flow(ctx: Context) -> int:
            return await ctx.wait("go", int)

        stranger = db.runtime()
        handle = await stranger.enqueue(Call("flow"))
        await t.drain()
        await stranger.jobs.signal(handle.id, "go", 7)
        if drains:
            await t.drain()
            assert await handle.result(0) == 7
        else:
            async with t.runtime.worker():
                assert await handle.result(30) == 7
