"""A call that gives up leaves nothing waiting on the server."""

import asyncio
import math
from contextlib import closing, contextmanager

import pytest

from queue_runtime import Call, DatabaseUnavailable, Runtime, Unique
from queue_runtime.driver import Access, Query, load_driver
from tests.support.proxy import Proxy
from tests.support.transactions import someone_waits
from tests.support.waiting import eventually

FIVE = [Call("k", {"n": n}, unique=Unique()) for n in range(5)]


@pytest.fixture(params=["direct", "pooled"])
async def url(request, server, pooler):
    await server.runtime().database.migrate()
    return server.url if request.param == "direct" else pooler()


@contextmanager
def jobs_locked(server):
    with closing(server.connect()) as connection:
        connection.execute("LOCK queue_runtime_jobs")
        yield


async def test_calls_that_time_out_leave_no_backend_waiting(server, url):
    runtime = Runtime(url, timeout=0.5)
    with jobs_locked(server):
        calls = [*map(runtime.enqueue, FIVE), runtime.enqueue(Call("plain")), runtime.jobs.count()]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(error) for error in errors] == [DatabaseUnavailable] * 7
        await eventually(lambda: not someone_waits(server))
    assert await server.runtime().jobs.count() == 0


async def test_cancelled_calls_leave_no_backend_waiting(server, url):
    async with Runtime(url, timeout=3600) as runtime:
        with jobs_locked(server):
            calls = asyncio.gather(*map(runtime.enqueue, FIVE), runtime.jobs.count())
            await eventually(lambda: len(someone_waits(server)) == 6)
            calls.cancel()
            await eventually(lambda: not someone_waits(server))
        with pytest.raises(asyncio.CancelledError):
            await calls
        assert await runtime.jobs.count() == 0


async def test_a_call_is_cancelled_on_the_server_before_its_event_loop_ends(server, url):
    async def give_up():
        counting = asyncio.create_task(Runtime(url, timeout=3600).jobs.count())
        await eventually(lambda: someone_waits(server))
        counting.cancel()
        await asyncio.wait([counting])

    with jobs_locked(server):
        await asyncio.to_thread(asyncio.run, give_up())
        await eventually(lambda: not someone_waits(server))


@pytest.mark.parametrize(("outage", "timeout"), [("silence", 0.5), ("cut", 3600)])
async def test_the_server_ends_a_wait_that_no_cancel_can_reach(server, cluster, outage, timeout):
    await server.runtime().database.migrate()
    async with (
        Proxy(cluster.port) as link,
        Runtime(server.url_through(link.url), timeout=timeout) as runtime,
    ):
        with jobs_locked(server):
            counting = asyncio.create_task(runtime.jobs.count())
            await eventually(lambda: someone_waits(server))
            getattr(link, outage)()
            await eventually(lambda: not someone_waits(server))
        with pytest.raises(DatabaseUnavailable):
            await counting


@pytest.mark.parametrize(
    ("timeout", "servers", "expected"),
    [
        (9, "0", "10s"),
        (9, "2s", "2s"),
        (9, "1min", "10s"),
        (86399, "2s", "1d"),
        (1e9, "0", "2147483647ms"),
        (math.inf, "2s", "2147483647ms"),
    ],
)
async def test_a_stricter_timeout_of_the_servers_stays_except_for_long_work(
    server, timeout, servers, expected
):
    def setting():
        return (yield Query("SHOW statement_timeout"))[0][0]

    for pooled in (False, True):
        driver = load_driver(f"{server.url}&statement_timeout={servers}&pgbouncer={pooled}")
        database = await driver.open(size=1, timeout=timeout, create=False)
        assert await database.run(setting(), Access.TRANSACTION) == expected
        await database.close()
