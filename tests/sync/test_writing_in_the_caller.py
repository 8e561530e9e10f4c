"""On SQLite, `enqueue_sync` writes on its caller's thread whenever that needs no waiting."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext

import pytest

from queue_runtime import Call, DatabaseUnavailable, Unique
from queue_runtime_drivers.sqlite.connection import Connection
from tests.support.waiting import soon


@pytest.fixture
def writers(monkeypatch):
    """The thread of each transaction that commits."""
    threads, transact = [], Connection.transact

    def noting(connection, queries):
        result = transact(connection, queries)
        threads.append(threading.current_thread())
        return result

    monkeypatch.setattr(Connection, "transact", noting)
    return threads


@pytest.mark.parametrize("is_open", [False, True])
def test_each_kind_of_enqueue_stays_on_its_thread(sqlite, writers, is_open):
    runtime = sqlite.runtime()
    once = runtime.task(lambda n: n, name="once", unique=Unique())
    with runtime.open_sync() if is_open else nullcontext():
        runtime.enqueue_sync(Call("first"))
        writers.clear()
        ids = [once.enqueue_sync(1).id, once.enqueue_sync(1).id]
        ids += [handle.id for handle in runtime.enqueue_many_sync([Call("k")] * 2)]
    assert ids[0] == ids[1] < ids[2] < ids[3]
    assert writers == [threading.current_thread()] * 3


async def test_a_worker_in_this_process_is_woken_without_notifications(sqlite, writers):
    runtime = sqlite.runtime(notify=False)
    ping = runtime.task(lambda: "pong", name="ping")
    async with runtime.worker(poll_interval=3600):
        with ThreadPoolExecutor(1, "producer") as producer:
            while not any(thread.name.startswith("producer") for thread in writers):
                handle = await asyncio.wrap_future(producer.submit(ping.enqueue_sync))
                assert await soon(handle.result()) == "pong"


def test_a_locked_file_is_waited_for_as_ever(sqlite):
    runtime = sqlite.runtime(timeout=0.05)
    runtime.enqueue_sync(Call("k"))
    with closing(sqlite.connect()) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(DatabaseUnavailable, match="stayed locked"):
            runtime.enqueue_sync(Call("k"))
    assert runtime.enqueue_sync(Call("k")).id == 2


async def test_threads_lose_no_job_while_the_runtime_opens_and_closes(sqlite):
    runtime = sqlite.runtime()
    await runtime.database.migrate()

    def produce():
        return [runtime.enqueue_sync(Call("k")).id for _ in range(100)]

    producing = asyncio.gather(*(asyncio.to_thread(produce) for _ in range(3)))
    while not producing.done():
        async with runtime:
            await runtime.jobs.count()
    assert sorted(id for ids in await producing for id in ids) == list(range(1, 301))
