import contextlib
from importlib.util import find_spec

import pytest

from queue_runtime import Call, Runtime
from queue_runtime.driver import Access, Query, load_driver
from queue_runtime.storage.operation import query
from queue_runtime_drivers.sqlite.connection import CHECKPOINT_BYTES, has_wal_reset_bug
from tests.support.processes import output_of


async def pragmas(url, *names):
    def ask():
        answers = []
        for name in names:
            answers += (yield Query(f"PRAGMA {name}"))[0]
        return answers

    database = await load_driver(url).open(size=1, timeout=None, create=True)
    try:
        return await database.run(ask(), Access.TRANSACTION)
    finally:
        await database.close()


async def test_it_is_durable_unless_the_url_says_otherwise(sqlite):
    assert await pragmas(sqlite.url, "journal_mode", "synchronous", "mmap_size") == ["wal", 2, 0]
    assert await pragmas(f"{sqlite.url}?synchronous=normal", "synchronous") == [1]


@pytest.mark.parametrize(
    ("version", "affected"),
    [
        ((3, 40, 1), True),
        ((3, 44, 5), True),
        ((3, 44, 6), False),
        ((3, 45, 9), True),
        ((3, 50, 7), False),
        ((3, 51, 2), True),
        ((3, 51, 3), False),
        ((3, 52, 0), False),
    ],
)
def test_the_versions_with_the_wal_reset_bug_are_known(version, affected):
    assert has_wal_reset_bug(version) == affected


async def test_affected_versions_checkpoint_only_under_the_guard(sqlite):
    assert (await pragmas(sqlite.url, "wal_autocheckpoint") == [0]) == has_wal_reset_bug()
    assert bool(await sqlite.runtime().database.warnings()) == has_wal_reset_bug()


async def test_the_wal_stays_bounded(sqlite):
    wal = sqlite.path.with_name("jobs.db-wal")
    async with sqlite.runtime() as runtime:
        for _ in range(60):
            await runtime.enqueue(Call("kind", {"padding": "x" * 500_000}))
            assert wal.stat().st_size < CHECKPOINT_BYTES + 1_000_000
    assert sqlite.sql("PRAGMA integrity_check") == [("ok",)]


async def test_text_that_is_not_utf8_spoils_only_its_own_job(sqlite):
    runtime = Runtime(sqlite.url)
    ping = runtime.task(lambda: "pong", name="ping")
    damaged, fine = await runtime.enqueue_many([ping.call()] * 2)
    with contextlib.closing(sqlite.connect()) as connection, connection:
        connection.execute("UPDATE queue_runtime_jobs SET args = CAST(x'ff' AS text) WHERE id = 1")
    await runtime.work(until_idle=True)
    assert ((await damaged.job()).state, await fine.result()) == ("discarded", "pong")


async def test_only_the_queues_own_statistics_are_removed(sqlite):
    await sqlite.runtime().enqueue(Call("a"))
    sqlite.sql("CREATE TABLE orders AS SELECT 1 AS id")
    sqlite.sql("ANALYZE")
    await sqlite.runtime().enqueue(Call("a"))
    assert sqlite.sql("SELECT tbl FROM sqlite_stat1") == [("orders",)]


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_call_that_outlives_its_loop_ends_quietly_and_the_program_exits(processes):
    source = """if True:
        import asyncio, os, sys, threading, time
        from queue_runtime.driver import Access, Query, load_driver
        sys.stderr = sys.stdout
        began, closed, ended = (threading.Event() for _ in range(3))

        def slow():
            began.set()
            closed.wait()
            yield Query("SELECT 1")
            ended.set()

        async def main():
            driver = load_driver(os.environ["QUEUE_RUNTIME_URL"])
            database = await driver.open(size=1, timeout=None, create=True)
            running = asyncio.create_task(database.run(slow(), Access.TRANSACTION))
            await asyncio.to_thread(began.wait)

        asyncio.run(main())
        closed.set()
        ended.wait()
        time.sleep(0.1)  # nothing marks the absence of a traceback
    """
    assert await output_of(await processes.python("-c", source)) == ""


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_gevent_may_be_patched_in_after_aiosqlite_is_imported(processes, missing):
    if not find_spec("gevent"):
        missing("gevent is not installed")
    source = """if True:
        import aiosqlite, queue_runtime, warnings
        warnings.simplefilter("ignore")
        from gevent import monkey; monkey.patch_all()
        runtime = queue_runtime.Runtime()
        print([runtime.enqueue_sync(queue_runtime.Call("k")).id for _ in range(2)])
    """
    assert await output_of(await processes.python("-c", source, cold=True)) == "[1, 2]\n"


async def test_each_row_is_given_once_and_damaged_text_is_replaced(tmp_path):
    sql = "SELECT column1, CAST(column2 AS text) FROM (VALUES (1, 'é'), (2, x'61ff'), (3, x'80'))"
    expected = [(1, "é"), (2, "a\ufffd"), (3, "\ufffd")]
    async with (
        Runtime(f"sqlite:///{tmp_path}/queue.db") as runtime,
        runtime._connections.session() as session,
    ):
        assert await session.store.read(query(sql)) == expected
        insert = f"INSERT INTO {{queues}} (name, metadata) {sql} RETURNING name + 0, metadata"
        assert sorted(await session.store.write(lambda: query(insert))) == expected
