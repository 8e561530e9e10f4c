"""Which task is slow, and which has begun to fail."""

import asyncio
import re

import pytest

from queue_runtime import Constant, Context
from tests.dashboard.reading import get, links_of, text_of


async def test_a_slow_task_and_one_whose_retries_hide_its_failures_are_named(t, client):
    @t.runtime.task(keep=0)
    async def steady() -> None: ...

    @t.runtime.task
    async def resize(seconds: float) -> None:
        await asyncio.sleep(seconds)

    @t.runtime.task(context=True, backoff=Constant(0))
    async def charge(ctx: Context, flaky: bool) -> None:
        assert not flaky or ctx.job.attempt > 1

    for is_bad in (False, True):
        await t.advance(20 * 60)
        calls = [steady.call(), resize.call(0.6 * is_bad), charge.call(is_bad)]
        await t.runtime.enqueue_many(calls * 12)
        await t.drain(raise_errors=False)

    overview = text_of(await client.get("/"))
    assert "Task 'resize' has become slower" in overview and "'steady'" not in overview
    assert "'charge' has begun to fail: 12 of its last 24 attempts failed, against 0%" in overview
    assert "Completed 48 stored" in overview and "72 completed" in overview
    assert "whose jobs are no longer kept" in overview
    assert "No job has failed for good" in text_of(await client.get("/failures"))

    tasks = {task["kind"]: task for task in (await get(client, "/tasks"))["tasks"]}
    assert list(tasks) == ["charge", "resize", "steady"]
    assert tasks["steady"]["now"]["completed"] == tasks["steady"]["earlier"]["completed"] == 12
    assert tasks["resize"]["now"]["median"] > 0.57

    page = await client.get("/tasks?kind=charge")
    assert "50% was 0%" in text_of(page) and "12 of 24 attempts failed" in text_of(page)
    figures = [link for link in links_of(page) if "/jobs?" in link]
    assert len(figures) == 5
    for link in figures:
        listed = text_of(await client.get(f"http://test{link}"))
        assert len(re.findall(r"charge #\d+", listed)) == 12, link


@pytest.mark.parametrize("db", ["sqlite"], indirect=True)
async def test_a_shard_whose_jobs_all_fail_comes_first(t, send, connect, tmp_path):
    await t.runtime.enqueue_many([send.call("nobody")] * 3)
    await t.drain(raise_errors=False)
    calm = type(t.runtime)(f"sqlite:///{tmp_path}/calm.db")
    client = await connect({"calm": calm, "sick": t.runtime}, allow_anyone=True)
    assert re.search(r"sick .* 3 0 completed, 3 failed calm", text_of(await client.get("/")))


async def test_other_findings_do_not_push_a_failing_task_out_of_sight(t, client, connect, send):
    await t.runtime.enqueue_many([send.call("nobody")] * 5)
    await t.drain(raise_errors=False)
    for n in range(7):
        await t.runtime.queues.pause(f"queue-{n}")
    shards = await connect({"only": t.runtime}, allow_anyone=True)
    for page in await client.get("/"), await shards.get("/"):
        assert "Task 'send' is failing" in text_of(page) and "See all" in text_of(page)
