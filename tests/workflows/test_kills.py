"""A worker is killed with one job at each boundary of a flow. All must take the same path."""

from queue_runtime import Call
from tests.support.processes import line_from
from tests.support.waiting import soon

# The first worker stops job n for good at its nth boundary. The card is declined only until
# the job has chosen the invoice, so that running it again would show as another path.
WORKER = """
    from pathlib import Path
    from contextlib import asynccontextmanager
    import aiosqlite, asyncpg

    folder, table, dsn, is_first = Path(sys.argv[1]), sys.argv[2], sys.argv[3], sys.argv[4] == "1"
    runtime = Runtime()

    @asynccontextmanager
    async def transaction():
        if dsn.startswith("postgres"):
            connection = await asyncpg.connect(dsn, statement_cache_size=0)
            async with connection.transaction():
                yield connection
        else:
            connection = await aiosqlite.connect(dsn, timeout=30)
            yield connection
            await connection.commit()
        await connection.close()

    @runtime.task
    async def part() -> int:
        return 7

    @runtime.task(context=True)
    async def flow(ctx: Context, stop_at: str) -> list:
        async def boundary(name):
            if is_first and name == stop_at:
                say(name)
                await asyncio.Event().wait()

        async def card():
            await boundary("in a failing step")
            if not (folder / stop_at).exists():
                raise PermissionError("declined")

        async def invoice():
            (folder / stop_at).touch()
            await boundary("in the step after a failure")

        async def ship():
            await boundary("in a retried step")
            raise ConnectionError

        async def refund(tx):
            await tx.execute(f"INSERT INTO {table} VALUES ('{stop_at}')")

        path = []
        await boundary("at the start")
        try:
            await ctx.step("card", card)
        except PermissionError:
            await boundary("after a failure")
            path.append(await ctx.step("invoice", invoice) or "invoice")
        await boundary("after a step")
        path.append(await ctx.run("part", part.call()))
        await boundary("after a child")
        path.append(await ctx.wait("first", signal="go"))
        await boundary("after a signal")
        try:
            await ctx.wait("never", timeout=0.01)
        except SignalTimeout:
            await runtime.jobs.signal(ctx.job.id, "never", key="too late")
            path.append("timeout")
        await boundary("after a timeout")
        await ctx.sleep("nap", 0.01)
        await boundary("after a sleep")
        try:
            await ctx.using(max_attempts=2, backoff=Constant(0.01)).step("ship", ship)
        except StepFailed as failed:
            await boundary("after spent retries")
            async with transaction() as tx:
                await ctx.using(tx=tx).step("refund", refund, tx)
                await boundary("before a commit")
            path.append(failed.attempts)
        await boundary("after a commit")
        return path

    asyncio.run(runtime.work(lease=2, poll_interval=0.1))
"""
LAST = "before a commit"  # on SQLite it stops with the write lock
BOUNDARIES = {part.split('"')[0] for part in WORKER.split('boundary("')[1:]} - {LAST}


async def test_a_kill_at_any_boundary_changes_neither_the_path_nor_the_effects(
    db, runtime, processes, tmp_path
):
    db.sql("CREATE TABLE refunds (job text)")
    on_sqlite = db.name == "sqlite"
    where = ("refunds", db.path) if on_sqlite else (f'"{db.schema}".refunds', db.dsn)
    handles = []
    worker = await processes.script(WORKER, tmp_path, *where, 1)
    for boundaries in (BOUNDARIES, {LAST}):
        for boundary in boundaries:
            handles.append(await runtime.enqueue(Call("flow", {"stop_at": boundary}, paused=True)))
            await handles[-1].signal("go", "oldest")
            await handles[-1].signal("go", "next")
            await runtime.jobs.resume(handles[-1].id)
        assert {await line_from(worker) for _ in boundaries} == boundaries
    worker.kill()

    await processes.script(WORKER, tmp_path, *where, 0)
    for handle in handles:
        assert await soon(handle.result()) == ["invoice", 7, "oldest", "timeout", 2]
    assert sorted(job for (job,) in db.sql("SELECT job FROM refunds")) == sorted(
        [*BOUNDARIES, LAST]
    )
