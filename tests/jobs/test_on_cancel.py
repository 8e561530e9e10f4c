"""`@task.on_cancel`."""

import pytest

from queue_runtime import Cancel, ConfigurationError, Discard, Job
from tests.support.handlers import Blocker
from tests.support.waiting import eventually


@pytest.fixture
def heard():
    return []


@pytest.fixture
def send(t, heard):
    @t.runtime.task
    async def send(how: str = "well") -> None:
        if how != "well":
            raise Cancel if how == "cancel" else Discard

    @send.on_cancel
    async def tell(job: Job) -> None:
        heard.append((job.id, job.state))

    send.tell = tell
    return send


async def test_it_hears_once_of_every_kind_of_cancel_and_of_nothing_else(t, send, heard):
    await t.drain()
    by_hand, in_bulk = [await send.using(delay=60).enqueue() for _ in range(2)]
    expired = await send.using(expires=1).enqueue()
    by_itself = await send.enqueue("cancel")
    let_down = await send.using(after=await send.enqueue("discard")).enqueue()
    await send.enqueue()
    await by_hand.cancel()
    await by_hand.cancel()
    await t.runtime.jobs.cancel_many(ids=[in_bulk.id])
    await t.advance(2)
    await t.drain()
    cancelled = (by_hand, in_bulk, expired, by_itself, let_down)
    assert sorted(heard) == [(handle.id, "cancelled") for handle in cancelled]


async def test_a_call_carries_a_hook_for_every_end_but_completion(t, send, heard):
    told = []
    t.runtime.task(lambda job: told.append((job["id"], job["state"])), name="audit")
    audited = send.using(on_incomplete="audit")
    early, deleted = [await audited.using(delay=60).enqueue() for _ in range(2)]
    parent = await t.runtime.enqueue(send.call().with_children(audited.call()))
    (child,) = await t.runtime.jobs.ids(parent_id=parent.id)
    await early.cancel()  # before any worker has stored the task's own hook
    await t.runtime.jobs.delete_many(ids=[early.id, deleted.id, parent.id])
    cancelled, discarded, completed = [await audited.enqueue(h) for h in ("cancel", "no", "well")]
    shared = await send.using(on_incomplete=send.tell.name).enqueue("cancel")
    await t.drain()
    await t.runtime.jobs.delete_many(ids=[discarded.id, completed.id])
    await t.drain()
    assert sorted(told) == [
        (early.id, "cancelled"),
        (deleted.id, "scheduled"),
        (child, "available"),
        (cancelled.id, "cancelled"),
        (discarded.id, "discarded"),
    ]
    assert sorted(heard) == [(cancelled.id, "cancelled"), (shared.id, "cancelled")]


async def test_a_process_without_the_task_enqueues_it(t, db, send, heard):
    handle = await send.using(delay=60).enqueue()
    await t.drain()
    await db.runtime().jobs.cancel(handle.id)
    await t.advance(3600)
    await t.drain()
    assert heard == [(handle.id, "cancelled")]


async def test_it_waits_until_a_running_job_has_stopped(runtime, heard):
    blocker = Blocker(runtime)

    @blocker.task.on_cancel
    async def tell(job: Job) -> None:
        heard.append(list(blocker.cleaned_up))

    async with runtime.worker():
        await (handle := await blocker.start()).cancel()
        assert await eventually(lambda: heard) == [[handle.id]]


async def test_one_task_can_be_both_hooks_but_neither_twice(t, send, heard):
    send.on_discard(send.tell)
    with pytest.raises(ConfigurationError, match="already has an on_cancel"):
        send.on_cancel(send.tell)
    await t.runtime.enqueue_many([send.call("cancel"), send.call("discard")])
    await t.drain()
    assert sorted(state for _, state in heard) == ["cancelled", "discarded"]
