"""A parent waits for its children, and a tree is cancelled, retried and pruned as one."""

import asyncio
from contextlib import closing
from dataclasses import dataclass
from decimal import Decimal

import pytest

from queue_runtime import (
    Call,
    ConcurrencyLimit,
    Context,
    Discard,
    InvalidInput,
    JobCancelled,
    JobFailed,
    JobStateError,
    RateLimit,
    Reason,
    Unique,
)
from tests.support.waiting import eventually, reaches, soon


@pytest.fixture
def ran():
    return []


@pytest.fixture
def broken():
    return set()


@pytest.fixture
def node(t, ran, broken):
    """Makes a call that gives its children's states, or is discarded while it is `broken`."""

    @t.runtime.task(context=True)
    async def member(ctx: Context, name: str) -> list[str]:
        ran.append(name)
        if name in broken:
            raise Discard(f"{name} is broken")
        return [child.state for child in await ctx.children()]

    return lambda name, *children, **options: (
        member.using(**options).call(name).with_children(*children)
    )


async def jobs(runtime):
    return {job.args["name"]: job for job in await runtime.jobs.list()}


async def states(runtime):
    return {name: job.state for name, job in (await jobs(runtime)).items()}


@dataclass
class Line:
    n: int
    price: Decimal


async def test_a_parent_reads_typed_values_and_errors_in_the_order_given(t):
    children = []

    @t.runtime.task
    async def part(n: int) -> Line:
        if n == 1:
            raise Discard("out of stock")
        return Line(n, Decimal("1.10"))

    @t.runtime.task(context=True)
    async def total(ctx: Context):
        children.extend(await ctx.children())

    parts = (part.using(priority=-n).call(n) for n in range(4))
    await t.runtime.enqueue(total.call().with_children(parts))
    await t.runtime.jobs.cancel((await t.enqueued(part))[2].id)
    await t.drain(concurrency=1)

    first, failed, cancelled, last = children
    assert [first.value, last.value] == [Line(0, Decimal("1.10")), Line(3, Decimal("1.10"))]
    assert (failed.state, failed.errors[0].message) == ("discarded", "out of stock")
    assert failed.job.args == {"n": 1}
    with pytest.raises(JobFailed, match="out of stock"):
        _ = failed.value
    with pytest.raises(JobCancelled):
        _ = cancelled.value


async def test_a_nested_tree_runs_from_its_leaves_across_queues_on_one_slot(t, node, ran):
    await t.runtime.enqueue(node("root", node("mid", node("leaf", queue="far")), node("near")))
    await t.drain(["default"], concurrency=1)
    assert ran == ["near"]
    root = (await jobs(t.runtime))["root"]
    assert (root.state, root.attempt) == ("pending", 0)
    why = await t.runtime.jobs.explain(root.id)
    assert why.reason == Reason.CHILDREN
    assert "1 of its 2 children" in str(why)

    await t.drain(concurrency=1)
    assert ran == ["near", "leaf", "mid", "root"]


async def test_tree_gives_the_structure_with_states(t, node):
    root = await t.runtime.enqueue(node("root", node("a", node("a1", delay=9)), node("b")))

    def shape(tree):
        return (tree.job.args["name"], tree.job.state, *map(shape, tree.children))

    assert shape(await t.runtime.jobs.tree(root.id)) == (
        *("root", "pending"),
        ("a", "pending", ("a1", "scheduled")),
        ("b", "available"),
    )
    assert await t.runtime.jobs.tree(str(root.id)) == await t.runtime.jobs.tree(root.id)


async def test_a_parent_with_no_children_runs_at_once_and_a_delayed_one_when_due(t, node, ran):
    await t.runtime.enqueue_many([node("alone", []), node("late", node("child"), delay=60)])
    await t.drain()
    assert sorted(ran) == ["alone", "child"]
    await t.advance(60)
    await t.drain()
    assert ran[2:] == ["late"]


async def test_a_tree_commits_or_vanishes_with_its_transaction(db, t, node, ran):
    with closing(db.connect()) as tx:
        await t.runtime.enqueue(node("lost", node("lost child")), tx=tx)
        tx.rollback()
        await t.runtime.enqueue(node("kept", node("child", group="g")), tx=tx)
        assert await t.enqueued() == []
        tx.commit()
    await t.drain()
    assert ran == ["child", "kept"]


async def test_a_child_that_completes_in_its_own_transaction_wakes_its_parent(db, t, node):
    @t.runtime.task(context=True)
    def child(ctx: Context):
        with closing(db.connect()) as tx:
            ctx.complete(tx=tx)
            tx.commit()

    root = await t.runtime.enqueue(node("root", child.call()))
    await t.drain()
    assert (await root.job()).result == ["completed"]


