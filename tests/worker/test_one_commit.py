"""A worker's writes share commits, and one that must wait holds up no other."""

import asyncio
import re

import pytest

from queue_runtime import Call, Constant, Context
from queue_runtime.driver import Access
from queue_runtime.storage.operation import clock
from queue_runtime.storage.writer import Write, WriteSource
from tests.support.holds import holding
from tests.support.statements import containing, record_transactions
from tests.support.waiting import eventually, reaches, soon


@pytest.fixture
def transactions(monkeypatch):
    return record_transactions(monkeypatch)


async def same(value: int) -> int:
    return value


async def test_the_steps_of_many_jobs_share_commits(db, runtime, transactions):
    @runtime.task(context=True)
    async def flow(ctx: Context) -> int:
        return sum([await ctx.step(f"s{n}", same, n) for n in range(5)])

    await runtime.enqueue_many([flow.call()] * 100)
    await soon(runtime.work(until_idle=True))

    assert db.sql("SELECT count(*) FROM queue_runtime_steps") == [(500,)]
    assert {job.result for job in await runtime.jobs.list()} == {10}
    assert len(containing(transactions, "INSERT INTO", "queue_runtime_steps")) <= 10


async def test_a_step_whose_job_is_locked_holds_up_no_other_job(postgres):
    runtime, locked = postgres.runtime(), asyncio.Event()

    @runtime.task(context=True)
    async def flow(ctx: Context, n: int) -> int:
        await locked.wait()
        return await ctx.step("only", same, n)

    async with runtime, runtime.worker():
        blocked, free = await flow.enqueue(1), await flow.enqueue(2)
        await reaches(blocked, "running")
        with postgres.connect() as application:
            application.execute(
                "SELECT 1 FROM queue_runtime_jobs WHERE id = %s FOR UPDATE", [blocked.id]
            )
            locked.set()
            assert await soon(free.result()) == 2
            assert await runtime.jobs.steps(blocked.id) == []
        assert await soon(blocked.result()) == 1


@pytest.mark.one_server
@pytest.mark.parametrize("fails_first", [False, True])
async def test_a_lock_that_goes_in_the_middle_of_a_commit_loses_no_step(postgres, fails_first):
    runtime, begun, ends = postgres.runtime(), [], {name: asyncio.Event() for name in "abc"}

    async def work(name):
        begun.append(name)
        if fails_first and begun.count(name) == 1:  # its record then has more columns
            raise ConnectionError
        await ends[name].wait()

    @runtime.task(context=True)
    async def flow(ctx: Context, names: str) -> None:
        retrying = ctx.using(max_attempts=2, backoff=Constant(0)) if fails_first else ctx
        await asyncio.gather(*(retrying.step(name, work, name) for name in names))

    async with runtime, runtime.worker():
        locked, _ = await flow.enqueue("ac"), await flow.enqueue("b")
        await eventually(lambda: len(begun) == 3 * (1 + fails_first))
        event = "BEFORE INSERT ON queue_runtime_steps FOR EACH ROW WHEN (new.name = 'b')"
        with holding(postgres, event) as held, postgres.connect() as application:
            sql = "SELECT 1 FROM queue_runtime_jobs WHERE id = %s FOR UPDATE"
            application.execute(sql, [locked.id])
            for end in ends.values():
                end.set()
            await eventually(held)
        await soon(locked.result())
        steps = await runtime.jobs.steps(locked.id)
    assert {step.name: step.state for step in steps} == {"a": "completed", "c": "completed"}


async def test_outcomes_that_wait_to_be_written_hold_claims_back(db, runtime):
    most = 0

    @runtime.task
    async def child() -> None:
        nonlocal most
        if next(turns) % 40 == 0:
            most = max(most, await runtime.jobs.count(states=["running"]))

    @runtime.task(context=True)
    async def parent(ctx: Context) -> None:
        await ctx.gather("all", [child.call()] * 20)

    turns = iter(range(10**6))
    await runtime.enqueue_many([parent.call()] * 100)
    await soon(runtime.work(concurrency=20, until_idle=True))

    assert await runtime.jobs.count(states=["completed"]) == 2100
    assert 0 < most <= 40


async def test_a_claim_names_only_the_kinds_that_have_jobs(runtime, transactions):
    for n in range(500):
        runtime.task(same, name=f"kind{n}")

    async with runtime.worker():
        handle = await runtime.enqueue(Call("kind321", {"value": 7}))
        assert await soon(handle.result()) == 7

    claims = [sql for t in transactions for sql, _ in t if "state = 'running', token" in sql]
    assert claims and max(len(re.findall(r"\$\d+|\?", sql)) for sql in claims) < 20


async def test_a_cancelled_caller_does_not_fail_those_who_share_its_commit(runtime):
    task = runtime.task(same)
    callers = [asyncio.create_task(task.enqueue(n)) for n in range(20)]
    await asyncio.sleep(0)
    for caller in callers[::2]:
        caller.cancel()
    handles = await soon(asyncio.gather(*callers[1::2]))

    jobs = await eventually(lambda: runtime.jobs.list(ids=[handle.id for handle in handles]))
    assert sorted(job.args["value"] for job in jobs) == list(range(1, 20, 2))


@pytest.mark.parametrize("stage", ["take", "done"])
async def test_a_bug_in_one_write_fails_the_health_check_and_stops_no_other(runtime, stage):
    class Buggy(WriteSource):
        def take(self):
            if stage == "take":
                raise ZeroDivisionError
            return Write(clock, Access.TRANSACTION, lambda _: 1 / 0, print)

    task = runtime.task(same)
    async with runtime.worker() as worker:
        worker._writer.wake(Buggy())
        assert await soon((await task.enqueue(7)).result()) == 7
        health = worker.health()
    assert (health.ok, "ZeroDivisionError" in health.faults[0]) == (False, True)
