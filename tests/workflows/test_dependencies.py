"""A job with `after` waits until its dependencies are final, and reads their results."""

from dataclasses import dataclass
from datetime import UTC, datetime

import pytest

from queue_runtime import (
    Call,
    Context,
    InvalidInput,
    JobCancelled,
    JobFailed,
    JobNotFound,
    JobStateError,
    Reason,
    Unique,
)
from tests.support.graphs import Graph


@pytest.fixture
def node(t):
    return Graph(t.runtime)


@dataclass
class Page:
    url: str


async def test_results_come_typed_and_in_the_order_given(t):
    @t.runtime.task
    async def fetch(url: str) -> Page:
        return Page(url)

    @t.runtime.task(context=True)
    async def merge(ctx: Context) -> list[str]:
        return [page.value.url for page in await ctx.dependencies()]

    old = await fetch.enqueue("old")
    await t.drain()
    a, b = fetch.call("a"), fetch.call("b")
    calls = [merge.using(after=[b, old, a, old.id, b]).call(), a, b]
    merged, *_ = await t.runtime.enqueue_many(calls)
    assert (await merged.job()).state == "pending"
    await t.drain()
    assert await merged.result() == ["b", "old", "a", "old", "b"]


async def test_a_diamond_runs_in_order_whatever_the_priorities(t, node):
    top = node("top", priority=9)
    left, right = node("left", top, priority=5), node("right", top, delay=60)
    await t.runtime.enqueue_many([node("end", left, right, priority=-9), right, left, top])
    await t.drain()
    assert node.ran == ["top", "left"]
    await t.advance(60)
    await t.drain()
    assert node.ran == ["top", "left", "right", "end"]


async def test_after_takes_one_job_or_none_and_explain_names_what_is_left(t, node):
    first, second = await node.add("a", delay=5), await node.add("b", delay=9)
    one = await node.task.using(after=await first.job()).enqueue("one")
    both = await node.add("both", first, second)
    assert (await (await node.add("none")).job()).state == "available"
    assert f"its dependency, job {first.id}" in str(await t.runtime.jobs.explain(one.id))
    await t.advance(5)
    await t.drain()
    why = await t.runtime.jobs.explain(both.id)
    assert (why.reason, why.blocked_by) == (Reason.DEPENDENCIES, second.id)
    assert "1 of its 2 dependencies" in why.message


async def test_a_failure_cancels_all_downstream_with_its_reason_and_a_retry_restores_it(t, node):
    a, slow = node("a"), node("slow", delay=60)
    b = node("b", a, slow)
    c = node("c", b).with_children(node("child", delay=90))
    calls = [a, slow, b, c, node("d", c), node("notify", b, after_failure="run")]
    node.broken.add("a")
    first, _, _, _, last, notify = await t.runtime.enqueue_many(calls)
    await t.drain()
    assert (await node.states())["b"] == "pending"
    await t.advance(60)
    await t.drain()
    assert await notify.result() == ["cancelled"]
    assert (await node.states())["child"] == "cancelled"
    with pytest.raises(JobCancelled, match=f"job {first.id}, which was discarded: a is broken"):
        await last.result()
    with pytest.raises(JobStateError, match="Retry that job"):
        await t.runtime.jobs.retry(last.id)

    node.broken.clear()
    await t.runtime.jobs.retry(first.id)
    assert (await last.job()).state == "pending"
    await t.drain()
    assert set((await node.states()).values()) == {"completed"}
    assert node.ran.count("notify") == node.ran.count("slow") == 1
    assert node.ran[-2:] == ["c", "d"]


async def test_a_retry_does_not_restore_what_an_operator_cancelled(t, node):
    node.broken.add("a")
    a = await node.add("a", delay=1)
    unwanted, _ = await node.add("unwanted", a), await node.add("wanted", a)
    await t.drain()
    await unwanted.cancel()
    await t.advance(1)
    await t.drain()
    await t.runtime.jobs.retry(a.id)
    assert await node.states() == {"a": "available", "unwanted": "cancelled", "wanted": "pending"}


@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
async def test_a_job_with_two_failed_dependencies_runs_once_both_are_mended(t, node, order):
    node.broken |= {"a", "b"}
    failed = [await node.add("a"), await node.add("b")]
    await node.add("end", *failed)
    await t.drain()
    node.broken.clear()
    for index in order:
        assert (await node.states())["end"] == "cancelled"
        await t.runtime.jobs.retry(failed[index].id)
        await t.drain()
    assert node.ran[-1] == "end"


async def test_a_bulk_retry_counts_what_it_restores_and_skips_what_is_futile(t, node):
    node.broken.add("a")
    await node.add("c", await node.add("b", await node.add("a")))
    await t.drain()
    assert await t.runtime.jobs.retry_many(states=["cancelled"]) == 0
    assert await t.runtime.jobs.retry_many(states=["cancelled", "discarded"]) == 3


async def test_a_dependant_that_runs_anyway_sees_how_each_dependency_ended(t, node):
    seen = []

    @t.runtime.task(context=True)
    async def report(ctx: Context):
        seen.extend(await ctx.dependencies())

    node.broken.add("failed")
    failed, deleted = await node.add("failed"), await node.add("deleted", delay=9)
    await report.using(after=[failed, deleted], after_failure="run").enqueue()
    strict = await node.add("strict", deleted)
    await t.drain()
    await t.runtime.jobs.delete(deleted.id)
    await t.drain()
    with pytest.raises(JobFailed, match="failed is broken"):
        _ = seen[0].value
    with pytest.raises(JobCancelled, match="deleted"):
        _ = seen[1].value
    with pytest.raises(JobCancelled, match=f"job {deleted.id}, which was deleted"):
        await strict.result()