async def test_a_parent_that_the_application_has_locked_is_woken_afterwards(postgres):
    runtime = postgres.runtime()

    @runtime.task
    async def member(): ...

    root = await runtime.enqueue(member.call().with_children(member.call()))
    with postgres.connect() as tx:
        await runtime.jobs.update(root.id, priority=1, tx=tx)
        async with runtime.worker(repair=False):
            await eventually(lambda: runtime.jobs.count(states=["completed"]))
            tx.commit()
            await soon(root.result())


async def test_deleting_the_last_child_wakes_the_parent(t, node):
    root = await t.runtime.enqueue(node("root", node("done"), node("never", delay=60)))
    await t.drain()
    await t.runtime.jobs.delete((await jobs(t.runtime))["never"].id)
    await t.drain()
    assert (await root.job()).result == ["completed", "cancelled"]


@pytest.mark.parametrize("how", ["delete", "delete_many", "reap"])
async def test_a_deleted_child_keeps_its_place_and_has_no_value(t, how):
    part = t.runtime.task(lambda n: n, name="part")

    @t.runtime.task(context=True)
    async def total(ctx: Context) -> list[int | str]:
        values = []
        for child in await ctx.children():
            try:
                values.append(child.value)
            except JobCancelled as error:
                values.append(error.job.errors[-1].message)
        return values

    parts = [part.using(delay=60 * (n % 2)).call(n) for n in range(5)]
    root = await t.runtime.enqueue(total.call().with_children(parts))
    await t.drain()
    for n in (3, 1):
        (id,) = await t.runtime.jobs.ids(args={"n": n})
        if how == "reap":
            await t.runtime.jobs.reap("part", lambda jobs, id=id: [job.id != id for job in jobs])
        else:
            await (
                t.runtime.jobs.delete(id)
                if how == "delete"
                else t.runtime.jobs.delete_many(ids=[id])
            )
    await t.drain()
    gone = "it has been deleted"
    assert await root.result(0) == [0, gone, 2, gone, 4]

    await t.runtime.jobs.delete(*await t.runtime.jobs.ids(args={"n": 0}))
    with pytest.raises(JobStateError, match="one of its children has been deleted"):
        await t.runtime.jobs.clone(root.id)
    await t.runtime.jobs.retry(root.id)
    await t.drain()
    assert await root.result(0) == [gone, gone, 2, gone, 4]


async def test_cancelling_a_member_cancels_what_is_unfinished_below_it(t, node):
    mid = node("mid", node("done"), node("later", node("leaf", delay=60)))
    root = await t.runtime.enqueue(node("root", mid, node("aunt")))
    await t.drain()
    await t.runtime.jobs.cancel((await jobs(t.runtime))["mid"].id)
    await t.drain()

    cancelled = {name for name, state in (await states(t.runtime)).items() if state == "cancelled"}
    assert cancelled == {"mid", "later", "leaf"}
    assert (await root.job()).result == ["cancelled", "completed"]


async def test_a_running_descendant_prevents_a_delete_and_is_stopped_by_a_cancel(runtime):
    @runtime.task
    async def member():
        await asyncio.sleep(600)

    call = member.call()
    root = await runtime.enqueue(call.with_children(call.with_children(call)))
    async with runtime.worker(repair=False):
        await eventually(lambda: runtime.jobs.count(states=["running"]))
        with pytest.raises(JobStateError, match="descendant"):
            await runtime.jobs.delete(root.id)
        await root.cancel()
        await reaches(member.handle(root.id + 2), "cancelled")
    assert await runtime.jobs.count(states=["cancelled"]) == 3
    await runtime.jobs.delete(root.id)
    assert await runtime.jobs.count() == 0


async def test_discarding_a_parent_cancels_a_child_that_is_unfinished(t, node):
    @t.runtime.task(context=True)
    async def gives_up(ctx: Context, name: str):
        (child,) = await ctx.children()
        await t.runtime.jobs.retry(child.id)
        raise Discard

    await t.runtime.enqueue(gives_up.call("root").with_children(node("child", queue="unserved")))
    await t.runtime.jobs.cancel((await jobs(t.runtime))["child"].id)
    await t.drain(["default"])
    assert await states(t.runtime) == {"root": "discarded", "child": "cancelled"}


async def test_pause_and_resume_apply_to_a_subtree(t, node, ran):
    await t.runtime.enqueue(node("root", node("mid", node("leaf")), node("aunt")))
    mid = (await jobs(t.runtime))["mid"]
    await t.runtime.jobs.pause(mid.id)
    await t.drain()
    assert ran == ["aunt"]
    await t.runtime.jobs.resume(mid.id)
    await t.drain()
    assert ran == ["aunt", "leaf", "mid", "root"]


