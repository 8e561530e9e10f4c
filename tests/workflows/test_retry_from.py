"""Retrying from a step, or from the start."""

import pytest

from queue_runtime import Context, InvalidInput, JobStateError, StepFailed
from tests.support.statements import record_transactions


@pytest.fixture
def flow(t, done):
    @t.runtime.task
    async def part() -> None:
        done.append("part")

    @t.runtime.task(context=True)
    async def flow(ctx: Context, delay: float = 0) -> str:
        await ctx.step("first", done.append, "first")
        await ctx.run("part", part.using(delay=delay).call())
        answer = await ctx.wait("ask", str)
        await ctx.step("last", done.append, "last")
        return answer

    return flow


@pytest.mark.parametrize(
    ("how", "again", "answer"),
    [
        ({"from_step": "last"}, ["last"], "old"),
        ({"from_step": "ask"}, ["last"], "new"),
        ({"from_step": "part"}, ["part", "last"], "new"),
        ({"restart": True}, ["first", "part", "last"], "new"),
    ],
)
async def test_the_step_and_those_after_it_run_again(t, done, flow, how, again, answer):
    handle = await flow.enqueue()
    await handle.signal("ask", "old")
    await t.drain()
    done.clear()
    await t.runtime.jobs.retry(handle.id, **how)
    await handle.signal("ask", "new")
    await t.drain()
    assert (done, await handle.result(0)) == (again, answer)
    assert len((await t.runtime.jobs.tree(handle.id)).children) == 1


async def test_a_waiting_job_restarts_and_its_unfinished_child_is_cancelled(t, done, flow):
    handle = await flow.enqueue(600)
    await t.drain()
    (child,) = (await t.runtime.jobs.tree(handle.id)).children
    await t.runtime.jobs.retry(handle.id, {"delay": 0}, restart=True)
    await t.drain()
    child = await t.runtime.jobs.get(child.job.id)
    assert (child.state, child.parent_id, done) == ("cancelled", None, ["first", "first", "part"])


async def test_spent_retries_are_given_back(t, done):
    async def ship():
        done.append("ship")
        assert len(done) > 1

    @t.runtime.task(context=True, max_attempts=1)
    async def order(ctx: Context):
        await ctx.using(max_attempts=1).step("ship", ship)

    handle = await order.enqueue()
    for _ in range(2):
        with pytest.raises(StepFailed):
            await t.drain()
        await t.runtime.jobs.retry(handle.id)
    await t.runtime.jobs.retry(handle.id, from_step="ship")
    await t.drain()
    assert ((await handle.job()).state, done) == ("completed", ["ship", "ship"])


async def test_a_refused_retry_forgets_nothing(t, flow):
    @t.runtime.task(context=True)
    async def itself(ctx: Context):
        with pytest.raises(JobStateError, match="is running"):
            await t.runtime.jobs.retry(ctx.job.id, restart=True)

    handle = await flow.enqueue()
    await itself.enqueue()
    await t.drain()
    with pytest.raises(InvalidInput, match=r"no step 'frist'.*'first'"):
        await t.runtime.jobs.retry(handle.id, from_step="frist")
    with pytest.raises(InvalidInput, match="not both"):
        await t.runtime.jobs.retry(handle.id, from_step="first", restart=True)
    assert len(await t.runtime.jobs.steps(handle.id)) == 3


async def test_a_replay_reads_only_new_children_unless_one_was_retried(t, done, monkeypatch):
    @t.runtime.task
    async def part() -> int:
        done.append("part")
        return len(done)

    @t.runtime.task(context=True)
    async def rounds(ctx: Context) -> int:
        results = [await ctx.gather(f"round {n}", [part.call()] * 5) for n in range(8)]
        await ctx.wait("end")
        return max(child.value for child in results[0])

    transactions = record_transactions(monkeypatch)
    handle = await rounds.enqueue()
    await t.drain()
    whole_rows = [
        n for sqls in transactions for sql, n in sqls if sql.startswith("SELECT id, kind")
    ]
    assert max(whole_rows) == 10
    await t.runtime.jobs.retry(handle.id + 1)
    await handle.signal("end")
    await t.drain()
    assert await handle.result(0) == 41