async def test_a_paused_dependant_stays_paused_and_a_resumed_one_still_waits(t, node):
    a = await node.add("a", delay=1)
    held, resumed = await node.add("held", a, paused=True), await node.add("resumed", a)
    await t.runtime.jobs.pause(resumed.id)
    await t.runtime.jobs.resume(resumed.id)
    await t.drain()
    assert node.ran == []
    await t.advance(1)
    await t.drain()
    assert node.ran == ["a", "resumed"]
    await t.runtime.jobs.resume(held.id)
    await t.drain()
    assert node.ran[-1] == "held"


async def test_retrying_a_child_does_not_let_its_parent_skip_its_dependencies(t, node):
    node.broken.add("child")
    late = await node.add("late", delay=60)
    parent = await t.runtime.enqueue(node("parent", late).with_children(node("child")))
    await t.drain()
    await t.runtime.jobs.retry(parent.id + 1)
    await t.drain()
    assert node.ran == ["child", "child"]


async def test_what_cannot_be_a_dependency_is_refused_and_nothing_is_stored(t, node):
    a = node("a")
    with pytest.raises(JobNotFound, match="job 4711 does not exist"):
        await t.runtime.enqueue_many([a, node("b", a, 4711)])
    with pytest.raises(InvalidInput, match="not enqueued with it") as refused:
        await t.runtime.enqueue_many([a.using(priority=1), node("b", a)])
    assert refused.value.index == 1
    with pytest.raises(InvalidInput, match="given 2 times"):
        await t.runtime.enqueue_many([a, a, node("b", a)])
    first = node("same", unique=Unique())
    middle = node("middle", first)
    with pytest.raises(InvalidInput, match="cycle"):
        await t.runtime.enqueue_many([node("same", middle, unique=Unique()), middle, first])
    with pytest.raises(InvalidInput, match="debounced"):
        await t.runtime.enqueue_many([a, node("b", a, unique=Unique(replace=True))])
    for wrong in ("1,2", [None], [True], [node.task], [2**70]):
        with pytest.raises(InvalidInput, match=r"after|id"):
            Call("b", after=wrong)
    with pytest.raises(InvalidInput, match='"cancel" or "run"'):
        Call("b", after_failure="ignore")
    assert await node.states() == {}


async def test_a_duplicate_stands_for_the_holder_of_its_key(t, node):
    holder = await node.add("same", unique=Unique(), delay=60)
    early = node("early")
    duplicate = node("same", early, unique=Unique())
    *_, end = await t.runtime.enqueue_many([early, duplicate, node("end", duplicate)])
    await t.drain()
    assert (await t.runtime.jobs.explain(end.id)).blocked_by == holder.id
    await t.advance(60)
    await t.drain()
    assert (await holder.result(), await end.result()) == ([], ["completed"])


async def test_a_debounced_dependency_still_wakes_its_dependant_after_a_replacement(t, node):
    debounced = {"unique": Unique(replace=True), "delay": 5}
    await node.add("end", await node.add("a", **debounced))
    await t.drain()
    await node.add("a", **debounced)
    await t.advance(5)
    await t.drain()
    assert node.ran == ["a", "end"]


async def test_a_dependant_does_not_hold_up_its_dependency_in_their_group(t, node):
    behind = node("behind", group="g")
    await t.runtime.enqueue_many([node("ahead", behind, group="g"), behind, node("z", group="g")])
    await t.drain()
    assert node.ran == ["behind", "ahead", "z"]


async def test_gathered_children_form_a_graph_but_never_a_cycle(t, node):
    refusals = []

    @t.runtime.task(context=True)
    async def flow(ctx: Context) -> list[list[str]]:
        for n, wrong in enumerate((ctx.job.id, downstream.id, 4711)):
            try:
                await ctx.gather(f"wrong {n}", [node("never", wrong)])
            except InvalidInput as error:
                refusals.append(str(error))
        a = node("a")
        return [child.value for child in await ctx.gather("all", [node("b", a, outside), a])]

    outside, parent = await node.add("outside"), await flow.enqueue()
    downstream = await node.add("downstream", parent)
    await t.drain()
    assert await parent.result() == [["completed", "completed"], []]
    assert ["cycle" in text for text in refusals[:3]] == [True, True, False]
    assert node.ran[-2:] == ["b", "downstream"]


async def test_a_clone_keeps_its_dependencies_and_its_children_name_their_clones(t, node):
    a, outside = node("a"), await node.add("outside")
    root = await t.runtime.enqueue(node("root", outside).with_children(node("b", a), a))
    await t.drain()
    clone = await t.runtime.jobs.clone(root.id)
    assert (await t.runtime.jobs.explain(clone.id + 1)).blocked_by == clone.id + 2
    await t.drain()
    assert await node.task.handle(clone.id).result() == ["completed"]


async def test_a_schedule_may_order_its_children_but_cannot_name_a_job(t, node):
    a = node("a")
    tree = node("root").with_children(node("b", a), a)
    await t.runtime.schedules.put("ordered", tree, every=60, missed="all")
    await t.advance(120)
    await t.drain(concurrency=1)
    assert sorted(node.ran) == ["a", "a", "b", "b", "root", "root"]
    assert [job.result for job in await t.runtime.jobs.list()].count(["completed"]) == 2
    with pytest.raises(InvalidInput, match="outlasts any job"):
        await t.runtime.schedules.put("wrong", node("b", 1), every=60)
    with pytest.raises(InvalidInput, match="give a duration"):
        await t.runtime.schedules.put("wrong", node("b", expires=datetime.now(UTC)), every=60)