async def test_a_tree_enqueued_paused_waits_whole(t, node, ran):
    root = await t.runtime.enqueue(node("root", node("leaf"), paused=True))
    await t.drain()
    assert ran == []
    await t.runtime.jobs.resume(root.id)
    await t.drain()
    assert ran == ["leaf", "root"]


async def test_a_retry_restores_the_dead_subtree_and_keeps_what_completed(t, node, ran, broken):
    broken.update({"root", "mid", "leaf", "forgiven"})
    root = await t.runtime.enqueue(
        node("root", node("mid", node("leaf")), node("fine", node("forgiven")))
    )
    await t.drain()
    broken.clear()
    ran.clear()

    assert (await t.runtime.jobs.retry(root.id)).state == "pending"
    await t.drain()
    assert ran == ["leaf", "mid", "root"]
    assert (await jobs(t.runtime))["fine"].result == ["discarded"]


async def test_a_parent_that_has_not_started_waits_again_for_a_retried_child(t, node, ran, broken):
    broken.add("child")
    root = await t.runtime.enqueue(node("root", node("child", queue="parts")))
    await t.drain(["parts"])
    assert (await root.job()).state == "available"
    broken.clear()

    await t.runtime.jobs.retry((await jobs(t.runtime))["child"].id)
    await t.drain(["default"])
    assert ran == ["child"]
    await t.drain()
    assert (await root.job()).result == ["completed"]


async def test_a_parent_that_has_finished_does_not_run_again_for_a_retried_child(
    t, node, ran, broken
):
    broken.add("child")
    root = await t.runtime.enqueue(node("root", node("child")))
    await t.drain()
    broken.clear()
    await t.runtime.jobs.retry((await jobs(t.runtime))["child"].id)
    await t.drain()
    assert ran == ["child", "root", "child"]
    assert (await root.job()).result == ["discarded"]


async def test_a_tree_is_pruned_whole_on_the_retention_of_its_root(t):
    @t.runtime.task(keep=0)
    async def part(n: int) -> int:
        return n

    @t.runtime.task(context=True, keep=100)
    async def total(ctx: Context) -> int:
        return sum(child.value for child in await ctx.children())

    @t.runtime.task(keep=1)
    async def marker(): ...

    async def prune_after(seconds):
        await marker.enqueue()
        await t.drain()
        await t.advance(seconds)
        async with t.runtime.worker(["elsewhere"], poll_interval=0.01):
            await eventually(lambda: is_gone(marker))

    async def is_gone(task):
        return not await t.runtime.jobs.count(kinds=[task.name])

    tree = total.using(delay=500).call().with_children(part.call(2), part.call(3))
    root = await t.runtime.enqueue(tree)
    await prune_after(500)
    await prune_after(99)
    assert (await root.result(), await t.runtime.jobs.count()) == (5, 3)
    await prune_after(1)
    assert await t.runtime.jobs.count() == 0


async def test_a_waiting_parent_keeps_its_group(t, node, ran):
    await t.runtime.enqueue_many(
        [node("parent", node("child", delay=60), group="g"), node("next", group="g")]
    )
    await t.drain()
    assert ran == []
    await t.advance(60)
    await t.drain()
    assert ran == ["child", "parent", "next"]


async def test_trees_that_use_each_others_groups_run_in_enqueue_order(t, node, ran):
    await t.runtime.enqueue_many(
        node(outer, node(f"{outer}'s child", group=inner), group=outer)
        for outer, inner in ("ab", "ba")
    )
    await t.drain()
    assert sorted(ran) == ["a", "a's child", "b", "b's child"]
    assert ran[0] == "a's child"


async def test_a_waiting_parent_takes_no_slot_and_no_token(t, ran):
    @t.runtime.task(limits=[ConcurrencyLimit("one", 1), RateLimit("api", 2, per=60)])
    async def member(name: str):
        ran.append(name)

    await t.runtime.enqueue(member.call("root").with_children(member.call("a"), member.call("b")))
    await t.drain()
    assert ran == ["a", "b"]
    await t.advance(30)
    await t.drain()
    assert ran == ["a", "b", "root"]


async def test_what_would_deadlock_or_be_ambiguous_is_refused(t, node):
    for tree, cause in [
        (node("a", node("b", node("c", group="g")), group="g"), "one of its ancestors"),
        (node("a", node("b", unique=Unique())), "unique"),
        (node("a", node("b"), unique=Unique()), "unique"),
    ]:
        with pytest.raises(InvalidInput, match=cause):
            await t.runtime.enqueue_many([node("bystander"), tree])
    with pytest.raises(InvalidInput, match="Call"):
        node("a", ["b"])
    assert await t.enqueued() == []


