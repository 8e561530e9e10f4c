"""Groups, limits and trees when the database is out of reach, or was edited by hand."""

import asyncio
from contextlib import asynccontextmanager, closing, contextmanager
from urllib.parse import urlsplit

import pytest

from queue_runtime import ConcurrencyLimit, Runtime
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, reaches, soon

SWEEP_OFTEN = {"poll_interval": 0.001}


@asynccontextmanager
async def breakable(db):
    """A runtime, and a context manager during which its database does not answer writes."""

    @contextmanager
    def locked():
        with closing(db.connect()) as connection:
            connection.execute("BEGIN IMMEDIATE")
            yield

    @contextmanager
    def silenced():
        proxy.silence()
        try:
            yield
        finally:
            proxy.resume()

    if db.name == "sqlite":
        yield db.runtime(), locked
    else:
        async with Proxy(urlsplit(db.dsn).port) as proxy:
            yield Runtime(db.url_through(proxy.url)), silenced


async def test_only_gated_handlers_are_stopped_when_the_lease_lapses_in_an_outage(db):
    started, stopped, go = set(), set(), asyncio.Event()

    async def work(name: str):
        started.add(name)
        try:
            await go.wait()
        except asyncio.CancelledError:
            stopped.add(name)
            raise

    async with breakable(db) as (runtime, outage), runtime:
        free = runtime.task(work, name="free")
        limited = runtime.task(work, name="limited", limits=[ConcurrencyLimit("one", 1)])
        calls = [free.call("free"), free.using(group="g").call("grouped"), limited.call("limited")]
        handles = await runtime.enqueue_many(calls)
        async with runtime.worker(lease=1, repair=False):
            await eventually(lambda: len(started) == 3)
            with outage():
                await eventually(lambda: len(stopped) >= 2)
                assert stopped == {"grouped", "limited"}
            go.set()
            for handle in handles:
                await reaches(handle, "completed", attempt=1)


async def test_the_repair_sweep_mends_rows_that_were_deleted_by_hand(db, runtime):
    @runtime.task
    async def work(): ...

    @runtime.task(limits=[ConcurrencyLimit("one", 1, by="key")])
    async def limited(key: str): ...

    def erase(handle_id):
        db.sql("DELETE FROM queue_runtime_jobs WHERE id = ?", handle_id)

    head, behind = await runtime.enqueue_many([work.using(group="g").call()] * 2)
    parent = await runtime.enqueue(work.call().with_children(work.call()))
    vanished = await runtime.enqueue(work.call().with_children(work.call()))
    leaked = await limited.enqueue("leaked")
    await runtime.work(["elsewhere"], until_idle=True)
    unannounced = await limited.enqueue("unannounced")
    for id in (head.id, parent.id + 1, vanished.id):
        erase(id)
    db.sql("DELETE FROM queue_runtime_nudges")
    db.sql("UPDATE queue_runtime_gates SET used = 1 WHERE name = ?", "one\nleaked")
    stuck = [behind, parent, leaked, unannounced]

    async with runtime.worker(repair=False):
        await reaches(work.handle(vanished.id + 1), "completed")
        await reaches(leaked, "pending")
    assert [(await handle.job()).state for handle in stuck] == ["pending"] * 4

    async with runtime.worker(**SWEEP_OFTEN):
        for handle in stuck:
            await soon(handle.result())
        await reaches(work.handle(vanished.id + 1), "completed", parent_id=None)


@pytest.mark.parametrize("damage", ["DELETE FROM {}", "UPDATE {} SET used = 7"])
async def test_the_repair_sweep_recounts_the_slots_of_running_jobs(db, runtime, damage):
    @runtime.task(limits=[ConcurrencyLimit("two", 2)])
    async def work():
        await asyncio.sleep(600)

    async def in_use():
        return [key.in_use for key in await runtime.limits.keys("two")] == [1]

    handle = await work.enqueue()
    async with runtime.worker(grace=0, **SWEEP_OFTEN):
        await reaches(handle, "running")
        db.sql(damage.format("queue_runtime_gates"))
        await eventually(in_use)
