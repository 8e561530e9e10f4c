"""Behind a real PgBouncer, in each of its ways to share backends."""

import asyncio
from contextlib import ExitStack, closing

import psycopg
import pytest

from queue_runtime import Call, Runtime, Unique
from tests.support.waiting import PATIENCE, soon

# PgBouncer itself sets the two that are left out, for each client in turn.
LEFT_BEHIND = """
    SELECT pg_listening_channels()
    UNION ALL SELECT name FROM pg_prepared_statements
    UNION ALL SELECT name FROM pg_settings
        WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
"""


async def test_notifications_are_heard_through_a_session_pooler(server, pooler):
    async with Runtime(pooler(pool_mode="session")) as runtime:
        assert await runtime.database.notification_delay(PATIENCE) is not None


@pytest.mark.parametrize(("backends", "round_robin"), [(1, 0), (3, 0), (3, 1)])
async def test_nothing_is_left_on_the_backends_of_a_transaction_pooler(
    server, pooler, backends, round_robin
):
    url = pooler(default_pool_size=backends, min_pool_size=0, server_round_robin=round_robin)

    def on_each_backend(sql):
        with ExitStack() as stack:
            clients = [psycopg.connect(url.partition("?")[0]) for _ in range(backends)]
            return [row for client in clients for row in stack.enter_context(client).execute(sql)]

    assert len(set(on_each_backend("SELECT pg_backend_pid()"))) == backends
    async with Runtime(url) as runtime:
        await runtime.enqueue(Call("k", unique=Unique()))
        with closing(server.connect()) as direct:
            await runtime.enqueue(Call("k"), direct)
        assert await runtime.database.notification_delay(0.5) is None
        assert on_each_backend(LEFT_BEHIND) == []


async def test_calls_share_a_connection_when_the_pooler_admits_no_more(pooler):
    async with Runtime(pooler(max_client_conn=2)) as runtime:
        assert await soon(asyncio.gather(*(runtime.jobs.count() for _ in range(10)))) == [0] * 10