async def test_a_tree_may_be_100_deep_and_no_more(t, node):
    tree = node("leaf")
    for _ in range(99):
        tree = node("above", tree)
    with pytest.raises(InvalidInput, match="depth of 100"):
        await t.runtime.enqueue(node("too high", tree))
    await (await t.runtime.enqueue(tree)).cancel()
    assert await t.runtime.jobs.count(states=["cancelled"]) == 100


async def test_a_clone_has_the_children_and_headers_of_its_original(t, node, ran):
    root = await t.runtime.enqueue(node("root", node("a", node("b")), headers={"tenant": "acme"}))
    await t.drain()
    clone = await t.runtime.jobs.clone(root.id)
    await t.drain()
    assert ran == ["b", "a", "root"] * 2
    clone = await t.runtime.jobs.get(clone.id)
    assert (clone.result, clone.headers) == (["completed"], {"tenant": "acme"})


async def test_a_bulk_delete_spares_results_that_a_parent_has_yet_to_read(t, node):
    root = await t.runtime.enqueue(node("root", node("early"), node("late", delay=60)))
    await t.drain()
    assert await t.runtime.jobs.delete_many(states=["completed"]) == 0
    await t.advance(60)
    await t.drain()
    assert await root.result() == ["completed", "completed"]


async def test_a_retried_child_of_a_paused_parent_waits_for_the_resume(t, node, ran, broken):
    broken.add("child")
    root = await t.runtime.enqueue(node("root", node("child"), delay=60))
    await t.drain(raise_errors=False)
    broken.clear()
    await t.runtime.jobs.pause(root.id)
    await t.runtime.jobs.retry(root.id + 1)
    await t.drain()
    assert ran == ["child"]
    await t.runtime.jobs.resume(root.id)
    await t.drain()
    assert ran == ["child", "child"]


async def left_after_pruning(t, seconds):
    """The kinds that are still stored, once a job that has just expired has gone."""
    await t.runtime.enqueue(Call("marker"))
    await t.drain()
    await t.advance(seconds)

    async def pruned():
        return not await t.runtime.jobs.count(kinds=["marker"])

    async with t.runtime.worker(["elsewhere"], poll_interval=0.01):
        await eventually(pruned)
    return sorted(job.kind for job in await t.runtime.jobs.list())


@pytest.mark.parametrize("after_its_sibling", [False, True])
async def test_dead_letters_and_longer_keeps_outlive_their_tree(t, after_its_sibling):
    broken = [True]

    def task(name, **options):
        async def work():
            if name == "dead" and broken:
                raise Discard

        return t.runtime.task(name=name, **options)(work)

    task("marker", keep=1)
    done = task("done").call()
    dead = task("dead").using(after=done if after_its_sibling else None).call()
    middle = task("middle").call().with_children(done, dead.with_children(task("below").call()))
    root = task("root", keep=60).call().with_children(middle, task("kept", keep=None).call())
    await t.runtime.enqueue(root)

    needed = ["done", "middle", "root"] if after_its_sibling else []
    assert await left_after_pruning(t, 3600) == sorted(["below", "dead", "kept", *needed])
    broken.clear()
    assert await t.runtime.jobs.retry_many(states=["discarded"]) == 1
    await t.drain()
    assert await t.runtime.jobs.count(states=["completed"]) == 3 + len(needed)
    assert await left_after_pruning(t, 2 * 86400) == ["kept"]


async def test_a_retry_is_refused_until_every_cancelled_descendant_has_stopped(runtime):
    started, may_stop = asyncio.Event(), asyncio.Event()

    @runtime.task
    async def member():
        if not started.is_set():
            started.set()
            try:
                await asyncio.Future()
            finally:
                await may_stop.wait()

    call = member.call()
    root = await runtime.enqueue(call.with_children(call.with_children(call)))
    async with runtime.worker():
        await soon(started.wait())
        await root.cancel()
        await reaches(member.handle(root.id + 1), "cancelled")
        with pytest.raises(JobStateError, match="still stopping"):
            await runtime.jobs.retry(root.id)
        assert await runtime.jobs.retry_many(ids=[root.id]) == 0
        may_stop.set()
        await reaches(member.handle(root.id + 2), "cancelled")
        await runtime.jobs.retry(root.id)
        await soon(root.result())
    assert await runtime.jobs.count(states=["completed"]) == 3
