"""Statements that share a round trip to Postgres behave as they would one at a time."""

import asyncio
import math
import random
from contextlib import asynccontextmanager, closing
from urllib.parse import urlsplit

import pytest

from queue_runtime import DatabaseError, DatabaseUnavailable, Runtime, Unique
from queue_runtime.driver import Access, Batch, Pipeline, Query, Statement, load_driver
from queue_runtime.storage.operation import all_together, committing, execute, expecting, query
from tests.support.proxy import Proxy
from tests.support.waiting import eventually, soon

ADD = "INSERT INTO {queues} (name, metadata) VALUES (:name, :metadata)"
NAMES = "SELECT name FROM queue_runtime_queues ORDER BY name"
AWKWARD = ("", "NULL", "null", '"', "\\", "\\\\", "{", "}", ",", " ", "\n", "\t", "'", "é", "😀")


@pytest.fixture(params=["direct", "pooled"])
def url(request, server):
    if request.param == "direct":
        return server.url
    return request.getfixturevalue("pooler")(default_pool_size=2, server_round_robin=1)


@asynccontextmanager
async def store_at(url):
    async with Runtime(url) as runtime, runtime._connections.session() as session:
        yield session.store


async def test_any_value_comes_back_as_it_was_sent(url):
    pick = random.Random(0)
    texts = [*AWKWARD, *("".join(pick.choices(AWKWARD, k=5)) for _ in range(200)), "x" * 100_000]
    numbers = [0, -1, 2**63 - 1, -(2**63), True]
    floats = [0.1, -1e-300, 1.7976931348623157e308, math.inf, 1 / 3, 2]
    cases = [(cls, [*values, None]) for cls, values in ((str, texts), (int, numbers))]
    cases += [(str, texts), (int, [*numbers[:-1], None])]
    cases += [(float, [*floats, None]), (float, floats), (int, numbers[:-1])]

    def echoed():
        for cls, values in cases:
            alone = [query("SELECT :value", value=value) for value in values[:20]]
            batch = query("SELECT value FROM :all AS sent", all=Batch((("value", cls),), [values]))
            *each, together = yield from all_together([*alone, batch])
            assert [value for ((value,),) in each] == values[:20]
            assert [value for (value,) in together] == values

    async with store_at(url) as store:
        await store.write(echoed)
        await store.read(echoed())


async def test_rows_of_one_size_are_not_mistaken_for_each_other(url):
    pick = random.Random(0)
    texts = (None, "", "a", "bc", "é", "def", "x" * 300)
    sent = [(pick.choice((None, 1, 22)), *pick.choices(texts, k=2)) for _ in range(3000)]
    sent += sorted(sent, key=repr)
    batch = Batch.of_rows((("n", int), ("a", str), ("b", str)), sent)

    async with store_at(url) as store:
        sql = "SELECT n, a, b FROM :sent AS sent"
        assert await store.write(lambda: query(sql, sent=batch)) == sent
        with pytest.raises(DatabaseError, match="0x00"):
            await store.write(lambda: query("SELECT 1 WHERE 'a' IN :all", all=["a\0b", "c"]))


@pytest.mark.parametrize("size", [1, 30_000])
@pytest.mark.parametrize("fault", ["SELECT 1 / :zero", "SELEKT :zero", "SELECT :zero, :surrogate"])
async def test_a_failure_undoes_all_of_a_pipeline_and_leaves_the_connection_usable(
    server, url, size, fault
):
    def add(*faults):
        for name in "ab":
            yield from execute(ADD, name=name, metadata="x" * size)
        for sql in faults:
            yield from execute(sql, zero=0, surrogate="\ud800")
        return (yield from committing(query(f"{ADD} RETURNING name", name="c", metadata=None)))

    async with store_at(url) as store:
        for _ in range(2):
            with pytest.raises(DatabaseError, match=r"division by zero|SELEKT|not valid text"):
                await store.write(lambda: add(fault))
        assert server.sql(NAMES) == []
        assert [tuple(row) for row in await store.write(add)] == [("c",)]
    assert server.sql(NAMES) == [("a",), ("b",), ("c",)]


async def test_what_follows_a_wrong_guess_is_undone_and_done_again(server, url):
    def add():
        ((name,),) = yield from expecting([("guessed",)], Statement("SELECT 'real'"))
        yield from committing(query(ADD, name=name, metadata=None))

    async with store_at(url) as store:
        await store.write(add)
    assert server.sql(NAMES) == [("real",)]


