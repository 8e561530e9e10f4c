"""A job goes on with new arguments and an empty history, and is otherwise the same job."""

import asyncio
import logging

import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    Context,
    Continue,
    Depends,
    InvalidInput,
    JobFailed,
    SignalTimeout,
    Unique,
)
from tests.support.transactions import application
from tests.support.waiting import reaches, soon


@pytest.fixture(params=["async", "sync"])
def inbox(t, request):
    """Each generation reads one signal."""

    async def inbox(ctx: Context, user: int, got: tuple[str, ...] = ()) -> list[str]:
        return go_on(user, got, await ctx.wait("mail", str))

    def inbox_sync(ctx: Context, user: int, got: tuple[str, ...] = ()) -> list[str]:
        return go_on(user, got, ctx.wait_sync("mail", str))

    def go_on(user, got, mail):
        if mail == "stop":
            return list(got)
        raise Continue(task.call(user, (*got, mail)))

    handler = inbox if request.param == "async" else inbox_sync
    task = t.runtime.task(context=True, max_attempts=1, unique=Unique(by=["user"]))(handler)
    return task


async def test_it_keeps_its_id_key_unread_signals_and_signal_keys(t, inbox):
    handle = await inbox.enqueue(7)
    for mail, key in [("a", "1"), ("b", None), ("c", None)]:
        await handle.signal("mail", mail, key=key)
    await handle.signal("other")
    await t.drain()
    job = await handle.job()
    assert (job.generation, job.attempt, job.args["got"]) == (3, 0, ["a", "b", "c"])
    assert "generation 3" in str(await t.runtime.jobs.explain(job.id))
    assert [step.state for step in await t.runtime.jobs.steps(job.id)] == ["waiting"]
    assert [signal.value for signal in await t.runtime.jobs.signals(job.id)] == ["a", None]
    assert (await inbox.enqueue(7)).id == job.id
    await handle.signal("mail", "again", key="1")
    await handle.signal("mail", "stop")
    await t.drain()
    assert await handle.result(0) == ["a", "b", "c"]


async def test_steps_run_again_and_attempts_start_afresh(t, done):
    @t.runtime.task(context=True, max_attempts=2, backoff=lambda *_: 0)
    async def bill(ctx: Context, month: int) -> int:
        await ctx.step("charge", done.append, month)
        if ctx.job.attempt == 1:
            raise ConnectionError
        if month < 3:
            try:
                raise Continue(bill.call(month + 1))
            except Exception:
                done.append("swallowed")
        return ctx.job.generation

    handle = await bill.enqueue(0)
    await t.drain(raise_errors=False)
    assert (await handle.result(0), done) == (3, [0, 1, 2, 3])


async def test_it_keeps_its_groups_turn_through_a_delay_and_needs_no_context(t, done):
    @t.runtime.task
    def poll(name: str, left: int) -> None:
        done.append(name)
        if left:
            raise Continue(poll.using(delay=60, group="g", priority=5).call(name, left - 1))

    first = await poll.using(group="g", tags=["kept"]).enqueue("first", 1)
    await poll.using(group="g").enqueue("second", 0)
    await t.drain()
    job = await first.job()
    assert (done, job.state, job.priority, job.tags) == (["first"], "scheduled", 5, ["kept"])
    await t.advance(60)
    await t.drain()
    assert done == ["first", "first", "second"]


async def test_its_limit_follows_its_new_arguments(t, done):
    @t.runtime.task(limits=[ConcurrencyLimit("hosts", 1, by="host")])
    async def crawl(host: str) -> None:
        done.append(host)
        if host == "a":
            raise Continue(crawl.call("b"))

    await t.drain()
    await t.runtime.limits.hold("hosts", 60, key="b")
    await crawl.enqueue("a")
    await t.drain()
    assert done == ["a"]
    await t.advance(60)
    await t.drain()
    assert done == ["a", "b"]


