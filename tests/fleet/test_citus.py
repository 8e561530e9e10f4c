"""What only a Citus cluster can show. Run `make surroundings ARGS=citus`."""

import asyncio
from collections import Counter

import psycopg
import pytest

from queue_runtime import Context
from tests.support.databases import CITUS_URL, on_citus
from tests.support.waiting import eventually, soon

pytestmark = pytest.mark.skipif(not on_citus(), reason=f"needs {CITUS_URL}")

PLACE = """
    SELECT shardid, nodename, nodeport FROM citus_shards
    WHERE table_name = CAST('queue_runtime_jobs' AS regclass)
"""
OTHER_NODE = "SELECT nodename, nodeport FROM pg_dist_node WHERE groupid > 0 AND nodeport <> ?"


async def test_a_schema_moves_between_nodes_under_load_and_loses_nothing(postgres):
    runtime, steps, handles = postgres.runtime(), Counter(), []

    @runtime.task(context=True)
    async def work(ctx: Context, n: int) -> int:
        await ctx.step("count", steps.update, [n])
        return n

    def is_cleaned_up():
        """A schema cannot move back while its last move's leftovers are there."""
        with psycopg.connect(postgres.dsn, autocommit=True) as connection:
            connection.execute("CALL citus_cleanup_orphaned_resources()")
        return not postgres.sql("SELECT 1 FROM pg_dist_cleanup")

    def move():
        ((shard, host, port),) = postgres.sql(PLACE)
        (target,) = postgres.sql(OTHER_NODE, port)
        sql = "SELECT citus_move_shard_placement(?, ?, ?, ?, ?, 'force_logical')"
        postgres.sql(sql, shard, host, port, *target)
        assert postgres.sql(PLACE) == [(shard, *target)]

    async with runtime.worker():
        for _ in range(2):
            await eventually(is_cleaned_up)
            moving = asyncio.create_task(asyncio.to_thread(move))
            while not moving.done():
                handles.append(await work.using(group=f"g{len(handles) % 9}").enqueue(len(handles)))
            await moving
        await eventually(lambda: len(steps) == len(handles))
        assert [await soon(handle.result()) for handle in handles] == list(range(len(handles)))
    assert len(handles) > 20 and await runtime.jobs.count() == len(handles)


async def test_signals_are_numbered_by_the_coordinator_alone(postgres):
    """A node's numbers start at 2**48 or more, so their order would not survive a move."""
    runtime = postgres.runtime()

    @runtime.task(context=True)
    async def flow(ctx: Context) -> None:
        await ctx.step("step", lambda: 1)
        await ctx.wait("go")

    async with runtime.worker():
        handle = await flow.enqueue()
        await handle.signal("go")
        await soon(handle.result())
        assert [step.name for step in await runtime.jobs.steps(handle.id)] == ["step", "go"]
    assert postgres.sql("SELECT id FROM queue_runtime_signals") == [(1,)]