async def test_a_cancelled_pipeline_stops_waiting_and_commits_nothing(server, url):
    def add():
        yield from execute(ADD, name="first", metadata=None)
        yield from execute(ADD, name="taken", metadata=None)

    def waiting():
        return server.sql("SELECT 1 FROM pg_stat_activity WHERE wait_event_type = 'Lock'")

    async with store_at(url) as store:
        with closing(server.connect()) as other:
            other.execute("INSERT INTO queue_runtime_queues (name) VALUES ('taken')")
            writing = asyncio.create_task(store.write(add))
            await eventually(waiting)
            writing.cancel()
            await eventually(lambda: not waiting())
        assert await store.read(query("SELECT name FROM {queues}")) == []


async def test_a_connection_keeps_only_so_many_statements_prepared(server):
    def many():
        for start in range(0, 1500, 100):
            numbers = range(start, start + 100)
            found = yield from all_together([query(f"SELECT {n}") for n in (0, *numbers)])
            assert [n for ((n,),) in found] == [0, *numbers]
        return (yield from query("SELECT count(*) FROM pg_prepared_statements"))

    async with store_at(server.url) as store:
        ((prepared,),) = await store.write(many)
    assert 900 < prepared < 1250


@pytest.mark.parametrize("trips", [0, 1])
async def test_statements_are_prepared_again_once_a_column_has_another_type(server, trips):
    def priorities():
        for _ in range(trips):
            yield from query("SELECT 1")
        sql = "SELECT max(priority) FROM {jobs}"
        return (yield from all_together([query(sql), query(f"{sql} WHERE false")]))

    async with store_at(server.url) as store:
        for type in ("bigint", "integer"):
            assert await store.write(priorities) == ([(None,)], [(None,)])
            server.sql(f"ALTER TABLE queue_runtime_jobs ALTER priority TYPE {type}")
        assert await store.read(priorities()) == ([(None,)], [(None,)])


async def test_notices_and_notifications_pass_through_a_pipeline(server):
    def noisy():
        yield from execute("DO $$ BEGIN RAISE NOTICE 'hello'; END $$")
        yield from execute("SET LOCAL application_name = 'other'")
        return (yield from committing(query("SELECT repeat('é', 100000)")))

    async with store_at(server.url) as store:
        assert await store.write(noisy) == [("é" * 100_000,)]


@pytest.mark.parametrize("arrived", [1, 4, 5, 12])
async def test_a_pipeline_may_begin_when_half_of_a_notification_has_arrived(server, arrived):
    """A lease is renewed on the connection that listens, when all the others are in use."""
    heard = []
    async with Proxy(urlsplit(server.url).port) as proxy:
        driver = load_driver(server.url_through(proxy.url))
        listening = asyncio.create_task(driver.listen(heard.append))
        await eventually(lambda: heard)
        reserved = await driver.open_reserved(timeout=5)
        try:
            proxy.silence()
            server.sql(f"NOTIFY {driver.dialect.channel}, 'a long enough message'")
            await eventually(lambda: proxy.deliver_part(arrived))
            await asyncio.sleep(0.02)

            def two():
                return (yield Pipeline([Query("SELECT 1"), Query("SELECT 2")], commits=True))

            asking = asyncio.create_task(reserved.run_pipelines(two(), Access.TRANSACTION))
            await asyncio.sleep(0.02)
            proxy.resume()
            assert await soon(asking) == [[(1,)], [(2,)]]
            await eventually(lambda: heard == [None, "a long enough message"])
        finally:
            listening.cancel()
            await asyncio.wait([listening])
            await reserved.close()


async def test_a_link_that_is_cut_in_a_pipeline_is_an_outage_and_commits_nothing(server):
    def add():
        yield from execute(ADD, name="first", metadata=None)
        yield from query("SELECT CAST(pg_advisory_xact_lock(27) AS text)")

    async with (
        Proxy(urlsplit(server.url).port) as proxy,
        store_at(server.url_through(proxy.url)) as store,
    ):
        with closing(server.connect()) as other:
            other.execute("SELECT pg_advisory_lock(27)")
            writing = asyncio.create_task(store.write(add))
            await eventually(lambda: server.sql("SELECT 1 FROM pg_locks WHERE NOT granted"))
            proxy.cut()
            with pytest.raises(DatabaseUnavailable):
                await soon(writing)
        assert await store.read(query("SELECT name FROM {queues}")) == []


async def test_a_job_is_stored_once_if_a_debounce_in_its_commit_must_wait(postgres):
    async with postgres.runtime() as runtime:

        @runtime.task
        async def work(): ...

        debounced = work.using(unique=Unique(replace=True), delay=60)
        holder = await debounced.enqueue()
        with postgres.connect() as other:
            other.execute("SELECT 1 FROM queue_runtime_jobs FOR UPDATE")
            plain, second = map(asyncio.create_task, (work.enqueue(), debounced.enqueue()))
            await soon(plain)
        assert (await soon(second)).id == holder.id
        assert await runtime.jobs.count() == 2