async def test_each_generation_has_its_own_children(t):
    @t.runtime.task
    async def double(n: int) -> int:
        return 2 * n

    @t.runtime.task(context=True)
    async def grow(ctx: Context, n: int) -> list[int]:
        n = await ctx.run("double", double.call(n))
        if n < 16:
            raise Continue(grow.call(n))
        return [n, *(child.value for child in await ctx.children())]

    handle = await t.runtime.enqueue(grow.call(1).with_children(double.call(50)))
    await t.drain()
    assert await handle.result(0) == [16, 100]
    assert await t.runtime.jobs.count(parent_id=handle.id) == 2


async def test_a_wait_that_loses_a_race_or_is_left_behind_takes_no_signal(t):
    @t.runtime.task(context=True)
    async def merge(ctx: Context, got: tuple[str, ...] = ()) -> list[str]:
        if len(got) == 6:
            return list(got)

        async def read(name):
            raise Continue(merge.call((*got, await ctx.wait(name, str))))

        if len(got) % 2:
            await asyncio.gather(read("a"), read("b"))
        async with asyncio.TaskGroup() as group:
            group.create_task(read("a"))
            group.create_task(read("b"))
        raise AssertionError

    handle = await merge.enqueue()
    sent = [f"{name}{n}" for n in range(3) for name in "ab"]
    for value in sent:
        await handle.signal(value[0], value)
    await t.drain()
    assert sorted(await handle.result(0)) == sorted(sent)


async def test_a_cancel_beats_it(runtime):
    go = asyncio.Event()

    @runtime.task(context=True)
    async def flow(ctx: Context, n: int) -> None:
        await ctx.step("one", int)
        try:
            go.set()
            await asyncio.Event().wait()
        finally:
            raise Continue(flow.call(n + 1))

    handle = await flow.enqueue(0)
    async with runtime.worker():
        await soon(go.wait())
        await handle.cancel()
        await reaches(handle, "cancelled", generation=0, args={"n": 0})
    assert len(await runtime.jobs.steps(handle.id)) == 1


async def test_providers_see_a_return(t, done):
    async def session():
        yield
        done.append("commit")

    @t.runtime.task
    async def flow(n: int, _: None = Depends(session)) -> None:
        if n:
            raise Continue(flow.call(n - 1))

    await flow.enqueue(1)
    await t.drain()
    assert done == ["commit", "commit"]


async def test_it_may_not_roll_a_step_back(db, t):
    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        async with application(db) as app:
            try:
                await ctx.using(tx=app.tx).step("write", int)
                raise Continue(flow.call())
            finally:
                await app.rollback()

    handle = await flow.enqueue()
    await t.drain()
    with pytest.raises(JobFailed, match="rolled that step back"):
        await handle.result(0)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (Call("other"), "takes a call of 'flow'"),
        (Call("flow", {"n": "x"}), "Expected `int`"),
        (Call("flow", {"n": 1}, queue="elsewhere"), "keeps its queue"),
        (Call("flow", {"n": 1}, group="g"), "keeps its group"),
    ],
)
async def test_a_call_that_the_job_cannot_become_discards_it(t, call, cause):
    @t.runtime.task
    async def flow(n: int) -> None:
        raise Continue(call)

    handle = await flow.enqueue(0)
    await t.drain()
    with pytest.raises(JobFailed, match=cause):
        await handle.result(0)
    with pytest.raises(InvalidInput, match="a Call"):
        Continue(flow)


async def test_a_long_history_is_reported_once_until_the_flow_continues(t, caplog):
    @t.runtime.task(context=True)
    async def flow(ctx: Context, steps: int) -> None:
        for n in range(steps):
            await ctx.step(f"step {n}", big)
        for n in range(2):
            with pytest.raises(SignalTimeout):
                await ctx.wait(f"wait {n}", timeout=1)
        raise Continue(flow.call(1))

    async def big() -> str:
        return "x" * 900_000

    async def warnings():
        return [f.detail for f in await t.runtime.database.check() if "Continue" in f.detail]

    handle = await flow.enqueue(6)
    for _ in range(2):
        await t.drain()
        assert len(await warnings()) == 1
        assert "raise Continue" in str(await t.runtime.jobs.explain(handle.id))
        await t.advance(1)
    await t.drain()
    assert await warnings() == []
    (logged,) = [r.getMessage() for r in caplog.records if r.levelno == logging.WARNING]
    assert "raise Continue" in logged
