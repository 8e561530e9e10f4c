"""How many Postgres connections a runtime holds."""

import asyncio
from contextlib import ExitStack, closing

import asyncpg
import pytest

from queue_runtime import Call, DatabaseUnavailable, Runtime, Unique
from tests.support import databases
from tests.support.transactions import someone_waits
from tests.support.waiting import eventually, soon


def backends(server):
    return server.sql("SELECT pid FROM pg_stat_activity WHERE application_name = ?", server.schema)


def limited(server, connections):
    """The URL of a role that may have only so many connections."""
    server.sql(f"CREATE ROLE {server.schema} LOGIN CONNECTION LIMIT {connections}")
    server.sql(f"GRANT pg_read_all_data, pg_write_all_data TO {server.schema}")
    return server.url.replace("postgres@", f"{server.schema}@")


@pytest.mark.long
async def test_connections_opened_under_load_are_given_back_but_one(server):
    """An unused connection lasts ten seconds, which the unused runtime's only one outlasts."""
    unused = databases.Postgres()
    async with unused.runtime(), server.runtime() as runtime:
        (kept,) = backends(unused)
        with closing(server.connect()) as application:
            application.execute("LOCK queue_runtime_jobs")
            calls = asyncio.gather(*(runtime.jobs.count() for _ in range(5)))
            await eventually(lambda: len(someone_waits(server)) == 5)
        await calls

        async def one_is_left_under_a_light_load():
            await runtime.jobs.count()
            return len(backends(server)) == 1

        await eventually(one_is_left_under_a_light_load)
        assert backends(unused) == [kept]


async def test_calls_take_turns_when_the_server_is_full(server, cluster):
    await server.runtime().database.migrate()
    async with Runtime(limited(server, 1)) as runtime:
        calls = [Call("k", {"n": n}, unique=Unique()) for n in range(30)]
        with closing(server.connect()) as application:
            application.execute("LOCK queue_runtime_jobs")
            first, *others = [asyncio.create_task(runtime.enqueue(call)) for call in calls]
            await eventually(lambda: someone_waits(server))
            refusal = f'too many connections for role "{server.schema}"'
            await eventually(lambda: refusal in (cluster.folder / "log").read_text())
            others.pop(0).cancel()
        await soon(asyncio.gather(first, *others))
        assert await runtime.jobs.count() == 29


async def test_with_no_connection_of_its_own_a_call_says_that_the_server_is_full(server):
    with pytest.raises(DatabaseUnavailable, match="too many connections"):
        await soon(Runtime(limited(server, 0), timeout=3600).jobs.count())


@pytest.mark.direct
async def test_the_next_host_is_tried_when_the_first_is_full(postgres, server, cluster):
    await postgres.runtime().enqueue(Call("k"))
    limited(server, 0)
    postgres.sql(f"CREATE ROLE {server.schema} LOGIN PASSWORD 'p' IN ROLE pg_read_all_data")
    try:
        with closing(postgres.connect()) as second:
            hosts = f"host=127.0.0.1,{second.info.host} port={cluster.port},{second.info.port}"
            url = f"{hosts} dbname={second.info.dbname} user={server.schema} password=p"
        assert await Runtime(url, schema=postgres.schema).jobs.count() == 1
    finally:
        postgres.sql(f"DROP ROLE {server.schema}")


async def test_on_a_full_server_a_worker_waits_for_a_connection_and_keeps_its_lease(server):
    await server.runtime().database.migrate()
    runtime, go = Runtime(limited(server, 2), migrate=False), asyncio.Event()
    job = await runtime.task(go.wait, name="wait").enqueue()

    def renewed_at():
        return server.sql("SELECT seen_at FROM queue_runtime_workers")[0][0]

    async with runtime.worker(lease=2):
        await eventually(lambda: runtime.jobs.count(states=["running"]))
        with closing(server.connect()) as application:
            application.execute("LOCK queue_runtime_queues")
            stuck = asyncio.create_task(runtime.queues.list())
            await eventually(lambda: someone_waits(server))
            before = renewed_at()
            await eventually(lambda: renewed_at() > before + 1_000_000)
        go.set()
        await soon(asyncio.gather(stuck, job.result()))
    assert (await job.job()).attempt == 1


@pytest.mark.parametrize("opens_more", [False, pytest.param(True, marks=pytest.mark.long)])
async def test_a_worker_that_is_held_up_leaves_the_last_connections(server, opens_more):
    """With its own two, 31 or 34 of the role's 40 connections are in use."""
    await server.runtime().database.migrate()
    url = limited(server, 40)
    runtime = Runtime(url, migrate=False, timeout=60 if opens_more else 2)
    with ExitStack() as application:
        for _ in range(29 if opens_more else 32):
            application.callback((await asyncpg.connect(url.partition("?")[0])).terminate)
        async with runtime.worker(poll_interval=60):
            await eventually(lambda: len(backends(server)) >= 2)
            locker = application.enter_context(closing(server.connect()))
            locker.execute("LOCK queue_runtime_queues")
            stuck = asyncio.create_task(runtime.queues.list())
            await eventually(lambda: someone_waits(server))
            other = asyncio.create_task(runtime.jobs.count())
            await asyncio.wait([stuck, other], return_when=asyncio.FIRST_COMPLETED)
            assert stuck.done() != opens_more
            locker.rollback()
            await asyncio.gather(stuck, other, return_exceptions=True)
