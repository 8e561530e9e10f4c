"""Dependencies beside pruning, open transactions, damage and deadlocks, and at scale."""

import pytest

from queue_runtime import Call, Context, JobNotFound
from tests.support.graphs import Graph
from tests.support.handlers import Blocker
from tests.support.statements import record_transactions
from tests.support.transactions import application
from tests.support.waiting import eventually, reaches, soon


async def prune_until(t, node, names):
    """A job that nothing needs is pruned with them, which shows that the others were spared."""
    witness = await node.add("witness")
    await t.drain()
    async with t.runtime.worker(poll_interval=0.01):

        async def pruned():
            await t.advance(1800)
            return not await t.runtime.jobs.count(ids=[witness.id]) and (
                set(await node.states()) == names
            )

        await eventually(pruned)


async def test_a_result_stays_until_it_is_read_even_with_keep_0(t):
    node = Graph(t.runtime, keep=0)
    a, b, child = node("a"), node("b"), node("child")
    end = node("end", a, b, child, paused=True)
    *_, handle = await t.runtime.enqueue_many([a, b, node("root").with_children(child), end])
    await prune_until(t, node, {"a", "b", "root", "child", "end"})
    assert await t.runtime.jobs.delete_many(states=["completed"]) == 0
    await t.runtime.jobs.resume(handle.id)
    await prune_until(t, node, set())
    assert node.seen["end"] == ["completed"] * 3


async def test_all_that_a_retry_needs_stays_as_long_as_the_job_that_failed(db, t):
    node = Graph(t.runtime, keep=0)
    good, bad = node("good"), node("bad")
    merge = node("merge", good, bad)
    node.broken.add("bad")
    _, failed, *_ = await t.runtime.enqueue_many([good, bad, merge, node("end", merge)])
    await prune_until(t, node, {"good", "bad", "merge", "end"})
    await t.runtime.jobs.delete(failed.id)
    await prune_until(t, node, set())
    assert db.sql("SELECT * FROM queue_runtime_edges") == []


async def test_a_dependency_that_is_already_running_wakes_its_dependant(runtime):
    blocker, node = Blocker(runtime), Graph(runtime)
    async with runtime.worker(repair=False):
        running = await blocker.start()
        end = await node.add("end", running)
        await soon((await node.add("after the wake-up", await node.add("first"))).result())
        blocker.release()
        assert await soon(end.result()) == ["completed"]


@pytest.mark.parametrize("keep", [0, 0.001, 60])
async def test_a_dependency_may_finish_while_the_enqueue_is_not_committed(postgres, keep):
    async with postgres.runtime() as runtime, application(postgres) as app:
        node = Graph(runtime, keep=keep)
        first = await node.add("first")
        await runtime.enqueue(node("end", first), tx=app.tx)
        async with runtime.worker(poll_interval=0.01, repair=False):
            await reaches(first, "completed")
            if keep < 1:
                overdue = "SELECT 1 FROM queue_runtime_jobs WHERE expires_at > finalized_at + 5000"
                await eventually(lambda: postgres.sql(overdue))  # pruning has been, and spared it
            await app.commit()
            assert await eventually(lambda: node.seen.get("end")) == ["completed"]


async def test_a_refused_or_rolled_back_graph_leaves_nothing(db, runtime):
    a = Call("a")
    async with application(db) as app:
        with pytest.raises(JobNotFound):
            await runtime.enqueue_many([a, Call("b", after=[a, 4711])], tx=app.tx)
        await app.commit()
    async with application(db) as app:
        await runtime.enqueue_many([a, Call("b", after=a)], tx=app.tx)
        await app.rollback()
    assert (await runtime.jobs.count(), db.sql("SELECT * FROM queue_runtime_edges")) == (0, [])


async def test_the_sweep_ends_a_wait_for_a_job_that_was_deleted_by_hand(db, runtime):
    a = Call("a")
    first, end = await runtime.enqueue_many([a, Call("end", after=a)])
    db.sql("DELETE FROM queue_runtime_jobs WHERE id = ?", first.id)
    async with runtime.worker(["default"], poll_interval=0.001):
        assert "was deleted" in (await reaches(end, "cancelled")).errors[0].message


async def test_a_child_that_runs_after_a_job_behind_its_parent_is_a_deadlock(runtime):
    node = Graph(runtime)
    behind = node("behind", group="g")
    parent = node("parent", group="g").with_children(node("child", behind))
    holder, freed = await runtime.enqueue_many([parent, behind])
    async with runtime.worker(poll_interval=0.001):
        assert "deadlock" in (await reaches(holder, "discarded")).errors[0].message
        await soon(freed.result())
        await runtime.jobs.retry(holder.id)
        await soon(holder.result())


async def test_a_cycle_that_two_gathers_close_at_once_is_broken(runtime):
    blocker, node = Blocker(runtime), Graph(runtime)

    @runtime.task(context=True)
    async def flow(ctx: Context, other: int) -> str:
        try:
            return (await ctx.gather("child", [node("child", other)]))[0].state
        except BaseException:
            await blocker.task.fn()  # both have been checked before either is stored
            raise

    one, two = await runtime.enqueue_many([flow.call(2), flow.call(1)])
    async with runtime.worker(poll_interval=0.001):
        await eventually(lambda: len(blocker.started) == 2)
        blocker.release()
        assert {await soon(one.result()), await soon(two.result())} == {"completed", "discarded"}


def fan_in(count):
    sources = [Call("noop") for _ in range(count)]
    return [*sources, Call("noop", after=sources)]


def fan_out(count):
    source = Call("noop")
    return [source, *(Call("noop", after=source) for _ in range(count))]


def chain(count):
    calls = [Call("noop")]
    for _ in range(count):
        calls.append(Call("noop", after=calls[-1]))
    return calls


@pytest.mark.parametrize("shape", [fan_in, fan_out])
async def test_a_wide_graph_reads_a_few_rows_for_each_job(t, monkeypatch, shape):
    t.runtime.task(lambda: None, name="noop")
    await t.runtime.enqueue_many(shape(1200))
    transactions = record_transactions(monkeypatch)
    await t.drain()
    assert sum(rows for statements in transactions for _, rows in statements) < 12 * 1200
    assert await t.runtime.jobs.count(states=["completed"]) == 1201


async def test_a_long_chain_is_cancelled_and_restored_whole(t):
    first, *_ = await t.runtime.enqueue_many(chain(150))
    await first.cancel()
    await t.drain(["default"])
    assert await t.runtime.jobs.count(states=["cancelled"]) == 151
    await t.runtime.jobs.retry(first.id)
    assert await t.runtime.jobs.count(states=["pending"]) == 150
