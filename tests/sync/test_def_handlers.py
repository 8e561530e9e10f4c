"""A plain `def` handler has steps, sleeps, waits and gathers."""

import asyncio
import contextlib
import sqlite3
import threading
import time

import pytest

from queue_runtime import Context, Depends, InvalidInput, SignalTimeout, StepFailed
from tests.support.waiting import reaches, soon


async def test_a_whole_workflow_runs_each_step_once_on_the_handlers_thread(t):
    ran = []

    @t.runtime.task
    def double(n: int) -> int:
        return 2 * n

    async def fetch() -> int:
        ran.append("fetch")
        return 1

    @t.runtime.task(context=True)
    def flow(ctx: Context) -> list:
        with contextlib.closing(sqlite3.connect(":memory:")) as db:  # it refuses other threads

            def select(n: int) -> int:
                ran.append(n)
                return db.execute("SELECT ?", [n]).fetchone()[0]

            found = [ctx.step_sync("fetch", fetch), ctx.step_sync("select", select, 2)]
            children = ctx.gather_sync("all", (double.call(select(n)) for n in (3, 4)))
        ctx.sleep_sync("nap", 60)
        found += [child.value for child in children]
        found += [ctx.run_sync("one", double.call(5)), ctx.wait_sync("answer", int)]
        with pytest.raises(SignalTimeout):
            ctx.wait_sync("silence", timeout=60)
        return found

    handle = await flow.enqueue()
    await handle.signal("answer", 42)
    for _ in range(2):
        await t.drain()
        assert (await handle.job()).state != "completed"
        await t.advance(60)
    await t.drain()
    assert await handle.result(timeout=0) == [1, 2, 6, 8, 10, 42]
    assert (ran, (await handle.job()).attempt) == (["fetch", 2, 3, 4], 1)


async def test_a_step_commits_or_vanishes_with_a_sync_transaction(t, db):
    db.sql("CREATE TABLE orders (id integer)")

    def connection():
        with contextlib.closing(db.connect()) as opened:
            opened.execute("BEGIN")
            yield opened
            opened.execute("COMMIT")

    def insert(tx) -> int:
        return tx.execute("INSERT INTO orders VALUES (1)").rowcount

    @t.runtime.task(context=True)
    def order(ctx: Context, tx=Depends(connection)) -> None:
        ctx.using(tx=tx).step_sync("insert", insert, tx)
        if ctx.job.attempt == 1:
            raise ConnectionError
        ctx.sleep_sync("nap", 60)

    handle = await order.enqueue()
    counts = []
    for _ in range(3):
        await t.drain(raise_errors=False)
        counts.append(len(db.sql("SELECT * FROM orders")))
        await t.advance(3600)
    assert (counts, (await handle.job()).state) == ([0, 1, 1], "completed")


async def test_a_steps_own_retries_timeout_and_nesting(t):
    tries = []

    def slow() -> None:
        tries.append(1)
        time.sleep(0.02)
        raise ConnectionError

    @t.runtime.task(context=True)
    def flow(ctx: Context) -> int:
        with pytest.raises(StepFailed, match="timed out"):
            ctx.using(max_attempts=2, timeout=0.01).step_sync("slow", slow)
        with pytest.raises(InvalidInput, match="cannot be nested"):
            ctx.step_sync("sleeps", lambda: ctx.sleep_sync("nap", 1))
        return ctx.step_sync("outer", lambda: ctx.step_sync("inner", int, "7"))

    handle = await flow.enqueue()
    await t.drain()
    await t.advance(3600)
    await t.drain()
    assert (await handle.result(timeout=0), len(tries)) == (7, 2)


async def test_a_stop_ends_the_handler_at_its_next_step_and_keeps_the_last(runtime):
    started, stopping, ran = threading.Event(), threading.Event(), []

    @runtime.task(context=True)
    def flow(ctx: Context) -> None:
        try:
            ctx.step_sync("first", lambda: started.set() or stopping.wait(30))
            for n in range(10_000):
                ctx.step_sync(f"step {n}", time.sleep, 0.002)
        finally:
            ctx.step_sync("tidy", ran.append, "tidy")

    handle = await flow.enqueue()
    async with runtime.worker():
        await soon(asyncio.to_thread(started.wait))
        await handle.cancel()
        stopping.set()
        await reaches(handle, "cancelled")
    names = [step.name for step in await runtime.jobs.steps(handle.id)]
    assert (names[0], names[-1], ran) == ("first", "tidy", ["tidy"])


async def test_progress_is_stored_at_once_and_a_job_completes_in_a_transaction(t, db):
    @t.runtime.task(context=True)
    def work(ctx: Context) -> int:
        ctx.progress_sync(1, 2)
        ctx.update_metadata_sync(stage="half")
        job = t.runtime.jobs.get_sync(ctx.job.id)
        assert (job.progress.done, job.metadata) == (1, {"stage": "half"})
        assert ctx.children_sync() == ctx.dependencies_sync() == []
        with contextlib.closing(db.connect()) as tx:
            tx.execute("BEGIN")
            ctx.complete_sync(7, tx=tx)
            tx.execute("COMMIT")
        return 0

    handle = await work.enqueue()
    await t.drain()
    assert await handle.result(timeout=0) == 7


async def test_the_wrong_form_names_the_right_one(t):
    @t.runtime.task(context=True)
    def plain(ctx: Context) -> None:
        with pytest.raises(InvalidInput, match=r"ctx\.sleep_sync"):
            ctx.sleep("nap", 1)

    @t.runtime.task(context=True)
    async def coroutine(ctx: Context) -> None:
        with pytest.raises(InvalidInput, match="await its async form"):
            ctx.sleep_sync("nap", 1)

    handles = await t.runtime.enqueue_many([plain.call(), coroutine.call()])
    await t.drain()
    assert [(await handle.job()).state for handle in handles] == ["completed"] * 2
